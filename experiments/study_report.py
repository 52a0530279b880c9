"""The study's tables and figures in docs/results.md, made from its file of results."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
import study_controls
import study_verdicts
from records import Record
from study_records import DEPTHS, PAIRS, cell, find, mean, seconds
from study_verdicts import Check, Estimate, error_ratio
from tables import fill, short, table

import deeponet_attention as da

VARIANTS = " | ".join(f"Variant {v}" for v in da.VARIANTS)
SETTINGS = "width", "layers", "train_functions", *da.BUDGET_COLUMNS.split()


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


def paper_tables(records: list[Record], preset: str) -> dict[str, str]:
    def by_variant(entry: Callable[[str, str, int], object], shown: bool = True) -> str:
        rows = [[f"`{p}`", loss, *(entry(p, loss, v) for v in da.VARIANTS)] for p, loss in PAIRS]
        return table(f"Problem | Loss | {VARIANTS}", rows if shown else [])

    def depth_row(depth: int) -> list[object]:
        row: list[object] = [depth, f"{parameters(depth=depth, preset=preset):,}"]
        for loss in "data", "physics":
            runs, timed = (cell(records, "dr", loss, 2, depth, part) for part in ("cells", "times"))
            row += [error(runs), time(timed)]
        return row

    configs = [da.configure(pde=pde, loss=loss, preset=preset) for pde, loss in PAIRS]
    return {
        "table1": table(
            "Flag | " + " | ".join(f"`{pde}` {loss}" for pde, loss in PAIRS),
            (
                [f"`--{k.replace('_', '-')}`", *(f"{getattr(c, k):g}" for c in configs)]
                for k in SETTINGS
            ),
        ),
        "table2": by_variant(
            lambda pde, loss, v: f"{parameters(pde=pde, loss=loss, variant=v, preset=preset):,}"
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
    for optimizer, encoding in product(study_controls.SIDES, study_controls.SIDES.values()):
        found = find(records, part="optimiser", optimizer=optimizer, encoding=encoding)
        runs = {v: find(found, variant=v) for v in da.VARIANTS}
        if found:
            lead = interval(error_ratio(runs[1], runs[2]))
            rate = found[0]["config"]["learning_rate"]
            sides.append([optimizer, encoding, rate, *map(error, runs.values()), lead])
    rates = [
        [optimizer, rate, short(e)]
        for optimizer in study_controls.SIDES
        for rate, e in study_controls.shared_errors(records, optimizer).items()
    ]

    longer, second = find(records, part="equal time"), cell(records, "dr", "data", 2)
    equal = [
        [f"{r['config']['steps']:,}", error(longer), interval(error_ratio(longer, second))]
        for r in longer[:1]
    ]
    encodings = [
        ["none" if where == "none" else encoding, where, error(found)]
        for encoding, where in study_controls.ENCODINGS
        if (found := find(records, part="encoding", encoding=encoding, encoded=where))
    ]
    return {
        "optimiser": table(f"Optimiser | Encoding | Rate | {VARIANTS} | Variant 1 ÷ 2", sides),
        "rates": table("Optimiser | Rate | Validation error", rates),
        "adam": checks_table(study_verdicts.adam_checks(records)),
        "equal_time": table("Variant 1's steps | Its error | ÷ variant 2's", equal),
        "encodings": table("Encoding | Added to | Error", encodings),
    }


def tables(records: list[Record]) -> dict[str, str]:
    checks = study_verdicts.study_checks(records)

    def claim_row(number: int, text: str) -> list[object]:
        own = [check for check in checks if check.claim == number]
        counts = [
            sum(c.verdict == v for c in own) for v in (study_verdicts.HOLDS, study_verdicts.FAILS)
        ]
        missing = sum(check.estimate is None for check in own)
        verdict = f"**{study_verdicts.verdict(own)}**"
        return [number, text, verdict, *counts, len(own) - sum(counts) - missing, missing]

    claims = table(
        "Claim | The paper says | Verdict | Ratios for | Against | Unclear | Not run",
        (claim_row(*claim) for claim in study_verdicts.CLAIMS.items()),
    )
    made = paper_tables(records, records[0]["config"]["preset"]) | control_tables(records)
    return made | {"claims": claims, "checks": checks_table(checks)}


def figure_names(records: list[Record]) -> list[str]:
    """Those that have something to show."""
    deep = any(r["config"]["depth"] > 1 for r in find(records, part="cells"))
    shown = {"variant": True, "time": find(records, part="times"), "depth": deep}
    return [name for name in shown if shown[name]]


def draw(records: list[Record], name: str) -> Any:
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
    return fill(page, tables(records) | {"figures": "".join(links)})


def write(records: list[Record], docs: Path) -> None:
    if not records:
        raise ValueError("the file has no results of this preset: check --results and --preset")
    if any("steps" in r["settings"] for r in find(records, part="cells")):
        raise ValueError("the file holds a trial made with --steps, which is not the study")
    page = docs / "results.md"
    da.write_text(page, filled(page.read_text("utf-8"), records))
    for name in figure_names(records):
        draw(records, name).savefig(docs / f"figures/study-{name}.png")
