"""The tables and figures of docs/results.md, made from the study's and the benchmark's records.

A table goes between its marks, `<!-- name -->` and `<!-- end -->`, there or in the README.
Those that have no marks are printed. The study's tables are named with their optimiser, as in
`table3, muon`, so that one optimiser's results never stand under another's heading.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product, starmap
from pathlib import Path
from typing import Any

import controls
import jax
import numpy as np
import verdicts
from jobs import Record, find
from verdicts import DEPTHS, MODELS, PAIRS, Check, Estimate, cell, error_ratio, mean, seconds

import deeponet_attention as da
from deeponet_support.checkpoints import write_text
from deeponet_support.console import say

VARIANTS = " | ".join(f"Variant {v}" for v in da.VARIANTS)
SETTINGS = "width layers train_functions heads max_cycles functions points steps learning_rate"
SETTINGS += " condition_weight"
NOT_RUN = "Not yet run.\n"


def short(x: float, digits: int = 2) -> str:
    return f"{x:.{digits}e}".replace("e-0", "e-")


def flags(settings: Record) -> str:
    if "seeds" in settings:  # a record counts them, but the flag lists them
        settings = settings | {"seeds": " ".join(map(str, range(settings["seeds"])))}
    return "`" + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in settings.items()) + "`"


def table(head: str, rows: Iterable[Sequence[object]]) -> str:
    names, rows = head.split(" | "), list(rows)
    if not rows:
        return NOT_RUN
    return "".join(f"| {' | '.join(map(str, r))} |\n" for r in [names, ["---"] * len(names), *rows])


def fill(page: str, tables: dict[str, str]) -> str:
    marks = r"(<!-- (\w+(?:, [\w-]+)?) -->\n)(.*?)(<!-- end -->)"
    return re.sub(marks, lambda m: m[1] + tables.get(m[2], m[3]) + m[4], page, flags=re.DOTALL)


def publish(tables: dict[str, str], docs: Path) -> None:
    pages = [docs / "results.md", *docs.parent.glob("README.md")]
    texts = [page.read_text("utf-8") for page in pages]
    for page, text in zip(pages, texts, strict=True):
        write_text(page, fill(text, tables))
    for name, rows in tables.items():
        if f"<!-- {name} -->" not in "".join(texts):
            say(f"{name}:\n{rows}")


# The study ------------------------------------------------------------------------------------


def parameters(**settings: Any) -> int:
    config = da.configure(**settings)
    return sum(x.size for x in jax.tree.leaves(da.shapes(config, da.problem_for(config))))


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
    first = records[0]["config"]
    shared = {name: first[name] for name in ("preset", "optimizer")}

    def by_variant(entry: Callable[[str, str, int], object]) -> str:
        rows = [[f"`{p}`", loss, *(entry(p, loss, v) for v in da.VARIANTS)] for p, loss in PAIRS]
        return table(f"Problem | Loss | {VARIANTS}", (row for row in rows if set(row[2:]) != {"–"}))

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
                for k in SETTINGS.split()
            ),
        ),
        "table2": by_variant(
            lambda pde, loss, v: f"{parameters(pde=pde, loss=loss, variant=v, **shared):,}"
        ),
        "table3": by_variant(lambda *key: error(cell(records, *key))),
        "table4": table(
            "Depth | Parameters | Data: error | Time | Physics: error | Time",
            [row for row in map(depth_row, DEPTHS) if set(row[2:]) != {"–"}],
        ),
        "table5": by_variant(lambda pde, loss, v: time(cell(records, pde, loss, v, part="times"))),
    }


def least_squares(records: list[Record], pde: str) -> float | None:
    """It needs no network, so any cell of the problem that has recorded it will do."""
    runs = find(records, part="cells", pde=pde)
    return next((r["least_squares_error"] for r in runs if "least_squares_error" in r), None)


def control_tables(records: list[Record]) -> dict[str, str]:
    def lead(first: list[Record], second: list[Record]) -> str:
        """In units of 1e-2, over the seeds that both have."""
        seeds = {r["seed"] for r in first} & {r["seed"] for r in second}
        if not seeds:
            return "–"
        rates = {(r["part"], r["config"]["learning_rate"]) for r in first + second}
        if len(rates) > len({part for part, _ in rates}):
            raise ValueError("the file holds a control at two rates: run it with new --results")
        a, b = (100 * mean([r for r in runs if r["seed"] in seeds]) for runs in (first, second))
        return f"{a:.3g} ÷ {b:.3g} = {interval(error_ratio(first, second))}"

    leads, integral = [], []
    for pde, optimizer in product(verdicts.CONTROLLED, verdicts.OPTIMISERS):
        side = find(records, pde=pde, optimizer=optimizer)
        ours, papers = (find(side, part="optimiser", **e) for e in (controls.OURS, controls.PAPERS))
        if second := find(ours, variant=2):
            linear = least_squares(records, pde)
            row = [f"`{pde}`", optimizer, lead(find(ours, variant=1), second)]
            row += [lead(find(papers, variant=1), find(papers, variant=2))]
            row += [lead(find(side, part="equal time"), second)]
            row += [f"{linear / mean(second):.2f}" if linear else "–"]
            leads.append(row)
        if informed := find(side, part="integral"):
            integral.append(
                [optimizer, *(lead(cell(side, pde, "data", v), informed) for v in (2, 5))]
            )

    groups = defaultdict(list)
    for r in records:
        if "encoded" in r:
            groups[r["part"], flags(r["settings"]), r["encoded"]].append(r)
    head = "Problem | Optimiser | Our encoding | The paper's | In equal time | Least squares ÷ 2"
    return {
        "controls": table(head, leads),
        "integral": table("Optimiser | Variant 2 ÷ 2 with Φ | Variant 5 ÷ 2 with Φ", integral),
        "every_control": table(
            "Control | Flags | Encoding on | Error",
            ([*name, error(runs)] for name, runs in groups.items()),
        ),
    }


def headline(records: list[Record], optimizer: str) -> str:
    """The README's table: one optimiser's means, variant 2 as it comes, and least squares."""
    own, default = (find(records, optimizer=name) for name in (optimizer, da.Config.optimizer))

    def row(pde: str, loss: str) -> list[str]:
        cells = [*(cell(own, pde, loss, v) for v in da.VARIANTS), cell(default, pde, loss, 2)]
        errors = [mean(runs) if runs else None for runs in cells]
        errors += [least_squares(records, pde) if loss == "data" else None]
        return [f"`{pde}`", loss, *(short(e, 1) if e else "–" for e in errors)]

    head = "Problem | Loss | Variant 1 | 2 | 3 | 4 | 5 | 2, with the finish | Least squares"
    return table(head, starmap(row, PAIRS))


def judgement(checks: list[Check]) -> str:
    """One claim's verdict, its ratios, and how they divide."""
    ratios = [check.estimate[0] for check in checks if check.estimate]
    measured = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    if len(ratios) > 6:
        measured = f"{min(ratios):.2f} to {max(ratios):.2f}"
    words = {verdicts.HOLDS: "for", verdicts.FAILS: "against", verdicts.OPEN: "unclear"}
    sides = Counter(words.get(c.verdict, "on a CPU") if c.estimate else "not run" for c in checks)
    order = [*words.values(), "on a CPU", "not run"]
    tally = ", ".join(f"{sides[word]} {word}" for word in order if sides[word])
    return f"**{verdicts.verdict(checks)}**: {measured or '–'} ({tally})"


