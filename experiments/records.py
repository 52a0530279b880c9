"""Files of results: JSON with a format version, and one line for each measurement."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import deeponet_attention as da

FORMAT = 1
Record = dict[str, Any]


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


def read(path: Path) -> list[Record]:
    if not path.exists():
        return []
    try:
        results = json.loads(path.read_bytes())
        if results["format"] == FORMAT and all("settings" in r for r in results["records"]):
            return results["records"]
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is not a file of results of format {FORMAT}: change --results")


def write(path: Path, records: list[Record]) -> None:
    rows = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records)
    da.write_text(path, f'{{"format": {FORMAT}, "records": [\n{rows}\n]}}\n')
