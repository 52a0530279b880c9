"""What a model has seen. It is never scored on that, nor asked about what lies far beyond it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from solvers import Refusal

from . import checks
from .console import warn

if TYPE_CHECKING:
    from deeponet_attention import Data, Model, Scale

COPY = 1e-5  # of a function's size: two that are this close differ only in how they were saved
FLOAT32 = 2.0**-23  # of a reading: twice the most that rounding to float32 can move it
LARGER = 4  # readings may span this many times the range of those in training
SLACK = 0.25  # in standard deviations: a function's mean and size may always differ this much
MARGIN = 0.2  # of the box's side, by which a point may lie outside it
REMEDY = "check the units, or give extrapolate=True or --extrapolate"
Rows = TypeVar("Rows", bound=Any)  # `Data`, or another named tuple with its three fields


@dataclass(frozen=True, eq=False)
class Experience:
    readings: np.ndarray  # (2, c_a): the lowest and the highest in training, standardised
    means_and_sizes: np.ndarray  # (2, 2, c_a): likewise, of whole functions; NaN if not known
    sketches: np.ndarray  # (N, 5): enough of each training function to know it again
    whole: bool  # whether those are all the functions that it has ever trained on
    notes: Mapping[str, Any] = field(default_factory=dict)  # the caller's, such as column names


def unknown(channels: int) -> Experience:
    """For a model that kept no record. Few readings lie 25 standard deviations out."""
    readings = np.outer([-25.0, 25.0], np.ones(channels))
    return Experience(readings, np.full((2, 2, channels), np.nan), np.zeros((0, 5)), whole=False)


def of(model: Model) -> Experience:
    return model.experience or unknown(model.problem.input_channels)


def sketch(a_scale: Scale, inputs: np.ndarray) -> np.ndarray:  # (N, m, c_a) -> (N, 5)
    """Four random projections of each function, then how near a copy's would lie.

    The projections keep the root-mean-square distance between two standardised functions.
    """
    count = inputs[0].size
    directions = np.random.RandomState(0).normal(size=(count, 4)) / (4 * count) ** 0.5

    def of_function(a: np.ndarray) -> list[float]:
        size = np.mean((a / np.array(a_scale.size)) ** 2) ** 0.5
        rounding = FLOAT32 * size
        if not np.array_equal(a, a.astype(np.float32)):  # perhaps float32, but then printed
            rounding = min(rounding, 1e-3)  # more would merge functions that float64 tells apart
        return [*a_scale.standardise(a).ravel() @ directions, COPY * min(size, 1) + rounding]

    with np.errstate(over="ignore"):
        return np.array([of_function(a) for a in inputs])


def means_and_sizes(
    a_scale: Scale, inputs: np.ndarray, shares: ArrayLike | None = None
) -> np.ndarray:  # (N, m, c_a) -> (N, 2, c_a)
    """The mean and the root mean square of each standardised function."""

    def of_function(a: np.ndarray) -> list[np.ndarray]:
        mean, square = (np.average(x, axis=0, weights=weights) for x in (a, a**2))
        return [mean, square**0.5]

    weights = None if shares is None else np.asarray(shares)
    return np.array([of_function(a_scale.standardise(a)) for a in inputs])


def gained(
    a_scale: Scale, inputs: np.ndarray, start: Model | None, notes: Mapping | None
) -> Experience:
    """That of a model which trains on these inputs, after all that `start` did."""

    def extremes(x: np.ndarray) -> np.ndarray:
        return np.array([x.min(axis=0), x.max(axis=0)], float)

    readings = a_scale.standardise(extremes(inputs)).reshape(-1, inputs.shape[2])
    usual, sketches, whole = means_and_sizes(a_scale, inputs), sketch(a_scale, inputs), True
    if start:
        before = of(start)
        readings = np.vstack([readings, before.readings])
        usual = np.vstack([usual, before.means_and_sizes])
        sketches = np.unique(np.vstack([sketches, before.sketches]), axis=0)
        whole, notes = before.whole, notes or before.notes
    return Experience(extremes(readings), extremes(usual), sketches, whole, notes or {})


def among(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each of these functions, or a copy of it, is one of the known."""
    if not len(known):
        return np.zeros(len(sketches), bool)
    known = np.unique(known, axis=0)
    distances, nearest = KDTree(known[:, :4]).query(sketches[:, :4])
    return distances <= np.maximum(sketches[:, 4], known[nearest, 4]) + 1e-14


