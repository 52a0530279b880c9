"""Accuracy, time and memory of the cpu preset, and of DeepXDE beside it.

    python experiments/benchmark.py presets long labels steps scaling
    python experiments/benchmark.py search peer --peer-python PATH
    python experiments/benchmark.py report

Each measurement runs in a new process, whose peak resident size is its memory. Results go into
benchmark.json as they arrive, and those already there are skipped. Except for `long` and `labels`,
leave the machine idle.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import jobs
import report
from jobs import Job, Record, find, read
from report import UNTIMED
from verdicts import PAIRS

import deeponet_attention as da
from solvers import InputError

Measurement = tuple[str, Record]  # a function of measure.py, or "deepxde"; and its arguments
PARTS = *UNTIMED, "presets", "steps", "scaling", "search", "peer", "report"
PUBLISHED_RATES = {"relu": 1e-3, "tanh": 5e-4}
LONG: list[Record] = [dict(pde="dr", steps=100_000, learning_rate=6e-3)]
LABELS: list[Record] = [  # 20 solutions beside the physics loss, and alone
    dict(pde="burgers", loss="both", labelled=20),
    dict(pde="burgers", loss="data", train_functions=20),
]


def plan(part: str, done: Callable[[], list[Record]]) -> Iterator[Measurement]:
    """The measurements of one part. Some depend on those `done` before them."""
    cells: list[Record] = [dict(pde=pde, loss=loss) for pde, loss in PAIRS]
    if part == "presets":
        yield from (("training", cell) for cell in [*cells, cells[0] | dict(depth=4)])
    if part == "steps":
        yield from (("step_ratio", dict(pde=pde)) for pde in da.BENCHMARKS)
    if part == "scaling":
        for variant in 1, 2, 5:
            for tenfold in "nothing", "functions", "points", "sensors":
                yield "scaling", dict(variant=variant, tenfold=tenfold)
        yield from (("million_points", dict(pde=pde)) for pde in ("dr", "poisson"))
    if part == "long":
        yield from (("resumable", settings) for settings in LONG)
    if part == "labels":
        yield from (("resumable", settings | dict(seeds=3)) for settings in LABELS)
    if part == "search":  # DeepXDE's, on the validation functions
        for loss, activation in ("data", "relu"), ("physics", "tanh"), ("physics", "gelu"):
            tried = dict(loss=loss, activation=activation, seconds=45)
            for rate in 5e-4, 1e-3, 2e-3, 4e-3, 8e-3:
                yield "deepxde", tried | dict(learning_rate=rate, decay=True)
            if published := PUBLISHED_RATES.get(activation):
                yield "deepxde", tried | dict(learning_rate=published, decay=False)
    if part == "peer":
        for loss in "data", "physics":
            yield from peer_plan(loss, done)


def peer_plan(loss: str, done: Callable[[], list[Record]]) -> Iterator[Measurement]:
    """Our `dr` runs; then DeepXDE, tuned and as published, for as long as variant 2 took."""
    searched = find(done(), part="search", loss=loss)
    if not searched:
        raise InputError("the part `peer` needs the results of `search`: run that first")
    yield from (("training", dict(pde="dr", loss=loss, variant=v)) for v in (1, 2))
    ours = find(done(), part="peer", loss=loss, variant=2)[0]
    seconds = round(ours["train_seconds"] + ours["compile_seconds"])
    for decay in False, True:
        best = min(find(searched, decay=decay), key=lambda record: record["error_mean"])
        yield "deepxde", best["settings"] | dict(seconds=seconds)
    if loss == "physics":  # a long run can diverge at the rate that wins a short one
        halved = best["settings"]["learning_rate"] / 2
        yield "deepxde", best["settings"] | dict(seconds=seconds, learning_rate=halved)


def peer(python: str, data: Path, validation: bool, settings: Record) -> Record:
    if not data.exists():  # not made in this process: a child's peak size starts from its parent's
        jobs.measured("peer_data", path=str(data), validation=validation)
    script = str(HERE / "deepxde_peer.py")
    return jobs.in_new_process([python, script, str(data), json.dumps(settings)])


def part_jobs(part: str, flags: argparse.Namespace, data: Path) -> Iterator[Job]:
    recorded = find(read(flags.results), part=part)
    if part not in UNTIMED and any(r["machine"] != jobs.machine() for r in recorded):
        raise InputError(f"`{part}` was begun on another machine or versions: change --results")
    for kind, settings in plan(part, lambda: read(flags.results)):
        name: Record = dict(part=part, kind=kind, settings=settings, seed=0)
        if kind in ("training", "resumable"):
            chosen = {k: v for k, v in settings.items() if k != "seeds"}
            name["config"] = asdict(da.configure(**chosen))
        if kind != "deepxde":
            yield name, partial(jobs.measured, kind, **settings)
        elif flags.peer_python or jobs.finished(name, flags.results):
            yield name, partial(peer, flags.peer_python, data, part == "search", settings)
        else:
            raise InputError("give --peer-python, a Python that has DeepXDE and PyTorch")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--results", type=Path, default=HERE / "benchmark.json")
    parser.add_argument("--peer-python", help="a Python that has DeepXDE and PyTorch")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", help="for `report`")
    flags = parser.parse_args(argv)

    def work() -> list[str]:
        failed = []
        for part in flags.parts:
            if part == "report":
                report.write_benchmark(read(flags.results), flags.docs)
                continue
            with tempfile.TemporaryDirectory() as folder:
                todo = part_jobs(part, flags, Path(folder) / "dr.npz")
                failed += jobs.run_all(todo, flags.results)
        return failed

    return jobs.exit_status(work)


if __name__ == "__main__":
    sys.exit(main())
