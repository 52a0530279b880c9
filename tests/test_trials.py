"""A mistake in a user's own physics is named before training, and ordinary physics passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deeponet_attention as da
from deeponet_support import trials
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


def tried(loss="physics", box=da.UNIT_SQUARE, **changes):
    problem = da.Problem(X, box, WAVES, WAVES, **dict(residual=heat) | changes)
    data = da.Data(INPUTS, None, 300 + INPUTS)
    trials.check(da, da.new_model({}, da.Config(loss=loss), problem, data), INPUTS)


def edge(condition):
    return dict(conditions={"edge": condition})


def bump(x):
    return 4 * x[0] * (1 - x[0])


def start(read):
    return dict(constrain=lambda output, a, x: read(a[:, 0], x) + x[1] * output)


def linear(a, x):
    return da.interpolate(a, x[:1])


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
    "constrain has kinks along coordinate 0": start(linear),
    "has kinks .* the residual": start(lambda a, x: jnp.interp(x[0], X[:, 0], a)),
    "constrain jumps": start(lambda a, x: a[(16 * x[0]).astype(int)]) | dict(residual=advection),
    "multiplies the output by up to 2.5e-05": dict(
        constrain=lambda output, a, x: x[0] * (0.01 - x[0]) * output, box=CENTIMETRE
    ),
    "use .output - 300": KELVIN | dict(constrain=lambda output, a, x: 300 + bump(x) * output),
    "already includes": dict(constrain=lambda output, a, x: 300 + output, loss="data"),
    "makes u vary by": dict(constrain=lambda output, a, x: 1e5 * a[8] + x[1] * output),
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
    "one kink, at a wall": start(lambda a, x: jnp.abs(x[0] - 0.4)),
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
def test_ordinary_physics_passes(name):
    tried(**RIGHT[name])
    assert da.map_coordinates is jax.scipy.ndimage.map_coordinates


def test_a_run_makes_the_trial_before_it_writes_anything(tmp_path):
    problem = da.Problem(X, da.UNIT_SQUARE, WAVES, WAVES, residual=polar(2))
    task = da.Task(problem, da.Data(INPUTS[:10]), da.Data(INPUTS[10:]))
    with pytest.raises(ValueError, match="singular"):
        da.run_seeds(da.configure(loss="physics"), [0], tmp_path / "out", task)
    assert not (tmp_path / "out").exists()
