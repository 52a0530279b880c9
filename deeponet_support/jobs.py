"""What the seeds of one run share, and what tells that run from every other."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from solvers import Refusal

from . import (
    checkpoints,
    checks,
    experience,
    fingerprints,
    scales,
    scores,
    settings,
    shortcuts,
    trials,
    units,
)
from .checkpoints import nested_tuples
from .console import busy, say, warn
from .host import meanwhile, on_host
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Config, Data, Model, Scale, Task


@dataclass(frozen=True, eq=False)
class Job:
    method: Method
    model: Model  # with the weights to start from, or else with fresh ones
    train: Data  # as it was given
    held_out: Data
    start: Model | None
    sizes: dict[str, list[float]]  # of the problem's terms
    units: tuple  # by which those are divided
    code: str  # a digest of the two source files

    @property
    def config(self) -> Config:
        return self.model.config

    @cached_property
    def data(self) -> Data:
        return self.method.standardised(self.model, self.train)

    @cached_property
    def test(self) -> Data:
        return experience.unseen(self.model, self.held_out)

    @cached_property
    def mix(self) -> Callable:
        return shortcuts.quickest(self.method, self.model)

    @cached_property
    def fingerprint(self) -> dict[str, list[float]]:
        problem = self.model.problem
        with busy("checking the code and the data"):
            found = fingerprints.of_method(self.method, self.model, self.data)
            found |= fingerprints.of_data(self.model, self.data, self.held_out)
        weighting = problem.weights, problem.unit_free
        return found | fingerprints.of_terms(self.sizes, *weighting, self.config.loss)

    @cached_property
    def task_numbers(self) -> dict[str, list[float]]:
        if not self.config.pde.startswith("own-"):
            return {}
        return fingerprints.of_task(self.method, self.model.problem, self.train, self.held_out)

    @cached_property
    def start_digest(self) -> str | None:
        weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(self.start))
        return hashlib.sha256(weights).hexdigest()[:8] if self.start else None

    @property
    def scales(self) -> tuple[Scale, Scale, Scale]:
        return self.model.a_scale, self.model.x_scale, self.model.u_scale

    @property
    def identity(self) -> dict[str, Any]:
        """What each of this run's files records, beside its settings."""
        return {
            "start": self.start_digest,
            "code": self.code,
            "task": self.task_numbers,
            "inputs_are": self.model.problem.inputs_are,
            "scales": self.scales,
            "units": self.units,
            "fingerprint": self.fingerprint,
        }

    @cached_property
    def yardsticks(self) -> dict[str, Any]:
        return scores.yardsticks(self.method, self.train, self.test, self.model.a_scale)

    def following(self, path: Path, saved: dict[str, Any]) -> Job:
        """This job with the name, scales and units of a saved record, if that is of this run."""
        found = asdict(checkpoints.config_in(path, saved, type(self.config)))
        found["start"], name = saved.get("start"), found["pde"]
        wanted = settings.acting(asdict(self.config)) | {"start": self.start_digest}
        if saved.get("task") and self.task_numbers:
            del wanted["pde"]
        _refuse(path, [f"{k} {found[k]}, not {x}" for k, x in wanted.items() if found[k] != x])
        if other := fingerprints.differences(saved.get("task", {}), self.task_numbers):
            _refuse(path, [f"the task has other {', '.join(other)}"])
        if "scales" not in saved:  # a result.json of format 3 or before
            return self

        a, x, u = (self.method.Scale(*each) for each in nested_tuples(saved["scales"]))
        divisors = nested_tuples(saved.get("units", []))
        if not self.start:
            _refuse(path, self._declared_otherwise(a, u, saved.get("inputs_are")))
        if (name, (a, x, u), divisors) == (self.config.pde, self.scales, self.units):
            return self
        seen = experience.gained(a, self.train.inputs, self.start, self.model.experience.notes)
        model = replace(self.model, config=replace(self.config, pde=name), experience=seen)
        return replace(self, model=replace(model, a_scale=a, x_scale=x, u_scale=u), units=divisors)

    def _declared_otherwise(self, a_scale: Scale, u_scale: Scale, was: str | None) -> list[str]:
        """Saved scales replace those that we fit, but not those that the user states."""
        declared = was or self.model.problem.inputs_are
        if declared and np.shape(a_scale) != np.shape(self.model.a_scale):
            return [f"its inputs are {'parameters' if np.ndim(a_scale.size) > 1 else 'a field'}"]
        change = np.subtract(u_scale, self.model.u_scale) / u_scale.size
        if self.config.loss != "data" and np.abs(change).max() > fingerprints.TOLERANCE:
            return ["it has another output_scale or output_offset"]
        return []

    def check_same(self, path: Path, saved: dict[str, Any], finished: bool = True) -> None:
        """Refuse the record of another run. Only an unfinished one may outlast a change of code."""
        job, numbers = self.following(path, saved), checkpoints.fingerprint_in(saved)
        edited = fingerprints.differences(numbers, job.fingerprint)
        if edited == ["initial values"] and not self.start:  # JAX draws others in its 64-bit mode
            with on_host(), jax.enable_x64(not jax.enable_x64.value):
                other = self.method.init_params(jax.random.key(0), job.config, job.model.problem)
            drawn = {"initial values": fingerprints.summary(other)}
            edited = fingerprints.differences(numbers, job.fingerprint | drawn)
        if edited:
            _refuse(path, [f"the code or the data was edited: {', '.join(edited)}"])
        if finished and saved.get("code", self.code) != self.code:
            _refuse(path, ["the main file or solvers.py has since been edited or upgraded"])

    def resumable(self, path: Path | None, seed: int) -> checkpoints.Saved | None:
        """This seed's checkpoint, if it has begun."""
        if not path or not path.exists():
            return None
        saved = checkpoints.read(path, type(self.config))
        self.check_same(path, saved.meta, saved.finished)
        if saved.meta["seed"] != seed:
            _refuse(path, [f"seed {saved.meta['seed']}, not {seed}"])
        return saved

    def checked_for_a_new_seed(self) -> Job:
        """What is refused here never stops a run that has begun."""
        if not len(self.test.inputs):
            raise Refusal("every held-out function is also trained on: hold out others")
        problem = self.model.problem
        settled = self.start or problem.inputs_are or np.ndim(self.model.a_scale.size) > 1
        if not settled and scales.look_like_parameters(self.train.inputs, problem.sensors):
            raise Refusal(
                "the readings differ so much that they may be parameters in different units. "
                "If so, give inputs_are='parameters' or --inputs-are parameters, and each gets a "
                "scale of its own. If they are samples of one quantity, say 'field' instead"
            )
        return self

    def in_float64(self, saved: checkpoints.Saved | None) -> bool:
        """Weights that exist go on in their own precision. New ones follow JAX's mode."""
        if saved:
            return saved.arrays["state/model/params/trunk/0/w"].dtype == np.float64
        return self.model.params["trunk"][0]["w"].dtype == np.float64

    def record(self, seed: int, saved: checkpoints.Saved | None) -> dict[str, Any]:
        """What a seed's training has come to so far, beside its state."""
        if not saved:
            say(f"seed {seed}: compiling")
            times = {"train_seconds": 0.0, "compile_seconds": 0.0}
            return {"seed": seed, "history": {}} | times
        say(f"seed {seed}: resuming from step {saved.step} of {self.config.steps}")
        if saved.meta.get("code", self.code) != self.code:
            warn(f"the source has changed since {saved.path} was saved; its remaining steps use it")
        times = {name: saved.meta[name] for name in ("train_seconds", "compile_seconds")}
        return {"seed": seed, "history": saved.history} | times

    def result(self, record: dict[str, Any], score: dict[str, Any]) -> dict[str, Any]:
        errors = {name: x for name, x in self.yardsticks.items() if name.endswith("_error")}
        result = record | score | errors
        scores.warn_if_useless(result, self.config)
        return result

    def default_folder(self) -> Path:
        """A reader who edits a line, or a problem of their own, gets a new run."""
        sizes = [x for name, x in self.fingerprint.items() if name.startswith(("size", "weight"))]
        rounded = [f"{number:.5g}" for numbers in sizes for number in numbers]
        facts = self.config, self.start_digest, rounded, self.model.problem.inputs_are, self.code
        digest = hashlib.sha256(repr(facts).encode())
        return Path("runs") / f"{scores.cell(self.config)}-{digest.hexdigest()[:8]}"


