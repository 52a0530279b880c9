"""Look inside a trained model: its attention weights, its sensitivity and its PDE residual.

Each function takes inputs (N, m, c_a) and points (P, d) or (N, P, d), as `predict` does.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da

Probe = Callable[[da.Model, Array], da.Field]  # (model, a) -> a function of one point


@partial(jax.jit, static_argnames="probe")
@jax.default_matmul_precision("highest")
def _at_points(probe: Probe, model: da.Model, a: Array, points: Array) -> Array:
    return jax.lax.map(probe(model, a), points, batch_size=256)


def _evaluate(probe: Probe, model: da.Model, inputs: ArrayLike, points: ArrayLike) -> np.ndarray:
    return da.for_each_function(partial(_at_points, probe), model, inputs, points)


def _weights(model: da.Model, a: Array) -> da.Field:
    params, config, problem = model.params, model.config, model.problem
    context = da.encode(params, config, problem, model.a_scale.standardise(a).astype(jnp.float32))
    # With these as its values, attention returns its weights.
    one_hot = jnp.tile(jnp.eye(len(a), dtype=jnp.float32), config.heads)
    head = partial(da.one_head_fast, shares=problem.shares)

    def weights(point: Array) -> Array:
        x = model.x_scale.standardise(point).astype(jnp.float32)
        gamma = da.positional_encoding(x, config.width, problem.query_encoding)
        first = da.trunk(params["trunk"], x) + gamma
        rows = []
        for i, (block, (k, _)) in enumerate(zip(params["cross"], context, strict=True)):
            z = da.cross_attention(params["cross"][:i], first, context[:i], config.heads, head)
            q = (da.layer_norm(block["norm"], z) if i else z) @ block["q"]
            rows.append(da.attention(q[None], k, one_hot, config.heads, head))
        return jnp.stack(rows).reshape(config.depth, config.heads, len(a))

    return weights


def attention_weights(model: da.Model, inputs: ArrayLike, points: ArrayLike) -> np.ndarray:
    """The cross-attention that each point pays to each sensor: (N, P, depth, h, m)."""
    if not da.VARIANTS[model.config.variant].cross_attention:
        raise ValueError(f"variant {model.config.variant} has no cross-attention; try 2, 4 or 5")
    return _evaluate(_weights, model, inputs, points)


def _sensitivity(model: da.Model, a: Array) -> da.Field:
    return lambda point: jax.jacrev(lambda a: da.solution(model, a)(point))(a)


def sensitivity(model: da.Model, inputs: ArrayLike, points: ArrayLike) -> np.ndarray:
    """∂u(point) / ∂(each sensor's reading): (N, P, c_u, m, c_a)."""
    return _evaluate(_sensitivity, model, inputs, points)


def _residual(model: da.Model, a: Array) -> da.Field:
    if model.problem.residual is None:
        raise ValueError("this model's problem has no residual: use load(path, problem)")
    return partial(model.problem.residual, da.solution(model, a), a)


def pde_residual(model: da.Model, inputs: ArrayLike, points: ArrayLike) -> np.ndarray:
    """How far the prediction is from obeying the PDE: (N, P), or (N, P, equations)."""
    if "index" in dict(model.problem.query_encoding):
        raise ValueError("a model defined on grid nodes only has no derivatives, so no residual")
    r = _evaluate(_residual, model, inputs, points)
    return r[..., 0] if r.shape[2:] == (1,) else r
