"""Look inside a trained model: its attention weights, its sensitivity and its PDE residual.

Each function takes inputs (N, m, c_a), points (P, d) or (N, P, d), and `extrapolate`, as
`predict` does.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da
from deeponet_support import problems
from deeponet_support.training_range import for_each_function
from solvers import InputError

type Probe = Callable[[da.Model, Array], da.Field]  # (model, a) -> a function of one point


def solution(model: da.Model, a: Array) -> da.Field:
    """u as a function of one point, in physical units."""
    a_scale, _, _ = model.outer_scales
    u = problems.network(da.support.method, model, a_scale.standardise(a))
    return problems.in_units(model, u)


@lru_cache(maxsize=8)  # a program that is dropped from here frees its memory
def _compiled(probe: Probe, structure: object) -> Callable:
    @jax.jit
    @jax.default_matmul_precision("highest")
    def at_points(model: da.Model, a: Array, points: Array) -> Array:
        return jax.lax.map(probe(model, a), points, batch_size=256)

    return at_points


def _probed(
    probe: Probe, model: da.Model, inputs: ArrayLike, points: ArrayLike, extrapolate: bool
) -> np.ndarray:
    def at_points(model: da.Model, a: Array, points: Array) -> Array:
        with jax.enable_x64(True):  # so that an offset in the data costs no digits
            return _compiled(probe, jax.tree.structure(model))(model, a, points)

    users_code = not model.is_benchmark and (model.problem.constrain or probe is _residual)
    with problems.traced_anew(users_code):
        return for_each_function(at_points, model, inputs, points, extrapolate)


def _weights(model: da.Model, a: Array) -> da.Field:
    """Run the model itself, with a head that notes its weights each time that it is called."""

    def weights(point: Array) -> Array:
        noted = []

        def head(q: Array, k: Array, v: Array, *more: object, **named: object) -> Array:
            identity = jnp.eye(len(k), dtype=k.dtype)  # as values, these pick out the weights
            whole = model.moved.weighted(model.head) if model.moved else model.head
            noted.append(whole(q, k, identity, *more, **named))
            return model.head(q, k, v, *more, **named)

        u = solution(replace(model, head=head), a)
        noted.clear()  # those were self-attention's
        u(point)
        return jnp.stack(noted).reshape(-1, model.config.heads, len(a))

    return weights


def attention_weights(
    model: da.Model, inputs: ArrayLike, points: ArrayLike, extrapolate: bool = False
) -> np.ndarray:
    """The cross-attention that each point pays to each sensor: (N, P, depth, h, m)."""
    if not da.VARIANTS[model.config.variant].cross_attention:
        raise InputError(f"variant {model.config.variant} has no cross-attention; try 2, 4 or 5")
    return _probed(_weights, model, inputs, points, extrapolate)


def _sensitivity(model: da.Model, a: Array) -> da.Field:
    return lambda point: jax.jacrev(lambda a: solution(model, a)(point))(a)


def sensitivity(
    model: da.Model, inputs: ArrayLike, points: ArrayLike, extrapolate: bool = False
) -> np.ndarray:
    """∂u(point) / ∂(each sensor's reading): (N, P, c_u, m, c_a)."""
    return _probed(_sensitivity, model, inputs, points, extrapolate)


def _residual(model: da.Model, a: Array) -> da.Field:
    if model.problem.residual is None:
        raise InputError("this model's problem has no residual: use load(path, problem)")
    u, residual = solution(model, a), model.problem.residual
    return lambda point: ravel_pytree(residual(u, a, point))[0]  # a system may return a list


def pde_residual(
    model: da.Model, inputs: ArrayLike, points: ArrayLike, extrapolate: bool = False
) -> np.ndarray:
    """How far the prediction is from obeying the PDE: (N, P), or (N, P, equations)."""
    if "index" in dict(model.problem.query_encoding):
        raise InputError("a model defined on grid nodes only has no derivatives, so no residual")
    r = _probed(_residual, model, inputs, points, extrapolate)
    return r[..., 0] if r.shape[2:] == (1,) else r
