"""Checkpoints, and what it takes to open those of every earlier format.

A checkpoint is an .npz file: the arrays of the state by their paths, and JSON under `meta`.
"""

from __future__ import annotations

import glob
import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from solvers import Refusal

from . import checks, experience, fingerprints, settings
from .console import warn
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Config, Model, Problem, State

FORMAT = 4  # of checkpoints and of result.json
LACKING_IN_FORMAT_1 = dict(
    optimizer="muon", finish_share=0.2, finish_functions=32, finish_points=8, finish_rate=0.15,
    finish_momentum=0.99, damping=1e-5, labelled=20, placement="after", boundary="soft",
    init="plain",
)  # fmt: skip


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write beside `path`, then rename: a failure leaves the old file whole.

    The caller is the path's only writer, so any other temporary file of it is from a killed write.
    """
    for left in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.tmp"):
        left.unlink(missing_ok=True)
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
    return {f"{prefix}/{name(path)}": x for path, x in jax.tree.leaves_with_path(tree)}


def save(path: Path, method: Method, state: State, record: dict[str, Any]) -> None:
    state = jax.device_get(state)
    model = state.model
    usual = model.experience.means_and_sizes
    meta = {name: x for name, x in record.items() if name != "history"}
    meta |= {
        "format": FORMAT,
        "config": asdict(model.config),
        "problem": checks.described(model.problem),
        "constrained": model.problem.constrain is not None,
        "zero_on_the_edge": model.problem.constrain is method.zero_on_the_edge,
        "readings": model.experience.readings.tolist(),
        "means_and_sizes": None if np.isnan(usual).any() else usual.tolist(),
        "whole_history": model.experience.whole,
        "notes": model.experience.notes,
    }
    arrays = named(state, "state") | named(record["history"], "state/history")
    arrays |= dict(meta=json.dumps(meta), sketches=model.experience.sketches)
    write_atomically(path, partial(np.savez, **arrays))


def config_in(path: Path, saved: dict[str, Any], config_class: type[Config]) -> Config:
    """The settings of a checkpoint or a result."""
    known = {each.name for each in fields(config_class)}
    if saved["format"] > FORMAT or not saved["config"].keys() <= known:
        raise Refusal(f"{path} was saved by a newer release, or has a setting that we lack")
    values = LACKING_IN_FORMAT_1 | saved["config"]
    not_asked = {name: x for name, x in values.items() if name not in settings.ARCHITECTURE.split()}
    return config_class(**values, from_preset=not_asked)


def fingerprint_in(record: dict[str, Any]) -> dict[str, list[float]]:
    """Format 2 knew a problem's code by its terms' typical sizes. Format 1 did not at all."""
    if "sizes" in record:
        weights, unit_free = record["weighting"]
        return fingerprints.of_terms(record["sizes"], weights, unit_free, record["config"]["loss"])
    return record.get("fingerprint", {})


def nested_tuples(x: object) -> Any:
    """Scales and units as they were, before JSON made lists of them."""
    return tuple(map(nested_tuples, x)) if isinstance(x, list) else x


class Saved(NamedTuple):
    path: Path
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]
    config: Config

    @property
    def step(self) -> int:
        return int(self.arrays["state/step"])

    @property
    def history(self) -> dict[str, np.ndarray]:
        return _renamed(self.arrays, "state/history/", "")

    @property
    def finished(self) -> bool:
        return self.step == self.config.steps

    @property
    def experience(self) -> experience.Experience:
        meta, nothing = self.meta, experience.unknown(self.meta["problem"]["input_channels"])
        if meta["format"] < 3:
            return replace(nothing, notes={"columns": meta.get("columns", {})})
        readings, sketches = np.array(meta["readings"]), self.arrays["sketches"]
        if meta["format"] == 3:  # one that started from an older model took over its wide range
            whole = not (meta["start"] and (np.abs(readings) >= nothing.readings[1]).all())
            sketches = np.pad(sketches, ((0, 0), (0, 1)))
            return experience.Experience(
                readings, nothing.means_and_sizes, sketches, whole, meta["notes"]
            )
        usual = np.array(meta["means_and_sizes"] or nothing.means_and_sizes)
        return experience.Experience(
            readings, usual, sketches, meta["whole_history"], meta["notes"]
        )

    def restored(self, template: fingerprints.Tree, prefix: str) -> fingerprints.Tree:
        """The arrays, nested as those of `template` are."""
        wanted = named(template, prefix)
        for name, x in wanted.items():
            if name not in self.arrays or self.arrays[name].shape != np.shape(x):
                raise Refusal(
                    f"{self.path} has no {name} of shape {np.shape(x)}: was the model edited?"
                )
        leaves = [jnp.asarray(self.arrays[name]) for name in wanted]
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def resumed(self, method: Method, model: Model) -> State:
        """The state. Optax's names vary by version, so each moment is found by its parameter."""
        fresh = method.first_state(model)
        arrays, prefix, moments = dict(self.arrays), "state/optimizer", fresh.optimizer
        if self.step > method.descent_steps(self.config):
            fresh = method.begin_finish(fresh)
            arrays.setdefault(f"{prefix}/plain_gain", fresh.optimizer.plain_gain)
            if self.meta["format"] == 2:  # its optimiser was (Muon's moments, φ, Muon's model)
                arrays = named(fresh.optimizer._replace(moments=None), prefix) | arrays
                for old, new in ("0", "moments"), ("1/params", "phi"), ("2", "best"):
                    arrays |= _renamed(self.arrays, f"{prefix}/{old}/", f"{prefix}/{new}/")
            prefix = f"{prefix}/moments"
        saved = defaultdict(list)
        for name, x in _renamed(arrays, f"{prefix}/", "").items():
            saved["count" if x.dtype.kind == "i" else name.partition("/params/")[2]].append(x)
        for name, x in named(moments, prefix).items():
            parameter = name.partition("/params/")[2]
            if not parameter:  # a count of the steps, or a constant
                arrays[name] = saved["count"][0] if x.dtype.kind == "i" else x
            elif saved[parameter]:
                arrays[name] = saved[parameter].pop(0)
        return self._replace(arrays=arrays).restored(fresh, "state")

    def model(self, method: Method, problem: Problem | None) -> Model:
        if problem is None:
            constrain = method.zero_on_the_edge if self.meta.get("zero_on_the_edge") else None
            problem = method.Problem(**self.meta["problem"], constrain=constrain)
            if self.config.pde in method.BENCHMARKS:
                known = method.problem_for(self.config)
                problem = replace(problem, residual=known.residual, constrain=known.constrain)
        problem = self._checked_problem(problem)
        shapes = fingerprints.shapes(method, self.config, problem)
        params = self.restored(shapes, "state/model/params")
        a, x, u = (method.Scale(*each) for each in nested_tuples(self.meta["scales"]))
        sensors = method.unit_box(problem.sensors)
        model = method.Model(params, self.config, problem, a, x, u, sensors)
        self._check_model(method, model)
        return replace(model, experience=self.experience)

    def _checked_problem(self, problem: Problem) -> Problem:
        constrained = problem.constrain is not None
        if self.meta["constrained"] and not constrained:
            raise Refusal(f"{self.path} was trained with `constrain`: load it with its problem")
        same = checks.described(problem) == self.meta["problem"]
        if not same or constrained != self.meta["constrained"]:
            raise Refusal(f"{self.path} was trained on another problem than the one given")
        return problem

    def _check_model(self, method: Method, model: Model) -> None:
        if "outputs" in self.meta:
            now = {"outputs": fingerprints.outputs(method)(model)}
            if fingerprints.differences({"outputs": self.meta["outputs"]}, now):
                raise Refusal(
                    f"{self.path} no longer predicts what it did: the network or `constrain` was "
                    "edited. Undo that, or train again"
                )
        if not self.finished:
            warn(f"{self.path} has trained for only {self.step} of its {self.config.steps} steps")


def _renamed(arrays: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new + name.removeprefix(old): x for name, x in arrays.items() if name.startswith(old)}


def read(path: Path, config_class: type[Config]) -> Saved:
    with path.open("rb") as file:
        try:
            arrays = dict(np.load(file, allow_pickle=False))
            meta = json.loads(arrays.pop("meta").item())
            meta["format"] = int(meta["format"])
        except Exception as error:  # zipfile, NumPy and json each have their own ways to fail
            raise Refusal(f"{path} is cut short, or is no checkpoint of this program") from error
    return Saved(path, meta, arrays, config_in(path, meta, config_class))
