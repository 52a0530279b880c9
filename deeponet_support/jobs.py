"""What the seeds of one run share, and what tells that run from every other."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import checkpoints, experience, fingerprints, scores, settings, units
from .console import say


@dataclass(frozen=True, eq=False)
class Job:
    model: Any  # with the weights to start from, or else with fresh ones
    train: Any  # as it was given
    test: Any  # less what is trained on
    data: Any  # `train`, standardised and on the device
    units: tuple  # of the physics loss
    fingerprint: dict[str, list[float]]
    start: str | None  # a digest of the weights to start from
    relative_errors: Callable

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def identity(self) -> dict[str, Any]:
        return {"start": self.start, "fingerprint": self.fingerprint}

    @cached_property
    def yardsticks(self) -> dict[str, Any]:
        standardise = self.model.a_scale.standardise
        return scores.yardsticks(self.train, self.test, standardise, self.relative_errors)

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
            raise ValueError(f"{path} holds another run ({'; '.join(changes)}): change --out")

    def resumable(self, path: Path | None, seed: int) -> checkpoints.Saved | None:
        """This seed's checkpoint, if it has begun. If not, it must have something to score."""
        if not path or not path.exists():
            if not len(self.test.inputs):
                raise ValueError("every held-out function is also trained on: hold out others")
            return None
        saved = checkpoints.read(path, type(self.config))
        self.check_same(path, saved.meta)
        if saved.meta["seed"] != seed:
            raise ValueError(f"{path} holds another run (seed {saved.meta['seed']}, not {seed})")
        return saved

    def record(self, seed: int, saved: checkpoints.Saved | None) -> dict[str, Any]:
        """What a seed's training has come to so far, beside its state."""
        if not saved:
            say(f"seed {seed}: compiling")
            times = {"train_seconds": 0.0, "compile_seconds": 0.0}
            return {"seed": seed, "units": self.units, "history": {}} | times
        say(f"seed {seed}: resuming from step {saved.step} of {self.config.steps}")
        times = {name: saved.meta[name] for name in ("train_seconds", "compile_seconds")}
        return {"seed": seed, "units": saved.units, "history": saved.history} | times

    def result(self, record: dict[str, Any], score: dict[str, Any]) -> dict[str, Any]:
        errors = {name: x for name, x in self.yardsticks.items() if name.endswith("_error")}
        result = {name: x for name, x in record.items() if name != "units"} | score | errors
        scores.warn_if_useless(result, self.config)
        return result

    def default_folder(self, *sources: str) -> Path:
        """A reader who edits a line, or a problem of their own, gets a new run."""
        sizes = [x for name, x in self.fingerprint.items() if name.startswith(("size", "weight"))]
        rounded = [f"{number:.5g}" for numbers in sizes for number in numbers]
        digest = hashlib.sha256(repr((self.config, self.start, rounded)).encode())
        for source in sources:
            digest.update(Path(source).read_bytes())
        return Path("runs") / f"{scores.cell(self.config)}-{digest.hexdigest()[:8]}"


def job(
    model: Any,
    train: Any,
    test: Any,
    data: Any,
    sizes: dict[str, list[float]],
    fingerprint: dict[str, list[float]],
    start: Any,
    relative_errors: Callable,
) -> Job:
    problem, loss = model.problem, model.config.loss
    fingerprint = fingerprint | fingerprints.of_data(model, data, test)
    fingerprint |= fingerprints.of_terms(sizes, problem.weights, problem.unit_free, loss)
    weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(start))
    digest = hashlib.sha256(weights).hexdigest()[:8] if start else None
    test, data = experience.unseen(model, test), jax.device_put(data)
    divisors = units.divisors(problem, sizes)
    return Job(model, train, test, data, divisors, fingerprint, digest, relative_errors)
