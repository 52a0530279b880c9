"""A problem and a model in physical units, restated for the main file on the unit box."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from solvers import InputError

from .method import PDE, Config, Data, Method, Scales

type Field = Callable[[Array], Array]  # a function of one point
type Mismatch = Callable[[Field, Array, Array], Any]  # (u, a, point) -> 0 where u is right
NETWORK = "token_encoding", "query_encoding", "summed", "readout_norm"
SHARED = *NETWORK, "sensors", "residual", "conditions", "constrain", "weights"  # with a `PDE`


@dataclass(frozen=True, eq=False)
class Problem:
    """docs/own-pde.md explains each field."""

    sensors: np.ndarray  # (m, d_s): where the input function is read
    box: np.ndarray  # (2, d): the lower and upper corners of the domain
    token_encoding: tuple[tuple[str, float], ...]
    query_encoding: tuple[tuple[str, float], ...]
    input_channels: int = 1
    output_channels: int = 1
    residual: Mismatch | None = None
    conditions: Mapping[str, Mismatch] = field(default_factory=dict)
    constrain: Callable | None = None  # (output, a, point) -> u
    output_scale: Any = 1.0
    readout_norm: bool = True
    coordinates: Sequence[str] = ("x", "y", "z")  # names, for figures
    output_offset: Any = 0.0
    weights: Mapping[str, float] = field(default_factory=dict)
    unit_free: bool = True
    inputs_are: str | None = None
    summed: bool = False
    test_sensors: Any = None
    sanity_checks: bool = True

    def __post_init__(self) -> None:  # lists serve as well as arrays
        if np.ma.is_masked(self.sensors):
            raise InputError("some sensors are masked: leave them out, with their readings")
        sensors = np.asarray(self.sensors)
        object.__setattr__(self, "sensors", sensors[:, None] if sensors.ndim == 1 else sensors)
        object.__setattr__(self, "box", np.asarray(self.box))

    @property
    def sizes(self) -> tuple[int, int, int]:  # m, c_a and d
        return len(self.sensors), self.input_channels, self.box.shape[1]


class Task(NamedTuple):
    problem: Problem
    train: Data
    test: Data


def of_pde(pde: PDE) -> Problem:
    """One of the main file's own. Its terms are weighted as they are written."""
    facts: dict[str, Any] = {name: getattr(pde, name) for name in SHARED}
    facts |= dict(output_scale=pde.size, coordinates=tuple(pde.coordinates), unit_free=False)
    return Problem(box=np.outer([0.0, 1.0], np.ones(len(pde.coordinates))), **facts)


def as_pde(method: Method, problem: Problem) -> PDE:
    """Still in the problem's own units."""
    facts = {name: getattr(problem, name) for name in SHARED}
    return method.PDE(coordinates="x" * problem.box.shape[1], size=1.0, **facts)


class Scale(NamedTuple):
    shift: tuple  # one for each channel or coordinate
    size: tuple  # 0 for a constant

    def standardise(self, x: Any) -> Any:
        return (x - np.array(self.shift)) / np.where(self.size, self.size, 1)

    def restore(self, x: Any) -> Any:
        return x * np.array(self.size) + np.array(self.shift)


def unit_box(points: np.ndarray) -> Scale:
    """The scale under which each coordinate of these (n, d) points runs from 0 to 1."""
    extent = np.ptp(points := np.asarray(points, float), axis=0)
    return Scale(tuple(points.min(axis=0)), tuple(np.where(extent > 0, extent, 1)))


