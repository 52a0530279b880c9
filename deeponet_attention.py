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

Sections 1 to 4 build variants 1 and 2, and compare them. Sections 5 to 9 are the rest of the
paper. Section 10 is a faster way to end training, and section 11 is the command.

Shapes:  N functions   m sensors   P points   d coordinates of a point
         p latent width   h heads   c_a, c_u channels (components) of a and of u
JAX:     `jnp` is NumPy; `vmap(f)` applies f to each row; `grad(f)` differentiates f; `jit(f)`
         compiles it. They take *pytrees*: arrays, nested in dicts, lists and tuples as you like.
         A `key` seeds one random draw, and `split` makes more keys from it.

    python deeponet_attention.py --pde dr --variant 2 --depth 4
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, asdict, dataclass, field, fields, replace
from functools import partial
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.ndimage import map_coordinates

import solvers
from solvers import Refusal, unit_grid

if TYPE_CHECKING:
    from deeponet_support.api import Support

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


def init_deeponet(
    key: Array, m: int, d: int, width: int, layers: int = 3, c_a: int = 1, c_u: int = 1
) -> Params:
    keys = jax.random.split(key)
    return {
        "trunk": init_trunk(keys[0], d, width, layers),
        "branch": init_mlp(keys[1], [m * c_a] + [width] * layers),
        "bias": jnp.zeros(c_u),
    }


def deeponet(params: Params, a: Array, x: Array) -> Array:  # (m, c_a), (d,) -> (c_u,)
    """Variant 1, whole."""
    b = mlp(params["branch"], a.ravel())
    return dot_product(b, trunk(params["trunk"], x), params["bias"])


# 2. Attention ---------------------------------------------------------------------------------
#
# The branch must squeeze a into p numbers before it knows x, so every solution is a sum of the
# same p basis functions, and no training can beat the best p of them. That floor is high for a
# steep front that may stand anywhere, and for a rough source whose effect is local. For a smooth
# source it is tiny; there, only the training falls short. We would like each point to choose the
# sensors that it reads:
#
#     Attn(Q, K, V) = softmax(Q Kᵀ / √d_k) V
#
# Each query (a row of Q) is compared with every key (a row of K). The softmax turns the scores
# into weights that sum to 1, and the result is that weighted mean of the values (the rows of V).
# The p channels are split among h heads of d_k = p / h, each with its own weights. A score is a
# sum of d_k products: dividing by √d_k keeps it near 1, where the softmax still has a gradient.
#
# PDEs are often solved by such weighted means. Heat that starts as u₀ and spreads at the rate D
# is one head, in which the point (x, t) makes the query, and each position y makes a key:
#
#     u(x, t) = Σ_y softmax(-(x - y)² / 4Dt) u₀(y)


def one_head(q: Array, k: Array, v: Array) -> Array:  # (n, d_k), (m, d_k), (m, d_k) -> (n, d_k)
    d_k = q.shape[1]
    scores = (q / d_k**0.5) @ k.T  # (n, m)
    # Subtracting the largest score keeps exp from overflowing, and cancels in the division.
    # Since it cancels, `stop_gradient` may tell `grad` to treat it as a constant.
    largest = jax.lax.stop_gradient(scores).max(axis=1, keepdims=True)
    weights = jnp.exp(scores - largest)
    return weights @ v / weights.sum(axis=1, keepdims=True)  # to divide last is quicker


def attention(q: Array, k: Array, v: Array, heads: int, head: Callable | None = None) -> Array:
    """(n, p), (m, p), (m, p) -> (n, p). Each of h groups of the channels goes through a head."""
    head = head or one_head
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
    if kind == "vaswani":  # the Transformer's (Vaswani et al.): from ω = 1 to 1e-4
        return 1e4 ** (-i / count)
    if kind == "cycles":  # from 1 to `number` cycles over the domain
        return 2 * jnp.pi * jnp.linspace(1, number, count)
    if kind == "octaves":  # 1, 2, 4, ..., `number` cycles: few waves, so few of them are fast
        return 2 * jnp.pi * jnp.geomspace(1, number, min(count, math.ceil(math.log2(number)) + 1))
    raise ValueError(f"no encoding is called {kind!r}: `frequencies` has the kinds")


def positional_encoding(x: Array, width: int, encoding: Encoding) -> Array:
    """γ(x): (d,) in the unit box -> (width,). Each coordinate has its own group of channels."""
    if width < 2 * len(encoding):
        raise ValueError(f"the width must be at least {2 * len(encoding)} to hold this encoding")
    x = jnp.asarray(x)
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
    return {"q": w_q, "k": w_q.copy(), "v": w_v, "norm": init_layer_norm(width)}


def init_cross_attention(keys: Array, width: int) -> list[Params]:  # one for each random key
    blocks = [init_block(key, width) for key in keys]
    del blocks[0]["norm"]  # the first block takes its query as it comes
    return blocks


def keys_and_values(blocks: list[Params], tokens: Array) -> list[tuple[Array, Array]]:
    """The half of each block that does not depend on the point, and so serves all points."""
    return [(tokens @ block["k"], tokens @ block["v"]) for block in blocks]


