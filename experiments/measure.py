"""Measurements of time and memory, one to a process:  python measure.py NAME SETTINGS_AS_JSON"""

import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da

TRACE_POINTS = 2  # in each phase
RELEASE = "65d7f5c"  # the last to train by Muon alone
FIGURES = Path("runs/benchmark")


class Trainer:
    """The steps of `da.run` for seed 0, with a clock and a pause wherever the caller likes."""

    def __init__(self, config: da.Config, task: da.Task, module: Any = da) -> None:
        init_key, self.key = jax.random.split(jax.random.key(0))
        model, self.data = module._prepare(config, task, init_key)
        self.state = module.init_state(model, self.data, self.key)
        self.train = da.descend_and_finish if module is da else module.train
        self.compile_seconds = self.advance(0)
        switch = da.descent_steps(config) if module is da else config.steps
        self.phases = [range(a, b) for a, b in pairwise([0, switch, config.steps]) if a < b]

    def advance(self, stop: int) -> float:
        """Train up to this step, and return the seconds."""
        clock = time.perf_counter()
        self.state = jax.block_until_ready(self.train(self.state, self.data, self.key, stop))
        return time.perf_counter() - clock

    def step_ms(self, phase: range, count: int) -> float:
        """The time of a step of this phase, from about `count` of them."""
        count = max(1, min(count, len(phase) - 1))
        self.state = self.state._replace(step=0 * self.state.step + phase.start)
        return 1e3 * self.advance(phase.start + count) / count


def training(**settings: Any) -> dict[str, Any]:
    """One whole run, with the held-out error along the way, and its figure. Neither is timed."""
    config = da.configure(**settings)
    task = da.benchmark(config)
    trainer = Trainer(config, task)
    test, trace, spent = task.test, [], 0.0
    stops = [np.linspace(p.start, p.stop, TRACE_POINTS + 1)[1:] for p in trainer.phases]
    for stop in np.concatenate(stops):
        spent += trainer.advance(int(stop))
        predicted = da.predict(trainer.state.model, test.inputs, test.points)
        error = float(da.relative_errors(predicted, test.values).mean())
        trace.append([trainer.compile_seconds + spent, error])
    score = da._score(trainer.state.model, test)
    history = jax.device_get(trainer.state.history)
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure = da.draw(trainer.state.model, score | {"history": history})
    figure.savefig(FIGURES / ("-".join(f"{k}-{v}" for k, v in settings.items()) + ".png"))
    return {
        "error_mean": score["error_mean"],
        "error_std": score["error_std"],
        "trace": trace,
        "train_seconds": spent,
        "step_ms": 1e3 * spent / config.steps,
        "compile_seconds": trainer.compile_seconds,
        "inference_ms": score["inference_ms"],
        "parameters": score["parameters"],
    }


def resumable(seeds: int = 1, **settings: Any) -> dict[str, Any]:
    """Untimed runs, as the command line makes them: their checkpoints are under runs/."""
    result = da.run_seeds(da.configure(**settings), range(seeds))
    kept = "parameters", "error_mean", "error_std", "least_squares_error"
    by_seed = [entry["error_mean"] for entry in result["runs"]]
    return {name: result[name] for name in kept if name in result} | {"seed_errors": by_seed}


def step_times(trainers: list[Trainer], rounds: int = 9) -> np.ndarray:  # (rounds, trainers)
    """Milliseconds a step, over both phases. The trainers take turns, and so share the noise."""

    def timer(trainer: Trainer) -> Callable[[], float]:
        phases, steps = trainer.phases, trainer.phases[-1].stop
        counts = [int(np.clip(300 / trainer.step_ms(phase, 3), 2, 200)) for phase in phases]
        pairs = list(zip(phases, counts, strict=True))
        return lambda: sum(len(phase) * trainer.step_ms(phase, n) for phase, n in pairs) / steps

    timers = list(map(timer, trainers))
    return np.array([[ms() for ms in timers] for _ in range(rounds)])


def on_noise(problem: da.Problem) -> da.Task:
    """A task to time: what the numbers are does not change what a step costs."""
    draw = np.random.default_rng(0).random
    data = da.Data(draw((200, len(problem.sensors), 1)), draw((1000, 2)), draw((200, 1000, 1)))
    return da.Task(problem, data, data)


