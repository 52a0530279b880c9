"""A run's scores, beside those of the yardsticks, and the lines that report them."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from solvers import unit_grid

from .console import busy, warn
from .experience import for_each_function, selected
from .method import Method
from .yardsticks import least_squares, mean_solution

if TYPE_CHECKING:
    from deeponet_attention import Config, Data, Model, Scale


def cell(config: Config) -> str:
    return f"{config.pde}-v{config.variant}-{config.loss}-depth{config.depth}-{config.preset}"


def inference_ms(predict: Callable, a: np.ndarray, points: np.ndarray) -> float:
    return 1e3 * float(np.median(timeit.repeat(lambda: predict(a, points), number=1, repeat=11)))


def _residuals(method: Method, model: Model, test: Data) -> np.ndarray:
    """Each function's root mean square residual, as the loss scales it."""

    @jax.jit
    @jax.default_matmul_precision("highest")
    def mean_square(a: Array, key: Array) -> Array:
        data = method.Data(a[None], np.zeros((1, d)), np.zeros((1, 1, c_u)))  # for `loss="both"`
        r = method.mismatches(model, jax.device_put(data), jnp.int32(0), key, 1000)["residual"]
        return (r**2).sum() / len(r)

    d, c_u = model.problem.box.shape[1], model.problem.output_channels
    inputs = model.a_scale.standardise(test.inputs)
    return np.sqrt([float(mean_square(a, jax.random.key(i))) for i, a in enumerate(inputs)])


def score(method: Method, model: Model, test: Data) -> dict[str, Any]:
    result: dict[str, Any] = {"parameters": sum(x.size for x in jax.tree.leaves(model))}
    result |= {"device": jax.devices()[0].device_kind}
    if not len(test.inputs):
        warn("every held-out function was trained on, so this run has no score")
        return result | {"error_mean": np.nan, "error_std": np.nan, "inference_ms": np.nan}
    predict = partial(for_each_function, method.apply, model, extrapolate=True)
    inputs, points, values = test
    if points is None:
        low, high = model.problem.box
        points = low + (high - low) * unit_grid(*[round(1000 ** (1 / len(low)))] * len(low))
    with busy("scoring"):
        if values is None:
            errors = _residuals(method, model, test)
        else:
            errors = method.relative_errors(predict(inputs, points), values).mean(axis=1)
    example = selected(test, slice(1))._replace(points=points[0] if points.ndim == 3 else points)
    return result | {
        "score": "residual" if values is None else "relative L2 error",
        "error_mean": float(errors.mean()),
        "error_std": float(errors.std()),
        "inference_ms": inference_ms(predict, example.inputs, example.points),
        "errors": errors.tolist(),
        "example": example,  # to `draw`
    }


def by_channel(relative_errors: Callable, predicted: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(2, c_u): the mean error, which an offset flatters, and that with the mean subtracted."""
    mean = values.mean(axis=(0, 1), dtype=float)
    errors = [relative_errors(predicted - shift, values - shift) for shift in (0 * mean, mean)]
    return np.mean(errors, axis=1)


def some_training(train: Data) -> Data:
    """The functions on which a training error is taken."""
    return selected(train, slice(min(100, len(train.values))))


def yardsticks(method: Method, train: Data, test: Data, a_scale: Scale) -> dict:
    """Their errors; and by channel, their held-out, centred and training errors."""
    if test.values is None or not len(test.values):
        return {}
    known = test if train.values is None else train
    wanted = test, some_training(known)
    guesses = {"mean solution": mean_solution(known, wanted)}
    try:
        if known is train:
            with busy("fitting least squares"):
                guesses["least squares"] = least_squares(train, wanted, a_scale.standardise)
    except (MemoryError, np.linalg.LinAlgError) as failure:
        warn(f"least squares is left out: {failure!r}")
    found: dict[str, Any] = {"yardsticks": {}}
    for name, guess in guesses.items():
        if guess:
            error, centred = by_channel(method.relative_errors, guess[0], test.values)
            training = method.relative_errors(guess[1], wanted[1].values).mean(axis=0)
            found["yardsticks"][name] = np.array([error, centred, training]).tolist()
            found[name.replace(" ", "_") + "_error"] = float(error.mean())
    return found


def warn_if_useless(result: dict[str, Any], config: Config) -> None:
    error, trivial = result["error_mean"], result.get("mean_solution_error")
    if trivial is not None and not error <= trivial:
        physics = "" if config.loss == "data" else ", and check the conditions and output_scale"
        warn(
            f"seed {result['seed']} scores {error:.2g}, worse than the mean solution's "
            f"{trivial:.2g}: try more --steps or a lower --learning-rate{physics}"
        )


def report(config: Config, result: dict[str, Any]) -> str:
    by_residual = result.get("score") == "residual"
    name = "residual, with no reference" if by_residual else "relative L2 error (Tables 3, 4)"
    runs, spread = result["runs"], f"standard deviation over functions {result['error_std']:.2e}"
    lines = [
        f"\n{cell(config)}, mean over seeds {[entry['seed'] for entry in runs]}",
        f"  parameters (Table 2)             {result['parameters']:,}",
        f"  {name:<32} {result['error_mean']:.2e}, {spread}",
    ]
    if len(runs) > 1:
        each = ", ".join(f"{entry['error_mean']:.2e}" for entry in runs)
        lines.append(f"  of each seed                     {each}")
    for entry in runs:
        if step := (entry.get("finish") or {}).get("muon_from_step"):
            lines.append(f"  seed {entry['seed']}: Muon took over from the finish at step {step}")
    lines.append(
        f"  time (Table 5)                   training {result['train_seconds']:.0f} s, "
        f"inference {result['inference_ms']:.1f} ms"
    )
    if "least_squares_error" in result:
        lines.append(f"  linear least squares, no network {result['least_squares_error']:.2e}")
    return "\n".join(lines)
