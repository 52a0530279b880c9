"""Terms in different units cannot be added, so a `unit_free` problem divides each by its size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from .host import on_host
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Field, Model, Problem, Scale

TRIALS = 256


def wave(problem: Problem, box: Scale, k: Array, phase: Array) -> Field:
    """A plane wave of the size that the problem gives for u. k is (c_u, d), in the unit box."""

    def u(point: Array) -> Array:
        height = 2**0.5 * jnp.sin(k @ box.standardise(point) + phase)
        return np.array(problem.output_offset) + np.array(problem.output_scale) * height

    return u


def typical_sizes(method: Method, model: Model, inputs: np.ndarray) -> dict[str, list[float]]:
    """The root mean square of each mismatch, and of `constrain`, when u is a random wave.

    These scale with the problem's units, whatever the model is.
    """
    config, problem = model.config, model.problem
    physics = config.loss != "data" and (problem.unit_free or config.pde.startswith("own-"))
    if not physics and not problem.constrain:
        return {}
    draw, box = np.random.default_rng(0), method.unit_box(problem.box)
    d, c_u = problem.box.shape[1], problem.output_channels

    def probe(a: Array, x: Array, k: Array, phase: Array) -> dict[str, Array]:
        u = wave(problem, box, k, phase)
        points, terms = box.restore(x[None]), {}
        if physics:
            terms = method.physics_mismatches(u, a, problem.residual, problem.conditions, points, 1)
        if problem.constrain:
            terms["constrain"] = jnp.reshape(problem.constrain(u(points[0]), a, points[0]), (1, -1))
        return terms

    a = inputs[np.arange(TRIALS) % len(inputs)].astype(float)
    waves = 2 * draw.normal(size=(TRIALS, c_u, d)), 2 * np.pi * draw.random((TRIALS, c_u))
    with on_host(), jax.enable_x64(True):
        terms = jax.device_get(jax.jit(jax.vmap(probe))(a, draw.random((TRIALS, d)), *waves))
    squares = {name: np.ma.masked_invalid(r[:, 0] ** 2) for name, r in terms.items()}
    return {name: np.sqrt(x.mean(axis=0).filled(0)).tolist() for name, x in squares.items()}


def divisors(problem: Problem, sizes: dict[str, list[float]]) -> tuple:
    """For each term, its name and a number for each of its equations."""
    names = [name for name in sizes if name != "constrain" and problem.unit_free]
    return tuple((name, tuple(size or 1.0 for size in sizes[name])) for name in names)


@lru_cache(maxsize=1)  # so that the seeds of a run share their compiled steps
def divided(problem: Problem, units: tuple) -> Problem:
    """The problem as training sees it."""
    if not units or problem.residual is None:
        return problem

    def scaled(name: str, mismatch: Callable) -> Callable:
        size = np.array(dict(units)[name])
        return lambda u, a, point: ravel_pytree(mismatch(u, a, point))[0] / size

    conditions = {name: scaled(name, each) for name, each in problem.conditions.items()}
    return replace(problem, residual=scaled("residual", problem.residual), conditions=conditions)