def claims_table(checks: list[Check]) -> str:
    def row(number: int, text: str) -> list[object]:
        return [number, text, judgement([c for c in checks if c.claim == number])]

    return table("Claim | The paper says | Verdict", starmap(row, verdicts.CLAIMS.items()))


def study_tables(records: list[Record]) -> dict[str, str]:
    tables = control_tables(records)
    for optimizer in verdicts.OPTIMISERS:
        own = find(records, optimizer=optimizer)
        if not find(own, part="cells") and not find(own, part="times"):
            continue
        checks = verdicts.study_checks(own)
        made = paper_tables(own)
        made["headline"] = headline(records, optimizer)
        made |= {"checks": checks_table(checks), "claims": claims_table(checks)}
        tables |= {f"{name}, {optimizer}": rows for name, rows in made.items()}
    return tables


def check_study(records: list[Record]) -> None:
    if not records:
        raise ValueError("the file has no results of this preset: check --results and --preset")
    if any("steps" in r["settings"] for r in find(records, part="cells")):
        raise ValueError("the file holds a trial made with --steps, which is not the study")


def write_study(records: list[Record], docs: Path) -> None:
    check_study(records)
    publish(study_tables(records), docs)


# The paper preset -----------------------------------------------------------------------------

QUOTED = {  # of variant 2 on dr, by loss and depth; the paper's other errors are not known to us
    ("data", 1): "3.4e-3, derived",
    ("data", 4): "2.3e-3, derived",
    ("data", 8): "1.626e-3, quoted",
    ("physics", 1): "3.0e-3, derived",
    ("physics", 4): "1.8e-3, derived",
    ("physics", 8): "1.633e-3, quoted",
}


