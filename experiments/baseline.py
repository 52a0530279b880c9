"""The classical DeepONet at its own best, in the time that variant 2 trains for.

A greedy search on the validation functions chooses its flags: first in short trials, then in
trials of the whole time. Each trial's steps come from timing it side by side with variant 2.
"""

import io
import math
from collections.abc import Callable, Generator
from contextlib import redirect_stdout
from functools import cache, lru_cache, partial

import jax
import numpy as np
from jobs import Job, Record, find
from measure import ROUNDS, Timed, step_times

import deeponet_attention as da
from solvers import InputError

SHORT = 20  # seconds
GAIN = 1.03  # a change is kept if it lowers the error by this factor
# A move sets a word, or multiplies a number. It is repeated for as long as it gains.
BOTH_WAYS: list[Record] = [dict(width=2), dict(layers=1.3), dict(functions=4, points=1 / 4)]
BOTH_WAYS += [dict(functions=3), dict(learning_rate=2), dict(condition_weight=3)]
WORDS: list[Record] = [dict(init="glorot"), dict(optimizer="muon"), dict(optimizer="adam")]
LONGER: list[Record] = [dict(width=1.5), dict(functions=2), dict(learning_rate=0.5)]
LONGER += [dict(learning_rate=2), dict(condition_weight=3)]
SEARCHED = "optimizer width layers functions points learning_rate init condition_weight boundary"
FREE = "learning_rate", "init", "condition_weight"  # these cost no time


def moved(flags: Record, move: Record, power: int) -> Record:
    def new(old: float | str, by: float | str) -> float | str:
        if isinstance(old, str) or isinstance(by, str):
            return by
        value = old * by**power
        return max(1, round(value)) if isinstance(old, int) else float(f"{value:.2g}")

    flags = flags | {name: new(flags[name], by) for name, by in move.items()}
    has_conditions = flags["loss"] != "data" and flags["boundary"] == "soft"
    return flags if has_conditions else flags | {"condition_weight": 1.0}


def search(pde: str, loss: str, done: Callable[[], list]) -> Generator[Job, None, Record]:
    """Yields each new trial, reads its error from `done`, and returns the best flags."""
    ours = da.configure(pde=pde, loss=loss)
    start: Record = dict(pde=pde, loss=loss, preset="cpu", variant=1)
    start |= {name: getattr(ours, name) for name in SEARCHED.split()}
    best = start | dict(width=64, functions=32, points=8, learning_rate=0.012)

    def error(flags: Record, seconds: int | None) -> Generator[Job, None, float]:
        name: Record = dict(part="baseline search", settings=flags, seconds=seconds, seed=0)
        if not find(done(), **name):
            yield name, partial(trial, name["settings"], seconds)
        if not (found := find(done(), **name)):
            raise InputError("a trial failed, so the search cannot go on")
        return found[0].get("error_mean", math.inf)

    def kept(flags: Record, seconds: int | None) -> Generator[Job, None, bool]:
        nonlocal best
        better = (yield from error(best, seconds)) > GAIN * (yield from error(flags, seconds))
        best = flags if better else best
        return better

    def follow(moves: list, powers: list[int], seconds: int | None) -> Generator[Job, None, None]:
        for move in moves:
            before = best
            for power in powers:
                while (yield from kept(moved(best, move, power), seconds)):
                    pass
                if best != before:
                    break

    yield from follow(BOTH_WAYS, [1, -1], SHORT)
    yield from follow(WORDS, [1], SHORT)
    yield from follow(LONGER, [1], None)
    if (yield from error(start, None)) < 2 * (yield from error(best, None)):
        first, best = best, start  # variant 2's own settings come near, so climb from them too
        yield from follow(BOTH_WAYS, [1, -1], SHORT)
        yield from follow(LONGER, [1], None)
        yield from kept(first, None)
    return best


@lru_cache(maxsize=1)
def rival(pde: str, loss: str) -> tuple[da.Task, Timed]:
    """The validation task, and variant 2 as it comes."""
    jax.clear_caches()
    config = da.configure(pde=pde, loss=loss)
    task = da.benchmark(config, validation=True)
    return task, Timed(config, da.pde_for(config), task.train)


@cache
def equal_time(rounds: int = ROUNDS, **flags: object) -> Record:
    """Variant 2's seconds of training, and the steps that these flags take in as long."""
    config = da.configure(**flags)
    task, ours = rival(config.pde, config.loss)
    ms = step_times([ours, Timed(config, da.pde_for(config), task.train)], rounds)
    steps = ours.config.steps
    equal = steps * np.median(ms[:, 0] / ms[:, 1])
    return {"steps": math.ceil(equal), "rival_seconds": np.median(ms[:, 0]) * steps / 1e3}


def trial(flags: Record, seconds: int | None) -> Record:
    """Train for variant 2's time, or for `seconds` if that is less, and score on validation."""
    steps = equal_time(3, **{name: x for name, x in flags.items() if name not in FREE})["steps"]
    if seconds:  # as one share of that time for all trials, since a machine's speed drifts
        whole = equal_time(3, pde=flags["pde"], loss=flags["loss"])["rival_seconds"]
        steps = math.ceil(steps * min(1, seconds / whole))
    config, (task, _) = da.configure(**flags, steps=steps), rival(flags["pde"], flags["loss"])
    try:
        with redirect_stdout(io.StringIO()):
            return {"steps": steps, "error_mean": da.run(config, task=task)[1]["error_mean"]}
    except FloatingPointError as error:
        return {"steps": steps, "failure": str(error)}
