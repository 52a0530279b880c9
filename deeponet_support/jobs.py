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

import solvers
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
    units,
)
from .console import busy, say
from .host import meanwhile
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Config, Data, Model, Task


@dataclass(frozen=True, eq=False)
class Job:
    method: Method
    model: Model  # with the weights to start from, or else with fresh ones
    train: Data  # as it was given
    held_out: Data
    start: str | None  # a digest of the weights to start from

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
    def sizes(self) -> dict[str, list[float]]:
        return units.typical_sizes(self.method, self.model, self.train.inputs)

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

    @property
    def identity(self) -> dict[str, Any]:
        return {"start": self.start, "fingerprint": self.fingerprint}

    @cached_property
    def yardsticks(self) -> dict[str, Any]:
        return scores.yardsticks(self.method, self.train, self.test, self.model.a_scale)

    def check_same(self, path: Path, saved: dict[str, Any]) -> None:
        """Refuse the record of another run."""
        config = checkpoints.config_in(path, saved, type(self.config))
        found = asdict(config) | {"start": saved.get("start")}
        wanted = settings.acting(asdict(self.config)) | {"start": self.start}
        changes = [
            f"{name} {found[name]}, not {x}" for name, x in wanted.items() if found[name] != x
        ]
        edited = fingerprints.differences(checkpoints.fingerprint_in(saved), self.fingerprint)
        if edited and not changes:
            changes = [f"the code or the data was edited: {', '.join(edited)}"]
        if changes:
            raise Refusal(f"{path} holds another run ({'; '.join(changes)}): change --out")

    def resumable(self, path: Path | None, seed: int) -> checkpoints.Saved | None:
        """This seed's checkpoint, if it has begun. If not, it must have something to score."""
        if not path or not path.exists():
            if not len(self.test.inputs):
                raise Refusal("every held-out function is also trained on: hold out others")
            return None
        saved = checkpoints.read(path, type(self.config))
        self.check_same(path, saved.meta)
        if saved.meta["seed"] != seed:
            raise Refusal(f"{path} holds another run (seed {saved.meta['seed']}, not {seed})")
        return saved

    def record(self, seed: int, saved: checkpoints.Saved | None) -> dict[str, Any]:
        """What a seed's training has come to so far, beside its state."""
        if not saved:
            say(f"seed {seed}: compiling")
            times = {"train_seconds": 0.0, "compile_seconds": 0.0}
            divisors = units.divisors(self.model.problem, self.sizes)
            return {"seed": seed, "units": divisors, "history": {}} | times
        say(f"seed {seed}: resuming from step {saved.step} of {self.config.steps}")
        times = {name: saved.meta[name] for name in ("train_seconds", "compile_seconds")}
        return {"seed": seed, "units": saved.units, "history": saved.history} | times

    def result(self, record: dict[str, Any], score: dict[str, Any]) -> dict[str, Any]:
        errors = {name: x for name, x in self.yardsticks.items() if name.endswith("_error")}
        result = {name: x for name, x in record.items() if name != "units"} | score | errors
        scores.warn_if_useless(result, self.config)
        return result

    def default_folder(self) -> Path:
        """A reader who edits a line, or a problem of their own, gets a new run."""
        sizes = [x for name, x in self.fingerprint.items() if name.startswith(("size", "weight"))]
        rounded = [f"{number:.5g}" for numbers in sizes for number in numbers]
        digest = hashlib.sha256(repr((self.config, self.start, rounded)).encode())
        for source in vars(self.method)["__file__"], solvers.__file__:
            digest.update(Path(source).read_bytes())
        return Path("runs") / f"{scores.cell(self.config)}-{digest.hexdigest()[:8]}"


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
        fresh = None if start else meanwhile(method.init_params, jax.random.key(0), config, problem)
        _, train, test = task or method.benchmark(config)
        model = method.new_model(fresh.result() if fresh else {}, config, problem, train)
        model = replace(model, a_scale=scales.of_readings(model.a_scale, train.inputs, problem))
    digest = None
    if start:
        kept: dict = {k: getattr(start, k) for k in ("params", "a_scale", "x_scale", "u_scale")}
        model = replace(model, **kept)
        weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(start))
        digest = hashlib.sha256(weights).hexdigest()[:8]
    seen = experience.gained(model.a_scale, train.inputs, start, notes)
    return Job(method, replace(model, experience=seen), train, test, digest)
