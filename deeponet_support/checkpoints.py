"""Checkpoints, and the migrations that open those of every earlier format.

A checkpoint is an .npz file: the arrays of the state by their paths, and JSON under `meta`.
"""

import glob
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from solvers import InputError

from . import problems, training_range
from .console import warn
from .method import Config, Method
from .problems import Model, Problem, Scale
from .sensors import with_sensors
from .validation import ARCHITECTURE, described

FORMAT = 5  # of checkpoints and of result.json
PARAMS, OPTIMIZER, HISTORY = "state/model/params/", "state/optimizer/", "state/history/"
EARLIER = dict(  # what a setting was before it had a flag
    optimizer="muon", labelled=20, placement="after", boundary="soft", init="plain",
    activation="gelu", trunk_input="centred", schedule="power", decay_power=2.0,
)  # fmt: skip
GO_ON = "go on from it with --start, and another --out"
SUCCESSORS = {"gauss-newton": "muon", "balanced": "plain", "aligned": "paper"}


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write beside `path`, then rename: a failure leaves the old file whole."""
    for left in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.tmp"):
        left.unlink(missing_ok=True)  # from a killed write, since a path has only one writer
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


def named(tree: object, prefix: str) -> dict[str, Any]:
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {prefix + name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def under(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def nested(arrays: dict[str, Any]) -> Any:
    """Dicts and lists again, from `named` arrays."""
    keys = dict.fromkeys(name.partition("/")[0] for name in arrays)
    found = {k: arrays[k] if k in arrays else nested(under(f"{k}/", arrays)) for k in keys}
    return [found[str(i)] for i in range(len(found))] if "0" in found else found


def nested_tuples(x: object) -> Any:
    """Scales and units as they were, before JSON made lists of them."""
    return tuple(map(nested_tuples, x)) if isinstance(x, list) else x


def outputs(predict: Callable, model: Model) -> np.ndarray:
    """A few standardised predictions, by which `load` knows that the code still fits."""
    draw, (m, c_a, d) = np.random.RandomState(0), model.problem.sizes
    a, x = 0.3 * draw.normal(size=(m, c_a)), draw.uniform(size=(16, d))
    u = predict(model, model.a_scale.restore(a), model.x_scale.restore(x))
    return np.nan_to_num(model.u_scale.standardise(u), posinf=0, neginf=0)


def save(path: Path, predict: Callable, model: Model, record: dict, state: dict) -> None:
    """`record` and `state` are a run's facts and arrays, beside the model."""
    meta: dict = {"moved_to": model.problem.sensors.tolist()} if model.moved else {}
    model = replace(model, problem=model.moved.problem, moved=None) if model.moved else model
    meta |= record | vars(model.training_range) | {"format": FORMAT, "config": asdict(model.config)}
    meta["problem"], meta["outputs"] = described(model.problem), outputs(predict, model).ravel()
    meta["scales"] = model.a_scale, model.x_scale, model.u_scale
    meta["constrained"] = (constrain := model.problem.constrain) is not None
    meta["zero_on_the_edge"] = getattr(constrain, "__name__", "") == "zero_on_the_edge"
    arrays = named(model.params, PARAMS) | state | {"sketches": meta.pop("sketches")}
    arrays["meta"] = json.dumps(meta, default=lambda x: x.tolist())
    write_atomically(path, lambda file: np.savez(file, **arrays))


def config_in(path: Path, saved: dict[str, Any], config_class: type[Config]) -> Config:
    """The settings of a checkpoint or a result."""
    values = saved.get("config", {})
    if saved["format"] < 5:
        kept = {k: x for k, x in values.items() if not k.startswith(("finish_", "damping"))}
        values = EARLIER | {name: SUCCESSORS.get(value, value) for name, value in kept.items()}
    if saved["format"] > FORMAT or not values.keys() <= {f.name for f in fields(config_class)}:
        raise InputError(f"{path} was saved by a newer release, or has a setting that we lack")
    not_asked = {name: x for name, x in values.items() if name not in ARCHITECTURE.split()}
    return config_class(**values, from_preset=not_asked)


