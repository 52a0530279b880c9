"""The shifts and sizes that bring a task's numbers near 1. All are fitted in float64."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

JUMP = 10  # between neighbouring sensors, in standard deviations: no field changes so abruptly


def moments(x: np.ndarray, axes: tuple[int, ...] = (0, 1)) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation, which is exactly 0 where nothing varies."""
    mean = x.mean(axis=axes, dtype=np.float64)
    squares = sum(((row[None] - mean) ** 2).mean(axis=axes) for row in x)  # spares memory
    return mean, np.where(x.max(axis=axes) > x.min(axis=axes), np.sqrt(squares / len(x)), 0)


def by_channel(x: np.ndarray) -> tuple[tuple, tuple]:
    mean, std = moments(x)
    return tuple(mean), tuple(np.where(std > 0, std, 1))


def of_readings(inputs: np.ndarray, sensors: np.ndarray) -> tuple[tuple, tuple]:
    """One scale for a channel that samples a field; one for each sensor in a row of parameters.

    In such a row each has its own unit, and a shared scale would drown all but the largest.
    """
    shift, size = by_channel(inputs)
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
        return shift, size
    shifts = np.where(mixed, mean, shift)
    sizes = np.where(mixed & varies, std, np.where(mixed & (mean != 0), np.abs(mean), size))
    sizes = np.where(mixed & ~varies, np.maximum(sizes, usual), sizes)
    return tuple(map(tuple, shifts)), tuple(map(tuple, sizes))


def of_solutions(config: Any, problem: Any, train: Any) -> tuple[tuple, tuple]:
    if config.loss == "data":
        return by_channel(train.values)
    ones = np.ones(problem.output_channels)  # the physics loss may not look at solutions
    return tuple(ones * problem.output_offset), tuple(ones * problem.output_scale)


def standardised(model: Any, train: Any) -> Any:
    """The training data in float32. It is scaled first, so that an offset costs no digits."""

    def scaled(scale: Any, x: np.ndarray | None) -> np.ndarray | None:
        if x is None:
            return None
        return np.fromiter(map(scale.standardise, x), np.dtype((np.float32, x.shape[1:])), len(x))

    return train._make(map(scaled, (model.a_scale, model.x_scale, model.u_scale), train))
