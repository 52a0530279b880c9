"""What a model has seen. It is never scored on that, nor asked about what lies far beyond it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from scipy.spatial import KDTree

from solvers import InputError

from .method import Data
from .problems import Model, Scale
from .validation import arrays

COPY = 1e-5  # of a function's size: two that are this close differ only in how they were saved
FLOAT32 = 2.0**-23  # of a reading: twice the most that rounding to float32 can move it
LARGER = 4  # readings may span this many times the range of those in training
SLACK = 0.25  # in standard deviations: a function's mean and size may always differ this much
MARGIN = 0.02  # of the box's side, by which a point may always lie beyond those of training
REMEDY = "check the units, or give extrapolate=True or --extrapolate"
CANNOT_TELL = "cannot tell if these functions were trained on, so their error is no test error"
Rows = TypeVar("Rows", bound=Any)  # `Data`, or another named tuple with its three fields


@dataclass(frozen=True, eq=False)
class TrainingRange:
    readings: np.ndarray  # (2, c_a): the lowest and the highest in training, standardised
    means_and_sizes: np.ndarray  # (2, 2, c_a): likewise, of whole functions; NaN if not known
    sketches: np.ndarray  # (N, 5): enough of each training function to know it again
    whole: bool  # whether those are all the functions that it has ever trained on
    notes: Mapping[str, Any] = field(default_factory=dict)  # the caller's, such as column names
    points: np.ndarray | None = None  # (2, d): the corners of where it answers


def unknown(channels: int) -> TrainingRange:
    """For a model that kept no record. Few readings lie 25 standard deviations out."""
    readings = np.outer([-25.0, 25.0], np.ones(channels))
    return TrainingRange(readings, np.full((2, 2, channels), np.nan), np.zeros((0, 5)), whole=False)


def of(model: Model) -> TrainingRange:
    return model.training_range or unknown(model.problem.input_channels)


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
    a_scale: Scale, inputs: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:  # (N, m, c_a) -> (N, 2, c_a)
    """The mean and the root mean square of each standardised function."""

    def of_function(a: np.ndarray) -> list[np.ndarray]:
        mean, square = (np.average(x, axis=0, weights=weights) for x in (a, a**2))
        return [mean, square**0.5]

    return np.array([of_function(a_scale.standardise(a)) for a in inputs])


def reach(box: np.ndarray, points: np.ndarray | None = None) -> np.ndarray:
    """The corners of the points, or else of the box, widened by the largest gap between them."""
    side = np.ptp(box, axis=0)
    margin = np.maximum(MARGIN * side, 1e-6 * np.abs(box).max(axis=0) * (side == 0))
    if points is None:
        return box + [-margin, margin]
    ordered = np.sort(points.reshape(-1, points.shape[-1]).astype(float), axis=0)
    gap = np.clip(np.diff(ordered, axis=0).max(axis=0, initial=0), margin, 10 * margin)
    return ordered[[0, -1]] + [-gap, gap]


def points_of(model: Model) -> np.ndarray:
    return reach(model.problem.box) if of(model).points is None else np.array(of(model).points)


def gained(model: Model, train: Data, start: Model | None, notes: Mapping | None) -> TrainingRange:
    """That of a model which trains on these data, after all that `start` did."""

    def extremes(x: np.ndarray) -> np.ndarray:
        return np.array([x.min(axis=0), x.max(axis=0)], float)

    a_scale, inputs = model.a_scale, train.inputs
    readings = a_scale.standardise(extremes(inputs)).reshape(-1, inputs.shape[2])
    usual, sketches, whole = means_and_sizes(a_scale, inputs), sketch(a_scale, inputs), True
    points = reach(model.problem.box, train.points if model.config.loss == "data" else None)
    if start:
        before = of(start)
        readings = np.vstack([readings, before.readings])
        usual = np.vstack([usual, before.means_and_sizes])
        sketches = np.unique(np.vstack([sketches, before.sketches]), axis=0)
        points = extremes(np.vstack([points, points_of(start)]))
        whole, notes = before.whole, notes or before.notes
    return TrainingRange(extremes(readings), extremes(usual), sketches, whole, notes or {}, points)


def among(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each of these functions, or a copy of it, is one of the known."""
    if not len(known):
        return np.zeros(len(sketches), bool)
    known = np.unique(known, axis=0)
    distances, nearest = KDTree(known[:, :4]).query(sketches[:, :4])
    return distances <= np.maximum(sketches[:, 4], known[nearest, 4]) + 1e-14


def trained_on(model: Model, inputs: np.ndarray) -> np.ndarray:
    """For readings at other sensors, this is sure only if those include all of the old ones."""
    inputs = model.moved.at_old_sensors(inputs) if model.moved else inputs
    return among(sketch(model.a_scale, inputs), of(model).sketches)


def selected(data: Rows, index: slice | np.ndarray) -> Rows:
    """Some of the functions, with their points and values."""
    own_points = np.ndim(data.points) == 3
    return data._replace(
        inputs=data.inputs[index],
        points=data.points[index] if own_points else data.points,
        values=None if data.values is None else data.values[index],
    )


def check_range(model: Model, inputs: np.ndarray, points: np.ndarray) -> None:
    (low, high), x = points_of(model), points.reshape(-1, points.shape[-1])
    for extreme in x.min(axis=0), x.max(axis=0):
        for i in np.flatnonzero((extreme < low) | (extreme > high)):
            raise InputError(
                f"a point is at {extreme[i]:g} (coordinate {i}), but training reached only from "
                f"{low[i]:g} to {high[i]:g}: {REMEDY}"
            )

    low, high = of(model).readings
    rounding = 1e-6 * np.abs(model.a_scale.standardise(0.0))
    margin = (LARGER - 1) / 2 * (high - low) + rounding
    for extreme in inputs.min(axis=0), inputs.max(axis=0):
        scaled = model.a_scale.standardise(extreme)
        for i, channel in np.argwhere((scaled < low - margin) | (scaled > high + margin)):
            raise InputError(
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
    found = means_and_sizes(model.a_scale, inputs, model.moved and model.moved.quadrature)
    for i, which, channel in np.argwhere((found < low - below) | (found > high + above)):
        name, origin = ("size", 0) if which else ("mean", shift[channel])
        # Rounded to a millionth of the channel's spread, so that a mean of 1e-17 reads as 0.
        given, least, most = (
            f"{np.round(x[which, channel] + origin / size[channel], 6) * size[channel] + 0:.6g}"
            for x in (found[i], low, high)
        )
        known = f"only the one {name}, {least}" if least == most else f"{least} to {most}"
        raise InputError(
            f"input function {i} has a {name} of {given} (channel {channel}), but training had "
            f"{known}: {REMEDY}"
        )


def for_each_function(
    function: Callable, model: Model, inputs: Any, points: Any, extrapolate: bool
) -> np.ndarray:
    """Check the arrays, then call `function(model, a, points)` for each a of the inputs."""
    a, x, _ = arrays(model.problem, inputs, np.ma.asarray(points))
    if not extrapolate:
        check_range(model, a, x)
    x = np.broadcast_to(x.astype(float), (len(a), *x.shape[-2:]))
    return np.stack([function(model, a[i].astype(float), x[i]) for i in range(len(a))], dtype=float)