def cross_attention(
    blocks: list[Params], z: Array, keys_values: list, heads: int, head: Callable | None = None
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


def init_attention_deeponet(
    key: Array, d: int, width: int, depth: int = 1, c_a: int = 1, c_u: int = 1
) -> Params:
    keys = jax.random.split(key, 4 + depth)
    params = init_tokens(keys[0], keys[1], c_a, width) | init_read_out(keys[2], width, c_u)
    params["trunk"] = init_trunk(keys[3], d, width, layers=3)
    params["cross"] = init_cross_attention(keys[4:], width)
    return params


def attention_deeponet(
    params: Params, a: Array, x: Array, sensors: Array, heads: int = 2, encoding: Any = None
) -> Array:
    """Variant 2, whole: (m, c_a) readings at (m, ·) sensors, and a point (d,) -> (c_u,)."""
    if encoding is None:
        encoding = (("waves", 3),) * max(len(x), sensors.shape[1])
    tau = trunk(params["trunk"], x)
    gamma = partial(positional_encoding, width=len(tau), encoding=encoding)
    tokens = tokenise(params, a, jax.vmap(gamma)(sensors))
    keys_values = keys_and_values(params["cross"], tokens)
    return read_out(params, cross_attention(params["cross"], tau + gamma(x), keys_values, heads))


# That is enough for a first run. In the *diffusion-reaction* problem, a source f(x) heats a rod,
# and u(x, t) is its temperature. Both models learn f -> u from 1000 solved examples:
#
#     python -c "import deeponet_attention as da; da.first_run()"


def fit(model: Callable, params: Params, a: Any, x: Any, u: Any, steps: int) -> Params:
    """Train by Adam, so that `model(params, a[i], x[j])` comes near to u[i, j]."""
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    def loss(params: Params, a: Array, x: Array, u: Array) -> Array:
        at_points = jax.vmap(partial(model, params), in_axes=(None, 0))  # one function, many points
        return jnp.mean((jax.vmap(at_points)(a, x) - u) ** 2)

    @jax.jit
    def step(params: Params, moments: Any, *batch: Array) -> tuple[Params, Any]:
        updates, moments = optimizer.update(jax.grad(loss)(params, *batch), moments)
        return optax.apply_updates(params, updates), moments

    moments = optimizer.init(params)  # Adam's running means of the gradients
    rng = np.random.default_rng(0)
    for _ in range(steps):
        i = rng.integers(len(a), size=8)  # 8 functions
        j = rng.integers(len(x), size=(8, 32))  # and 32 points for each
        params, moments = step(params, moments, a[i], x[j], u[i[:, None], j])
    return params


def first_run(steps: int = 2000) -> None:
    """Print each model's relative error on 20 other sources: about 0.13 and 0.04."""
    sources = solvers.random_smooth_field(np.random.default_rng(0), 1020)
    a = sources[..., None]  # (N, m, 1)
    x = unit_grid(100, 100)  # (P, 2): the nodes of an even grid on the unit square
    u = solvers.solve_diffusion_reaction(sources).reshape(1020, -1, 1)  # (N, P, 1)

    def show(name: str, model: Callable, params: Params) -> None:
        params = fit(model, params, a[:1000], x, u[:1000], steps)
        on_grid = jax.jit(jax.vmap(model, in_axes=(None, None, 0)))
        predicted = np.array([on_grid(params, source, x) for source in a[1000:]])
        errors = np.linalg.norm(predicted - u[1000:], axis=1) / np.linalg.norm(u[1000:], axis=1)
        print(f"{name}: error {errors.mean():.2g}")

    key = jax.random.key(0)
    with_attention = partial(attention_deeponet, sensors=jnp.array(unit_grid(100)))
    show("dot product", deeponet, init_deeponet(key, m=100, d=2, width=32))
    show("cross-attention", with_attention, init_attention_deeponet(key, d=2, width=32))


# That is the paper's point: the model whose points choose their sensors has a third of the error.
# The rest of the file adds three more variants, two more PDEs, a loss that needs no solutions,
# and better training, which lowers both errors by a factor of 50 or more.


# 5. The five variants -------------------------------------------------------------------------
#
# A token knows only one reading, but what a reading means may depend on all the others: a wave
# travels faster when the flow around it does. Variant 4 therefore adds the branch's summary of a
# to each token, and variant 5 lets the tokens read each other. Variant 3 does that too, but keeps
# the dot product. A table of switches makes all five from the pieces above.
#
# Three records say the rest. `Config` holds the choices that are ours to make, `Problem` the
# facts of one PDE, and `Model` both of them, with the parameters.


def self_attention(block: Params, tokens: Array, heads: int, head: Callable | None = None) -> Array:
    """Each of the tokens B reads all the others:  B <- LN(B + Attn(B W_Q, B W_K, B W_V))."""
    q, k, v = tokens @ block["q"], tokens @ block["k"], tokens @ block["v"]
    return layer_norm(block["norm"], tokens + attention(q, k, v, heads, head))


class Parts(NamedTuple):
    branch: bool  # an MLP over all m readings at once
    tokens: bool  # a vector for each sensor
    self_attention: bool  # among the tokens
    cross_attention: bool  # from the point to the tokens; without it, a dot product


VARIANTS: dict[int, Parts] = {
    1: Parts(branch=True,  tokens=False, self_attention=False, cross_attention=False),
    2: Parts(branch=False, tokens=True,  self_attention=False, cross_attention=True),
    3: Parts(branch=False, tokens=True,  self_attention=True,  cross_attention=False),
    4: Parts(branch=True,  tokens=True,  self_attention=False, cross_attention=True),
    5: Parts(branch=False, tokens=True,  self_attention=True,  cross_attention=True),
}  # fmt: skip


def setting(text: str, *choices: object, default: Any) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices or None})


@dataclass(frozen=True)
class Config:
    """Each field is also a command-line flag. These defaults are what the command runs."""

    pde: str = setting("the problem", default="dr")
    variant: int = setting("the architecture; 1 is the classical DeepONet", *VARIANTS, default=2)
    loss: str = setting("what to learn from", "data", "physics", "both", default="data")
    depth: int = setting("cross-attention blocks, in variants 2, 4 and 5", default=1)
    width: int = setting("the latent width p", default=32)
    heads: int = setting("attention heads h; must divide the width", default=4)
    layers: int = setting("layers in the trunk, and in the branch", default=4)
    train_functions: int = setting("input functions in the training set", default=5000)
    functions: int = setting("functions drawn at each step", default=8)
    points: int = setting("points drawn for each of those functions", default=32)
    steps: int = setting("training steps", default=3000)
    learning_rate: float = setting("the peak learning rate", default=0.012)

    # Skip the rest on a first reading: each is explained where it is used.
    placement: str = setting("encode after the tokens' MLP only?", "after", "both", default="after")
    encoding: str = setting("the positional encodings", default="tuned")
    max_cycles: int = setting("cycles over the domain of an encoding's fastest wave", default=2)
    boundary: str = setting("poisson's: learned, or built in", "soft", "exact", default="soft")
    condition_weight: float = setting("weight of the initial and boundary terms", default=1.0)
    labelled: int = setting("with --loss both: functions that have a solution", default=20)
    optimizer: str = setting("how to step", "adam", "muon", "gauss-newton", default="gauss-newton")
    init: str = setting("initial values: see `init_params`", "plain", "balanced", default="plain")
    preset: str = setting("the named set of values for the settings not given", default="cpu")
    finish_share: float = setting("gauss-newton: its share of the steps, after Muon", default=0.33)
    finish_functions: int = setting("gauss-newton: functions at each step", default=64)
    finish_points: int = setting("gauss-newton: points for each of those", default=4)
    finish_rate: float = setting("gauss-newton: the first step's length", default=0.4)
    finish_momentum: float = setting("gauss-newton: the momentum, below 1", default=0.95)
    damping: float = setting("gauss-newton: the damping, relative to the kernel", default=5e-6)
    from_preset: InitVar[Mapping | None] = None  # the values that `configure` has filled in

    def __post_init__(self, from_preset: Mapping | None) -> None:
        object.__setattr__(self, "from_preset", from_preset)
        if from_preset is None and self.preset != "cpu":
            raise Refusal(f"Config has the cpu preset: use configure(preset={self.preset!r})")
        check_config(self)  # in section 11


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

    # Skip the rest on a first reading. docs/own-pde.md has those for a problem of your own.
    constrain: Callable | None = None  # (output, a, point) -> u: builds a condition in exactly
    output_scale: Any = 1.0  # u's rough size, since the physics loss has no solutions to measure
    readout_norm: bool = True  # an LN before the last MLP
    coordinates: Sequence[str] = ("x", "y", "z")  # names, for figures
    output_offset: Any = 0.0  # u's rough mean
    weights: Mapping[str, float] = field(default_factory=dict)  # of conditions, by name
    unit_free: bool = True  # `run` divides each mismatch by its typical size; the paper does not
    inputs_are: str | None = None  # with "parameters", `run` gives each reading a scale of its own

    def __post_init__(self) -> None:  # lists serve as well as arrays
        if np.ma.is_masked(self.sensors):
            raise Refusal("some sensors are masked: leave them out, with their readings")
        sensors = np.asarray(self.sensors)
        object.__setattr__(self, "sensors", sensors[:, None] if sensors.ndim == 1 else sensors)
        object.__setattr__(self, "box", np.asarray(self.box))


