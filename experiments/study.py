"""The paper's study: 30 cells and a depth sweep, each through the main file's command line."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import baseline
import jobs
import report
from jobs import Job, Record, find, named, read
from verdicts import DEPTHS, PAIRS

import deeponet_attention as da
from solvers import InputError

MODES = {
    "list": "print the runs' commands, to start them elsewhere",
    "times": "time each cell briefly, on an idle machine",
    "controls": "tune variant 1, and train it for as long as variant 2",
    "refine": "refine variant 2, and the tuned variant 1",
    "ablation": "the paper's method, then our encodings, then SOAP",
    "sizes": "print Tables 1 and 2: settings and parameters",
    "report": "write the tables and verdicts",
}


def cells(flags: argparse.Namespace) -> list[Record]:
    """The chosen cells. Variants 1 and 2 give the paper's main ratio, so they come first."""
    models = [(variant, 1) for variant in da.VARIANTS] + [(2, depth) for depth in DEPTHS[1:]]
    every = [(*pair, *model) for pair in PAIRS for model in models]
    wanted = set(product(flags.pde, flags.loss, flags.variant, flags.depth))
    chosen = [cell for cell in every if cell in wanted and (cell[0] == "dr" or cell[3] == 1)]
    chosen.sort(key=lambda cell: cell[2:] not in models[:2])
    shared = dict(preset=flags.preset) | ({} if flags.steps is None else dict(steps=flags.steps))
    return [dict(zip(("pde", "loss", "variant", "depth"), c, strict=True)) | shared for c in chosen]


def folder(out: Path, settings: Record, seed: int) -> Path:
    words = (v if isinstance(v, str) else f"{k}{v}" for k, v in settings.items())
    return out / "-".join(words) / f"seed{seed}"


def command(settings: Record, seed: int, out: Path) -> list[str]:
    pairs = settings | {"seeds": seed, "out": folder(out, settings, seed)}
    words = (word for name, value in pairs.items() for word in (da.flag(name), str(value)))
    return [str(HERE.parent / "deeponet_attention.py"), *words]


def train(settings: Record, seed: int, out: Path, deadline: float | None = None) -> Record:
    """The main file resumes an unfinished run, and reuses a finished one."""
    place = folder(out, settings, seed)
    place.parent.mkdir(parents=True, exist_ok=True)
    with place.with_suffix(".log").open("ab") as log:
        arguments = [sys.executable, *command(settings, seed, out)]
        left = deadline and deadline - time.monotonic()
        if status := subprocess.run(arguments, stdout=log, stderr=log, timeout=left).returncode:
            raise InputError(f"exit status {status}; see {log.name}")
    (run,) = json.loads((place / "result.json").read_bytes())["runs"]  # a folder for each seed
    kept = "error_mean error_std mean_solution_error least_squares_error train_seconds device"
    errors = [float(f"{error:.3g}") for error in run["errors"]]  # for the paired bootstrap
    return {name: run[name] for name in kept.split() if name in run} | {"errors": errors}


def trained(part: str, settings: Record, seed: int, flags: argparse.Namespace) -> Job:
    return named(part, settings, seed), partial(train, settings, seed, flags.out, flags.deadline)


def refine(settings: Record, seed: int, out: Path) -> Record:
    train(settings, seed, out)
    return jobs.measured("refined", checkpoint=f"{folder(out, settings, seed)}/seed{seed}.npz")


def timing_jobs(rivals: list[Record]) -> Iterator[Job]:
    """The first job to run times them all in one process, so that a slow spell hits each alike."""
    # A future keeps a failure too, so that the other jobs do not repeat it.
    timed = cache(partial(ThreadPoolExecutor(1).submit, jobs.measured, "cell_times", cells=rivals))
    for i, settings in enumerate(rivals):
        yield named("times", settings, 0), partial(lambda i: timed().result()["cells"][i], i)


