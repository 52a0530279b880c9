"""Refinement by Gauss–Newton steps."""

import gauss_newton
import jax
import numpy as np
import pytest
from helpers import decay, quick

import deeponet_attention as da
from test_deeponet_attention import TINY, rng, same_parameters


@jax.enable_x64(True)
def test_a_gauss_newton_step_is_the_solution_nearest_its_guess_or_else_nothing():
    jacobian, r, guess = (rng().normal(size=shape) for shape in [(4, 9), 4, 9])
    phi = jax.jit(gauss_newton.gauss_newton)(jacobian, r, guess, 1e-12)
    columns = (jacobian**2).mean(axis=0)
    d = np.diag((columns / columns.mean() + 1e-3) ** -0.25)  # nearest, with weights in these units
    assert np.allclose(phi, guess + d @ np.linalg.pinv(jacobian @ d) @ (r - jacobian @ guess))
    for broken in 0 * jacobian, np.inf * jacobian:
        assert not jax.jit(gauss_newton.gauss_newton)(broken, r, guess, 1e-12).any()


def test_a_few_large_and_nearly_equal_rows_do_not_break_the_factorisation():
    jacobian = rng().normal(size=(512, 600)).astype(np.float32)
    jacobian[:4] = 1e3 * jacobian[0] * np.array([[1], [1.1], [1.3], [1.7]])
    r = jacobian @ np.ones(600, np.float32)
    phi = jax.jit(gauss_newton.gauss_newton)(jacobian, r, np.zeros(600, np.float32), 5e-6)
    assert np.linalg.norm(jacobian @ phi - r) < 0.01 * np.linalg.norm(r)


def test_points_are_picked_by_the_size_of_their_mismatch():
    def mismatch(function, point):  # 1 at half of the points, and else 0
        return 1.0 * jax.random.bernoulli(point)

    @jax.jit
    def mean_of_picked(key):
        return jax.vmap(mismatch)(
            None, gauss_newton.picked(mismatch, np.arange(5000), key, 1)[:, 0]
        ).mean()

    large = np.arange(5)  # of a function's four candidates
    chance = 1.15 * large / (1.15 * large + 0.15 * (4 - large))
    assert mean_of_picked(jax.random.key(0)) == pytest.approx(
        chance @ [1, 4, 6, 4, 1] / 16, abs=0.02
    )


@pytest.mark.parametrize("loss, variant", [("data", 2), ("physics", 1), ("both", 1)])
def test_refining_gains_much_with_any_loss(loss, variant, capsys):
    task = decay(time=3600, size=1e-3)
    model, result = da.run(quick(loss=loss, variant=variant, steps=300), task=task)
    refined, (a, x, u) = gauss_newton.refine(model, task, steps=100), task.test
    assert da.relative_errors(da.predict(refined, a, x), u).mean() < result["error_mean"] / 3
    assert "keeping the refined model" in capsys.readouterr().out


def test_the_command_keeps_the_old_model_if_the_new_is_worse(tmp_path, monkeypatch, capsys):
    old, new = tmp_path / "old.npz", tmp_path / "new.npz"
    model, _ = da.run(da.configure(**TINY, variant=1, pde="poisson"), checkpoint=old)
    monkeypatch.setattr(gauss_newton, "gauss_newton", lambda j, r, guess, _: guess + np.nan)
    assert gauss_newton.main([str(old), str(new), "--steps", "2"]) == 0
    assert "keeping the model as it was" in capsys.readouterr().out
    assert same_parameters(da.load(new), model)
    assert gauss_newton.main([str(old), str(old)]) == 2
