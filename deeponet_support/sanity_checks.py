"""Try a problem's own functions before training, with a random wave for u.

JAX runs each of these mistakes without complaint, and the loss then falls as if all were well.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, product
from numbers import Number
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.flatten_util import ravel_pytree
from scipy.ndimage import map_coordinates

from solvers import InputError

from .console import say, warn
from .method import Method
from .problems import Field, Mismatch, Model, unit_box, wave

FUNCTIONS, POINTS = 8, 4096
FAR = 10  # times u's scale
ORDERS = 300  # a factor that training cannot make up for
SINGULAR = 2000  # times the residual's median, at one point in a thousand: 1 / r² is, 1 / r is not


def check(method: Method, model: Model, inputs: np.ndarray) -> None:
    checks, problem = Checks(method, model, inputs), model.problem
    terms: dict[str, Any] = {"the residual": problem.residual}
    terms |= {f"the condition {name!r}": each for name, each in problem.conditions.items()}
    terms = {} if model.config.loss == "data" else terms
    # A mismatch that broadcasts by mistake shows here, as more numbers than were meant.
    sizes = [f"{name}: size {checks.size(name, term)}" for name, term in terms.items()]
    work = list(product([checks.indices, checks.interpolation, checks.jumps], terms.items()))
    work += [(checks.bounded, each) for each in list(terms.items())[:1]]
    if constrain := problem.constrain:
        item = "constrain", lambda u, a, point: constrain(u(point), a, point)
        if checks.size(*item) != problem.output_channels:
            raise InputError(f"constrain must return {problem.output_channels} numbers, as u has")
        work[:0] = product([checks.indices, checks.interpolation, checks.scale], [item])
    for each, (name, term) in work:
        try:
            each(name, lambda *given, term=term: ravel_pytree(term(*given))[0])
        except InputError as error:
            raise InputError(f"{error}. If that is as you mean it, give sanity_checks=False") from None
        except Exception as error:  # the code itself has run, so it is the check that cannot
            warn(f"skipped the {each.__name__} check of {name}: {type(error).__name__}")
    if sizes:
        say(f"at each point, {'; '.join(sizes)}")


def _misindexed(jaxpr: Any, consts: list, *given: Array) -> list[Array]:
    """Run a traced function, but spoil each unchecked read or write that is out of range."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *given], strict=True))

    def values(variables: list) -> list:
        return [x.val if isinstance(x, Literal) else known[x] for x in variables]

    for step in jaxpr.eqns:
        name, params, xs = step.primitive.name, step.params, values(step.invars)
        bind, modes = partial(step.primitive.bind, **params), jax.lax.GatherScatterMode
        if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            out = _misindexed(inner.jaxpr, inner.consts, *xs)
        elif name.startswith("scatter"):
            out = bind(*xs, mode=modes.CLIP)
        elif name == "dynamic_slice":
            last = np.subtract(np.shape(xs[0]), params["slice_sizes"])
            out = bind(*xs) + ((jnp.array(xs[1:]) < 0) | (jnp.array(xs[1:]) > last)).any()
        elif name == "gather" and params["mode"] == modes.PROMISE_IN_BOUNDS:
            outside = bind(jnp.zeros(np.shape(xs[0]), bool), xs[1], mode=modes.FILL_OR_DROP, fill_value=True)
            out = bind(*xs) + outside
        else:
            out = bind(*xs)
        known.update(zip(step.outvars, out if step.primitive.multiple_results else [out], strict=True))
    return values(jaxpr.outvars)


