"""A result belongs to the code and the data that made it.

A fingerprint is a few numbers from each part of the method, by name. They are computed in
float64 on fixed inputs, so they survive a comment, an upgrade or another machine. But a list of
parts can miss one, so a finished result also needs the same `syntax` of the two source files.
"""

from __future__ import annotations

import ast
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

import solvers

from .host import meanwhile, on_host
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Config, Data, Model, Params, Problem

TOLERANCE = 1e-5
DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef
Fingerprint = Mapping[str, list[float]]
Tree = TypeVar("Tree")


def differences(saved: Fingerprint, now: Fingerprint) -> list[str]:
    """The names of the saved parts that no longer give the same numbers."""

    def same(old: np.ndarray, new: np.ndarray) -> bool:
        return old.shape == new.shape and np.linalg.norm(old - new) <= TOLERANCE * np.linalg.norm(
            old
        )

    return [name for name in saved if not same(np.array(saved[name]), np.array(now.get(name, [])))]


def syntax(method: Method) -> str:
    """A digest of the two files' code. Comments, docstrings and layout play no part in it."""
    digest = hashlib.sha256()
    for source in vars(method).get("__file__"), solvers.__file__:  # pasted code has no file
        tree = ast.parse(Path(source).read_bytes() if source else "")
        for node in ast.walk(tree):
            if isinstance(node, DOCUMENTED) and ast.get_docstring(node) is not None:
                del node.body[0]
        for node in ast.walk(tree):
            digest.update(ascii(_label(node)).encode())
    return digest.hexdigest()[:16]


def _label(node: ast.AST) -> list:
    """A node, less what its children hold, and less the empty fields that each Python adds."""

    def shallow(x: object) -> object:
        if isinstance(x, list):
            return [shallow(each) for each in x]
        return type(x).__name__ if isinstance(x, ast.AST) else x

    return [(name, shallow(x)) for name, x in ast.iter_fields(node) if x is not None and x != []]


def _numbers(tree: object) -> list[float]:
    flat = np.hstack([np.ravel(x) for x in jax.tree.leaves(tree)]).astype(float)
    return [float(f"{x:.8g}") for x in np.nan_to_num(flat, posinf=0, neginf=0)]


def in_float64(function: Callable) -> Callable:
    """Compiled in haste, since it seldom runs. The program is freed with the returned function."""
    compiled = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})

    def evaluated(*arguments: object) -> object:
        with on_host(), jax.enable_x64(True):
            return jax.device_get(compiled(*arguments))

    return evaluated


def shapes(method: Method, config: Config, problem: Problem) -> Params:
    return jax.eval_shape(lambda: method.init_variant(jax.random.key(0), config, problem))


def random_like(shapes: Tree) -> Tree:
    draw = np.random.RandomState(0)  # NumPy promises never to change this stream
    return jax.tree.map(lambda x: draw.normal(size=x.shape) / max([1, *x.shape[:1]]) ** 0.5, shapes)


