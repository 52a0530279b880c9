"""The paper's study: 30 cells and a depth sweep, each through the main file's command line.

python experiments/study.py --seeds 0 1 2     train what is unfinished
python experiments/study.py --minutes 60      the same, but stop in time: for a rented GPU
python experiments/study.py --list            print those commands, to run them elsewhere
python experiments/study.py --times           time each cell briefly, on an idle machine
python experiments/study.py --controls        a tuned variant 1, other widths, and other inputs
python experiments/study.py --ablation        from the paper's method to ours, a change at a time
python experiments/study.py --sizes           print Tables 1 and 2: settings and parameters
python experiments/study.py --report          write the tables, verdicts and figures
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import cache, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import baseline
import controls
import jobs
import numpy as np
import report
from jobs import Job, Record, find, read, scores
from verdicts import ABLATION, DEPTHS, FOLLOWED, MODELS, PAIRS

import deeponet_attention as da
from solvers import InputError

MAIN = HERE.parent / "deeponet_attention.py"
SHARED = "preset", "optimizer", "steps"  # flags that go to every cell
# These give the paper's main ratio with both losses, then try the cell most likely to stall.
TELLING = [("dr", loss, v, 1) for loss in ("data", "physics") for v in (1, 2)]
TELLING += [("poisson", "physics", 2, 1)]


def cells(flags: argparse.Namespace) -> list[Record]:
    """The chosen cells, the most telling first, then those of the quick data loss."""
    every = [(pde, loss, v, depth) for pde, loss in PAIRS for v, depth in MODELS]
    every = [values for values in every if values[0] == "dr" or values[3] == 1]
    every.sort(key=lambda values: (values not in TELLING, values[1]))
    wanted = set(product(flags.pde, flags.loss, flags.variant, flags.depth))
    shared = {k: v for k in SHARED if (v := getattr(flags, k)) is not None}
    names = "pde", "loss", "variant", "depth"
    chosen = [values for values in every if values in wanted]
    return [dict(zip(names, v, strict=True)) | shared for v in chosen]


def folder(out: Path, settings: Record, seed: int) -> Path:
    words = (v if isinstance(v, str) else f"{k}{v}" for k, v in settings.items())
    return out / "-".join(words) / f"seed{seed}"


def command(settings: Record, seed: int, out: Path) -> list[str]:
    script = MAIN.relative_to(Path.cwd()) if MAIN.is_relative_to(Path.cwd()) else MAIN
    pairs = settings | {"seeds": seed, "out": folder(out, settings, seed)}
    return [str(script), *(word for k, v in pairs.items() for word in (da.flag(k), str(v)))]


@cache
def compiler_cache() -> TemporaryDirectory:
    """It ends with this process. A compiler that is killed leaves a file there cut short."""
    return TemporaryDirectory(prefix="deeponet-compiled-")


@contextmanager
def preparing(settings: Record | None, deadline: float) -> Iterator[dict[str, str]]:
    """Compile this cell meanwhile. Yields the variables with which a run finds such work."""
    cache = dict(JAX_COMPILATION_CACHE_DIR=compiler_cache().name)
    variables = cache | dict(XLA_PYTHON_CLIENT_PREALLOCATE="false") | dict(os.environ)
    if not settings:
        yield variables
        return
    arguments, silent = jobs.measure_command("prepare", **settings), subprocess.DEVNULL
    with subprocess.Popen(arguments, stdout=silent, stderr=silent, env=variables) as process:
        try:
            yield variables
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
        finally:
            process.kill()


def train(
    settings: Record, seed: int, out: Path, deadline: float | None = None,
    following: Record | None = None,
) -> Record:  # fmt: skip
    """The main file resumes an unfinished run, and reuses a finished one."""
    place = folder(out, settings, seed)
    place.parent.mkdir(parents=True, exist_ok=True)
    meanwhile = preparing(following, deadline) if deadline else nullcontext()
    with place.with_suffix(".log").open("ab") as log, meanwhile as variables:
        arguments = [sys.executable, *command(settings, seed, out)]
        left = None if deadline is None else deadline - time.monotonic()
        ended = subprocess.run(arguments, stdout=log, stderr=log, timeout=left, env=variables)
        if ended.returncode:
            raise InputError(f"exit status {ended.returncode}; see {log.name}")
    runs = json.loads((place / "result.json").read_bytes())["runs"]
    run = next(run for run in runs if run["seed"] == seed)
    with np.load(place / f"seed{seed}.npz") as saved:
        history = np.sum([saved[k] for k in saved if k.startswith("state/history/")], axis=0)
    fifths = np.array_split(history, min(5, len(history)))
    losses = [float(f"{part.mean():.3g}") for part in fifths]  # a stall or a blow-up shows here
    return scores(run) | {"mean_solution_error": run["mean_solution_error"], "losses": losses}


def timing_jobs(rivals: list[Record], results: Path) -> Iterator[Job]:
    """The first job to run times them all in one process, so that a slow spell hits each alike."""
    names = [named("times", settings, 0) for settings in rivals]

    @cache
    def timed() -> list[tuple[Record, Record]]:
        left = [name["settings"] for name in names if not jobs.finished(name, results)]
        try:
            return list(zip(left, jobs.measured("cell_times", cells=left)["cells"], strict=True))
        except ValueError:  # the process died, and nothing says which cell killed it
            return []

    def times(settings: Record) -> Record:
        found = next((record for cell, record in timed() if cell == settings), None)
        found = found or jobs.measured("cell_times", cells=[settings])["cells"][0]
        if "failure" in found:
            raise InputError(found["failure"])
        return found

    for name in names:
        yield name, partial(times, name["settings"])


def named(part: str, settings: Record, seed: int) -> Record:
    return dict(part=part, settings=settings, seed=seed, config=asdict(da.configure(**settings)))


def trained(part: str, settings: Record, seed: int, out: Path) -> Job:
    return named(part, settings, seed), partial(train, settings, seed, out)


def baseline_jobs(side: Record, flags: argparse.Namespace) -> Generator[Job, None, Record]:
    """Search variant 1's flags, give it variant 2's time, and train both. Returns its flags."""
    best = yield from baseline.search(side["pde"], side["loss"], lambda: read(flags.results))
    timing = dict(part="baseline time", settings=best, seed=0)
    yield timing, partial(baseline.equal_time, **best)
    if not (timed := find(read(flags.results), **timing)):
        raise InputError("variant 1 could not be timed beside variant 2")
    steps = timed[0]["steps"]
    for run in find(read(flags.results), part="baseline", **best):
        if abs(run["settings"]["steps"] / steps - 1) <= 0.1:  # timings differ this much by chance
            steps = run["settings"]["steps"]
    best = best | {"steps": steps}
    for seed in flags.seeds:
        yield trained("baseline", best, seed, flags.out)
        yield trained("cells", side, seed, flags.out)
    return best


def beyond(settings: Record, seed: int, out: Path) -> Record:
    train(settings, seed, out)
    return controls.of_checkpoint(folder(out, settings, seed) / f"seed{seed}.npz")


def control_jobs(flags: argparse.Namespace) -> Iterator[Job]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # its runs share the card
    for side in cells(flags):
        if (side["variant"], side["depth"]) != (2, 1):
            continue
        tuned = yield from baseline_jobs(side, flags)
        if side["loss"] != "data":
            continue
        name = dict(part="no network", settings=dict(pde=side["pde"], preset="cpu"), seed=0)
        yield name, partial(controls.without_a_network, side["pde"])
        for model, width in product([tuned, side], controls.WIDTHS):
            if width != da.configure(**model).width:
                yield trained("widths", model | {"width": width}, 0, flags.out)
        for model, seed in product([tuned, side, side | {"variant": 5}], flags.seeds):
            yield named("beyond", model, seed), partial(beyond, model, seed, flags.out)


def ablation_jobs(flags: argparse.Namespace) -> Iterator[Job]:
    for seed, (part, settings), cell in product(flags.seeds, ABLATION.values(), cells(flags)):
        model = cell["variant"], cell["depth"]
        if (cell["pde"], cell["loss"]) == ("dr", "data") and model in FOLLOWED:
            yield trained(part, cell | settings, seed, flags.out)


def plan(flags: argparse.Namespace) -> Iterator[Job]:
    if flags.times:
        # A problem's cells compile at once if there are cores for it, and else one loss's.
        shared = ["pde"] if jobs.cores() >= 8 else ["loss", "pde"]
        groups = defaultdict(list)
        for settings in cells(flags):
            groups[tuple(settings[name] for name in shared)].append(settings)
        for rivals in groups.values():
            yield from timing_jobs(rivals, flags.results)
    elif flags.controls:
        yield from control_jobs(flags)
    elif flags.ablation:
        yield from ablation_jobs(flags)
    else:
        deadline = None if flags.minutes is None else time.monotonic() + 60 * flags.minutes
        names = [named("cells", cell, seed) for seed, cell in product(flags.seeds, cells(flags))]
        for i, name in enumerate(names):
            left = (n["settings"] for n in names[i + 1 :] if not jobs.finished(n, flags.results))
            following = next(left, None) if deadline else None
            work = partial(train, name["settings"], name["seed"], flags.out, deadline, following)
            yield name, work


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes, add = parser.add_mutually_exclusive_group(), parser.add_argument
    for mode in "list", "times", "controls", "ablation", "sizes", "report":
        modes.add_argument(f"--{mode}", action="store_true")
    modes.add_argument("--minutes", type=float, help="stop training after this long")
    filters: Record = dict(pde=da.BENCHMARKS, variant=da.VARIANTS, depth=DEPTHS)
    for name, values in (filters | {"loss": ("data", "physics")}).items():
        every = list(values)
        add(f"--{name}", nargs="+", type=type(every[0]), choices=every, default=every)
    add("--preset", choices=da.CHOICES["preset"], default="cpu")
    add("--optimizer", help="in place of the preset's")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--steps", type=int, help="in place of the preset's, for a trial")
    add("--out", type=Path, default=Path("runs/study"), help="default: runs/study")
    add("--results", type=Path, help="default: study.json in --out; for --report, the recorded one")
    add("--docs", type=Path, default=HERE.parent / "docs", help="where --report writes")
    flags = parser.parse_args(argv)
    flags.results = flags.results or (HERE if flags.report else flags.out) / "study.json"
    return flags


def main(argv: list[str] | None = None) -> int:
    flags = parse(argv)

    def work() -> list[str]:
        if not cells(flags):
            raise InputError("no cell fits: depths above 1 belong to --pde dr --variant 2")
        changed = flags.preset != "cpu" or flags.steps or flags.optimizer
        if changed and (flags.controls or flags.ablation):
            mode = "--controls" if flags.controls else "--ablation"
            raise InputError(f"{mode} has its own settings: drop --preset, --steps, --optimizer")
        if flags.ablation and not list(plan(flags)):
            raise InputError(
                "--ablation follows variants 1 and 2 on dr with data: drop the filters"
            )
        if flags.controls and (2 not in flags.variant or 1 not in flags.depth):
            raise InputError("--controls needs variant 2 at depth 1: drop --variant and --depth")
        if flags.minutes is not None and not 0 < flags.minutes <= 10**6:
            raise InputError(f"--minutes must be above 0 and at most 10^6, not {flags.minutes}")
        if flags.sizes:
            print(*report.size_tables(flags.preset), sep="\n")
            return []
        if flags.report:
            report.write_study(read(flags.results), flags.docs)
            return []
        if flags.list:
            for seed, settings in product(flags.seeds, cells(flags)):
                print(shlex.join(["python", *command(settings, seed, flags.out)]))
            return []
        total = None if flags.controls else len(list(plan(flags)))  # controls await a search
        return jobs.run_all(plan(flags), flags.results, total)

    return jobs.exit_status(work)


if __name__ == "__main__":
    sys.exit(main())
