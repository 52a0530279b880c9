"""The classical DeepONet at its own best, in the time that variant 2 trains for.

A greedy search on the validation functions chooses its flags. Each trial's steps come from timing
it side by side with variant 2.
"""

import io
import math
from collections.abc import Generator
from contextlib import redirect_stdout
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from jobs import Job, Record, find, read
from measure import Timed, step_times

import deeponet_attention as da
from solvers import InputError

GAIN = 1.03  # a change is kept if it lowers the error by this factor
# Each setting is multiplied by its factor, or else divided, for as long as that gains.
FACTORS = dict(width=1.5, functions=2, points=2, layers=1.3, learning_rate=1.6, condition_weight=3)


def search(pde: str, loss: str, results: Path) -> Generator[Job, None, Record]:
    """Yields each new trial, reads its error from `results`, and returns the best flags."""
    ours = da.configure(pde=pde, loss=loss)
    best: Record = dict(pde=pde, loss=loss, preset="cpu", variant=1, width=64, layers=ours.layers)
    best |= dict(points=8, functions=96 if loss == "data" else 32, learning_rate=0.012)
    if loss != "data" and ours.boundary == "soft":
        best["condition_weight"] = ours.condition_weight

    def error(flags: Record) -> Generator[Job, None, float]:
        name: Record = dict(part="baseline search", settings=flags, seed=0)
        if not find(read(results), **name):
            yield name, partial(trial, flags)
        if not (found := find(read(results), **name)):
            raise InputError("a trial failed, so the search cannot go on")
        return found[0].get("error_mean", math.inf)

    def gains(**change: object) -> Generator[Job, None, bool]:
        nonlocal best
        better = (yield from error(best)) > GAIN * (yield from error(best | change))
        best = best | change if better else best
        return better

    while True:
        for name in [name for name in FACTORS if name in best]:
            first = best[name]
            for factor in FACTORS[name], 1 / FACTORS[name]:
                while (yield from gains(**{name: times(best[name], factor)})):
                    pass
                if best[name] != first:
                    break
        tuned, larger = best, {k: times(best[k], FACTORS[k]) for k in ("width", "functions")}
        for name, sizes in ("muon", {}), ("adam", {}), ("adam", larger):  # Adam's steps are cheap
            rate = da.configure(optimizer=name).learning_rate
            yield from gains(optimizer=name, learning_rate=rate, **sizes)
        if best == tuned:  # otherwise another optimiser has won, and gets its own search
            return best


def times(value: float, factor: float) -> float:
    product = value * factor
    return max(1, round(product)) if isinstance(value, int) else float(f"{product:.2g}")


@lru_cache(maxsize=1)
def rival(pde: str, loss: str) -> tuple[da.Task, Timed]:
    """The validation task, and variant 2 as it comes."""
    config = da.configure(pde=pde, loss=loss)
    task = da.benchmark(config, validation=True)
    return task, Timed(config, task.train)


def equal_time(flags: Record, rounds: int = 9) -> Record:
    """Variant 2's seconds of training, and the steps that these flags take in as long."""
    task, ours = rival(flags["pde"], flags["loss"])
    ms = step_times([ours, Timed(da.configure(**flags), task.train)], rounds)
    steps = math.ceil(ours.config.steps * np.median(ms[:, 0] / ms[:, 1]))
    return {"steps": steps, "rival_seconds": np.median(ms[:, 0]) * ours.config.steps / 1e3}


def trial(flags: Record) -> Record:
    """Train for variant 2's time, and score on the validation functions."""
    steps, (task, _) = equal_time(flags, 3)["steps"], rival(flags["pde"], flags["loss"])
    try:
        with redirect_stdout(io.StringIO()):
            _, result = da.run(da.configure(**flags, steps=steps), task=task)
    except FloatingPointError as error:
        return {"steps": steps, "failure": str(error)}
    return {"steps": steps, "error_mean": result["error_mean"]}