def _refuse(path: Path, changes: list[str]) -> None:
    if changes:
        raise Refusal(f"{path} holds another run ({'; '.join(changes)}): change --out")


def plan(
    method: Method, config: Config, task: Task | None = None, start: Model | None = None,
    notes: Mapping[str, Any] | None = None,
) -> Job:  # fmt: skip
    """Check what is asked for, then make what the seeds of a run share."""
    config = settings.checked(settings.inherit(config, start) if start else config)
    if task:
        config, task = checks.adopted(config, task, None if start else method.ENCODINGS)
    problem = checks.for_this_run(task.problem if task else method.problem_for(config), start)
    checks.check_problem(config, problem, method.VARIANTS[config.variant])
    settings.check_size(method, config, problem)

    with busy("preparing the data"):
        with on_host():
            key = jax.random.key(0)
            fresh = None if start else meanwhile(method.init_params, key, config, problem)
        _, train, test = task or method.benchmark(config)
        model = method.new_model(fresh.result() if fresh else {}, config, problem, train)
        if problem.inputs_are == "parameters":
            model = replace(model, a_scale=scales.of_parameters(method, train.inputs))
        if start:
            if problem.inputs_are and np.shape(start.a_scale) != np.shape(model.a_scale):
                raise Refusal("the model to start from keeps its scales: drop inputs_are")
            kept: dict = {k: getattr(start, k) for k in ("params", "a_scale", "x_scale", "u_scale")}
            model = replace(model, **kept)
        seen = experience.gained(model.a_scale, train.inputs, start, notes)
        trials.check(method, model, train.inputs)
        sizes = units.typical_sizes(method, model, train.inputs)
    model, divisors = replace(model, experience=seen), units.divisors(problem, sizes)
    return Job(method, model, train, test, start, sizes, divisors, fingerprints.syntax(method))
