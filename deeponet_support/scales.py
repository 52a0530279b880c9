"""The scales of readings that are a row of parameters, each in a unit of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial import KDTree

if TYPE_CHECKING:
    from deeponet_attention import Problem, Scale

JUMP = 10  # between neighbouring sensors, in standard deviations: no field changes so abruptly


def moments(x: np.ndarray, axes: tuple[int, ...] = (0, 1)) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation, which is exactly 0 where nothing varies."""
    mean = x.mean(axis=axes, dtype=np.float64)
    squares = sum(((row[None] - mean) ** 2).mean(axis=axes) for row in x)  # spares memory
    return mean, np.where(x.max(axis=axes) > x.min(axis=axes), np.sqrt(squares / len(x)), 0)


def of_readings(shared: Scale, inputs: np.ndarray, problem: Problem) -> Scale:
    """One scale for a channel that samples a field; one for each sensor in a row of parameters.

    In such a row each has its own unit, and a shared scale would drown all but the largest.
    """
    (shift, size), sensors = shared, problem.sensors
    mean, std = moments(inputs, (0,))  # (m, c_a)
    m = len(sensors)
    usual = np.quantile(std, 0.5, axis=0, method="lower")
    # A field that is held fixed somewhere varies there by its rounding errors alone.
    rounding = 100 * np.finfo(np.result_type(inputs, np.float32)).eps
    varies = std > rounding * (np.abs(mean) + (usual if m > 8 else 0))
    _, near = KDTree(sensors).query(sensors, k=np.arange(min(m, 3)) + 1)
    step = np.hypot(std[near], mean[near] - mean[:, None]).max(axis=1)
    mixed = (varies & (step > JUMP * std)).any(axis=0)
    if not mixed.any():
        return shared
    shifts = np.where(mixed, mean, shift)
    sizes = np.where(mixed & varies, std, np.where(mixed & (mean != 0), np.abs(mean), size))
    sizes = np.where(mixed & ~varies, np.maximum(sizes, usual), sizes)
    return type(shared)(tuple(map(tuple, shifts)), tuple(map(tuple, sizes)))
