"""What `look_inside` reports is what the model does."""

import attention_figure
import jax
import look_inside
import numpy as np
import pytest
from helpers import decay, quick, untrained

import deeponet_attention as da
import solvers
from test_deeponet_attention import distance, rng


def test_attention_weights_are_those_that_each_block_uses(monkeypatch):
    model, a, x = untrained(depth=2, heads=2), rng().normal(size=(1, 100)), rng().random((3, 2))
    weights = look_inside.attention_weights(model, a, x)
    assert weights.shape == (1, 3, 2, 2, 100) and np.allclose(weights.sum(axis=-1), 1, atol=1e-5)
    with pytest.raises(ValueError, match="no cross-attention"):
        look_inside.attention_weights(untrained(variant=3), a, x)

    def queries_and_keys(a, x):
        seen, attention = [], da.attention
        monkeypatch.setattr(da, "attention", lambda *qkv: seen.append(qkv[:2]) or attention(*qkv))
        look_inside.solution(model, a)(x)
        return seen

    seen = jax.device_get(jax.jit(queries_and_keys)(a.T, x[2]))
    for found, (q, k) in zip(weights[0, 2, :, 1], seen, strict=True):  # the second head
        scores = np.exp(k[:, 4:] @ q[0, 4:] / 2)
        assert np.allclose(found, scores / scores.sum(), atol=1e-5)


def test_attention_weights_follow_an_edit_to_the_model(monkeypatch):
    a, x = rng().normal(size=(1, 100)), rng().random((2, 2))
    before = look_inside.attention_weights(untrained(variant=5), a, x)
    decode = da.decode
    monkeypatch.setattr(da, "decode", lambda w, b, x, *rest: decode(w, b, 1 - x, *rest))
    after = look_inside.attention_weights(untrained(variant=5), a, 1 - x)
    assert before.shape == (1, 2, 1, da.Config.heads, 100) and np.allclose(before, after, atol=1e-5)


def test_sensitivity_predicts_a_small_change():
    model, x = untrained(variant=1), rng().random((4, 2))
    a, change = rng().normal(size=(2, 1, 100)) * [[[0.2]], [[1e-3]]]
    slopes = look_inside.sensitivity(model, a, x)[0, :, 0, :, 0]
    moved = da.predict(model, a + change, x) - da.predict(model, a - change, x)
    assert distance(slopes @ change[0], moved[0] / 2) < 1e-2


def test_pde_residual_is_the_pde_of_the_prediction():
    model, x, h = untrained(pde="burgers", variant=1), rng().random((4, 2)), 1e-2
    a = solvers.random_periodic_field(rng(), 2)
    moves = [0, 0], [h, 0], [-h, 0], [0, h], [0, -h]
    u, right, left, later, earlier = (da.predict(model, a, x + move) for move in moves)
    r = (later - earlier + u * (right - left)) / (2 * h) - 0.01 * (right - 2 * u + left) / h**2
    assert distance(look_inside.pde_residual(model, a, x), r) < 1e-2


def test_a_systems_residual_has_its_equations_last():
    problem, a, x = decay().problem, np.ones((3, 1)), da.unit_grid(7)
    model = untrained(problem, variant=1)
    u, later, earlier = (da.predict(model, a, x + h) for h in (0, 0.01, -0.01))
    expected = (later - earlier) / 0.02 + u[..., :1] * [1, -1e3]
    assert distance(look_inside.pde_residual(model, a, x), expected) < 1e-3


def test_the_figures_greens_function_rebuilds_the_solution():  # Poisson's equation is linear
    f = solvers.random_rough_field(rng(), 1)
    u, nodes = solvers.solve_poisson(f)[0], attention_figure.NODES["poisson"]
    rebuilt = attention_figure.greens_function("poisson", f.ravel()) @ f.ravel()
    assert np.allclose(rebuilt, [u[node] for node in nodes])
    with pytest.raises(ValueError, match="dr or poisson"):
        attention_figure.draw(untrained(pde="burgers"))


def test_a_users_compiled_helper_serves_both_predict_and_the_probes():
    rates = np.array([1.0, 2.0])
    scaled = jax.jit(lambda u: rates * u)
    task = decay(constrain=lambda u, a, x: scaled(u), residual=lambda u, a, x: scaled(u(x)))
    model, _ = da.run(quick(), task=task)
    a, x = task.test.inputs[:1], np.array([[0.5]])
    residual = look_inside.pde_residual(model, a, x)
    assert np.allclose(residual, rates * da.predict(model, a, x), rtol=1e-4)
