"""Quicker ways through self-attention over many sensors.

They assume things about the main file that a reader's edit may undo. So one is used only after
its value and its gradients have matched those of the model as it is written.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from . import fingerprints
from .console import busy, say
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Model, Params


def in_chunks(head: Callable, q: Array, k: Array, v: Array, size: int = 32) -> Array:
    """`head`, a few queries at a time, since all their scores would overflow a CPU's cache."""
    if jax.default_backend() != "cpu":
        return head(q, k, v)
    one_row = jax.checkpoint(lambda q: head(q[None], k, v)[0])  # a gradient redoes the scores
    return jax.lax.map(one_row, q, batch_size=size)


def chunked(method: Method, block: Params, tokens: Array, heads: int, head: Callable) -> Array:
    return method.self_attention(block, tokens, heads, partial(in_chunks, head))


def of_fixed_tokens(
    method: Method, block: Params, tokens: Array, heads: int, head: Callable
) -> Array:
    """Self-attention whose derivatives by `block` need no (m, m) array for each row of J.

    A head reads the mean of its values v under the weights softmax(s Bᵀ), with s = q W_Kᵀ / √d_k.
    That mean's derivative by s is the covariance of v and B, which one pass finds for all rows.
    """
    fixed, (m, p) = jax.lax.stop_gradient, tokens.shape

    def linearised(q: Array, w_k: Array, w_v: Array) -> Array:  # (m, d_k), then (p, d_k) twice
        one_and_v = jnp.hstack([jnp.ones_like(q[:, :1]), tokens @ w_v])
        products = (one_and_v[:, :, None] * tokens[:, None]).reshape(m, -1)
        means = in_chunks(head, *fixed((q, tokens @ w_k, products)), size=256).reshape(m, -1, p)
        read = means[:, 0] @ w_v
        covariance = means[:, 1:] - fixed(read)[:, :, None] * means[:, :1]  # (m, d_k, p)
        change = jnp.sum(covariance @ w_k * q[:, None], axis=2) / q.shape[1] ** 0.5
        return read + (change - fixed(change))  # adds 0, but with the derivative of `change`

    read = method.attention(tokens @ block["q"], block["k"], block["v"], heads, linearised)
    return method.layer_norm(block["norm"], tokens + read)


def by_covariance(
    method: Method, block: Params, tokens: Array, heads: int, head: Callable
) -> Array:
    """`chunked`, but differentiated as `of_fixed_tokens` when the tokens are, as in the finish."""
    plain = partial(chunked, method, heads=heads, head=head)

    def derivative(given: tuple, changes: tuple) -> tuple[Array, Array]:
        dense = jax.tree.map(
            lambda x, change: jnp.zeros_like(x) if isinstance(change, SymbolicZero) else change,
            given,
            changes,
        )
        if isinstance(changes[1], SymbolicZero):
            of_block = partial(of_fixed_tokens, method, tokens=given[1], heads=heads, head=head)
            return jax.jvp(of_block, given[:1], dense[:1])
        return jax.jvp(plain, given, dense)

    mix: jax.custom_jvp[Array] = jax.custom_jvp(lambda block, tokens: plain(block, tokens))
    mix.defjvp(derivative, symbolic_zeros=True)
    return mix(block, tokens)


def _value_and_gradients(method: Method, model: Model) -> np.ndarray:
    """With random weights, on some of the sensors. The finish moves fewer weights than Muon."""
    problem = replace(model.problem, sensors=model.problem.sensors[: method.MANY_SENSORS + 1])
    shapes = fingerprints.shapes(method, model.config, problem)
    model = replace(model, params=fingerprints.random_like(shapes), problem=problem)
    draw = np.random.default_rng(0)
    a = draw.normal(size=(len(problem.sensors), problem.input_channels))
    x = draw.random(problem.box.shape[1])

    def found(model: Model, a: Array, x: Array) -> Array:
        def u(moving: Params) -> Array:
            moved = replace(model, params=model.params | moving)
            return method.decode(moved, method.encode(moved, a), x).sum()

        both = [jax.value_and_grad(u)(each) for each in (model.params, method.movable(model))]
        return ravel_pytree(both)[0]

    return fingerprints.in_float64(found)(model, a, x)


def quickest(method: Method, model: Model) -> Callable:
    """The self-attention to train this model with."""
    config, many = model.config, len(model.problem.sensors) > method.MANY_SENSORS
    if not (many and method.VARIANTS[config.variant].self_attention):
        return model.mix
    finishes = method.descent_steps(config) < config.steps
    with busy("checking the shortcut for self-attention"):
        written = _value_and_gradients(method, model)

        def matches(mix: Callable) -> bool:
            try:
                found = _value_and_gradients(method, replace(model, mix=mix))
            except Exception:  # the written model has just run, so the shortcut does not fit it
                return False
            return bool(np.linalg.norm(found - written) <= 1e-9 * np.linalg.norm(written))

        shortcuts = [by_covariance, chunked] if finishes else [chunked]
        mixes: list[Callable] = [partial(shortcut, method) for shortcut in shortcuts]
        mix = next(filter(matches, mixes), model.mix)
    if mix is not mixes[0]:
        say("this run will be slow: the shortcut for many sensors does not fit your self-attention")
    return mix
