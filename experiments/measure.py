"""Measurements of time and memory, one to a process:  python measure.py NAME SETTINGS_AS_JSON"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da
from deeponet_support import host, progress, scores, shortcuts
from deeponet_support.jobs import plan
from solvers import one_lapack_thread

ROUNDS = 9
ROUND_SECONDS = 0.2  # for each phase of each cell, unless one stretch takes longer


class Trainer:
    """An untrained model, whose compiled steps can be timed."""

    def __init__(self, config: da.Config, problem: da.Problem, train: da.Data) -> None:
        init_key, self.key = da.seed_keys(0)
        method, switch = da.support().method, da.descent_steps(config)
        with host.on_host():
            model = da.new_model(da.init_params(init_key, config, problem), config, problem, train)
            state = da.first_state(replace(model, mix=shortcuts.quickest(method, model)))
        self.state, self.data = progress.on_device(state), da.standardised(model, train)
        self.phases = [p for p in (range(switch), range(switch, config.steps)) if p]
        for compiling in progress.warm_up(method, self.state, self.data, self.key).values():
            compiling.result()

    @one_lapack_thread()
    def step_ms(self, phase: range, stretches: int) -> float:
        config = self.state.model.config
        finishing = phase.start == da.descent_steps(config)
        state = da.begin_finish(self.state) if finishing else self.state
        schedule, clock = (config.learning_rate, phase.stop), time.perf_counter()
        for _ in range(stretches):
            if finishing:
                state, _ = da.finish(state, self.data, self.key, 2**30)
            else:
                state, _ = da.descend(state, self.data, self.key, 2**30, schedule)
        jax.block_until_ready(state)
        return 1e3 * (time.perf_counter() - clock) / (stretches * da.STRETCH)

    def timer(self) -> Callable[[], float]:
        """Each call measures the milliseconds of a mean step."""
        seconds = [self.step_ms(phase, 1) * da.STRETCH / 1e3 for phase in self.phases]
        counts = [int(np.clip(ROUND_SECONDS / each, 1, 50)) for each in seconds]
        pairs, steps = list(zip(self.phases, counts, strict=True)), self.phases[-1].stop
        return lambda: sum(len(phase) * self.step_ms(phase, n) for phase, n in pairs) / steps


def step_times(trainers: list[Trainer], rounds: int = 0) -> np.ndarray:  # (rounds, trainers)
    """Milliseconds a step, over both phases. The trainers take turns, and so share the noise."""
    timers = [trainer.timer() for trainer in trainers]
    return np.array([[ms() for ms in timers] for _ in range(rounds or ROUNDS)])


def on_noise(config: da.Config, problem: da.Problem) -> Trainer:
    """What the numbers are does not change what a step costs."""
    draw = np.random.default_rng(0).random
    data = da.Data(draw((200, len(problem.sensors), 1)), draw((1000, 2)), draw((200, 1000, 1)))
    return Trainer(config, problem, data)


def training(**settings: Any) -> dict[str, Any]:
    """One whole run, with its times."""
    config = da.configure(**settings)
    _, result = da.run(config)
    kept = "error_mean error_std train_seconds compile_seconds inference_ms parameters"
    step_ms = 1e3 * result["train_seconds"] / config.steps
    return {name: result[name] for name in kept.split()} | {"step_ms": step_ms}


def resumable(seeds: int = 1, **settings: Any) -> dict[str, Any]:
    """Untimed runs, as the command line makes them: their checkpoints are under runs/."""
    result = da.run_seeds(da.configure(**settings), range(seeds))
    by_seed = [entry["error_mean"] for entry in result["runs"]]
    return {"error_mean": result["error_mean"], "seed_errors": by_seed}


def prepare(**settings: Any) -> dict[str, Any]:
    """Compile a run's steps into JAX's cache on disk, without taking one."""
    job = plan(da.support().method, da.configure(**settings))
    state = progress.on_device(da.first_state(replace(job.model, mix=job.mix)))
    da.descend.lower(state, job.data, jax.random.key(0), 0, (1.0, 1)).compile()
    if job.config.optimizer == "gauss-newton":
        da.finish.lower(da.begin_finish(state), job.data, jax.random.key(0), 0).compile()
    return {}


def cell_times(cells: list[dict[str, Any]]) -> dict[str, Any]:
    """A few steps of each cell, in turns. A physics step has an equal data step beside it.

    They compile side by side, and none is timed until all have. One that fails spares the rest.
    """
    configs = [da.configure(**settings) for settings in cells]
    with_data = [replace(config, loss="data") for config in configs]
    data = {pde: da.data_set(pde, 0, 100) for pde in {config.pde for config in configs}}

    def compiled(config: da.Config) -> Trainer:
        trainer = Trainer(config, da.problem_for(config), data[config.pde])
        if config in configs:
            da.predict(trainer.state.model, data[config.pde].inputs[:1], data[config.pde].points)
        return trainer

    with ThreadPoolExecutor(host.cores()) as threads:
        pending = {c: threads.submit(compiled, c) for c in dict.fromkeys(configs + with_data)}
    trainers = {c: future.result() for c, future in pending.items() if not future.exception()}
    rounds = step_times(list(trainers.values())).round(4).T
    ms = dict(zip(trainers, rounds.tolist(), strict=False))

    def times(config: da.Config, data_config: da.Config) -> dict[str, Any]:
        if error := pending[config].exception() or pending[data_config].exception():
            return {"failure": f"{type(error).__name__}: {error}"[:300]}
        predict = partial(da.predict, trainers[config].state.model)
        inputs, points, _ = data[config.pde]
        return {
            "step_ms": ms[config],
            "data_step_ms": ms[data_config],
            "inference_ms": scores.inference_ms(predict, inputs[:1], points),
            "device": jax.devices()[0].device_kind,
        }

    return {"cells": list(map(times, configs, with_data))}


def step_ratio(pde: str) -> dict[str, Any]:
    settings = dict(pde=pde, loss="physics", optimizer="muon")
    (timed,) = cell_times([settings])["cells"]
    return {"ratio": float(np.median(np.divide(timed["step_ms"], timed["data_step_ms"])))}


def scaling(variant: int, tenfold: str) -> dict[str, Any]:
    """A Muon step of `dr` with the data loss, with ten times the functions, points or sensors."""
    config = da.configure(variant=variant, optimizer="muon")
    sizes = dict(functions=config.functions, points=config.points, sensors=100)
    n, points, m = (size * (10 if name == tenfold else 1) for name, size in sizes.items())
    config = replace(config, functions=n, points=points)
    problem = replace(da.diffusion_reaction(config), sensors=da.unit_grid(m))
    ms = step_times([on_noise(config, problem)])
    return {"step_ms": float(np.median(ms))}


def million_points(pde: str) -> dict[str, Any]:
    """`predict` with an untrained variant 2, compiling included."""
    config = da.configure(pde=pde, train_functions=2)
    job = plan(da.support().method, config)
    points, clock = da.unit_grid(1000, 1000), time.perf_counter()
    da.predict(job.model, job.train.inputs[:1], points)
    return {"seconds": time.perf_counter() - clock}


def peer_data(path: str, validation: bool) -> dict[str, Any]:
    """Save, for DeepXDE, the very functions and points of our `dr` runs."""
    _, train, test = da.benchmark(da.configure(pde="dr"), validation)
    arrays = dict(inputs=train.inputs, values=train.values)
    arrays |= dict(test_inputs=test.inputs, test_values=test.values)
    flat: dict[str, Any] = {name: x[..., 0].astype(np.float32) for name, x in arrays.items()}
    np.savez(path, points=train.points.astype(np.float32), **flat)
    return {}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