def paper_preset_tables(records: list[Record]) -> dict[str, str]:
    rehearsed, whole = [], []
    for pde, loss in PAIRS:
        if found := find(records, part="rehearsal", pde=pde, loss=loss):
            batch = "{functions} × {points} × {steps}".format(**found[0]["config"])
            cells = [find(found, variant=v, depth=depth) for v, depth in MODELS]
            errors = [f"{mean(runs):.3f}" if runs else "–" for runs in cells]
            trivial = f"{mean(found, 'mean_solution_error'):.2f}"
            rehearsed.append([f"`{pde}`", loss, batch, *errors, trivial])
        for v, depth in MODELS:
            if runs := cell(records, pde, loss, v, depth):
                quoted = QUOTED.get((loss, depth), "–") if (pde, v) == ("dr", 2) else "–"
                lead = error_ratio(cell(records, pde, loss, 1), runs) if v > 1 else None
                cards = ", ".join(sorted({run["device"] for run in runs}))
                ours = f"{short(mean(runs))} ({len(runs)})"
                cost = f"{mean(runs, 'train_seconds'):.0f} s, {cards}"
                whole.append([f"`{pde}`", loss, v, depth, ours, quoted, interval(lead), cost])
    timed = find(records, part="times")
    checks = [check for check in verdicts.study_checks(records) if check.claim in (7, 8)]
    return {
        "table5, paper": paper_tables(timed)["table5"] if timed else NOT_RUN,
        "costs, paper": checks_table(checks),
        "rehearsal": table(
            "Problem | Loss | Functions × points × steps | Variant 1 | 2 | 3 | 4 | 5 | "
            "2, depth 2 | depth 4 | depth 8 | Mean solution",
            rehearsed,
        ),
        "whole": table(
            "Problem | Loss | Variant | Depth | Error (seeds) | The paper's | Variant 1 ÷ this | "
            "Training",
            whole,
        ),
    }


def write_paper(records: list[Record], docs: Path) -> None:
    """A file of whole cells alone leaves the rehearsal's table as it is, and the other way too."""
    check_study(records)
    if any(r["config"]["optimizer"] != "adam" for r in find(records, part="cells")):
        raise ValueError("the file holds cells made with --optimizer, which are not the paper's")
    tables = paper_preset_tables(records) | {"checks": checks_table(verdicts.study_checks(records))}
    publish({name: rows for name, rows in tables.items() if rows != NOT_RUN}, docs)


# The benchmark --------------------------------------------------------------------------------

COSTS = "Error | Training s | Step ms | Compile s | Inference ms | Peak GB"
COSTS_OF_A_RUN = "train_seconds", "compile_seconds", "peak_gb"


def costs(r: Record) -> list[str]:
    times = f"{r['train_seconds']:.0f}", f"{r['step_ms']:.1f}", f"{r['compile_seconds']:.0f}"
    return [short(r["error_mean"]), *times, f"{r['inference_ms']:.1f}", f"{r['peak_gb']:.1f}"]


def label(r: Record) -> str:
    s = r["settings"]
    if r["kind"] == "training":
        return f"Variant {s['variant']}"
    schedule = "cosine from" if s["decay"] else "constant"
    return f"DeepXDE, {s['activation']}, {schedule} {s['learning_rate']:g}"


def benchmark_tables(records: list[Record]) -> dict[str, str]:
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
        "presets": table(
            "Flags | Training s | Compile s | Peak GB",
            ([flags(r["settings"]), *(f"{r[k]:.1f}" for k in COSTS_OF_A_RUN)]
             for r in find(records, kind="cost")),
        ),
        "forms": table(
            "Problem | Loss | A step with `one_head` ÷ with `one_head_fast`",
            ([f"`{r['settings']['pde']}`", r["settings"]["loss"], f"{r['ratio']:.2f}"]
             for r in find(records, kind="attention_forms")),
        ),
        "peer": table(
            f"Loss | Model | {COSTS}",
            ([r["settings"]["loss"], label(r), *costs(r)] for r in find(records, part="peer")),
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
        "others": table(
            "Flags | Error",
            map(flags_row, find(records, part="long") + find(records, part="labels")),
        ),
        "departures": table("Flags | Error", map(flags_row, find(records, part="departures"))),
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
    if not records:
        raise ValueError("the file has no results: run a part first, or check --results")
    tables = benchmark_tables(records)
    publish({name: rows for name, rows in tables.items() if rows != NOT_RUN}, docs)
    if find(records, part="peer"):
        draw_benchmark(records).savefig(docs / "figures/benchmark.png")
