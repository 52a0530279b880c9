"""The tables and figures of docs/results.md, made from the study's and the benchmark's records.

A table goes between its marks, `<!-- name -->` and `<!-- end -->`, there or in the README.
Those that have no marks are printed. The study's are named with their preset, and with their
optimiser if that is not the preset's: `table3, paper-small` and `table3, cpu-muon`.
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
from verdicts import DEPTHS, PAIRS, Check, Estimate, cell, error_ratio, mean, seconds

import deeponet_attention as da
from deeponet_support.checkpoints import write_text
from deeponet_support.console import say
from solvers import InputError

VARIANTS = " | ".join(f"Variant {v}" for v in da.VARIANTS)
SETTINGS = "width layers train_functions heads max_cycles functions points steps learning_rate"
SETTINGS += " condition_weight"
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


def short(x: float, digits: int = 2) -> str:
    return f"{x:.{digits}e}".replace("e-0", "e-")


def flags(settings: Record) -> str:
    if "seeds" in settings:  # a record counts them, but the flag lists them
        settings = settings | {"seeds": " ".join(map(str, range(settings["seeds"])))}
    return "`" + " ".join(f"{da.flag(k)} {v}" for k, v in settings.items()) + "`"


def table(head: str, rows: Iterable[Sequence[object]]) -> str:
    names, rows = head.split(" | "), list(rows)
    if not rows:
        return ""
    return "".join(f"| {' | '.join(map(str, r))} |\n" for r in [names, ["---"] * len(names), *rows])


def fill(page: str, tables: dict[str, str]) -> str:
    marks = r"(<!-- (\w+(?:, [\w-]+)?) -->\n)(.*?)(<!-- end -->)"
    return re.sub(marks, lambda m: m[1] + tables.get(m[2], m[3]) + m[4], page, flags=re.DOTALL)


def publish(tables: dict[str, str], docs: Path) -> None:
    """A table that the file has no records for is left as it is."""
    tables = {name: rows for name, rows in tables.items() if rows}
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
    weights = jax.eval_shape(lambda: da.init_params(config, da.pde_for(config), 0))
    return sum(x.size for x in jax.tree.leaves(weights))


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


def by_variant(entry: Callable[[str, str, int], object]) -> str:
    rows = [[f"`{p}`", loss, *(entry(p, loss, v) for v in da.VARIANTS)] for p, loss in PAIRS]
    return table(f"Problem | Loss | {VARIANTS}", (row for row in rows if set(row[2:]) != {"–"}))


def size_tables(preset: str) -> tuple[str, str]:
    """Tables 1 and 2, which need no runs."""
    configs = [da.configure(pde=pde, loss=loss, preset=preset) for pde, loss in PAIRS]
    settings = [[da.flag(k), *(f"{getattr(c, k):g}" for c in configs)] for k in SETTINGS.split()]
    return (
        table("Flag | " + " | ".join(f"`{p}` {loss}" for p, loss in PAIRS), settings),
        by_variant(
            lambda p, loss, v: f"{parameters(pde=p, loss=loss, variant=v, preset=preset):,}"
        ),
    )


def paper_tables(records: list[Record]) -> dict[str, str]:
    preset = records[0]["config"]["preset"]

    def depth_row(depth: int) -> list[object]:
        row: list[object] = [depth, f"{parameters(depth=depth, preset=preset):,}"]
        for loss in "data", "physics":
            runs, timed = (cell(records, "dr", loss, 2, depth, part) for part in ("cells", "times"))
            row += [error(runs), time(timed)]
        return row

    return {
        "table3": by_variant(lambda *key: error(cell(records, *key))),
        "table4": table(
            "Depth | Parameters | Data: error | Time | Physics: error | Time",
            [row for row in map(depth_row, DEPTHS) if set(row[2:]) != {"–"}],
        ),
        "table5": by_variant(lambda pde, loss, v: time(cell(records, pde, loss, v, part="times"))),
    }


def control_tables(records: list[Record]) -> dict[str, str]:
    """The default beside the tuned variant 1 and least squares, which needs no network."""
    default = find(records, optimizer=da.Config.optimizer)
    headline, baseline, beyond = [], [], []
    for pde, loss in PAIRS:
        tuned, ours = cell(records, pde, loss, 1, part="baseline"), cell(default, pde, loss, 2)
        linear = find(records, part="no network", pde=pde) if loss == "data" else []
        if lead := error_ratio(tuned, ours):
            shown = [*(cell(default, pde, loss, v) for v in da.VARIANTS), tuned]
            row = [f"`{pde}`", loss, *(short(mean(runs), 1) if runs else "–" for runs in shown)]
            row += [f"{lead[0]:.1f}×", short(linear[0]["beyond"]["usual"], 1) if linear else "–"]
            headline.append(row)
            trials = len(find(records, part="baseline search", pde=pde, loss=loss))
            spent = find(records, part="baseline time", pde=pde, loss=loss)[0]["rival_seconds"]
            baseline.append([flags(needed(tuned[0])), trials, round(spent), interval(lead)])
        models = [*(find(records, part="beyond", pde=pde, variant=v) for v in (1, 2, 5)), linear]
        for kind in linear[0]["beyond"] if linear else ():
            errors = ([run["beyond"][kind] for run in runs] for runs in models)
            means = (short(np.mean(each), 1) if each else "–" for each in errors)
            beyond.append([f"`{pde}`", kind, *means])
    head = f"Problem | Loss | {VARIANTS} | 1, tuned | Lead | Least squares"
    return {
        "headline": table(head, headline),
        "baseline": table("Flags | Trials | Seconds | Its error ÷ variant 2's", baseline),
        "beyond": table("Problem | Inputs | Variant 1, tuned | 2 | 5 | Least squares", beyond),
    }


def needed(run: Record) -> Record:
    """The run's settings, less those that the preset gives anyway."""
    chosen = {name: run["settings"][name] for name in ("pde", "loss", "variant", "optimizer")}
    preset = da.configure(**chosen)
    return chosen | {k: v for k, v in run["settings"].items() if v != getattr(preset, k)}


