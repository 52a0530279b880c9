"""Experiments that the paper lacks, on `dr` and `burgers` with the data loss.

Does variant 2 still lead with another optimiser, with the paper's encoding, or in equal time?
Where is the encoding needed? Is the running integral of u₀ what variant 2 lacks on `burgers`?
"""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import jax
import numpy as np
from jobs import Record, find, scores
from scipy.integrate import cumulative_simpson
from verdicts import seconds

import deeponet_attention as da
from deeponet_support.settings import acting

OURS: Record = dict(encoding="tuned")
PAPERS: Record = dict(encoding="aligned", placement="both", init="balanced")
ADAM_RATES = 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2
ENCODED = [("tuned", "none"), *product(("paper", "tuned"), ("tokens", "query", "both"))]


def plan(side: Record, seeds: list[int], done: Callable[[], list[Record]]) -> Iterator[Record]:
    """One problem's and optimiser's runs. `done` reads the results so far, which choose others."""

    def runs(part: str, encoded: str = "both", **settings: object) -> list[Record]:
        name = dict(part=part, settings=side | settings, encoded=encoded)
        return [name | {"seed": seed} for seed in ([0] if part == "search" else seeds)]

    def search(variants: list[int], settings: Record) -> Generator[Record, None, Record]:
        """Yields the search's runs, and returns the settings with the rate that won."""
        if side["optimizer"] != "adam":  # the preset's rate is Muon's
            return settings
        for rate, variant in product(ADAM_RATES, variants):
            yield from runs("search", variant=variant, learning_rate=rate, **settings)
        wanted = side | settings | {"steps": da.configure(**side | settings).steps}
        rate = best_rate(find(done(), part="search", **wanted), variants)
        return settings | {"learning_rate": rate}

    steps = equal_steps(find(done(), part="times", loss="data", depth=1, **side), side)
    for encoding in OURS, PAPERS:
        settings = yield from search([1, 2], encoding)
        for variant in 1, 2:
            yield from runs("optimiser", variant=variant, **settings)
    # At the rate that suits a short run, Adam can end a long one worse than that short one.
    settings = yield from search([1], OURS | {"steps": steps})
    yield from runs("equal time", variant=1, **settings)
    if side["pde"] == "burgers" and side["optimizer"] != "adam":
        yield from runs("integral")
    if side["pde"] == "dr" and side["optimizer"] == "muon":
        for kind, encoded in ENCODED:
            yield from runs("encoding", encoded, encoding=kind)


def equal_steps(times: list[Record], side: Record) -> int:
    """How many steps variant 1 takes in variant 2's training time."""
    first, second = find(times, variant=1), find(times, variant=2)
    if not first or not second:
        flags = " ".join(f"--{name} {value}" for name, value in side.items())
        raise ValueError(f"the controls need times: first run --times {flags} --loss data")
    return round(first[0]["config"]["steps"] * seconds(second[0]) / seconds(first[0]))


def best_rate(searched: list[Record], variants: list[int]) -> float:
    """The one rate that serves these variants best: by the product of their validation errors."""

    def error(rate: float) -> float:
        found = [find(searched, learning_rate=rate, variant=variant) for variant in variants]
        return math.prod(runs[0]["error_mean"] if runs else math.inf for runs in found)

    if error(rate := min(ADAM_RATES, key=error)) == math.inf:
        raise ValueError("the search failed at every rate")
    return rate


def twin(name: Record, records: list[Record]) -> Record | None:
    """The results of a cell or an encoding control that is this very run, if there is one."""
    if name["part"] in ("search", "integral") or name["encoded"] != "both":
        return None
    alike = find(records, seed=name["seed"], **acting(asdict(da.configure(**name["settings"]))))
    found = find(alike, part="cells") + find(alike, part="encoding", encoded="both")
    return {k: v for k, v in found[0].items() if k not in name} if found else None


def with_integral(data: da.Data) -> da.Data:
    """Burgers' inputs with a second channel: Φ(y) = ∫₀ʸ u₀, which the Cole–Hopf keys need."""
    phi = cumulative_simpson(data.inputs, dx=1 / (data.inputs.shape[1] - 1), axis=1, initial=0)
    return data._replace(inputs=np.concatenate([data.inputs, phi], axis=2))


@lru_cache(maxsize=1)  # so that a control's seeds share their data
def make_task(config: da.Config, part: str, encoded: str) -> da.Task:
    jax.clear_caches()
    task = da.benchmark(config, validation=part == "search")
    problem = task.problem
    if part == "integral":
        return da.Task(replace(problem, input_channels=2), *map(with_integral, task[1:]))
    if encoded in ("none", "query"):
        problem = replace(problem, token_encoding=())
    if encoded in ("none", "tokens"):
        problem = replace(problem, query_encoding=())
    return task._replace(problem=problem)


def train(name: Record, place: Path) -> Record:
    config = da.configure(**name["settings"])
    task = make_task(config, name["part"], name["encoded"])
    config = replace(config, from_preset=asdict(config))  # its encoding has acted, in the task
    print()
    return scores(da.run(config, name["seed"], task, place / "checkpoint.npz")[1])