class Checks:
    def __init__(self, method: Method, model: Model, inputs: np.ndarray) -> None:
        self.method, self.problem, self.box = method, model.problem, unit_box(model.problem.box)
        self.shift, self.spread = map(np.array, model.u_scale)
        draw, self.d, c_u = np.random.default_rng(0), len(self.box.size), len(self.spread)
        self.inputs = inputs[np.linspace(0, len(inputs) - 1, FUNCTIONS).astype(int)].astype(float)
        k = draw.choice([-2.5, -2, 2, 2.5], (FUNCTIONS, c_u, self.d))  # so every derivative counts
        self.waves = k, 2 * np.pi * draw.random((FUNCTIONS, c_u))
        self.points = self.box.restore(draw.random((FUNCTIONS, POINTS, self.d)))

    def compiled(self, function: Callable) -> Callable:
        """From (FUNCTIONS, points, d) and more, to `function(u, a, point, *more)` at each."""

        @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
        def one_function(a: Array, k: Array, phase: Array, points: Array, *more: Array) -> Any:
            u = wave(self.problem, k, phase)
            return jax.vmap(lambda point: function(u, a, point, *more))(points)

        def each(points: np.ndarray, *more: object) -> Any:
            with jax.enable_x64(True):
                rows = zip(self.inputs, *self.waves, points, strict=True)
                return jax.tree.map(lambda *x: np.array(x), *(one_function(*r, *more) for r in rows))

        return each

    @contextmanager
    def replacing(self, original: Callable, stand_in: Callable) -> Iterator[None]:
        """Under any name that it was imported by, and inside the user's own `jit`."""
        modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        with ExitStack() as stack, jax.disable_jit():
            for names in [vars(self.method), *modules]:
                if found := [name for name, x in list(names.items()) if x is original]:
                    stack.enter_context(patch.dict(names, dict.fromkeys(found, stand_in)))
            yield

    def size(self, name: str, term: Mismatch) -> int:
        def numbers(a: Array, point: Array) -> Array:
            result = term(wave(self.problem, *(x[0] for x in self.waves)), a, point)
            for x in jax.tree.leaves(result, is_leaf=lambda x: x is None) or [None]:
                if not isinstance(x, Array | np.ndarray | Number) or jnp.result_type(x) == jnp.bool_:
                    found = "true or false" if isinstance(x, Array | np.ndarray | bool) else repr(x)
                    raise InputError(f"{name} returns {found}: it must `return` numbers")
                if not jnp.size(x):  # type: ignore[arg-type]
                    raise InputError(f"{name} returns an empty array: is a slice past the end?")
            return ravel_pytree(result)[0]

        return jax.eval_shape(numbers, self.inputs[0], self.points[0, 0]).size

    def indices(self, name: str, term: Mismatch) -> None:
        def both(u: Field, a: Array, point: Array) -> tuple[Array, Array]:
            traced = jax.make_jaxpr(partial(term, u))(a, point)
            return term(u, a, point), _misindexed(traced.jaxpr, traced.consts, a, point)[0]

        plain, spoiled = self.compiled(both)(self.points)
        if (np.abs(spoiled - plain) > 1e-9 * np.abs(np.nan_to_num(plain)).max(axis=(0, 1))).any():
            raise InputError(
                f"in {name}, an index is out of range, which JAX would pass over. A point has "
                f"shape ({self.d},), a has {self.inputs.shape[1:]}, and u has {self.spread.shape}"
            )

    def interpolation(self, name: str, term: Mismatch) -> None:
        """`interpolate` knows nothing of the sensors. Does it read where the user means it to?"""
        calls, numbers, interpolate = defaultdict(list), count(), self.method.interpolate
        marks = 1 + np.random.default_rng(0).random(self.inputs.shape[1:])  # to know each reading

        def watched(u: Field, a: Array, point: Array) -> Array:
            def noting(grid: Array, at: Array) -> Array:
                call = calls[next(numbers)]
                jax.debug.callback(lambda *seen: call.append(seen), point, jnp.asarray(at), grid)
                return interpolate(grid, at)

            with self.replacing(interpolate, noting):
                return term(u, jnp.asarray(marks), point)

        self.compiled(watched)(self.points[:, :16])
        jax.effects_barrier()
        for call in filter(None, calls.values()):
            points, at, (grid, *_) = map(np.array, zip(*call, strict=True))
            index = at * (np.array(grid.shape) - 1)
            outside = ((index < -0.501) | (index > np.array(grid.shape) - 0.499)).any()
            if outside or self._reads_elsewhere(marks, grid, points, at):
                raise InputError(
                    f"in {name}, interpolate reads another place than you may think, since it "
                    "takes an even grid on the unit box, in order: use input_at(a, sensors, position)"
                )

    def _reads_elsewhere(self, marks: np.ndarray, grid: np.ndarray, points: Any, at: Any) -> bool:
        sensors, order = self.problem.sensors.astype(float), marks.argsort(axis=None)
        if grid.ndim != sensors.shape[1] or not np.isin(grid, marks).all():
            return False  # these are not the readings, or the sensors do not tell where they lie
        places = sensors[order[marks.ravel().searchsorted(grid, sorter=order)] // marks.shape[1]]
        index = (at * (np.array(grid.shape) - 1)).T
        read = np.array([map_coordinates(x, index, order=1, mode="nearest") for x in np.moveaxis(places, -1, 0)])
        extent, scaled = unit_box(sensors), self.box.standardise(points)
        gaps = np.array([np.diff(np.unique(x)).max(initial=0) for x in sensors.T])
        for given, i in product(at.T, range(self.d)):
            if not (np.allclose(given, points[:, i], atol=0) or np.allclose(given, scaled[:, i])):
                continue  # the user has worked out some other place
            k = [i] if len(read) == self.d else slice(None)  # the sensors' coordinates that it may be
            ends = np.abs([sensors.min(axis=0), sensors.max(axis=0)] - self.problem.box[:, [i]])
            in_own_units = (ends > 1.01 * gaps).any(axis=0)  # they may stand for the box's side
            as_they_are = np.abs(read.T - points[:, [i]]).max(axis=0) / extent.size
            stretched = np.abs(extent.standardise(read.T) - scaled[:, [i]]).max(axis=0)
            if np.minimum(as_they_are, np.where(in_own_units, stretched, 1))[k].min() > 1e-3:
                return True
        return False

    def jumps(self, name: str, term: Mismatch) -> None:
        """A derivative does not see a jump, but a difference does: the finer, the higher its peak."""
        derivatives, constrain, busy = self.method.derivatives, self.problem.constrain, []

        def by_differences(f: Callable, steps: Array, x: Array) -> Array:
            """f(x), with its first and second derivatives along each axis taken by differences."""
            if busy:
                return f(x)
            busy.append(True)
            here = jax.lax.stop_gradient(x := 1.0 * jnp.asarray(x))
            steps = steps if x.shape == steps.shape else jnp.full(x.shape, steps.min())
            (value, slopes, curvatures), moves = derivatives(f, here), jnp.diag(steps)
            around = [(f(here + move), f(here - move)) for move in moves]
            busy.pop()
            result = f(x)
            for (ahead, behind), h, dx, slope, curvature in zip(around, steps, x - here, slopes, curvatures, strict=True):
                first, second = (ahead - behind) / (2 * h), (ahead - 2 * value + behind) / h**2
                missed = jax.lax.stop_gradient((first - slope, second - curvature))
                result += missed[0] * dx + missed[1] * dx**2 / 2
            return result

        def both(wave: Field, a: Array, point: Array, h: Array) -> tuple[Array, Array]:
            u = (lambda x: jnp.asarray(constrain(wave(x), a, jnp.asarray(x)))) if constrain else wave
            differenced = lambda f: partial(by_differences, f, h * np.array(self.box.size))  # noqa: E731
            plain = term(u, a, point)
            with self.replacing(derivatives, lambda f, x: derivatives(differenced(f), x)):
                return plain, term(differenced(u) if constrain else u, a, point) - plain

        compiled, n = self.compiled(both), 1024
        for axis in range(self.d):
            lines, peaks = np.tile(self.box.standardise(self.points[:, :1]), (1, n, 1)), []
            middle = np.full((FUNCTIONS, 1), 0.5)
            for h in 0.96 / n / np.array([1, 16, 256]):  # each time, zoom in on the worst place
                lines[..., axis] = np.clip(middle, 0.02 + h * n / 2, 0.98 - h * n / 2) + h * (np.arange(n) - 0.47 * n)
                plain, missed = np.abs(np.nan_to_num(compiled(self.box.restore(lines), h), posinf=0, neginf=0))
                if not peaks:
                    usual = plain.mean(axis=(0, 1)) + 1e-300
                missed = (missed / usual).max(axis=2)
                middle = np.take_along_axis(lines[..., axis], missed.argmax(axis=1)[:, None], 1)
                peaks.append((missed.mean(axis=1), missed.max(axis=1), np.median(missed, axis=1)))
            (share, coarse, _), _, (_, fine, around) = peaks
            for i in np.flatnonzero((share > 2e-3) & (fine > 30 * coarse) & (fine > 100 * around)):
                place = self.box.shift[axis] + self.box.size[axis] * middle[i, 0]
                raise InputError(
                    f"{name} differentiates across a jump or a kink, near {place:.3g} along "
                    f"coordinate {axis}, and would miss it: make `constrain` smooth, and across a "
                    "coefficient's jump give u a second channel for the flux"
                )

    def scale(self, name: str, constrained: Mismatch) -> None:
        """The network's output is about shift ± size. `constrain` must leave u within its reach."""
        shift, size = self.shift, np.where(self.spread, self.spread, np.inf)

        def probe(u: Field, a: Array, point: Array) -> tuple[Array, ...]:
            def of(output: Array) -> Array:
                return constrained(lambda _: output, a, point) / size

            effect = jax.jacfwd(of)(shift + self.spread * jnp.cos(point.sum())) * self.spread
            return of(jnp.array(shift)), of(jnp.zeros_like(shift)), effect

        found = self.compiled(probe)(self.points)
        usual, at_zero, effect = (np.nan_to_num(np.concatenate(x)) for x in found)
        for gain in np.abs(effect).max(axis=(0, 2)):  # 0 for a channel that it sets by itself
            if 0 < gain < 1 / ORDERS or gain > ORDERS or not effect.any():
                raise InputError(
                    f"{name} multiplies the output by up to {gain:.2g}: scale its factor "
                    "to about 1, as in 4 x (L - x) / L**2"
                )
        far, moved = (np.sqrt(((usual - x) ** 2).mean(axis=0)) for x in (shift / size, at_zero))
        for i in np.flatnonzero((far > FAR) & (moved > FAR)):
            raise InputError(
                f"{name} takes u far from {shift[i]:g} ± {size[i]:g}, because its `output` "
                f"already includes that offset: use (output - {shift[i]:g}) in its place"
            )
        for i in np.flatnonzero(usual.std(axis=0) > ORDERS):
            raise InputError(
                f"{name} makes u vary by {usual[:, i].std() * size[i]:.2g}, but u's scale is "
                f"{size[i]:g}: check its units, and output_scale"
            )

    def bounded(self, name: str, term: Mismatch) -> None:
        """A loss that a few points decide teaches nothing of the rest. Sources do not count."""
        flat = self.compiled(lambda u, a, x: term(u, a, x) - term(lambda x: self.shift + 0 * u(x), a, x))
        effect = np.nan_to_num(np.abs(flat(self.points)))
        usual, rare = np.quantile(effect, [0.5, 0.999], axis=1)
        ratio = np.median(rare / np.where(usual > 0, usual, np.inf), axis=0)
        points, peaks = self.points, [effect[..., ratio.argmax()]]
        for zoom in (20, 400, 8000) if ratio.max() > SINGULAR else ():  # does it go on growing?
            worst = points[np.arange(FUNCTIONS), peaks[-1].argmax(axis=1)]
            around = (self.points - self.problem.box.mean(axis=0)) / zoom
            points = worst[:, None] + around
            inside = ((points > self.problem.box[0]) & (points < self.problem.box[1])).all(axis=2)
            peaks.append(inside * np.nan_to_num(np.abs(flat(points)))[..., ratio.argmax()])
        if np.median(peaks[-1].max(axis=1) / (peaks[0].max(axis=1) + 1e-300)) > 100:
            raise InputError(
                f"{name} is singular: it grows without bound near {worst[0].round(3).tolist()}. "
                "Multiply it out, as by r**2 for 1 / r**2"
            )
