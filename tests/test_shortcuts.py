"""A shortcut is used only where it is the model that the main file writes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import deeponet_attention as da
from deeponet_support import shortcuts
from test_deeponet_attention import WAVES, distance, rng, untrained


@pytest.fixture(autouse=True)
def forty_are_many(monkeypatch):
    monkeypatch.setattr(da, "MANY_SENSORS", 39)


def model_with(sensors):
    problem = da.Problem(da.unit_grid(sensors), da.UNIT_SQUARE, WAVES, WAVES)
    sizes = dict(optimizer="gauss-newton", steps=100, finish_functions=3, finish_points=2)
    return untrained(problem, variant=5, heads=2, **sizes)


def test_the_finish_takes_the_same_step_by_the_shortcut(monkeypatch, capsys):
    model = model_with(50)
    data = jax.device_put(da.Data(*(rng().random(n) for n in [(4, 50, 1), (9, 2), (4, 9, 1)])))
    monkeypatch.setattr(da, "gauss_newton", lambda j, r, *_: r @ j)
    mix = shortcuts.quickest(da, model)
    assert mix.func is shortcuts.by_covariance and "slow" not in capsys.readouterr().out

    @jax.jit
    def direction(model):
        state = da.begin_finish(da.State(model, None))
        return da.finishing_step(state, data, jax.random.key(0))[0].optimizer.phi

    written, quick = direction(model), direction(replace(model, mix=mix))
    assert "self" in quick and max(jax.tree.leaves(jax.tree.map(distance, quick, written))) < 1e-3
    assert shortcuts.quickest(da, model_with(39)) is da.self_attention


def test_a_head_that_is_no_softmax_keeps_its_own_gradient(monkeypatch, capsys):
    def head(q, k, v):  # still a weighted mean, so only the gradient tells
        weights = jax.nn.sigmoid(q @ k.T)
        return weights @ v / weights.sum(axis=1, keepdims=True)

    monkeypatch.setattr(da, "one_head", head)
    assert shortcuts.quickest(da, model_with(50)).func is shortcuts.chunked
    assert "will be slow" in capsys.readouterr().out


def test_a_head_that_needs_all_its_queries_runs_as_written(monkeypatch, capsys):
    one_head = da.one_head
    monkeypatch.setattr(da, "one_head", lambda q, k, v: one_head(jnp.flip(q, axis=0), k, v))
    assert shortcuts.quickest(da, model_with(50)) is da.self_attention
    assert "will be slow" in capsys.readouterr().out
