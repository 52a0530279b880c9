"""Try a problem's own functions before training, with a random wave for u.

JAX runs each of these mistakes without complaint, and the loss then falls as if all were well.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.flatten_util import ravel_pytree

from solvers import InputError

from .console import say, warn
from .method import Method
from .problems import Field, Mismatch, Model, unit_box, wave

FUNCTIONS, POINTS = 8, 4096
FAR = 10  # times u's scale
ORDERS = 300  # a factor that training cannot make up for
QUICK = {"xla_backend_optimization_level": 0}  # these programs run only a few times
SINGULAR = 2000  # times the residual's median, at one point in a thousand: 1 / r² is, 1 / r is not


@jax.enable_x64(True)
def check(method: Method, model: Model, inputs: np.ndarray) -> None:
    checks, problem, work = Checks(method, model, inputs), model.problem, list[Any]()
    if constrain := problem.constrain:
        item = "constrain", lambda u, a, point: constrain(u(point), a, point)
        if checks.size(*item) != problem.output_channels:
            raise InputError(f"constrain must return {problem.output_channels} numbers, as u has")
        work += product([checks.indices, checks.interpolation, checks.scale], [item])
    if model.config.loss != "data":
        terms: list = [("the residual", problem.residual)]
        terms += [(f"the condition {name!r}", each) for name, each in problem.conditions.items()]
        # A mismatch that broadcasts by mistake shows here, as more numbers than were meant.
        say("; ".join(f"{name}: size {checks.size(name, term)}" for name, term in terms))
        work += product([checks.indices, checks.interpolation, checks.jumps], terms)
        work.append((checks.bounded, terms[0]))
    for each, (name, term) in work:
        try:
            fault = each(lambda *given, term=term: ravel_pytree(term(*given))[0])
        except Exception as error:  # the code itself has run, so it is the check that cannot
            warn(f"skipped the {each.__name__} check of {name}: {type(error).__name__}")
            continue
        if fault:
            raise InputError(f"in {name}, {fault}. If you mean it, give sanity_checks=False")


def _misindexed(traced: Any, *given: Array) -> list[Array]:
    """Run a traced function, but spoil each unchecked read or write that is out of range."""
    jaxpr, modes = traced.jaxpr, jax.lax.GatherScatterMode
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *given], strict=True))

    def values(variables: list) -> list:
        return [x.val if isinstance(x, Literal) else known[x] for x in variables]

    for step in jaxpr.eqns:
        name, params, xs = step.primitive.name, step.params, values(step.invars)
        bind = partial(step.primitive.bind, **params)
        if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            out = _misindexed(params.get("jaxpr") or params["call_jaxpr"], *xs)
        elif name == "dynamic_slice":
            starts, last = jnp.array(xs[1:]), np.subtract(np.shape(xs[0]), params["slice_sizes"])
            out = bind(*xs) + ((starts < 0) | (starts > last)).any()
        elif name == "gather" and params["mode"] == modes.PROMISE_IN_BOUNDS:
            never = jnp.zeros(np.shape(xs[0]), bool)
            out = bind(*xs) + bind(never, xs[1], mode=modes.FILL_OR_DROP, fill_value=True)
        else:
            out = bind(*xs, mode=modes.CLIP) if name.startswith("scatter") else bind(*xs)
        known |= zip(step.outvars, out if step.primitive.multiple_results else [out], strict=True)
    return values(jaxpr.outvars)


class Checks:
    """Each takes a term, and returns its fault, if any."""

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

        def one_function(a: Array, k: Array, phase: Array, points: Array, more: tuple) -> Any:
            return jax.vmap(lambda x: function(wave(self.problem, k, phase), a, x, *more))(points)

        each = jax.jit(jax.vmap(one_function, in_axes=(0, 0, 0, 0, None)), compiler_options=QUICK)
        return lambda x, *more: jax.device_get(each(self.inputs, *self.waves, x, more))

    @contextmanager
    def replacing(self, original: Callable, stand_in: Callable) -> Iterator[None]:
        """Under any name that it was imported by, and inside the user's own `jit`."""
        spaces = [getattr(each, "__dict__", {}) for each in [self.method, *sys.modules.values()]]
        uses = [(names, k) for names in spaces for k, x in list(names.items()) if x is original]
        with ExitStack() as undo, jax.disable_jit():
            for names, name in uses:
                undo.callback(names.update, {name: original})
                names[name] = stand_in
            yield

    def size(self, name: str, term: Mismatch) -> int:
        def numbers(u: Field, a: Array, point: Array) -> Array:
            result = term(u, a, point)
            for x in jax.tree.leaves(result, is_leaf=lambda x: x is None) or [None]:
                if not isinstance(x, Array | np.ndarray | Number) or jnp.result_type(x) == "bool":
                    found = "true or false" if isinstance(x, Array | np.ndarray | bool) else repr(x)
                    raise InputError(f"{name} returns {found}: it must `return` numbers")
                if not jnp.size(x):  # type: ignore[arg-type]
                    raise InputError(f"{name} returns an empty array: is a slice past the end?")
            return ravel_pytree(result)[0]

        u = wave(self.problem, *jax.tree.map(lambda x: x[0], self.waves))
        return jax.eval_shape(partial(numbers, u), self.inputs[0], self.points[0, 0]).size

    def indices(self, term: Mismatch) -> str:
        def both(u: Field, a: Array, x: Array) -> tuple[Array, Array]:
            return term(u, a, x), _misindexed(jax.make_jaxpr(partial(term, u))(a, x), a, x)[0]

        plain, spoiled = self.compiled(both)(self.points)
        wrong = np.abs(spoiled - plain) > 1e-9 * np.abs(np.nan_to_num(plain)).max(axis=(0, 1))
        shapes = f"A point is ({self.d},), a is {self.inputs.shape[1:]}, u is {self.spread.shape}"
        return f"an index is out of range, which JAX passes over. {shapes}" if wrong.any() else ""

    def interpolation(self, term: Mismatch) -> str:
        """With the sensors' coordinates as its readings, `interpolate` says where it reads."""
        calls, interpolate, sensors = list[list](), self.method.interpolate, self.problem.sensors

        def watched(u: Field, a: Array, point: Array, readings: Array) -> Array:
            def noting(grid: Array, at: Array) -> Array:
                calls.append(call := list[tuple]())
                seen = self.box.standardise(point), jnp.asarray(at), interpolate(grid, at), grid
                jax.debug.callback(lambda *seen: call.append(seen), *seen)
                return seen[2]

            with self.replacing(interpolate, noting):
                return term(u, 0 * a + readings[:, None], point)

        run, wrong = self.compiled(watched), False
        for k, places in enumerate(sensors.T.astype(float)):
            marks = np.float32(unit_box(sensors).standardise(sensors)[:, k])  # as a callback has it
            run(self.points[:, :16], marks)
            jax.effects_barrier()
            for call in filter(None, calls):
                points, at, read, (grid, *_) = map(np.array, zip(*call, strict=True))
                call.clear()
                n = np.array(grid.shape)  # readings at cell centres leave half a cell outside
                wrong |= (np.abs(at - 0.5) * (n - 1) > n / 2 + 1e-3).any()
                if grid.ndim == sensors.shape[1] and set(grid.astype("f").flat) == {*marks.flat}:
                    axes = [k] if grid.ndim == self.d else range(self.d)
                    found = [self._reads(places, at, read, points, i) for i in axes]
                    wrong |= False in found and True not in found
        fault = "interpolate reads another place than the point, since it takes an even grid on the"
        return f"{fault} unit box, in order: use input_at(a, sensors, position)" if wrong else ""

    def _reads(self, places: Any, at: Any, read: Any, points: Any, i: int) -> bool | None:
        """Whether it reads at coordinate i. None unless it is handed that, as it is or scaled."""
        side, x = self.problem.box[:, i], self.box.restore(points)[:, i]
        if not any(np.allclose(*pair, atol=0) for pair in product(at.T, [x, points[:, i]])):
            return None
        gap, ends = np.diff(np.unique(places)).max(initial=0), [places.min(), places.max()]
        stretched = np.abs(ends - side).max() > 1.01 * gap  # they may be the side, in other units
        meant = [x, np.interp(x, side, ends)] if stretched else [x]
        return any(np.abs(read - np.interp(y, ends, [0, 1])).max() < 1e-3 for y in meant)

    def jumps(self, term: Mismatch) -> str:
        """A derivative misses a jump, but a difference peaks there: the finer, the higher."""
        derivatives, constrain, busy = self.method.derivatives, self.problem.constrain, list[bool]()

        def by_differences(steps: Array, f: Callable, x: Array) -> Array:
            """f(x), with its first and second derivatives along each axis taken by differences."""
            result, x = f(x), 1.0 * jnp.asarray(x)
            if busy:  # differences of differences would be mere rounding
                return result
            busy.append(True)
            value, slopes, curvatures = derivatives(f, here := jax.lax.stop_gradient(x))
            for i, h in enumerate(steps if len(x) == self.d else [steps.min()] * len(x)):
                ahead, behind, dx = f(here.at[i].add(h)), f(here.at[i].add(-h)), (x - here)[i]
                first, second = (ahead - behind) / (2 * h), (ahead - 2 * value + behind) / h**2
                result += jax.lax.stop_gradient(first - slopes[i]) * dx
                result += jax.lax.stop_gradient(second - curvatures[i]) * dx**2 / 2
            busy.pop()
            return result

        def both(output: Field, a: Array, point: Array, h: Array) -> Array:
            def u(x: Array) -> Array:
                return jnp.asarray(constrain(output(x), a, x)) if constrain else output(x)

            plain, taken = term(u, a, point), partial(by_differences, h * np.array(self.box.size))
            with self.replacing(derivatives, lambda f, x: derivatives(partial(taken, f), x)):
                missed = term(partial(taken, u) if constrain else u, a, point) - plain
            return jnp.abs(jnp.nan_to_num(jnp.array([plain, missed]), posinf=0, neginf=0))

        compiled, n = self.compiled(both), 1024
        for axis in range(self.d):
            lines, found = np.tile(self.box.standardise(self.points[:, :1]), (1, n, 1)), list[Any]()
            worst, usual = np.full((FUNCTIONS, 1), 0.5), 1.0
            for h in 0.96 / n / np.array([1, 16, 256]):  # each time, zoom in on the worst place
                start = np.clip(worst - h * n / 2, 0.02, 0.98 - h * n)
                lines[..., axis] = start + h * np.arange(0.3, n)
                plain, missed = np.moveaxis(compiled(self.box.restore(lines), h), 2, 0)
                usual = usual if found else plain.mean(axis=(0, 1)) + 1e-300
                found.append((missed / usual).max(axis=2))
                worst = np.take_along_axis(lines[..., axis], found[-1].argmax(axis=1)[:, None], 1)
            coarse, _, fine = found
            grows = fine.max(axis=1) > np.maximum(30 * coarse.max(axis=1), 100 * np.median(fine, 1))
            for place in self.box.restore(worst)[grows & (coarse.mean(axis=1) > 2e-3), axis]:
                fault = f"a derivative misses a jump or a kink, near {place:.3g} along coordinate"
                return f"{fault} {axis}: make `constrain` smooth, or give the flux its own channel"
        return ""

    def scale(self, constrained: Mismatch) -> str:
        """The network's output is about shift ± size. `constrain` must leave u within its reach."""
        shift, size = self.shift, np.where(self.spread, self.spread, np.inf)

        def probe(u: Field, a: Array, point: Array) -> tuple[Array, ...]:
            def of(output: Array) -> Array:
                return constrained(lambda _: output, a, point) / size

            effect = jax.jacfwd(of)(shift + self.spread * jnp.cos(point.sum())) * self.spread
            return of(jnp.array(shift)), of(jnp.zeros_like(shift)), effect

        found = self.compiled(probe)(self.points)
        usual, at_zero, effect = (np.nan_to_num(np.vstack(x)) for x in found)
        for gain in np.abs(effect).max(axis=(0, 2)):  # 0 for a channel that it sets by itself
            if 0 < gain < 1 / ORDERS or gain > ORDERS or not effect.any():
                return f"the output is multiplied by up to {gain:.2g}: scale that factor to about 1"
        far, moved = (np.sqrt(((usual - x) ** 2).mean(axis=0)) for x in (shift / size, at_zero))
        for offset in shift[(far > FAR) & (moved > FAR)]:
            return f"`output` already includes u's offset: use (output - {offset:g}) in its place"
        for times in usual.std(axis=0)[usual.std(axis=0) > ORDERS]:
            return f"u varies by {times:.2g} times its scale: check the units, and output_scale"
        return ""

    def bounded(self, term: Mismatch) -> str:
        """A loss that a few points decide teaches nothing of the rest. Sources do not count."""

        def effect(u: Field, a: Array, x: Array) -> Array:
            r = term(u, a, x) - term(lambda y: self.shift + 0 * u(y), a, x)
            return jnp.abs(jnp.nan_to_num(r)) * (jnp.abs(self.box.standardise(x) - 0.5) < 0.5).all()

        compiled, points = self.compiled(effect), self.points
        first = last = compiled(points)
        usual, rare = np.quantile(first, [0.5, 0.999], axis=1)
        ratio = np.median(rare / np.where(usual > 0, usual, np.inf), axis=0)
        for zoom in (20, 400, 8000) if ratio.max() > SINGULAR else ():  # does it go on growing?
            worst = points[np.arange(FUNCTIONS), last[..., ratio.argmax()].argmax(axis=1)]
            last = compiled(points := worst[:, None] + (self.points - self.box.restore(0.5)) / zoom)
        if np.median((last.max(axis=1) > 100 * first.max(axis=1))[:, ratio.argmax()]):
            place = worst[0].round(3).tolist()
            return f"a term is singular near {place}. Multiply it out, as by r**2 for 1 / r**2"
        return ""
