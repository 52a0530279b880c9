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

Sections 1 to 5 build the five variants, and section 6 trains two of them. Sections 7 to 9 are the
rest of the paper, whose equations are marked "Eq.". Section 10 is our optimiser, 11 the command.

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
from dataclasses import InitVar, asdict, dataclass, field, fields
from functools import partial
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.ndimage import map_coordinates

import solvers
from solvers import InputError, unit_grid

# 1. The classical DeepONet --------------------------------------------------------------------
#
#     u(x) = ⟨b(a), τ(x)⟩ + bias
#
# The *trunk* τ turns a point into the values of p basis functions. The *branch* b turns the m
# readings into their p coefficients. Both are multilayer perceptrons (MLPs). Here and below,
# parameters are plain dicts of arrays, and each `init_*` makes them for the function after it.

type Params = dict[str, Any]


def init_weights(key: Array, n_in: int, n_out: int) -> Array:
    """Variance 1 / n_in, so that a layer's output is about as large as its input."""
    return jax.random.normal(key, (n_in, n_out)) / n_in**0.5


def init_mlp(key: Array, sizes: Sequence[int], gain: float = 1.0) -> list[Params]:
    bias_key, *keys = jax.random.split(key, len(sizes))
    weights = [init_weights(key, sizes[i], sizes[i + 1]) for i, key in enumerate(keys)]
    first, *rest = [{"w": w, "b": jnp.zeros(w.shape[1])} for w in weights]
    # With zero biases, every unit of the first layer would bend at the same place, the origin.
    # Random ones spread the bends over the inputs' range, and a gain makes them sharper.
    bias = jax.random.normal(bias_key, (sizes[1],)) / sizes[0] ** 0.5
    return [{"w": gain * first["w"], "b": gain * bias}, *rest]


