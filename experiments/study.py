"""The paper's study: 30 cells and a depth sweep, each through the main file's command line.

python experiments/study.py --seeds 0 1 2     train what is unfinished
python experiments/study.py --minutes 60      the same, but stop in time: for a rented GPU
python experiments/study.py --rehearse        with --preset paper: cut it down to fit a CPU
python experiments/study.py --list            print those commands, to run them elsewhere
python experiments/study.py --times           time each cell briefly, on an idle machine
python experiments/study.py --controls        experiments that the paper lacks
python experiments/study.py --report          write the tables, verdicts and figures
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import product
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import jax
import jobs
import numpy as np
import report
from jobs import Job, Record, find, read, scores
from scipy.integrate import cumulative_simpson
from verdicts import DEPTHS, ENCODINGS, PAIRS, RATES, SIDES, cell, seconds, shared_errors

import deeponet_attention as da

MAIN = HERE.parent / "deeponet_attention.py"
SHARED = "preset", "optimizer", "steps"  # flags that go to every cell
# These give the paper's main ratio with both losses, then try the cell most likely to stall.
TELLING = [("dr", loss, v, 1) for loss in ("data", "physics") for v in (1, 2)]
TELLING += [("poisson", "physics", 2, 1)]
REHEARSAL = {  # all that a rehearsal changes
    ("dr", "data"): dict(functions=8, points=32, steps=5000),
    ("dr", "physics"): dict(functions=8, points=16, steps=5000),
    ("burgers", "data"): dict(functions=16, points=32, steps=5000),
    ("burgers", "physics"): dict(functions=16, points=16, steps=5000),
    ("poisson", "data"): dict(functions=2, points=128, steps=5000),
    ("poisson", "physics"): dict(functions=2, points=32, steps=5000),
}


def cells(flags: argparse.Namespace) -> list[Record]:
    """The chosen cells, the most telling first, then those of the quick data loss."""
    every = [(pde, loss, v, 1) for pde, loss in PAIRS for v in da.VARIANTS]
    every += [("dr", loss, 2, depth) for loss in ("data", "physics") for depth in DEPTHS[1:]]
    every.sort(key=lambda values: (values not in TELLING, values[1]))
    wanted = set(product(flags.pde, flags.loss, flags.variant, flags.depth))
    shared = {k: v for k in SHARED if (v := getattr(flags, k)) is not None}
    names = "pde", "loss", "variant", "depth"
    cuts = REHEARSAL if flags.rehearse else {}
    chosen = [values for values in every if values in wanted]
    return [dict(zip(names, v, strict=True)) | cuts.get(v[:2], {}) | shared for v in chosen]


def folder(out: Path, settings: Record, seed: int) -> Path:
    words = (v if isinstance(v, str) else f"{k}{v}" for k, v in settings.items())
    return out / "-".join(words) / f"seed{seed}"


def command(settings: Record, seed: int, out: Path) -> list[str]:
    script = MAIN.relative_to(Path.cwd()) if MAIN.is_relative_to(Path.cwd()) else MAIN
    pairs = settings | {"seeds": seed, "out": folder(out, settings, seed)}
    return [str(script), *(word for k, v in pairs.items() for word in (f"--{k}", str(v)))]


def train(settings: Record, seed: int, out: Path, deadline: float | None) -> Record:
    """The main file resumes an unfinished run, and reuses a finished one."""
    place = folder(out, settings, seed)
    place.parent.mkdir(parents=True, exist_ok=True)
    with place.with_suffix(".log").open("ab") as log:
        arguments = [sys.executable, *command(settings, seed, out)]
        left = None if deadline is None else deadline - time.monotonic()
        if status := subprocess.run(arguments, stdout=log, stderr=log, timeout=left).returncode:
            raise ValueError(f"exit status {status}; see {log.name}")
    runs = json.loads((place / "result.json").read_bytes())["runs"]
    run = next(run for run in runs if run["seed"] == seed)
    with np.load(place / f"seed{seed}.npz") as saved:
        history = np.sum([saved[k] for k in saved if k.startswith("state/history/")], axis=0)
    fifths = np.array_split(history, min(5, len(history)))
    losses = [float(f"{part.mean():.3g}") for part in fifths]  # a stall or a blow-up shows here
    return scores(run) | {"mean_solution_error": run["mean_solution_error"], "losses": losses}


def controls(shared: Record, seeds: list[int], done: Callable[[], list]) -> Iterator[Record]:
    """The controls' runs, in order. `done` reads the results so far, which choose later runs."""

    def name(part: str, seed: int, encoded: str = "both", **settings: object) -> Record:
        return dict(part=part, settings=shared | settings, encoded=encoded, seed=seed)

    times = [cell(find(done(), **shared), "dr", "data", v, part="times") for v in (1, 2)]
    if not all(times):
        raise ValueError("the controls need times: run --times --pde dr --loss data first")
    quick, slow = (seconds(timed[0]) for timed in times)
    steps = int(round(times[0][0]["config"]["steps"] * slow / quick))
    yield from (name("equal time", seed, variant=1, steps=steps) for seed in seeds)

    for seed, (encoding, encoded) in product(seeds, ENCODINGS):
        yield name("encoding", seed, encoded, encoding=encoding)

    yield from (name("integral", seed, pde="burgers") for seed in seeds)

    for optimizer, encoding in SIDES.items():
        side = dict(optimizer=optimizer, encoding=encoding)
        for rate, variant in product(RATES[optimizer], da.VARIANTS):
            yield name("search", 0, variant=variant, learning_rate=rate, **side)
        if errors := shared_errors(find(done(), **shared | side), optimizer):
            best = min(errors, key=errors.__getitem__)
            for seed, variant in product(seeds, da.VARIANTS):
                yield name("optimiser", seed, variant=variant, learning_rate=best, **side)
            # The sides differ in two things. Swapping their encodings shows which one matters.
            side["encoding"] = "tuned" if encoding == "paper" else "paper"
            for seed, variant in product(seeds, (1, 2)):
                yield name("optimiser", seed, variant=variant, learning_rate=best, **side)


