"""Checks of a user's arrays and problem, which come before the work."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from solvers import Refusal

from .console import warn
from .flags import flag
from .settings import asked_for

if TYPE_CHECKING:
    from deeponet_attention import Config, Model, Parts, Problem, Task


def as_array(name: str, array: ArrayLike, *shape: int | str) -> np.ndarray:
    """`array`, finite and of this shape. A letter is any size; a last axis of 1 may be absent."""
    if np.ma.is_masked(array := np.ma.asarray(array)):
        raise Refusal(f"{name} have masked entries: fill them, or leave out what they belong to")
    given = np.asarray(array)
    x = given[..., None] if given.ndim == len(shape) - 1 and shape[-1] == 1 else given
    fits = all(n == want or isinstance(want, str) for n, want in zip(x.shape, shape, strict=False))
    if x.ndim != len(shape) or x.size == 0 or not fits:
        hint = ": is it transposed?" if given.ndim == 2 and len(given) == shape[1] else ""
        wanted = str(shape).replace("'", "")
        raise Refusal(f"{name} must have shape {wanted}, not {given.shape}{hint}")
    if x.dtype.kind not in "biuf":
        raise Refusal(f"{name} must be real numbers, not {x.dtype}")
    if not np.isfinite(x).all():
        first = np.argwhere(~np.isfinite(x))[0].tolist()
        raise Refusal(f"{name} hold NaN or infinity, first at {first}")
    return x


def arrays(
    problem: Problem,
    inputs: ArrayLike,
    points: ArrayLike | None = None,
    values: ArrayLike | None = None,
) -> tuple:
    """The three with all of their axes, or an error that says what does not fit."""
    inputs = as_array("inputs", inputs, "N", len(problem.sensors), problem.input_channels)
    if points is None:
        return inputs, None, None
    each = (len(inputs),) if np.ndim(points) == 3 else ()
    points = as_array("points", points, *each, "P", problem.box.shape[1])
    if side := dict(problem.query_encoding).get("index"):
        node = (points - problem.box[0]) / np.ptp(problem.box, axis=0) * (side - 1)
        if np.abs(node - np.clip(np.round(node), 0, side - 1)).max() > 1e-3:
            raise Refusal("this model is defined on its grid only: train with --encoding tuned")
    if values is not None:
        values = as_array("values", values, len(inputs), points.shape[-2], problem.output_channels)
    return inputs, points, values


def check_problem(config: Config, problem: Problem, parts: Parts) -> None:
    box = as_array("box", problem.box, 2, "d").astype(float)
    sensors = as_array("sensors", problem.sensors, "m", "d_s")
    if (box[1] < box[0]).any():
        raise Refusal("the box's rows must be its lower corner, then its upper one")
    if config.width < problem.output_channels:
        raise Refusal(f"--width must be at least the {problem.output_channels} output channels")
    if config.boundary == "exact" and problem.constrain is None:
        raise Refusal("--boundary exact needs a problem whose `constrain` builds it in")
    encoded = 2 if "index" in dict(problem.token_encoding) else len(problem.token_encoding)
    if parts.tokens and (sensors != sensors[0])[:, encoded:].any():
        warn(f"token_encoding covers {encoded} of the sensors' {sensors.shape[1]} coordinates")
    if problem.inputs_are not in (None, "field", "parameters"):
        raise Refusal(f"inputs_are must be 'field' or 'parameters', not {problem.inputs_are!r}")
    if config.loss == "data":
        return
    if problem.residual is None:
        raise Refusal("the physics loss needs a problem with a residual: use --loss data")
    if "index" in dict(problem.query_encoding) and parts.cross_attention:
        raise Refusal("a model defined on its grid only has no derivatives: use --loss data")
    if taken := problem.conditions.keys() & {"residual", "data", "constrain"}:
        raise Refusal(f"a condition may not be called {min(taken)!r}: rename it")
    for name, value in problem.weights.items():
        if name not in problem.conditions or not 0 <= value < np.inf:
            raise Refusal(f"weights: {name!r} must name a condition, and be 0 or more")
    for name in "output_scale", "output_offset":
        if np.shape(getattr(problem, name)) not in ((), (problem.output_channels,)):
            raise Refusal(f"{name} must be one number, or one for each output channel")
    if not (np.array(problem.output_scale) > 0).all():
        raise Refusal("output_scale must be positive")
    if ((np.abs(box) > 1e4 * (box[1] - box[0])) & (box[1] > box[0])).any():
        raise Refusal("the box is too far from 0 for physics in float32: shift its origin")


def _check_encoding(config: Config, problem: Problem, encodings: dict) -> None:
    """A task brings its own encodings, so a setting that asks for others could not act."""
    along = encodings[config.encoding](config.max_cycles)
    used = {tuple(pair) for pair in problem.query_encoding}
    if used & {along["space"], along["periodic"]} or "index" in dict(problem.token_encoding):
        return
    for name in asked_for(config).keys() & {"encoding", "max_cycles"}:
        raise Refusal(f"{flag(name)} does nothing, since this task's problem has its encodings")


def described(problem: Problem) -> dict[str, Any]:
    """What a model needs of its problem to predict, as JSON holds it."""
    names = "sensors box token_encoding query_encoding input_channels output_channels"
    names += " output_scale readout_norm coordinates"
    facts = {name: getattr(problem, name) for name in names.split()}
    return json.loads(json.dumps(facts, default=lambda x: x.tolist()))


def name_of(task: Task) -> str:
    """The `pde` of a task of your own, which follows its contents."""
    facts = [described(task.problem), list(task.problem.conditions)]
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in jax.tree.leaves([task.train, task.test]):
        digest.update(np.ascontiguousarray(array).data)
    return "own-" + digest.hexdigest()[:8]


def _count(config: Config, name: str, available: int) -> int:
    count = asked_for(config).get(name, available)
    if count > available:
        raise Refusal(f"{flag(name)} is {count}, but the task has only {available}")
    return count


def adopted(config: Config, task: Task, encodings: dict | None) -> tuple[Config, Task]:
    """A task of your own with its arrays checked, and a config that is named after it."""
    problem, given, test = task
    as_array("box", problem.box, 2, "d")
    if encodings and not config.pde.startswith("own-"):  # a saved config asks for nothing new
        _check_encoding(config, problem, encodings)
    inputs, points, values = arrays(problem, given.inputs)
    count = _count(config, "train_functions", len(inputs))
    if config.loss != "physics":
        if given.points is None or given.values is None:
            raise Refusal(f"--loss {config.loss} needs training points and values")
        solved = len(given.values) if config.loss == "both" else len(inputs)
        _, points, values = arrays(problem, inputs[:solved], given.points, given.values)
        if config.loss == "both":
            config = replace(config, labelled=_count(config, "labelled", min(solved, count)))
        values = values[: config.labelled if config.loss == "both" else count]
        points = points[: len(values)] if points.ndim == 3 else points
    train, test = type(given)(inputs[:count], points, values), type(test)(*arrays(problem, *test))
    if test.values is None and (config.loss == "data" or task.test.values is not None):
        raise Refusal("the held-out data need points and values")

    for name, x in ("inputs", train.inputs), ("values", train.values):
        if x is not None:
            sizes = np.maximum(x.max(axis=1).astype(float), -x.min(axis=1).astype(float))
            usual = np.median(sizes, axis=0)
            for i in np.flatnonzero(((sizes > 1e3 * usual) & (usual > 0)).any(axis=1))[:3]:
                warn(f"the {name} of training function {i} are over 1000 times the usual size")
    task = task._replace(train=train, test=test)
    return replace(config, pde=name_of(task), train_functions=count), task


def for_this_run(problem: Problem, start: Model | None) -> Problem:
    """The problem, with the encodings and the read-out of `start`."""
    if not start:
        return problem
    sizes = {(p.input_channels, p.output_channels, p.box.shape) for p in (start.problem, problem)}
    moved = start.shares is not None
    if len(sizes) > 1 or moved or not np.array_equal(start.problem.sensors, problem.sensors):
        raise Refusal("the model to start from has other sensors, channels or coordinates")
    if (start.problem.constrain is None) != (problem.constrain is None):
        raise Refusal("`constrain` must be in both the problem and the first model, or neither")
    kept = "token_encoding", "query_encoding", "readout_norm"
    return replace(problem, **{name: getattr(start.problem, name) for name in kept})