def mlp(layers: list[Params], x: Array, activation: Callable = jax.nn.gelu) -> Array:
    """Affine layers on the last axis, with an activation between them. GELU is a smooth ReLU."""
    for layer in layers[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def init_trunk(key: Array, d: int, width: int, layers: int) -> list[Params]:
    return init_mlp(key, [d] + [width] * layers, gain=2)


def trunk(
    layers: list[Params], x: Array, activation: Callable = jax.nn.gelu, centred: bool = True
) -> Array:
    """τ: (d,) in the unit box -> (p,). A centred trunk first moves x to [-1, 1]."""
    if x.shape != layers[0]["w"].shape[:1]:
        raise ValueError(f"a model takes one point, not shape {x.shape}: use jax.vmap for many")
    return mlp(layers, 2 * x - 1 if centred else x, activation)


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
# source it is tiny, and only the training falls short. Attention lets a point choose its sensors:
#
#     Attn(Q, K, V) = softmax(Q Kᵀ / √d_k) V                                                (Eq. 4)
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
    qs, ks, vs = (jnp.split(x, heads, axis=1) for x in (q, k, v))
    return jnp.hstack([(head or one_head)(qs[i], ks[i], vs[i]) for i in range(heads)])


# 3. Positional encodings and tokens -----------------------------------------------------------
#
# Keys and values are made from *tokens*, one vector for each sensor. Attention ignores their
# order, so each token and each query is told where it is, by adding a fixed vector
# γ(x) = (sin ω₁x, sin ω₂x, ..., cos ω₁x, cos ω₂x, ...).  Since γ(x)·γ(x') = Σ cos ω(x - x'),
# the dot product of two such vectors measures their closeness.

# An encoding has a (kind, number) for each coordinate, which chooses its ω. To begin with, you
# need only "waves": (("waves", 3), ("waves", 1)) has up to 3 cycles in x, and up to 1 in t.
type Encoding = tuple[tuple[str, float], ...]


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


def positional_encoding(x: Array, width: int, encoding: Encoding, summed: bool = False) -> Array:
    """γ(x): (d,) in the unit box -> (width,). Each coordinate has its own group of channels."""
    # If `summed`, each has all the channels instead, and they are added: γ(x) + γ(t).
    count = width // 2 if summed else width // (2 * len(encoding))
    if count == 0:
        raise ValueError(f"the width must be at least {2 * len(encoding)} to hold this encoding")
    groups = []
    for coordinate, (kind, number) in zip(x, encoding, strict=False):  # no t? Its group stays 0
        angles = coordinate * frequencies(kind, number, count)
        groups.append(jnp.hstack([jnp.sin(angles), jnp.cos(angles)]))
    gamma = jnp.array(groups).sum(axis=0) if summed else jnp.hstack(groups)
    return jnp.pad(gamma, (0, width - len(gamma)))


def init_tokens(embed_key: Array, ffn_key: Array, c_a: int, width: int) -> Params:
    embed = init_mlp(embed_key, [c_a, width])
    return {"embed": embed, "token_ffn": init_mlp(ffn_key, [width, width, width])}


def tokenise(params: Params, a: Array, gamma: Any, extra: Any = 0.0) -> Array:
    """(m, c_a) readings, and γ at their sensors -> (m, p). Variant 4 will have an `extra`."""
    embedded = mlp(params["embed"], a) + extra  # each reading, lifted to p numbers
    return mlp(params["token_ffn"], embedded) + gamma  # FFN: a feed-forward network, or MLP


# 4. Cross-attention and self-attention --------------------------------------------------------
#
#     Q = (τ(x) + γ(x)) W_Q,    z = Q + Attn(Q, B W_K, B W_V)                          (Eq. 5)
#
# The point asks, and the tokens B answer: that is *cross*-attention. A *block* is its three
# learned p × p matrices W. The *read-out*, the paper's Projector, then gives u(x) = MLP(LN(z)),
# where LN normalises a vector. Each further block works on what has been read, and asks again:
#
#     z <- z + FFN(LN(z)),    z <- z + Attn(LN(z) W_Q, B W_K, B W_V)                   (Eq. 9)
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
    # which are those near its own position: a good first guess for a PDE. Both start small, so
    # that no sensor is ignored. W_V starts large, since a mean over many values is small.
    random_keys = jax.random.split(key)  # these have nothing to do with attention's keys
    w_q = init_weights(random_keys[0], width, width) / 2
    w_v = 3 * init_weights(random_keys[1], width, width)
    return {"q": w_q, "k": w_q.copy(), "v": w_v, "norm": init_layer_norm(width)}


def init_cross_attention(keys: Array, width: int) -> list[Params]:  # one for each random key
    first, *further = [init_block(key, width) for key in keys]
    del first["norm"]  # it takes its query as it comes
    for block, key in zip(further, keys[1:], strict=True):
        block["ffn"] = init_mlp(jax.random.fold_in(key, 2), [width, width, width])
        block["ffn_norm"] = init_layer_norm(width)
        block["ffn"][-1]["w"] /= 10  # these blocks start by changing little
        block["v"] /= 10
    return [first, *further]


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
            z = z + mlp(block["ffn"], layer_norm(block["ffn_norm"], z))
            q = layer_norm(block["norm"], z) @ block["q"]
        z = z + attention(q[None], k, v, heads, head)[0]  # n = 1 query
    return z


def init_read_out(key: Array, width: int, c_u: int, norm: bool = True) -> Params:
    params: Params = {"readout_norm": init_layer_norm(width)} if norm else {}
    return params | {"readout": init_mlp(key, [width, width, c_u])}


def read_out(params: Params, z: Array) -> Array:  # (p,) -> (c_u,)
    if "readout_norm" in params:
        z = layer_norm(params["readout_norm"], z)
    return mlp(params["readout"], z)


def self_attention(block: Params, tokens: Array, heads: int, head: Callable | None = None) -> Array:
    """Each token reads all the others:  B <- LN(B + Attn(B W_Q, B W_K, B W_V))        (Eq. 6)"""
    q, k, v = tokens @ block["q"], tokens @ block["k"], tokens @ block["v"]
    if len(tokens) > 256 and jax.default_backend() == "cpu":  # m² scores would not fit its cache
        head = partial(in_chunks, head or one_head)
    return layer_norm(block["norm"], tokens + attention(q, k, v, heads, head))


def in_chunks(head: Callable, q: Array, k: Array, v: Array) -> Array:
    """`head`, 128 queries at a time. `checkpoint` makes `grad` recompute scores, not store them."""
    chunks = jnp.resize(q, (math.ceil(len(q) / 128), 128, q.shape[1]))  # repeats fill the last one
    results = jax.lax.map(jax.checkpoint(lambda chunk: head(chunk, k, v)), chunks)
    return jnp.vstack(results)[: len(q)]


# 5. The five variants (Figure 1) --------------------------------------------------------------
#
# A token knows only one reading, but what a reading means may depend on all the others: a wave
# travels faster when the flow around it does. Variant 4 therefore adds the branch's summary of a
# to each token, and variant 5 lets the tokens read each other. Variant 3 does that too, but keeps
# the dot product. A table says which parameters a variant has, and those say which parts run.
# A model comes in two halves: `encode` runs once for each function, `decode` once for each point.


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


def init_variant(
    key: Array, parts: Parts, m: int, d: int, width: int, layers: int = 3, depth: int = 1,
    c_a: int = 1, c_u: int = 1, readout_norm: bool = True,
) -> Params:  # fmt: skip
    keys = jax.random.split(key, 5 + depth)
    params = init_deeponet(keys[0], m, d, width, layers, c_a, c_u)
    if not parts.branch:
        del params["branch"]
    if parts.tokens:
        params |= init_tokens(keys[1], keys[2], c_a, width)
    if parts.self_attention:
        params["self"] = init_block(keys[3], width)
    if parts.cross_attention:
        del params["bias"]  # that was the dot product's
        params |= init_read_out(keys[4], width, c_u, readout_norm)
        params["cross"] = init_cross_attention(keys[5:], width)
    return params


def encode(
    params: Params, a: Array, sensors: Array, gamma: Callable, heads: int,
    activation: Callable = jax.nn.gelu,  # of the branch
    placement: str = "after",  # γ is added "before" the tokens' FFN, "after" it, or "both"
    head: Callable | None = None,  # in place of `one_head`
    quadrature: Array | None = None,  # (m,): weights for the mean over the sensors
) -> Any:  # fmt: skip
    """(m, c_a) readings -> all that `decode` needs: a p-vector, or each block's keys and values."""
    b = mlp(params["branch"], a.ravel(), activation) if "branch" in params else 0.0
    if "embed" not in params:  # variant 1 has no tokens
        return b
    if a.shape[:-1] != (len(sensors),):
        raise ValueError(f"a model takes one function at {len(sensors)} sensors: use jax.vmap")
    positions = jax.vmap(gamma)(sensors)
    before = 0.0 if placement == "after" else positions
    after = 0.0 if placement == "before" else positions
    tokens = tokenise(params, a, after, extra=before + b)  # b is 0, except in variant 4
    if "self" in params:
        tokens = self_attention(params["self"], tokens, heads, head)
    if "cross" in params:
        return keys_and_values(params["cross"], tokens)
    return jnp.average(tokens, axis=0, weights=quadrature)  # variant 3: the mean token


def decode(
    params: Params, context: Any, x: Array, gamma: Callable, heads: int,
    activation: Callable = jax.nn.gelu, centred: bool = True, head: Callable | None = None,
) -> Array:  # fmt: skip
    """`encode`'s result, and a point of the unit box, (d,) -> the output there, (c_u,)."""
    tau = trunk(params["trunk"], x, activation, centred)
    if "cross" not in params:
        return dot_product(context, tau, params["bias"])
    z = cross_attention(params["cross"], tau + gamma(x), context, heads, head)
    return read_out(params, z)


def init_attention_deeponet(
    key: Array, d: int, width: int, depth: int = 1, c_a: int = 1, c_u: int = 1
) -> Params:
    """Variant 2. It has no branch, so m does not matter."""
    return init_variant(key, VARIANTS[2], m=1, d=d, width=width, depth=depth, c_a=c_a, c_u=c_u)


def attention_deeponet(
    params: Params, a: Array, x: Array, sensors: Array, heads: int = 2, encoding: Any = None
) -> Array:
    """Any variant, whole: (m, c_a) readings at (m, ·) sensors, and a point (d,) -> (c_u,)."""
    encoding = encoding or (("waves", 3),) * max(x.shape[-1], sensors.shape[1])
    gamma = partial(positional_encoding, width=len(params["trunk"][-1]["b"]), encoding=encoding)
    return decode(params, encode(params, a, sensors, gamma, heads), x, gamma, heads)


# 6. Training, and a first run -----------------------------------------------------------------
#
# A *loss* draws a random batch from the data, and says how wrong the model is on it, as a dict of
# named terms. Each step moves the parameters against the gradient of their sum. An *optimiser*
# says how far: Adam, for one, scales each weight's update by the usual size of its gradient.
# A batch depends only on the key and the step's number, so a resumed run draws the same batches.

type Loss = Callable[[Any, Any, Array], dict[str, Array]]  # (params, data, key) -> its terms


class State(NamedTuple):
    params: Any
    opt_state: Any  # what the optimiser remembers, such as running means of the gradients
    step: Any = 0


def make_train_chunk(loss: Loss, optimizer: Any, weights: Mapping[str, float] = {}) -> Any:
    def train_step(state: State, data: Any, key: Array) -> tuple[State, dict[str, Array]]:
        def total(params: Any) -> tuple[Any, dict[str, Array]]:
            terms = loss(params, data, jax.random.fold_in(key, state.step))
            return sum(weights.get(name, 1) * terms[name] for name in terms), terms

        (value, terms), grads = jax.value_and_grad(total, has_aux=True)(state.params)
        line_search = dict(value=value, grad=grads, value_fn=lambda params: total(params)[0])
        update = optax.with_extra_args_support(optimizer).update  # for L-BFGS, say; Adam needs none
        updates, opt_state = update(grads, state.opt_state, state.params, **line_search)
        return State(optax.apply_updates(state.params, updates), opt_state, state.step + 1), terms

    def train_chunk(state: State, data: Any, key: Array, count: int) -> tuple[State, dict]:
        # A GPU's default is TF32, whose three digits let the physics loss collapse to u = 0.
        with jax.default_matmul_precision("highest"):  # `scan` is a compiled for loop
            return jax.lax.scan(lambda state, _: train_step(state, data, key), state, length=count)

    return jax.jit(train_chunk, static_argnames="count")


def train(
    train_chunk: Callable, state: State, data: Any, key: Array, steps: int, chunk: int = 100
) -> Iterator[tuple[State, dict[str, np.ndarray]]]:
    """After each chunk of steps, yield the state, and each term of the loss at those steps."""
    data = jax.device_put(data)
    for start in range(int(state.step), steps, chunk):
        state, losses = train_chunk(state, data, key, min(chunk, steps - start))
        losses = jax.device_get(losses)
        for i, term in np.argwhere(~np.isfinite([*losses.values()]).T):  # the earliest comes first
            what = f"the {list(losses)[term]} loss is not finite at step {start + i + 1}"
            raise FloatingPointError(f"{what}: lower the rate, or look for a log, root or division")
        yield state, losses


def relative_errors(predicted: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """‖predicted - reference‖ / ‖reference‖ for each function: (N, P, c_u) -> (N, c_u)  (Eq. 8)"""
    predicted, reference = np.asarray(predicted, float), np.asarray(reference, float)
    if predicted.shape != reference.shape:
        raise ValueError(f"cannot score shape {predicted.shape} against {reference.shape}")
    return np.linalg.norm(predicted - reference, axis=1) / np.linalg.norm(reference, axis=1)


# That is enough for a first run. In the *diffusion-reaction* problem, a source f(x) heats a rod,
# and u(x, t) is its temperature. Both models learn f -> u from 1000 solved examples. The one
# whose points choose their sensors has under half the error, and that is the paper's point:
#
#     python -c "import deeponet_attention as da; da.first_run()"


def first_run(steps: int = 2000) -> None:
    """Print each model's relative error on 20 other sources: about 0.13 and 0.05."""
    sources = solvers.random_smooth_field(np.random.default_rng(0), 1020)
    a = sources[..., None]  # (N, m, 1)
    x = unit_grid(100, 100)  # (P, 2): the nodes of an even grid on the unit square
    u = solvers.solve_diffusion_reaction(sources).reshape(1020, -1, 1)  # (N, P, 1)

    def show(name: str, model: Callable, params: Params) -> None:
        at_points = jax.vmap(model, in_axes=(None, None, 0))  # one function, many points

        def loss(params: Params, data: tuple, key: Array) -> dict[str, Array]:
            a, x, u = data
            functions_key, points_key = jax.random.split(key)
            i = jax.random.choice(functions_key, 1000, (8,))  # 8 functions
            j = jax.random.choice(points_key, len(x), (8, 32))  # and 32 points for each
            predicted = jax.vmap(at_points, in_axes=(None, 0, 0))(params, a[i], x[j])
            return {"data": jnp.mean((predicted - u[i[:, None], j]) ** 2)}

        adam = optax.adam(optax.cosine_decay_schedule(5e-3, steps))
        start = State(params, adam.init(params))
        *_, (state, _) = train(make_train_chunk(loss, adam), start, (a, x, u), key, steps)
        predicted = np.array([jax.jit(at_points)(state.params, source, x) for source in a[1000:]])
        print(f"{name}: error {relative_errors(predicted, u[1000:]).mean():.2g}")

    key = jax.random.key(0)
    with_attention = partial(attention_deeponet, sensors=jnp.array(unit_grid(100)))
    show("dot product", deeponet, init_deeponet(key, m=100, d=2, width=32))
    show("cross-attention", with_attention, init_attention_deeponet(key, d=2, width=32))


# 7. The three problems ------------------------------------------------------------------------
#
# All three live on the unit square. A *residual* is the PDE with all terms moved to one side, so
# it is zero for the true solution (Eq. 1). A condition is written likewise; it is handed a random
# point, and moves it to where it applies. Both take any function u, whose derivatives come from
# automatic differentiation. Each problem has the positional encodings of the paper's Section 2.5.

DIFFUSION = 0.01
REACTION = 0.01
VISCOSITY = 0.01
CONDUCTIVITY = 0.01

type Field = Callable[[Array], Array]  # a function of one point, such as u: (d,) -> (c_u,)
type Mismatch = Callable[[Field, Array, Array], Array]  # (u, a, point) -> 0 where u is right


class PDE(NamedTuple):
    sensors: np.ndarray  # (m, coordinates of a sensor): where the input function is read
    coordinates: Sequence[str]  # the names of a point's d coordinates
    residual: Mismatch
    conditions: Mapping[str, Mismatch]  # initial, boundary, ...
    size: float  # of u, roughly: the physics loss has no solutions to measure
    token_encoding: Encoding
    query_encoding: Encoding
    summed: bool = False  # as in `positional_encoding`
    readout_norm: bool = True
    weights: Mapping[str, float] = {}  # of conditions in the loss; the paper's are all 1
    constrain: Callable | None = None  # (output, a, point) -> u: builds a condition in exactly


def derivatives(u: Field, point: Array) -> tuple[Array, list[Array], list[Array]]:
    """u, [∂u/∂x_i] and [∂²u/∂x_i²] at a point. Under `jit`, those left unused cost nothing.

    This is `grad` of `grad`, done more cheaply. `linearize` gives a function's value, and a map
    from a direction to the derivative along it, which takes one pass through the network.
    """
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
    """Linear interpolation between values on an even grid over the unit box."""
    index = [x * (n - 1) for x, n in zip(point, grid.shape, strict=True)]
    return map_coordinates(grid, index, order=1, mode="nearest")


def diffusion_reaction() -> PDE:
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

    conditions = {"initial": initial, "boundary": boundary}
    encoding = (("vaswani", 1), ("vaswani", 1))
    size = 0.5  # u is about t · f, and f has variance 1
    return PDE(unit_grid(100), "xt", residual, conditions, size, encoding, encoding, summed=True)


def burgers() -> PDE:
    """A flow that carries itself along, and so steepens into fronts. The input is u at t = 0.

    u_t + u u_x = ν u_xx,  with u and u_x periodic in x.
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

    conditions = {"initial": initial, "periodic": periodic}
    encoding = (("harmonics", 4), ("vaswani", 1))
    size = 0.2  # that of the inputs, which u never outgrows
    return PDE(unit_grid(101), "xt", residual, conditions, size, encoding, encoding, summed=True)


def poisson() -> PDE:
    """The steady temperature of a plate that is heated by a rough source f. The input is f.

    κ (u_xx + u_yy) + f(x, y) = 0,  with u = 0 on the edge.
    """

    def residual(field: Field, a: Array, point: Array) -> Array:
        _, _, (u_xx, u_yy) = derivatives(field, point)
        return CONDUCTIVITY * (u_xx + u_yy) + interpolate(a.reshape(32, 32), point)

    def boundary(u: Field, a: Array, point: Array) -> Array:
        along, side = point[0], jnp.floor(4 * point[1]).astype(int)  # one of the four sides
        return u(jnp.array([[0, along], [1, along], [along, 0], [along, 1]])[side])

    encoding = (("index", 32),)  # a node's number in the grid: see `gamma_at`
    return PDE(unit_grid(32, 32), "xy", residual, {"boundary": boundary}, 1.0, encoding, encoding)


def for_physics(pde: PDE, max_cycles: int) -> PDE:
    """An index has no derivative, so physics-informed poisson encodes x and y. It also omits LN."""
    return pde._replace(query_encoding=(("cycles", max_cycles),) * 2, readout_norm=False)


# For each `--pde`: its problem, its random input functions, and its reference solver.
BENCHMARKS: dict[str, tuple[Callable, Callable, Callable]] = {
    "dr":      (diffusion_reaction, solvers.random_smooth_field,
                lambda f: solvers.solve_diffusion_reaction(f, DIFFUSION, REACTION)),
    "burgers": (burgers, solvers.random_periodic_field,
                lambda u0: solvers.solve_burgers(u0, VISCOSITY)),
    "poisson": (poisson, solvers.random_rough_field,
                lambda f: solvers.solve_poisson(f, CONDUCTIVITY)),
}  # fmt: skip


class Data(NamedTuple):
    inputs: Any  # (N, m, c_a)
    points: Any = None  # (P, d), or (N, P, d) if each function has its own
    values: Any = None  # (N, P, c_u). Physics needs none; with both losses, the first few will do.


def data_set(pde: str, stream: int, count: int, solved: bool = True) -> Data:
    """Functions from one random stream: 0 is to train on, 1 to test on, and 2 to validate on."""
    _, random_inputs, solve = BENCHMARKS[pde]
    a = random_inputs(np.random.default_rng(stream), count)
    if not solved:
        return Data(a.reshape(count, -1, 1))
    u = solve(a)
    return Data(a.reshape(count, -1, 1), unit_grid(*u.shape[1:]), u.reshape(count, -1, 1))


# 8. The operator ------------------------------------------------------------------------------
#
# A network learns best from numbers near 1, so a and u are *standardised*. That gives the operator
# a -> u that we set out to learn (Eq. 2 and 3). It returns u as a function, as a residual needs:
#
#     u(x) = mean_u + std_u · network((a - mean_a) / std_a, x)

type Operator = Callable[[Params, Array], Field]  # (params, a) -> u


class Scales(NamedTuple):
    a_mean: float = 0.0
    a_std: float = 1.0
    u_mean: float = 0.0
    u_std: float = 1.0


def measure_scales(pde: PDE, data: Data, physics: bool) -> Scales:
    """The physics loss may not look at solutions, so for it the PDE states their size."""
    a, _, u = data
    u_mean, u_std = (0.0, pde.size) if physics else (float(u.mean()), float(u.std()))
    return Scales(float(a.mean()), float(a.std()), u_mean, u_std)


def gamma_at(x: Array, width: int, encoding: Encoding, summed: bool = False) -> Array:
    """`positional_encoding`, with one more kind: "index" encodes a node's number in a grid."""
    side = dict(encoding).get("index")  # the nodes along each side of a square grid
    if side is None:
        return positional_encoding(x, width, encoding, summed)
    row, column = jnp.round(x * (side - 1))
    return positional_encoding(jnp.array([row * side + column]), width, (("vaswani", 1),))


def make_operator(
    pde: PDE, scales: Scales, heads: int, activation: Callable = jax.nn.gelu,
    centred: bool = True, head: Callable | None = None, **options: Any,  # for `encode`
) -> Operator:  # fmt: skip
    def operator(params: Params, a: Array) -> Field:
        gamma = partial(gamma_at, width=len(params["trunk"][-1]["b"]), summed=pde.summed)
        token_gamma = partial(gamma, encoding=pde.token_encoding)
        query_gamma = partial(gamma, encoding=pde.query_encoding)
        readings, sensors = (a - scales.a_mean) / scales.a_std, jnp.array(pde.sensors, float)
        context = encode(
            params, readings, sensors, token_gamma, heads, activation, head=head, **options
        )

        def u(x: Array) -> Array:
            output = decode(params, context, x, query_gamma, heads, activation, centred, head)
            output = scales.u_mean + scales.u_std * output
            return pde.constrain(output, a, x) if pde.constrain else output

        return u

    return operator


# 9. The two losses ----------------------------------------------------------------------------
#
#     data:     mean (u - reference)², on standardised solutions                       (Eq. 7)
#     physics:  mean residual²  +  mean condition², for each condition
#
# Each term is the mean square of a *mismatch*. The physics loss takes it at random *collocation
# points*. A step draws a few functions, and many points for each ("grouped sampling"), so the
# encoder runs once for a function, not once for a point.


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


def grouped(one_function: Callable, functions: int) -> Loss:
    """Draw some functions, each with a key for its own points, and average each term over them."""

    def loss(params: Params, data: Data, key: Array) -> dict[str, Array]:
        keys = jax.random.split(key, functions + 1)
        drawn = jax.random.randint(keys[0], (functions,), 0, len(data.inputs))
        terms = jax.vmap(partial(one_function, params, data))(drawn, keys[1:])
        return {name: values.mean() for name, values in terms.items()}

    return loss


def data_loss(operator: Operator, functions: int, points: int, u_std: float = 1.0) -> Loss:
    def one_function(params: Params, data: Data, i: Array, key: Array) -> dict[str, Array]:
        i = i % len(data.values)  # with both losses, only the first few functions are solved
        j = jax.random.randint(key, (points,), 0, data.values.shape[1])
        x = data.points[j] if data.points.ndim == 2 else data.points[i, j]
        terms = data_mismatches(operator(params, data.inputs[i]), x, data.values[i, j])
        return mean_squares({"data": terms["data"] / u_std})

    return grouped(one_function, functions)


def physics_loss(
    operator: Operator, residual: Mismatch, conditions: Mapping, d: int, functions: int, points: int
) -> Loss:
    def one_function(params: Params, data: Data, i: Array, key: Array) -> dict[str, Array]:
        few = max(1, points // 4)  # an edge needs fewer points than the interior
        a, x = data.inputs[i], jax.random.uniform(key, (points + few, d))
        u = operator(params, a)
        return mean_squares(physics_mismatches(u, a, residual, conditions, x, points))

    return grouped(one_function, functions)


# ======= The paper's method ends here. To see how the command runs it, skip to section 11. =======

# 10. Our addition: a faster optimiser ---------------------------------------------------------
#
# Adam scales each weight by itself, so it crawls along a narrow valley that lies askew to the
# weights' axes. SOAP (Vyas et al. 2024) rotates the axes first. For a matrix W with the gradient
# G, the new axes L and R are the eigenvectors of the running means of G Gᵀ and Gᵀ G. With the
# running means M of G and V of (Lᵀ G R)², it takes Adam's step there, and rotates that back:
#
#     W <- W - rate · L (Lᵀ M R / √V) Rᵀ


def rotated(g: Array, bases: dict[str, Array]) -> Array:  # Lᵀ G R
    g = bases["left"].T @ g if "left" in bases else g
    return g @ bases["right"] if "right" in bases else g


def covariances(g: Array) -> dict[str, Array]:
    """G Gᵀ and Gᵀ G. A long side has none, since its eigenvectors would cost too much."""
    sides = {"left": g, "right": g.T}
    return {side: x @ x.T for side, x in sides.items() if len(x) <= 256}


def init_soap(w: Array) -> dict[str, Any]:  # what SOAP remembers of one matrix
    zeros = jnp.zeros_like(w)
    bases = {side: jnp.eye(len(x), dtype=w.dtype) for side, x in covariances(w).items()}
    return {"m": zeros, "v": zeros, "covariances": covariances(zeros), "bases": bases}


def soap_step(g: Array, old: dict[str, Any], decay: float) -> tuple[Array, dict[str, Any]]:
    """The direction for one matrix, and its new state."""
    running_mean = partial(optax.incremental_update, step_size=1 - decay)  # of (new, old)
    m = running_mean(g, old["m"])
    v = running_mean(rotated(g, old["bases"]) ** 2, old["v"])
    new = old | {"m": m, "v": v, "covariances": running_mean(covariances(g), old["covariances"])}
    ahead = 0.96 * m + 0.04 * g  # a long memory overshoots; a little of G damps that (Nesterov)
    root = v**0.5 + 1e-4 * v.mean() ** 0.5 + 1e-20
    boost = root**-0.3  # dividing by V^0.65 moves further where the gradients are small
    step = rotated(ahead, old["bases"]) / root * boost / boost.mean()
    if "left" not in old["bases"]:  # unrotated, the steps of n similar inputs add up to n, not √n
        step /= len(g) ** 0.5
    return rotated(step, jax.tree.map(jnp.transpose, old["bases"])), new


def with_new_bases(before: list[dict]) -> list[dict]:  # the states of all the matrices
    squares = [x for old in before for x in old["covariances"].values()]
    eigenvectors, after = {}, []
    for size in {len(x) for x in squares}:  # a GPU is far quicker with all of one size at once
        stack = jnp.array([x / (x.trace() + 1e-30) for x in squares if len(x) == size])
        eigenvectors[size] = iter(jnp.linalg.eigh(stack)[1])
    for old in before:
        bases = {side: next(eigenvectors[len(x)]) for side, x in old["covariances"].items()}
        # V moves to the new axes as variances do: by the squared cosines between old and new.
        cosines = {side: (old["bases"][side].T @ bases[side]) ** 2 for side in bases}
        after.append(old | {"v": rotated(old["v"], cosines), "bases": bases})
    return after


def soap(rate: Callable, decay: float = 0.99, every: int = 20) -> optax.GradientTransformation:
    """A layer's bias is one more row of its W. Any other vector is a matrix of one row."""

    def is_layer(part: Any) -> bool:
        return isinstance(part, dict) and part.keys() == {"w", "b"} and part["b"].ndim == 1

    def as_matrix(part: Any) -> Array:
        rows = [part["w"], part["b"]] if is_layer(part) else [jnp.atleast_1d(part)]
        return jnp.vstack([x.reshape(-1, x.shape[-1]) for x in rows])

    def shaped_like(part: Any, matrix: Array) -> Any:
        if is_layer(part):
            return {"w": matrix[:-1].reshape(part["w"].shape), "b": matrix[-1]}
        return matrix.reshape(part.shape)

    def init(params: Any) -> tuple[Array, list]:
        parts = jax.tree.leaves(params, is_leaf=is_layer)
        return jnp.int32(0), [init_soap(as_matrix(part)) for part in parts]

    def update(grads: Any, opt_state: tuple, params: Any = None) -> tuple[Any, tuple]:
        count, before = opt_state
        norm = optax.tree.norm(grads) + 1e-20  # divided by this, every batch counts the same
        length = rate(count) / (1 - decay ** (count + 1)) ** 0.5  # since the means start from 0
        parts, tree = jax.tree.flatten(grads, is_leaf=is_layer)
        updates, after = [], []
        for part, old in zip(parts, before, strict=True):
            direction, new = soap_step(as_matrix(part) / norm, old, decay)
            updates.append(shaped_like(part, -length * direction))
            after.append(new)
        due = (count + 1) % every == 0  # eigenvectors are costly, and change slowly
        after = jax.lax.cond(due, with_new_bases, lambda same: same, after)
        return jax.tree.unflatten(tree, updates), (count + 1, after)

    return optax.GradientTransformation(init, update)


def warm_up_and_decay(peak_rate: float, steps: int, power: float = 1.4) -> Callable:
    def rate(step: Any) -> Array:  # up over the first 2% of the steps, then down to 0 for good
        done = jnp.minimum((step + 0.5) / steps, 1)
        return peak_rate * jnp.minimum(done / 0.02, 1) * (1 - done) ** power

    return rate


def optimizer_named(name: str, rate: Callable, steps: int, most_decay: float = 0.99) -> Any:
    if name == "soap":  # its running means remember a twentieth of the run, within limits
        return soap(rate, decay=min(max(1 - 20 / steps, 0.9), most_decay))
    optimizer = optax.adam(rate) if name == "adam" else optax.contrib.muon(rate, beta=0.98)
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def make_optimizer(peak_rate: float, steps: int, adam: bool = False) -> Any:  # for your own loop
    return optimizer_named("adam" if adam else "soap", warm_up_and_decay(peak_rate, steps), steps)


# 11. Settings, and the command ----------------------------------------------------------------
#
# `Config` holds the choices that are ours to make, and a *preset* is a named set of them. "cpu" is
# our method, sized for minutes on two cores, and "gpu" the same for one card. "paper" is the
# paper's method, sized for a GPU, and "paper-small" the same with smaller batches and fewer steps.


def setting(text: str, *choices: object, default: Any) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices or None})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Config:
    """Each field is also a command-line flag. These defaults are what the command runs."""

    pde: str = setting("the problem", default="dr")
    variant: int = setting("the architecture; 1 is the classical DeepONet", *VARIANTS, default=2)
    loss: str = setting("what to learn from", "data", "physics", "both", default="data")
    preset: str = setting("the named set of values for the settings not given", default="cpu")
    depth: int = setting("cross-attention blocks, in variants 2, 4 and 5", default=1)
    width: int = setting("the latent width p", default=32)
    heads: int = setting("attention heads h; must divide the width", default=4)
    layers: int = setting("layers in the trunk, and in the branch", default=5)
    activation: str = setting("of the trunk and the branch", "gelu", "tanh", default="gelu")
    trunk_input: str = setting("x on [-1, 1], or on [0, 1]", "centred", "raw", default="centred")
    init: str = setting("the initial weights", "plain", "glorot", default="plain")
    encoding: str = setting("the positional encodings", "tuned", "paper", default="tuned")
    max_cycles: int = setting("cycles over the domain of an encoding's fastest wave", default=2)
    placement: str = setting("of the tokens' encoding", "after", "before", "both", default="after")
    boundary: str = setting("poisson's: learned, or built in", "soft", "exact", default="soft")

    train_functions: int = setting("input functions in the training set", default=5000)
    labelled: int = setting("with --loss both: functions that have a solution", default=20)
    functions: int = setting("functions drawn at each step", default=8)
    points: int = setting("points drawn for each of those functions", default=32)
    condition_weight: float = setting("weight of the initial and boundary terms", default=1.0)
    steps: int = setting("training steps", default=9000)
    optimizer: str = setting("how to step", "soap", "adam", "muon", default="soap")
    learning_rate: float = setting("the peak learning rate", default=0.032)
    schedule: str = setting("how the rate falls", "power", "exponential", default="power")
    decay_power: float = setting("the power schedule is (1 - done) ** this", default=1.4)
    from_preset: InitVar[Mapping | None] = None  # the values that `configure` has filled in

    def __post_init__(self, from_preset: Mapping | None) -> None:
        object.__setattr__(self, "from_preset", from_preset)
        if from_preset is None and self.preset != "cpu":
            raise InputError(f"Config has the cpu preset: use configure(preset={self.preset!r})")
        for each in fields(self):
            name, value, choices = each.name, getattr(self, each.name), each.metadata["choices"]
            if choices and value not in choices:
                raise InputError(f"{flag(name)} must be one of {choices}, not {value!r}")
            if each.type is int and not (isinstance(value, Integral) and int(value) > 0):
                raise InputError(f"{flag(name)} must be a positive whole number, not {value!r}")
            if each.type is float and not (isinstance(value, Real) and 0 <= float(value) < 2**31):
                raise InputError(f"{flag(name)} must be from 0 to 2^31, not {value!r}")
        if self.learning_rate == 0:
            raise InputError("--learning-rate must be above 0")
        if self.width % self.heads:
            raise InputError(f"--heads {self.heads} must divide --width {self.width}")
        if self.depth > 1 and not VARIANTS[self.variant].cross_attention:
            raise InputError(f"variant {self.variant} has no cross-attention: leave --depth at 1")


PAPER: dict[str, Any] = dict(  # tanh, Glorot and Adam are from the benchmark that it builds on
    width=64, layers=6, activation="tanh", trunk_input="raw", init="glorot", encoding="paper",
    max_cycles=4, placement="before", optimizer="adam", learning_rate=1e-3, schedule="exponential",
)  # fmt: skip

# A row applies if each of its words describes the run; "ours" is "cpu" or "gpu". It overrides
# `Config` and the rows above. None names a variant, since those are compared on equal terms.
PRESETS: dict[str, dict[str, Any]] = {
    "burgers":              dict(train_functions=2000),
    "ours physics":         dict(points=16, steps=13_000, learning_rate=0.02),
    "ours burgers":         dict(layers=4, max_cycles=1, steps=20_000, learning_rate=0.024),
    "ours burgers physics": dict(condition_weight=10.0, learning_rate=0.016),
    "ours poisson":         dict(layers=3, max_cycles=1, functions=4, steps=11_000),
    "ours poisson physics": dict(learning_rate=0.012, boundary="exact"),
    "gpu":                  dict(width=64, layers=5, functions=64, steps=20_000),
    "gpu data":             dict(points=128, steps=30_000, learning_rate=0.01),
    "gpu physics":          dict(points=32, learning_rate=0.007),
    "gpu burgers":          dict(train_functions=8000),
    "gpu poisson":          dict(functions=32),
    "ours adam":            dict(learning_rate=4e-3),
    "ours muon":            dict(learning_rate=4e-3),
    "paper":                dict(PAPER, functions=32, points=128, steps=100_000),
    "paper physics":        dict(points=64),
    "paper-small":          dict(PAPER, functions=16, points=64, steps=20_000),
    "paper-small physics":  dict(points=32),
    "paper-small poisson":  dict(functions=4, steps=10_000),
}  # fmt: skip
CHOICES = {"pde": BENCHMARKS, "preset": ["cpu", "gpu", "paper-small", "paper"]}


def configure(**given: Any) -> Config:
    """A `Config` with the given settings, and the preset's for the rest."""
    values = asdict(Config())
    for name, value in given.items():
        if name not in values:
            raise InputError(f"no setting is called {name}; choose from {', '.join(values)}")
        if name in CHOICES and value not in CHOICES[name]:
            raise InputError(f"{flag(name)} must be one of {tuple(CHOICES[name])}, not {value!r}")
    asked = values | given
    loss = "data" if asked["loss"] == "data" else "physics"
    method = "ours" if asked["preset"] in ("cpu", "gpu") else "theirs"
    for words, row in PRESETS.items():
        if set(words.split()) <= {method, asked["preset"], asked["pde"], loss, asked["optimizer"]}:
            values |= row
    if isinstance(given.get("width"), Integral):
        values["heads"] = math.gcd(values["heads"], given["width"])  # so that they divide it
    filled = {name: value for name, value in values.items() if name not in given}
    return Config(**filled, **given, from_preset=filled)


def zero_on_the_edge(output: Array, a: Array, point: Array) -> Array:
    """A condition can also be built in: this factor is 0 on the edge, and 1 at the centre."""
    return output * jnp.prod(4 * point * (1 - point))


def pde_for(config: Config) -> PDE:
    if config.pde not in BENCHMARKS:
        raise InputError(f"{config.pde} is none of {list(BENCHMARKS)}: give `run` its task")
    pde = BENCHMARKS[config.pde][0]()
    if config.loss != "data" and "index" in dict(pde.query_encoding):
        pde = for_physics(pde, config.max_cycles)
    if config.encoding == "tuned":  # the Transformer's waves barely change from x = 0 to 1
        in_space = "harmonics" if "periodic" in pde.conditions else "waves", config.max_cycles
        waves = tuple(("waves", 1) if name == "t" else in_space for name in pde.coordinates)
        pde = pde._replace(token_encoding=waves, query_encoding=waves, summed=False)
    if config.boundary == "exact":
        if list(pde.conditions) != ["boundary"]:
            raise InputError("--boundary exact needs u = 0 on the whole edge, as poisson has")
        pde = pde._replace(conditions={}, constrain=zero_on_the_edge)
    return pde


def check_size(config: Config, pde: PDE) -> None:
    """Refuse at once what would not fit in memory."""
    for name, limit in dict(steps=10**7, width=4096, layers=64, depth=64).items():
        if getattr(config, name) > limit:
            raise InputError(f"{flag(name)} must be at most {limit:,}")
    parts, m, p, h = VARIANTS[config.variant], len(pde.sensors), config.width, config.heads
    if not parts.tokens and (parts.self_attention or parts.cross_attention or not parts.branch):
        raise InputError(f"variant {config.variant} needs tokens, unless it has a branch alone")
    if parts.tokens and p < (least := 2 * max(len(pde.token_encoding), len(pde.query_encoding))):
        raise InputError(f"--width must be at least {least} to hold the positional encoding")
    a_point = p * config.layers + parts.cross_attention * config.depth * h * m
    a_function = m * (parts.tokens * p + parts.self_attention * h * m)
    weights = p * (parts.branch * m + 2 * p * config.layers + 5 * p * config.depth)
    size = max(config.functions * (config.points * a_point + a_function), 4 * weights)
    if size > 2e9:
        cause = f"with {m} sensors, a step would hold {size:.1e} numbers at once"
        raise InputError(f"{cause}, past the limit of 2e9: lower --functions, --points or --width")


def data_sets(config: Config, validation: bool = False) -> tuple[Data, Data]:
    """The training set, and the test set or else the validation set."""
    if config.train_functions > 10**5:
        raise InputError("--train-functions must be at most 100,000")
    data = data_set(config.pde, 0, config.train_functions, solved=config.loss == "data")
    if config.loss == "both":  # all the inputs, and the solutions of the first few
        labelled = data_set(config.pde, 0, min(config.labelled, config.train_functions))
        data = labelled._replace(inputs=data.inputs)
    return data, data_set(config.pde, 2 if validation else 1, 200)


def glorot(key: Array, params: Params) -> Params:
    """The textbook's initial values: weights of variance 2 / (n_in + n_out), and zero biases."""

    def redrawn(path: tuple, x: Array, key: Array) -> Array:
        if x.ndim == 2:
            return jax.random.normal(key, x.shape) * (2 / sum(x.shape)) ** 0.5
        return jnp.zeros_like(x) if path[-1].key == "b" else x

    return jax.tree.map_with_path(redrawn, params, optax.tree.split_key_like(key, params))


def init_params(config: Config, pde: PDE, seed: int, c_a: int = 1, c_u: int = 1) -> Params:
    key, _ = jax.random.split(jax.random.key(seed))  # the other one is for the batches
    sizes = len(pde.sensors), len(pde.coordinates), config.width, config.layers, config.depth
    params = init_variant(key, VARIANTS[config.variant], *sizes, c_a, c_u, pde.readout_norm)
    return glorot(key, params) if config.init == "glorot" else params


def operator_for(config: Config, pde: PDE, scales: Scales, **options: Any) -> Operator:
    activation, centred = getattr(jax.nn, config.activation), config.trunk_input == "centred"
    options["placement"] = config.placement
    return make_operator(pde, scales, config.heads, activation, centred, **options)


def loss_for(config: Config, pde: PDE, scales: Scales) -> Loss:
    operator, batch = operator_for(config, pde, scales), (config.functions, config.points)
    on_data = data_loss(operator, *batch, scales.u_std)
    physics = physics_loss(operator, pde.residual, pde.conditions, len(pde.coordinates), *batch)
    if config.loss == "both":
        return lambda params, data, key: on_data(params, data, key) | physics(params, data, key)
    return on_data if config.loss == "data" else physics


def optimizer_for(config: Config) -> Any:
    rate = warm_up_and_decay(config.learning_rate, config.steps, config.decay_power)
    if config.schedule == "exponential":  # by a tenth in each 2000 of 100,000 steps
        rate = optax.exponential_decay(config.learning_rate, config.steps, 0.9**50)
    most_decay = 0.997 if config.loss == "data" else 0.99  # with more, the physics loss can diverge
    return optimizer_named(config.optimizer, rate, config.steps, most_decay)


class Trainer:
    """`train`, as a `Config` says. Every run goes through here, and its seeds compile once."""

    def __init__(self, config: Config, pde: PDE, scales: Scales) -> None:
        loss, weight = loss_for(config, pde, scales), config.condition_weight
        self.weights = {name: weight * pde.weights.get(name, 1) for name in pde.conditions}
        self.steps, self.optimizer = config.steps, optimizer_for(config)
        self.train_chunk = make_train_chunk(loss, self.optimizer, self.weights)

    def first_state(self, params: Params) -> State:
        return State(params, jax.jit(self.optimizer.init)(params), jnp.int32(0))

    def start(self, state: State, data: Data, seed: int, chunk: int = 100) -> Iterator:
        """Compile the step, and return the loop."""
        data, (_, key) = jax.device_put(data), jax.random.split(jax.random.key(seed))
        self.train_chunk.lower(state, data, key, min(chunk, self.steps)).compile()
        chunks = train(self.train_chunk, state, data, key, self.steps, chunk)
        return self.with_progress(chunks, int(state.step))

    def with_progress(self, chunks: Iterator, first: int) -> Iterator:
        begun, shown = time.perf_counter(), -math.inf
        with solvers.one_lapack_thread():
            for state, losses in chunks:
                yield state, losses
                step, now = int(state.step), time.perf_counter()
                if now - shown > 3 or step == self.steps:
                    shown, left = now, (now - begun) / (step - first) * (self.steps - step)
                    terms = "  ".join(f"{name} loss {x.mean():.2e}" for name, x in losses.items())
                    print(f"step {step:>6}/{self.steps}  {terms}  {left:.0f} s left", flush=True)


def run_and_print(seeds: Sequence[int], config: Config) -> None:
    """A whole run, with nothing but this file and solvers.py."""
    check_size(config, pde := pde_for(config))
    data, test = data_sets(config)
    scales = measure_scales(pde, data, physics=config.loss != "data")
    trainer, operator = Trainer(config, pde, scales), operator_for(config, pde, scales)
    print(f"device: {jax.devices()[0].device_kind}\nsettings: {config}", flush=True)

    @jax.jit
    @jax.default_matmul_precision("highest")
    def on_grid(params: Params, a: Array) -> Array:  # (m, c_a) -> (P, c_u)
        return jax.lax.map(operator(params, a), test.points, batch_size=1024)  # to spare memory

    errors = []
    for seed in seeds:
        begun = time.perf_counter()
        first = trainer.first_state(init_params(config, pde, seed))
        for state, _ in trainer.start(first, data, seed):
            params = state.params
        seconds, count = time.perf_counter() - begun, optax.tree.size(params)
        predicted = np.array([on_grid(params, a) for a in test.inputs])
        errors.append(error := relative_errors(predicted, test.values).mean())
        print(f"seed {seed}: {count:,} parameters, relative L2 error {error:.2e}, {seconds:.0f} s")
    if len(seeds) > 1:
        print(f"mean over seeds: relative L2 error {np.mean(errors):.2e}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # one line, without the list of all flags
        self.exit(2, f"error: {message} (see --help)\n")


def make_parser(about: str, without: Sequence[str] = ()) -> Parser:
    """A flag for each setting. Those that are not given stay absent, for the preset to fill in."""
    parser = Parser(description=about, argument_default=argparse.SUPPRESS)
    parser.epilog = "Defaults: dr, variant 2, data, depth 1; the rest from the cpu preset."
    add = parser.add_argument
    for each in fields(Config):
        choices = CHOICES.get(each.name, each.metadata["choices"])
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
        return support.command(**given)
    try:
        for name in given.keys() & {"out", "start", "checkpoint_every"}:
            raise InputError(f"{flag(name)} needs the folder deeponet_support/ beside this file")
        run_and_print(given.pop("seeds"), configure(**given))
    except (InputError, FloatingPointError) as error:  # any other is a bug, and keeps its traceback
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


# With the folder deeponet_support/ beside this file, a run is also saved, resumed and drawn, and
# a problem of your own is restated as a `PDE` (docs/usage.md). The package is handed this file's
# definitions as they now are, so a copy that you have edited or renamed trains its own code.

if find_spec("deeponet_support"):
    from deeponet_support import Model, Problem, Support, Task, input_at, with_sensors  # noqa: F401

    support = Support(globals())
    run, run_seeds, benchmark = support.run, support.run_seeds, support.benchmark
    load, save, draw = support.load, support.save, support.draw
    predict, apply = support.predict, support.apply

if __name__ == "__main__":
    sys.exit(main())