def summary(tree: object) -> list[float]:
    """Of each array: its root mean square, and its likeness to a fixed wave."""

    def of_array(x: np.ndarray) -> list[float]:
        x = np.asarray(x).ravel()
        x = x[:: 1 + x.size // 10**6 * 2].astype(float)
        return [np.mean(x**2) ** 0.5, np.sum(x * np.sin(np.arange(x.size) + 1.0)) / x.size**0.5]

    return _numbers(list(map(of_array, jax.tree.leaves(tree))))


def outputs(method: Method) -> Callable[[Model], list[float]]:
    """A function that gives what a model predicts at a few points."""
    predict = in_float64(lambda model, a, x: jax.vmap(method.network(model, a))(x))

    def of_model(model: Model) -> list[float]:
        draw, problem = np.random.RandomState(0), model.problem
        a = 0.3 * draw.normal(size=(len(problem.sensors), problem.input_channels))
        x = draw.uniform(size=(16, problem.box.shape[1]))
        return _numbers(predict(jax.tree.map(lambda w: np.asarray(w, float), model), a, x))

    return of_model


def of_data(model: Model, train: Data, test: Data) -> dict[str, list[float]]:
    """The benchmarks' data follow their solvers and coefficients."""
    scales = model.a_scale, model.x_scale, model.u_scale
    pairs = zip(scales, test, strict=True)
    held_out = [scale.standardise(x[:200]) for scale, x in pairs if x is not None]
    return {"data": summary([train, held_out]), "scales": summary(list(map(np.array, scales)))}


def of_task(method: Method, problem: Problem, train: Data, test: Data) -> dict[str, list[float]]:
    """Every number of a user's task. Its name will not do, since that follows their last bits."""

    def of_array(x: np.ndarray) -> list[float]:
        x = x if x.ndim == 3 else x[None]
        scale = method.channel_scale(x)
        draw = np.random.RandomState(0)
        within, across = draw.normal(size=x[0].size), draw.normal(size=(4, len(x)))
        likeness = across @ [scale.standardise(each).ravel() @ within for each in x] / x.size**0.5
        place = np.arcsinh(np.divide(scale.shift, scale.size)), np.log(scale.size) / 10
        return _numbers([1.0, likeness, place])

    arrays = {"sensors": problem.sensors, "box": problem.box}
    arrays |= {f"training {name}": x for name, x in train._asdict().items()}
    arrays |= {f"held-out {name}": x for name, x in test._asdict().items()}
    found = {name: of_array(x) for name, x in arrays.items() if x is not None}
    words: list = [problem.token_encoding, problem.query_encoding, problem.readout_norm]
    words += [list(problem.conditions), {name: np.shape(x) for name, x in arrays.items()}]
    digest = hashlib.sha256(json.dumps(words, default=float).encode()).digest()
    return found | {"shapes and encodings": list(map(float, digest[:8]))}


def of_loss(method: Method, model: Model, data: Data) -> dict[str, list]:
    """With random weights, since those that training starts from are in float32."""
    model = random_like(model)
    data = jax.tree.map(lambda x: np.asarray(x[:4], float), data)
    loss = in_float64(lambda model, data: method.batch_loss(model, data, jax.random.key(0)))
    total, terms = loss(model, data)
    found = {f"{name} term": _numbers(value) for name, value in terms.items()}
    return found | {"network": outputs(method)(model), "loss": _numbers(total)}


def of_score(relative_errors: Callable) -> list[float]:
    return _numbers(relative_errors(*random_like([np.zeros((2, 100, 1))] * 2)))


def of_optimizer(optimizer: optax.GradientTransformation) -> list[float]:
    """Its first steps, on a matrix and a vector."""
    gradients = random_like([np.zeros((4, 3, 2)), np.zeros((4, 2))])

    def updates(gradients: list) -> Any:
        params = [jnp.ones_like(x[0]) for x in gradients]
        return jax.lax.scan(
            lambda moments, g: optimizer.update(g, moments, params)[::-1],
            optimizer.init(params),
            gradients,
        )[1]

    return _numbers(in_float64(updates)(jax.tree.map(lambda x: 3 * x, gradients)))


def of_finish(method: Method, model: Model) -> list[float]:
    """How far one step moves a miniature model, which compiles in no time."""
    small: dict = dict(variant=1, depth=1, width=2, heads=1, layers=1)
    config = replace(model.config, loss="data", finish_functions=3, finish_points=4, **small)
    problem = method.Problem(np.zeros(1), np.array([[0], [1]]), (), ())
    as_is = method.Scale((0.0,), (1.0,))
    params = random_like(shapes(method, config, problem))
    model = method.Model(params, config, problem, as_is, as_is, as_is, as_is)
    arrays = np.zeros((20, 1, 1)), np.zeros((9, 1)), np.zeros((20, 9, 1))
    data = random_like(method.Data(*arrays))

    def take_step(model: Model, data: Data) -> Params:
        state = method.begin_finish(method.State(model, None, method.descent_steps(config)))
        return method.finishing_step(state, data, jax.random.key(0))[0].model.params

    return _numbers(jax.tree.map(np.subtract, in_float64(take_step)(model, data), params))


def of_method(method: Method, model: Model, data: Data) -> dict[str, list[float]]:
    loss = meanwhile(of_loss, method, model, data)
    parts = {"initial values": summary(model.params)}
    parts["optimiser"] = of_optimizer(method.optimizer_for(model.config, (1, 100)))
    parts["score"] = of_score(method.relative_errors)
    if method.descent_steps(model.config) < model.config.steps:
        parts["finish"] = of_finish(method, model)
        parts["finished weights"] = [sum(x.size for x in jax.tree.leaves(method.movable(model)))]
    return loss.result() | parts


def of_terms(sizes: dict, weights: Mapping, unit_free: bool, loss: str) -> dict[str, list[float]]:
    """A problem's own code: the typical size of each of its terms, and how they are weighed."""
    names = [name for name in sizes if loss != "data" or name == "constrain"]
    found = {f"size of {name}": sizes[name] for name in names}
    if names and loss != "data":
        found["weighting"] = [float(unit_free), *(float(weights.get(k, 1)) for k in sorted(names))]
    return found
