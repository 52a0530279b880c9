"""What the study compares, and the paper's ten claims as ratios that it can test."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jobs import Record, find
from scipy import stats

import deeponet_attention as da

PAIRS = [(pde, loss) for loss in ("data", "physics") for pde in da.BENCHMARKS]
DEPTHS = 1, 2, 4, 8
DRAWS = 2000
SEED_NOISE = 1.4  # most seeds differ by about 20% either way, which fewer than three can't show
NEAR = 1.5  # a quoted size counts as reproduced within this factor
HOLDS, FAILS, OPEN, UNTESTED = "agrees", "disagrees", "too close to call", "not run"
CLAIMS = {
    1: "Variants 2, 4 and 5 each beat variant 1",
    2: "Variant 2 lowers variant 1's error at least 2.4×, and the best variant at least 3.5×",
    3: "Variant 5 is best with the data loss, and in physics-informed `poisson`",
    4: "Variant 4 is best in physics-informed `dr` and `burgers`",
    5: "Variant 3 is worse than variant 1 on `dr` and `burgers`, and much better on `poisson`",
    6: "Error falls with each doubling of depth: 2.1× (data) and 1.8× (physics) in all",
    7: "Physics costs 2.87× data with a dot product, and 7.82× with cross-attention",
    8: "Variant 5 trains 4.82× (data) and 6.37× (physics) as long as variant 1",
    9: "Self-attention on top of cross-attention helps: variant 5 beats variant 2",
    10: "The global branch gives no consistent gain: variant 4 does not always beat variant 2",
}
type Estimate = tuple[float, float, float] | None  # a ratio and its 95% interval, if it has run


def cell(
    records: list[Record], pde: str, loss: str, variant: int, depth: int = 1, part: str = "cells"
) -> list[Record]:
    return find(records, part=part, pde=pde, loss=loss, variant=variant, depth=depth)


class Check(NamedTuple):
    claim: int
    label: str
    estimate: Estimate
    low: float = 1.0  # the range that the claim asks for
    high: float = np.inf

    @property
    def verdict(self) -> str:
        if self.estimate is None:
            return UNTESTED
        _, low, high = self.estimate
        if self.low < low and high < self.high:
            return HOLDS
        return FAILS if high < self.low or self.high < low else OPEN


def verdict(checks: list[Check]) -> str:
    """One exception refutes a claim. But claim 10 says only that there is an exception."""
    verdicts = {check.verdict for check in checks}
    first, last = (HOLDS, FAILS) if checks[0].claim == 10 else (FAILS, HOLDS)
    return next(word for word in (first, UNTESTED, OPEN, last) if word in verdicts)


def error_ratio(over: list[Record], under: list[Record]) -> Estimate:
    """The bootstrap draws test functions, the same ones for both sides.

    Resampling so few seeds would give too narrow an interval, so their part comes from Student's t.
    """
    seeds = {run["seed"] for run in over} & {run["seed"] for run in under}
    if not seeds:
        return None
    a, b = (np.array([r["errors"] for r in runs if r["seed"] in seeds]) for runs in (over, under))
    n, functions = a.shape
    drawn = np.random.default_rng(0).integers(functions, size=(DRAWS, functions))
    ratios = a.mean(axis=0)[drawn].mean(axis=1) / b.mean(axis=0)[drawn].mean(axis=1)
    if n >= 3:
        spread = np.log(a.mean(axis=1) / b.mean(axis=1)).std(ddof=1)
        t = stats.t.ppf((np.arange(DRAWS) + 0.5) / DRAWS, df=n - 1)
        ratios *= np.exp(t * spread / np.sqrt(n))
    low, high = np.percentile(ratios, [2.5, 97.5])
    margin = SEED_NOISE if n < 3 else 1
    return a.mean() / b.mean(), low / margin, high * margin


def time_ratio(by_round: np.ndarray) -> Estimate:
    """The k-th least and the k-th greatest of the rounds bound their median, at 95% or more."""
    ordered, k = np.sort(by_round), max(1, int(stats.binom.ppf(0.025, len(by_round), 0.5)))
    return np.median(ordered), ordered[k - 1], ordered[-k]


def near(claim: int, label: str, estimate: Estimate, quoted: float) -> Check:
    return Check(claim, label, estimate, quoted / NEAR, quoted * NEAR)


def variant_checks(pde: str, loss: str, runs: dict[int, list[Record]]) -> Iterator[Check]:
    """Claims 1 to 5, 9 and 10, for one problem and loss."""

    def check(claim: int, over: int, under: int, low: float = 1) -> Check:
        label = f"`{pde}` {loss}: variant {over} ÷ {under}"
        return Check(claim, label, error_ratio(runs[over], runs[under]), low)

    yield from (check(1, 1, variant) for variant in (2, 4, 5))
    yield check(2, 1, 2, 2.4)
    rivals = [v for v in (2, 3, 4, 5) if runs[v]]
    best = min(rivals, key=lambda v: np.mean([r["errors"] for r in runs[v]]), default=2)
    lead = check(2, 1, best, 3.5)
    # A variant that has not run may be better still, so a part of them can only confirm this.
    yield lead if len(rivals) == 4 or lead.verdict == HOLDS else lead._replace(estimate=None)
    claim, best = (3, 5) if loss == "data" or pde == "poisson" else (4, 4)
    yield from (check(claim, rival, best) for rival in runs if rival != best)
    yield check(5, 1, 3, 2) if pde == "poisson" else check(5, 3, 1)
    yield check(9, 2, 5)
    yield check(10, 4, 2)


def depth_checks(records: list[Record]) -> Iterator[Check]:
    for loss, quoted in ("data", 2.1), ("physics", 1.8):
        runs = {depth: cell(records, "dr", loss, 2, depth) for depth in DEPTHS}
        for a, b in pairwise(DEPTHS):
            yield Check(6, f"{loss}: depth {a} ÷ {b}", error_ratio(runs[a], runs[b]))
        yield near(6, f"{loss}: depth 1 ÷ 8", error_ratio(runs[1], runs[8]), quoted)


def time_checks(records: list[Record]) -> Iterator[Check]:
    def timed(name: str, loss: str, *variants: int) -> np.ndarray:  # (cells, rounds), or empty
        found = [cell(records, p, loss, v, part="times") for p in da.BENCHMARKS for v in variants]
        runs = [each[0] for each in found] if all(found) else []
        return np.array([np.multiply(run[name], run["config"]["steps"]) for run in runs])

    for variants, quoted in ((1, 3), 2.87), ((2, 4, 5), 7.82):
        physics, data = (timed(name, "physics", *variants) for name in ("step_ms", "data_step_ms"))
        estimate = time_ratio(np.median(physics / data, axis=0)) if data.size else None
        yield near(7, f"variants {variants}: physics step ÷ equal data step", estimate, quoted)
    for loss, quoted in ("data", 4.82), ("physics", 6.37):
        slow, quick = timed("step_ms", loss, 5), timed("step_ms", loss, 1)
        estimate = time_ratio(slow.sum(0) / quick.sum(0)) if slow.size and quick.size else None
        yield near(8, f"{loss}: variant 5's time ÷ 1's", estimate, quoted)


def study_checks(records: list[Record]) -> list[Check]:
    on_gpu = [run for run in find(records, part="times") if run["device"] != "cpu"]
    checks = [*depth_checks(records), *time_checks(on_gpu)]  # the paper's times are a GPU's
    for pde, loss in PAIRS:
        checks += variant_checks(pde, loss, {v: cell(records, pde, loss, v) for v in da.VARIANTS})
    return sorted(checks, key=lambda check: check.claim)


def checks_of_the_paper(records: list[Record]) -> list[Check]:
    """Each comparison is made by the paper preset where its cells have run, else by paper-small."""
    full, small = (study_checks(find(records, preset=name)) for name in ("paper", "paper-small"))
    return [one if one.estimate else other for one, other in zip(full, small, strict=True)]
