"""What the study keeps of a run, and how to look runs up."""

from typing import Any

import numpy as np
from records import Record

import deeponet_attention as da

PAIRS = [(pde, loss) for loss in ("data", "physics") for pde in da.BENCHMARKS]
DEPTHS = 1, 2, 4, 8


def scores(result: Record) -> Record:
    """Each held-out function's error is kept too, to three digits, for the paired bootstrap."""
    kept = {name: result[name] for name in ("error_mean", "error_std", "train_seconds", "device")}
    return kept | {"errors": [float(f"{error:.3g}") for error in result["errors"]]}


def find(records: list[Record], **wanted: Any) -> list[Record]:
    """The records with these fields and settings, in the order of their seeds."""
    found = [r for r in records if wanted.items() <= (r | r["config"]).items()]
    return sorted(found, key=lambda record: record["seed"])


def cell(
    records: list[Record], pde: str, loss: str, variant: int, depth: int = 1, part: str = "cells"
) -> list[Record]:
    return find(records, part=part, pde=pde, loss=loss, variant=variant, depth=depth)


def mean(runs: list[Record], name: str = "error_mean") -> float:
    return float(np.mean([run[name] for run in runs]))


def round_seconds(timed: Record) -> np.ndarray:
    """A cell's training time, once for each round of its short pass."""
    return np.array(timed["step_ms"]) * timed["config"]["steps"] / 1e3


def seconds(timed: Record) -> float:
    return float(np.median(round_seconds(timed)))
