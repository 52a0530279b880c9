"""Readings that are a row of parameters, each in a unit of its own, and not samples of a field.

One scale for the whole row would drown all but the largest. Only the user can say which it is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial import KDTree

from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Scale

DWARFS = 10  # times a neighbour's size or spread
TOGETHER = 0.7  # the correlation from which two neighbours move together, as in a field


def of_parameters(method: Method, inputs: np.ndarray) -> Scale:
    """A mean and a size for each reading. One that never varies is measured against itself."""
    mean, spread = inputs.mean(axis=0, dtype=float), inputs.std(axis=0, dtype=float)
    rounding = 4 * np.finfo(np.result_type(inputs, np.float32)).eps * np.abs(mean)
    size = np.where(np.ptp(inputs.astype(float), axis=0) > rounding, spread, np.abs(mean))
    return method.Scale(tuple(map(tuple, mean)), tuple(map(tuple, np.where(size > 0, size, 1))))


def look_like_parameters(inputs: np.ndarray, sensors: np.ndarray) -> bool:
    """Whether many of the large readings move by themselves, and dwarf a neighbour.

    In a field, a large reading moves with its neighbours, or else is about as large as they are.
    """
    if len(sensors) == 1:
        return False
    a = inputs[:: 1 + len(inputs) // 500].astype(float)
    varies = np.ptp(a, axis=0) > 0
    spread, size = np.where(varies, a.std(axis=0), 0), np.sqrt((a**2).mean(axis=0))
    changes = (a - a.mean(axis=0)) / np.where(spread > 0, spread, np.inf)
    _, nearest = KDTree(sensors).query(sensors, k=[2, 3][: len(sensors) - 1])

    alone, dwarfs = np.ones_like(varies), np.zeros_like(varies)
    for near in nearest.T:
        alone &= np.abs((changes * changes[:, near]).mean(axis=0)) < TOGETHER
        dwarfs |= varies[near] & ((size > DWARFS * size[near]) | (spread > DWARFS * spread[near]))
    large = size > size.max(axis=0) / DWARFS
    quartiles = np.quantile(a, [0.25, 0.75], axis=0)
    steady = quartiles[1] - quartiles[0] >= spread / DWARFS  # not a spike in a few functions
    odd = (large & steady & alone & dwarfs).sum(axis=0)
    return bool(((odd > 0) & (6 * odd >= large.sum(axis=0))).any())
