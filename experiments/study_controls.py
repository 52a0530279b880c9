"""Three controls that the paper lacks, on `dr` with the data loss: optimiser, time and encoding."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import jax
import numpy as np
from records import Record
from study_records import cell, find, scores, seconds

import deeponet_attention as da

SIDES = {"adam": "paper", "muon": "tuned"}  # Adam goes with the paper's encodings
RATES = {"adam": (2e-3, 4e-3, 8e-3, 1.6e-2), "muon": (2e-3, 4e-3, 8e-3)}
ENCODINGS = [("tuned", "none"), *product(("paper", "tuned"), ("tokens", "query", "both"))]


def shared_errors(records: list[Record], optimizer: str) -> dict[float, float]:
    """For each rate that all five variants finished: the geometric mean of their errors."""
    found = {
        rate: find(records, part="search", optimizer=optimizer, learning_rate=rate)
        for rate in RATES[optimizer]
    }
    return {
        rate: float(np.exp(np.mean([np.log(run["error_mean"]) for run in runs])))
        for rate, runs in found.items()
        if len(runs) == len(da.VARIANTS)
    }


def plan(shared: Record, seeds: list[int], done: Callable[[], list[Record]]) -> Iterator[Record]:
    """The runs, in order. `done` reads the results so far, on which the later runs depend."""

    def name(part: str, seed: int, encoded: str = "both", **settings: object) -> Record:
        return dict(part=part, settings=shared | settings, encoded=encoded, seed=seed)

    times = [cell(find(done(), **shared), "dr", "data", v, part="times") for v in (1, 2)]
    if not all(times):
        raise ValueError("the controls need times: run --times --pde dr --loss data first")
    quick, slow = (seconds(timed[0]) for timed in times)
    steps = int(round(times[0][0]["config"]["steps"] * slow / quick))
    yield from (name("equal time", seed, variant=1, steps=steps) for seed in seeds)

    for seed, (encoding, encoded) in product(seeds, ENCODINGS):
        yield name("encoding", seed, encoded, encoding=encoding)

    for optimizer, encoding in SIDES.items():
        side = dict(optimizer=optimizer, encoding=encoding)
        for rate, variant in product(RATES[optimizer], da.VARIANTS):
            yield name("search", 0, variant=variant, learning_rate=rate, **side)
        if errors := shared_errors(find(done(), **shared), optimizer):
            best = min(errors, key=errors.__getitem__)
            for seed, variant in product(seeds, da.VARIANTS):
                yield name("optimiser", seed, variant=variant, learning_rate=best, **side)
            # The sides differ in two things. Swapping their encodings shows which one matters.
            side["encoding"] = "tuned" if encoding == "paper" else "paper"
            for seed, variant in product(seeds, (1, 2)):
                yield name("optimiser", seed, variant=variant, learning_rate=best, **side)


def twin(name: Record, records: list[Record]) -> Record | None:
    """The results of a cell or an encoding control that is this very run, if there is one."""
    if name["part"] == "search" or name["encoded"] != "both":
        return None
    alike = find(records, seed=name["seed"], **asdict(da.configure(**name["settings"])))
    found = find(alike, part="cells") + find(alike, part="encoding", encoded="both")
    return {k: v for k, v in found[0].items() if k not in name} if found else None


def make_task(config: da.Config, name: Record) -> da.Task:
    task = da.benchmark(config, validation=name["part"] == "search")
    problem = task.problem
    if name["encoded"] in ("none", "query"):
        problem = replace(problem, token_encoding=())
    if name["encoded"] in ("none", "tokens"):
        problem = replace(problem, query_encoding=())
    return task._replace(problem=problem)


def train(name: Record, folder: Path) -> Record:
    config = da.configure(**name["settings"])
    folder.mkdir(parents=True, exist_ok=True)
    print()
    _, result = da.run(config, name["seed"], make_task(config, name), folder / "checkpoint.npz")
    jax.clear_caches()  # no later run uses this one's compiled steps
    return scores(result | {"device": jax.devices()[0].device_kind})
