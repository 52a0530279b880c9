"""The job runner of the study and the benchmark, and the file of records that it keeps.

A record is a job's name (`part`, `settings`, `seed`, and maybe `kind`), its `config` if it trains
one of our models, its `commit` and `machine`, and what it measured.
"""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import deeponet_attention as da
from deeponet_support import console, folders
from deeponet_support.checkpoints import EARLIER, write_text
from solvers import InputError

HERE = Path(__file__).resolve().parent
FORMAT = 2
type Record = dict[str, Any]
type Job = tuple[Record, Callable[[], Record]]  # what names a run, and what makes its results


def machine() -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    lent = getattr(os, "sched_getaffinity", None)  # on a cluster, far fewer than the node has
    return {
        "processor": names[0] if names else platform.processor(),
        "cores": len(lent(0)) if lent else os.cpu_count(),
        "system": platform.system(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("jax", "optax", "numpy")},
    }


def commit() -> str:
    ask = ["git", "log", "-1", "--format=%h"]
    try:
        return subprocess.check_output(ask, cwd=HERE, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def migrated(record: Record) -> Record:
    """In format 1, the benchmark's records had no seed, and called the mean error `error`."""
    record = {"seed": 0} | {"error_mean" if k == "error" else k: v for k, v in record.items()}
    if "config" in record:
        record["config"] = EARLIER | record["config"]
    return record


def read(path: Path) -> list[Record]:
    if not path.exists():
        return []
    try:
        results = json.loads(path.read_bytes())
        if results["format"] <= FORMAT and all("settings" in r for r in results["records"]):
            return list(map(migrated, results["records"]))
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path} is not a file of results of format 1 to {FORMAT}: change --results")


def write(path: Path, records: list[Record]) -> None:
    rows = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records)
    write_text(path, f'{{"format": {FORMAT}, "records": [\n{rows}\n]}}\n')


def find(records: list[Record], **wanted: Any) -> list[Record]:
    """The records with these fields and settings, in the order of their seeds."""
    facts = [r["settings"] | r | r.get("config", {}) for r in records]
    found = [r for r, known in zip(records, facts, strict=True) if wanted.items() <= known.items()]
    return sorted(found, key=lambda record: record["seed"])


def named(part: str, settings: Record, seed: int) -> Record:
    return dict(part=part, settings=settings, seed=seed, config=asdict(da.configure(**settings)))


def in_new_process(command: list[str]) -> Record:
    """The JSON on the command's last line; its time, and its peak size where the system tells."""
    costs, clock = {}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        if hasattr(os, "wait4"):
            _, status, usage = os.wait4(process.pid, 0)
            costs["peak_gb"] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        else:
            status = process.wait()
    if status:
        raise InputError(f"this measurement failed: {' '.join(command)}")
    return json.loads(printed.splitlines()[-1]) | costs | {"seconds": time.perf_counter() - clock}


def measured(kind: str, **arguments: Any) -> Record:
    """What a function of measure.py returns, run alone in a new process."""
    return in_new_process([sys.executable, str(HERE / "measure.py"), kind, json.dumps(arguments)])


def finished(name: Record, path: Path) -> bool:
    """A run that has a `config` is known by that, however its settings were spelled."""
    for record in find(read(path), **{k: name[k] for k in name.keys() - {"config", "settings"}}):
        known_by = "config" if "config" in name else "settings"
        if record[known_by] == name[known_by]:
            return True
        if record["settings"] == name["settings"]:
            raise InputError(f"{path} has this run with other preset values: change --results")
    return False


def run_all(jobs: Iterable[Job], path: Path) -> list[str]:
    """Run the jobs that the file lacks, and add each to it. Returns those that failed."""
    failed = []
    for name, work in jobs:
        shown = name["settings"] | {"seed": name["seed"]}
        label = " ".join([name["part"], *(f"{k}={v}" for k, v in shown.items())])
        print(f"{label}: ", end="", flush=True)
        if finished(name, path):
            print("already finished")
            continue
        try:
            record = name | {"commit": commit(), "machine": machine()} | work()
        except subprocess.TimeoutExpired:
            print("the time is up; the same command resumes from the last checkpoint")
            break
        except (ValueError, FloatingPointError) as error:
            print(f"FAILED: {error}")
            failed.append(label)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with folders.turn(path.parent):
            write(path, [*read(path), record])  # read again: another process may have added to it
        score = record.get("error_mean")
        print(record.get("failure", "measured") if score is None else f"error {score:.2e}")
    return failed


def exit_status(work: Callable[[], list[str]]) -> int:
    """As the main file's, but 1 if `work` returns failed jobs."""
    failed: list[str] = []
    status = console.exit_status(lambda: failed.extend(work()))
    if failed:
        print("These failed, and will be tried again:", *failed, sep="\n  ", file=sys.stderr)
    return status or int(bool(failed))
