"""Checks of a config. Each setting that is asked for acts, or is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from solvers import Refusal

from . import fingerprints
from .flags import flag
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Config, Model, Problem

LIMITS = dict(steps=10**7, width=4096, layers=64, depth=64, train_functions=10**5)
MAX_NUMBERS = 2 * 10**9  # in the largest array of a step
ARCHITECTURE = "variant depth width heads layers encoding max_cycles placement boundary"
FINISH = "finish_share finish_functions finish_points finish_rate finish_momentum damping"


def asked_for(config: Config) -> dict[str, Any]:
    """The settings that no preset filled in. In a plain `Config`, those off their defaults."""
    filled = vars(config)["from_preset"]
    filled = asdict(type(config)()) if filled is None else filled
    return {name: x for name, x in asdict(config).items() if (name, x) not in filled.items()}


def idle(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that play no part in this kind of training, and what each of them needs."""
    needs: dict[str, str] = {}
    if values["optimizer"] != "gauss-newton":
        needs |= dict.fromkeys(FINISH.split(), "--optimizer gauss-newton")
    if values["loss"] != "both":
        needs["labelled"] = "--loss both"
    if values["loss"] == "data":
        needs["condition_weight"] = "--loss physics or both"
    return needs


def acting(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that tell one run from another."""
    return {name: value for name, value in values.items() if name not in idle(values)}


def checked(config: Config) -> Config:
    """The config in plain Python numbers, if each setting is within its limit and acts."""
    values = asdict(config)
    plain = {name: x.item() for name, x in values.items() if isinstance(x, np.generic)}
    config = replace(config, **plain)
    for name, value in values.items():
        limit = LIMITS.get(name, 2**31 - 1)
        if isinstance(value, Real) and float(value) > limit:
            raise Refusal(f"{flag(name)} must be at most {limit:,}, not {value}")
    asked = asked_for(config)
    for name, need in idle(asdict(config)).items():
        if name in asked and asked[name] != getattr(type(config), name):
            raise Refusal(f"{flag(name)} does nothing without {need}: add that, or drop it")
    return config


def checked_seeds(seeds: Sequence[int], checkpoint_every: int) -> list[int]:
    if not len(seeds) or not all(0 <= k < 2**31 and k % 1 == 0 for k in seeds):
        raise Refusal("--seeds must be whole numbers from 0 to 2^31 - 1")
    if checkpoint_every < 1 or checkpoint_every % 1:
        raise Refusal("--checkpoint-every must be a whole number of at least 1")
    return list(dict.fromkeys(map(int, seeds)))


def architecture(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ARCHITECTURE.split()}


def inherit(config: Config, start: Model) -> Config:
    """The config, with the architecture of the model `start`, which is to train further."""
    kept, asked = architecture(start.config), asked_for(config)
    if vars(config)["from_preset"] is None:  # nothing tells its defaults from what was asked for
        asked = architecture(config) | asked
    for name, value in kept.items():
        if asked.get(name, value) != value:
            raise Refusal(f"the model to start from has {flag(name)} {value}: leave that as is")
    if asked.get("init", start.config.init) != start.config.init:
        raise Refusal("--init does nothing to the model to start from: drop it")
    return replace(config, **kept)


def check_size(method: Method, config: Config, problem: Problem) -> None:
    """Refuse settings whose arrays would not fit in memory."""
    parts, shapes = method.VARIANTS[config.variant], fingerprints.shapes(method, config, problem)
    m, weights = len(problem.sensors), sum(x.size for x in jax.tree.leaves(shapes))
    a_point = config.width * config.layers + parts.cross_attention * config.depth * config.heads * m
    a_function = m * (parts.tokens * config.width + parts.self_attention * config.heads * m)
    sizes = {"--functions or --points": config.functions * (config.points * a_point + a_function)}
    sizes["--width"] = 4 * weights  # with their gradients and moments
    if config.optimizer == "gauss-newton":
        rows = config.finish_functions * config.finish_points
        sizes["--finish-functions or --width"] = rows * max(rows, weights, a_function // m, m)
    for flags, size in sizes.items():
        if size > MAX_NUMBERS:
            raise Refusal(
                f"with {m} sensors, a step would hold {size:.1e} numbers at once, "
                f"past the limit of {MAX_NUMBERS:.0e}: lower {flags}"
            )
