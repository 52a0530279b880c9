"""A mistake in a user's own physics is named before training, and ordinary physics passes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import METHOD, SQUARE, decay, quick, untrained
from jax.scipy.ndimage import map_coordinates

import deeponet_attention as da
from deeponet_attention import derivatives
from deeponet_support import problems, sanity_checks
from test_deeponet_attention import WAVES, rng

X = da.unit_grid(17)
INPUTS = (rng().normal(size=(20, 2)) @ np.sin(np.pi * np.array([[1], [2]]) * X.T))[..., None]


def heat(field, a, point):
    _, (_, u_t), (u_xx, _) = da.derivatives(field, point)
    return u_t - 0.1 * u_xx


def advection(field, a, point):
    _, (u_x, u_t), _ = da.derivatives(field, point)
    return u_t + u_x


def polar(power, factor=lambda r: 1):
    def residual(field, a, point):
        _, (u_r, _), (u_rr, u_aa) = da.derivatives(field, point)
        return (u_rr + u_r / point[0] + u_aa / point[0] ** power) * factor(point[0])

    return residual


def tried(loss="physics", box=SQUARE, sensors=X, **changes):
    problem = da.Problem(sensors, box, WAVES, WAVES, **dict(residual=heat) | changes)
    inputs = np.resize(INPUTS, (20, len(sensors), 1))
    *_, u_scale = problems.fitted_scales(
        problem, da.Data(inputs, None, 300 + inputs), loss != "data"
    )
    model = replace(untrained(problem, loss=loss, variant=1), u_scale=u_scale)
    sanity_checks.check(METHOD, model, inputs)


def edge(condition):
    return dict(conditions={"edge": condition})


def bump(x):
    return 4 * x[0] * (1 - x[0])


def start(read):
    return dict(constrain=lambda output, a, x: read(a[:, 0], x) + x[1] * output)


def linear(a, x):
    return da.interpolate(a, x[:1])


def wall(k):
    def residual(u, a, point):  # `derivatives` is imported by name
        return derivatives(lambda x: k(x[0]) * derivatives(u, x)[1][0], point)[1][0]

    return residual


def by_grad(u, a, point):
    return jax.hessian(u)(point)[:, 0, 0]


def source(sensors, read, **more):
    return dict(sensors=sensors, residual=lambda u, a, x: heat(u, a, x) - read(a[:, 0], x), **more)


def root(y):
    def newton(z):
        return z - (z**3 + z - y) / (3 * z * z + 1)

    return jax.lax.while_loop(lambda z: jnp.abs(z**3 + z - y) > 1e-4, newton, 0 * y)


SWAPPED = da.unit_grid(5, 5)[:, ::-1]  # as from NumPy's `meshgrid`
KELVIN, CENTIMETRE = dict(output_offset=300.0, output_scale=0.2), [[0, 0], [0.01, 1]]
WRONG = {
    "in the condition 'edge', an index": edge(lambda u, a, x: u(x.at[2].set(0))),
    "'edge', an index is out": edge(lambda u, a, x: u(x) - a[jnp.round(20 * x[0]).astype(int)]),
    "in the residual, an index": dict(residual=lambda u, a, x: u(x)[1]),
    "in constrain, an index": dict(constrain=lambda output, a, x: a[0, 1] + output, loss="data"),
    "in the residual, interpolate": dict(
        residual=lambda u, a, x: u(x) - linear(a[:, 0], x), box=[[0, 0], [3, 1]]
    ),
    "'edge' returns None": edge(lambda u, a, x: None),
    "returns None: it must": edge(lambda u, a, x: [u(x), None]),
    "'edge' returns an empty": edge(lambda u, a, x: u(x)[1:]),
    "'edge' returns true or false": edge(lambda u, a, x: u(x) == 0),
    "a kink, .* coordinate 0": start(linear),
    "a kink, near 0.4 ": start(lambda a, x: jnp.abs(x[0] - 0.4)),
    "a jump or a kink, near 0.5 ": dict(residual=wall(lambda x: jnp.where(x < 0.5, 1, 10))),
    "in the residual, a derivative misses": start(linear) | dict(residual=by_grad),
    "interpolate reads another place": source(
        X / 10, lambda a, x: linear(a, x), box=[[0, 0], [0.1, 1]]
    ),
    "takes an even grid": source(X**2, linear),
    "in order: use input_at": source(SWAPPED, lambda a, x: da.interpolate(a.reshape(5, 5), x)),
    "use input_at": source((16 * X + 0.5) / 17, linear),
    "kink.* smooth": start(lambda a, x: jnp.interp(x[0], X[:, 0], a)),
    "misses a jump": start(lambda a, x: a[(16 * x[0]).astype(int)]) | dict(residual=advection),
    "output is multiplied by up to 2.5e-05": dict(
        constrain=lambda output, a, x: x[0] * (0.01 - x[0]) * output, box=CENTIMETRE
    ),
    "use .output - 300": KELVIN | dict(constrain=lambda output, a, x: 300 + bump(x) * output),
    "already includes": dict(constrain=lambda output, a, x: 300 + output, loss="data"),
    "u varies by": dict(constrain=lambda output, a, x: 1e5 * a[8] + x[1] * output),
    "singular.* Multiply it out": dict(residual=polar(2), box=[[0, 0], [1, 2 * np.pi]]),
}
RIGHT = {
    "an index from the end": edge(lambda u, a, x: [u(x.at[-1].set(0)) - a[-1], 0.0]),
    "a lookup": edge(lambda u, a, x: u(x) - jnp.interp(2 * x[0], X[:, 0], a[:, 0])),
    "cell centres": edge(lambda u, a, x: u(x) - linear(a[:, 0], (17 * x - 0.5) / 16)),
    "a compiled helper": edge(lambda u, a, x: u(x) - jax.jit(linear)(a[:, 0], x)),
    "kinks in a first-order PDE": start(linear) | dict(residual=advection),
    "kinks with no physics": dict(constrain=lambda u, a, x: u + linear(a[:, 0], x), loss="data"),
    "kinks in time": dict(constrain=lambda u, a, x: linear(a[:, 0], x[1:]) + x[0] * u),
    "a rough start in a first-order PDE": start(lambda a, x: linear(jnp.tile(jnp.sign(a), 30), x))
    | dict(residual=advection),
    "a steep coefficient": dict(residual=wall(lambda x: 2 + jnp.tanh(2000 * (x - 0.5)))),
    "a jump that is not differentiated": dict(
        residual=lambda u, a, x: jnp.where(x[0] < 0.5, 1, 10) * heat(u, a, x)
    ),
    "a fourth derivative": dict(residual=lambda u, a, x: heat(lambda y: heat(u, a, y), a, x)),
    "a high contrast": dict(
        residual=lambda u, a, x: jnp.where(x[0] < 0.02, 1e5, 1) * heat(u, a, x)
    ),
    "a clipped index": edge(
        lambda u, a, x: u(x) - jnp.take(a, (16 * x[0]).astype(int) + 2, mode="clip")
    ),
    "a filled one": edge(lambda u, a, x: u(x) - a.at[17].get(mode="fill", fill_value=0)),
    "the last node": edge(lambda u, a, x: u(x) - map_coordinates(a[:, 0], [jnp.array(16.0)], 1)),
    "a while loop": edge(lambda u, a, x: u(x) - linear(jax.vmap(root)(a[:, 0]), x)),
    "a scaled point": source(X / 10, lambda a, x: linear(a, 10 * x), box=[[0, 0], [0.1, 1]]),
    "sensors that only count": source(X, lambda a, x: linear(a, x / 3), box=[[0, 0], [3, 1]]),
    "a history": source(X, lambda a, x: linear(a, x[1:])),
    "a transposed grid": source(SWAPPED, lambda a, x: da.interpolate(a.reshape(5, 5).T, x)),
    "input_at": source(SWAPPED, lambda a, x: da.input_at(a, SWAPPED, x)),
    "a steep, smooth start": start(lambda a, x: jnp.tanh(100 * (x[0] - 0.5)) + x[0] ** 0.5),
    "a small factor": dict(constrain=lambda output, a, x: jnp.prod(x * (1 - x)) * output),
    "walls with no offset": dict(constrain=lambda output, a, x: 300 + bump(x) * output),
    "walls with one": KELVIN | dict(constrain=lambda u, a, x: 300 + bump(x) * (u - 300)),
    "a large lifting": dict(constrain=lambda u, a, x: 300 + 100 * x[0] + bump(x) * u),
    "multiplied out": dict(residual=polar(2, jnp.square)),
    "an axis of symmetry": dict(residual=polar(0)),
    "a narrow source": dict(
        residual=lambda u, a, x: heat(u, a, x) - 1e6 * jnp.exp(-1e3 * (x[0] - 0.5) ** 2)
    ),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_mistake_is_refused_with_its_name(cause):
    with pytest.raises(da.InputError, match=cause):
        tried(**WRONG[cause])


@pytest.mark.parametrize("name", RIGHT)
def test_ordinary_physics_passes(name, capsys):
    tried(**RIGHT[name])
    assert "skipped" not in capsys.readouterr().err
    assert da.derivatives is derivatives and da.derivatives.__name__ == "derivatives"


def test_a_check_that_cannot_run_is_skipped_aloud_and_one_switch_skips_all(capsys, monkeypatch):
    monkeypatch.setattr(sanity_checks, "_misindexed", None)
    tried()
    assert "skipped the indices check of the residual" in capsys.readouterr().err
    problem = da.Problem(X, SQUARE, WAVES, WAVES, residual=polar(2), sanity_checks=False)
    task = da.Task(problem, da.Data(INPUTS[:10]), da.Data(INPUTS[10:]))
    assert np.isfinite(da.run(quick(loss="physics"), task=task)[1]["error_mean"])


def test_a_run_makes_the_checks_before_it_writes_anything(tmp_path):
    problem = da.Problem(X, SQUARE, WAVES, WAVES, residual=polar(2))
    task = da.Task(problem, da.Data(INPUTS[:10]), da.Data(INPUTS[10:]))
    with pytest.raises(ValueError, match="singular"):
        da.run_seeds(da.configure(loss="physics"), [0], tmp_path / "out", task)
    assert not (tmp_path / "out").exists()


def test_a_compiled_helper_with_a_numpy_constant_trains_before_and_after_the_checks():
    rates = np.array([1.0, 2.0])
    scaled = jax.jit(lambda u: rates * u)
    scaled(jnp.ones(2))  # traced in float32, then by the checks in float64, then in float32 again
    task = decay(residual=lambda u, a, x: scaled(u(x)))
    plain = decay(residual=lambda u, a, x: jnp.array([1.0, 2.0]) * u(x))
    found, expected = (da.run(quick(loss="physics"), task=each)[1] for each in (task, plain))
    assert np.allclose(found["history"]["residual"], expected["history"]["residual"])
