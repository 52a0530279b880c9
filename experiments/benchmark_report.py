"""The benchmark's tables and figure in docs/results.md, made from benchmark.json."""

from pathlib import Path
from typing import Any

from records import Record
from tables import fill, short, table

import deeponet_attention as da


def select(records: list[Record], part: str, **settings: Any) -> list[Record]:
    return [r for r in records if r["part"] == part and settings.items() <= r["settings"].items()]


COSTS = "Error | Training s | Step ms | Compile s | Inference ms | Peak GB"


def costs(r: Record) -> list[str]:
    times = f"{r['train_seconds']:.0f}", f"{r['step_ms']:.1f}", f"{r['compile_seconds']:.0f}"
    return [short(r["error"]), *times, f"{r['inference_ms']:.1f}", f"{r['peak_gb']:.1f}"]


def flags(settings: Record) -> str:
    return "`" + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in settings.items()) + "`"


def label(r: Record) -> str:
    s = r["settings"]
    if r["kind"] == "training":
        return f"Variant {s['variant']}"
    schedule = "cosine from" if s["decay"] else "constant"
    return f"DeepXDE, {s['activation']}, {schedule} {s['learning_rate']:g}"


def tables(records: list[Record]) -> dict[str, str]:
    def preset_row(r: Record) -> list[object]:
        c = r["config"]
        cell = f"`{c['pde']}`", c["loss"], c["variant"], c["depth"], f"{r['parameters']:,}"
        return [*cell, *costs(r)]

    def peer_row(r: Record) -> list[object]:
        loss = r["settings"]["loss"]
        ours = select(records, "peer", loss=loss, variant=2)
        return [loss, label(r), *costs(r), f"{r['error'] / ours[0]['error']:.1f}" if ours else ""]

    def search_row(loss: str, activation: str) -> list[object]:
        runs = select(records, "search", loss=loss, activation=activation, decay=True)
        return [loss, activation, *(short(r["error"]) for r in sorted(runs, key=rate))]

    def rate(r: Record) -> float:
        return r["settings"]["learning_rate"]

    def step_row(r: Record) -> list[object]:
        times = (f"{r[name]:.1f}" for name in ("data_ms", "physics_ms", "ratio"))
        return [f"`{r['settings']['pde']}`", "{} × {}".format(*r["batch"]), *times]

    def scaling_row(variant: int) -> list[object]:
        runs = select(records, "scaling", variant=variant)
        return [variant, *(f"{r['step_ms']:.1f} ms, {r['peak_gb']:.1f} GB" for r in runs)]

    searched = select(records, "search", decay=True)
    networks = dict.fromkeys((r["settings"]["loss"], r["settings"]["activation"]) for r in searched)
    scaling = select(records, "scaling")
    variants = sorted({r["settings"]["variant"] for r in scaling if r["kind"] == "scaling"})
    return {
        "presets": table(
            f"Problem | Loss | Variant | Depth | Parameters | {COSTS}",
            sorted(map(preset_row, select(records, "presets")), key=str),
        ),
        "peer": table(
            f"Loss | Model | {COSTS} | Error ÷ variant 2's", map(peer_row, select(records, "peer"))
        ),
        "search": table(
            "Loss | Activation | " + " | ".join(f"{x:g}" for x in sorted(set(map(rate, searched)))),
            (search_row(*network) for network in networks),
        ),
        "steps": table(
            "Problem | Functions × points | Data step ms | Physics step ms | Ratio",
            map(step_row, select(records, "steps")),
        ),
        "scaling": table(
            "Variant | The preset | 10 × functions | 10 × points | 10 × sensors",
            map(scaling_row, variants),
        ),
        "million": table(
            "Problem | Seconds | Peak GB",
            ([f"`{r['settings']['pde']}`", f"{r['seconds']:.1f}", f"{r['peak_gb']:.1f}"]
             for r in scaling if r["kind"] == "million_points"),
        ),
        **{
            part: table(
                "Flags | Error",
                ([flags(r["settings"]), short(r["error"])] for r in select(records, part)),
            )
            for part in ("long", "departures")
        },
    }  # fmt: skip


def draw(records: list[Record]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, loss in zip(panels, ("data", "physics"), strict=True):
        for r in select(records, "peer", loss=loss):
            style = "o-" if r["kind"] == "training" else "x--"
            axes.plot(*zip(*r["trace"], strict=True), style, ms=4, label=label(r))
        axes.set(title=f"dr, {loss} loss", xlabel="seconds, with compiling", yscale="log")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.18))
    panels[0].set_ylabel("mean relative L2 error, held out")
    return figure


def write(records: list[Record], docs: Path) -> None:
    if not select(records, "presets"):
        raise ValueError("the file has no results of the part `presets`: run that first")
    page = docs / "results.md"
    da.write_text(page, fill(page.read_text("utf-8"), tables(records)))
    draw(records).savefig(docs / "figures/benchmark.png")