def trained_on(model: Model, inputs: np.ndarray) -> np.ndarray:
    return among(sketch(model.a_scale, inputs), of(model).sketches)


def selected(data: Rows, index: slice | np.ndarray) -> Rows:
    """Some of the functions, with their points and values."""
    own_points = np.ndim(data.points) == 3
    return data._replace(
        inputs=data.inputs[index],
        points=data.points[index] if own_points else data.points,
        values=None if data.values is None else data.values[index],
    )


def unseen(model: Model, test: Data) -> Data:
    """The held-out functions, less any that the model trains on."""
    seen = trained_on(model, test.inputs)
    if seen.any() and not seen.all():
        warn(f"{seen.sum()} of {len(seen)} held-out functions are trained on, and so not scored")
    return selected(test, ~seen) if seen.any() else test


def check_range(model: Model, inputs: np.ndarray, points: np.ndarray) -> None:
    low, high = model.x_scale.standardise(model.problem.box)
    margin = MARGIN * np.where(high > low, high - low, 1e-6)
    x = points.reshape(-1, points.shape[-1])
    for extreme in x.min(axis=0), x.max(axis=0):
        scaled = model.x_scale.standardise(extreme)
        for i in np.flatnonzero((scaled < low - margin) | (scaled > high + margin)):
            span = "[{:g}, {:g}]".format(*model.problem.box[:, i])
            raise Refusal(f"a point is at {extreme[i]:g}, far outside {span}: {REMEDY}")

    low, high = of(model).readings
    rounding = 1e-6 * np.abs(model.a_scale.standardise(0.0))
    margin = (LARGER - 1) / 2 * (high - low) + rounding
    for extreme in inputs.min(axis=0), inputs.max(axis=0):
        scaled = model.a_scale.standardise(extreme)
        for i, channel in np.argwhere((scaled < low - margin) | (scaled > high + margin)):
            raise Refusal(
                f"a reading of {extreme[i, channel]:g} (sensor {i}, channel {channel}) is far "
                f"beyond those of training: {REMEDY}"
            )
    if np.ndim(model.a_scale.size) == 1:  # a row of parameters is no function, and has no size
        _check_means_and_sizes(model, inputs)


def _check_means_and_sizes(model: Model, inputs: np.ndarray) -> None:
    """Readings that are each in range can still make a function unlike any in training."""
    low, high = of(model).means_and_sizes
    shift, size = map(np.array, model.a_scale)
    slack = SLACK + 1e-6 * np.abs(shift / size)
    above = np.maximum((LARGER - 1) / 2 * (high - low), slack)
    below = np.array([above[0], np.maximum((high - low)[1] / 2, slack)])  # sizes end at 0
    found = means_and_sizes(model.a_scale, inputs, model.shares)
    for i, which, channel in np.argwhere((found < low - below) | (found > high + above)):
        name, origin = ("size", 0) if which else ("mean", shift[channel])
        # Rounded to a millionth of the channel's spread, so that a mean of 1e-17 reads as 0.
        given, least, most = (
            f"{np.round(x[which, channel] + origin / size[channel], 6) * size[channel] + 0:.6g}"
            for x in (found[i], low, high)
        )
        known = f"only the one {name}, {least}" if least == most else f"{least} to {most}"
        raise Refusal(
            f"input function {i} has a {name} of {given} (channel {channel}), but training had "
            f"{known}: {REMEDY}"
        )


def for_each_function(
    function: Callable, model: Model, inputs: ArrayLike, points: ArrayLike, extrapolate: bool
) -> np.ndarray:
    """Check the arrays, then call `function(model, a, points)` for each a of the inputs."""
    a, x, _ = checks.arrays(model.problem, inputs, np.ma.asarray(points))
    if not extrapolate:
        check_range(model, a, x)
    x = np.broadcast_to(x.astype(float), (len(a), *x.shape[-2:]))
    with jax.enable_x64(True):  # for the scaling, so that an offset in the data costs no digits
        rows = [np.asarray(function(model, a[i].astype(float), x[i])) for i in range(len(a))]
    return np.stack(rows, dtype=float)