def varies(x: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """By more than rounding."""
    low, high = x.min(axis=axis).astype(float), x.max(axis=axis).astype(float)
    return high - low > 2 * np.finfo(np.result_type(x, np.float32)).eps * np.abs(high)


def channel_scale(x: np.ndarray, of_constant: float = 1.0) -> Scale:
    """The mean and standard deviation of each channel of (N, ·, channels), in float64."""
    mean = x.mean(axis=(0, 1), dtype=float)
    variance = np.mean([((function - mean) ** 2).mean(axis=0) for function in x], axis=0)
    return Scale(tuple(mean), tuple(np.where(varies(x, (0, 1)), np.sqrt(variance), of_constant)))


def parameter_scale(inputs: np.ndarray) -> Scale:
    """A mean and a size for each reading. One that never varies is measured against itself."""
    mean, spread = inputs.mean(axis=0, dtype=float), inputs.std(axis=0, dtype=float)
    size = np.where(varies(inputs, 0), spread, np.abs(mean))
    return Scale(tuple(map(tuple, mean)), tuple(map(tuple, np.where(size > 0, size, 1))))


def fitted_scales(problem: Problem, train: Data, physics: bool) -> tuple[Scale, Scale, Scale]:
    """Of a, x and u. The physics loss may not look at solutions, so the problem states u's."""
    of_inputs = parameter_scale if problem.inputs_are == "parameters" else channel_scale
    ones = np.ones(problem.output_channels)
    stated = Scale(tuple(ones * problem.output_offset), tuple(ones * problem.output_scale))
    u_scale = stated if physics else channel_scale(train.values, of_constant=0.0)
    return of_inputs(train.inputs), unit_box(problem.box), u_scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Model:
    """A pytree: `jit` and `grad` see its parameters, and take the other fields as constants."""

    params: dict[str, Any]
    config: Config = field(metadata={"static": True})
    problem: Problem = field(metadata={"static": True})
    a_scale: Scale = field(metadata={"static": True})
    x_scale: Scale = field(metadata={"static": True})
    u_scale: Scale = field(metadata={"static": True})
    head: Callable = field(metadata={"static": True})  # the `one_head` that it trained with
    training_range: Any = field(metadata={"static": True})
    moved: Any = field(default=None, metadata={"static": True})  # by `with_sensors`

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(x.dtype for x in jax.tree.leaves(self.params)), np.float32)

    @property
    def is_benchmark(self) -> bool:
        """Then it needs no restating, and trains to the very numbers of the main file alone."""
        as_it_is = self.x_scale == unit_box(self.problem.box) and np.ndim(self.a_scale.size) == 1
        return as_it_is and not self.config.pde.startswith("own-")

    @property
    def outer_scales(self) -> tuple[Scale, Scale, Scale]:
        """From physical units to the numbers that the main file is handed."""
        same = Scale((0.0,), (1.0,))
        return (same,) * 3 if self.is_benchmark else (self.a_scale, self.x_scale, self.u_scale)


def of_one_point(u: Field, d: int) -> Field:
    def checked(point: Array) -> Array:
        point = jnp.asarray(point)
        if point.size != d or point.shape[-1:] not in ((), (d,)):
            raise InputError(f"u takes one point, ({d},), not {point.shape}: use jax.vmap for many")
        return u(point.reshape(d))

    return checked


def in_units(model: Model, u: Field) -> Field:
    (_, x_scale, u_scale), d = model.outer_scales, model.problem.box.shape[1]
    return of_one_point(lambda point: u_scale.restore(u(x_scale.standardise(point))), d)


def restated(method: Method, model: Model, units: tuple = ()) -> tuple[PDE, Scales]:
    """The model's problem, with each term divided by its `units`."""
    problem, (a_scale, x_scale, u_scale) = model.problem, model.outer_scales
    facts: dict[str, Any] = {name: getattr(problem, name) for name in SHARED}
    if model.is_benchmark:
        scales = [float(x) for (x,) in (*model.a_scale, *model.u_scale)]
        return method.pde_for(model.config)._replace(**facts), method.Scales(*scales)

    def term(name: str, mismatch: Any) -> Mismatch:
        def standardised(u: Field, a: Array, x: Array) -> Array:
            r = mismatch(in_units(model, u), a_scale.restore(a), unit_box(problem.box).restore(x))
            return ravel_pytree(r)[0] / np.array(dict(units).get(name, 1.0))

        return standardised

    def constrain(output: Array, a: Array, x: Array) -> Array:
        given = u_scale.restore(output), a_scale.restore(a), x_scale.restore(x)
        return u_scale.standardise(jnp.asarray(facts["constrain"](*given)))

    trained = model.moved.problem if model.moved else problem
    pde = as_pde(method, problem)._replace(
        sensors=unit_box(trained.sensors).standardise(problem.sensors),
        residual=term("residual", problem.residual),
        conditions={name: term(name, each) for name, each in problem.conditions.items()},
        constrain=constrain if problem.constrain else None,
    )
    return pde, method.Scales()


