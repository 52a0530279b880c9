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

COPY = 1e-5  # in standard deviations: functions this close differ only in how they were saved
LARGER = 4  # readings may span this many times the range of those in training
MARGIN = 0.2  # of the box's side, by which a point may lie outside it
REMEDY = "check the units, or give extrapolate=True or --extrapolate"
Rows = TypeVar("Rows", bound=Any)  # `Data`, or another named tuple with its three fields


@dataclass(frozen=True, eq=False)
class Experience:
    readings: np.ndarray  # (2, c_a): the lowest and the highest in training, standardised
    sketches: np.ndarray  # (N, 4): enough of each training function to know it again
    notes: Mapping[str, Any] = field(default_factory=dict)  # the caller's, such as column names


def unknown(channels: int) -> Experience:
    """For a model that kept no record. Few readings lie 25 standard deviations out."""
    return Experience(np.outer([-25.0, 25.0], np.ones(channels)), np.zeros((0, 4)))


def of(model: Model) -> Experience:
    return model.experience or unknown(model.problem.input_channels)


def sketch(standardise: Callable, inputs: np.ndarray) -> np.ndarray:  # (N, m, c_a) -> (N, 4)
    """Random projections, which keep the root-mean-square distance between two functions."""
    size = inputs[0].size
    directions = np.random.RandomState(0).normal(size=(size, 4)) / (4 * size) ** 0.5
    return np.array([standardise(a).ravel() @ directions for a in inputs])


def gained(
    a_scale: Scale, inputs: np.ndarray, start: Model | None, notes: Mapping | None
) -> Experience:
    """That of a model which trains on these inputs, after all that `start` did."""
    extremes = a_scale.standardise(np.array([inputs.min(axis=0), inputs.max(axis=0)], float))
    extremes = extremes.reshape(-1, inputs.shape[2])
    sketches = sketch(a_scale.standardise, inputs)
    if start:
        before = of(start)
        extremes = np.vstack([extremes, before.readings])
        sketches = np.unique(np.vstack([sketches, before.sketches]), axis=0)
        notes = notes or before.notes
    return Experience(np.array([extremes.min(axis=0), extremes.max(axis=0)]), sketches, notes or {})


def among(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each of these functions, or a copy of it, is one of the known."""
    distances, _ = KDTree(np.unique(known, axis=0)).query(sketches, distance_upper_bound=COPY)
    return np.isfinite(distances)


def trained_on(model: Model, inputs: np.ndarray) -> np.ndarray:
    return among(sketch(model.a_scale.standardise, inputs), of(model).sketches)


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


def for_each_function(
    function: Callable, model: Model, inputs: ArrayLike, points: ArrayLike, extrapolate: bool
) -> np.ndarray:
    """Check the arrays, then call `function(model, a, points)` for each a of the inputs."""
    a, x, _ = checks.arrays(model.problem, inputs, np.asarray(points))
    if not extrapolate:
        check_range(model, a, x)
    x = np.broadcast_to(x.astype(float), (len(a), *x.shape[-2:]))
    with jax.enable_x64(True):  # for the scaling, so that an offset in the data costs no digits
        rows = [np.asarray(function(model, a[i].astype(float), x[i])) for i in range(len(a))]
    return np.stack(rows, dtype=float)