def baseline_jobs(ours: Record, flags: argparse.Namespace) -> Iterator[Job]:
    """Search variant 1's flags, give it variant 2's time, and train both."""
    best = yield from baseline.search(ours["pde"], ours["loss"], flags.results)
    timing = dict(part="baseline time", settings=best, seed=0)
    yield timing, partial(baseline.equal_time, best)
    for timed, seed in product(find(read(flags.results), **timing), flags.seeds):
        yield trained("baseline", best | {"steps": timed["steps"]}, seed, flags)
        yield trained("cells", ours, seed, flags)


def plan(flags: argparse.Namespace) -> Iterator[Job]:
    chosen = cells(flags)
    ours = [cell for cell in chosen if (cell["variant"], cell["depth"]) == (2, 1)]
    if flags.times:
        for pde in flags.pde:
            yield from timing_jobs([cell for cell in chosen if cell["pde"] == pde])
    elif flags.controls:
        for cell in ours:
            yield from baseline_jobs(cell, flags)
    elif flags.refine:
        for seed, cell in product(flags.seeds, ours):
            tuned = find(read(flags.results), part="baseline", pde=cell["pde"], loss=cell["loss"])
            for model in cell, *(run["settings"] for run in tuned[:1]):
                yield named("refined", model, seed), partial(refine, model, seed, flags.out)
    elif flags.ablation:
        both = [cell for cell in chosen if tuple(cell.values())[:4] in report.ABLATED]
        for seed, (part, settings), cell in product(flags.seeds, report.ABLATION.values(), both):
            yield trained(part, cell | settings, seed, flags)
    else:
        yield from (trained("cells", cell, seed, flags) for seed in flags.seeds for cell in chosen)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    modes, add = parser.add_mutually_exclusive_group(), parser.add_argument
    for mode, text in MODES.items():
        modes.add_argument(f"--{mode}", action="store_true", help=text)
    modes.add_argument("--minutes", type=float, help="stop training after this long")
    filters: Record = dict(pde=da.BENCHMARKS, variant=da.VARIANTS, depth=DEPTHS)
    for name, values in (filters | {"loss": ("data", "physics")}).items():
        every = list(values)
        add(f"--{name}", nargs="+", type=type(every[0]), choices=every, default=every)
    add("--preset", choices=da.CHOICES["preset"], default="cpu")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--steps", type=int, help="in place of the preset's, for a trial")
    add("--out", type=Path, default=Path("runs/study"), help="default: runs/study")
    add("--results", type=Path, help="default: study.json in --out; for --report, the recorded one")
    add("--docs", type=Path, default=HERE.parent / "docs", help="where --report writes")
    flags = parser.parse_args(argv)
    flags.results = flags.results or (HERE if flags.report else flags.out) / "study.json"
    flags.deadline = flags.minutes and time.monotonic() + 60 * flags.minutes
    return flags


def work(flags: argparse.Namespace) -> list[str]:
    mode = next((name for name in ("controls", "refine", "ablation") if vars(flags)[name]), None)
    if mode and (flags.preset != "cpu" or flags.steps):
        raise InputError(f"--{mode} has its own settings: drop --preset and --steps")
    if not next(plan(flags), None):
        cause = f"--{mode} has none of these cells" if mode else "only dr's variant 2 has depths"
        raise InputError(f"{cause}: drop --pde, --loss, --variant or --depth")
    if flags.minutes is not None and not 0 < flags.minutes <= 10**6:
        raise InputError(f"--minutes must be above 0 and at most 10^6, not {flags.minutes}")
    if flags.sizes:
        print(*report.size_tables(flags.preset), sep="\n")
    elif flags.report:
        report.write_study(read(flags.results), flags.docs)
    elif flags.list:
        for seed, settings in product(flags.seeds, cells(flags)):
            print(shlex.join(["python", *command(settings, seed, flags.out)]))
    else:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share a GPU
        return jobs.run_all(plan(flags), flags.results)
    return []


def main(argv: list[str] | None = None) -> int:
    return jobs.exit_status(partial(work, parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