def standardised(model: Model, data: Data) -> Data:
    """It is scaled before it is rounded to float32, so that an offset costs no digits."""

    def scaled(scale: Scale, x: np.ndarray | None) -> Array | None:
        if x is None:
            return None
        rows = map(scale.standardise, x)  # one at a time, to spare memory
        return jax.device_put(np.fromiter(rows, (model.dtype, x.shape[1:]), len(x)))

    return type(data)(*(scaled(*pair) for pair in zip(model.outer_scales, data, strict=True)))


def network(method: Method, model: Model, a: Array) -> Field:
    """The main file's operator, on the numbers that `outer_scales` make."""
    options: dict[str, Any] = {"head": model.head}
    if model.moved:
        options = {"head": model.moved.weighted(model.head), "quadrature": model.moved.quadrature}
    return method.operator_for(model.config, *restated(method, model), **options)(model.params, a)


def at_points(method: Method, model: Model, a: Array, x: Array) -> Array:
    """`network` at (P, d) points, in chunks to save memory."""
    numbers_per_point = len(a) * model.config.heads + model.config.width
    with jax.default_matmul_precision("highest"):
        u = jax.checkpoint(network(method, model, a))  # a gradient keeps one chunk at a time
        return jax.lax.map(u, x, batch_size=1 + 2**22 // numbers_per_point)


def wave(problem: Problem, k: Array, phase: Array) -> Field:
    """A plane wave of the size that the problem gives for u. k is (c_u, d), in the unit box."""

    def u(point: Array) -> Array:
        height = 2**0.5 * jnp.sin(k @ unit_box(problem.box).standardise(point) + phase)
        return np.array(problem.output_offset) + np.array(problem.output_scale) * height

    return of_one_point(u, problem.box.shape[1])


def traced_anew(users_code: object) -> ExitStack:
    """Goes around a user's code in float64: a cached trace fixes a NumPy constant's precision."""
    stack = ExitStack()
    if users_code:
        jax.clear_caches()
        stack.callback(jax.clear_caches)
    return stack


def typical_sizes(problem: Problem, inputs: np.ndarray, physics: bool) -> dict[str, list[float]]:
    """The root mean square of each term, and of `constrain`, when u is a random wave."""
    terms: dict[str, Any] = {"residual": problem.residual, **problem.conditions} if physics else {}
    if constrain := problem.constrain:
        terms["constrain"] = lambda u, a, point: constrain(u(point), a, point)

    def sample(a: Array, point: Array, k: Array, phase: Array) -> dict[str, Array]:
        u = wave(problem, k, phase)
        return {name: ravel_pytree(term(u, a, point))[0] for name, term in terms.items()}

    draw, n, (_, d), c_u = np.random.default_rng(0), 256, problem.box.shape, problem.output_channels
    a = inputs[np.arange(n) % len(inputs)].astype(float)
    waves = 2 * draw.normal(size=(n, c_u, d)), 2 * np.pi * draw.random((n, c_u))
    points = unit_box(problem.box).restore(draw.random((n, d)))
    with jax.enable_x64(True):
        found = jax.device_get(jax.jit(jax.vmap(sample))(a, points, *waves))
    squares = {name: np.ma.masked_invalid(r**2) for name, r in found.items()}
    return {name: np.sqrt(x.mean(axis=0).filled(0)).tolist() for name, x in squares.items()}
