"""The tables and the figure of docs/results.md, made from benchmark.json.

A table replaces whatever stands between its two marks, `<!-- name -->` and `<!-- end -->`.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def select(records: list[Record], part: str, **settings: Any) -> list[Record]:
    return [r for r in records if r["part"] == part and settings.items() <= r["settings"].items()]


def short(x: float) -> str:
    return f"{x:.2e}".replace("e-0", "e-")


def table(head: str, rows: Iterable[Sequence[object]]) -> str:
    names = head.split(" | ")
    return "".join(
        f"| {' | '.join(map(str, row))} |\n" for row in [names, ["---"] * len(names), *rows]
    )


COSTS = "Error | Training s | Step ms | Compile s | Inference ms | Peak GB"


def costs(r: Record) -> list[str]:
    times = f"{r['train_seconds']:.0f}", f"{r['step_ms']:.1f}", f"{r['compile_seconds']:.0f}"
    return [short(r["error"]), *times, f"{r['inference_ms']:.1f}", f"{r['peak_gb']:.1f}"]


def flags(settings: Record) -> str:
    return "`" + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in settings.items()) + "`"


def peer_settings(r: Record) -> str:
    settings = r["settings"]
    text = f"rate {settings['learning_rate']:g}, {'cosine' if settings['decay'] else 'constant'}"
    return text + (f", {settings['collocation']} points" if "collocation" in settings else "")


def search_order(r: Record) -> list[Any]:
    return [r["settings"].get(name, 0) for name in ("loss", "collocation", "learning_rate")]


def ours(records: list[Record], loss: str, variant: int = 2) -> Record:
    """The `dr` run at depth 1."""
    return select(records, "presets", pde="dr", loss=loss, variant=variant)[0]


def tables(records: list[Record]) -> dict[str, str]:
    def preset_row(r: Record) -> list[object]:
        c = r["config"]
        cell = f"`{c['pde']}`", c["loss"], c["variant"], c["depth"], f"{r['parameters']:,}"
        return [*cell, *costs(r)]

    def peer_row(r: Record) -> list[object]:
        loss = r["settings"]["loss"]
        lead = r["error"] / ours(records, loss)["error"]
        return [loss, peer_settings(r), *costs(r), f"{lead:.1f}"]

    def step_row(r: Record) -> list[object]:
        times = (f"{r[name]:.1f}" for name in ("data_ms", "physics_ms", "ratio"))
        return [f"`{r['settings']['pde']}`", "{} × {}".format(*r["batch"]), *times]

    def scaling_row(variant: int) -> list[object]:
        runs = select(records, "scaling", variant=variant)
        return [variant, *(f"{r['step_ms']:.1f} ms, {r['peak_gb']:.1f} GB" for r in runs)]

    scaling = select(records, "scaling")
    variants = sorted({r["settings"]["variant"] for r in scaling if r["kind"] == "scaling"})
    return {
        "presets": table(
            f"Problem | Loss | Variant | Depth | Parameters | {COSTS}",
            sorted(map(preset_row, select(records, "presets")), key=lambda row: row[:4]),
        ),
        "peer": table(
            f"Loss | DeepXDE's settings | {COSTS} | Error ÷ variant 2's",
            map(peer_row, select(records, "peer")),
        ),
        "search": table(
            "Loss | DeepXDE's settings | Validation error",
            ([r["settings"]["loss"], peer_settings(r), short(r["error"])]
             for r in sorted(select(records, "search"), key=search_order)),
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
        "long": table(
            f"Flags | {COSTS}", ([flags(r["settings"]), *costs(r)] for r in select(records, "long"))
        ),
        "departures": table(
            "Flags | Error",
            ([flags(r["settings"]), short(r["error"])] for r in select(records, "departures")),
        ),
    }  # fmt: skip


def filled(page: str, records: list[Record]) -> str:
    made = tables(records)
    marks = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(marks, lambda m: m[1] + made[m[2]] + m[3], page, flags=re.DOTALL)


def draw(records: list[Record]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, loss in zip(panels, ("data", "physics"), strict=True):
        for r in select(records, "peer", loss=loss):
            style = "o-" if r["settings"]["decay"] else "o:"
            label = f"DeepXDE: {peer_settings(r)}"
            axes.plot(*zip(*r["trace"], strict=True), style, ms=3, color="0.4", label=label)
        for r in select(records, "presets", pde="dr", loss=loss):
            if r["config"]["depth"] == 1:
                label = f"variant {r['config']['variant']}"
                axes.plot(*zip(*r["trace"], strict=True), "o-", ms=3, label=label)
        axes.set(title=f"dr, {loss} loss", xlabel="seconds, with compiling", yscale="log")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="lower left")
    panels[0].set_ylabel("mean relative L2 error, held out")
    return figure


def write(results: Record, docs: Path) -> None:
    if not select(results["records"], "presets"):
        raise ValueError("the file has no results of the part `presets`: run that first")
    page = docs / "results.md"
    page.write_text(filled(page.read_text("utf-8"), results["records"]), "utf-8")
    draw(results["records"]).savefig(docs / "figures/benchmark.png")
