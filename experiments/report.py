"""The tables and figures of docs/results.md, made from the study's and the benchmark's records.

Each table goes into the page between its marks, `<!-- name -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
import verdicts
from jobs import HERE, Record, find, read
from verdicts import DEPTHS, PAIRS, Check, Estimate, cell, error_ratio, mean, seconds

import deeponet_attention as da

VARIANTS = " | ".join(f"Variant {v}" for v in da.VARIANTS)
SETTINGS = "width", "layers", "train_functions", *da.BUDGET_COLUMNS.split()


def short(x: float) -> str:
    return f"{x:.2e}".replace("e-0", "e-")


def table(head: str, rows: Iterable[Sequence[object]]) -> str:
    names, rows = head.split(" | "), list(rows)
    if not rows:
        return "Not yet run.\n"
    return "".join(f"| {' | '.join(map(str, r))} |\n" for r in [names, ["---"] * len(names), *rows])


def fill(page: str, tables: dict[str, str]) -> str:
    marks = r"(<!-- (\w+) -->\n)(.*?)(<!-- end -->)"
    return re.sub(marks, lambda m: m[1] + tables.get(m[2], m[3]) + m[4], page, flags=re.DOTALL)


# The study ------------------------------------------------------------------------------------


def parameters(**settings: Any) -> int:
    config = da.configure(**settings)
    problem = da.BENCHMARKS[config.pde](config)
    shapes = jax.eval_shape(lambda: da.init_params(jax.random.key(0), config, problem))
    return sum(x.size for x in jax.tree.leaves(shapes))


def error(runs: list[Record]) -> str:
    """In units of 1e-2: mean ± standard deviation (seeds)."""
    if not runs:
        return "–"
    return f"{100 * mean(runs):.3g} ± {100 * mean(runs, 'error_std'):.2g} ({len(runs)})"


def time(runs: list[Record]) -> str:
    return f"{seconds(runs[0]):.0f} s, {runs[0]['inference_ms']:.1f} ms" if runs else "–"


def interval(estimate: Estimate) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*estimate) if estimate else "–"


def checks_table(checks: list[Check]) -> str:
    def row(c: Check) -> list[object]:
        asked = f"above {c.low:g}" if c.high == np.inf else f"{c.low:.2f} to {c.high:.2f}"
        return [c.claim, c.label, interval(c.estimate), asked, c.verdict]

    head = "Claim | Ratio | Measured (95% interval) | The claim asks | Verdict"
    return table(head, (row(check) for check in checks if check.estimate))


def paper_tables(records: list[Record]) -> dict[str, str]:
    first = (find(records, part="cells") or records)[0]["config"]
    shared = {name: first[name] for name in ("preset", "optimizer")}

    def by_variant(entry: Callable[[str, str, int], object], shown: bool = True) -> str:
        rows = [[f"`{p}`", loss, *(entry(p, loss, v) for v in da.VARIANTS)] for p, loss in PAIRS]
        return table(f"Problem | Loss | {VARIANTS}", rows if shown else [])

    def depth_row(depth: int) -> list[object]:
        row: list[object] = [depth, f"{parameters(depth=depth, **shared):,}"]
        for loss in "data", "physics":
            runs, timed = (cell(records, "dr", loss, 2, depth, part) for part in ("cells", "times"))
            row += [error(runs), time(timed)]
        return row

    configs = [da.configure(pde=pde, loss=loss, **shared) for pde, loss in PAIRS]
    return {
        "table1": table(
            "Flag | " + " | ".join(f"`{pde}` {loss}" for pde, loss in PAIRS),
            (
                [f"`--{k.replace('_', '-')}`", *(f"{getattr(c, k):g}" for c in configs)]
                for k in SETTINGS
            ),
        ),
        "table2": by_variant(
            lambda pde, loss, v: f"{parameters(pde=pde, loss=loss, variant=v, **shared):,}"
        ),
        "table3": by_variant(lambda *key: error(cell(records, *key))),
        "table4": table(
            "Depth | Parameters | Data: error | Time | Physics: error | Time",
            [depth_row(depth) for depth in DEPTHS],
        ),
        "table5": by_variant(
            lambda pde, loss, v: time(cell(records, pde, loss, v, part="times")),
            shown=bool(find(records, part="times")),
        ),
    }


def control_tables(records: list[Record]) -> dict[str, str]:
    sides = []
    for optimizer, encoding in product(verdicts.SIDES, verdicts.SIDES.values()):
        found = find(records, part="optimiser", optimizer=optimizer, encoding=encoding)
        runs = {v: find(found, variant=v) for v in da.VARIANTS}
        if found:
            lead = interval(error_ratio(runs[1], runs[2]))
            rate = found[0]["config"]["learning_rate"]
            sides.append([optimizer, encoding, rate, *map(error, runs.values()), lead])
    rates = [
        [optimizer, rate, short(e)]
        for optimizer in verdicts.SIDES
        for rate, e in verdicts.shared_errors(records, optimizer).items()
    ]

    longer, second = find(records, part="equal time"), cell(records, "dr", "data", 2)
    equal = [
        [f"{r['config']['steps']:,}", error(longer), interval(error_ratio(longer, second))]
        for r in longer[:1]
    ]
    encodings = [
        ["none" if where == "none" else encoding, where, error(found)]
        for encoding, where in verdicts.ENCODINGS
        if (found := find(records, part="encoding", encoding=encoding, encoded=where))
    ]
    return {
        "optimiser": table(f"Optimiser | Encoding | Rate | {VARIANTS} | Variant 1 ÷ 2", sides),
        "rates": table("Optimiser | Rate | Validation error", rates),
        "adam": checks_table(verdicts.adam_checks(records)),
        "equal_time": table("Variant 1's steps | Its error | ÷ variant 2's", equal),
        "encodings": table("Encoding | Added to | Error", encodings),
    }


def study_tables(records: list[Record]) -> dict[str, str]:
    checks = verdicts.study_checks(records)

    def claim_row(number: int, text: str) -> list[object]:
        own = [check for check in checks if check.claim == number]
        counts = [sum(c.verdict == v for c in own) for v in (verdicts.HOLDS, verdicts.FAILS)]
        missing = sum(check.estimate is None for check in own)
        verdict = f"**{verdicts.verdict(own)}**"
        return [number, text, verdict, *counts, len(own) - sum(counts) - missing, missing]

    claims = table(
        "Claim | The paper says | Verdict | Ratios for | Against | Unclear | Not run",
        (claim_row(*claim) for claim in verdicts.CLAIMS.items()),
    )
    made = paper_tables(records) | control_tables(records)
    return made | {"claims": claims, "checks": checks_table(checks)}


def figure_names(records: list[Record]) -> list[str]:
    """Those that have something to show."""
    deep = any(r["config"]["depth"] > 1 for r in find(records, part="cells"))
    shown = {"variant": True, "time": find(records, part="times"), "depth": deep}
    return [name for name in shown if shown[name]]


def draw_study(records: list[Record], name: str) -> Any:
    """The error by variant, time or depth. A dot is a seed."""
    from matplotlib.figure import Figure

    def by_pair(xlabel: str, place: Callable[[str, str, int], float | None]) -> Any:
        figure = Figure(figsize=(9, 5.2), layout="constrained")
        for axes, (pde, loss) in zip(figure.subplots(2, 3).flat, PAIRS, strict=True):
            axes.set(title=f"{pde}, {loss} loss", xlabel=xlabel, yscale="log")
            for v in da.VARIANTS:
                x = place(pde, loss, v)
                errors = [r["error_mean"] for r in cell(records, pde, loss, v) if x is not None]
                axes.plot([x] * len(errors), errors, "o", color=f"C{v - 1}", label=f"variant {v}")
            if not axes.dataLim.y1 > 0:
                axes.set_axis_off()
                axes.text(0.5, 0.5, "not yet run", ha="center", transform=axes.transAxes)
            if xlabel == "variant":
                axes.set(xticks=list(da.VARIANTS), xlim=(0.5, 5.5))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
        figure.supylabel("mean relative L2 error", fontsize="medium")
        return figure

    def training_time(pde: str, loss: str, variant: int) -> float | None:
        timed = cell(records, pde, loss, variant, part="times")
        return seconds(timed[0]) if timed else None

    if name == "variant":
        return by_pair("variant", lambda pde, loss, variant: variant)
    if name == "time":
        return by_pair("training seconds", training_time)
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes = figure.add_subplot(title="dr, variant 2", xscale="log", yscale="log")
    for loss in "data", "physics":
        runs = find(records, part="cells", pde="dr", loss=loss, variant=2)
        depths, errors = [r["config"]["depth"] for r in runs], [r["error_mean"] for r in runs]
        axes.plot(depths, errors, "o", label=f"{loss} loss")
    axes.set(xlabel="depth", ylabel="mean relative L2 error", xticks=DEPTHS, xticklabels=DEPTHS)
    axes.set_xticks([], minor=True)
    axes.legend()
    return figure


def filled(page: str, records: list[Record]) -> str:
    links = (f"![Error by {name}](figures/study-{name}.png)\n" for name in figure_names(records))
    return fill(page, study_tables(records) | {"figures": "".join(links)})


def write_study(records: list[Record], docs: Path) -> None:
    if not records:
        raise ValueError("the file has no results of this preset: check --results and --preset")
    if any("steps" in r["settings"] for r in find(records, part="cells")):
        raise ValueError("the file holds a trial made with --steps, which is not the study")
    if len({r["config"]["optimizer"] for r in find(records, part="cells")}) > 1:
        raise ValueError("the file holds cells of several optimisers: give each its own --results")
    page = docs / "results.md"
    da.write_text(page, filled(page.read_text("utf-8"), records))
    for name in figure_names(records):
        draw_study(records, name).savefig(docs / f"figures/study-{name}.png")


# The benchmark --------------------------------------------------------------------------------

COSTS = "Error | Training s | Step ms | Compile s | Inference ms | Peak GB"


def costs(r: Record) -> list[str]:
    times = f"{r['train_seconds']:.0f}", f"{r['step_ms']:.1f}", f"{r['compile_seconds']:.0f}"
    return [short(r["error_mean"]), *times, f"{r['inference_ms']:.1f}", f"{r['peak_gb']:.1f}"]


def flags(settings: Record) -> str:
    if "seeds" in settings:  # a record counts them, but the flag lists them
        settings = settings | {"seeds": " ".join(map(str, range(settings["seeds"])))}
    return "`" + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in settings.items()) + "`"


def label(r: Record) -> str:
    s = r["settings"]
    if r["kind"] == "training":
        return f"Variant {s['variant']}"
    schedule = "cosine from" if s["decay"] else "constant"
    return f"DeepXDE, {s['activation']}, {schedule} {s['learning_rate']:g}"


def preset_tables(records: list[Record], study: list[Record]) -> dict[str, str]:
    """The errors and times of the cpu preset; and attention's lead, with and without the finish."""
    errors, times, leads = [], [], []
    for pde, loss, depth in [*((*pair, 1) for pair in PAIRS), ("dr", "data", 4)]:
        name = [f"`{pde}`", loss if depth == 1 else f"{loss}, depth {depth}"]
        first, second = (cell(records, pde, loss, v, depth, "presets") for v in (1, 2))
        for r in second:
            seeds, linear = r["seed_errors"], r.get("least_squares_error")
            spread = f"{max(seeds) / min(seeds):.2f} ({len(seeds)})"
            row = short(np.mean(seeds[:3])), spread, short(linear) if linear else ""
            errors.append([*name, f"{r['parameters']:,}", *row, f"{r.get('peak_gb', np.nan):.1f}"])
        for r in find(cell(records, pde, loss, 2, depth, "times"), kind="beside_release"):
            times.append([*name, *(f"{r[k]:.0f}" for k in ("seconds", "compile_seconds"))])
            times[-1].append(f"{r['ratio']:.2f}")
        if first and second:
            a, b = (float(np.mean(runs[0]["seed_errors"][:3])) for runs in (first, second))
            c, d = (mean(cell(study, pde, loss, v)) for v in (1, 2))
            ratios = (f"{ratio:.1f}" for ratio in (c / d, a / b, min(a, c) / b))
            leads.append([*name, short(c), short(a), *ratios])
    return {
        "presets": table(
            "Problem | Loss | Parameters | Error | Worst ÷ best (seeds) | Least squares | Peak GB",
            errors,
        ),
        "times": table("Problem | Loss | Seconds | Of those, compiling | ÷ release 65d7f5c", times),
        "leads": table(
            "Problem | Loss | Variant 1, Muon alone | Variant 1, with the finish | "
            "Lead, Muon alone | Lead, with the finish | Lead over variant 1's better",
            leads,
        ),
    }


