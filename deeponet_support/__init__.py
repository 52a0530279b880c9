"""What any training program needs, and what a user's own problem does.

The main file hands its definitions to `Support`, and takes that object's methods as its own.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from solvers import InputError

from . import checkpoints, folders, plotting, problems, runs, training_range
from .console import exit_status
from .method import Config, Method
from .problems import Model, Problem, Task
from .sensors import for_testing, input_at, with_sensors  # noqa: F401
from .validation import architecture, checked_seeds


class Support:
    def __init__(self, definitions: dict[str, Any]) -> None:
        self.method = Method(definitions)
        self._at_points: Any = jax.jit(partial(problems.at_points, self.method))

    def plan(self, config: Config, *more: Any) -> runs.Job:
        self._at_points.clear_cache()  # to free its memory, and to use the code as it now is
        return runs.plan(self.method, self._predict, config, *more)

    def command(
        self, seeds: Sequence[int], out: Path | None = None, checkpoint_every: int = 1000,
        start: Path | None = None, **given: object,
    ) -> int:  # fmt: skip
        def work() -> None:
            first = self.load(start) if start else None
            if first and first.config.pde.startswith("own-"):
                raise InputError(f"{start} has a task of its own: use examples/own_data.py --start")
            kept = architecture(first.config) | {"pde": first.config.pde} if first else {}
            config = self.method.configure(**kept | given)
            self.run_seeds(config, seeds, out, None, checkpoint_every, first)

        return exit_status(work)

    def benchmark(self, config: Config, validation: bool = False) -> Task:
        """One of the paper's problems, with its data. To tune, score on the `validation` set."""
        problem = problems.of_pde(self.method.pde_for(config))
        return Task(problem, *self.method.data_sets(config, validation))

    def run(
        self, config: Config, seed: int = 0, task: Task | None = None,
        checkpoint: str | Path | None = None, checkpoint_every: int = 1000,
        start: Model | None = None,
    ) -> tuple[Model, dict[str, Any]]:  # fmt: skip
        """Train and score a new model, or `start`. A `checkpoint` is resumed from and saved to."""
        (seed,) = checked_seeds([seed], checkpoint_every)
        job = self.plan(config, task, start)
        with folders.own_checkpoint(checkpoint) as path:
            return job.run(seed, path, checkpoint_every)

    def run_seeds(
        self, config: Config, seeds: Sequence[int] = (0,), out: str | Path | None = None,
        task: Task | None = None, checkpoint_every: int = 1000, start: Model | None = None,
        notes: Mapping[str, Any] | None = None,  # to keep with the model, as JSON
    ) -> dict[str, Any]:  # fmt: skip
        """What the command line does: `run` each unfinished seed, and keep its files in `out`."""
        seeds = checked_seeds(seeds, checkpoint_every)
        job = self.plan(config, task, start, notes)
        with folders.claimed(Path(out or f"runs/{job.name}"), job, seeds) as folder:
            for seed in folder.unfinished():
                model, result = folder.job.run(seed, folder.checkpoint(seed), checkpoint_every)
                folder.add(result, self.draw(model, result))
            return folder.summary()

    def load(self, path: str | Path, problem: Problem | None = None) -> Model:
        """The model in a checkpoint. A problem of your own brings back its code."""
        self._at_points.clear_cache()
        saved = checkpoints.read(Path(path), self.method.Config)
        return saved.model(self.method, self._predict, problem)

    def save(self, model: Model, path: str | Path) -> None:
        """Keep any model, for `load`."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        checkpoints.save(Path(path), self._predict, model, {}, {})

    def apply(self, model: Model, a: Array, points: Array) -> Array:
        """(m, c_a), (P, d) -> (P, c_u), in physical units. It is pure, for `grad` and `jit`."""
        (m, c_a, d), (a_scale, x_scale, u_scale) = model.problem.sizes, model.outer_scales
        if a.shape != (m, c_a) or points.shape[1:] != (d,):
            given = f"{a.shape} and {points.shape}"
            raise InputError(f"apply takes ({m}, {c_a}) and (P, {d}), not {given}: see jax.vmap")
        u = self._at_points(model, a_scale.standardise(a), x_scale.standardise(points))
        return u_scale.restore(u)

    def _predict(self, model: Model, a: np.ndarray, points: np.ndarray) -> np.ndarray:
        """As `apply`, but NumPy scales in float64, so that an offset costs no digits."""
        a_scale, x_scale, u_scale = model.outer_scales
        with jax.enable_x64(model.dtype == np.float64):
            u = self._at_points(model, a_scale.standardise(a), x_scale.standardise(points))
        return u_scale.restore(np.asarray(u, float))

    def predict(
        self, model: Model, inputs: Any, points: Any, sensors: ArrayLike | None = None,
        extrapolate: bool = False,
    ) -> np.ndarray:  # fmt: skip
        """(N, m, c_a), (P, d) or (N, P, d) -> (N, P, c_u). Axes of length 1 may be left out."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((model, inputs, points))):
            raise InputError("predict cannot run under grad, jit or vmap: use apply")
        model = model if sensors is None else with_sensors(model, sensors, extrapolate)
        a, x, (m, c_a, d) = np.ma.array(inputs), np.ma.array(points), model.problem.sizes
        one_function = a.shape == (m,) or a.shape == (m, c_a) != (1, 1)
        one_point = x.ndim == 0 or (x.shape == (d,) and d > 1)
        a, x = a[None] if one_function else a, x.reshape(1, -1) if one_point else x
        u = training_range.for_each_function(self._predict, model, a, x, extrapolate)
        u = u[..., 0] if a.ndim == 2 and u.shape[-1] == 1 else u
        u = u[:, 0] if one_point else u
        return u[0] if one_function else u

    def draw(self, model: Model, result: dict[str, Any]) -> Any:
        """A matplotlib figure of the first test function (its first channel), and of the loss."""
        (a, points, _), model = result["example"], for_testing(model)
        predicted = self.predict(model, a, points, extrapolate=True)[0, :, 0]
        return plotting.of_run(model, result, predicted)
