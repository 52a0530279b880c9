"""Experiments that the paper lacks: why variant 1 trails, and how far each model can be trusted."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from jobs import Record

import deeponet_attention as da
from deeponet_support import metrics

WIDTHS = 8, 16, 32, 64
LARGER = 3  # times the amplitude
ROUGHER_AND_SMOOTHER = {  # a keyword of the problem's random inputs, and its two values
    "dr": ("length", 0.1, 0.4),
    "burgers": ("decay", 1, 3),
    "poisson": ("decay", 0.5, 2.5),
}


def floors(train: np.ndarray, test: np.ndarray, widths: list[int]) -> list[float]:
    """The mean error of the best fit of each of `test`, (N, P), by a constant and p modes.

    The modes come from an SVD of the training solutions, each scaled to norm 1, as the score does.
    """
    train, rest = (u / np.linalg.norm(u, axis=1, keepdims=True) for u in (train, test))
    train, rest = (u - u.mean(axis=1, keepdims=True) for u in (train, rest))
    modes = np.linalg.svd(train, full_matrices=False)[2]
    left = (rest - rest @ modes[:p].T @ modes[:p] for p in widths)
    return [np.linalg.norm(each, axis=1).mean() for each in left]


def beyond(pde: str, predict: Callable[[da.Data], np.ndarray]) -> dict[str, float]:
    """The mean error on each kind of input."""
    sets = other_inputs(pde).items()
    return {kind: da.relative_errors(predict(data), data.values).mean() for kind, data in sets}


@cache
def other_inputs(pde: str) -> dict[str, da.Data]:
    """The usual functions; rougher and smoother ones of their size; and the usual, but larger."""
    _, random_inputs, solve = da.BENCHMARKS[pde]
    usual = random_inputs(np.random.default_rng(1), 200)
    inputs = {"usual": usual, "larger": LARGER * usual}
    keyword, *values = ROUGHER_AND_SMOOTHER[pde]
    for kind, value in zip(["rougher", "smoother"], values, strict=True):
        a = random_inputs(np.random.default_rng(1), 200, **{keyword: value})
        inputs[kind] = a * usual.std() / a.std()

    def solved(a: np.ndarray) -> da.Data:
        u = solve(a)
        return da.Data(a.reshape(200, -1, 1), da.unit_grid(*u.shape[1:]), u.reshape(200, -1, 1))

    return {kind: solved(a) for kind, a in inputs.items()}


def without_a_network(pde: str) -> Record:
    _, train, test = da.benchmark(da.configure(pde=pde))
    widths = [round(2 ** (i / 2)) for i in range(4, 17)]

    def linear(data: da.Data) -> np.ndarray:
        return metrics.least_squares(train, [data], lambda a: a / train.inputs.std())[0]

    floor = floors(train.values[..., 0], test.values[..., 0], widths)
    return {"widths": widths, "floors": floor, "beyond": beyond(pde, linear)}


def of_checkpoint(path: Path) -> Record:
    model = da.load(path)
    predict = partial(da.predict, model, extrapolate=True)
    return {"beyond": beyond(model.config.pde, lambda data: predict(data.inputs, data.points))}
