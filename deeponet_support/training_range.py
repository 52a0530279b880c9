"""What a model has seen. It is never scored on that, nor asked about what lies far beyond it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from solvers import InputError

from .problems import Model, Problem, Scale
from .validation import arrays

COPY = 1e-5  # of a function's size: two that are this close differ only in how they were saved
FLOAT32 = 2.0**-23  # of a reading: twice the most that rounding to float32 can move it
WIDER = 1.5  # times the range in training, by which an input may lie outside it
SLACK = 0.25  # in standard deviations: a function's mean and size may always differ this much
MARGIN = 0.02  # of the box's side, by which a point may always lie beyond those of training
REMEDY = "check the units, or give extrapolate=True or --extrapolate"
CANNOT_TELL = "cannot tell if these functions were trained on, so their error is no test error"


@dataclass(frozen=True, eq=False)
class TrainingRange:
    points: np.ndarray  # (2, d): the corners of where it answers
    readings: np.ndarray  # (2, c_a): the lowest and the highest in training, standardised
    means_and_sizes: np.ndarray  # (2, 2, c_a): likewise, of whole functions; NaN if not known
    sketches: np.ndarray  # (N, 5): enough of each training function to know it again
    whole_history: bool  # whether those are all the functions that it has ever trained on
    notes: Mapping[str, Any]  # the caller's, such as column names


def unknown(problem: Problem) -> TrainingRange:
    """For a model that kept no record. Few readings lie 25 standard deviations out."""
    readings = np.outer([-25.0, 25.0], np.ones(problem.input_channels))
    usual = np.full((2, *readings.shape), np.nan)
    return TrainingRange(reach(problem.box), readings, usual, np.zeros((0, 5)), False, {})


def sketch(a_scale: Scale, inputs: np.ndarray) -> np.ndarray:  # (N, m, c_a) -> (N, 5)
    """Four random projections of each function, then how near a copy's would lie."""
    count = inputs[0].size  # these directions keep the root-mean-square distance between functions
    directions = np.random.RandomState(0).normal(size=(count, 4)) / (4 * count) ** 0.5

    def of_function(a: np.ndarray) -> list[float]:
        size = np.mean((a / np.array(a_scale.size)) ** 2) ** 0.5
        rounding = FLOAT32 * size
        if not np.array_equal(a, a.astype(np.float32)):  # perhaps float32, but then printed
            rounding = min(rounding, 1e-3)  # more would merge functions that float64 tells apart
        return [*a_scale.standardise(a).ravel() @ directions, COPY * min(size, 1) + rounding]

    with np.errstate(over="ignore"):
        return np.array([of_function(a) for a in inputs])


def means_and_sizes(model: Model, inputs: np.ndarray) -> np.ndarray:  # (N, m, c_a) -> (N, 2, c_a)
    """The mean and the root mean square of each standardised function."""
    weights = model.moved and model.moved.quadrature
    functions = map(model.a_scale.standardise, inputs)
    found = np.array([[np.average(x, 0, weights) for x in (a, a**2)] for a in functions])
    return found ** [[1], [0.5]]


def reach(box: np.ndarray, points: np.ndarray | None = None) -> np.ndarray:
    """The corners of the points, or else of the box, widened by the largest gap between them."""
    side = np.ptp(box, axis=0)
    margin = np.maximum(MARGIN * side, 1e-6 * np.abs(box).max(axis=0) * (side == 0))
    if points is None:
        return box + [-margin, margin]
    ordered = np.sort(points.reshape(-1, points.shape[-1]).astype(float), axis=0)
    gap = np.clip(np.diff(ordered, axis=0).max(axis=0, initial=0), margin, 10 * margin)
    return ordered[[0, -1]] + [-gap, gap]