def twin(name: Record, records: list[Record]) -> Record | None:
    """The results of a cell or an encoding control that is this very run, if there is one."""
    if name["part"] in ("search", "integral") or name["encoded"] != "both":
        return None
    alike = find(records, seed=name["seed"], **asdict(da.configure(**name["settings"])))
    found = find(alike, part="cells") + find(alike, part="encoding", encoded="both")
    return {k: v for k, v in found[0].items() if k not in name} if found else None


def with_integral(data: da.Data) -> da.Data:
    """Burgers' inputs with a second channel: Φ(y) = ∫₀ʸ u₀, which the Cole–Hopf keys need."""
    phi = cumulative_simpson(data.inputs, dx=1 / (data.inputs.shape[1] - 1), axis=1, initial=0)
    return data._replace(inputs=np.concatenate([data.inputs, phi], axis=2))


def control_task(config: da.Config, name: Record) -> da.Task:
    task = da.benchmark(config, validation=name["part"] == "search")
    problem = task.problem
    if name["part"] == "integral":
        return da.Task(replace(problem, input_channels=2), *map(with_integral, task[1:]))
    if name["encoded"] in ("none", "query"):
        problem = replace(problem, token_encoding=())
    if name["encoded"] in ("none", "tokens"):
        problem = replace(problem, query_encoding=())
    return task._replace(problem=problem)


def train_control(name: Record, place: Path) -> Record:
    config = da.configure(**name["settings"])
    place.mkdir(parents=True, exist_ok=True)
    print()
    _, result = da.run(config, name["seed"], control_task(config, name), place / "checkpoint.npz")
    jax.clear_caches()  # no later run uses this one's compiled steps
    return scores(result | {"device": jax.devices()[0].device_kind})


def timing_jobs(rivals: list[Record]) -> Iterator[Job]:
    """The first job to run times them all in one process, so that a slow spell hits each alike."""
    timed = cache(lambda: jobs.measured("cell_times", cells=rivals)["cells"])
    for i, settings in enumerate(rivals):
        yield dict(part="times", settings=settings, seed=0), partial(lambda i: timed()[i], i)


def plan(flags: argparse.Namespace) -> Iterator[Job]:
    if flags.times:
        for pair in PAIRS:
            yield from timing_jobs([c for c in cells(flags) if (c["pde"], c["loss"]) == pair])
    elif flags.controls:
        shared = {k: v for k, v in cells(flags)[0].items() if k in SHARED}
        for name in controls(shared, flags.seeds, lambda: read(flags.results)):
            out = flags.out / name["part"] / name["encoded"]
            place = folder(out, name["settings"], name["seed"])
            same = twin(name, read(flags.results))
            yield name, same.copy if same else partial(train_control, name, place)
    else:
        deadline = None if flags.minutes is None else time.monotonic() + 60 * flags.minutes
        for seed, settings in product(flags.seeds, cells(flags)):
            name = dict(
                part="rehearsal" if flags.rehearse else "cells", settings=settings, seed=seed
            )
            yield name, partial(train, settings, seed, flags.out, deadline)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes, add = parser.add_mutually_exclusive_group(), parser.add_argument
    for mode in "list", "times", "controls", "report":
        modes.add_argument(f"--{mode}", action="store_true")
    modes.add_argument("--minutes", type=float, help="stop training after this long")
    filters: Record = dict(pde=da.BENCHMARKS, variant=da.VARIANTS, depth=DEPTHS)
    for name, values in (filters | {"loss": ("data", "physics")}).items():
        every = list(values)
        add(f"--{name}", nargs="+", type=type(every[0]), choices=every, default=every)
    add("--preset", choices=list(da.PRESETS), default="cpu")
    add("--rehearse", action="store_true", help="with --preset paper: small batches, few steps")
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
            raise ValueError("no cell fits: depths above 1 belong to --pde dr --variant 2")
        if flags.rehearse and (flags.preset != "paper" or flags.times or flags.controls):
            raise ValueError("--rehearse needs --preset paper, and neither --times nor --controls")
        if flags.minutes is not None and not 0 < flags.minutes <= 10**6:
            raise ValueError(f"--minutes must be above 0 and at most 10^6, not {flags.minutes}")
        if flags.report:
            write = report.write_paper if flags.preset == "paper" else report.write_study
            write(find(read(flags.results), preset=flags.preset), flags.docs)
            return []
        if flags.list:
            for seed, settings in product(flags.seeds, cells(flags)):
                print(shlex.join(["python", *command(settings, seed, flags.out)]))
            return []
        total = None if flags.controls else len(list(plan(flags)))  # controls await a search
        configured = (
            (name | {"config": asdict(da.configure(**name["settings"]))}, make)
            for name, make in plan(flags)
        )
        return jobs.run_all(configured, flags.results, total)

    return jobs.exit_status(work)


if __name__ == "__main__":
    sys.exit(main())