class Scale(NamedTuple):
    """A network learns best from numbers near 1, but a PDE is stated in units of its own."""

    shift: tuple  # one for each channel or coordinate
    size: tuple

    def standardise(self, x: Any) -> Any:
        return (x - np.array(self.shift)) / np.array(self.size)

    def restore(self, x: Any) -> Any:
        return x * np.array(self.size) + np.array(self.shift)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Model:
    """A pytree: `jit` and `grad` see its parameters, and take the "static" fields as constants."""

    params: Params
    config: Config = field(metadata={"static": True})
    problem: Problem = field(metadata={"static": True})
    a_scale: Scale = field(metadata={"static": True})
    x_scale: Scale = field(metadata={"static": True})  # the problem's box <-> the unit box
    u_scale: Scale = field(metadata={"static": True})
    sensor_scale: Scale = field(metadata={"static": True})  # likewise, the sensors' extent

    # Skip the rest on a first reading. They let other code watch the attention, or speed it up.
    _: KW_ONLY
    head: Callable = field(default_factory=lambda: one_head, metadata={"static": True})
    mix: Callable = field(default_factory=lambda: self_attention, metadata={"static": True})
    shares: Array | None = None  # how much each sensor counts, if `with_sensors` has moved them
    experience: Any = field(default=None, metadata={"static": True})  # what it has trained on


def init_variant(key: Array, config: Config, problem: Problem) -> Params:
    parts, p = VARIANTS[config.variant], config.width
    if not parts.tokens and (parts.self_attention or parts.cross_attention or not parts.branch):
        raise Refusal(f"variant {config.variant} needs tokens, unless it has a branch alone")
    encoded = max(len(problem.token_encoding), len(problem.query_encoding))
    if parts.tokens and p < 2 * encoded:
        raise Refusal(f"--width must be at least {2 * encoded} to hold the positional encoding")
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


def gamma_at(x: Array, width: int, encoding: Encoding) -> Array:  # γ: (d,) -> (p,)
    """`positional_encoding`, with one more kind: "index" encodes a node's number in a grid."""
    side = dict(encoding).get("index")  # the nodes along each side of a square grid
    if side is None:
        return positional_encoding(x, width, encoding)
    row, column = jnp.round(x * (side - 1))
    return positional_encoding(jnp.array([row * side + column]), width, (("vaswani", 1),))


def unit_sensors(model: Model) -> Array:  # (m, ·): their positions, in the unit box
    dtype = model.params["trunk"][0]["w"].dtype
    return jnp.asarray(model.sensor_scale.standardise(model.problem.sensors), dtype)


# A model comes in two halves: `encode` runs once for each function, `decode` once for each point.


def encode(model: Model, a: Array) -> Any:
    """All that `decode` needs of a, (m, c_a): one p-vector, or each block's keys and values."""
    params, config = model.params, model.config
    parts = VARIANTS[config.variant]
    b = mlp(params["branch"], a.ravel()) if parts.branch else 0.0
    if not parts.tokens:
        return b
    gamma_of_sensor = partial(gamma_at, width=config.width, encoding=model.problem.token_encoding)
    gamma = jax.vmap(gamma_of_sensor)(unit_sensors(model))
    extra = b + gamma if config.placement == "both" else b  # b is 0, except in variant 4
    tokens = tokenise(params, a, gamma, extra)
    if parts.self_attention:
        tokens = model.mix(params["self"], tokens, config.heads, model.head)  # `self_attention`
    if parts.cross_attention:
        return keys_and_values(params["cross"], tokens)
    return jnp.average(tokens, axis=0, weights=model.shares)  # variant 3: the mean token


def decode(model: Model, context: Any, x: Array) -> Array:
    """The output at one point of the unit box: (d,) -> (c_u,). `context` comes from `encode`."""
    params, config = model.params, model.config
    tau = trunk(params["trunk"], x)
    if not VARIANTS[config.variant].cross_attention:
        return dot_product(context, tau, params["bias"])
    z = tau + gamma_at(x, config.width, model.problem.query_encoding)
    z = cross_attention(params["cross"], z, context, config.heads, model.head)
    return read_out(params, z)


# 6. Standardised numbers, and physical units --------------------------------------------------
#
# `encode` and `decode` work on *standardised* numbers. As in the paper, each channel of the
# inputs and of the solutions is shifted and scaled to mean 0 and standard deviation 1 over the
# training set. Coordinates are scaled to run from 0 to 1. A model keeps these scales, so that its
# user, and the PDE, see physical units only.


class Data(NamedTuple):
    inputs: Any  # (N, m, c_a)
    points: Any = None  # (P, d), or (N, P, d) if each function has its own
    values: Any = None  # (N, P, c_u). Physics needs none; with both losses, the first few will do.


def unit_box(points: np.ndarray) -> Scale:
    """The scale under which each coordinate of these (n, d) points runs from 0 to 1."""
    points = np.asarray(points, float)
    extent = np.ptp(points, axis=0)
    return Scale(tuple(points.min(axis=0)), tuple(np.where(extent > 0, extent, 1)))


def channel_scale(x: np.ndarray) -> Scale:
    """The mean and standard deviation of each channel of (N, ·, channels), in float64."""
    mean = x.mean(axis=(0, 1), dtype=float)
    variance = np.mean([((function - mean) ** 2).mean(axis=0) for function in x], axis=0)
    varies = x.max(axis=(0, 1)) > x.min(axis=(0, 1))
    return Scale(tuple(mean), tuple(np.where(varies, np.sqrt(variance), 1)))


def new_model(params: Params, config: Config, problem: Problem, data: Data) -> Model:
    """A model with the scales of this training set."""
    if config.loss == "data":
        u_scale = channel_scale(data.values)
    else:  # the physics loss may not look at solutions, so the problem states their rough size
        ones = np.ones(problem.output_channels)
        u_scale = Scale(tuple(ones * problem.output_offset), tuple(ones * problem.output_scale))
    a_scale, x_scale = channel_scale(data.inputs), unit_box(problem.box)
    return Model(params, config, problem, a_scale, x_scale, u_scale, unit_box(problem.sensors))


def standardised(model: Model, data: Data) -> Data:
    """The data to train on, in float32. It is scaled first, so that an offset costs no digits."""

    def scaled(scale: Scale, x: np.ndarray | None) -> Array | None:
        if x is None:
            return None
        result = np.empty(x.shape, np.float32)
        for i, row in enumerate(x):  # one at a time, to spare memory
            result[i] = scale.standardise(row)
        return jax.device_put(result)

    return Data(*map(scaled, (model.a_scale, model.x_scale, model.u_scale), data))


def network(model: Model, a: Array) -> Field:
    """Encode a once, and return u as a function of one point. a, x and u are standardised."""
    dtype = model.params["trunk"][0]["w"].dtype
    context = encode(model, a.astype(dtype))
    constrain = model.problem.constrain

    def u(x: Array) -> Array:
        output = decode(model, context, x.astype(dtype))
        if constrain is None:
            return output
        output = model.u_scale.restore(output)  # `constrain` is written in physical units
        output = constrain(output, model.a_scale.restore(a), model.x_scale.restore(x))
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
DIFFUSION = 0.01
REACTION = 0.01
VISCOSITY = 0.01
CONDUCTIVITY = 0.01

# What each `--encoding` puts along each sort of axis, given `--max-cycles` n. The last two are the
# paper's, and differ only in details that its text leaves open.
ENCODINGS: dict[str, Callable[[int], dict]] = {
    "tuned":   lambda n: dict(space=("waves", n),   periodic=("harmonics", n), time=("waves", 1)),
    "paper":   lambda n: dict(space=("vaswani", 1), periodic=("harmonics", 4), time=("vaswani", 1)),
    "aligned": lambda n: dict(space=("vaswani", 1), periodic=("harmonics", 4), time=("vaswani", 1)),
}  # fmt: skip