def draw_widths(records: list[Record]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, pde in zip(figure.subplots(1, 3, sharey=True), da.BENCHMARKS, strict=True):
        own = find(records, pde=pde, seed=0)
        for r in find(own, part="no network"):
            axes.loglog(r["widths"], r["floors"], "k--", label="floor of a dot product")
        ours = cell(find(own, optimizer=da.Config.optimizer), pde, "data", 2)
        for v, runs in (1, cell(own, pde, "data", 1, part="baseline")), (2, ours):
            runs = runs + find(own, part="widths", variant=v)
            line = np.array(sorted((r["config"]["width"], r["error_mean"]) for r in runs))
            axes.loglog(*line.reshape(-1, 2).T, "o-", label=f"variant {v}" + ", tuned" * (v == 1))
        axes.set(title=pde, xlabel="width p", ylim=(1e-5, 1), ylabel="mean relative L2 error")
        axes.set_xticks(ticks := [4, 8, 16, 32, 64, 128, 256], map(str, ticks))
        axes.minorticks_off()
        axes.label_outer()
    axes.legend(loc="lower left")
    return figure


def measured(checks: list[Check]) -> str:
    """The range of a claim's ratios, and which is the least."""
    ratios = sorted((check.estimate[0], check.label) for check in checks if check.estimate)
    if not ratios:
        return "–"
    (low, label), (high, _) = ratios[0], ratios[-1]
    return f"{low:.2g} ({label})" + f" to {high:.2g}" * (len(ratios) > 1)


def claims_table(records: list[Record]) -> str:
    checks, rows = verdicts.checks_of_the_paper(records), []
    for number, text in verdicts.CLAIMS.items():
        own = [check for check in checks if check.claim == number]
        rows.append([number, text, measured(own), verdicts.verdict(own)])
    return table("Claim | The paper says | We measured | Verdict", rows)


def mean_of_seeds(runs: list[Record]) -> str:
    return f"{short(mean(runs), 1)} ({len(runs)})" if runs else "–"


def quoted_table(records: list[Record]) -> str:
    """The paper's known errors, beside those of its two presets."""
    presets = [find(records, preset=name) for name in ("paper", "paper-small")]
    rows = []
    for (loss, variant, depth), quoted in QUOTED.items():
        runs = [cell(own, "dr", loss, variant, depth) for own in presets]
        rows.append([loss, variant, depth, quoted, *map(mean_of_seeds, runs)])
    return table("Loss | Variant | Depth | The paper | `paper` | `paper-small`", rows)


def ablation_table(records: list[Record]) -> str:
    rows = []
    for change, (part, settings) in verdicts.ABLATION.items():
        own = find(records, **settings | {"optimizer": da.configure(**settings).optimizer})
        runs = [cell(own, "dr", "data", *model, part) for model in verdicts.FOLLOWED]
        rows.append([change, *map(mean_of_seeds, runs)])
    return table("Method | Variant 1 | Variant 2", rows)


def study_tables(records: list[Record]) -> dict[str, str]:
    tables = control_tables(find(records, preset="cpu"))
    tables |= {"claims": claims_table(records), "quoted": quoted_table(records)}
    tables["ablation"] = ablation_table(records) if find(records, part="ablation") else ""
    methods: dict[str, list[Record]] = {}
    for run in find(records, part="cells") + find(records, part="times"):
        preset, optimizer = run["config"]["preset"], run["config"]["optimizer"]
        usual = optimizer == da.configure(preset=preset).optimizer
        methods.setdefault(preset if usual else f"{preset}-{optimizer}", []).append(run)
    for method, own in methods.items():
        made = paper_tables(own) | {"checks": checks_table(verdicts.study_checks(own))}
        tables |= {f"{name}, {method}": rows for name, rows in made.items()}
    return tables


def check_study(records: list[Record]) -> None:
    if not records:
        raise InputError("the file has no results: check --results")
    if any("steps" in r["settings"] for r in find(records, part="cells")):
        raise InputError("the file holds a trial made with --steps, which is not the study")
    configs = [run["config"] for run in find(records, part="cells")]
    for run in find(records, part="cells"):
        if run["config"] != asdict(da.configure(**run["settings"])):
            raise InputError("the file holds runs of an earlier release: report them with that one")
    if any(config["preset"] != "cpu" and config["optimizer"] != "adam" for config in configs):
        raise InputError("the file holds cells made with --optimizer, which are not the paper's")


def write_study(records: list[Record], docs: Path) -> None:
    check_study(records)
    publish(study_tables(records), docs)
    if find(records, part="widths"):
        draw_widths(records).savefig(docs / "figures/widths.png", dpi=110)


# The benchmark --------------------------------------------------------------------------------

UNTIMED = "long", "labels"  # these parts may share the machine
MEASURED = dict(error_mean="Error", train_seconds="Training (s)", compile_seconds="Compiling (s)")
MEASURED |= dict(step_ms="A step (ms)", inference_ms="Inference (ms)", peak_gb="Peak memory (GB)")
MEASURED |= dict(seconds="Time (s)", ratio="Ratio")


def benchmark_tables(records: list[Record]) -> dict[str, str]:
    """One for each part: a row for each record, and a column for each thing that it measured."""

    def label(r: Record) -> str:
        if r["kind"] != "deepxde":
            return flags(r["settings"])
        schedule = "cosine from" if r["settings"]["decay"] else "constant"
        return "DeepXDE, {loss}, {activation}, {} {learning_rate}".format(schedule, **r["settings"])

    def entry(r: Record, name: str) -> str:
        digits = 2 if name == "ratio" else 1
        return short(r[name]) if "error" in name else f"{r[name]:.{digits}f}"

    tables = {}
    for part in dict.fromkeys(r["part"] for r in records):
        runs = find(records, part=part)
        names = [name for name in MEASURED if any(r.get(name) for r in runs)]
        names = names[:1] if part in UNTIMED else names
        rows = ([label(r), *(entry(r, name) if name in r else "–" for name in names)] for r in runs)
        tables[part] = table(" | ".join(["Run", *(MEASURED[name] for name in names)]), rows)
    return tables


def write_benchmark(records: list[Record], docs: Path) -> None:
    if not records:
        raise InputError("the file has no results: run a part first, or check --results")
    publish(benchmark_tables(records), docs)
