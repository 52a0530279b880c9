"""Accuracy, time and memory of the cpu preset, and of DeepXDE beside it.

    python experiments/benchmark.py presets steps scaling long
    python experiments/benchmark.py search peer --peer-python PATH
    python experiments/benchmark.py report

Each measurement runs alone in a new process, whose peak resident size is its memory. Results go
into benchmark.json as they arrive, and those already there are skipped. Leave the machine idle.
It needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import benchmark_report
from benchmark_report import select
from records import Record, machine, read, write

import deeponet_attention as da

MEASURE = sys.executable, str(HERE / "measure.py")
Job = tuple[str, Record]  # a function of measure.py, or "deepxde"; and its arguments
PARTS = "presets", "steps", "scaling", "long", "departures", "search", "peer", "report"
UNTIMED = "long", "departures"  # only their errors are reported, so they may share the machine
PUBLISHED_RATES = {"relu": 1e-3, "tanh": 5e-4}
LARGER: Record = dict(pde="dr", layers=4, heads=4, functions=16, points=32)
LONG: list[Record] = [
    dict(pde="dr", steps=600_000, learning_rate=2e-3),
    dict(pde="dr", steps=62_000),
    dict(pde="burgers", steps=52_000),
    dict(pde="poisson", steps=25_000),
    LARGER | dict(steps=410_000, learning_rate=1.5e-3),
    LARGER | dict(steps=42_000, learning_rate=3e-3),
]
DEPARTURES: list[Record] = [
    dict(pde="dr", encoding="paper"),
    dict(pde="dr", optimizer="adam"),
    dict(pde="burgers", loss="physics", steps=10_000, condition_weight=1),
    dict(pde="burgers", loss="physics", steps=10_000),
]


def jobs(part: str, done: list[Record]) -> Iterator[Job]:
    """The measurements of one part. Some depend on those `done` before them."""
    cells = [dict(pde=pde, loss=loss) for loss in ("data", "physics") for pde in da.BENCHMARKS]
    if part == "presets":
        yield from (("training", cell | dict(variant=v)) for cell in cells for v in (2, 1))
        yield "training", cells[0] | dict(variant=2, depth=4)
    if part == "steps":
        yield from (("step_ratio", dict(pde=pde)) for pde in da.BENCHMARKS)
    if part == "scaling":
        for variant in 1, 2, 5:
            for tenfold in "nothing", "functions", "points", "sensors":
                yield "scaling", dict(variant=variant, tenfold=tenfold)
        yield from (("million_points", dict(pde=pde)) for pde in ("dr", "poisson"))
    if part == "long":
        yield from (("resumable", settings) for settings in LONG)
    if part == "departures":
        yield from (("training", settings) for settings in DEPARTURES)
    if part == "search":  # DeepXDE's, on the validation functions
        for loss, activation in ("data", "relu"), ("physics", "tanh"), ("physics", "gelu"):
            tried = dict(loss=loss, activation=activation, seconds=45)
            for rate in 5e-4, 1e-3, 2e-3, 4e-3, 8e-3:
                yield "deepxde", tried | dict(learning_rate=rate, decay=True)
            if activation in PUBLISHED_RATES:
                yield (
                    "deepxde",
                    tried | dict(learning_rate=PUBLISHED_RATES[activation], decay=False),
                )
    if part == "peer":
        for loss in "data", "physics":
            yield from peer_jobs(loss, done)


def peer_jobs(loss: str, done: list[Record]) -> Iterator[Job]:
    """Our `dr` runs; then DeepXDE, tuned and as published, for as long as variant 2 took."""
    searched = select(done, "search", loss=loss)
    if not searched:
        raise ValueError("the part `peer` needs the results of `search`: run that first")
    yield from (("training", dict(pde="dr", loss=loss, variant=v)) for v in (1, 2))
    ours = select(done, "peer", loss=loss, variant=2)[0]
    seconds = round(ours["train_seconds"] + ours["compile_seconds"])
    for decay in False, True:
        best = min(select(searched, "search", decay=decay), key=lambda record: record["error"])
        yield "deepxde", best["settings"] | dict(seconds=seconds)
    if loss == "physics":  # a long run can diverge at the rate that wins a short one
        halved = best["settings"]["learning_rate"] / 2
        yield "deepxde", best["settings"] | dict(seconds=seconds, learning_rate=halved)


def in_new_process(command: list[str]) -> Record:
    """The JSON on the command's last line, with the peak resident size of its process."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ValueError(f"this measurement failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(printed.splitlines()[-1]) | {"peak_gb": peak / 1e9}


def run_part(part: str, path: Path, peer_python: str | None) -> None:
    results = read(path)
    if part not in UNTIMED and any(r["machine"] != machine() for r in select(results, part)):
        raise ValueError(f"{path} has `{part}` from another machine or versions: change --results")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "dr.npz"
        for kind, settings in jobs(part, results):
            job = {"part": part, "kind": kind, "settings": settings}
            if any(job.items() <= record.items() for record in results):
                continue
            command = [*MEASURE, kind]
            if kind == "deepxde":
                if not peer_python:
                    raise ValueError("give --peer-python, a Python that has DeepXDE and PyTorch")
                if not data.exists():
                    # Not in this process: a child's peak size starts from its parent's.
                    wanted = dict(path=str(data), validation=part == "search")
                    in_new_process([*MEASURE, "peer_data", json.dumps(wanted)])
                command = [peer_python, str(HERE / "deepxde_peer.py"), str(data)]
            print(part, kind, settings, flush=True)
            measured = in_new_process([*command, json.dumps(settings)])
            results.append(job | measured | {"machine": machine()})
            write(path, results)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--results", type=Path, default=HERE / "benchmark.json")
    parser.add_argument("--peer-python", help="a Python that has DeepXDE and PyTorch")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", help="for `report`")
    flags = parser.parse_args(argv)

    def work() -> None:
        for part in flags.parts:
            if part == "report":
                benchmark_report.write(read(flags.results), flags.docs)
            else:
                run_part(part, flags.results, flags.peer_python)

    return da.exit_status(work)


if __name__ == "__main__":
    sys.exit(main())
