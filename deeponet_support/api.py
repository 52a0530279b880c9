"""What the main file's `run`, `run_seeds`, `load`, `predict` and command do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from solvers import Refusal

from . import (
    checkpoints,
    experience,
    figures,
    fingerprints,
    folders,
    jobs,
    moved_sensors,
    progress,
    scores,
    settings,
    units,
)
from .flags import exit_status
from .host import on_host
from .method import Method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from deeponet_attention import Config, Model, Problem, State, Task


class Support:
    def __init__(self, definitions: dict[str, Any]) -> None:
        self.method = Method(definitions)

    def command(
        self, seeds: Sequence[int], out: Path | None = None, checkpoint_every: int = 1000,
        start: Path | None = None, **given: object,
    ) -> int:  # fmt: skip
        def work() -> None:
            first = self.load(start, None) if start else None
            if first and first.config.pde not in self.method.BENCHMARKS:
                raise Refusal(f"{start} has a task of its own: use examples/own_data.py --start")
            kept = settings.architecture(first.config) | {"pde": first.config.pde} if first else {}
            config = self.method.configure(**kept | given)
            self.run_seeds(config, seeds, out, None, checkpoint_every, first, None)

        return exit_status(work)

    def run(
        self, config: Config, seed: int, task: Task | None, checkpoint: str | Path | None,
        every: int, start: Model | None,
    ) -> tuple[Model, dict[str, Any]]:  # fmt: skip
        (seed,) = settings.checked_seeds([seed], every)
        self.method.forget_compiled()
        job = jobs.plan(self.method, config, task, start)
        with folders.own_checkpoint(checkpoint) as path:
            return self.train_seed(job, seed, path, every)

    def run_seeds(
        self, config: Config, seeds: Sequence[int], out: str | Path | None, task: Task | None,
        every: int, start: Model | None, notes: Mapping[str, Any] | None,
    ) -> dict[str, Any]:  # fmt: skip
        seeds = settings.checked_seeds(seeds, every)
        self.method.forget_compiled()
        job = jobs.plan(self.method, config, task, start, notes)
        with folders.claimed(Path(out or job.default_folder()), job, seeds) as folder:
            for seed in folder.unfinished():
                model, result = self.train_seed(folder.job, seed, folder.checkpoint(seed), every)
                folder.add(result, self.draw(model, result))
            return folder.summary()

    def train_seed(
        self, job: jobs.Job, seed: int, path: Path | None, every: int
    ) -> tuple[Model, dict[str, Any]]:
        saved = job.resumable(path, seed)
        job = job.following(saved.path, saved.meta) if saved else job.checked_for_a_new_seed()
        method, record = self.method, job.record(seed, saved)
        outputs = fingerprints.outputs(method)

        def save(state: State) -> None:
            if path:
                predicted = {"outputs": outputs(replace(job.model, params=state.model.params))}
                checkpoints.save(path, method, state, job.identity | record | predicted)

        with jax.enable_x64(job.in_float64(saved)):
            init_key, key = method.seed_keys(seed)
            problem = units.divided(job.model.problem, job.units)
            model = replace(job.model, problem=problem, mix=job.mix)
            with on_host():
                if not job.start:
                    model = replace(model, params=method.init_params(init_key, job.config, problem))
                state = saved.resumed(method, model) if saved else method.first_state(model)
            model = progress.follow(method, state, job.data, key, record, save, int(every)).model
            result = job.result(record, scores.score(method, model, job.test))
        return replace(job.model, params=model.params), result

    def load(self, path: str | Path, problem: Problem | None) -> Model:
        self.method.forget_compiled()
        return checkpoints.read(Path(path), self.method.Config).model(self.method, problem)

    def with_sensors(self, model: Model, sensors: ArrayLike, extrapolate: bool) -> Model:
        self.method.forget_compiled()
        has_branch = self.method.VARIANTS[model.config.variant].branch
        return moved_sensors.moved(model, sensors, has_branch, extrapolate)

    def predict(
        self, model: Model, inputs: ArrayLike, points: ArrayLike, sensors: ArrayLike | None,
        extrapolate: bool,
    ) -> np.ndarray:  # fmt: skip
        model = model if sensors is None else self.with_sensors(model, sensors, extrapolate)
        u = experience.for_each_function(self.method.apply, model, inputs, points, extrapolate)
        return u[..., 0] if np.ndim(inputs) == 2 and u.shape[-1] == 1 else u

    def draw(self, model: Model, result: dict[str, Any]) -> Figure:
        a, points, _ = result["example"]
        predicted = self.predict(model, a, points, None, extrapolate=True)[0, :, 0]
        return figures.of_run(model, result, predicted, self.method.descent_steps(model.config))
