"""Measurements of time and memory, one to a process:  python measure.py NAME SETTINGS_AS_JSON"""

import json
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

import deeponet_attention as da

TRACE_POINTS = 8
FIGURES = Path("runs/benchmark")


class Trainer:
    """The steps of `da.run` for seed 0, with a clock and a pause wherever the caller likes."""

    def __init__(self, config: da.Config, task: da.Task) -> None:
        init_key, self.key = jax.random.split(jax.random.key(0))
        model, self.data = da._prepare(config, task, init_key)
        self.state = da.init_state(model, self.data, self.key)
        clock = time.perf_counter()
        self.compiled = da.train.lower(self.state, self.data, self.key, 0).compile()
        self.compile_seconds = time.perf_counter() - clock

    def advance(self, steps: int) -> float:
        """Take more steps, and return their seconds."""
        stop, clock = int(self.state.step) + steps, time.perf_counter()
        self.state = jax.block_until_ready(self.compiled(self.state, self.data, self.key, stop))
        return time.perf_counter() - clock


def training(**settings: Any) -> dict[str, Any]:
    """One whole run, with the held-out error along the way, and its figure. Neither is timed."""
    config = da.configure(**settings)
    task = da.benchmark(config)
    trainer, test, trace, spent = Trainer(config, task), task.test, [], 0.0
    for steps in np.diff(np.linspace(0, config.steps, TRACE_POINTS + 1).astype(int)):
        spent += trainer.advance(int(steps))
        predicted = da.predict(trainer.state.model, test.inputs, test.points)
        error = float(da.relative_errors(predicted, test.values).mean())
        trace.append([trainer.compile_seconds + spent, error])
    score = da._score(trainer.state.model, test)
    history = jax.device_get(trainer.state.history)
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure = da.draw(trainer.state.model, score | {"history": history})
    figure.savefig(FIGURES / ("-".join(f"{k}-{v}" for k, v in settings.items()) + ".png"))
    return {
        "config": asdict(config),
        "error_mean": score["error_mean"],
        "error_std": score["error_std"],
        "trace": trace,
        "train_seconds": spent,
        "step_ms": 1e3 * spent / config.steps,
        "compile_seconds": trainer.compile_seconds,
        "inference_ms": score["inference_ms"],
        "parameters": score["parameters"],
    }


def resumable(**settings: Any) -> dict[str, Any]:
    """One untimed run, as the command line makes it: its checkpoint is under runs/."""
    result = da.run_seeds(da.configure(**settings))
    return {name: result[name] for name in ("config", "error_mean", "error_std")}


def step_times(trainers: list[Trainer], rounds: int = 9) -> np.ndarray:  # (rounds, trainers)
    """Milliseconds a step. The trainers take turns, so that they share the machine's moods."""
    counts = [int(np.clip(0.3 / (t.advance(3) / 3), 1, 200)) for t in trainers]
    pairs = list(zip(trainers, counts, strict=True))
    return np.array([[1e3 * t.advance(n) / n for t, n in pairs] for _ in range(rounds)])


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
    config = da.configure(pde=pde, loss="physics")
    (timed,) = cell_times([dict(pde=pde, loss="physics")])["cells"]
    return {
        "batch": [config.functions, config.points],
        "data_ms": float(np.median(timed["data_step_ms"])),
        "physics_ms": float(np.median(timed["step_ms"])),
        "ratio": float(np.median(np.divide(timed["step_ms"], timed["data_step_ms"]))),
    }


def scaling(variant: int, tenfold: str) -> dict[str, Any]:
    """A data step of `dr`, with ten times the functions, points or sensors. The data is noise."""
    config = da.configure(variant=variant)
    sizes = dict(functions=config.functions, points=config.points, sensors=100)
    n, points, m = (size * (10 if name == tenfold else 1) for name, size in sizes.items())
    config, draw = replace(config, functions=n, points=points), np.random.default_rng(0).random
    problem = replace(da.diffusion_reaction(config), sensors=da.unit_grid(m))
    data = da.Data(draw((200, m, 1)), draw((1000, 2)), draw((200, 1000, 1)))
    ms = step_times([Trainer(config, da.Task(problem, data, data))])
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
