"""Accuracy, time and memory of the cpu preset, and of DeepXDE beside it, on an idle machine."""

import argparse
import json
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import jobs
import report
from jobs import Job, Record, find, read
from verdicts import PAIRS

from solvers import InputError

NETWORKS = ("data", "relu"), ("physics", "tanh"), ("physics", "gelu")  # DeepXDE's, to search
RATES = 1e-3, 2e-3, 4e-3, 8e-3, 16e-3


def plan(part: str, results: Path) -> Iterator[tuple[str, Record]]:
    """The part's measurements: a function of measure.py, or "deepxde"; and its arguments."""
    if part == "presets":
        yield from (("training", dict(pde=pde, loss=loss)) for pde, loss in PAIRS)
        yield "training", dict(pde="dr", loss="data", depth=4)
    if part == "scaling":
        yield from (("calls", dict(pde=pde)) for pde in ("dr", "poisson"))
        yield from (("own_file", dict(functions=count)) for count in (300, 3000))
    if part == "search":
        for (loss, activation), rate in product(NETWORKS, RATES):
            yield "deepxde", dict(loss=loss, activation=activation, learning_rate=rate, seconds=45)
    for loss in ("data", "physics") if part == "peer" else ():
        if not (searched := find(read(results), part="search", loss=loss)):
            raise InputError("the part `peer` needs the results of `search`: run that first")
        yield "training", dict(pde="dr", loss=loss, variant=2)
        ours = find(read(results), part="peer", loss=loss, variant=2)[0]
        best = min(searched, key=lambda record: record["error_mean"])["settings"]
        best["seconds"] = round(ours["train_seconds"] + ours["compile_seconds"])
        for share in 1, 0.5:  # a long run can diverge at the rate that wins a short one
            yield "deepxde", best | dict(learning_rate=share * best["learning_rate"])


def peer(python: str, validation: bool, settings: Record) -> Record:
    with TemporaryDirectory() as folder:
        jobs.measured("peer_data", path=(data := f"{folder}/dr.npz"), validation=validation)
        script = str(HERE / "deepxde_peer.py")
        return jobs.in_new_process([python, script, data, json.dumps(settings)])


def all_jobs(flags: argparse.Namespace) -> Iterator[Job]:
    for part in flags.parts:
        if any(r["machine"] != jobs.machine() for r in find(read(flags.results), part=part)):
            raise InputError(f"`{part}` was begun on another machine or versions: change --results")
        if part == "report":
            report.publish(report.benchmark_tables(read(flags.results)), flags.docs)
        for kind, settings in plan(part, flags.results):
            name: Record = dict(part=part, kind=kind, settings=settings, seed=0)
            name |= jobs.named(part, settings, 0) if kind == "training" else {}
            if kind != "deepxde":
                yield name, partial(jobs.measured, kind, **settings)
            elif flags.peer_python or jobs.finished(name, flags.results):
                yield name, partial(peer, flags.peer_python, part == "search", settings)
            else:
                raise InputError("give --peer-python, a Python that has DeepXDE and PyTorch")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=["presets", "scaling", "search", "peer", "report"])
    add("--results", type=Path, default=HERE / "benchmark.json")
    add("--peer-python", help="a Python that has DeepXDE and PyTorch")
    add("--docs", type=Path, default=HERE.parent / "docs", help="where `report` writes")
    flags = parser.parse_args(argv)
    return jobs.exit_status(partial(jobs.run_all, all_jobs(flags), flags.results))


if __name__ == "__main__":
    sys.exit(main())