def benchmark_tables(records: list[Record]) -> dict[str, str]:
    def peer_row(r: Record) -> list[object]:
        loss = r["settings"]["loss"]
        ours = find(records, part="peer", loss=loss, variant=2)
        ratio = f"{r['error_mean'] / ours[0]['error_mean']:.1f}" if ours else ""
        return [loss, label(r), *costs(r), ratio]

    def search_row(loss: str, activation: str) -> list[object]:
        runs = find(records, part="search", loss=loss, activation=activation, decay=True)
        return [loss, activation, *(short(r["error_mean"]) for r in sorted(runs, key=rate))]

    def rate(r: Record) -> float:
        return r["settings"]["learning_rate"]

    def step_row(r: Record) -> list[object]:
        times = (f"{r[name]:.1f}" for name in ("data_ms", "physics_ms", "ratio"))
        return [f"`{r['settings']['pde']}`", "{} × {}".format(*r["batch"]), *times]

    def flags_row(r: Record) -> list[object]:
        return [flags(r["settings"]), short(r["error_mean"])]

    def scaling_row(variant: int) -> list[object]:
        runs = find(records, part="scaling", variant=variant)
        return [variant, *(f"{r['step_ms']:.1f} ms, {r['peak_gb']:.1f} GB" for r in runs)]

    searched = find(records, part="search", decay=True)
    networks = dict.fromkeys((r["settings"]["loss"], r["settings"]["activation"]) for r in searched)
    scaling = find(records, part="scaling")
    variants = sorted({r["settings"]["variant"] for r in scaling if r["kind"] == "scaling"})
    return {
        **preset_tables(records, read(HERE / "study.json")),
        "forms": table(
            "Problem | Loss | A step with `one_head` ÷ with `one_head_fast`",
            ([f"`{r['settings']['pde']}`", r["settings"]["loss"], f"{r['ratio']:.2f}"]
             for r in find(records, kind="attention_forms")),
        ),
        "peer": table(
            f"Loss | Model | {COSTS} | Error ÷ variant 2's",
            map(peer_row, find(records, part="peer")),
        ),
        "search": table(
            "Loss | Activation | " + " | ".join(f"{x:g}" for x in sorted(set(map(rate, searched)))),
            (search_row(*network) for network in networks),
        ),
        "steps": table(
            "Problem | Functions × points | Data step ms | Physics step ms | Ratio",
            map(step_row, find(records, part="steps")),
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
                map(flags_row, find(records, part=part)),
            )
            for part in ("long", "departures", "labels")
        },
    }  # fmt: skip


def draw_benchmark(records: list[Record]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, loss in zip(panels, ("data", "physics"), strict=True):
        for r in find(records, part="peer", loss=loss):
            style = "o-" if r["kind"] == "training" else "x--"
            axes.plot(*zip(*r["trace"], strict=True), style, ms=4, label=label(r))
        axes.set(title=f"dr, {loss} loss", xlabel="seconds, with compiling", yscale="log")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.18))
    panels[0].set_ylabel("mean relative L2 error, held out")
    return figure


def write_benchmark(records: list[Record], docs: Path) -> None:
    if not find(records, part="presets"):
        raise ValueError("the file has no results of the part `presets`: run that first")
    page = docs / "results.md"
    da.write_text(page, fill(page.read_text("utf-8"), benchmark_tables(records)))
    draw_benchmark(records).savefig(docs / "figures/benchmark.png")
