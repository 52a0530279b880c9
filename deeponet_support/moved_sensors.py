"""A model for readings that were taken at other positions than in training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from solvers import Refusal

from .checks import as_array
from .experience import REMEDY

if TYPE_CHECKING:
    from deeponet_attention import Model, Problem

REACH = 0.1  # of the sensors' extent: a hole or an overhang, unless their old gaps were wider
SITES = 1024  # at most, where the two sets' densities are compared


@dataclass(frozen=True, eq=False)
class Weighted:
    """An attention head in which each token counts `shares` times."""

    head: Callable
    shares: np.ndarray  # (m, 1)
    problem: Problem  # as it was in training

    def __call__(self, q: Array, k: Array, v: Array, *more: object, **named: object) -> Array:
        v = self.shares * jnp.hstack([v, jnp.ones_like(v[:, :1])])
        sums = self.head(q, k, v, *more, **named)  # an edited head may take more
        return sums[:, :-1] / sums[:, -1:]


def _farthest(these: np.ndarray, those: np.ndarray, norm: float = 2) -> float:
    """How far one of these may be from the nearest of those."""
    return KDTree(those).query(these, p=norm)[0].max()


def _check_cover(old: np.ndarray, new: np.ndarray) -> None:
    gaps, _ = KDTree(old).query(old, k=[2], p=np.inf)
    reach = max(REACH, np.max(gaps, where=np.isfinite(gaps), initial=0)) * (1 - 1e-9)
    if _farthest(new, old, np.inf) > reach:
        raise Refusal(f"some of these sensors lie far outside those of training: {REMEDY}")
    if _farthest(old, new, np.inf) > reach:
        raise Refusal(f"these sensors leave a part of the input function unread: {REMEDY}")


def shares(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """A softmax counts tokens, so it would favour wherever the new sensors stand closer.

    These shares make the two sets equally dense, once both are blurred.
    """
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


def interpolation(old: np.ndarray, new: np.ndarray) -> Callable[[Array], Array]:
    """From the new readings to those at the old sensors, by a plane through the nearest few."""
    count = min(len(new), 2 ** (old.shape[1] + 1))
    distances, near = KDTree(new).query(old, k=np.arange(count) + 1)
    unit = distances[:, -1:] + 1e-12
    closeness = 1 / ((distances / unit) ** 2 + 1e-6)
    offsets = (new[near] - old[:, None]) / unit[..., None]
    design = np.dstack([np.ones_like(distances), offsets]) * closeness[..., None]
    weights = np.linalg.pinv(design)[:, 0] * closeness
    weights /= weights.sum(axis=1, keepdims=True)
    return lambda a: jnp.einsum("mk,mkc->mc", weights, jnp.asarray(a)[near])


def moved(model: Model, sensors: ArrayLike, has_branch: bool, extrapolate: bool) -> Model:
    if isinstance(model.head, Weighted):
        model = replace(model, problem=model.head.problem, head=model.head.head)
    problem = model.problem
    if has_branch or "index" in dict(problem.token_encoding):
        raise Refusal("other sensors need variant 2, 3 or 5, and no encoding by grid index")
    if np.ndim(model.a_scale.size) > 1:
        raise Refusal("each of this model's sensors has a scale of its own, so none can move")
    sensors = as_array("sensors", sensors, "m", problem.sensors.shape[1])
    old, new = map(model.sensor_scale.standardise, (problem.sensors, sensors))
    if not extrapolate:
        _check_cover(old, new)
    at_old = interpolation(old, new)

    def as_written(code: Callable | None) -> Any:  # it may read a sensor by its number
        return code and (lambda u, a, point: code(u, at_old(a), point))

    own_code = {name: as_written(getattr(problem, name)) for name in ("residual", "constrain")}
    conditions = {name: as_written(each) for name, each in problem.conditions.items()}
    head = Weighted(model.head, shares(old, new)[:, None], problem)
    problem = replace(problem, sensors=sensors, conditions=conditions, **own_code)
    return replace(model, problem=problem, head=head, shares=jnp.asarray(head.shares[:, 0]))
