"""Predictions that need no network. Each takes the training data, and the functions to predict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from deeponet_attention import Data



def mean_solution(known: Data, wanted: Sequence[Data]) -> list[np.ndarray]:
    """The mean of the known solutions: at each point, if they share their points."""

    def guess(data: Data) -> np.ndarray:
        shared = known.points.ndim == 2 and np.array_equal(known.points, data.points)
        axes = 0 if shared and len(known.values) > 1 else (0, 1)
        return np.broadcast_to(known.values.mean(axis=axes, dtype=float), data.values.shape)

    return list(map(guess, wanted))


def least_squares(train: Data, wanted: Sequence[Data], standardise: Callable) -> list[np.ndarray]:
    """A linear map from the readings. Nothing if the points differ, or the fit takes minutes."""
    n, m = len(train.inputs), train.inputs[0].size
    shared = train.points.ndim == 2 and all(np.array_equal(train.points, x.points) for x in wanted)
    if not shared or len(train.values) < n or n * m * min(n, m) > 1e11:
        return []
    known = standardise(train.inputs).reshape(n, m)
    new = np.vstack([standardise(data.inputs).reshape(-1, m) for data in wanted])
    centre = known.mean(axis=0)
    left, s, right = np.linalg.svd(known - centre, full_matrices=False)

    # Ridge regression, as strong as best predicts each training function from all the others.
    sample = train.values[:, np.random.default_rng(0).integers(train.values.shape[1], size=32)]
    spread = sample.std(axis=(0, 1), dtype=float)
    sample = (sample - sample.mean(axis=0, dtype=float)) / np.where(spread > 0, spread, 1)
    sample = sample.reshape(n, -1)

    def left_out_error(ridge: float) -> float:
        kept = s**2 / (s**2 + ridge)
        misfit = sample - left @ (kept[:, None] * (left.T @ sample))
        leverage = np.minimum(left**2 @ kept + 1 / n, 1 - 1e-13)
        return np.mean((misfit / (1 - leverage[:, None])) ** 2)

    ridge = min(max(s[0], 1) ** 2 * np.logspace(-12, 1, 14), key=left_out_error)
    modes = (new - centre) @ right.T * s / (s**2 + ridge)

    def predicted(values: np.ndarray) -> np.ndarray:
        mean = values.mean(axis=0, dtype=float)
        return modes @ (left.T @ (values - mean)) + mean

    values = train.values.reshape(n, -1)
    chunks = np.array_split(values, 1 + values.size // 10**6, axis=1)  # each is copied to float64
    every = np.hstack(list(map(predicted, chunks))).reshape(len(new), *train.values.shape[1:])
    return np.split(every, np.cumsum([len(data.inputs) for data in wanted])[:-1])
