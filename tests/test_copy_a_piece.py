"""What a reader copies out works alone, and is what we train."""

import inspect
import re
from dataclasses import replace
from functools import partial

import gauss_newton
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, untrained

import deeponet_attention as da
from test_deeponet_attention import distance, rng, same_parameters

PAGE = (ROOT / "docs/usage.md").read_text("utf-8").partition("## Copy a piece")[2]
HEADER, LOOP, PHYSICS, REFINING = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def lifted(*rows, module=None):
    """An empty module with just what these rows of the page's table name."""
    module = module or {"__name__": __name__}
    exec(HEADER, module)
    for row in rows:
        names = re.search(rf"^\| {row} \|(.*)", PAGE, re.M)[1]
        for earlier in re.findall(r'"(.+?)"', names):
            lifted(earlier, module=module)
        for name in re.findall(r"`(\w+)`", names):
            home = gauss_newton if row == "Gauss–Newton" else da
            table = re.search(r"^VARIANTS.*?^}", inspect.getsource(da), re.S | re.M)[0]
            exec(table if name == "VARIANTS" else inspect.getsource(getattr(home, name)), module)
    return module


@pytest.mark.parametrize("variant", da.VARIANTS)
def test_a_variant_lifts_out_into_an_empty_module_and_trains_there(variant):
    module = lifted(f"Variant {variant}", "The loop", "The data loss")
    assert not module.keys() & {"Config", "PDE"}
    sensors, key = jnp.array(da.unit_grid(9)), jax.random.key(0)
    if variant == 1:
        params, u = module["init_deeponet"](key, m=9, d=1, width=8), module["deeponet"]
    else:
        params = module["init_variant"](key, module["VARIANTS"][variant], m=9, d=1, width=8)
        u = partial(module["attention_deeponet"], sensors=sensors)
    a = (rng().normal(size=(8, 2)) @ np.cos([[0], [3]] * np.array(sensors.T)))[..., None]
    data, adam = module["Data"](a, sensors, a.cumsum(axis=1) / 9), module["optax"].adam(0.01)
    loss = module["data_loss"](lambda params, a: partial(u, params, a), functions=4, points=8)
    first = module["State"](params, adam.init(params))
    *_, (state, losses) = module["train"](
        module["make_train_chunk"](loss, adam), first, data, key, 500
    )
    assert losses["data"].mean() < 0.1 * np.var(data.values)

    problem = da.Problem(sensors, np.array([[0.0], [1]]), *[(("waves", 3),)] * 2)
    model = replace(untrained(problem, variant=variant, heads=2), params=state.params)
    pasted = jax.jit(jax.vmap(u, (None, None, 0)))(state.params, a[0], sensors)
    assert np.allclose(da.predict(model, a[0], sensors), pasted, atol=1e-5)


def test_the_physics_loss_lifts_out():
    module = lifted("The physics loss", "The data loss")
    points = jnp.array([[1.0], [3], [4]])
    conditions = {"edge": lambda u, a, x: u(x) - a}
    terms = module["physics_mismatches"](jnp.square, 6, lambda u, a, x: u(x), conditions, points, 2)
    terms |= module["data_mismatches"](jnp.square, points, points)
    assert module["mean_squares"](terms) == {"residual": 41, "edge": 100, "data": 60}
    u, slopes, curvatures = module["derivatives"](lambda x: x[0] ** 3 * x[1], jnp.array([2.0, 5]))
    assert np.allclose([u, *slopes, *curvatures], [40, 60, 8, 60, 0])


def test_conditions_with_no_points_of_their_own_take_the_residuals():
    points, edge = jnp.array([[1.0], [3]]), {"edge": lambda u, a, x: x}
    terms = da.physics_mismatches(jnp.square, 0, lambda u, a, x: u(x), edge, points, 2)
    assert da.mean_squares(terms) == {"residual": 41, "edge": 5}


@pytest.mark.parametrize("pde", da.BENCHMARKS)
def test_the_commands_weights_predict_the_same_in_the_short_form(pde):
    model = untrained(pde=pde, depth=2)
    problem, x = model.problem, rng().random(2)
    a = rng().normal(size=(len(problem.sensors), 1))
    short = partial(
        da.attention_deeponet, heads=model.config.heads, encoding=problem.query_encoding
    )
    u = jax.jit(short)(model.params, a, x, problem.sensors)
    assert np.allclose(u, da.predict(model, a[None], x[None]), atol=1e-5)


def test_fresh_parameters_can_be_donated():
    params = da.init_attention_deeponet(jax.random.key(0), d=2, width=8, depth=2)
    expected = jax.tree.map(lambda w: 2 * np.array(w), params)
    double = jax.jit(partial(jax.tree.map, lambda w: 2 * w), donate_argnums=0)
    assert same_parameters(double(params), expected)


def test_the_pages_loop_trains_and_gauss_newton_gains_much():
    module = lifted("Variant 2", "The loop", "The data loss", "The optimiser", "Gauss–Newton")

    def error():
        u = partial(module["attention_deeponet"], module["params"], sensors=module["x"])
        on_grid = jax.jit(jax.vmap(jax.vmap(u, (None, 0)), (0, None)))
        return np.mean((on_grid(module["inputs"], module["x"]) - module["values"]) ** 2)

    exec(LOOP, module)
    before = error()
    exec(REFINING, module)
    assert before < 3e-3 and error() < before / 5


def test_the_pages_physics_loop_learns_to_integrate():
    module = lifted("Variant 2", "The loop", "The physics loss", "The optimiser")
    exec(LOOP.partition("loss = ")[0] + PHYSICS, module)
    x, k = module["x"], np.array([1, 3, 5])
    u = partial(da.attention_deeponet, module["params"], module["inputs"][0], sensors=x)
    exact = (module["c"][0] * np.sin(k * x) / k).sum(axis=1, keepdims=True)
    assert distance(jax.jit(jax.vmap(u))(x), exact) < 0.1


def test_the_whole_models_take_any_channels():
    key, a, x = jax.random.key(0), np.ones((5, 2)), np.ones(1)

    def both():
        classical = da.init_deeponet(key, m=5, d=1, width=6, c_a=2, c_u=3)
        attentive = da.init_attention_deeponet(key, d=1, width=6, c_a=2, c_u=3)
        return da.deeponet(classical, a, x), da.attention_deeponet(attentive, a, x, da.unit_grid(5))

    assert [u.shape for u in jax.eval_shape(both)] == [(3,), (3,)]
