"""Measurements of time and memory, one to a process:  python measure.py NAME SETTINGS_AS_JSON"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run in a clone, uninstalled

from jobs import cores

import deeponet_attention as da
from deeponet_support import metrics
from solvers import one_lapack_thread

ROUNDS = 9
ROUND_SECONDS = 0.2  # for each cell, unless two chunks take longer
CHUNK = 10


class Timed:
    """An untrained model, whose compiled steps can be timed."""

    def __init__(self, config: da.Config, pde: da.PDE, data: da.Data) -> None:
        self.config, self.data = config, jax.device_put(data)
        self.trainer = da.Trainer(config, pde, da.measure_scales(pde, data, config.loss != "data"))
        self.state = self.trainer.first_state(da.init_params(config, pde, 0))
        self.step_ms(1)  # which compiles

    def step_ms(self, chunks: int) -> float:
        state, key, clock = self.state, jax.random.key(0), time.perf_counter()
        for _ in range(chunks):
            state, _ = self.trainer.train_chunk(state, self.data, key, CHUNK)
        jax.block_until_ready(state)
        return 1e3 * (time.perf_counter() - clock) / (chunks * CHUNK)


@one_lapack_thread()
def step_times(models: list[Timed], rounds: int = 0) -> np.ndarray:  # (rounds, models)
    """Milliseconds a step. The models take turns, and so share the noise."""
    # An even number of chunks, so that SOAP finds new bases as often as in a run.
    pairs = [int(np.clip(1e3 * ROUND_SECONDS / (2 * CHUNK * m.step_ms(2)), 1, 25)) for m in models]
    turns = list(zip(models, pairs, strict=True))
    return np.array([[model.step_ms(2 * n) for model, n in turns] for _ in range(rounds or ROUNDS)])


def untrained(config: da.Config) -> da.Model:
    return da.support.plan(replace(config, train_functions=2)).fresh(0)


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
    job = da.support.plan(da.configure(**settings))
    job.trainer.start(job.trainer.first_state(job.fresh(0).params), job.task.train, 0)
    return {}


def cell_times(cells: list[dict[str, Any]]) -> dict[str, Any]:
    """A few steps of each cell, in turns. A physics step has an equal data step beside it.

    They compile side by side, and none is timed until all have. One that fails spares the rest.
    """
    configs = [da.configure(**settings) for settings in cells]
    with_data = [replace(config, loss="data") for config in configs]
    data = {pde: da.data_set(pde, 0, 100) for pde in {config.pde for config in configs}}

    def compiled(config: da.Config) -> Timed:
        da.check_size(config, pde := da.pde_for(config))
        return Timed(config, pde, data[config.pde])

    with ThreadPoolExecutor(cores()) as threads:
        pending = {c: threads.submit(compiled, c) for c in dict.fromkeys(configs + with_data)}
    trainers = {c: future.result() for c, future in pending.items() if not future.exception()}
    rounds = step_times(list(trainers.values())).round(4).T
    ms = dict(zip(trainers, rounds.tolist(), strict=False))

    def times(config: da.Config, data_config: da.Config) -> dict[str, Any]:
        if error := pending[config].exception() or pending[data_config].exception():
            return {"failure": f"{type(error).__name__}: {error}"[:300]}
        predict = partial(da.predict, untrained(config), extrapolate=True)
        inputs, points, _ = data[config.pde]
        return {
            "step_ms": ms[config],
            "data_step_ms": ms[data_config],
            "inference_ms": metrics.inference_ms(predict, inputs[:1], points),
            "device": jax.devices()[0].device_kind,
        }

    return {"cells": list(map(times, configs, with_data))}


def step_ratio(pde: str) -> dict[str, Any]:
    settings = dict(pde=pde, loss="physics")
    (timed,) = cell_times([settings])["cells"]
    return {"ratio": float(np.median(np.divide(timed["step_ms"], timed["data_step_ms"])))}


def scaling(variant: int, tenfold: str) -> dict[str, Any]:
    """A step of `dr` with the data loss, with ten times the functions, points or sensors."""
    config = da.configure(variant=variant)
    sizes = dict(functions=config.functions, points=config.points, sensors=100)
    n, points, m = (size * (10 if name == tenfold else 1) for name, size in sizes.items())
    config = replace(config, functions=n, points=points)
    pde, draw = (
        da.pde_for(config)._replace(sensors=da.unit_grid(m)),
        np.random.default_rng(0).random,
    )
    noise = da.Data(draw((200, m, 1)), draw((1000, 2)), draw((200, 1000, 1)))  # it costs the same
    ms = step_times([Timed(config, pde, noise)])
    return {"step_ms": float(np.median(ms))}


def million_points(pde: str) -> dict[str, Any]:
    """`predict` with an untrained variant 2, compiling included."""
    model, a = untrained(da.configure(pde=pde)), da.data_set(pde, 0, 1, solved=False).inputs
    points, clock = da.unit_grid(1000, 1000), time.perf_counter()
    da.predict(model, a, points)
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
