"""Where does attention help a DeepONet? Five variants, three PDEs, two losses, in pure JAX.

A PDE turns an input function a (a source, an initial condition) into a solution u. A DeepONet
learns that map: from a's readings at m fixed sensors, and a query point x, it predicts u(x).
An *encoder* reads the sensors, a *trunk* reads x, and a *fusion* step joins the two:

    variant   encoder                                    fusion
    1         one MLP over all the readings              dot product  (the classical DeepONet)
    2         one token (a vector) for each sensor       cross-attention
    3         tokens, self-attention, then their mean    dot product
    4         tokens, each with variant 1's MLP added    cross-attention
    5         tokens, self-attention                     cross-attention

In cross-attention the point reads the tokens; in self-attention the tokens read each other. Each
variant learns either from reference solutions ("data") or from the PDE alone ("physics"). This
is an independent implementation of Koric, Liu and Koric, "Disentangling Attention in Deep
Operator Learning" (arXiv 2609.04407); docs/method.md says which values are the paper's.

Shapes:  N functions   m sensors   P points   d coordinates of a point
         p latent width   h heads   c_a, c_u channels (components) of a and of u
JAX:     `jnp` is NumPy; `vmap(f)` applies f to each row; `grad(f)` differentiates f; `jit(f)`
         compiles it. They take *pytrees*: arrays, nested in dicts, lists and tuples as you like.
         A `key` seeds one random draw, and `split` makes more keys from it.

    python deeponet_attention.py --pde dr --variant 2 --depth 4
"""

import argparse
import hashlib
import json
import math
import os
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.ndimage import map_coordinates
from scipy.spatial.distance import cdist

import solvers
from solvers import unit_grid  # the nodes of an even grid on [0, 1] or the unit square

__all__ = [
    "Config", "Data", "Field", "Model", "Problem", "Task", "VARIANTS", "attention",
    "positional_encoding", "derivatives", "apply", "relative_errors", "configure", "benchmark",
    "run", "run_seeds", "draw", "load", "predict", "checked", "unit_grid", "make_parser",
    "exit_status", "write_atomically", "write_text", "least_squares", "with_sensors",
]  # fmt: skip

# 1. The classical DeepONet --------------------------------------------------------------------
#
#     u(x) = ⟨b(a), τ(x)⟩ + bias
#
# The *trunk* τ turns a point into the values of p basis functions. The *branch* b turns the m
# readings into their p coefficients. Both are multilayer perceptrons (MLPs). Here and below,
# parameters are plain dicts of arrays, and each `init_*` makes them for the function after it.

Params = dict[str, Any]


def init_weights(key: Array, n_in: int, n_out: int) -> Array:
    """Variance 1 / n_in, so that a layer's output is about as large as its input."""
    return jax.random.normal(key, (n_in, n_out)) / n_in**0.5


def init_mlp(key: Array, sizes: Sequence[int], gain: float = 1.0) -> list[Params]:
    bias_key, *keys = jax.random.split(key, len(sizes))
    weights = map(init_weights, keys, sizes[:-1], sizes[1:])
    first, *rest = [{"w": w, "b": jnp.zeros(w.shape[1])} for w in weights]
    # With zero biases, every unit of the first layer would bend at the same place, the origin.
    # Random ones spread the bends over the inputs' range, and a gain makes them sharper.
    bias = jax.random.normal(bias_key, (sizes[1],)) / sizes[0] ** 0.5
    return [{"w": gain * first["w"], "b": gain * bias}, *rest]


def mlp(layers: list[Params], x: Array) -> Array:
    """Affine layers on the last axis, with a GELU (a smooth ReLU) between them."""
    for layer in layers[:-1]:
        x = jax.nn.gelu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def init_trunk(key: Array, d: int, width: int, layers: int) -> list[Params]:
    return init_mlp(key, [d] + [width] * layers, gain=2)


def trunk(layers: list[Params], x: Array) -> Array:  # τ: (d,) in the unit box -> (p,)
    return mlp(layers, 2 * x - 1)  # centred, on [-1, 1]


def dot_product(b: Array, tau: Array, bias: Array) -> Array:  # (p,), (p,), (c_u,) -> (c_u,)
    """⟨b, τ⟩ + bias. If u has several channels, each sums its own group of the p products."""
    groups = jnp.array_split(b * tau, len(bias))
    return jnp.array([group.sum() for group in groups]) + bias


def init_deeponet(key: Array, m: int, d: int, width: int, layers: int = 3) -> Params:
    keys = jax.random.split(key)
    branch = init_mlp(keys[1], [m] + [width] * layers)
    return {"trunk": init_trunk(keys[0], d, width, layers), "branch": branch, "bias": jnp.zeros(1)}


def deeponet(params: Params, a: Array, x: Array) -> Array:  # (m, 1), (d,) -> (1,)
    """Variant 1, whole."""
    b = mlp(params["branch"], a.ravel())
    return dot_product(b, trunk(params["trunk"], x), params["bias"])


# 2. Attention ---------------------------------------------------------------------------------
#
# The branch must squeeze a into p numbers before it knows x, so every solution is a sum of the
# same p basis functions. That suits neither a front that may stand anywhere, nor a rough source
# whose effect is local. We would like each point to choose the sensors that it reads:
#
#     Attn(Q, K, V) = softmax(Q Kᵀ / √d_k) V
#
# Each query (a row of Q) is compared with every key (a row of K). The softmax turns the scores
# into weights that sum to 1, and the result is that weighted mean of the values (the rows of V).
# The p channels are split among h heads of d_k = p / h, each with its own weights. A score is a
# sum of d_k products: dividing by √d_k keeps it near 1, where the softmax still has a gradient.
#
# PDEs are often solved by such means. With a viscosity ν and initial values u₀, Burgers' exact
# solution is one head (examples/cole_hopf.py). x and t make the query, y and Φ the key:
#
#     u(x, t) = Σ_y softmax(-(x - y)² / 4νt - Φ(y) / 2ν) u₀(y),    with Φ(y) = ∫₀ʸ u₀


def one_head(q: Array, k: Array, v: Array) -> Array:  # (n, d_k), (m, d_k), (m, d_k) -> (n, d_k)
    d_k = q.shape[1]
    return jax.nn.softmax(q @ k.T / d_k**0.5) @ v


def one_head_fast(q: Array, k: Array, v: Array, shares: Any = 1.0) -> Array:
    """The same, but quicker to differentiate: it divides by the softmax's sum last."""
    scores = (q / q.shape[1] ** 0.5) @ k.T  # (n, m)
    largest = jax.lax.stop_gradient(scores).max(axis=1, keepdims=True)  # a constant, to `grad`
    weights = jnp.exp(scores - largest)  # the shift prevents overflow, and cancels below
    # A row of ones, under the values, sums the weights. Each token counts `shares` times:
    # that is 1, unless the sensors have moved since training.
    sums = jnp.inner(weights, shares * jnp.vstack([v.T, jnp.ones_like(v[:, 0])]))
    return sums[:, :-1] / sums[:, -1:]


def attention(q: Array, k: Array, v: Array, heads: int, head: Callable = one_head) -> Array:
    """(n, p), (m, p), (m, p) -> (n, p). Apply `head` to each of h groups of the channels."""
    qs, ks, vs = (jnp.split(x, heads, axis=1) for x in (q, k, v))
    return jnp.hstack(list(map(head, qs, ks, vs)))


# 3. Positional encodings and tokens -----------------------------------------------------------
#
# Keys and values are made from *tokens*, one vector for each sensor. Attention ignores their
# order, so each token and each query is told where it is, by adding a fixed vector
# γ(x) = (sin ω₁x, sin ω₂x, ..., cos ω₁x, cos ω₂x, ...).  Since γ(x)·γ(x') = Σ cos ω(x - x'),
# the dot product of two such vectors measures their closeness.


def sinusoids(x: Array, omega: Array, width: int) -> Array:  # γ: (d,), (count,) -> (width,)
    angles = jnp.outer(x, omega)
    gamma = jnp.hstack([jnp.sin(angles), jnp.cos(angles)]).ravel()
    return jnp.pad(gamma, (0, width - len(gamma)))


# An encoding has a (kind, number) for each coordinate, which chooses its ω. To begin with, you
# need only "waves": (("waves", 3), ("waves", 1)) has up to 3 cycles in x, and up to 1 in t.
Encoding = tuple[tuple[str, float], ...]


def frequencies(kind: str, number: float, count: int) -> Array:  # (count,)
    i = jnp.arange(count)
    if kind == "waves":  # from a quarter cycle, so that x = 0 and 1 differ, to `number` cycles
        return 2 * jnp.pi * jnp.linspace(0.25, number, count)
    if kind == "harmonics":  # 1, 2, ..., `number` whole cycles, repeated: x = 0 and 1 are alike
        return 2 * jnp.pi * (i % number + 1)
    if kind in ("vaswani", "index"):  # the Transformer's (Vaswani et al.): from ω = 1 to 1e-4
        return 1e4 ** (-i / count)
    if kind == "cycles":  # from 1 to `number` cycles over the domain
        return 2 * jnp.pi * jnp.linspace(1, number, count)
    if kind == "octaves":  # 1, 2, 4, ..., `number` cycles: few waves, so few of them are fast
        return 2 * jnp.pi * jnp.geomspace(1, number, min(count, math.ceil(math.log2(number)) + 1))
    kinds = "vaswani, harmonics, cycles, octaves or waves"
    raise ValueError(f"no encoding is called {kind!r}: use {kinds}")


