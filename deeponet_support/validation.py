"""Checks of a user's arrays, problem and settings, which come before the work."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from solvers import InputError

from .console import warn
from .method import Config
from .problems import NETWORK, Model, Problem, Task, varies

ARCHITECTURE = "variant depth width heads layers activation trunk_input init"
ARCHITECTURE += " encoding max_cycles placement boundary"


def as_array(name: str, array: ArrayLike, *shape: int | str) -> np.ndarray:
    """`array`, finite and of this shape. A letter is any size; a last axis of 1 may be absent."""
    if np.ma.is_masked(array := np.ma.asarray(array)):
        raise InputError(f"{name} have masked entries: fill them, or leave out what they belong to")
    given = np.asarray(array)
    x = given[..., None] if given.ndim == len(shape) - 1 and shape[-1] == 1 else given
    fits = all(n == want or isinstance(want, str) for n, want in zip(x.shape, shape, strict=False))
    if x.ndim != len(shape) or x.size == 0 or not fits:
        hint = ": is it transposed?" if given.ndim == 2 and len(given) == shape[1] else ""
        wanted = str(shape).replace("'", "")
        raise InputError(f"{name} must have shape {wanted}, not {given.shape}{hint}")
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real numbers, not {x.dtype}")
    if not np.isfinite(x).all():
        first = np.argwhere(~np.isfinite(x))[0].tolist()
        raise InputError(f"{name} hold NaN or infinity, first at {first}")
    return x


def arrays(problem: Problem, inputs: Any, points: Any = None, values: Any = None) -> tuple:
    """The three with all of their axes, or an error that says what does not fit."""
    inputs = as_array("inputs", inputs, "N", len(problem.sensors), problem.input_channels)
    if points is None:
        return inputs, None, None
    each = (len(inputs),) if np.ndim(points) == 3 else ()
    points = as_array("points", points, *each, "P", problem.box.shape[1])
    if side := dict(problem.query_encoding).get("index"):
        node = (points - problem.box[0]) / np.ptp(problem.box, axis=0) * (side - 1)
        if np.abs(node - np.clip(np.round(node), 0, side - 1)).max() > 1e-3:
            raise InputError("this model is defined on its grid only: train with --encoding tuned")
    if values is not None:
        values = as_array("values", values, len(inputs), points.shape[-2], problem.output_channels)
    return inputs, points, values


def check_problem(config: Config, problem: Problem) -> None:
    box = as_array("box", problem.box, 2, "d").astype(float)
    sensors = as_array("sensors", problem.sensors, "m", "d_s")
    if (box[1] < box[0]).any():
        raise InputError("the box's rows must be its lower corner, then its upper one")
    if config.width < problem.output_channels:
        raise InputError(f"--width must be at least the {problem.output_channels} output channels")
    if config.boundary == "exact" and problem.constrain is None:
        raise InputError("--boundary exact needs a problem whose `constrain` builds it in")
    encoded = 2 if "index" in dict(problem.token_encoding) else len(problem.token_encoding)
    if config.variant != 1 and (sensors != sensors[0])[:, encoded:].any():
        warn(f"token_encoding covers {encoded} of the sensors' {sensors.shape[1]} coordinates")
    if problem.inputs_are not in (None, "field", "parameters"):
        raise InputError(f"inputs_are must be 'field' or 'parameters', not {problem.inputs_are!r}")
    if config.loss == "data":
        return
    if problem.residual is None:
        raise InputError("the physics loss needs a problem with a residual: use --loss data")
    if taken := problem.conditions.keys() & {"residual", "data", "constrain"}:
        raise InputError(f"a condition may not be called {min(taken)!r}: rename it")
    for name, value in problem.weights.items():
        if name not in problem.conditions or not 0 <= value < np.inf:
            raise InputError(f"weights: {name!r} must name a condition, and be 0 or more")
    for name in "output_scale", "output_offset":
        if np.shape(getattr(problem, name)) not in ((), (problem.output_channels,)):
            raise InputError(f"{name} must be one number, or one for each output channel")
    if not (np.array(problem.output_scale) > 0).all():
        raise InputError("output_scale must be positive")
    if ((np.abs(box) > 1e4 * (box[1] - box[0])) & (box[1] > box[0])).any():
        raise InputError("the box is too far from 0 for physics in float32: shift its origin")


def hides_readings(inputs: np.ndarray, sensors: np.ndarray) -> bool:
    """Whether one scale for a channel, (N, m), makes a reading that varies invisible.

    That is harmless where the readings pass smoothly from large to small, or fall to mere noise.
    """
    moves, a = varies(inputs, 0), inputs[:: 1 + len(inputs) // 500].astype(float)
    moves &= np.abs(a).max(axis=0) > 1e-14 * np.abs(a).max() * (a.std(axis=0) > abs(a.mean(axis=0)))
    moves &= a.std(axis=0) > 0
    shared, a, sensors = a.std(), a[:, moves], sensors[moves]
    spread, changes = a.std(axis=0), a - a.mean(axis=0)
    hidden = spread < shared / 30
    if hidden.all() or not hidden.any():
        return bool(hidden.any())

    tree = KDTree(sensors)
    _, near = tree.query(sensors, k=np.arange(2, min(len(sensors), 2 * sensors.shape[1] + 1) + 1))
    i, j = np.repeat(np.arange(len(sensors)), near.shape[1]), near.ravel()  # j is beside i
    together = np.abs((changes[:, i] * changes[:, j]).mean(axis=0)) > 0.7 * spread[i] * spread[j]
    noise = hidden & (spread < 3 * spread.min()) & ~together.reshape(near.shape).any(axis=1)
    noise &= noise.sum() >= 10 and (~hidden).sum() >= 3
    _, beyond = tree.query(2 * sensors[j] - sensors[i])
    bend, rise = np.square([2 * a[:, j] - a[:, beyond] - a[:, i], a[:, j] - a[:, i]]).mean(axis=1)
    at_a_node = bend < spread[j] ** 2 / 2 + rise / 30  # the readings fall to it in a straight line
    adjacent = (
        tree.query((sensors[i] + sensors[j]) / 2)[0] > abs(sensors[i] - sensors[j]).max(1) / 3
    )
    spike = np.ptp(np.quantile(a, [0.25, 0.75], axis=0), axis=0) < spread / 10  # in a few functions
    cliff = adjacent & hidden[i] & ~hidden[j] & (spread[j] > 3 * spread[i])
    return bool((cliff & ~together & ~at_a_node & ~noise[i] & ~spike[j]).any())


def look_like_parameters(inputs: np.ndarray, sensors: np.ndarray) -> bool:
    return any(hides_readings(channel, sensors) for channel in np.moveaxis(inputs, 2, 0))


def described(problem: Problem) -> dict[str, Any]:
    """What a model needs of its problem to predict, as JSON holds it."""
    names = "sensors box token_encoding query_encoding input_channels output_channels"
    names += " output_scale readout_norm coordinates" + " summed" * problem.summed
    facts = {name: getattr(problem, name) for name in names.split()}
    return json.loads(json.dumps(facts, default=lambda x: x.tolist()))


def asked_for(config: Config) -> dict[str, Any]:
    """The settings that no preset filled in. In a plain `Config`, those off their defaults."""
    filled = vars(config)["from_preset"]
    filled = asdict(type(config)()) if filled is None else filled
    return {name: x for name, x in asdict(config).items() if (name, x) not in filled.items()}


def _count(config: Config, name: str, available: int) -> int:
    count = asked_for(config).get(name, available)
    if count > available:
        raise InputError(f"{name} is {count}, but the task has only {available}")
    return count


def adopted(config: Config, task: Task) -> tuple[Config, Task]:
    """A task of your own with its arrays checked, and a config that is named after it."""
    problem, given, test = task
    check_problem(config, problem)
    inputs, points, values = arrays(problem, given.inputs)
    count = _count(config, "train_functions", len(inputs))
    if config.loss != "physics":
        if given.points is None or given.values is None:
            raise InputError(f"--loss {config.loss} needs training points and values")
        solved = len(given.values) if config.loss == "both" else len(inputs)
        _, points, values = arrays(problem, inputs[:solved], given.points, given.values)
        if config.loss == "both":
            config = replace(config, labelled=_count(config, "labelled", min(solved, count)))
        values = values[: config.labelled if config.loss == "both" else count]
        points = points[: len(values)] if points.ndim == 3 else points
    if problem.test_sensors is not None:
        problem = replace(problem, sensors=problem.test_sensors)
    train, test = type(given)(inputs[:count], points, values), type(test)(*arrays(problem, *test))
    if test.values is None and (config.loss == "data" or task.test.values is not None):
        raise InputError("the test data need points and values")

    for name, x in ("inputs", train.inputs), ("values", train.values):
        if x is not None:
            sizes = np.maximum(x.max(axis=1).astype(float), -x.min(axis=1).astype(float))
            usual = np.median(sizes, axis=0)
            for i in np.flatnonzero(((sizes > 1e3 * usual) & (usual > 0)).any(axis=1))[:3]:
                warn(f"the {name} of training function {i} are over 1000 times the usual size")
    digest = sha256(json.dumps([described(task.problem), list(problem.conditions)]).encode())
    for x in filter(lambda x: x is not None, [*train, *test]):
        digest.update(np.ascontiguousarray(x).data)
    config = replace(config, pde=f"own-{digest.hexdigest()[:8]}", train_functions=count)
    return config, task._replace(train=train, test=test)


def checked_seeds(seeds: Sequence[int], checkpoint_every: int) -> list[int]:
    if not len(seeds) or not all(0 <= k < 2**31 and k % 1 == 0 for k in seeds):
        raise InputError("--seeds must be whole numbers from 0 to 2^31 - 1")
    if checkpoint_every < 1 or checkpoint_every % 1:
        raise InputError("--checkpoint-every must be a whole number of at least 1")
    return list(dict.fromkeys(map(int, seeds)))


def architecture(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ARCHITECTURE.split()}


def inherited_config(config: Config, start: Model) -> Config:
    """The config, with the architecture of the model `start`, which is to train further."""
    kept, asked = architecture(start.config), asked_for(config)
    if vars(config)["from_preset"] is None:  # nothing tells its defaults from what was asked for
        asked = architecture(config) | asked
    for name, value in kept.items():
        if asked.get(name, value) != value:
            raise InputError(f"the model to start from has {name} {value}: leave that as is")
    return replace(config, **kept)


def inherited_problem(problem: Problem, start: Model) -> Problem:
    """The problem, with the encodings and the read-out of `start`."""
    old = start.problem
    sizes = {(p.input_channels, p.output_channels, p.box.shape) for p in (old, problem)}
    if len(sizes) > 1 or start.moved or not np.array_equal(old.sensors, problem.sensors):
        raise InputError("the model to start from has other sensors, channels or coordinates")
    if (old.constrain is None) != (problem.constrain is None):
        raise InputError("`constrain` must be in both the problem and the first model, or neither")
    declared = "parameters" if np.ndim(start.a_scale.size) > 1 else "field"
    if problem.inputs_are not in (None, declared):
        raise InputError("the model to start from keeps its scales: drop inputs_are")
    return replace(problem, **{name: getattr(old, name) for name in NETWORK})
