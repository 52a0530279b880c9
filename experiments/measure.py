"""Measurements of time and memory, one to a process:  python measure.py NAME SETTINGS_AS_JSON"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]  # to run in a clone, uninstalled

import gauss_newton
import own_data

import deeponet_attention as da
from deeponet_support.metrics import inference_ms
from solvers import one_lapack_thread

CHUNK = 20  # steps, so that SOAP finds new bases as often as in a run


def timed(work: Callable, *arguments: Any) -> tuple[Any, float]:
    """What it returns, and its seconds."""
    clock = time.perf_counter()
    return jax.block_until_ready(work(*arguments)), time.perf_counter() - clock


class Timed:
    """An untrained model, whose compiled steps can be timed."""

    def __init__(self, config: da.Config, data: da.Data) -> None:
        da.check_size(config, pde := da.pde_for(config))
        trainer = da.Trainer(config, pde, da.measure_scales(pde, data, config.loss != "data"))
        state, key = trainer.first_state(da.init_params(config, pde, 0)), jax.random.key(0)
        self.config = config
        self.chunk = partial(trainer.train_chunk, state, jax.device_put(data), key, CHUNK)
        jax.block_until_ready(self.chunk())  # which compiles


@one_lapack_thread()
def step_times(models: list[Timed], rounds: int = 9) -> np.ndarray:  # (rounds, models)
    """Milliseconds a step. The models take turns, and so share the noise."""
    return 1e3 / CHUNK * np.array([[timed(m.chunk)[1] for m in models] for _ in range(rounds)])


def cell_times(cells: list[dict[str, Any]]) -> dict[str, Any]:
    """A few steps of one problem's cells. A physics step has an equal data step beside it."""
    configs = [da.configure(**settings) for settings in cells]
    every = list(dict.fromkeys(configs + [replace(config, loss="data") for config in configs]))
    data = da.data_set(configs[0].pde, 0, 100)
    untrained = [da.support.plan(replace(c, train_functions=2)).fresh(0) for c in configs]
    predicts = [partial(da.predict, model, extrapolate=True) for model in untrained]
    with ThreadPoolExecutor() as threads:  # to compile side by side
        models = list(threads.map(partial(Timed, data=data), every))
        list(threads.map(lambda predict: predict(data.inputs[:1], data.points), predicts))
    ms = dict(zip(every, step_times(models).round(4).T.tolist(), strict=True))

    def times(config: da.Config, predict: Callable) -> dict[str, Any]:
        found = dict(step_ms=ms[config], data_step_ms=ms[replace(config, loss="data")])
        found["inference_ms"] = inference_ms(predict, data.inputs[:1], data.points)
        return found | dict(device=jax.devices()[0].device_kind)

    return {"cells": [times(*pair) for pair in zip(configs, predicts, strict=True)]}


def training(validation: bool = False, **settings: Any) -> dict[str, Any]:
    config = da.configure(**settings)
    _, result = da.run(config, task=da.benchmark(config, validation) if validation else None)
    return {name: result[name] for name in ("error_mean", "train_seconds", "compile_seconds")}


def refined(checkpoint: str) -> dict[str, Any]:
    model, seconds = timed(gauss_newton.refine, da.load(checkpoint))
    result = da.support.plan(model.config, None, model).score(model)
    return {name: result[name] for name in ("error_mean", "errors")} | {"refine_seconds": seconds}


def calls(pde: str) -> dict[str, float]:
    """The seconds that a user waits for each, compiling included."""
    clock, job = time.perf_counter(), da.support.plan(da.configure(pde=pde))
    model = job.fresh(0)
    job.trainer.start(job.trainer.first_state(model.params), job.task.train, 0)
    seconds = {"first_step": time.perf_counter() - clock}
    with TemporaryDirectory() as folder:
        da.save(model, path := Path(folder) / "model.npz")
        model, seconds["load"] = timed(da.load, path)
    a = job.task.test.inputs[:1]
    for name, side in ("one_point", 1), ("again", 1), ("million_points", 1000):
        _, seconds[name] = timed(da.predict, model, a, da.unit_grid(side, side))
    _, seconds["with_sensors"] = timed(da.with_sensors, model, model.problem.sensors[::3])
    return seconds


def own_file(functions: int) -> dict[str, Any]:
    """`own_data.py` on a file like that of its page."""
    x = np.linspace(0, 1, 40)
    a = np.random.default_rng(0).normal(size=(functions, 3)) @ np.cos(np.outer([1, 3, 5], x))
    with TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/a.npz", inputs=a, points=x, values=np.cumsum(a, axis=1) / 40)
        assert own_data.main([path, "--steps", "100", "--out", f"{folder}/out"]) == 0
    return {}


def peer_data(path: str, validation: bool) -> dict[str, Any]:
    """Save, for DeepXDE, the very functions and points of our `dr` runs."""
    _, train, test = da.benchmark(da.configure(pde="dr"), validation)
    arrays = dict(inputs=train.inputs, values=train.values, points=train.points)
    arrays |= dict(test_inputs=test.inputs, test_values=test.values)
    np.savez(path, **jax.tree.map(lambda x: np.float32(x.squeeze()), arrays))
    return {}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
