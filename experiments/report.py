"""The tables of docs/results.md and the README, made from the records.

A table goes between its marks, `<!-- name -->` and `<!-- end -->`. Those that have no marks are
printed. The study's are named with their preset, as in `table3, paper-small`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
import verdicts
from jobs import Record, find
from verdicts import DEPTHS, PAIRS, Check, cell, error_ratio

import deeponet_attention as da
from deeponet_support.checkpoints import write_text
from deeponet_support.console import say
from solvers import InputError

QUOTED = {  # on dr, by loss, variant and depth; the paper's other errors are not known to us
    ("data", 1, 1): "8e-3 or more, derived",
    ("data", 2, 1): "3.4e-3, derived",
    ("data", 2, 4): "2.3e-3, derived",
    ("data", 2, 8): "1.626e-3, quoted",
    ("physics", 1, 1): "7e-3 or more, derived",
    ("physics", 2, 1): "3.0e-3, derived",
    ("physics", 2, 4): "1.8e-3, derived",
    ("physics", 2, 8): "1.633e-3, quoted",
}
ABLATED = ("dr", "data", 1, 1), ("dr", "data", 2, 1)  # (pde, loss, variant, depth)
OUR_ENCODINGS = dict(preset="paper-small", encoding="tuned", max_cycles=2)
ABLATION: dict[str, tuple[str, Record]] = {  # each row's part of the records, and its settings
    "The paper's method": ("cells", dict(preset="paper-small")),
    "Then our encodings": ("ablation", OUR_ENCODINGS),
    "Then SOAP": ("ablation", dict(OUR_ENCODINGS, optimizer="soap")),
}
MEASURED = dict(  # the benchmark's columns
    error_mean="Error", train_seconds="Training (s)", compile_seconds="Compiling (s)",
    first_step="To the first step (s)", load="`load` (s)", one_point="`predict`, one point (s)",
    again="Again (s)", million_points="A million points (s)", with_sensors="`with_sensors` (s)",
    seconds="Start to exit (s)", peak_gb="Peak memory (GB)",
)  # fmt: skip


def short(x: float) -> str:
    return f"{x:.1e}".replace("e-0", "e-")


def mean(runs: list[Record], name: str = "error_mean") -> float:
    return float(np.mean([run[name] for run in runs]))


def error(runs: list[Record]) -> str:
    return f"{short(mean(runs))} ({len(runs)})" if runs else "–"


def flags(settings: Record) -> str:
    return "`" + " ".join(f"{da.flag(k)} {v}" for k, v in settings.items()) + "`"


def table(head: str, rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """A row with only dashes after its labels is left out."""
    names, rows = head.split(" | "), [row for row in rows if set(row[labels:]) != {"–"}]
    lines = [names, ["---"] * len(names), *rows] if rows else []
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def by_pair(head: str, entries: Callable[[str, str], Iterable]) -> str:
    rows = ([f"`{pde}`", loss, *entries(pde, loss)] for pde, loss in PAIRS)
    return table(f"Problem | Loss | {head}", rows, labels=2)


def by_variant(entry: Callable[[str, str, int], str]) -> str:
    head = " | ".join(f"Variant {variant}" for variant in da.VARIANTS)
    return by_pair(head, lambda pde, loss: (entry(pde, loss, v) for v in da.VARIANTS))


def parameters(**settings: Any) -> str:
    config = da.configure(**settings)
    weights = jax.eval_shape(lambda: da.init_params(config, da.pde_for(config), 0))
    return f"{sum(x.size for x in jax.tree.leaves(weights)):,}"


def size_tables(preset: str) -> tuple[str, str]:
    """Tables 1 and 2, which need no runs."""
    names = ["width", "heads", "layers", "train_functions"]
    names += ["functions", "points", "steps", "learning_rate"]
    configs = {(p, loss): da.configure(pde=p, loss=loss, preset=preset) for p, loss in PAIRS}
    return (
        by_pair(" | ".join(map(da.flag, names)), lambda *key: map(vars(configs[key]).get, names)),
        by_variant(lambda pde, loss, v: parameters(pde=pde, loss=loss, variant=v, preset=preset)),
    )


def paper_tables(records: list[Record], preset: str) -> dict[str, str]:
    """Tables 3 to 5, and each ratio behind the verdicts."""

    def spread(*key: Any) -> str:  # in units of 1e-2: mean ± standard deviation (seeds)
        if runs := cell(records, *key):
            return f"{100 * mean(runs):.3g} ± {100 * mean(runs, 'error_std'):.2g} ({len(runs)})"
        return "–"

    def time(pde: str, loss: str, variant: int, depth: int = 1) -> str:
        for run in cell(records, pde, loss, variant, depth, "times"):
            seconds = np.median(run["step_ms"]) * run["config"]["steps"] / 1e3
            return f"{seconds:.0f} s, {run['inference_ms']:.1f} ms"
        return "–"

    def depth_row(depth: int) -> list[object]:
        found = [f("dr", loss, 2, depth) for loss in ("data", "physics") for f in (spread, time)]
        return [depth, parameters(depth=depth, preset=preset), *found]

    depths = "Depth | Parameters | Data: error | Time | Physics: error | Time"
    checks = [[c.claim, c.label, interval(c.estimate)] for c in verdicts.study_checks(records)]
    return {
        "table3": by_variant(spread),
        "table4": table(depths, map(depth_row, DEPTHS), labels=2),
        "table5": by_variant(time),
        "checks": table("Claim | Ratio | Measured (95% interval)", checks, labels=2),
    }


def interval(estimate: verdicts.Estimate) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*estimate) if estimate else "–"


def baseline_tables(records: list[Record]) -> dict[str, str]:
    """Our variant 2 beside the tuned variant 1."""

    def headline(pde: str, loss: str) -> list[str]:
        tuned, ours = cell(records, pde, loss, 1, part="baseline"), cell(records, pde, loss, 2)
        return [error(ours), error(tuned), interval(error_ratio(tuned, ours))]

    def refined(pde: str, loss: str) -> list[str]:
        return [error(cell(records, pde, loss, variant, part="refined")) for variant in (2, 1)]

    def tuned(pde: str, loss: str) -> list[object]:
        for run in find(records, part="baseline", pde=pde, loss=loss):
            found = {k: v for k, v in run["settings"].items() if k not in ("pde", "loss", "preset")}
            return [flags(found), len(find(records, part="baseline search", pde=pde, loss=loss))]
        return ["–", "–"]

    return {
        "headline": by_pair("Variant 2 | Variant 1, tuned | Ratio (95% interval)", headline),
        "refined": by_pair("Variant 2 | Variant 1, tuned", refined),
        "baseline": by_pair("Flags | Trials", tuned),
    }


def claim_row(number: int, checks: list[Check]) -> list[object]:
    """It shows the range of the claim's ratios, and which is the least."""
    own, measured = [check for check in checks if check.claim == number], "–"
    if ratios := sorted((check.estimate[0], check.label) for check in own if check.estimate):
        (low, label), (high, _) = ratios[0], ratios[-1]
        measured = f"{low:.2g} ({label})" + f" to {high:.2g}" * (len(ratios) > 1)
    return [number, verdicts.CLAIMS[number], measured, verdicts.verdict(own)]


