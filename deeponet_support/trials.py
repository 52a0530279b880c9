"""Try a problem's own functions before training, on real inputs and at random points.

JAX runs each of these mistakes without complaint, and the loss then falls as if all were well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify
from jax.flatten_util import ravel_pytree

from solvers import Refusal

from . import units
from .console import say
from .fingerprints import in_float64
from .method import Method

if TYPE_CHECKING:
    from deeponet_attention import Field, Mismatch, Model

FUNCTIONS, POINTS = 8, 4096
FAR = 10  # times u's scale
ORDERS = 300  # a factor that training cannot make up for
SINGULAR = 2000  # times the residual's median, at one point in a thousand: 1 / r² is, 1 / r is not
OUTSIDE = "interpolate was given a point outside the unit box"


def check(method: Method, model: Model, inputs: np.ndarray) -> None:
    trial, problem = Trial(method, model, inputs), model.problem
    if constrain := problem.constrain:
        u = trial.result("constrain", lambda u, a, point: constrain(u(point), a, point))
        if u.shape[-1] != problem.output_channels:
            raise Refusal(f"constrain must return {problem.output_channels} numbers, as u has")
        trial.check_scale(constrain)
    if model.config.loss == "data" or problem.residual is None:
        return
    terms = {"the residual": problem.residual}
    terms |= {f"the condition {name!r}": each for name, each in problem.conditions.items()}
    results = [trial.result(name, mismatch) for name, mismatch in terms.items()]
    trial.check_bounded(problem.residual, results[0])
    if constrain:
        trial.check_smooth(constrain, terms)
    # A mismatch that broadcasts by mistake shows here, as more numbers than were meant.
    sizes = zip(["residual", *problem.conditions], results, strict=True)
    say("; ".join(f"{name}: size {r.shape[-1]} at each point" for name, r in sizes))


def _numbers(name: str, result: object) -> Array:
    leaves = jax.tree.leaves(result, is_leaf=lambda x: x is None)
    for x in leaves or [None]:
        if not isinstance(x, Array | np.ndarray | Number) or jnp.result_type(x) == jnp.bool_:
            found = "true or false" if isinstance(x, Array | np.ndarray | bool) else repr(x)
            raise Refusal(f"{name} returns {found}: it must `return` numbers")
        if not jnp.size(x):  # type: ignore[arg-type]
            raise Refusal(f"{name} returns an empty array: is a slice past the last channel?")
    return ravel_pytree(result)[0]


@contextmanager
def _watching_interpolate(method: Method) -> Iterator[None]:
    plain = method.map_coordinates

    def watched(grid: Array, index: list[Array], *more: object, **named: object) -> Array:
        for i, n in zip(index, grid.shape, strict=True):  # readings at cell centres leave half
            checkify.debug_check(~jnp.any((i < -0.501) | (i > n - 0.499)), OUTSIDE)
        return plain(grid, index, *more, **named)

    method.map_coordinates = watched
    try:
        yield
    finally:
        method.map_coordinates = plain


class Trial:
    """A few input functions, each with a random wave for u, and random points."""

    def __init__(self, method: Method, model: Model, inputs: np.ndarray) -> None:
        self.method, self.problem = method, model.problem
        self.box = method.unit_box(model.problem.box)
        self.shift, self.size = map(np.array, model.u_scale)
        draw, d, c_u = np.random.default_rng(0), len(self.box.size), len(self.size)
        self.inputs = inputs[np.linspace(0, len(inputs) - 1, FUNCTIONS).astype(int)].astype(float)
        k = draw.choice([-2.5, -2, 2, 2.5], (FUNCTIONS, c_u, d))  # so that every derivative counts
        self.waves = k, 2 * np.pi * draw.random((FUNCTIONS, c_u))
        low, high = model.problem.box
        self.points = low + (high - low) * draw.random((FUNCTIONS, POINTS, d))

    def each(self, function: Callable, points: np.ndarray | None = None) -> Any:
        """`function(u, a, point)`, as (FUNCTIONS, points, ...)."""

        def one_function(a: Array, k: Array, phase: Array, points: Array) -> Array:
            u = units.wave(self.problem, self.box, k, phase)
            return jax.lax.map(partial(function, u, a), points, batch_size=512)

        given = self.inputs, *self.waves, self.points if points is None else points
        return in_float64(partial(jax.lax.map, lambda row: one_function(*row)))(given)

    def result(self, name: str, function: Mismatch) -> np.ndarray:
        """What it returns, if that is numbers, and it has read nothing that is not there."""

        def checked(u: Field, a: Array, point: Array) -> tuple[checkify.Error, Array]:
            errors = checkify.index_checks | checkify.user_checks
            return checkify.checkify(lambda x: _numbers(name, function(u, a, x)), errors)(point)

        with _watching_interpolate(self.method):
            error, found = self.each(checked)
        if (message := error.get()) is None:
            return found
        if OUTSIDE in message:
            raise Refusal(
                f"in {name}, {OUTSIDE}, where it only repeats the edge's value: "
                "scale the point to run from 0 to 1 over the sensors"
            )
        detail = message.splitlines()[0].rpartition("): ")[2].strip(". ")
        raise Refusal(
            f"in {name}, an index is out of range, which JAX would pass over ({detail}). A point "
            f"has shape {self.points.shape[2:]}, a has {self.inputs.shape[1:]}, "
            f"and u returns {self.size.shape}"
        )

    def check_scale(self, constrain: Callable) -> None:
        """The network's output is about shift ± size. `constrain` must leave u within its reach."""
        shift, size = self.shift, self.size

        def probe(u: Field, a: Array, point: Array) -> tuple[Array, ...]:
            def constrained(output: Array) -> Array:
                return ravel_pytree(constrain(output, a, point))[0] / size

            effect = jax.jacfwd(constrained)(shift + size * jnp.cos(point.sum())) * size
            return constrained(jnp.array(shift)), constrained(jnp.zeros_like(shift)), effect

        usual, at_zero, effect = (np.nan_to_num(np.concatenate(x)) for x in self.each(probe))
        for gain in np.abs(effect).max(axis=(0, 2)):  # 0 for a channel that it sets by itself
            if 0 < gain < 1 / ORDERS or gain > ORDERS or not effect.any():
                raise Refusal(
                    f"constrain multiplies the output by up to {gain:.2g}: scale its factor "
                    "to about 1, as in 4 x (L - x) / L**2"
                )
        far, moved = (np.sqrt(((usual - x) ** 2).mean(axis=0)) for x in (shift / size, at_zero))
        for i in np.flatnonzero((far > FAR) & (moved > FAR)):
            raise Refusal(
                f"constrain takes u far from {shift[i]:g} ± {size[i]:g}, because its `output` "
                f"already includes that offset: use (output - {shift[i]:g}) in its place"
            )
        for i in np.flatnonzero(usual.std(axis=0) > ORDERS):
            raise Refusal(
                f"constrain makes u vary by {usual[:, i].std() * size[i]:.2g}, but u's scale is "
                f"{size[i]:g}: check its units, and output_scale"
            )

    def check_bounded(self, residual: Mismatch, with_waves: np.ndarray) -> None:
        """A loss that a few points decide teaches nothing of the rest. Sources do not count."""

        def of_a_constant(u: Field, a: Array, point: Array) -> Array:
            return ravel_pytree(residual(lambda x: self.shift + 0 * u(x), a, point))[0]

        effect = np.nan_to_num(np.abs(with_waves - self.each(of_a_constant)))
        usual, rare = np.quantile(effect, [0.5, 0.999], axis=1)
        ratio = np.median(rare / np.where(usual > 0, usual, np.inf), axis=0)
        if ratio.max() > SINGULAR:
            worst = self.points[0, effect[0, :, ratio.argmax()].argmax()]
            raise Refusal(
                f"the residual is singular: near {worst.round(3).tolist()} it is over "
                f"{ratio.max():.0f} times its usual size. Multiply it out, as by r**2 for 1 / r**2"
            )

    def check_smooth(self, constrain: Callable, terms: dict[str, Mismatch]) -> None:
        """Automatic differentiation does not see a jump or a kink, so the PDE would be another."""
        for axis, order in self._unseen_derivatives(constrain):
            for name, mismatch in terms.items():
                if self._uses(mismatch, axis, order):
                    fault, which = ("jumps", "first") if order == 1 else ("has kinks", "second")
                    raise Refusal(
                        f"constrain {fault} along coordinate {axis}, as `interpolate` does, so "
                        f"{name} would miss its {which} derivative: build in a smooth function, "
                        "such as a sine series, or use a condition"
                    )

    def _unseen_derivatives(self, constrain: Callable) -> Iterator[tuple[int, int]]:
        """The (axis, order) of each derivative that does not add up to the one before it."""

        def along(u: Field, a: Array, point: Array) -> Array:
            def field(x: Array) -> Array:
                return ravel_pytree(constrain(self.shift + self.size, a, x))[0]

            value, first, second = self.method.derivatives(field, point)
            return jnp.array([[value] * len(point), first, second])

        d, count = len(self.box.size), POINTS // 2
        lines = np.tile(self.points[:, :1, None], (1, d, count, 1))  # one along each axis
        low, high = self.problem.box
        places = low + (high - low) * np.linspace(0.02, 0.98, count)[:, None]
        for axis in range(d):
            lines[:, axis, :, axis] = places[:, axis]
        found = self.each(along, lines.reshape(FUNCTIONS, -1, d))
        found = found.reshape(FUNCTIONS, d, count, 3, d, -1)
        for axis in range(d):
            step = places[1, axis] - places[0, axis]
            for order in 1, 2:
                f, slope = (found[:, axis, :, k, axis] for k in (order - 1, order))
                change = np.diff(f, axis=1)
                unseen = np.abs(change - step * (slope[:, 1:] + slope[:, :-1]) / 2)
                unseen = np.sort(unseen, axis=1)[:, :-2]  # one or two may be meant, as at a wall
                floor = 1e-2 * np.abs(change) + 1e-12 * np.abs(f[:, 1:])
                if (unseen.sum(axis=(0, 1)) > floor.sum(axis=(0, 1))).any():
                    yield axis, order

    def _uses(self, mismatch: Mismatch, axis: int, order: int) -> bool:
        """Whether it notices a change of u's derivatives along `axis`, from `order` on."""

        def noticed(u: Field, a: Array, point: Array) -> Array:
            def changed(x: Array) -> Array:
                zero = (x[axis] - jax.lax.stop_gradient(x[axis])) / self.box.size[axis]
                return u(x) + self.size * (jnp.expm1(zero) - (zero if order == 2 else 0))

            before, after = (ravel_pytree(mismatch(v, a, point))[0] for v in (u, changed))
            return jnp.abs(after - before) > 1e-6 * jnp.abs(before)

        return self.each(noticed).mean() > 0.01
