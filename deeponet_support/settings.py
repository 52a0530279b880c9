"""Checks of a config. Each setting that is asked for acts, or is refused."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import jax
import numpy as np

from .flags import flag

LIMITS = dict(steps=10**7, width=4096, layers=64, depth=64, train_functions=10**5)
MAX_NUMBERS = 2 * 10**9  # in the largest array of a step
ARCHITECTURE = "variant depth width heads layers encoding max_cycles placement boundary"
FINISH = "finish_share finish_functions finish_points finish_rate finish_momentum damping"


def checked_values(
    config_class: Any, given: Mapping[str, Any], **choices: Collection[str]
) -> dict[str, Any]:
    """The given settings as plain Python values, each within its own limits."""
    known = {each.name: each for each in fields(config_class)}
    values = {name: x.item() if isinstance(x, np.generic) else x for name, x in given.items()}
    for name, value in values.items():
        if name not in known:
            raise ValueError(f"no setting is called {name}; choose from {', '.join(known)}")
        kind: Any = known[name].type
        allowed = choices.get(name, known[name].metadata["choices"])
        if allowed and value not in allowed:
            raise ValueError(f"{flag(name)} must be one of {tuple(allowed)}, not {value!r}")
        limit = LIMITS.get(name, 2**31 - 1)
        if kind in (int, float) and not (isinstance(value, (int, kind)) and 0 < value <= limit):
            wanted = f"a positive {kind.__name__} of at most {limit:,}"
            raise ValueError(f"{flag(name)} must be {wanted}, not {value!r}")
    return values


def asked_for(config: Any) -> dict[str, Any]:
    """The settings that no preset filled in. In a plain `Config`, those off their defaults."""
    filled = asdict(type(config)()) if config.from_preset is None else config.from_preset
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


def checked(config: Any, variants: Mapping[int, Any]) -> Any:
    """The config, if its settings fit each other."""
    config = replace(config, **checked_values(type(config), asdict(config)))
    asked = asked_for(config)
    for name, need in idle(asdict(config)).items():
        if name in asked and asked[name] != getattr(type(config), name):
            raise ValueError(f"{flag(name)} does nothing without {need}: add that, or drop it")
    if config.finish_share > 1 or config.finish_momentum >= 1:
        raise ValueError("--finish-share must be at most 1, and --finish-momentum below 1")
    if config.width % config.heads:
        raise ValueError(f"--heads {config.heads} must divide --width {config.width}")
    if config.depth > 1 and not variants[config.variant].cross_attention:
        raise ValueError(f"variant {config.variant} has no cross-attention: leave --depth at 1")
    return config


def checked_seeds(seeds: Sequence[int], checkpoint_every: int) -> list[int]:
    if not len(seeds) or not all(0 <= k < 2**31 and k % 1 == 0 for k in seeds):
        raise ValueError("--seeds must be whole numbers from 0 to 2^31 - 1")
    if checkpoint_every < 1 or checkpoint_every % 1:
        raise ValueError("--checkpoint-every must be a whole number of at least 1")
    return list(dict.fromkeys(map(int, seeds)))


def architecture(config: Any) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ARCHITECTURE.split()}


def inherit(config: Any, start: Any) -> Any:
    """The config, with the architecture of the model `start`, which is to train further."""
    kept, asked = architecture(start.config), asked_for(config)
    if config.from_preset is None:  # nothing tells its defaults from what was asked for
        asked = architecture(config) | asked
    for name, value in kept.items():
        if asked.get(name, value) != value:
            raise ValueError(f"the model to start from has {flag(name)} {value}: leave that as is")
    if asked.get("init", start.config.init) != start.config.init:
        raise ValueError("--init does nothing to the model to start from: drop it")
    return replace(config, **kept)


def check_size(config: Any, problem: Any, parts: Any, shapes: Any) -> None:
    """Refuse settings whose arrays would not fit in memory. `shapes` are the parameters'."""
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
            raise ValueError(
                f"with {m} sensors, a step would hold {size:.1e} numbers at once, "
                f"past the limit of {MAX_NUMBERS:.0e}: lower {flags}"
            )