def migrate(meta: dict[str, Any], arrays: dict[str, np.ndarray], config: Config) -> None:
    """Bring formats 1 to 4 up to date, in place."""
    meta.setdefault("notes", {"columns": meta.get("columns", {})})
    if meta["format"] == 3:  # one that started from an older model took over its wide range
        meta["whole_history"] = not (meta["start"] and (np.abs(meta["readings"]) >= 25).all())
        arrays["sketches"] = np.pad(arrays["sketches"], ((0, 0), (0, 1)))
    sizes = meta.get("sizes") or under("size of ", meta.get("fingerprint", {}))
    meta["sizes"] = {k: x for k, x in sizes.items() if config.loss != "data" or k == "constrain"}

    for i in range(1, config.depth):  # further blocks get a feed-forward layer that adds zero
        w, zeros = arrays[f"{PARAMS}cross/{i}/q"], 0 * arrays[f"{PARAMS}cross/{i}/norm/bias"]
        layers = [{"w": w.T, "b": zeros}, {"w": 0 * w, "b": zeros}]  # the first must not be 0 too
        added = {"ffn": layers, "ffn_norm": {"gain": zeros + 1, "bias": zeros}}
        arrays |= named(added, f"{PARAMS}cross/{i}/")


class Saved(NamedTuple):
    path: Path
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]
    config: Config
    step: int
    finished: bool

    def params(self) -> dict[str, Any]:
        with jax.enable_x64(True):  # each array keeps its own precision
            return jax.device_put(nested(under(PARAMS, self.arrays)))

    def opt_state(self, fresh: Any) -> Any:
        """Optax's names vary by version, so its arrays are matched by their order."""
        leaves, saved = named(fresh, ""), list(under(OPTIMIZER, self.arrays).values())
        names = [name for name in leaves if self.meta["format"] >= 5 or "/ffn" not in name]
        if [np.shape(leaves[name]) for name in names] != [x.shape for x in saved]:
            raise InputError(f"{self.path} holds another optimiser's state: {GO_ON}")
        leaves |= dict(zip(names, jax.device_put(saved), strict=True))
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves.values())

    def model(self, method: Method, predict: Callable, problem: Problem | None) -> Model:
        meta, problem = self.meta, problem or self._problem(method)
        constrained = problem.constrain is not None
        if meta["constrained"] and not constrained:
            raise InputError(f"{self.path} was trained with `constrain`: load it with its problem")
        if described(problem) != meta["problem"] or constrained != meta["constrained"]:
            raise InputError(f"{self.path} was trained on another problem than the one given")
        seen, saved = training_range.unknown(problem), meta | self.arrays
        known: Any = {name: saved[name] for name in vars(seen) if saved.get(name) is not None}
        known |= {name: np.array(x) for name, x in known.items() if isinstance(x, list)}
        a, x, u = (Scale(*each) for each in nested_tuples(meta["scales"]))
        model = Model(self.params(), self.config, problem, a, x, u, method.one_head, None)
        model = replace(model, training_range=replace(seen, **known))
        self.check_outputs(predict, model)
        if not self.finished:
            warn(f"{self.path} has trained for only {self.step} of its {self.config.steps} steps")
        return with_sensors(model, meta["moved_to"], True) if "moved_to" in meta else model

    def _problem(self, method: Method) -> Problem:
        """A checkpoint holds no code, but the main file has that of its own problems."""
        facts = {"summed": False} | self.meta["problem"]
        with suppress(InputError):
            return replace(problems.of_pde(method.pde_for(self.config)), **facts)
        exact = method.pde_for(method.configure(pde="poisson", boundary="exact")).constrain
        return Problem(**facts, constrain=exact if self.meta.get("zero_on_the_edge") else None)

    def check_outputs(self, predict: Callable, model: Model) -> None:
        edited = "the network or `constrain` was edited. Undo that, or train again"
        try:
            now = outputs(predict, model)
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.path} does not fit the code ({error!r}): {edited}") from error
        then = np.reshape(self.meta.get("outputs", now), now.shape)
        tolerance = 1e-4 if self.meta["format"] >= 5 else 1e-3  # those were taken in float64
        rounding = 1e-6 * np.abs(model.u_scale.standardise(0.0)) if model.problem.constrain else 0
        if (np.abs(now - then) > tolerance * max(np.abs(then).max(), 1) + rounding).any():
            raise InputError(f"{self.path} no longer predicts what it did: {edited}")


def read(path: Path, config_class: type[Config]) -> Saved:
    with path.open("rb") as file:
        try:
            arrays = dict(np.load(file, allow_pickle=False))
            meta = json.loads(arrays.pop("meta").item())
            meta["format"] = int(meta["format"])
        except Exception as error:  # zipfile, NumPy and json each have their own ways to fail
            raise InputError(f"{path} is cut short, or is no checkpoint of this program") from error
    config = config_in(path, meta, config_class)
    if meta["format"] < 5:
        migrate(meta, arrays, config)
    step = int(arrays.get("state/step", config.steps))
    return Saved(path, meta, arrays, config, step, step == config.steps)