def beside_release(**settings: Any) -> dict[str, Any]:
    """Seconds to compile and train, by the same command today and at RELEASE."""
    with tempfile.TemporaryDirectory() as folder:
        ask = ["git", "show", f"{RELEASE}:deeponet_attention.py"]
        source = subprocess.check_output(ask, cwd=Path(__file__).parent)
        (Path(folder) / "released.py").write_bytes(source)
        sys.path.append(folder)
        released = importlib.import_module("released")
    trainers = []
    for module in da, released:
        config = module.configure(**settings)
        task = on_noise(module.BENCHMARKS[config.pde](config))
        trainers.append(Trainer(config, task, module))
    steps = np.array([trainer.phases[-1].stop for trainer in trainers])
    compiling = np.array([trainer.compile_seconds for trainer in trainers])
    today, then = (step_times(trainers) * steps / 1e3 + compiling).T
    return {
        "seconds": float(np.median(today)),
        "compile_seconds": compiling[0],
        "ratio": float(np.median(today / then)),
    }


def attention_forms(**settings: Any) -> dict[str, Any]:
    """A step with the plain softmax, beside one with the rearranged form that the model uses."""
    config = da.configure(**settings, optimizer="muon")
    fast = Trainer(config, on_noise(da.BENCHMARKS[config.pde](config)))
    da.one_head_fast = lambda q, k, v, shares=1.0: da.one_head(q, k, v)
    plain = Trainer(config, on_noise(da.BENCHMARKS[config.pde](config)))  # new, so compiled anew
    ms = step_times([plain, fast])
    return {"ratio": float(np.median(ms[:, 0] / ms[:, 1]))}


def cell_times(cells: list[dict[str, Any]]) -> dict[str, Any]:
    """A few steps of each cell, side by side. A physics step has an equal data step beside it."""
    configs = [da.configure(**settings, train_functions=100) for settings in cells]
    with_data = [replace(config, loss="data") for config in configs]
    tasks = {config: da.benchmark(config) for config in configs + with_data}
    trainers = {config: Trainer(config, task) for config, task in tasks.items()}
    ms = dict(zip(trainers, step_times(list(trainers.values())).round(3).T, strict=True))

    def times(config: da.Config, data_config: da.Config) -> dict[str, Any]:
        first = da.Data(*(x if x.ndim == 2 else x[:1] for x in tasks[config].test))
        return {
            "step_ms": ms[config].tolist(),
            "data_step_ms": ms[data_config].tolist(),
            "inference_ms": da._score(trainers[config].state.model, first)["inference_ms"],
            "device": jax.devices()[0].device_kind,
        }

    return {"cells": list(map(times, configs, with_data))}


def step_ratio(pde: str) -> dict[str, Any]:
    settings = dict(pde=pde, loss="physics", optimizer="muon")
    config = da.configure(**settings)
    (timed,) = cell_times([settings])["cells"]
    return {
        "batch": [config.functions, config.points],
        "data_ms": float(np.median(timed["data_step_ms"])),
        "physics_ms": float(np.median(timed["step_ms"])),
        "ratio": float(np.median(np.divide(timed["step_ms"], timed["data_step_ms"]))),
    }


def scaling(variant: int, tenfold: str) -> dict[str, Any]:
    """A Muon step of `dr` with the data loss, with ten times the functions, points or sensors."""
    config = da.configure(variant=variant, optimizer="muon")
    sizes = dict(functions=config.functions, points=config.points, sensors=100)
    n, points, m = (size * (10 if name == tenfold else 1) for name, size in sizes.items())
    config = replace(config, functions=n, points=points)
    problem = replace(da.diffusion_reaction(config), sensors=da.unit_grid(m))
    ms = step_times([Trainer(config, on_noise(problem))])
    return {"step_ms": float(np.median(ms))}


def million_points(pde: str) -> dict[str, Any]:
    """`predict` with an untrained variant 2, compiling included."""
    config = da.configure(pde=pde, train_functions=2)
    task = da.benchmark(config)
    model, _ = da._prepare(config, task, jax.random.key(0))
    points, clock = da.unit_grid(1000, 1000), time.perf_counter()
    da.predict(model, task.test.inputs[:1], points)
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
