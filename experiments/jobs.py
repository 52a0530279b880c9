"""The job runner of the study and the benchmark, and the file of records that it keeps.

The file is JSON, with a format version and one line for each record. A record is a job's name
(`part`, `settings`, `seed`, and maybe `kind` or `seconds`), its `config` if it trains one of our
models, its `commit` and `machine`, and what it measured.
"""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deeponet_support import console, folders
from deeponet_support.checkpoints import EARLIER, write_text
from solvers import InputError

HERE = Path(__file__).resolve().parent
FORMAT = 2
Record = dict[str, Any]
Job = tuple[Record, Callable[[], Record]]  # what names a run, and what makes its results


def cores() -> int:
    """Those that this process may use: on a cluster, far fewer than the node has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def machine() -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.processor(),
        "cores": cores(),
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
    record = {"error_mean" if k == "error" else k: v for k, v in record.items()}
    record.setdefault("seed", 0)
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


def scores(result: Record) -> Record:
    """Each test function's error is kept too, to three digits, for the paired bootstrap."""
    kept = {name: result[name] for name in ("error_mean", "error_std", "train_seconds", "device")}
    return kept | {"errors": [float(f"{error:.3g}") for error in result["errors"]]}


def in_new_process(command: list[str]) -> Record:
    """The JSON on the command's last line, with its process's peak size where the system tells."""
    memory = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        if hasattr(os, "wait4"):
            _, status, usage = os.wait4(process.pid, 0)
            memory["peak_gb"] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        else:
            status = process.wait()
    if status:
        raise InputError(f"this measurement failed: {' '.join(command)}")
    return json.loads(printed.splitlines()[-1]) | memory


def measure_command(kind: str, **arguments: Any) -> list[str]:
    return [sys.executable, str(HERE / "measure.py"), kind, json.dumps(arguments)]


def measured(kind: str, **arguments: Any) -> Record:
    """What a function of measure.py returns, run alone in a new process."""
    return in_new_process(measure_command(kind, **arguments))


def finished(name: Record, path: Path) -> bool:
    """A run that has a `config` is known by that, however its settings were spelled."""
    same = [k for k in name if k not in ("config", "settings")]
    for record in read(path):
        if all(record.get(k) == name[k] for k in same):
            if "config" in name and record["config"] == name["config"]:
                return True
            if record["settings"] == name["settings"]:
                if "config" not in name:
                    return True
                raise InputError(f"{path} has this run with other preset values: change --results")
    return False


def run_all(jobs: Iterable[Job], path: Path, total: int | None = None) -> list[str]:
    """Run the jobs that the file lacks, and add each to it. Returns those that failed."""
    failed = []
    path.parent.mkdir(parents=True, exist_ok=True)
    for number, (name, work) in enumerate(jobs, 1):
        shown = name["settings"] | {"seed": name["seed"]}
        label = " ".join([name["part"], *(f"{k}={v}" for k, v in shown.items())])
        print(f"[{number}{f'/{total}' if total else ''}] {label}: ", end="", flush=True)
        if finished(name, path):
            print("already finished")
            continue
        origin = {"commit": commit(), "machine": machine()}
        try:
            record = name | origin | work()  # a reused run keeps its own origin
        except subprocess.TimeoutExpired:
            print("the time is up; the same command resumes from the last checkpoint")
            break
        except (ValueError, FloatingPointError) as error:
            print(f"FAILED: {error}")
            failed.append(label)
            continue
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
        heading = "These failed; the same command tries them again:"
        print(heading, *failed, sep="\n  ", file=sys.stderr)
    return status or int(bool(failed))