def derivatives(u: Field, point: Array) -> tuple[Array, list[Array], list[Array]]:
    """u, [∂u/∂x_i] and [∂²u/∂x_i²] at a point. Under `jit`, those left unused cost nothing."""
    point = 1.0 * jnp.asarray(point)  # JAX does not differentiate by whole numbers
    axes = jnp.eye(len(point), dtype=point.dtype)

    def slopes(x: Array) -> tuple[list[Array], Array]:
        value, u_along = jax.linearize(u, x)
        return [u_along(axis) for axis in axes], value

    # Linearising again gives the slopes' own slopes. Of those along axis i, we want the i-th.
    first, slopes_along, value = jax.linearize(slopes, point, has_aux=True)  # aux: value, as it is
    second = [slopes_along(axis)[i] for i, axis in enumerate(axes)]
    return value, first, second


def interpolate(grid: Array, point: Array) -> Array:
    """Linear interpolation between values on an even grid over the unit box.

    Outside the box it repeats the edge's value. Its second derivative is 0 between the nodes.
    """
    index = [x * (n - 1) for x, n in zip(point, grid.shape, strict=True)]
    return map_coordinates(grid, index, order=1, mode="nearest")


def diffusion_reaction(config: Config) -> Problem:
    """A rod that is heated by a source f, and a little by its own temperature. The input is f.

    u_t = D u_xx + k u² + f(x),  with u = 0 at t = 0, x = 0 and x = 1.
    """

    def residual(field: Field, a: Array, point: Array) -> Array:
        u, (_, u_t), (u_xx, _) = derivatives(field, point)
        # The solver takes f to be a spline between the sensors. The residual must see the same f.
        spline = solvers.spline_matrix(100, np.linspace(0, 1, 16 * 99 + 1))  # to a 16× finer grid
        f = interpolate(jnp.dot(spline, a[:, 0]), point[:1])
        return u_t - DIFFUSION * u_xx - REACTION * u**2 - f

    def initial(u: Field, a: Array, point: Array) -> Array:
        return u(point.at[1].set(0))  # a copy of the point, with t = 0

    def boundary(u: Field, a: Array, point: Array) -> Array:
        return u(point.at[0].set(jnp.round(point[0])))  # the nearer end

    along = ENCODINGS[config.encoding](config.max_cycles)
    query = along["space"], along["time"]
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
    """A flow that carries itself along, and so steepens into fronts. The input is u at t = 0.

    u_t + u u_x = ν u_xx,  with u and u_x periodic in x.
    Its exact solution is one head of attention: see examples/cole_hopf.py.
    """

    def residual(field: Field, a: Array, point: Array) -> Array:
        u, (u_x, u_t), (u_xx, _) = derivatives(field, point)
        return u_t + u * u_x - VISCOSITY * u_xx

    def initial(u: Field, a: Array, point: Array) -> Array:
        sensor = jnp.round(100 * point[0])  # the nearest one
        return u(jnp.array([sensor / 100, 0])) - a[sensor.astype(int)]

    def periodic(field: Field, a: Array, point: Array) -> Array:
        ends = jnp.array([[0, point[1]], [1, point[1]]])
        u, (u_x, _), _ = jax.vmap(partial(derivatives, field))(ends)
        return jnp.concatenate([u[1] - u[0], u_x[1] - u_x[0]])

    along = ENCODINGS[config.encoding](config.max_cycles)
    return Problem(
        sensors=unit_grid(101),
        box=UNIT_SQUARE,
        token_encoding=(along["periodic"], along["time"]),
        query_encoding=(along["periodic"], along["time"]),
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
    """The steady temperature of a plate that is heated by a rough source f. The input is f.

    κ (u_xx + u_yy) + f(x, y) = 0,  with u = 0 on the edge.
    """

    def residual(field: Field, a: Array, point: Array) -> Array:
        _, _, (u_xx, u_yy) = derivatives(field, point)
        return CONDUCTIVITY * (u_xx + u_yy) + interpolate(a.reshape(32, 32), point)

    def boundary(u: Field, a: Array, point: Array) -> Array:
        along = point[0]
        side = jnp.floor(4 * point[1]).astype(int)  # one of the four
        return u(jnp.array([[0, along], [1, along], [along, 0], [along, 1]])[side])

    query: Encoding = (ENCODINGS[config.encoding](config.max_cycles)["space"],) * 2
    tokens = query
    if config.encoding in ("paper", "aligned"):  # here the paper encodes a node's number
        tokens = (("index", 32),)
        # That has no derivative, so its physics models encode the query's x and y instead.
        smooth = "octaves" if config.encoding == "aligned" else "cycles"
        query = tokens if config.loss == "data" else ((smooth, config.max_cycles),) * 2
    return Problem(
        sensors=unit_grid(32, 32),
        box=UNIT_SQUARE,
        token_encoding=tokens,
        query_encoding=query,
        residual=residual,
        conditions={"boundary": boundary} if config.boundary == "soft" else {},
        constrain=zero_on_the_edge if config.boundary == "exact" else None,
        readout_norm=config.loss == "data",  # as in the paper
        unit_free=False,
    )


# For each `--pde`: its problem, its random input functions, and its reference solver.
BENCHMARKS: dict[str, tuple[Callable, Callable, Callable]] = {
    "dr":      (diffusion_reaction, solvers.random_smooth_field,
                lambda f: solvers.solve_diffusion_reaction(f, DIFFUSION, REACTION)),
    "burgers": (burgers, solvers.random_periodic_field,
                lambda u0: solvers.solve_burgers(u0, VISCOSITY)),
    "poisson": (poisson, solvers.random_rough_field,
                lambda f: solvers.solve_poisson(f, CONDUCTIVITY)),
}  # fmt: skip


def data_set(pde: str, stream: int, count: int, solved: bool = True) -> Data:
    """Functions from one random stream: 0 is to train on, 1 is held out, and 2 is for tuning."""
    _, random_inputs, solve = BENCHMARKS[pde]
    a = random_inputs(np.random.default_rng(stream), count)
    if not solved:
        return Data(a.reshape(count, -1, 1))
    u = solve(a)
    return Data(a.reshape(count, -1, 1), unit_grid(*u.shape[1:]), u.reshape(count, -1, 1))


class Task(NamedTuple):
    problem: Problem
    train: Data
    test: Data


def problem_for(config: Config) -> Problem:
    if config.pde not in BENCHMARKS:
        raise Refusal(f"{config.pde} is none of {list(BENCHMARKS)}: give `run` its task")
    problem = BENCHMARKS[config.pde][0](config)
    if config.boundary == "exact" and problem.constrain is None:
        raise Refusal("--boundary exact needs a problem that builds it in, as poisson does")
    return problem


def benchmark(config: Config, validation: bool = False) -> Task:
    """One of the paper's problems, with its data. To tune, score on the `validation` functions."""
    problem = problem_for(config)
    data = data_set(config.pde, 0, config.train_functions, solved=config.loss == "data")
    if config.loss == "both":  # all the inputs, and the solutions of the first few
        labelled = data_set(config.pde, 0, min(config.labelled, config.train_functions))
        data = labelled._replace(inputs=data.inputs)
    return Task(problem, data, data_set(config.pde, 2 if validation else 1, 200))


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
    """The residual at the first `count` points, and each condition at the rest, or else at all."""

    def at(mismatch: Mismatch, points: Array) -> Array:  # (P, d) -> (P, equations)
        # A system of PDEs may return a list, which `ravel_pytree` makes into one vector.
        return jax.vmap(lambda point: ravel_pytree(mismatch(u, a, point))[0])(points)

    rest = points[count:] if count < len(points) else points
    terms = {name: at(condition, rest) for name, condition in conditions.items()}
    return {"residual": at(residual, points[:count]), **terms}


def mean_squares(terms: dict[str, Array]) -> dict[str, Array]:
    return {name: jnp.sum(r**2) / len(r) for name, r in terms.items()}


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
    return terms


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


# 9. Training and scoring ----------------------------------------------------------------------
#
# One compiled call takes a *stretch* of several steps. A step's randomness depends only on the
# seed and the step's number, so a run that is stopped and resumed draws the same batches.
#
# The paper's method steps by Adam, which scales each weight's update by the usual size of its
# gradient. *Muon* scales a whole matrix's update instead, so that all of its directions learn at
# the same pace. Our default begins with Muon, and ends with the finish of section 10.

STRETCH = 10  # steps in one call. As the number is fixed, a GPU need not wait for the host.


class State(NamedTuple):
    model: Model
    optimizer: Any  # what it remembers, such as running means ("moments") of the gradients
    step: Any = np.int32(0)


def make_optimizer(peak_rate: float, steps: int, adam: bool = False) -> Any:
    def rate(step: Any) -> Array:  # up over the first 2% of the steps, then down to 0 on a parabola
        done = (step + 0.5) / steps
        return peak_rate * jnp.minimum(done / 0.02, 1) * (1 - done) ** 2

    update = optax.adam(rate) if adam else optax.contrib.muon(rate, beta=0.98)
    return optax.chain(optax.clip_by_global_norm(1.0), update)


def optimizer_for(config: Config, schedule: tuple | None = None) -> Any:
    peak_rate, steps = schedule or (config.learning_rate, config.steps)
    optimizer = make_optimizer(peak_rate, steps, adam=config.optimizer == "adam")
    if jax.default_backend() == "cpu":
        return optimizer
    # Muon's update has a short loop, which is slow on a GPU. `disable_jit` writes its turns out.
    unrolled = jax.disable_jit()(optimizer.update)
    return optax.GradientTransformation(optimizer.init, unrolled)


def first_state(model: Model) -> State:
    return State(model, optimizer_for(model.config).init(model))


def seed_keys(seed: int) -> Array:  # one key for the initial values, and one for the batches
    return jax.random.split(jax.random.key(seed))


def repeat(take_step: Callable, state: State, stop: int) -> tuple[State, dict[str, Array]]:
    """Take `STRETCH` steps, and return each one's loss terms. Those past `stop` change nothing."""

    def unless_done(state: State, _: None) -> tuple[State, dict[str, Array]]:
        after, terms = take_step(state)
        return optax.tree.where(state.step < stop, after, state), terms

    return jax.lax.scan(unless_done, state, length=STRETCH)  # a compiled for loop


@jax.jit
@jax.default_matmul_precision("highest")
def descend(state: State, data: Data, key: Array, stop: int, schedule: tuple) -> tuple[State, dict]:
    """A stretch of gradient descent. The `schedule` is the peak rate, and the steps in all."""

    def take_step(state: State) -> tuple[State, dict[str, Array]]:
        model, moments, step = state
        step_key = jax.random.fold_in(key, step)  # a key for this step alone
        grads, terms = jax.grad(batch_loss, has_aux=True)(model, data, step_key)  # of the total
        updates, moments = optimizer_for(model.config, schedule).update(grads, moments, model)
        return State(optax.apply_updates(model, updates), moments, step + 1), terms

    return repeat(take_step, state, stop)


def descent_steps(config: Config) -> int:
    """Those before the finish. With `--optimizer adam` or `muon`, that is all of them."""
    share = config.finish_share if config.optimizer == "gauss-newton" else 0
    return config.steps - int(share * config.steps)


def train(
    state: State, data: Data, key: Array, pause_every: int = 1000
) -> Iterator[tuple[int, State, dict[str, Array]]]:
    """The training loop. After each stretch it yields the step, the state and each step's losses.

    The paper's method takes only the first branch of the `if`. The others are in section 10.
    """
    config = state.model.config
    switch, judgements = descent_steps(config), judged_steps(config)
    step = int(state.step)
    while step < config.steps:
        next_pause = (step // pause_every + 1) * pause_every  # for a caller who saves the state
        ends = [step + STRETCH, next_pause, switch, *judgements, config.steps]
        stop = min(end for end in ends if end > step)
        if step == switch:
            state = begin_finish(state)

        if step < switch:
            state, losses = descend(state, data, key, stop, (config.learning_rate, switch))
        elif not state.optimizer.given_up:
            state, losses = finish(state, data, key, stop)
        else:
            state, losses = descend_instead(state, data, key, stop)

        if stop in judgements:
            state = judged(state, data, key)
        yield stop, state, {name: each[: stop - step] for name, each in losses.items()}
        step = stop


def relative_errors(predicted: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Each function's score, ‖predicted - reference‖ / ‖reference‖: (N, P, c_u) -> (N, c_u)."""
    predicted, reference = np.asarray(predicted, float), np.asarray(reference, float)
    if predicted.shape != reference.shape:
        raise ValueError(f"cannot score shape {predicted.shape} against {reference.shape}")
    size = np.linalg.norm(reference, axis=1)
    # A reference near zero, as one of few points often is by chance, borrows the mean norm.
    near_zero = size <= size.mean(axis=0) * max(0.05, 1 / reference.shape[1])
    size = np.where(near_zero, size.mean(axis=0), size)
    return np.linalg.norm(predicted - reference, axis=1) / np.where(size > 0, size, 1)


# ==============================================================================================
# The paper's method ends here. To see how the command runs it, skip to section 11.
# ==============================================================================================


# 10. Our addition: a Gauss–Newton finish ------------------------------------------------------
#
# Gradient descent crawls once the error is small. But a batch's loss is a sum of n squares, ‖r‖²,
# and near the weights w, r is nearly linear:  r(w - φ) ≈ r - J φ.  So solve J φ = r. With far
# fewer mismatches than weights, that takes only an n × n system. Of its many solutions, take the
# one nearest to the last step's, which then remembers earlier batches too (SPRING: Goldshlager,
# Abrahamsen and Lin 2024). From a random start this does poorly, so Muon comes first. With a
# momentum μ, a rate η and a small diagonal damping Λ:
#
#     φ <- μ φ + Jᵀ (J Jᵀ + Λ)⁻¹ (r - μ J φ),    w <- w - η φ


def linearise(
    params: Any, mismatch: Callable, functions: Any, points: Array, in_turn: bool = False
) -> tuple[Array, Array]:
    """r (n,) and J (n, weights) of `mismatch(params, function, point)`, with points (N, P, ...)."""
    w, unravel = ravel_pytree(params)
    n = points.shape[0] * points.shape[1]
    row = jax.value_and_grad(lambda w, *where: mismatch(unravel(w), *where) / n**0.5)
    one_function = jax.vmap(partial(row, w), in_axes=(None, 0))  # which is encoded only once
    if in_turn:  # for functions so costly that two would not fit in the cache
        r, jacobian = jax.lax.map(lambda each: one_function(*each), (functions, points))
    else:
        r, jacobian = jax.vmap(one_function)(functions, points)
    return r.ravel(), jacobian.reshape(n, -1)


def gauss_newton(jacobian: Array, r: Array, guess: Array, damping: float) -> Array:
    """The φ near `guess` that nearly solves J φ = r; or 0, if float32 cannot factorise J Jᵀ."""
    columns = jnp.ones_like(r) @ jacobian**2  # as a product, these sums are faster on a CPU
    scale = (columns / columns.mean() + 1e-3) ** -0.25  # a weight with little effect moves further
    scaled = jacobian * scale
    kernel = scaled @ scaled.T
    diagonal = jnp.diag(kernel)  # a large row has large rounding errors, so it is damped more
    kernel += jnp.diag(damping * (diagonal + diagonal.mean()) / 2)
    phi = guess + scale * (cho_solve(cho_factor(kernel), r - jacobian @ guess) @ scaled)
    return jnp.where(jnp.isfinite(phi).all(), phi, 0)


def gauss_newton_step(
    params: Any, phi: Any, terms: Sequence, rate: Any, momentum: float, damping: float
) -> tuple[Any, Any, list[Array]]:
    """New weights, φ, and each term's loss. A term is its weight, then `linearise`'s arguments."""
    losses, rs, jacobians = [], [], []
    for term_weight, *term in terms:
        r, jacobian = linearise(params, *term)
        losses.append(jnp.sum(r**2))
        rs.append(term_weight**0.5 * r)
        jacobians.append(term_weight**0.5 * jacobian)
    guess = momentum * ravel_pytree(phi)[0]
    phi = gauss_newton(jnp.vstack(jacobians), jnp.hstack(rs), guess, damping)
    rate = jnp.minimum(rate, 0.3 / jnp.linalg.norm(phi))  # r is linear only over a short way
    w, unravel = ravel_pytree(params)
    return unravel(w - rate * phi), unravel(phi), losses


# So far, any least-squares fit would do. The rest suits the step to our models, and guards it.
CANDIDATES = 4  # points drawn for each that is kept
MANY_SENSORS = 256  # past this, a pass through the tokens costs more than all else in a step


def movable(model: Model) -> Params:
    """The weights to finish. For the rest, each row of J would cost a pass through every token."""
    fixed = ["embed", "token_ffn"]
    if "embed" in model.params and len(model.problem.sensors) > MANY_SENSORS:
        fixed.append("branch")  # variant 4's: with so many weights, it blows up on a few functions
    return {name: part for name, part in model.params.items() if name not in fixed}


def picked(mismatch: Callable, functions: Array, key: Array, count: int) -> Array:
    """`count` points for each function, which are likelier where the mismatch is large."""
    points_key, luck_key = jax.random.split(key)
    points = jax.random.split(points_key, (len(functions), CANDIDATES * count))
    size = jnp.abs(jax.vmap(jax.vmap(mismatch, in_axes=(None, 0)))(functions, points))
    luck = jax.random.gumbel(luck_key, size.shape)  # added to log chances, it draws by them
    _, kept = jax.lax.top_k(jnp.log(size + 0.3 * size.mean()) + luck, count)
    return points[jnp.arange(len(functions))[:, None], kept]


class Finish(NamedTuple):  # what the optimiser remembers from here on
    moments: Any  # Muon's, in case it must take over
    phi: Params
    best: Model
    gain: Any = np.float32(1)  # by which `best` has lowered the held-back loss
    setbacks: Any = np.int32(0)  # each halves the rate, and damps ten times more
    unsolved: Any = np.int32(0)  # steps whose system could not be factorised
    given_up: Any = np.int32(0)  # the step from which Muon has taken over
    plain_gain: Any = np.float32(1)  # as `gain`, but of the plain mean


def begin_finish(state: State) -> State:
    phi = optax.tree.zeros_like(movable(state.model))
    return state._replace(optimizer=Finish(state.optimizer, phi, state.model))


def first_held_back(data: Data) -> int:  # the last twentieth of the functions judge the finish
    return len(data.inputs) * 19 // 20


def is_zero(phi: Params) -> Array:  # which is how `gauss_newton` reports a failure
    numbers, _ = ravel_pytree(phi)
    return jnp.all(numbers == 0)


def finishing_step(state: State, data: Data, key: Array) -> tuple[State, dict[str, Array]]:
    model, memory, step = state
    config, problem, params = model.config, model.problem, movable(model)
    many = len(problem.sensors) > MANY_SENSORS
    in_turn = many and "self" in params

    def mismatch(name: str, params: Params, i: Array, key: Array) -> Array:  # a key is a point
        trial = replace(model, params=model.params | params)
        r = mismatches(trial, data, i, key, 1)[name].ravel()
        # Several channels make one row: summed with random signs, their squares add, on average.
        signs = jax.random.rademacher(jax.random.fold_in(key, 1), r.shape) if r.size > 1 else 1
        return jnp.sum(signs * r)

    names = list(jax.eval_shape(batch_loss, model, data, key)[1])
    *keys, functions_key = jax.random.split(jax.random.fold_in(key, step), len(names) + 1)
    drawn = jax.random.choice(functions_key, first_held_back(data) or 1, (config.finish_functions,))
    terms = []
    for name, term_key in zip(names, keys, strict=True):
        count = max(1, config.finish_points // (4 if name in problem.conditions else 1))
        points = jax.random.split(term_key, (len(drawn), count))
        if name == "data" and not many:
            points = picked(partial(mismatch, name, params), drawn, term_key, count)
        terms.append((weight(model, name), partial(mismatch, name), drawn, points, in_turn))

    rate = config.finish_rate * (config.steps - step) / (config.steps - descent_steps(config))
    rate, damping = rate / 2.0**memory.setbacks, config.damping * 10.0**memory.setbacks
    params, phi, losses = gauss_newton_step(
        params, memory.phi, terms, rate, config.finish_momentum, damping
    )
    unsolved = jnp.where(is_zero(phi), memory.unsolved + 1, memory.unsolved)
    memory = memory._replace(phi=phi, unsolved=unsolved)
    state = State(replace(model, params=model.params | params), memory, step + 1)
    return state, dict(zip(names, losses, strict=True))


@jax.jit
@jax.default_matmul_precision("highest")
def finish(state: State, data: Data, key: Array, stop: int) -> tuple[State, dict[str, Array]]:
    return repeat(partial(finishing_step, data=data, key=key), state, stop)


# The finish may blow up, or fit noise, or find nothing left to gain. So it is judged as it goes.


@jax.jit
@jax.default_matmul_precision("highest")
def held_back_loss(model: Model, data: Data, key: Array) -> tuple[Array, Array]:
    """Over single functions: a geometric mean, which no odd one decides, and the plain mean."""
    model = replace(model, config=replace(model.config, functions=1))
    loss = partial(batch_loss, model, data, first=first_held_back(data))
    losses, _ = jax.lax.map(loss, jax.random.split(key, 96), batch_size=4)
    return jnp.exp(jnp.log(losses).mean()), losses.mean()


def judged_steps(config: Config) -> list[int]:  # after each tenth of the finish
    switch = descent_steps(config)
    return sorted({switch + (config.steps - switch) * i // 10 for i in range(11)} - {switch})


def judged(state: State, data: Data, key: Array) -> State:
    """Keep the best model, go back to it after a bad stretch, and give up if little is gained."""
    model, memory, step = state
    loss, plain = held_back_loss(model, data, key)
    lowest, plain_of_best = held_back_loss(memory.best, data, key)
    plain_gain = memory.plain_gain * plain_of_best / plain
    if plain_gain < 0.5:  # it is ruining a few points or functions, perhaps to please the rest
        loss = jnp.inf
    if loss < lowest:
        memory = memory._replace(best=model, gain=memory.gain * lowest / loss)
        memory = memory._replace(plain_gain=plain_gain)
    switch, steps = descent_steps(model.config), model.config.steps
    if step == steps:  # the last model has averaged out most noise, so it wins a near tie
        return State(model if loss < min(1.5, memory.gain) * lowest else memory.best, memory, step)
    if memory.given_up:
        return State(model, memory, step)
    if not loss < 4 * lowest or is_zero(memory.phi):  # far worse, NaN, or stuck
        phi = optax.tree.zeros_like(memory.phi)
        model, memory = memory.best, memory._replace(phi=phi, setbacks=memory.setbacks + 1)
    if memory.setbacks > 3 or (step - switch >= 0.3 * (steps - switch) and memory.gain < 2):
        moments = optimizer_for(model.config).init(model)
        model, memory = memory.best, memory._replace(moments=moments, given_up=step)
    return State(model, memory, step)


def descend_instead(state: State, data: Data, key: Array, stop: int) -> tuple[State, dict]:
    """Muon starts afresh, more gently. It takes three stretches in place of each finishing step."""
    model, memory, step = state
    given_up, count = int(memory.given_up), stop - int(step)
    done = 3 * STRETCH * (int(step) - given_up)
    total = 3 * STRETCH * (model.config.steps - given_up)
    key, schedule = jax.random.fold_in(key, total), (model.config.learning_rate / 3, total)

    muon, stretches = State(model, memory.moments, np.int32(done)), []
    for _ in range(3 * count):
        muon, terms = descend(muon, data, key, total, schedule)
        stretches.append(terms)

    losses = {}  # for each finishing step, the mean over the steps that replaced it
    for name in terms:
        losses[name] = np.reshape([each[name] for each in stretches], (count, -1)).mean(axis=1)
    return State(muon.model, memory._replace(moments=muon.optimizer), np.int32(stop)), losses


# 11. Presets, and the command -----------------------------------------------------------------
#
# A *preset* is a named set of values for `Config`. "cpu" is our default, sized for minutes on two
# cores. "paper" is the paper's method, sized for a GPU, and "paper-small" the same for a CPU. Each
# line below gives only what differs from `Config`, or from the lines before it. None depends on
# the variant, because the variants are to be compared on equal terms.

PAPER: dict[str, Any] = dict(  # its method, at any size
    layers=6, encoding="aligned", placement="both", init="balanced", optimizer="adam"
)
PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {},
    "paper-small": dict(PAPER, width=64, learning_rate=2e-3, functions=16, points=64, steps=20_000),
    "paper": dict(PAPER, width=128, learning_rate=1e-3, functions=64, points=128, steps=100_000),
}
FINISH_BUDGETS: dict[tuple, dict[str, Any]] = {  # the cpu preset, with its Gauss–Newton finish
    ("cpu", "dr", "physics"): dict(heads=2, points=16, steps=3500, learning_rate=4e-3,
                                   finish_share=0.16, finish_functions=32, finish_points=8,
                                   finish_rate=0.3, finish_momentum=0.97),
    ("cpu", "burgers"): dict(max_cycles=1, train_functions=2000),
    ("cpu", "burgers", "data"): dict(heads=8, steps=2500, learning_rate=8e-3, finish_share=0.28,
                                     finish_functions=96, damping=2e-5),
    ("cpu", "burgers", "physics"): dict(points=16, steps=4400, learning_rate=5e-3,
                                        condition_weight=10.0, finish_share=0.32, damping=2e-4,
                                        finish_functions=48, finish_points=8, finish_rate=0.3),
    ("cpu", "poisson"): dict(layers=3, max_cycles=1, finish_rate=0.3),
    ("cpu", "poisson", "data"): dict(heads=8, functions=6, points=12, steps=2400,
                                     finish_functions=48, finish_points=8, finish_momentum=0.97,
                                     damping=1e-5),
    ("cpu", "poisson", "physics"): dict(functions=4, points=16, steps=5000, learning_rate=5e-3,
                                        finish_share=0.4, finish_functions=32, finish_points=8,
                                        finish_momentum=0.97, damping=2e-4, boundary="exact"),
}  # fmt: skip
BUDGETS: dict[tuple, dict[str, Any]] = {  # otherwise
    ("cpu",): dict(layers=3, heads=2, max_cycles=3, points=48, steps=22_000, learning_rate=4e-3),
    ("cpu", "dr", "physics"): dict(max_cycles=2, points=16, steps=60_000),
    ("cpu", "burgers"): dict(heads=4, max_cycles=2, train_functions=2000, learning_rate=5e-3),
    ("cpu", "burgers", "data"): dict(steps=18_000),
    ("cpu", "burgers", "physics"): dict(points=16, steps=36_000, condition_weight=10.0),
    ("cpu", "poisson"): dict(functions=2, learning_rate=5e-3),
    ("cpu", "poisson", "data"): dict(points=192, steps=10_000),
    ("cpu", "poisson", "physics"): dict(heads=4, max_cycles=1, steps=11_000),
    ("paper-small", "dr", "physics"): dict(points=32),
    ("paper-small", "burgers"): dict(train_functions=2000),
    ("paper-small", "burgers", "physics"): dict(points=32),
    ("paper-small", "poisson"): dict(functions=4, steps=10_000),
    ("paper-small", "poisson", "physics"): dict(points=32, max_cycles=16),
    ("paper", "burgers"): dict(train_functions=2000),
    ("paper", "poisson"): dict(functions=32, points=256),
    ("paper", "poisson", "physics"): dict(max_cycles=16),
}


def configure(**given: Any) -> Config:
    """A `Config` with the given settings, and the preset's for the rest."""
    defaults = asdict(Config())
    for name in given.keys() - defaults.keys():
        raise Refusal(f"no setting is called {name}; choose from {', '.join(defaults)}")
    for name, known in ("pde", BENCHMARKS), ("preset", PRESETS):
        if given.get(name, defaults[name]) not in known:
            raise Refusal(f"{flag(name)} must be one of {tuple(known)}, not {given[name]!r}")

    asked = defaults | PRESETS[given.get("preset", "cpu")] | given
    cell = asked["preset"], asked["pde"], "data" if asked["loss"] == "data" else "physics"
    with_finish = (asked["preset"], asked["optimizer"]) == ("cpu", "gauss-newton")
    values = defaults | PRESETS[asked["preset"]]
    for key in cell[:1], cell[:2], cell:
        values |= (FINISH_BUDGETS if with_finish else BUDGETS).get(key, {})
    if isinstance(width := (values | given)["width"], Integral):
        values["heads"] = math.gcd(values["heads"], int(width))  # so that they divide a given width
    filled = {name: value for name, value in values.items() if name not in given}
    return Config(**filled, **given, from_preset=filled)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_config(config: Config) -> None:
    for each in fields(config):
        value = getattr(config, each.name)
        choices = tuple(ENCODINGS) if each.name == "encoding" else each.metadata["choices"]
        if choices and value not in choices:
            raise Refusal(f"{flag(each.name)} must be one of {choices}, not {value!r}")
        if each.type is int and not (isinstance(value, Integral) and int(value) > 0):
            raise Refusal(f"{flag(each.name)} must be a positive whole number, not {value!r}")
        if each.type is float and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise Refusal(f"{flag(each.name)} must be a positive number, not {value!r}")
    if config.finish_share > 1 or config.finish_momentum >= 1:
        raise Refusal("--finish-share must be at most 1, and --finish-momentum below 1")
    if config.width % config.heads:
        raise Refusal(f"--heads {config.heads} must divide --width {config.width}")
    if config.depth > 1 and not VARIANTS[config.variant].cross_attention:
        raise Refusal(f"variant {config.variant} has no cross-attention: leave --depth at 1")


def init_params(key: Array, config: Config, problem: Problem) -> Params:
    """`--init balanced` rescales the plain values, for deep MLPs and for the paper's encodings."""
    params = init_variant(key, config, problem)
    if config.init == "plain":
        return params
    for layer in params["trunk"][1:-1] + params.get("branch", [])[1:-1]:
        layer["w"] *= 1.5  # makes up for what each GELU takes
    params["trunk"][-1]["w"] *= 0.3  # so that γ, which the keys share, leads the query
    if "embed" not in params:
        return params

    # Over [0, 1], the Transformer's γ is a large constant and a faint slope. Let the biases cancel
    # the constant, make the readings fainter still, and have the token network amplify both.
    sensors = jnp.asarray(unit_box(problem.sensors).standardise(problem.sensors))
    at_sensor = partial(gamma_at, width=config.width, encoding=problem.token_encoding)
    gamma = jax.vmap(at_sensor)(sensors)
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

    at_point = partial(gamma_at, width=config.width, encoding=problem.query_encoding)
    points = jnp.array(np.random.default_rng(0).random((1024, problem.box.shape[1])))
    params["trunk"][-1]["b"] -= jax.vmap(at_point)(points).mean(axis=0)
    params["cross"][0]["v"] *= 3  # since the readings are faint
    if config.loss != "data":
        # A wave's second derivative grows as ω². Unless the fast ones start faint, they swamp
        # the residual, and the quickest way down is to u = 0.
        curvature = jnp.abs(jax.vmap(jax.hessian(at_point))(points)).max(axis=(0, 2, 3))
        params["cross"][0]["q"] *= jnp.minimum(1, 20 / curvature)[:, None]
    return params


@solvers.one_lapack_thread()
def run_alone(config: Config, seed: int, task: Task) -> float:
    """A whole run with nothing but this file and solvers.py: train, score, and print."""
    problem, training, held_out = task
    init_key, key = seed_keys(seed)
    model = new_model(init_params(init_key, config, problem), config, problem, training)

    begun = shown = time.perf_counter()
    for step, state, losses in train(first_state(model), standardised(model, training), key):
        model = state.model
        if time.perf_counter() - shown > 3 or step == config.steps:
            shown = time.perf_counter()
            terms = "  ".join(f"{name} loss {each.mean():.2e}" for name, each in losses.items())
            print(f"step {step:>6}/{config.steps}  {terms}", flush=True)
            if step <= descent_steps(config) and not np.isfinite(ravel_pytree(losses)[0]).all():
                sys.exit(f"error: the loss is not finite by step {step}: lower --learning-rate")
    seconds = time.perf_counter() - begun

    predicted = np.array([apply(model, a, held_out.points) for a in held_out.inputs])
    error = relative_errors(predicted, held_out.values).mean()
    count = sum(weights.size for weights in jax.tree.leaves(model.params))
    print(f"seed {seed}: {count:,} parameters, relative L2 error {error:.2e}, {seconds:.0f} s")
    if isinstance(state.optimizer, Finish) and state.optimizer.given_up:
        print(f"the finish did not help, so Muon took over at step {state.optimizer.given_up}")
    return error


def command_alone(seeds: Sequence[int], **given: Any) -> None:
    """The command, when deeponet_support/ is missing."""
    for name in given.keys() & {"out", "start", "checkpoint_every"}:
        raise Refusal(f"{flag(name)} needs the folder deeponet_support/ beside this file")
    config = configure(**given)
    task = benchmark(config)
    with_physics = config.loss != "data"
    if task.problem.inputs_are == "parameters" or (task.problem.unit_free and with_physics):
        raise Refusal("a problem with unit_free or parameters needs the folder deeponet_support/")
    print(f"device: {jax.devices()[0].device_kind}\nsettings: {config}", flush=True)
    if VARIANTS[config.variant].self_attention and len(task.problem.sensors) > MANY_SENSORS:
        print("this run will be slow: deeponet_support/ has a shortcut for so many sensors")
    errors = [run_alone(config, seed, task) for seed in seeds]
    if len(seeds) > 1:
        print(f"mean over seeds: relative L2 error {np.mean(errors):.2e}")


# With the folder deeponet_support/ beside this file, a run is also checked, saved, resumed and
# drawn. That package never imports this file. It is handed the definitions above as they now are,
# so a copy that you have edited or renamed trains its own code.


def support() -> "Support":
    from deeponet_support.api import Support

    return Support(globals())


def run(
    config: Config,
    seed: int = 0,
    task: Task | None = None,
    checkpoint: str | Path | None = None,
    checkpoint_every: int = 1000,
    start: Model | None = None,
) -> tuple[Model, dict[str, Any]]:
    """Train and score a new model, or `start`. Given a `checkpoint`, resume from and save to it."""
    return support().run(config, seed, task, checkpoint, checkpoint_every, start)


def run_seeds(
    config: Config,
    seeds: Sequence[int] = (0,),
    out: str | Path | None = None,
    task: Task | None = None,
    checkpoint_every: int = 1000,
    start: Model | None = None,
    notes: Mapping[str, Any] | None = None,  # to keep with the model, as JSON
) -> dict[str, Any]:
    """What the command line does: `run` each unfinished seed, and keep its files in `out`."""
    return support().run_seeds(config, seeds, out, task, checkpoint_every, start, notes)


def load(path: str | Path, problem: Problem | None = None) -> Model:
    """The model in a checkpoint. A problem of your own brings back its residual and `constrain`."""
    return support().load(path, problem)


def with_sensors(model: Model, sensors: Any, extrapolate: bool = False) -> Model:
    """The same model, for readings taken at other positions. Tokens allow that; a branch cannot."""
    return support().with_sensors(model, sensors, extrapolate)


def predict(
    model: Model, inputs: Any, points: Any, sensors: Any = None, extrapolate: bool = False
) -> np.ndarray:
    """(N, m, c_a), (P, d) or (N, P, d) -> (N, P, c_u). Single channels may go without an axis."""
    return support().predict(model, inputs, points, sensors, extrapolate)


def draw(model: Model, result: dict[str, Any]) -> Any:
    """A matplotlib figure of the first held-out function (its first channel), and of the loss."""
    return support().draw(model, result)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # one line, without the list of all flags
        self.exit(2, f"error: {message} (see --help)\n")


def make_parser(about: str, without: Sequence[str] = ()) -> Parser:
    """A flag for each setting. Those that are not given stay absent, for the preset to fill in."""
    parser = Parser(description=about, argument_default=argparse.SUPPRESS)
    parser.epilog = "Defaults: dr, variant 2, data, depth 1; the rest from the cpu preset."
    tables: dict[str, Any] = {"pde": BENCHMARKS, "preset": PRESETS, "encoding": ENCODINGS}
    add = parser.add_argument
    for each in fields(Config):
        choices = tables.get(each.name, each.metadata["choices"])
        if each.name not in without:
            add(flag(each.name), type=each.type, choices=choices, help=each.metadata["help"])
    add("--seeds", type=int, nargs="+", default=[0], help="one run for each (default: 0)")
    add("--out", type=Path, help="folder for the results (default: under runs/)")
    add("--checkpoint-every", type=int, help="steps between saves (default: 1000)")
    add("--start", type=Path, metavar="CHECKPOINT", help="train this model further")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    given = vars(make_parser("Train and score one DeepONet variant on one PDE.").parse_args(argv))
    if find_spec("deeponet_support"):
        return support().command(**given)
    try:
        command_alone(**given)
    except Refusal as refusal:  # any other error is a bug, and keeps its traceback
        print(f"error: {refusal}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
