"""A run's scores, those of baselines that need no network, and the lines that report them."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from solvers import unit_grid

from .console import say, warn
from .method import Config, Data, Method
from .problems import Model, Scale, network, restated, unit_box
from .training_range import selected

TRAINING_SAMPLE = 100  # functions on which a training error is taken


def cell(config: Config) -> str:
    return f"{config.pde}-v{config.variant}-{config.loss}-depth{config.depth}-{config.preset}"


def errors(method: Method, u_scale: Scale, predicted: Any, values: Any) -> np.ma.MaskedArray:
    """(N, c_u), less references that are zero to rounding, and channels that are constant."""
    norms = np.array([np.linalg.norm(u.astype(float), axis=0) for u in values])
    rounding = max(float(np.finfo(np.result_type(values, np.float32)).eps), 1e-12)
    constant = (np.abs(values - u_scale.shift) <= 4 * rounding * np.abs(u_scale.shift)).all((0, 1))
    left_out = (norms <= rounding * norms.mean(axis=0)) | (constant & np.equal(u_scale.size, 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.ma.masked_array(method.relative_errors(predicted, values), left_out)


def say_left_out(found: np.ma.MaskedArray) -> None:
    for channel, count in enumerate(np.ma.count_masked(found, axis=0)):
        if count == len(found):
            say(f"channel {channel} is constant, and so not scored")
        elif count:
            say(f"channel {channel}: {count} of {len(found)} references are 0, and so not scored")


def by_channel(method: Method, u_scale: Scale, predicted: Any, values: Any) -> np.ndarray:
    """(2, c_u): the mean error, which an offset flatters, and that with the mean subtracted."""
    plain, mean = errors(method, u_scale, predicted, values), values.mean(axis=(0, 1), dtype=float)
    centred = errors(method, u_scale, predicted - mean, values - mean)
    centred[:, plain.count(axis=0) == 0] = np.ma.masked
    return np.array([each.mean(axis=0).filled(np.nan) for each in (plain, centred)])


def _residuals(method: Method, model: Model, units: tuple, inputs: np.ndarray) -> np.ndarray:
    """Each function's root mean square residual, as the loss scales it."""
    pde, _ = restated(method, model, units)

    @jax.jit
    @jax.default_matmul_precision("highest")
    def mean_square(a: Array, key: Array) -> Array:
        x = jax.random.uniform(key, (1000, len(pde.coordinates)))
        return (jax.vmap(partial(pde.residual, network(method, model, a), a))(x) ** 2).sum() / 1000

    inputs = model.outer_scales[0].standardise(inputs)
    return np.sqrt([float(mean_square(a, jax.random.key(i))) for i, a in enumerate(inputs)])


def inference_ms(predict: Callable, a: np.ndarray, points: np.ndarray) -> float:
    return 1e3 * float(np.median(timeit.repeat(lambda: predict(a, points), number=1, repeat=11)))


def score(method: Method, predict: Callable, model: Model, units: tuple, test: Data) -> dict:
    inputs, points, values = test
    if not len(inputs):  # an earlier release let such a run begin
        return {"error_mean": np.nan, "error_std": np.nan, "inference_ms": np.nan}
    if points is None:
        d = model.problem.box.shape[1]
        points = unit_box(model.problem.box).restore(unit_grid(*[round(1000 ** (1 / d))] * d))
    if values is None:
        found = _residuals(method, model, units, inputs)
    else:
        each = errors(method, model.u_scale, predict(inputs, points), values)
        say_left_out(each)
        found = np.array([row.compressed().mean() for row in each if row.count()])  # NaN stays
    example = selected(test, slice(1))._replace(points=points[0] if points.ndim == 3 else points)
    result: dict[str, Any] = {"score": "residual" if values is None else "relative L2 error"}
    result |= dict(error_mean=found.mean(), error_std=found.std(), errors=found.tolist())
    result |= dict(parameters=optax.tree.size(model), device=jax.devices()[0].device_kind)
    return result | dict(inference_ms=inference_ms(predict, *example[:2]), example=example)


def mean_solution(known: Data, wanted: Data) -> np.ndarray:
    """The mean of the known solutions: at each point, if they share their points."""
    shared = known.points.ndim == 2 and np.array_equal(known.points, wanted.points)
    axes = 0 if shared and len(known.values) > 1 else (0, 1)
    return np.broadcast_to(known.values.mean(axis=axes, dtype=float), wanted.values.shape)