def gained(model: Model, train: Any, start: Model | None, notes: Mapping | None) -> TrainingRange:
    """That of a model which trains on these data, after all that `start` did."""

    def extremes(x: np.ndarray) -> np.ndarray:
        return np.array([x.min(axis=0), x.max(axis=0)], float)

    readings = model.a_scale.standardise(extremes(train.inputs)).reshape(-1, train.inputs.shape[2])
    points = reach(model.problem.box, train.points if model.config.loss == "data" else None)
    ranges, whole = [points, readings, means_and_sizes(model, train.inputs)], True
    sketches = sketch(model.a_scale, train.inputs)
    if before := start and start.training_range:
        earlier = before.points, before.readings, before.means_and_sizes
        ranges = [np.vstack(pair) for pair in zip(ranges, earlier, strict=True)]
        sketches = np.unique(np.vstack([sketches, before.sketches]), axis=0)
        whole, notes = before.whole_history, notes or before.notes
    points, readings, usual = map(extremes, ranges)
    return TrainingRange(points, readings, usual, sketches, whole, notes or {})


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
    return among(sketch(model.a_scale, inputs), model.training_range.sketches)


def selected(data: Any, index: slice | np.ndarray) -> Any:
    """Some of the functions, with their points and values."""
    points = data.points[index] if np.ndim(data.points) == 3 else data.points
    values = None if data.values is None else data.values[index]
    return data._replace(inputs=data.inputs[index], points=points, values=values)


def _check(name: str, found: Any, known: Any, margin: Any, scale: Scale) -> None:
    """Refuse what lies more than `margin`, (below, above), outside the `known` range."""
    outside = (found < known[0] - margin[0]) | (found > known[1] + margin[1])
    for place in map(tuple, np.argwhere(outside)):
        sizes = (np.round(scale.restore(x + 0 * found) / scale.size, 6) for x in (found, *known))
        given, low, high = (f"{(x * scale.size)[place] + 0:g}" for x in sizes)  # 1e-17 reads as 0
        span = f"only {low}" if low == high else f"{low} to {high}"
        raise InputError(f"{name} {given} (axis {place[-1]}), but training had {span}: {REMEDY}")


def check_range(model: Model, inputs: np.ndarray, points: np.ndarray) -> None:
    seen, a_scale, x = model.training_range, model.a_scale, points.reshape(-1, points.shape[-1])
    corners = model.x_scale.standardise(np.array([x.min(axis=0), x.max(axis=0)]))
    _check("a point is at", corners, model.x_scale.standardise(seen.points), (0, 0), model.x_scale)

    rounding = 1e-6 * np.abs(a_scale.standardise(0.0))
    readings = a_scale.standardise(np.array([inputs.min(axis=0), inputs.max(axis=0)]))
    margin = WIDER * np.ptp(seen.readings, axis=0) + rounding
    _check("a reading is", readings, seen.readings, (margin, margin), a_scale)
    if np.ndim(a_scale.size) == 1:  # a row of parameters is no function, and has no size
        means, sizes = means_and_sizes(model, inputs).swapaxes(0, 1)
        of_means, of_sizes = seen.means_and_sizes.swapaxes(0, 1)
        margin = np.maximum(WIDER * np.ptp(of_means, axis=0), SLACK + rounding)
        _check("a function has a mean of", means, of_means, (margin, margin), a_scale)
        margin = np.maximum([[0.5], [WIDER]] * np.ptp(of_sizes, axis=0), SLACK + rounding)
        _check("a function has a size of", sizes, of_sizes, margin, a_scale._replace(shift=(0,)))


def for_each_function(
    function: Callable, model: Model, inputs: Any, points: Any, extrapolate: bool
) -> np.ndarray:
    """Check the arrays, then call `function(model, a, points)` for each a of the inputs."""
    a, x, _ = arrays(model.problem, inputs, np.ma.asarray(points))
    if not extrapolate:
        check_range(model, a, x)
    x = np.broadcast_to(x.astype(float), (len(a), *x.shape[-2:]))
    return np.stack([function(model, a[i].astype(float), x[i]) for i in range(len(a))], dtype=float)