def study_tables(records: list[Record]) -> dict[str, str]:
    tables, quoted, ablation = baseline_tables(find(records, preset="cpu")), [], []
    presets = [find(records, preset=name) for name in ("paper", "paper-small")]
    for key, known in QUOTED.items():
        quoted.append([*key, known, *(error(cell(own, "dr", *key)) for own in presets)])
    tables["quoted"] = table("Loss | Variant | Depth | The paper | `paper` | `paper-small`", quoted)
    checks = verdicts.checks_of_the_paper(records)
    claims = [claim_row(number, checks) for number in verdicts.CLAIMS]
    tables["claims"] = table("Claim | The paper says | We measured | Verdict", claims)
    for change, (part, settings) in ABLATION.items():
        own = find(records, **settings | {"optimizer": settings.get("optimizer", "adam")})
        ablation.append([change, *(error(cell(own, *key, part)) for key in ABLATED)])
    tables["ablation"] = table("Method | Variant 1 | Variant 2", ablation)
    for preset in da.CHOICES["preset"]:
        made = paper_tables(find(records, preset=preset), preset)
        tables |= {f"{name}, {preset}": rows for name, rows in made.items()}
    return tables


def write_study(records: list[Record], docs: Path) -> None:
    for run in find(records, part="cells") + find(records, part="times"):
        if run["settings"].keys() & {"steps", "optimizer"}:
            raise InputError("the file holds a trial with --steps or --optimizer: not the study")
        if run["config"] != asdict(da.configure(**run["settings"])):
            raise InputError("the file holds runs of an earlier release: report them with that one")
    publish(study_tables(records) if records else {}, docs)


def benchmark_tables(records: list[Record]) -> dict[str, str]:
    """One for each kind of run: a row for each record, and a column for each thing measured."""
    rows: dict[str, list[Record]] = {}
    for run in records:
        rows.setdefault(run["kind"] if run["part"] == "scaling" else run["part"], []).append(run)

    def label(run: Record) -> str:
        return "DeepXDE " * (run["kind"] == "deepxde") + flags(run["settings"])

    def entry(run: Record, name: str) -> str:
        return short(run[name]) if name == "error_mean" else f"{run[name]:.3g}"

    tables = {}
    for kind, runs in rows.items():
        names = [name for name in MEASURED if all(name in run for run in runs)]
        head = " | ".join(["Run", *(MEASURED[name] for name in names)])
        tables[kind] = table(head, ([label(r), *(entry(r, name) for name in names)] for r in runs))
    return tables


def publish(tables: dict[str, str], docs: Path) -> None:
    """A table that the file has no records for is left as it is."""
    if not tables:
        raise InputError("the file has no results: check --results")
    marks, shown = re.compile(r"(<!-- ([^>]*) -->\n)(.*?)(<!-- end -->)", re.DOTALL), ""
    for page in [docs / "results.md", *docs.parent.glob("README.md")]:
        old = page.read_text("utf-8")
        text = marks.sub(lambda m: m[1] + (tables.get(m[2]) or m[3]) + m[4], old)
        write_text(page, text)
        shown += text
    for name, rows in tables.items():
        if rows and f"<!-- {name} -->" not in shown:
            say(f"{name}:\n{rows}")