def positional_encoding(x: Array, width: int, encoding: Encoding) -> Array:
    """γ(x): (d,) in the unit box -> (width,). Each coordinate has its own group of channels."""
    if width < 2 * len(encoding):
        raise ValueError(f"--width must be at least {2 * len(encoding)} to hold this encoding")
    if encoding and encoding[0][0] == "index":  # x becomes its node's number in a square grid
        side = encoding[0][1]
        x = jnp.round(x[:1] * (side - 1)) * side + jnp.round(x[1:] * (side - 1))
    gamma = jnp.zeros(0, x.dtype)
    for coordinate, (kind, number) in zip(x, encoding, strict=False):  # no t? Its group stays 0
        omega = frequencies(kind, number, width // (2 * len(encoding))).astype(x.dtype)
        gamma = jnp.hstack([gamma, sinusoids(coordinate, omega, 2 * len(omega))])
    return jnp.pad(gamma, (0, width - len(gamma)))


def init_tokens(embed_key: Array, ffn_key: Array, c_a: int, width: int) -> Params:
    embed = init_mlp(embed_key, [c_a, width])
    return {"embed": embed, "token_ffn": init_mlp(ffn_key, [width, width, width])}


def tokenise(params: Params, a: Array, gamma: Array, extra: Any = 0.0) -> Array:
    """(m, c_a) readings, and γ at their sensors -> (m, p). Variant 4 will have an `extra`."""
    embedded = mlp(params["embed"], a) + extra  # each reading, lifted to p numbers
    return mlp(params["token_ffn"], embedded) + gamma  # FFN: a feed-forward network, or MLP


# 4. A DeepONet with cross-attention -----------------------------------------------------------
#
#     Q = (τ(x) + γ(x)) W_Q,    z = Q + Attn(Q, B W_K, B W_V),    u(x) = MLP(LN(z))
#
# The point asks, and the tokens B answer: that is *cross*-attention. A *block* is its three
# learned p × p matrices W; LN normalises a vector. Each further block asks again, to refine z:
#
#     z <- z + Attn(LN(z) W_Q, B W_K, B W_V)
#
# Points never attend to each other, so u(x) does not depend on which others are asked for.


def init_layer_norm(width: int) -> Params:
    return {"gain": jnp.ones(width), "bias": jnp.zeros(width)}


def layer_norm(params: Params, x: Array) -> Array:
    """LN: give each vector mean 0 and variance 1, then a learned gain and bias."""
    x = x - x.mean(axis=-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
    return x * params["gain"] + params["bias"]


def init_block(key: Array, width: int) -> Params:
    # W_K starts as a copy of W_Q. A query then scores highest the tokens that resemble it,
    # which are those near its own position: a good first guess for a PDE. W_V starts large,
    # because a mean over many values is much smaller than the query that it is added to.
    random_keys = jax.random.split(key)  # these have nothing to do with attention's keys
    w_q = init_weights(random_keys[0], width, width)
    w_v = 3 * init_weights(random_keys[1], width, width)
    return {"q": w_q, "k": w_q, "v": w_v, "norm": init_layer_norm(width)}


def init_cross_attention(keys: Array, width: int) -> list[Params]:  # one for each random key
    blocks = [init_block(key, width) for key in keys]
    del blocks[0]["norm"]  # the first block takes its query as it comes
    return blocks


def keys_and_values(blocks: list[Params], tokens: Array) -> list[tuple[Array, Array]]:
    """The half of each block that does not depend on the point, and so serves all points."""
    return [(tokens @ block["k"], tokens @ block["v"]) for block in blocks]


def cross_attention(
    blocks: list[Params], z: Array, keys_values: list, heads: int, head: Callable = one_head_fast
) -> Array:
    """One point's vector z, (p,), reads the tokens' keys and values, once in each block."""
    for i, (block, (k, v)) in enumerate(zip(blocks, keys_values, strict=True)):
        if i == 0:  # the paper's block adds what it reads to the projected query, not to z
            q = z = z @ block["q"]
        else:
            q = layer_norm(block["norm"], z) @ block["q"]
        z = z + attention(q[None], k, v, heads, head)[0]  # n = 1 query
    return z


def init_read_out(key: Array, width: int, c_u: int, norm: bool = True) -> Params:
    params: Params = {"readout": init_mlp(key, [width, width, c_u])}
    if norm:
        params["readout_norm"] = init_layer_norm(width)
    return params


def read_out(params: Params, z: Array) -> Array:  # (p,) -> (c_u,)
    if "readout_norm" in params:
        z = layer_norm(params["readout_norm"], z)
    return mlp(params["readout"], z)


def init_attention_deeponet(key: Array, d: int, width: int, depth: int = 1) -> Params:
    keys = jax.random.split(key, 4 + depth)
    params = init_tokens(keys[0], keys[1], 1, width) | init_read_out(keys[2], width, 1)
    params["trunk"] = init_trunk(keys[3], d, width, layers=3)
    params["cross"] = init_cross_attention(keys[4:], width)
    return params


def attention_deeponet(params: Params, a: Array, x: Array, sensors: Array, heads: int = 2) -> Array:
    """Variant 2, whole: (m, 1) readings at (m, ·) sensors, and a point (d,) -> (1,)."""
    tau = trunk(params["trunk"], x)
    d = max(len(x), sensors.shape[1])
    omega = 2 * jnp.pi * jnp.linspace(0.25, 3, len(tau) // (2 * d))  # "waves", up to 3 cycles
    gamma = partial(sinusoids, omega=omega, width=len(tau))
    tokens = tokenise(params, a, jax.vmap(gamma)(sensors))
    keys_values = keys_and_values(params["cross"], tokens)
    return read_out(params, cross_attention(params["cross"], tau + gamma(x), keys_values, heads))


# 5. The five variants -------------------------------------------------------------------------
#
# A token knows one reading, but Burgers' keys need Φ, an integral over many. Variant 4 therefore
# adds the branch's summary of a to each token, and variant 5 lets the tokens read each other.
# Variant 3 does that too, but keeps the dot product. A table of switches makes all five from the
# pieces above, in two halves: `encode` runs once for each function, `decode` once for each point.
#
# Two records say the rest. `Config` holds the choices that are ours to make; each of its fields
# is also a command-line flag. `Problem` holds the facts of one PDE.


def self_attention(block: Params, tokens: Array, heads: int, head: Any = one_head_fast) -> Array:
    """Each of the tokens B reads all the others:  B <- LN(B + Attn(B W_Q, B W_K, B W_V))."""
    q, k, v = tokens @ block["q"], tokens @ block["k"], tokens @ block["v"]
    return layer_norm(block["norm"], tokens + attention(q, k, v, heads, head))


class Parts(NamedTuple):
    branch: bool  # an MLP over all m readings at once
    tokens: bool  # a vector for each sensor
    self_attention: bool  # among the tokens
    cross_attention: bool  # from the point to the tokens; without it, a dot product


VARIANTS = {
    1: Parts(branch=True,  tokens=False, self_attention=False, cross_attention=False),
    2: Parts(branch=False, tokens=True,  self_attention=False, cross_attention=True),
    3: Parts(branch=False, tokens=True,  self_attention=True,  cross_attention=False),
    4: Parts(branch=True,  tokens=True,  self_attention=False, cross_attention=True),
    5: Parts(branch=False, tokens=True,  self_attention=True,  cross_attention=True),
}  # fmt: skip


def setting(text: str, *choices: object, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices or None})


@dataclass(frozen=True)
class Config:
    """The defaults serve `first_run`, and saved files that lack a setting, so they never change.

    The command line starts from `PRESETS` instead.
    """

    pde: str = setting("the problem", "dr", "burgers", "poisson", default="dr")
    variant: int = setting("the architecture; 1 is the classical DeepONet", *VARIANTS, default=2)
    loss: str = setting("what to learn from", "data", "physics", "both", default="data")
    depth: int = setting("cross-attention blocks, in variants 2, 4 and 5", default=1)
    preset: str = setting("the source of the settings not given", "cpu", "paper", default="cpu")
    width: int = setting("the latent width p", default=32)
    heads: int = setting("attention heads h; must divide the width", default=2)
    layers: int = setting("layers in the trunk, and in the branch", default=3)
    encoding: str = setting("positional encodings", "paper", "aligned", "tuned", default="tuned")
    max_cycles: int = setting("cycles over the domain of an encoding's fastest wave", default=3)
    # Training: sections 8 and 9.
    train_functions: int = setting("input functions in the training set", default=5000)
    functions: int = setting("functions drawn at each step", default=8)
    points: int = setting("points drawn for each of those functions", default=48)
    steps: int = setting("training steps", default=22_000)
    optimizer: str = setting("the optimiser", "adam", "muon", "gauss-newton", default="muon")
    learning_rate: float = setting("the peak learning rate", default=4e-3)
    condition_weight: float = setting("weight of the initial and boundary terms", default=1.0)
    # Skip the rest on a first reading.
    finish_share: float = setting("gauss-newton: its share of the steps, after Muon", default=0.2)
    finish_functions: int = setting("gauss-newton: functions at each step", default=32)
    finish_points: int = setting("gauss-newton: points for each of those", default=8)
    finish_rate: float = setting("gauss-newton: the first step's length", default=0.15)
    finish_momentum: float = setting("gauss-newton: the momentum, below 1", default=0.99)
    damping: float = setting("gauss-newton: the damping, relative to the kernel", default=1e-5)
    labelled: int = setting("with --loss both: functions that have a solution", default=20)
    placement: str = setting(
        "add the encoding after the tokens' MLP, or before it too", "after", "both", default="after"
    )
    boundary: str = setting("poisson's: learned, or built in", "soft", "exact", default="soft")
    init: str = setting(
        "initial values; `run` may rescale them", "plain", "balanced", default="plain"
    )


Field = Callable[[Array], Array]  # a function of one point, such as u: (d,) -> (c_u,)
Mismatch = Callable[[Field, Array, Array], Array]  # (u, a, point) -> 0 where u is right


@dataclass(frozen=True, eq=False)
class Problem:
    sensors: np.ndarray  # (m, coordinates of a sensor): where the input function is read
    box: np.ndarray  # (2, d): the lower and upper corners of the domain
    token_encoding: Encoding
    query_encoding: Encoding
    input_channels: int = 1
    output_channels: int = 1
    residual: Mismatch | None = None  # the PDE, as in section 7; for the physics loss only
    conditions: Mapping[str, Mismatch] = field(default_factory=dict)  # initial, boundary, ...
    # Skip the rest on a first reading. docs/usage.md has those for a problem of your own.
    constrain: Callable | None = None  # (output, a, point) -> u: builds a condition in exactly
    output_scale: Any = 1.0  # u's rough size, since the physics loss has no solutions to measure
    readout_norm: bool = True  # an LN before the last MLP
    coordinates: Sequence[str] = ("x", "y", "z")  # names, for figures
    output_offset: Any = 0.0  # u's rough mean
    weights: Mapping[str, float] = field(default_factory=dict)  # of conditions, by name
    unit_free: bool = True  # divide each mismatch by its typical size; the paper does not
    columns: Mapping[str, Any] = field(default_factory=dict)  # of the CSV tables it came from
    trained_sensors: np.ndarray | None = None  # these two are set by `with_sensors`
    shares: Any = 1.0

    def __post_init__(self) -> None:  # lists serve as well as arrays
        sensors = np.asarray(self.sensors)
        object.__setattr__(self, "sensors", sensors[:, None] if sensors.ndim == 1 else sensors)
        object.__setattr__(self, "box", np.asarray(self.box))


class Scale(NamedTuple):
    """A network learns best from numbers near 1, but a PDE is stated in units of its own."""

    shift: tuple[float, ...]  # one for each channel or coordinate
    size: tuple[float, ...]

    def standardise(self, x: Any) -> Any:
        return (x - np.array(self.shift)) / np.array(self.size)

    def restore(self, x: Any) -> Any:
        return x * np.array(self.size) + np.array(self.shift)


def unit_box(points: np.ndarray) -> Scale:
    """The scale under which each coordinate of these (n, d) points runs from 0 to 1."""
    points = np.asarray(points, float)
    extent = np.ptp(points, axis=0)
    return Scale(tuple(points.min(axis=0)), tuple(np.where(extent > 0, extent, 1)))


def init_params(key: Array, config: Config, problem: Problem) -> Params:
    parts, p = VARIANTS[config.variant], config.width
    c_a, c_u = problem.input_channels, problem.output_channels
    keys = jax.random.split(key, 6 + config.depth)
    params: Params = {"trunk": init_trunk(keys[0], problem.box.shape[1], p, config.layers)}
    if parts.branch:
        params["branch"] = init_mlp(keys[1], [len(problem.sensors) * c_a] + [p] * config.layers)
    if parts.tokens:
        params |= init_tokens(keys[2], keys[3], c_a, p)
    if parts.self_attention:
        params["self"] = init_block(keys[4], p)
    if parts.cross_attention:
        params["cross"] = init_cross_attention(keys[6:], p)
        params |= init_read_out(keys[5], p, c_u, problem.readout_norm)
    else:
        params["bias"] = jnp.zeros(c_u)
    return params


def sensor_encodings(problem: Problem, width: int, dtype: Any) -> Array:  # γ at each: (m, p)
    extent = problem.sensors if problem.trained_sensors is None else problem.trained_sensors
    x = unit_box(extent).standardise(problem.sensors)
    at_sensor = partial(positional_encoding, width=width, encoding=problem.token_encoding)
    return jax.vmap(at_sensor)(jnp.asarray(x, dtype))


def encode(params: Params, config: Config, problem: Problem, a: Array) -> Any:
    """All that `decode` needs of a, (m, c_a): one p-vector, or each block's keys and values."""
    parts = VARIANTS[config.variant]
    b = mlp(params["branch"], a.ravel()) if parts.branch else 0.0
    if not parts.tokens:
        return b
    gamma = sensor_encodings(problem, config.width, a.dtype)
    extra = b + gamma if config.placement == "both" else b  # b is 0, except in variant 4
    tokens = tokenise(params, a, gamma, extra)
    if parts.self_attention:
        head = partial(one_head_fast, shares=problem.shares)
        tokens = self_attention(params["self"], tokens, config.heads, head)
    if parts.cross_attention:
        return keys_and_values(params["cross"], tokens)
    return (problem.shares * tokens.T).mean(axis=1)  # variant 3: the mean token


def decode(params: Params, config: Config, problem: Problem, context: Any, x: Array) -> Array:
    """The output at one point of the unit box: (d,) -> (c_u,)."""
    tau = trunk(params["trunk"], x)
    if not VARIANTS[config.variant].cross_attention:
        return dot_product(context, tau, params["bias"])
    z = tau + positional_encoding(x, config.width, problem.query_encoding)
    head = partial(one_head_fast, shares=problem.shares)
    return read_out(params, cross_attention(params["cross"], z, context, config.heads, head))


# 6. A model, in physical units ----------------------------------------------------------------
#
# `encode` and `decode` work on standardised numbers. A `Model` adds the scales that lead there
# and back. It is a pytree: `jit` and `grad` see its parameters, and take the "static" fields
# as constants.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Model:
    params: Params
    config: Config = field(metadata={"static": True})
    problem: Problem = field(metadata={"static": True})
    a_scale: Scale = field(metadata={"static": True})
    x_scale: Scale = field(metadata={"static": True})  # the problem's box <-> the unit box
    u_scale: Scale = field(metadata={"static": True})
    units: tuple = field(default=(), metadata={"static": True})  # of the loss: see `mismatches`


def network(model: Model, a: Array) -> Field:
    """Encode a once, and return u as a function of one point. a, x and u are standardised."""
    params, config, problem = model.params, model.config, model.problem
    dtype = params["trunk"][0]["w"].dtype
    context = encode(params, config, problem, a.astype(dtype))

    def u(x: Array) -> Array:
        output = decode(params, config, problem, context, x.astype(dtype))
        if problem.constrain is None:
            return output
        output = model.u_scale.restore(output)
        output = problem.constrain(output, model.a_scale.restore(a), model.x_scale.restore(x))
        return model.u_scale.standardise(output)

    return u


def solution(model: Model, a: Array) -> Field:
    """The same in physical units: the operator that we set out to learn, a -> u."""
    u = network(model, model.a_scale.standardise(a))
    return lambda point: model.u_scale.restore(u(model.x_scale.standardise(point)))


@jax.jit
@jax.default_matmul_precision("highest")  # a GPU's default keeps only about three digits
def apply(model: Model, a: Array, points: Array) -> Array:
    """(m, c_a), (P, d) -> (P, c_u): `solution` at each point, in chunks to save memory."""
    c_a, d = model.problem.input_channels, model.problem.box.shape[1]
    if a.shape[1:] != (c_a,) or points.shape[1:] != (d,):
        raise ValueError(f"apply takes (m, {c_a}) and (P, {d}), not {a.shape} and {points.shape}")
    u = jax.checkpoint(solution(model, a))  # a gradient then keeps one chunk at a time
    numbers_per_point = len(a) * model.config.heads + model.config.width
    return jax.lax.map(u, points, batch_size=1 + 2**22 // numbers_per_point)


# 7. The three problems ------------------------------------------------------------------------
#
# A residual is the PDE with all terms moved to one side, so it is zero for the true solution.
# A condition is written likewise; it is handed a random point, and moves it to where it applies.
# Both take any function u, whose derivatives come from automatic differentiation. `linearize`
# gives a function's value, and a map from a direction to the derivative along it. Each use of
# that map costs a pass through the network ("forward mode"), which is cheap when d is small.

UNIT_SQUARE = np.array([[0.0, 0.0], [1.0, 1.0]])


def derivatives(u: "Field", point: Array) -> tuple[Array, list[Array], list[Array]]:
    """u, [∂u/∂x_i] and [∂²u/∂x_i²] at a point. Under `jit`, those left unused cost nothing."""
    axes = jnp.eye(len(point), dtype=point.dtype)

    def slopes(x: Array) -> tuple[list[Array], Array]:
        value, u_along = jax.linearize(u, x)
        return [u_along(axis) for axis in axes], value

    # Linearising again gives the slopes' own slopes. Of those along axis i, we want the i-th.
    first, slopes_along, value = jax.linearize(slopes, point, has_aux=True)  # aux: value, as it is
    second = [slopes_along(axis)[i] for i, axis in enumerate(axes)]
    return value, first, second


def interpolate(grid: Array, point: Array) -> Array:
    """Linear interpolation between values on an even grid over the unit box."""
    index = [x * (n - 1) for x, n in zip(point, grid.shape, strict=True)]
    return map_coordinates(grid, index, order=1, mode="nearest")


def diffusion_reaction(config: Config) -> Problem:
    """u_t = 0.01 u_xx + 0.01 u² + f(x),  with u = 0 at t = 0, x = 0 and x = 1.  The input is f."""
    # The solver takes f to be a spline between the sensors. The residual must see the same f.
    spline = solvers.spline_matrix(100, np.linspace(0, 1, 16 * 99 + 1))  # to a 16× finer grid

    def residual(field: Field, a: Array, point: Array) -> Array:
        u, (_, u_t), (u_xx, _) = derivatives(field, point)
        f = interpolate(jnp.dot(spline, a[:, 0]), point[:1])
        return u_t - 0.01 * u_xx - 0.01 * u**2 - f

    def initial(u: Field, a: Array, point: Array) -> Array:
        return u(point.at[1].set(0))  # a copy of the point, with t = 0

    def boundary(u: Field, a: Array, point: Array) -> Array:
        return u(point.at[0].set(jnp.round(point[0])))  # the nearer end

    tuned = (("waves", config.max_cycles), ("waves", 1))  # ours; the others are the paper's
    query = tuned if config.encoding == "tuned" else (("vaswani", 1),) * 2
    return Problem(
        sensors=unit_grid(100),
        box=UNIT_SQUARE,
        token_encoding=query[:1] if config.encoding == "paper" else query,  # [:1]: no group for t
        query_encoding=query,
        residual=residual,
        conditions={"initial": initial, "boundary": boundary},
        output_scale=0.5,  # u is about t · f, and f has variance 1
        coordinates=("x", "t"),
        unit_free=False,
    )


def burgers(config: Config) -> Problem:
    """u_t + u u_x = 0.01 u_xx,  with u and u_x periodic in x.  The input is u at t = 0."""

    def residual(field: Field, a: Array, point: Array) -> Array:
        u, (u_x, u_t), (u_xx, _) = derivatives(field, point)
        return u_t + u * u_x - 0.01 * u_xx

    def initial(u: Field, a: Array, point: Array) -> Array:
        sensor = jnp.round(100 * point[0])  # the nearest one
        return u(jnp.array([sensor / 100, 0])) - a[sensor.astype(int)]

    def periodic(field: Field, a: Array, point: Array) -> Array:
        ends = jnp.array([[0, point[1]], [1, point[1]]])
        u, (u_x, _), _ = jax.vmap(partial(derivatives, field))(ends)
        return jnp.concatenate([u[1] - u[0], u_x[1] - u_x[0]])

    tuned = (("harmonics", config.max_cycles), ("waves", 1))
    paper = (("harmonics", 4), ("vaswani", 1))
    return Problem(
        sensors=unit_grid(101),
        box=UNIT_SQUARE,
        token_encoding=tuned if config.encoding == "tuned" else paper,
        query_encoding=tuned if config.encoding == "tuned" else paper,
        residual=residual,
        conditions={"initial": initial, "periodic": periodic},
        output_scale=0.2,  # the size of the inputs, which u never outgrows
        coordinates=("x", "t"),
        unit_free=False,
    )


def zero_on_the_edge(output: Array, a: Array, point: Array) -> Array:
    """A condition can also be built in: this factor is 0 on the edge, and 1 at the centre."""
    return output * jnp.prod(4 * point * (1 - point))


def poisson(config: Config) -> Problem:
    """0.01 (u_xx + u_yy) + f(x, y) = 0,  with u = 0 on the edge.  The input is f."""

    def residual(field: Field, a: Array, point: Array) -> Array:
        _, _, (u_xx, u_yy) = derivatives(field, point)
        return 0.01 * (u_xx + u_yy) + interpolate(a.reshape(32, 32), point)

    def boundary(u: Field, a: Array, point: Array) -> Array:
        along = point[0]
        side = jnp.floor(4 * point[1]).astype(int)  # one of the four
        return u(jnp.array([[0, along], [1, along], [along, 0], [along, 1]])[side])

    tuned = (("waves", config.max_cycles),) * 2
    index = (("index", 32),)
    # A node's number has no derivative, so the paper's physics models encode x and y instead.
    smooth = "octaves" if config.encoding == "aligned" else "cycles"
    query = index if config.loss == "data" else ((smooth, config.max_cycles),) * 2
    return Problem(
        sensors=unit_grid(32, 32),
        box=UNIT_SQUARE,
        token_encoding=tuned if config.encoding == "tuned" else index,
        query_encoding=tuned if config.encoding == "tuned" else query,
        residual=residual,
        conditions={"boundary": boundary},
        constrain=zero_on_the_edge if config.boundary == "exact" else None,
        readout_norm=config.loss == "data",  # as in the paper
        unit_free=False,
    )


# 8. The two losses ----------------------------------------------------------------------------
#
#     data:     mean (u - reference)²
#     physics:  mean residual²  +  mean condition², for each condition
#
# Each is a sum of named terms, and each term is the mean square of a *mismatch* at some points.
# A step draws a few functions, and many points for each ("grouped sampling"), so the encoder
# runs once for a function, not once for a point.


def data_mismatches(u: Field, points: Array, values: Array) -> dict[str, Array]:
    """(P, d), (P, c_u) -> (P, c_u), scaled so that the loss is a mean over the channels too."""
    return {"data": (jax.vmap(u)(points) - values) / values.shape[1] ** 0.5}


def physics_mismatches(
    u: Field, a: Array, residual: Any, conditions: Mapping[str, Mismatch], points: Array, count: int
) -> dict[str, Array]:
    """The residual at the first `count` points, and each condition at the rest."""

    def at(mismatch: Mismatch, points: Array) -> Array:  # (P, d) -> (P, equations)
        # A system of PDEs may return a list, which `ravel_pytree` makes into one vector.
        return jax.vmap(lambda point: ravel_pytree(mismatch(u, a, point))[0])(points)

    terms = {name: at(condition, points[count:]) for name, condition in conditions.items()}
    return {"residual": at(residual, points[:count]), **terms}


def mean_squares(terms: dict[str, Array]) -> dict[str, Array]:
    return {name: jnp.sum(r**2) / len(r) for name, r in terms.items()}


class Data(NamedTuple):
    inputs: Any  # (N, m, c_a)
    points: Any = None  # (P, d), or (N, P, d) if each function has its own
    values: Any = None  # (N, P, c_u). Physics needs none; with both losses, the first few will do.


def mismatches(model: Model, data: Data, i: Array, key: Array, count: int) -> dict[str, Array]:
    """Those of function i, at `count` random points. `data` is standardised."""
    problem = model.problem
    terms: dict[str, Array] = {}
    if model.config.loss in ("data", "both"):  # at points where a solution is known
        k = i % len(data.values)  # with both losses, only the first few functions have one
        j = jax.random.randint(key, (count,), 0, data.values.shape[1])
        points = data.points[j] if data.points.ndim == 2 else data.points[k, j]
        terms |= data_mismatches(network(model, data.inputs[k]), points, data.values[k, j])
    if model.config.loss in ("physics", "both"):  # anywhere in the domain
        few = max(1, count // 4)  # an edge needs fewer points than the interior
        points = jax.random.uniform(key, (count + few, problem.box.shape[1]))
        points = unit_box(problem.box).restore(points)
        a = model.a_scale.restore(data.inputs[i])
        u = solution(model, a)
        terms |= physics_mismatches(u, a, problem.residual, problem.conditions, points, count)
    # Terms in different units cannot be added: a `unit_free` problem divides each by its size.
    return terms | {name: terms[name] / np.array(size) for name, size in model.units}


def weight(model: Model, term: str) -> float:
    shared = model.config.condition_weight if term in model.problem.conditions else 1.0
    return shared * model.problem.weights.get(term, 1.0)


def batch_loss(model: Model, data: Data, key: Array, first: int = 0) -> tuple[Array, dict]:
    """One step's total loss, and its terms, for functions drawn from number `first` on."""

    def one_function(i: Array, key: Array) -> dict[str, Array]:
        return mean_squares(mismatches(model, data, i, key, model.config.points))

    keys = jax.random.split(key, model.config.functions + 1)
    drawn = jax.random.randint(keys[0], (model.config.functions,), first, len(data.inputs))
    by_function = jax.vmap(one_function)(drawn, keys[1:])
    terms = {name: values.mean() for name, values in by_function.items()}
    return jnp.array([weight(model, name) * terms[name] for name in terms]).sum(), terms


# 9. Training, scoring, and a first run --------------------------------------------------------
#
# One compiled call takes many steps of gradient descent. A step's randomness depends only on
# the seed and the step's number, so a run that is stopped and resumed ends on the same
# parameters. The score of a held-out function is its relative L2 error,
# ‖prediction - reference‖ / ‖reference‖ over the whole grid, in physical units.


class State(NamedTuple):
    model: Model
    optimizer: optax.OptState  # running means of the gradients
    step: Array
    history: dict[str, Array]  # each loss term, at each step


def descent_steps(config: Config) -> int:
    """All of the steps, unless section 10 is to take the last ones."""
    share = config.finish_share if config.optimizer == "gauss-newton" else 0
    return config.steps - int(share * config.steps)


def make_optimizer(config: Config) -> optax.GradientTransformation:
    def rate(step: Any) -> Array:  # up over the first 2% of the steps, then down to 0 on a parabola
        done = (step + 0.5) / descent_steps(config)
        return config.learning_rate * jnp.minimum(done / 0.02, 1) * (1 - done) ** 2

    # Both keep running means ("moments") of the gradients. Adam scales each weight's update
    # separately; Muon scales a whole matrix's, so that all its directions learn at the same pace.
    update = optax.adam(rate) if config.optimizer == "adam" else optax.contrib.muon(rate, beta=0.98)
    return optax.chain(optax.clip_by_global_norm(1.0), update)


def init_state(model: Model, data: Data, key: Array) -> State:
    _, terms = jax.eval_shape(batch_loss, model, data, key)  # only to learn the terms' names
    history = {name: jnp.zeros(model.config.steps) for name in terms}
    moments = make_optimizer(model.config).init(model)
    if model.config.optimizer == "gauss-newton":  # section 10 adds a velocity, and a spare model
        moments = (moments, jax.tree.map(jnp.zeros_like, model), model)
    return State(model, moments, jnp.array(0), history)


def advance(state: State, model: Model, moments: Any, terms: dict[str, Array]) -> State:
    history = {name: state.history[name].at[state.step].set(terms[name]) for name in terms}
    return State(model, moments, state.step + 1, history)


@jax.jit
@jax.default_matmul_precision("highest")
def descend(state: State, data: Data, key: Array, stop: int) -> State:
    """Take steps of gradient descent until `state.step` reaches `stop`."""

    def take_step(state: State) -> State:
        model, moments, step, _ = state
        step_key = jax.random.fold_in(key, step)  # a key for this step alone
        grads, terms = jax.grad(batch_loss, has_aux=True)(model, data, step_key)  # of the total
        updates, moments = make_optimizer(model.config).update(grads, moments, model)
        return advance(state, optax.apply_updates(model, updates), moments, terms)

    return jax.lax.while_loop(lambda state: state.step < stop, take_step, state)  # a jitted while


def relative_errors(predicted: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """(N, P, c_u) twice -> (N, c_u). A reference of all zeros borrows the others' mean norm."""
    predicted, reference = np.asarray(predicted, float), np.asarray(reference, float)
    if predicted.shape != reference.shape:
        raise ValueError(f"cannot score shape {predicted.shape} against {reference.shape}")
    size = np.linalg.norm(reference, axis=1)
    size = np.where(size > 0, size, size.mean(axis=0))
    return np.linalg.norm(predicted - reference, axis=1) / np.where(size > 0, size, 1)


def first_run(steps: int = 2000) -> float:
    """Learn diffusion-reaction from its PDE alone, and return the mean held-out error.

    python -c "import deeponet_attention as da; print(da.first_run())"
    """
    config = Config(loss="physics", points=16, steps=steps)
    problem = diffusion_reaction(config)
    init_key, key = jax.random.split(jax.random.key(0))
    as_is = Scale((0.0,), (1.0,))  # this problem's numbers are near 1 already
    model = Model(init_params(init_key, config, problem), config, problem, as_is, as_is, as_is)

    data = Data(*solvers.data_set("dr", stream=0, count=1000, solved=False))  # inputs only
    model = descend(init_state(model, data, key), data, key, steps).model

    inputs, points, values = solvers.data_set("dr", stream=1, count=20)  # other functions
    predicted = np.array([apply(model, a, points) for a in inputs])
    return relative_errors(predicted, values).mean()


# 10. Optional: a Gauss–Newton finish ----------------------------------------------------------
#
# Gradient descent crawls once the error is small. But a batch's loss is a sum of n squares, ‖r‖²,
# and near the weights w, r is nearly linear:  r(w - φ) ≈ r - J φ.  So solve J φ = r. With far
# fewer mismatches than weights, that takes only an n × n system. Of its many solutions, take the
# one nearest to the last step's, which then remembers earlier batches too (SPRING: Goldshlager,
# Abrahamsen and Lin 2024). From a random start this does poorly, so Muon comes first. With a
# momentum μ, a rate η and a small diagonal damping Λ:
#
#     φ <- μ φ + Jᵀ (J Jᵀ + Λ)⁻¹ (r - μ J φ),    w <- w - η φ


def gauss_newton(jacobian: Array, r: Array, guess: Array, damping: float) -> Array:
    """The φ near `guess` that nearly solves J φ = r; or 0, if float32 cannot factorise J Jᵀ."""
    kernel = jacobian @ jacobian.T
    diagonal = jnp.diag(kernel)  # a large row has large rounding errors, so it is damped more
    kernel += jnp.diag(damping * (diagonal + diagonal.mean()) / 2)
    phi = guess + jax.scipy.linalg.solve(kernel, r - jacobian @ guess, assume_a="pos") @ jacobian
    return jnp.where(jnp.isfinite(phi).all(), phi, 0)


def movable(model: Model) -> Params:
    """The weights to finish. For the rest, each row of J would cost a pass through every token."""
    fixed = ["embed", "token_ffn"]
    if len(model.problem.sensors) > 256:
        fixed.append("self")
    return {name: part for name, part in model.params.items() if name not in fixed}


def with_weights(model: Model, w: Array) -> Model:
    _, unravel = ravel_pytree(movable(model))
    return replace(model, params=model.params | unravel(w))


def linearise(model: Model, data: Data, term: str, drawn: Array, key: Array) -> tuple[Array, Array]:
    """One term's mismatches r (n,) for the drawn functions, and their Jacobian J (n, weights)."""
    count = model.config.finish_points
    count = max(1, count // 4) if term in model.problem.conditions else count

    def at_one_point(w: Array, i: Array, key: Array) -> Array:
        r = mismatches(with_weights(model, w), data, i, key, 1)[term].ravel()
        # Several channels make one row: summed with random signs, their squares add, on average.
        signs = jax.random.rademacher(jax.random.fold_in(key, 1), r.shape) if r.size > 1 else 1
        return jnp.sum(signs * r) / (len(drawn) * count) ** 0.5

    w, _ = ravel_pytree(movable(model))
    one_function = jax.vmap(partial(jax.value_and_grad(at_one_point), w), in_axes=(None, 0))
    r, jacobian = jax.vmap(one_function)(drawn, jax.random.split(key, (len(drawn), count)))
    return r.ravel(), jacobian.reshape(r.size, -1)


def finishing_step(state: State, data: Data, key: Array, functions: int) -> State:
    """One step, on a batch from the first `functions` of the data."""
    model, (moments, velocity, spare), step, history = state
    config = model.config
    keys = jax.random.split(jax.random.fold_in(key, step), len(history) + 1)
    drawn = jax.random.randint(keys[-1], (config.finish_functions,), 0, functions)
    terms, rs, jacobians = {}, [], []
    for term, term_key in zip(history, keys[:-1], strict=True):
        r, jacobian = linearise(model, data, term, drawn, term_key)
        terms[term] = jnp.sum(r**2)
        rs.append(weight(model, term) ** 0.5 * r)
        jacobians.append(weight(model, term) ** 0.5 * jacobian)

    guess = config.finish_momentum * ravel_pytree(movable(velocity))[0]
    phi = gauss_newton(jnp.vstack(jacobians), jnp.hstack(rs), guess, config.damping)
    rate = config.finish_rate * (config.steps - step) / (config.steps - descent_steps(config))
    rate = jnp.minimum(rate, 0.1 / jnp.linalg.norm(phi))  # r is linear only over a short way
    model = with_weights(model, ravel_pytree(movable(model))[0] - rate * phi)
    return advance(state, model, (moments, with_weights(velocity, phi), spare), terms)


# ==============================================================================================
# The tutorial ends here. What follows runs it: presets, data, checkpoints and the command line.
# ==============================================================================================

FORMAT = 2  # of checkpoints and of result.json. Format 1 has fewer settings and results.
BENCHMARKS = {"dr": diffusion_reaction, "burgers": burgers, "poisson": poisson}
DEFAULTS: dict[str, Any] = dict(pde="dr", variant=2, loss="data", depth=1, preset="cpu")
PRESETS: dict[str, dict[str, Any]] = {
    "cpu": dict(width=32, layers=3, encoding="tuned", optimizer="gauss-newton"),
    "paper": dict(
        width=128, layers=6, encoding="aligned", optimizer="adam", placement="both", init="balanced"
    ),
}
BUDGET_COLUMNS = "heads max_cycles functions points steps learning_rate condition_weight"
BUDGETS: dict[tuple, tuple] = {  # never by variant: the comparison is controlled
    ("cpu", "dr", "data"):           (2, 3,  8,  48,  22_000, 4e-3, 1.0),
    ("cpu", "dr", "physics"):        (2, 2,  8,  16,  60_000, 4e-3, 1.0),
    ("cpu", "burgers", "data"):      (4, 2,  8,  48,  18_000, 5e-3, 1.0),
    ("cpu", "burgers", "physics"):   (4, 2,  8,  16,  36_000, 5e-3, 10.0),
    ("cpu", "poisson", "data"):      (2, 3,  2, 192,  10_000, 5e-3, 1.0),
    ("cpu", "poisson", "physics"):   (4, 1,  2,  48,  11_000, 5e-3, 1.0),
    ("paper", "dr", "data"):         (4, 2, 64, 128, 100_000, 1e-3, 1.0),
    ("paper", "dr", "physics"):      (4, 2, 64, 128, 100_000, 1e-3, 1.0),
    ("paper", "burgers", "data"):    (4, 2, 64, 128, 100_000, 1e-3, 1.0),
    ("paper", "burgers", "physics"): (4, 2, 64, 128, 100_000, 1e-3, 1.0),
    ("paper", "poisson", "data"):    (4, 2, 32, 256, 100_000, 1e-3, 1.0),
    ("paper", "poisson", "physics"): (4, 16, 32, 256, 100_000, 1e-3, 1.0),
}  # fmt: skip
# With its own optimiser, gauss-newton, the cpu preset has these in place of the values above.
FINISH_COLUMNS = "layers heads max_cycles functions points steps condition_weight"
FINISH_COLUMNS += " finish_share finish_functions finish_points finish_rate finish_momentum damping"
FINISH_COLUMNS += " boundary"
FINISH_BUDGETS: dict[tuple, tuple] = {
    ("dr", "data"):         (4, 4, 2, 8, 32, 4400,  1.0, 0.32, 32,  8, 0.15, 0.99, 2e-5, "soft"),
    ("dr", "physics"):      (4, 2, 2, 8, 16, 4400,  1.0, 0.25, 16, 12, 0.15, 0.99, 2e-5, "soft"),
    ("burgers", "data"):    (4, 4, 1, 8, 32, 5200,  1.0, 0.25, 32,  8, 0.15, 0.99, 2e-5, "soft"),
    ("burgers", "physics"): (4, 4, 1, 8, 16, 5000, 10.0, 0.4,  28,  8, 0.3,  0.97, 1e-4, "soft"),
    ("poisson", "data"):    (3, 8, 1, 6, 12, 3400,  1.0, 0.26, 16, 16, 0.15, 0.99, 2e-5, "soft"),
    ("poisson", "physics"): (3, 4, 1, 4, 16, 5200,  1.0, 0.28, 16, 16, 0.3,  0.97, 2e-4, "exact"),
}  # fmt: skip
LIMITS = dict(steps=10**7, width=4096, layers=64, depth=64, train_functions=10**5)
MAX_NUMBERS = 2 * 10**9  # in the largest array of a step
ARCHITECTURE = "variant depth width heads layers encoding max_cycles placement boundary"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked_setting(name: str, value: Any) -> Any:
    known: dict[str, Any] = {f.name: f for f in fields(Config)}
    if name not in known:
        raise ValueError(f"no setting is called {name}; choose from {', '.join(known)}")
    value = value.item() if isinstance(value, np.generic) else value
    kind, choices = known[name].type, known[name].metadata["choices"]
    if choices and value not in choices:
        raise ValueError(f"{_flag(name)} must be one of {choices}, not {value!r}")
    limit = LIMITS.get(name, 2**31 - 1)
    if kind is not str and not (isinstance(value, (int, kind)) and 0 < value <= limit):
        wanted = f"a positive {kind.__name__} of at most {limit:,}"
        raise ValueError(f"{_flag(name)} must be {wanted}, not {value!r}")
    return value


def configure(**settings: Any) -> Config:
    """A checked `Config`: the given settings, and the preset's for the rest."""
    given = DEFAULTS | {name: _checked_setting(name, value) for name, value in settings.items()}
    cell = given["preset"], given["pde"], "data" if given["loss"] == "data" else "physics"
    preset = PRESETS[cell[0]] | dict(zip(BUDGET_COLUMNS.split(), BUDGETS[cell], strict=True))
    if (preset | given)["optimizer"] == "gauss-newton" and given["preset"] == "cpu":
        preset |= dict(zip(FINISH_COLUMNS.split(), FINISH_BUDGETS[cell[1:]], strict=True))
    preset["train_functions"] = 2000 if given["pde"] == "burgers" else 5000
    config = Config(**preset | given)
    if "heads" not in given and config.width % config.heads:
        config = replace(config, heads=math.gcd(config.width, config.heads))
    if config.finish_share > 1 or config.finish_momentum >= 1:
        raise ValueError("--finish-share must be at most 1, and --finish-momentum below 1")
    if config.boundary == "exact" and config.pde != "poisson":
        raise ValueError("--boundary exact is for --pde poisson only")
    if config.width % config.heads:
        raise ValueError(f"--heads {config.heads} must divide --width {config.width}")
    if config.depth > 1 and not VARIANTS[config.variant].cross_attention:
        raise ValueError(f"variant {config.variant} has no cross-attention: leave --depth at 1")
    return config


# Tasks, their arrays, and predictions ---------------------------------------------------------


class Task(NamedTuple):
    problem: Problem
    train: Data
    test: Data


@lru_cache(maxsize=1)  # so that a second seed neither solves nor compiles again
def benchmark(config: Config, validation: bool = False) -> Task:
    """One of the paper's problems, with its data. To tune, score on the `validation` functions."""
    training = solvers.data_set(config.pde, 0, config.train_functions, config.loss == "data")
    if config.loss == "both":
        count = min(config.labelled, config.train_functions)
        training += solvers.data_set(config.pde, 0, count)[1:]
    test = solvers.data_set(config.pde, 2 if validation else 1, 200)
    return Task(BENCHMARKS[config.pde](config), Data(*training), Data(*test))


def _as_array(name: str, array: Any, *shape: int | str) -> np.ndarray:
    """`array`, finite and of this shape. A letter is any size; a last axis of 1 may be absent."""
    given = np.asarray(array)
    x = given[..., None] if given.ndim == len(shape) - 1 and shape[-1] == 1 else given
    fits = all(n == want or isinstance(want, str) for n, want in zip(x.shape, shape, strict=False))
    if x.ndim != len(shape) or x.size == 0 or not fits:
        hint = ": is it transposed?" if given.ndim == 2 and len(given) == shape[1] else ""
        wanted = str(shape).replace("'", "")
        raise ValueError(f"{name} must have shape {wanted}, not {given.shape}{hint}")
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be real numbers, not {x.dtype}")
    if not np.isfinite(x).all():
        first = np.argwhere(~np.isfinite(x))[0].tolist()
        raise ValueError(f"{name} hold NaN or infinity, first at {first}")
    return x


def checked(problem: Problem, data: Data) -> Data:
    """`data` as arrays with all of their axes, or an error that says what does not fit."""
    inputs = _as_array("inputs", data.inputs, "N", len(problem.sensors), problem.input_channels)
    if data.points is None:
        return Data(inputs)
    each = (len(inputs),) if np.ndim(data.points) == 3 else ()
    points = _as_array("points", data.points, *each, "P", problem.box.shape[1])
    if side := dict(problem.query_encoding).get("index"):
        node = unit_box(problem.box).standardise(points) * (side - 1)
        if np.abs(node - np.clip(np.round(node), 0, side - 1)).max() > 1e-3:
            raise ValueError("this model is defined on its grid only: train with --encoding tuned")
    if data.values is None:
        return Data(inputs, points)
    shape = len(inputs), points.shape[-2], problem.output_channels
    return Data(inputs, points, _as_array("values", data.values, *shape))


def data_loss(model: Model, data: Data, i: Array, key: Array) -> dict[str, Array]:
    """The data loss of function i alone, whichever loss the model trains with."""
    model = replace(model, config=replace(model.config, loss="data"), units=())
    return mean_squares(mismatches(model, data, i, key, model.config.points))


def physics_loss(model: Model, data: Data, i: Array, key: Array) -> dict[str, Array]:
    """Likewise the physics loss."""
    model = replace(model, config=replace(model.config, loss="physics"))
    return mean_squares(mismatches(model, data, i, key, model.config.points))


def for_each_function(function: Callable, model: Model, inputs: Any, points: Any) -> np.ndarray:
    """Check the arrays, then call `function(model, a, points)` for each a of the inputs."""
    a, x, _ = checked(model.problem, Data(inputs, np.asarray(points)))
    x = np.broadcast_to(x.astype(float), (len(a), *x.shape[-2:]))
    with jax.enable_x64(True):  # for the scaling, so that an offset in the data costs no digits
        rows = [function(model, a[i].astype(float), x[i]) for i in range(len(a))]
    return np.stack(rows, dtype=float)


def with_sensors(model: Model, sensors: Any) -> Model:
    """The same model, for readings taken at other positions. Tokens allow that; a branch cannot."""
    problem = model.problem
    if VARIANTS[model.config.variant].branch or "index" in dict(problem.token_encoding):
        raise ValueError("other sensors need variant 2, 3 or 5, and no encoding by grid index")
    trained = problem.sensors if problem.trained_sensors is None else problem.trained_sensors
    sensors = _as_array("sensors", sensors, "m", trained.shape[1])
    old, new = map(unit_box(trained).standardise, (trained, sensors))
    if np.abs(new - 0.5).max() > 0.5 + 1e-6:
        raise ValueError("some of these sensors lie outside the extent of those in training")

    # A softmax counts tokens, so it would give more weight wherever the new sensors stand closer
    # than the old. Find shares that make the two sets equally dense, once both are blurred.
    among, between = cdist(old, old), cdist(old, new)
    blur = 3 * max(between.min(axis=0).max(), between.min(axis=1).max()) + 1e-6
    density = np.exp(-((among / blur) ** 2)).sum(axis=1)
    near = np.exp(-((between / blur) ** 2))
    shares = np.ones(len(new))
    for _ in range(np.clip(3 * 10**8 // near.size, 100, 3000)):  # the ends settle slowly
        shares *= (density / (near @ shares)) @ near / near.sum(axis=0)
    shares = (shares / shares.mean()).astype(np.float32)
    problem = replace(problem, sensors=sensors, trained_sensors=trained, shares=shares)
    return replace(model, problem=problem)


def predict(model: Model, inputs: Any, points: Any, sensors: Any = None) -> np.ndarray:
    """(N, m, c_a), (P, d) or (N, P, d) -> (N, P, c_u). Single channels may go without an axis."""
    model = model if sensors is None else with_sensors(model, sensors)
    u = for_each_function(apply, model, inputs, points)
    return u[..., 0] if np.ndim(inputs) == 2 and u.shape[-1] == 1 else u


# The model and the data that a run starts from ------------------------------------------------


def _fit_scale(x: np.ndarray) -> Scale:
    """Each channel's mean and standard deviation, taken a function at a time to spare memory."""
    mean = x.mean(axis=(0, 1), dtype=np.float64)
    std = np.sqrt(np.mean([((row - mean) ** 2).mean(axis=0) for row in x], axis=0))
    varies = x.max(axis=(0, 1)) > x.min(axis=(0, 1))
    return Scale(tuple(mean), tuple(np.where(varies, std, 1)))


def _balanced(params: Params, config: Config, problem: Problem) -> Params:
    """Initial values, rescaled for deep MLPs and for the paper's encodings (docs/method.md)."""
    for layer in params["trunk"][1:-1] + params.get("branch", [])[1:-1]:
        layer["w"] *= 1.5  # makes up for what each GELU takes
    params["trunk"][-1]["w"] *= 0.3  # so that γ, which the keys share, leads the query
    if "embed" not in params:
        return params

    # Over [0, 1], the Transformer's γ is a large constant and a faint slope. Let the biases cancel
    # the constant, make the readings fainter still, and have the token network amplify both.
    gamma = sensor_encodings(problem, config.width, float)
    spread = float(gamma.var(axis=0).mean()) ** 0.5
    spread = spread if spread > 0.01 else 1.0  # with no slope at all, there is nothing to amplify
    embed = params["embed"][0]
    embed["w"] *= 0.3 * spread
    embed["b"] *= 0.3 * spread
    if config.placement == "both":
        embed["b"] -= gamma.mean(axis=0)
    first, last = params["token_ffn"]
    first["w"] /= spread
    last["b"] -= gamma.mean(axis=0)
    if "branch" in params:
        params["branch"][-1]["w"] *= spread
    if "cross" not in params:
        return params

    at_point = partial(positional_encoding, width=config.width, encoding=problem.query_encoding)
    points = jnp.array(np.random.default_rng(0).random((1024, problem.box.shape[1])))
    params["trunk"][-1]["b"] -= jax.vmap(at_point)(points).mean(axis=0)
    params["cross"][0]["v"] *= 3  # since the readings are faint
    if config.loss != "data":
        # A wave's second derivative grows as ω². Unless the fast ones start faint, they swamp
        # the residual, and the quickest way down is to u = 0.
        curvature = jnp.abs(jax.vmap(jax.hessian(at_point))(points)).max(axis=(0, 2, 3))
        params["cross"][0]["q"] *= jnp.minimum(1, 20 / curvature)[:, None]
    return params


def _prepare(
    config: Config, task: Task, key: Array, start: Model | None = None
) -> tuple[Model, Data]:
    """The model to train, and its training data: standardised in float64, then on the device."""

    def on_device(scale: Scale, x: np.ndarray) -> Array:
        rows = map(scale.standardise, x)
        return jax.device_put(np.fromiter(rows, np.dtype((np.float32, x.shape[1:])), len(x)))

    problem, data, _ = task
    if start:
        model = replace(start, config=config, problem=problem, units=())
    else:
        if config.loss == "data":
            u_scale = _fit_scale(data.values)
        else:
            ones = np.ones(problem.output_channels)
            u_scale = Scale(tuple(ones * problem.output_offset), tuple(ones * problem.output_scale))
        scales = _fit_scale(data.inputs), unit_box(problem.box), u_scale
        params = init_params(key, config, problem)
        params = _balanced(params, config, problem) if config.init == "balanced" else params
        model = Model(params, config, problem, *scales)
    arrays = data[:1] if config.loss == "physics" else data
    return model, Data(*map(on_device, (model.a_scale, model.x_scale, model.u_scale), arrays))


def _typical_sizes(problem: Problem, inputs: np.ndarray) -> dict[str, list[float]]:
    """Each mismatch's root mean square when u is a random wave of the expected size.

    These scale with the problem's units, whatever the model is, and change when its code does.
    """
    draw, count = np.random.default_rng(0), 256
    d, c_u = problem.box.shape[1], problem.output_channels
    box = unit_box(problem.box)

    def probe(a: Array, x: Array, k: Array, phase: Array) -> dict[str, Array]:
        def u(point: Array) -> Array:
            wave = 2**0.5 * jnp.sin(k @ box.standardise(point) + phase)
            return np.array(problem.output_offset) + np.array(problem.output_scale) * wave

        points = box.restore(jnp.array([x, x]))
        terms = physics_mismatches(u, a, problem.residual, problem.conditions, points, 1)
        if problem.constrain:
            terms["constrain"] = jnp.reshape(problem.constrain(u(points[0]), a, points[0]), (1, -1))
        return terms

    a = inputs[np.arange(count) % len(inputs)].astype(float)
    waves = 2 * draw.normal(size=(count, c_u, d)), 2 * np.pi * draw.random((count, c_u))
    with jax.enable_x64(True):
        terms = jax.device_get(jax.jit(jax.vmap(probe))(a, draw.random((count, d)), *waves))
    squares = {name: np.ma.masked_invalid(r[:, 0] ** 2) for name, r in terms.items()}
    return {name: np.sqrt(x.mean(axis=0).filled(0)).tolist() for name, x in squares.items()}


# Messages and checkpoints ---------------------------------------------------------------------


def say(text: str) -> None:
    """Print at once, escaping what the console or pipe cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def write_atomically(path: Path, write: Callable[[Any], object]) -> None:
    """Write beside `path`, then rename: a failure leaves the old file whole."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))


def _describe(problem: Problem) -> dict[str, Any]:
    """What a model needs of its problem to predict, as JSON holds it."""
    names = "sensors box token_encoding query_encoding input_channels output_channels"
    names += " output_scale readout_norm coordinates"
    facts = {name: getattr(problem, name) for name in names.split()}
    return json.loads(json.dumps(facts, default=lambda x: x.tolist()))


def _named(tree: Any, prefix: str) -> dict[str, Any]:
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {f"{prefix}/{name(path)}": x for path, x in jax.tree.leaves_with_path(tree)}


def _save(path: Path, state: State, record: dict[str, Any]) -> None:
    model = state.model
    meta = record | {
        "format": FORMAT,
        "config": asdict(model.config),
        "problem": _describe(model.problem),
        "constrained": model.problem.constrain is not None,
        "zero_on_the_edge": model.problem.constrain is zero_on_the_edge,
        "scales": [model.a_scale, model.x_scale, model.u_scale],
        "units": model.units,
        "columns": model.problem.columns,
    }
    write_atomically(path, partial(np.savez, meta=json.dumps(meta), **_named(state, "state")))


def _saved_config(path: Path, saved: dict[str, Any]) -> Config:
    """The settings in a checkpoint or a result. Those that it lacks take their defaults."""
    if saved["format"] > FORMAT or not saved["config"].keys() <= asdict(Config()).keys():
        raise ValueError(f"{path} was saved by a newer release: upgrade to read it")
    return Config(**saved["config"])


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A checkpoint's description, and its arrays by name."""
    with path.open("rb") as file:
        try:
            arrays = dict(np.load(file, allow_pickle=False))
            meta = json.loads(arrays.pop("meta").item())
            if meta["format"] <= FORMAT:
                meta["scales"] = [Scale(*map(tuple, scale)) for scale in meta["scales"]]
                meta["units"] = tuple((term, tuple(size)) for term, size in meta.get("units", []))
        except Exception as error:  # zipfile, NumPy and json each have their own ways to fail
            raise ValueError(f"{path} is cut short, or is no checkpoint of this program") from error
    return meta | {"config": _saved_config(path, meta)}, arrays


def _restore(path: Path, arrays: dict[str, Any], template: Any, prefix: str) -> Any:
    """The arrays, nested as those of `template` are."""
    wanted = _named(template, prefix)
    for name, x in wanted.items():
        if name not in arrays or arrays[name].shape != x.shape:
            raise ValueError(f"{path} has no {name} of shape {x.shape}: was the model edited?")
    leaves = [jnp.asarray(arrays[name]) for name in wanted]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _resume(path: Path, arrays: dict[str, Any], fresh: State) -> State:
    """Optax's names for its state vary by version, so each moment is found by its parameter."""
    moments = defaultdict(list)
    for name, x in arrays.items():
        if name.startswith("state/optimizer/"):
            moments[name.partition("/params/")[2]].append(x)
    count = np.minimum(arrays["state/step"], descent_steps(fresh.model.config))
    renamed = {}
    for name, x in _named(fresh.optimizer, "state/optimizer").items():
        parameter = name.partition("/params/")[2]
        if not parameter:  # a count of the steps, or a constant
            renamed[name] = count.astype(x.dtype) if x.dtype.kind == "i" else x
        elif moments[parameter]:
            renamed[name] = moments[parameter].pop(0)
    return _restore(path, arrays | renamed, fresh, "state")


def load(path: str | Path, problem: Problem | None = None) -> Model:
    """The model in a checkpoint. A problem of your own brings back its residual and `constrain`."""
    meta, arrays = _read(Path(path))
    config, facts = meta["config"], meta["problem"]
    constrain = zero_on_the_edge if meta.get("zero_on_the_edge") else None
    if problem is None and meta["constrained"] and not constrain:
        raise ValueError(f"{path} was trained with `constrain`: use load(path, problem)")
    if problem is None:
        problem = Problem(**facts, constrain=constrain, columns=meta.get("columns", {}))
        if config.pde in BENCHMARKS:
            problem = replace(problem, residual=BENCHMARKS[config.pde](config).residual)
    elif _describe(problem) != facts or (problem.constrain is not None) != meta["constrained"]:
        raise ValueError(f"{path} was trained on another problem than the one given")
    shapes = jax.eval_shape(lambda: init_params(jax.random.key(0), config, problem))
    params = _restore(Path(path), arrays, shapes, "state/model/params")
    a_scale, x_scale, u_scale = meta["scales"]
    return Model(params, config, problem, a_scale, x_scale, u_scale, meta["units"])


# Checks that come before the work -------------------------------------------------------------


def _check_problem(config: Config, problem: Problem) -> None:
    box = _as_array("box", problem.box, 2, "d").astype(float)
    _as_array("sensors", problem.sensors, "m", "d_s")
    if (box[1] < box[0]).any():
        raise ValueError("the box's rows must be its lower corner, then its upper one")
    if config.width < problem.output_channels:
        raise ValueError(f"--width must be at least the {problem.output_channels} output channels")
    if config.loss == "data":
        return
    if problem.residual is None:
        raise ValueError("the physics loss needs a problem with a residual: use --loss data")
    if "index" in dict(problem.query_encoding) and VARIANTS[config.variant].cross_attention:
        raise ValueError("a model defined on its grid only has no derivatives: use --loss data")
    if taken := problem.conditions.keys() & {"residual", "data", "constrain"}:
        raise ValueError(f"a condition may not be called {min(taken)!r}: rename it")
    for name, value in problem.weights.items():
        if name not in problem.conditions or not 0 <= value < np.inf:
            raise ValueError(f"weights: {name!r} must name a condition, and be 0 or more")
    for name in "output_scale", "output_offset":
        if np.shape(getattr(problem, name)) not in ((), (problem.output_channels,)):
            raise ValueError(f"{name} must be one number, or one for each output channel")
    if not (np.array(problem.output_scale) > 0).all():
        raise ValueError("output_scale must be positive")
    if (np.abs(box) > 1e4 * np.array(unit_box(box).size)).any():
        raise ValueError("the box is too far from 0 for physics in float32: shift its origin")


def check_size(config: Config, problem: Problem) -> None:
    """Refuse settings whose arrays would not fit in memory."""
    parts, m = VARIANTS[config.variant], len(problem.sensors)
    shapes = jax.eval_shape(lambda: init_params(jax.random.key(0), config, problem))
    weights = sum(x.size for x in jax.tree.leaves(shapes))
    a_point = config.width * config.layers + parts.cross_attention * config.depth * config.heads * m
    a_function = m * (parts.tokens * config.width + parts.self_attention * config.heads * m)
    sizes = {"--functions or --points": config.functions * (config.points * a_point + a_function)}
    sizes["--width"] = 4 * weights  # with their gradients and moments
    if descent_steps(config) < config.steps:
        rows = config.finish_functions * config.finish_points
        sizes["--finish-functions or --width"] = rows * max(rows, weights, a_function // m, m)
    for flags, size in sizes.items():
        if size > MAX_NUMBERS:
            raise ValueError(
                f"with {m} sensors, a step would hold {size:.1e} numbers at once, "
                f"past the limit of {MAX_NUMBERS:.0e}: lower {flags}"
            )


def _adopt(config: Config, task: Task) -> tuple[Config, Task]:
    """Check a task of your own, and name its run after its contents."""
    problem, given, test = task
    _check_problem(config, problem)
    train = checked(problem, Data(given.inputs))
    if config.loss != "physics":
        if given.points is None or given.values is None:
            raise ValueError(f"--loss {config.loss} needs training points and values")
        labelled = len(given.values) if config.loss == "both" else None
        known = checked(problem, given._replace(inputs=train.inputs[:labelled]))
        train = known._replace(inputs=train.inputs)
        config = replace(config, labelled=labelled or config.labelled)
    test = checked(problem, test)
    if test.values is None and (config.loss == "data" or task.test.values is not None):
        raise ValueError("the held-out data need points and values")
    for name, x in ("inputs", train.inputs), ("values", train.values):
        if x is not None:
            sizes = np.maximum(x.max(axis=1).astype(float), -x.min(axis=1).astype(float))
            usual = np.median(sizes, axis=0)
            for i in np.flatnonzero(((sizes > 1e3 * usual) & (usual > 0)).any(axis=1))[:3]:
                _warn(f"the {name} of training function {i} are over 1000 times the usual size")

    digest = hashlib.sha256(json.dumps([_describe(problem), list(problem.conditions)]).encode())
    for array in jax.tree.leaves([train, test]):
        digest.update(np.ascontiguousarray(array).data)
    config = replace(config, pde="own-" + digest.hexdigest()[:8], train_functions=len(train.inputs))
    return config, Task(problem, train, test)


def inherit(start: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """These settings, with the architecture of a model that is to train further."""
    kept = {name: getattr(start.config, name) for name in ARCHITECTURE.split()}
    for name, value in kept.items():
        if settings.get(name, value) != value:
            raise ValueError(f"the model to start from has {_flag(name)} {value}: leave that as is")
    return settings | kept


class _Job(NamedTuple):
    """What the seeds of one run share."""

    config: Config
    task: Task | None  # None for a benchmark, whose data is made only if a seed needs it
    start: Model | None
    origin: dict[str, Any]  # what tells this run from others with the same config


def _plan(config: Config, task: Task | None, start: Model | None) -> _Job:
    """Every check that can come before the work."""
    origin: dict[str, Any] = {}
    if start:
        pde = config.pde if config.pde in BENCHMARKS else "dr"
        cell = {name: getattr(config, name) for name in ("loss", "preset", "optimizer")}
        preset = configure(pde=pde, **cell)
        chosen = {k: v for k, v in asdict(config).items() if v != getattr(preset, k)}
        config = replace(config, **inherit(start, chosen))
        content = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(start))
        origin["start"] = hashlib.sha256(content).hexdigest()[:8]
    if task:
        config, task = _adopt(config, task)
    elif config.pde not in BENCHMARKS:
        raise ValueError("this model learned a task of your own: give that task again")
    problem = task.problem if task else BENCHMARKS[config.pde](config)
    if start:
        _check_problem(config, problem := _continued(problem, start))
    check_size(config, problem)
    sensors = problem.sensors
    encoded = 2 if "index" in dict(problem.token_encoding) else len(problem.token_encoding)
    if VARIANTS[config.variant].tokens and (sensors != sensors[0])[:, encoded:].any():
        _warn(f"token_encoding covers {encoded} of the sensors' {sensors.shape[1]} coordinates")
    if task and (config.loss != "data" or problem.constrain):
        if config.loss == "data":
            problem = replace(problem, residual=lambda u, a, point: 0 * point, conditions={})
        origin["sizes"] = _typical_sizes(problem, task.train.inputs)
        weights = {name: float(value) for name, value in problem.weights.items()}
        origin["weighting"] = [weights, problem.unit_free]
        if len(origin["sizes"].get("constrain", [])) not in (0, problem.output_channels):
            raise ValueError(f"constrain must return {problem.output_channels} numbers, as u has")
    return _Job(config, task, start, origin)


def _continued(problem: Problem, start: Model) -> Problem:
    """The problem, with the encodings and the read-out that `start` learned."""
    sizes = {(p.input_channels, p.output_channels, p.box.shape) for p in (start.problem, problem)}
    moved = start.problem.trained_sensors is not None
    if len(sizes) > 1 or moved or not np.array_equal(start.problem.sensors, problem.sensors):
        raise ValueError("the model to start from has other sensors, channels or coordinates")
    if (start.problem.constrain is None) != (problem.constrain is None):
        raise ValueError(
            "`constrain` must be in both the problem and the starting model, or neither"
        )
    kept = "token_encoding", "query_encoding", "readout_norm"
    return replace(problem, **{name: getattr(start.problem, name) for name in kept})


def _refuse_another_run(path: Path, config: Config, record: dict[str, Any], job: _Job) -> None:
    found = asdict(config) | {"start": record.get("start")}
    wanted = asdict(job.config) | {"start": job.origin.get("start")}
    changes = [f"{k} {found[k]}, not {v}" for k, v in wanted.items() if found[k] != v]
    if "sizes" in record and not changes:  # format 1 has no trace of a problem's code
        old, new = (np.hstack([0, *r.get("sizes", {}).values()]) for r in (record, job.origin))
        same = old.shape == new.shape and np.allclose(old, new, rtol=1e-6, atol=0)
        if not same or record["weighting"] != job.origin["weighting"]:
            changes.append("the residual, a condition, their weights or `constrain` were edited")
    if changes:
        raise ValueError(f"{path} holds another run ({'; '.join(changes)}): change --out")


def _make_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"cannot write to {folder} ({error.strerror}): change --out") from error


# Scores, and yardsticks that need no network --------------------------------------------------


def least_squares(train: Data, test: Data) -> np.ndarray | None:
    """The held-out solutions by a linear map from the readings: a yardstick for any network.

    None if the functions do not share their points, or if the fit would take minutes.
    """
    n, m = len(train.inputs), train.inputs[0].size
    shared = train.values is not None and np.ndim(train.points) == 2
    if not shared or not np.array_equal(train.points, test.points) or n * m * min(n, m) > 1e11:
        return None
    scale = _fit_scale(train.inputs)
    known, new = (scale.standardise(x).reshape(len(x), m) for x in (train.inputs, test.inputs))
    new = new - known.mean(axis=0)
    left, s, right = np.linalg.svd(known - known.mean(axis=0), full_matrices=False)

    # Ridge regression, as strong as best predicts each training function from all the others.
    values = train.values.reshape(n, -1)
    some = np.random.default_rng(0).integers(train.values.shape[1], size=32)
    sample = _fit_scale(train.values[:, some]).standardise(train.values[:, some]).reshape(n, -1)
    sample -= sample.mean(axis=0)

    def left_out_error(ridge: float) -> float:
        kept = s**2 / (s**2 + ridge)
        misfit = sample - left @ (kept[:, None] * (left.T @ sample))
        leverage = np.minimum(left**2 @ kept + 1 / n, 1 - 1e-13)
        return np.mean((misfit / (1 - leverage[:, None])) ** 2)

    ridge = min(max(s[0], 1) ** 2 * np.logspace(-12, 1, 14), key=left_out_error)
    shares = (new @ right.T * s / (s**2 + ridge)) @ left.T  # of each training solution
    shares += (1 - shares.sum(axis=1, keepdims=True)) / n
    chunks = np.array_split(values, 1 + values.size // 10**7, axis=1)  # each is copied to float64
    predicted = np.hstack([shares @ chunk for chunk in chunks])
    return predicted.reshape(len(new), *train.values.shape[1:])


def mean_solution(known: Data, test: Data) -> np.ndarray:
    """The held-out solutions as the mean of the known ones: at each point, if they share points."""
    shared = known.points.ndim == 2 and np.array_equal(known.points, test.points)
    axes = 0 if shared and len(known.values) > 1 else (0, 1)
    return np.broadcast_to(known.values.mean(axis=axes, dtype=float), test.values.shape)


def _yardsticks(train: Data, test: Data) -> dict[str, float]:
    known = test if train.values is None else train
    guesses: dict[str, Any] = {"mean_solution_error": mean_solution(known, test)}
    if train.values is not None and len(train.values) == len(train.inputs):
        guesses["least_squares_error"] = least_squares(train, test)
    scored = {name: guess for name, guess in guesses.items() if guess is not None}
    return {name: float(relative_errors(u, test.values).mean()) for name, u in scored.items()}


def _score(model: Model, test: Data) -> dict[str, Any]:
    points = test.points
    if points is None:
        d = model.problem.box.shape[1]
        points = unit_box(model.problem.box).restore(unit_grid(*[round(1000 ** (1 / d))] * d))
    if test.values is None:  # the root mean square of the residual, as the loss scales it
        data = Data(jnp.asarray(model.a_scale.standardise(test.inputs), jnp.float32))
        alone = replace(model, config=replace(model.config, points=1000))
        loss = jax.jit(jax.default_matmul_precision("highest")(physics_loss))
        terms = [loss(alone, data, i, jax.random.key(i)) for i in range(len(test.inputs))]
        errors = np.sqrt([float(each["residual"]) for each in terms])
    else:
        errors = relative_errors(predict(model, test.inputs, points), test.values).mean(axis=1)
    a = test.inputs[:1]
    points = points[0] if points.ndim == 3 else points
    seconds = timeit.repeat(lambda: predict(model, a, points), number=1, repeat=11)
    return {
        "parameters": sum(x.size for x in jax.tree.leaves(model)),
        "score": "residual" if test.values is None else "relative L2 error",
        "error_mean": float(errors.mean()),
        "error_std": float(errors.std()),
        "inference_ms": 1e3 * float(np.median(seconds)),
        "errors": errors.tolist(),
        "example": Data(a, points, None if test.values is None else test.values[:1]),  # to `draw`
    }


# Training, with guards and progress lines -----------------------------------------------------


@jax.jit
@jax.default_matmul_precision("highest")
def finish(state: State, data: Data, key: Array, stop: int) -> State:
    """Take Gauss–Newton steps until `state.step` reaches `stop`."""
    config = state.model.config
    moments, velocity, spare = state.optimizer
    spare = optax.tree.where(state.step <= descent_steps(config), state.model, spare)  # Muon's last
    state = state._replace(optimizer=(moments, velocity, spare))

    # The finish may blow up, or fit noise. So it never sees the last twentieth of the functions,
    # and unless it beats Muon's model on those, that model is the result.
    seen = max(1, len(data.inputs) * 19 // 20)
    take_step = partial(finishing_step, data=data, key=key, functions=seen)
    state = jax.lax.while_loop(lambda state: state.step < stop, take_step, state)

    def unseen_loss(model: Model) -> Array:
        first = min(seen, len(data.inputs) - 1)
        keys = jax.random.split(key, 32)
        return jax.lax.map(lambda key: batch_loss(model, data, key, first)[0], keys).mean()

    def better(model: Model) -> Model:
        return optax.tree.where(unseen_loss(model) < unseen_loss(spare), model, spare)

    model = jax.lax.cond(state.step == config.steps, better, lambda model: model, state.model)
    return state._replace(model=model)


def descend_and_finish(state: State, data: Data, key: Array, stop: int) -> State:
    """Take steps until `state.step` reaches `stop`, each of the kind that the config asks for."""
    config = state.model.config
    if config.optimizer != "gauss-newton":
        return descend(state, data, key, stop)
    moments, velocity, spare = state.optimizer
    switch = jnp.minimum(stop, descent_steps(config))
    state = descend(state._replace(optimizer=moments), data, key, switch)
    return finish(state._replace(optimizer=(state.optimizer, velocity, spare)), data, key, stop)


train = jax.jit(descend_and_finish)  # as one program, which takes more memory to compile


def _check_finite(state: State) -> None:
    history = jax.device_get(state.history)
    finite = np.isfinite(list(history.values()))  # (terms, steps)
    if finite.all() and all(np.isfinite(x).all() for x in jax.tree.leaves(state.model)):
        return
    at = int(state.step) if finite.all() else finite.all(axis=0).argmin() + 1
    terms = [name for name in history if not np.isfinite(history[name][at - 1])]
    what = f"the {' and the '.join(terms)} term" if terms else "the gradient"
    advice = "look for a log, root or division that is undefined for some u"
    advice = advice if at == 1 else f"lower --learning-rate, or {advice}"
    raise FloatingPointError(f"{what} is not finite at step {at}: {advice}")


def _show_terms(state: State, data: Data, key: Array) -> None:
    """A mismatch that broadcasts by mistake shows here, as more numbers than were meant."""
    terms = jax.eval_shape(partial(mismatches, count=1), state.model, data, 0, key)
    for name, r in terms.items():
        say(f"{name}: size {r.size} at each point, first mean square {state.history[name][0]:.2e}")


def _train_aloud(
    state: State, data: Data, key: Array, record: dict[str, Any], path: Path | None, every: int
) -> State:
    """Train to the end, with progress lines and checkpoints. Its times go into `record`."""
    steps, switch = state.model.config.steps, descent_steps(state.model.config)
    clock = perf_counter()
    jax.block_until_ready(descend_and_finish(state, data, key, 0))  # compiles, and takes no step
    pace = {False: 0.0, True: 0.0}  # seconds a step, by whether it is one of the finish
    if state.step < switch < steps - 3:  # a trial, so that the time left counts the dearer steps
        trial = partial(descend_and_finish, state._replace(step=state.step * 0 + switch), data, key)
        jax.block_until_ready(trial(switch + 1))
        pace[True] = timeit.timeit(lambda: jax.block_until_ready(trial(switch + 3)), number=1) / 3
    record["compile_seconds"] = perf_counter() - clock

    step = shown = int(state.step)
    while step < steps:
        start, finishing = step, step >= switch
        step = min(step + 100, steps if finishing else switch, (step // every + 1) * every)
        step = step if start else 1  # the first step alone, to show each term before the work
        clock = perf_counter()
        state = jax.block_until_ready(descend_and_finish(state, data, key, step))
        seconds = perf_counter() - clock
        record["train_seconds"] += seconds
        pace[finishing] = seconds / (step - start)
        if step == 1 and state.model.config.loss != "data":
            _show_terms(state, data, key)
        if not finishing:  # `finish` has a guard of its own
            _check_finite(state)
        if path and (step % every == 0 or step in (switch, steps)):
            _save(path, state, record)
        if (start and not shown) or step == switch or 20 * step // steps > 20 * shown // steps:
            history = jax.device_get(state.history)
            terms = "  ".join(f"{k} loss {v[shown:step].mean():.2e}" for k, v in history.items())
            left = pace[False] * max(switch - step, 0) + pace[True] * (steps - max(switch, step))
            say(f"step {step:>6}/{steps}  {terms}  {left:.0f} s left")
            shown = step
        if step == switch < steps:
            say("finishing with Gauss-Newton steps")
    if switch < steps and optax.tree.allclose(state.model, state.optimizer[2], rtol=0, atol=0):
        say("the finish did not help, so Muon's model is kept: try --optimizer muon")
    return state


# Runs, and their files ------------------------------------------------------------------------


def _run(job: _Job, seed: int, path: Path | None, every: int) -> tuple[Model, dict[str, Any]]:
    config = job.config
    record = {"seed": seed, "train_seconds": 0.0, "compile_seconds": 0.0}
    meta, arrays = _read(path) if path and path.exists() else ({}, {})
    if path and meta:
        _refuse_another_run(path, meta["config"], meta, job)
        if meta["seed"] != seed:
            raise ValueError(f"{path} holds another run (seed {meta['seed']}, not {seed})")
        record = {name: meta[name] for name in record}
    record |= job.origin

    task = job.task or benchmark(config)
    if job.start:
        task = task._replace(problem=_continued(task.problem, job.start))
    init_key, key = jax.random.split(jax.random.key(seed))
    model, data = _prepare(config, task, init_key, job.start)
    sizes = job.origin.get("sizes", {}) if task.problem.unit_free and config.loss != "data" else {}
    units = [(term, tuple(x or 1.0 for x in sizes[term])) for term in sizes if term != "constrain"]
    state = init_state(replace(model, units=meta.get("units", tuple(units))), data, key)
    if path and meta:
        state = _resume(path, arrays, state)
        say(f"seed {seed}: resuming from step {state.step} of {config.steps}")
    if state.step < config.steps:
        state = _train_aloud(state, data, key, record, path, every)

    record |= _score(state.model, task.test)
    if task.test.values is not None:
        record |= _yardsticks(task.train, task.test)
    _warn_if_useless(record, config)
    return state.model, record | {"history": jax.device_get(state.history)}


def _warn_if_useless(record: dict[str, Any], config: Config) -> None:
    error, trivial = record["error_mean"], record.get("mean_solution_error", np.inf)
    if not error <= trivial:
        physics = "" if config.loss == "data" else ", and check the conditions and output_scale"
        say(
            f"warning: seed {record['seed']} scores {error:.2g}, worse than the mean solution's "
            f"{trivial:.2g}: try more --steps or a lower --learning-rate{physics}"
        )


def _checked_seeds(seeds: Sequence[int], checkpoint_every: int) -> list[int]:
    if not len(seeds) or not all(0 <= k < 2**31 and k % 1 == 0 for k in seeds):
        raise ValueError("--seeds must be whole numbers from 0 to 2^31 - 1")
    if checkpoint_every < 1:
        raise ValueError("--checkpoint-every must be at least 1")
    return [int(seed) for seed in seeds]


def run(
    config: Config,
    seed: int = 0,
    task: Task | None = None,
    checkpoint: str | Path | None = None,
    checkpoint_every: int = 1000,
    start: Model | None = None,
) -> tuple[Model, dict[str, Any]]:
    """Train and score a new model, or `start`. Given a `checkpoint`, resume from and save to it."""
    (seed,) = _checked_seeds([seed], checkpoint_every)
    job = _plan(config, task, start)
    path = Path(checkpoint) if checkpoint else None
    if path:
        _make_writable(path.parent)
    return _run(job, seed, path, int(checkpoint_every))


def _cell(config: Config) -> str:
    return f"{config.pde}-v{config.variant}-{config.loss}-depth{config.depth}-{config.preset}"


def draw(model: Model, result: dict[str, Any]) -> Any:
    """A matplotlib figure of the first held-out function (its first channel), and of the loss."""
    from matplotlib.figure import Figure

    def panel(place: int, title: str, x: np.ndarray, values: np.ndarray, **colours: Any) -> None:
        d = min(x.shape[1], 3)
        sides = [np.unique(coordinate) for coordinate in x.T]
        order = np.lexsort(x.T)
        axes: Any = figure.add_subplot(2, 3, place, projection="3d" if d == 3 else None)
        names = ["sensor position"] if place == 1 and d == 1 else model.problem.coordinates[:d]
        axes.set(title=title, **dict(zip(("xlabel", "ylabel", "zlabel"), names, strict=False)))
        if d == 1:
            axes.plot(x[order], values[order])
        elif d == 2 and len(sides[0]) * len(sides[1]) == len(x):
            grid = values[order].reshape(len(sides[1]), -1)
            figure.colorbar(axes.pcolormesh(*sides, grid, **colours))
        else:
            figure.colorbar(axes.scatter(*x.T[:3], c=values, marker=".", **colours), pad=0.1)

    figure = Figure(figsize=(10, 5.8), layout="constrained")
    a, points, values = result["example"]
    predicted = predict(model, a, points)[0, :, 0]
    reference = predicted if values is None else values[0, :, 0]
    panel(1, "input function", model.problem.sensors, a[0, :, 0])
    panel(3, "predicted u", points, predicted, vmin=reference.min(), vmax=reference.max())
    if values is not None:
        error = predicted - reference
        limit = np.abs(error).max()
        panel(2, "reference u", points, reference)
        panel(6, "predicted - reference", points, error, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes = figure.add_subplot(2, 3, (4, 5), title="training loss", xlabel="step", yscale="log")
    for name, losses in result["history"].items():
        bins = np.array_split(np.arange(len(losses)), min(len(losses), 200))
        axes.plot([i[-1] + 1 for i in bins], [losses[i].mean() for i in bins], label=name)
    if (switch := descent_steps(model.config)) < model.config.steps:
        axes.axvline(switch, color="gray", linestyle=":", label="Gauss–Newton begins")
    axes.legend()
    score = "residual" if values is None else "relative L2 error"
    figure.suptitle(f"{_cell(model.config)}: mean {score} {result['error_mean']:.2e}")
    return figure


def _finished_runs(path: Path, job: _Job) -> dict[int, dict[str, Any]]:
    try:
        result = json.loads(path.read_bytes())
        runs = {entry["seed"]: entry for entry in result["runs"]}
        saved = {"format": int(result["format"]), "config": dict(result["config"])}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a result of this program: change --out") from error
    _refuse_another_run(path, _saved_config(path, saved), next(iter(runs.values()), {}), job)
    return runs


def _summary(config: Config, runs: dict[int, dict[str, Any]], last: int) -> dict[str, Any]:
    """What result.json holds."""
    result = {"format": FORMAT, "config": asdict(config)}
    for name in "device", "parameters", "score", "least_squares_error", "mean_solution_error":
        if name in runs[last]:
            result[name] = runs[last][name]
    for name in "error_mean", "error_std", "train_seconds", "compile_seconds", "inference_ms":
        result[name] = float(np.mean([entry[name] for entry in runs.values()]))
    return result | {"runs": [runs[seed] for seed in sorted(runs)]}


def run_seeds(
    config: Config,
    seeds: Sequence[int] = (0,),
    out: str | Path | None = None,
    task: Task | None = None,
    checkpoint_every: int = 1000,
    start: Model | None = None,
) -> dict[str, Any]:
    """What the command line does: `run` each unfinished seed, and keep its files in `out`."""
    seeds = _checked_seeds(seeds, checkpoint_every)
    job = _plan(config, task, start)
    config = job.config
    code = Path(__file__).read_bytes() + Path(solvers.__file__).read_bytes()
    digest = hashlib.sha256(repr((config, job.origin)).encode() + code).hexdigest()[:8]
    out = Path(out or f"runs/{_cell(config)}-{digest}")
    runs = _finished_runs(out / "result.json", job)
    for path in out.glob("seed*.npz"):
        meta, _ = _read(path)
        _refuse_another_run(path, meta["config"], meta, job)
    for path in out.glob("seed*.png"):
        if not runs and not path.with_suffix(".npz").exists():
            raise ValueError(f"{path} belongs to no run of this program: change --out")
    _make_writable(out)

    device = jax.devices()[0].device_kind
    settings = ", ".join(f"{name}={value}" for name, value in asdict(config).items())
    say(f"device: {device}\nsettings: {settings}\nfiles: {out}")
    for seed in seeds:
        checkpoint = out / f"seed{seed}.npz"
        picture = out / f"seed{seed}.png"
        if seed in runs and checkpoint.exists() and picture.exists():
            say(f"seed {seed}: already finished, so reusing it")
            _warn_if_useless(runs[seed], config)
        else:
            say(f"seed {seed}: preparing the data and compiling")
            model, entry = _run(job, seed, checkpoint, int(checkpoint_every))
            write_atomically(picture, draw(model, entry).savefig)
            del entry["history"], entry["example"]
            runs = _finished_runs(out / "result.json", job) | {seed: entry | {"device": device}}
        result = _summary(config, runs, seed)
        write_text(out / "result.json", json.dumps(result, indent=1))

    by_residual = result.get("score") == "residual"
    score = "residual, with no reference" if by_residual else "relative L2 error (Tables 3, 4)"
    say(
        f"\n{_cell(config)}, mean over seeds {sorted(runs)}\n"
        f"  parameters (Table 2)             {result['parameters']:,}\n"
        f"  {score:<32} {result['error_mean']:.2e}, standard deviation {result['error_std']:.2e}\n"
        f"  time (Table 5)                   training {result['train_seconds']:.0f} s, "
        f"inference {result['inference_ms']:.1f} ms"
    )
    if "least_squares_error" in result:
        say(f"  linear least squares, no network {result['least_squares_error']:.2e}")
    return result


# The command line -----------------------------------------------------------------------------


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def make_parser(description: str, without: Sequence[str] = ()) -> argparse.ArgumentParser:
    """A flag for each setting and each option of `run_seeds`. Settings not given stay absent."""
    parser = _Parser(description=description, argument_default=argparse.SUPPRESS)
    parser.epilog = "Defaults: dr, variant 2, data, depth 1; the rest from the cpu preset."
    add = parser.add_argument
    for f in fields(Config):
        if f.name not in without:
            add(_flag(f.name), type=f.type, **f.metadata)
    add("--seeds", type=int, nargs="+", default=[0], help="one run for each (default: 0)")
    add("--out", type=Path, default=None, help="folder for the results (default: under runs/)")
    add("--checkpoint-every", type=int, default=1000, help="steps between saves (default: 1000)")
    add("--start", type=Path, default=None, metavar="CHECKPOINT", help="train this model further")
    return parser


def exit_status(work: Callable[[], object]) -> int:
    """Do the work. A failure that the user can mend becomes one line, not a traceback."""
    try:
        work()
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error).lower():
            raise
        print("error: out of memory: lower --functions, --points or --width", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stopped: the same command resumes from the last checkpoint", file=sys.stderr)
        return 130
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    flags = vars(make_parser("Train and score one DeepONet variant on one PDE.").parse_args(argv))
    options = {name: flags.pop(name) for name in ("seeds", "out", "checkpoint_every")}

    def work() -> None:
        start = load(path) if (path := flags.pop("start")) else None
        if start and start.config.pde not in BENCHMARKS:
            raise ValueError(f"{path} learned a task of its own: use examples/own_data.py --start")
        settings = inherit(start, {"pde": start.config.pde} | flags) if start else flags
        run_seeds(configure(**settings), start=start, **options)

    return exit_status(work)


if __name__ == "__main__":
    sys.exit(main())
