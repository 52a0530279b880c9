"""The input function between its sensors, and a model for readings taken at other positions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates
from numpy.typing import ArrayLike
from scipy.spatial import Delaunay, KDTree
from scipy.spatial.distance import cdist

from solvers import InputError

from .problems import Model, Problem, unit_box
from .training_range import REMEDY
from .validation import as_array

REACH = 0.1  # of the sensors' extent: a hole or an overhang, unless their old gaps were wider
SITES = 1024  # at most, where the two sets' densities are compared


def input_at(a: Array, sensors: ArrayLike, position: Array) -> Array:
    """Readings (m, c_a) at any `sensors`, interpolated linearly at a physical position: (c_a,)."""
    places = np.reshape(np.asarray(sensors, float), (len(np.asarray(sensors)), -1))
    a, position, d_s = jnp.asarray(a), jnp.atleast_1d(jnp.asarray(position)), places.shape[1]
    if position.shape != (d_s,) or len(a) != len(places):
        raise InputError(f"input_at takes {len(places)} readings and one position, ({d_s},)")
    axes = [np.unique(x) for x in places.T]
    if np.prod([len(x) for x in axes]) == len(np.unique(places, axis=0)) == len(places):  # a grid
        grid = a[np.lexsort(places.T[::-1])].reshape(*map(len, axes), -1)
        index = [jnp.interp(position[i], x, np.arange(len(x))) for i, x in enumerate(axes)]
        channels = [map_coordinates(x, index, 1, "nearest") for x in jnp.unstack(grid, axis=-1)]
        return jnp.stack(channels).reshape(a.shape[1:])
    if d_s == 1:
        raise InputError("input_at needs sensors at different positions, but two are the same")
    mesh = Delaunay(unit_box(places).standardise(places))
    offsets = unit_box(places).standardise(position) - mesh.transform[:, d_s]
    weights = (mesh.transform[:, :d_s] * offsets[:, None]).sum(axis=2)  # barycentric coordinates
    weights = jnp.hstack([weights, 1 - weights.sum(axis=1, keepdims=True)])
    inside = jnp.nanargmax(weights.min(axis=1))
    weights = jnp.clip(weights[inside], 0)  # beyond the sensors, this takes a value at their edge
    return (a[jnp.asarray(mesh.simplices)[inside]].T * weights).sum(axis=-1) / weights.sum()


@dataclass(frozen=True, eq=False)
class Moved:
    problem: Problem  # as it was in training
    quadrature: np.ndarray  # (m,): how much each new sensor counts
    near: np.ndarray  # (old m, k): the new sensors beside each old one
    weights: np.ndarray  # likewise: they interpolate
    includes_old: bool

    def at_old_sensors(self, a: Any) -> Any:  # (..., m, c_a)
        return (self.weights[..., None] * a[..., self.near, :]).sum(axis=-2)

    def weighted(self, head: Callable) -> Callable:
        def weighted_head(q: Array, k: Array, v: Array, *more: object, **named: object) -> Array:
            v = self.quadrature[:, None] * jnp.hstack([v, jnp.ones_like(v[:, :1])])
            sums = head(q, k, v, *more, **named)  # an edited head may take more
            return sums[:, :-1] / sums[:, -1:]

        return weighted_head


def _farthest(these: np.ndarray, those: np.ndarray, norm: float = 2) -> float:
    """How far one of these may be from the nearest of those."""
    return KDTree(those).query(these, p=norm)[0].max()


def quadrature(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """A softmax counts tokens. These weights make the two sets equally dense, once blurred."""
    sites = old[np.sort(np.random.RandomState(0).permutation(len(old))[:SITES])]
    blur = 3 * max(_farthest(old, new), _farthest(new, sites)) + 1e-6

    def blurred(sensors: np.ndarray) -> np.ndarray:
        squares = cdist(sites / blur, sensors / blur, "sqeuclidean")
        return np.exp(np.negative(squares, out=squares), out=squares)

    density, near = blurred(old).sum(axis=1), blurred(new)
    found, total = np.ones(len(new)), near.sum(axis=0)
    for _ in range(np.clip(3 * 10**8 // near.size, 100, 3000)):  # the ends settle slowly
        found *= (density / (near @ found)) @ near / total
    return (found / found.mean()).astype(np.float32)


def interpolation(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the new readings to those at the old sensors, by a plane through the nearest few."""
    count = min(len(new), 2 ** (old.shape[1] + 1))
    distances, near = KDTree(new).query(old, k=np.arange(count) + 1)
    unit = distances[:, -1:] + 1e-12
    closeness = 1 / ((distances / unit) ** 2 + 1e-6)
    offsets = (new[near] - old[:, None]) / unit[..., None]
    design = np.dstack([np.ones_like(distances), offsets]) * closeness[..., None]
    weights = np.linalg.pinv(design)[:, 0] * closeness
    return near, weights / weights.sum(axis=1, keepdims=True)


def with_sensors(model: Model, sensors: ArrayLike, extrapolate: bool = False) -> Model:
    """The same model, for readings taken at other positions. Tokens allow that; a branch cannot."""
    problem = model.moved.problem if model.moved else model.problem
    if "branch" in model.params or "index" in dict(problem.token_encoding):
        raise InputError("other sensors need variant 2, 3 or 5, and no encoding by grid index")
    if np.ndim(model.a_scale.size) > 1:
        raise InputError("each of this model's sensors has a scale of its own, so none can move")
    sensors = as_array("sensors", sensors, "m", problem.sensors.shape[1])
    old, new = map(unit_box(problem.sensors).standardise, (problem.sensors, sensors))
    gaps, _ = KDTree(old).query(old, k=[2], p=np.inf)
    reach = max(REACH, np.max(gaps, where=np.isfinite(gaps), initial=0)) * (1 - 1e-9)
    if not extrapolate and _farthest(new, old, np.inf) > reach:
        raise InputError(f"some of these sensors lie far outside those of training: {REMEDY}")
    if not extrapolate and _farthest(old, new, np.inf) > reach:
        raise InputError(f"these sensors leave a part of the input function unread: {REMEDY}")
    includes_old = bool(_farthest(old, new) < 1e-7)
    moved = Moved(problem, quadrature(old, new), *interpolation(old, new), includes_old)

    def as_written(code: Callable | None) -> Any:  # it may read a sensor by its number
        return code and (lambda u, a, point: code(u, moved.at_old_sensors(a), point))

    own_code = {name: as_written(getattr(problem, name)) for name in ("residual", "constrain")}
    own_code["conditions"] = {name: as_written(each) for name, each in problem.conditions.items()}
    return replace(model, problem=replace(problem, sensors=sensors, **own_code), moved=moved)


def for_testing(model: Model) -> Model:
    sensors = model.problem.test_sensors
    return model if sensors is None else with_sensors(model, sensors)
