"""A result belongs to the code and the data that made it.

A fingerprint is a few numbers from each part of the method, by name. They are computed in
float64 on fixed inputs, so they survive a comment, an upgrade or another machine, but no edit
that changes what the code does.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .host import on_host

TOLERANCE = 1e-5
Fingerprint = Mapping[str, list[float]]
_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})  # it runs once


def differences(saved: Fingerprint, now: Fingerprint) -> list[str]:
    """The names of the saved parts that no longer give the same numbers."""

    def same(old: np.ndarray, new: np.ndarray) -> bool:
        return old.shape == new.shape and np.linalg.norm(old - new) <= TOLERANCE * np.linalg.norm(
            old
        )

    return [name for name in saved if not same(np.array(saved[name]), np.array(now.get(name, [])))]


def _numbers(tree: Any) -> list[float]:
    flat = np.hstack([np.ravel(x) for x in jax.tree.leaves(tree)]).astype(float)
    return [float(f"{x:.8g}") for x in np.nan_to_num(flat, posinf=0, neginf=0)]


def _evaluated(function: Callable, *arguments: Any) -> Any:
    with on_host(), jax.enable_x64(True):
        return jax.device_get(function(*arguments))


def _random(shapes: Any) -> Any:
    draw = np.random.RandomState(0)  # NumPy promises never to change this stream
    return jax.tree.map(lambda x: draw.normal(size=x.shape) / max([1, *x.shape[:1]]) ** 0.5, shapes)


def summary(tree: Any) -> list[float]:
    """Of each array: its root mean square, and its likeness to a fixed wave."""

    def of_array(x: Any) -> list[float]:
        x = np.asarray(x).ravel()
        x = x[:: 1 + x.size // 10**6 * 2].astype(float)
        return [np.mean(x**2) ** 0.5, np.sum(x * np.sin(np.arange(x.size) + 1.0)) / x.size**0.5]

    return _numbers(list(map(of_array, jax.tree.leaves(tree))))


@partial(_jit, static_argnums=0)
def _outputs(network: Callable, model: Any, a: Any, x: Any) -> Any:
    return jax.vmap(network(model, a))(x)


def outputs(network: Callable, model: Any) -> list[float]:
    """What the model predicts at a few points."""
    draw, problem = np.random.RandomState(0), model.problem
    a = 0.3 * draw.normal(size=(len(problem.sensors), problem.input_channels))
    x = draw.uniform(size=(16, problem.box.shape[1]))
    model = jax.tree.map(lambda w: np.asarray(w, float), model)
    return _numbers(_evaluated(_outputs, network, model, a, x))


def of_data(model: Any, train: Any, test: Any) -> dict[str, list[float]]:
    """The benchmarks' data follow their solvers and coefficients."""
    scales = model.a_scale, model.x_scale, model.u_scale
    pairs = zip(scales, test, strict=True)
    held_out = [scale.standardise(x[:200]) for scale, x in pairs if x is not None]
    return {"data": summary([train, held_out]), "scales": summary(list(map(np.array, scales)))}


def of_loss(network: Callable, batch_loss: Callable, model: Any, data: Any) -> dict[str, list]:
    """With random weights, since those that training starts from are in float32."""
    model = _random(model)
    data = jax.tree.map(lambda x: np.asarray(x[:4], float), data)
    total, terms = _evaluated(
        _jit(lambda *given: batch_loss(*given, jax.random.key(0))), model, data
    )
    found = {f"{name} term": _numbers(value) for name, value in terms.items()}
    return found | {"network": outputs(network, model), "loss": _numbers(total)}


def of_score(relative_errors: Callable) -> list[float]:
    return _numbers(relative_errors(*_random([np.zeros((2, 100, 1))] * 2)))


def of_optimizer(optimizer: Any) -> list[float]:
    """Its first steps, on a matrix and a vector."""
    gradients = _random([np.zeros((4, 3, 2)), np.zeros((4, 2))])

    def updates(gradients: list) -> Any:
        params = [jnp.ones_like(x[0]) for x in gradients]
        return jax.lax.scan(
            lambda moments, g: optimizer.update(g, moments, params)[::-1],
            optimizer.init(params),
            gradients,
        )[1]

    return _numbers(_evaluated(_jit(updates), jax.tree.map(lambda x: 3 * x, gradients)))


def of_finish(take_step: Callable, shapes: Callable, model: Any, data: Any) -> list[float]:
    """How far `take_step(model, data)` moves a miniature model, which compiles in no time."""
    small = dict(variant=1, depth=1, width=2, layers=1, finish_functions=3, finish_points=4)
    config = replace(model.config, loss="data", **small)
    problem = type(model.problem)([0], [[0], [1]], (), ())
    as_is = dict.fromkeys(["a_scale", "x_scale", "u_scale"], type(model.a_scale)((0.0,), (1.0,)))
    params = _random(shapes(config, problem))
    model = replace(model, params=params, config=config, problem=problem, **as_is)
    data = data._make(_random([np.zeros((20, 1, 1)), np.zeros((9, 1)), np.zeros((20, 9, 1))]))
    moved = _evaluated(_jit(take_step), model, data)
    return _numbers(jax.tree.map(np.subtract, moved.params, params))


def of_terms(sizes: dict, weights: Mapping, unit_free: bool, loss: str) -> dict[str, list[float]]:
    """A problem's own code: the typical size of each of its terms, and how they are weighed."""
    names = [name for name in sizes if loss != "data" or name == "constrain"]
    found = {f"size of {name}": sizes[name] for name in names}
    if names and loss != "data":
        found["weighting"] = [float(unit_free), *(float(weights.get(k, 1)) for k in sorted(names))]
    return found
