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
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import benchmark_report

import deeponet_attention as da

FORMAT = 1
MEASURE = sys.executable, str(HERE / "measure.py")
Record = dict[str, Any]
Job = tuple[str, Record]  # a function of measure.py, or "deepxde"; and its arguments
PARTS = "presets", "steps", "scaling", "long", "departures", "search", "peer", "report"
LONG: list[Record] = [
    dict(pde="dr", steps=50_000),
    dict(pde="dr", steps=500_000, learning_rate=2e-3),
]
DEPARTURES: list[Record] = [
    dict(pde="dr", encoding="paper"),
    dict(pde="dr", optimizer="adam"),
    dict(pde="burgers", loss="physics", steps=10_000, condition_weight=1),
    dict(pde="burgers", loss="physics", steps=10_000),
]


def jobs(part: str, done: list[Record], peer_losses: list[str]) -> Iterator[Job]:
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
        yield from (("training", settings) for settings in LONG)
    if part == "departures":
        yield from (("training", settings) for settings in DEPARTURES)
    for loss in peer_losses if part in ("search", "peer") else ():
        yield from peer_jobs(part, loss, done)


def peer_jobs(part: str, loss: str, done: list[Record]) -> Iterator[Job]:
    """DeepXDE's search, on the validation functions; then its runs, as long as ours."""
    if part == "search":
        for collocation in [{}] if loss == "data" else [dict(collocation=n) for n in (200, 1000)]:
            for rate in 2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3:
                tried = dict(loss=loss, decay=True, learning_rate=rate, seconds=45)
                yield "deepxde", tried | collocation
        return
    ours = benchmark_report.select(done, "presets", pde="dr", loss=loss, variant=2)
    searched = benchmark_report.select(done, "search", loss=loss)
    if not ours or not searched:
        raise ValueError("the part `peer` needs the results of `presets` and `search`: run those")
    seconds = dict(seconds=round(ours[0]["train_seconds"] + ours[0]["compile_seconds"]))
    yield "deepxde", min(searched, key=lambda record: record["error"])["settings"] | seconds
    published = 1e-3 if loss == "data" else 5e-4
    yield "deepxde", dict(loss=loss, decay=False, learning_rate=published) | seconds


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


def machine() -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("jax", "optax", "numpy")},
    }


def read(path: Path) -> Record:
    if not path.exists():
        return {"format": FORMAT, "machine": machine(), "records": []}
    try:
        results = json.loads(path.read_bytes())
        if results["format"] == FORMAT and results.keys() >= {"machine", "records"}:
            return results
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is not a benchmark's results of format {FORMAT}: change --results")


def write(path: Path, results: Record) -> None:
    """One line for each measurement."""
    head = json.dumps({name: results[name] for name in ("format", "machine")})[:-1]
    rows = ",\n".join(map(json.dumps, results["records"]))
    text = f'{head}, "records": [\n{rows}\n]}}\n'
    da.write_atomically(path, lambda file: file.write(text.encode()))


def run_part(part: str, path: Path, peer_python: str | None, peer_losses: list[str]) -> None:
    results = read(path)
    if results["machine"] != machine():
        raise ValueError(f"{path} comes from another machine or other versions: change --results")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "dr.npz"
        for kind, settings in list(jobs(part, results["records"], peer_losses)):
            job = {"part": part, "kind": kind, "settings": settings}
            if any(job.items() <= record.items() for record in results["records"]):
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
            results["records"].append(job | in_new_process([*command, json.dumps(settings)]))
            write(path, results)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--results", type=Path, default=HERE / "benchmark.json")
    parser.add_argument("--peer-python", help="a Python that has DeepXDE and PyTorch")
    losses = ["data", "physics"]
    parser.add_argument("--peer-losses", nargs="+", choices=losses, default=losses)
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", help="for `report`")
    flags = parser.parse_args(argv)

    def work() -> None:
        for part in flags.parts:
            if part == "report":
                benchmark_report.write(read(flags.results), flags.docs)
            else:
                run_part(part, flags.results, flags.peer_python, flags.peer_losses)

    return da.exit_status(work)


if __name__ == "__main__":
    sys.exit(main())