def least_squares(train: Data, wanted: Sequence[Data], standardise: Callable) -> list[np.ndarray]:
    """A linear map from the readings. Nothing if the points differ, or the fit takes minutes."""
    n, m = len(train.inputs), train.inputs[0].size
    shared = train.points.ndim == 2 and all(np.array_equal(train.points, x.points) for x in wanted)
    if not shared or len(train.values) < n or n * m * min(n, m) > 1e11:
        return []
    known = standardise(train.inputs).reshape(n, m)
    new = np.vstack([standardise(data.inputs).reshape(-1, m) for data in wanted])
    centre = known.mean(axis=0)
    left, s, right = np.linalg.svd(known - centre, full_matrices=False)

    # Ridge regression, as strong as best predicts each training function from all the others.
    sample = train.values[:, np.random.default_rng(0).integers(train.values.shape[1], size=32)]
    spread = sample.std(axis=(0, 1), dtype=float)
    sample = (sample - sample.mean(axis=0, dtype=float)) / np.where(spread > 0, spread, 1)
    sample = sample.reshape(n, -1)

    def left_out_error(ridge: float) -> float:
        kept = s**2 / (s**2 + ridge)
        misfit = sample - left @ (kept[:, None] * (left.T @ sample))
        leverage = np.minimum(left**2 @ kept + 1 / n, 1 - 1e-13)
        return np.mean((misfit / (1 - leverage[:, None])) ** 2)

    ridge = min(max(s[0], 1) ** 2 * np.logspace(-12, 1, 14), key=left_out_error)
    modes = (new - centre) @ right.T * s / (s**2 + ridge)

    def predicted(values: np.ndarray) -> np.ndarray:
        mean = values.mean(axis=0, dtype=float)
        return modes @ (left.T @ (values - mean)) + mean

    values = train.values.reshape(n, -1)
    chunks = np.array_split(values, 1 + values.size // 10**6, axis=1)  # each is copied to float64
    every = np.hstack(list(map(predicted, chunks))).reshape(len(new), *train.values.shape[1:])
    return np.split(every, np.cumsum([len(data.inputs) for data in wanted])[:-1])


def baselines(method: Method, model: Model, train: Data, test: Data) -> dict[str, Any]:
    """Their errors; and by channel, their test, centred and training errors."""
    if test.values is None or not len(test.values):
        return {}
    known = test if train.values is None else train
    wanted = test, selected(known, slice(min(TRAINING_SAMPLE, len(known.values))))
    guesses = {"mean solution": [mean_solution(known, each) for each in wanted]}
    try:
        if known is train:
            guesses["least squares"] = least_squares(train, wanted, model.a_scale.standardise)
    except (MemoryError, np.linalg.LinAlgError) as failure:
        warn(f"least squares is left out: {failure!r}")
    found: dict[str, Any] = {"yardsticks": {}}
    for name, guess in filter(lambda item: item[1], guesses.items()):
        error, centred = by_channel(method, model.u_scale, guess[0], test.values)
        training, _ = by_channel(method, model.u_scale, guess[1], wanted[1].values)
        found["yardsticks"][name] = np.array([error, centred, training]).tolist()
        found[name.replace(" ", "_") + "_error"] = float(np.nanmean(error))
    return found


def warn_if_useless(result: dict[str, Any], config: Config) -> None:
    error, trivial = result["error_mean"], result.get("mean_solution_error")
    if trivial is not None and not error <= trivial:
        physics = "" if config.loss == "data" else ", and check the conditions and output_scale"
        fault = f"seed {result['seed']} scores {error:.2g}, worse than the mean solution's"
        warn(f"{fault} {trivial:.2g}: try more --steps or a lower --learning-rate{physics}")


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
    median = np.median([error for entry in runs for error in entry["errors"]])
    if result["error_mean"] > 2 * median:
        lines.append(f"  a few functions decide the mean; the median is {median:.2e}")
    times = f"training {result['train_seconds']:.0f} s, inference {result['inference_ms']:.1f} ms"
    lines.append(f"  time (Table 5)                   {times}")
    if "least_squares_error" in result:
        lines.append(f"  linear least squares, no network {result['least_squares_error']:.2e}")
    return "\n".join(lines)
