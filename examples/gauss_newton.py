"""Refine a trained model by Gauss–Newton steps, with either loss.

    python examples/gauss_newton.py runs/dr/seed0.npz refined.npz

Gradient descent crawls once the error is small. But a batch's loss is a sum of n squares, ‖r‖²,
and near the weights w, r is nearly linear:  r(w - φ) ≈ r - J φ.  So solve J φ = r. With far fewer
mismatches than weights, that takes only an n × n system. Of its many solutions, take the one
nearest to the last step's, which then remembers earlier batches too (SPRING: Goldshlager,
Abrahamsen and Lin 2024). With a momentum μ, a rate η and a small diagonal damping Λ:

    φ <- μ φ + Jᵀ (J Jᵀ + Λ)⁻¹ (r - μ J φ),    w <- w - η φ
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_factor, cho_solve

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da
from deeponet_support import problems
from deeponet_support.console import exit_status, say
from solvers import InputError, one_lapack_thread


def linearise(
    params: Any, mismatch: Callable, functions: Any, points: Array
) -> tuple[Array, Array]:
    """r (n,) and J (n, weights) of `mismatch(params, function, point)`, with points (N, P, ...)."""
    w, unravel = ravel_pytree(params)
    n = points.shape[0] * points.shape[1]
    row = jax.value_and_grad(lambda w, *where: mismatch(unravel(w), *where) / n**0.5)
    one_function = jax.vmap(partial(row, w), in_axes=(None, 0))  # which is encoded only once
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
    rate = jnp.minimum(rate, 2 / jnp.linalg.norm(phi))  # r is linear only over a short way
    w, unravel = ravel_pytree(params)
    return unravel(w - rate * phi), unravel(phi), losses


def picked(mismatch: Callable, functions: Array, key: Array, count: int) -> Array:
    """`count` points for each function, which are likelier where the mismatch is large."""
    points_key, luck_key = jax.random.split(key)
    points = jax.random.split(points_key, (len(functions), 4 * count))
    size = jnp.abs(jax.vmap(jax.vmap(mismatch, in_axes=(None, 0)))(functions, points))
    luck = jax.random.gumbel(luck_key, size.shape)  # added to log chances, it draws by them
    _, kept = jax.lax.top_k(jnp.log(size + 0.3 * size.mean()) + luck, count)
    return points[jnp.arange(len(functions))[:, None], kept]


def make_step(job: Any, momentum: float, damping: float) -> Callable:
    """A step on the loss of a planned run. A point is a random key, which each term reads."""
    config, (pde, scales) = job.config, problems.restated(da.support.method, job.model, job.units)
    operator = da.operator_for(config, pde, scales, head=job.model.head)
    # A few steps on about 500 mismatches gain far more than many on half as many.
    functions, points = 64 if config.loss == "data" else 48, 8
    counts = {} if config.loss == "physics" else {"data": points}
    if config.loss != "data":
        counts |= {"residual": points} | dict.fromkeys(pde.conditions, points // 4)

    def mismatch(name: str, data: da.Data, params: da.Params, i: Array, key: Array) -> Array:
        i = i % len(data.values) if name == "data" else i
        u = operator(job.model.params | params, a := data.inputs[i])
        if name == "data":
            j = jax.random.randint(key, (1,), 0, data.values.shape[1])
            x = data.points[j] if data.points.ndim == 2 else data.points[i, j]
            r = da.data_mismatches(u, x, data.values[i, j])[name] / scales.u_std
        else:
            x = jax.random.uniform(key, (1, len(pde.coordinates)))
            r = da.physics_mismatches(u, a, pde.residual, pde.conditions, x, 1)[name]
        # Several channels make one row: summed with random signs, their squares add, on average.
        return jnp.sum(r * jax.random.rademacher(jax.random.fold_in(key, 1), r.shape))

    @jax.jit
    @jax.default_matmul_precision("highest")
    def step(params: da.Params, phi: da.Params, data: da.Data, key: Array, rate: float) -> tuple:
        functions_key, *keys = jax.random.split(key, len(counts) + 1)
        drawn, terms = jax.random.choice(functions_key, len(data.inputs), (functions,)), []
        for (name, count), key in zip(counts.items(), keys, strict=True):
            term, where = partial(mismatch, name, data), jax.random.split(key, (functions, count))
            where = picked(partial(term, params), drawn, key, count) if name == "data" else where
            terms.append((job.trainer.weights.get(name, 1), term, drawn, where))
        return gauss_newton_step(params, phi, terms, rate, momentum, damping)

    return step


@one_lapack_thread()
def refine(
    model: da.Model, task: da.Task | None = None, steps: int = 500, rate: float = 0.5,
    momentum: float = 0.95, damping: float | None = None,
) -> da.Model:  # fmt: skip
    """The better of `model` and its refinement, on the validation set, or a `task`'s test set."""
    job, on_data = da.support.plan(model.config, task, model), model.config.loss == "data"
    if not task:
        job = replace(job, task=job.task._replace(test=da.data_set(model.config.pde, 2, 200)))
    step = make_step(job, momentum, damping or (1e-5 if on_data else 1e-4))
    data = problems.standardised(job.model, job.task.train)

    # For these, each row of J would cost a pass through every token.
    fixed = ("embed", "token_ffn", "self", "branch") if "embed" in model.params else ()
    params = {name: part for name, part in model.params.items() if name not in fixed}
    phi = jax.tree.map(jnp.zeros_like, params)
    for i in range(steps):
        params, phi, losses = step(params, phi, data, jax.random.key(i), rate * (1 - i / steps))
        if (i + 1) % 100 == 0:
            say(f"step {i + 1:>5}/{steps}  loss at the chosen points {sum(losses):.2e}")

    refined = replace(model, params=model.params | params, training_range=job.model.training_range)
    before, after = (job.score(each)["error_mean"] for each in (model, refined))
    kept = "the refined model" if after < before else "the model as it was"
    say(f"validation score {before:.2e} before, and {after:.2e} after: keeping {kept}")
    return refined if after < before else model


def main(argv: Sequence[str] | None = None) -> int:
    parser = da.Parser(description="Refine a saved model of dr, burgers or poisson.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("refined", type=Path, help="a new file, for the better model")
    parser.add_argument("--steps", type=int, default=500)
    flags = parser.parse_args(argv)

    def work() -> None:
        if flags.refined.exists() or flags.steps < 1:
            raise InputError(f"give --steps of 1 or more, and a new file, not {flags.refined}")
        model = da.load(flags.checkpoint)
        if model.config.pde not in da.BENCHMARKS:
            raise InputError(f"{flags.checkpoint} has a task of its own: call refine(model, task)")
        da.save(model := refine(model, steps=flags.steps), flags.refined)
        inputs, points, values = da.data_set(model.config.pde, 1, 200)
        error = np.mean(da.relative_errors(da.predict(model, inputs, points), values))
        say(f"{flags.refined}: relative L2 error {error:.2e} on the test functions")

    return exit_status(work)


if __name__ == "__main__":
    sys.exit(main())
