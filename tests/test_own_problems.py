"""A reader's own problem gets the right answer, or a message that names the cause."""

import io
import json
import subprocess
import sys
from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deeponet_attention as da
import solvers
from deeponet_support import console, jobs
from deeponet_support.flags import exit_status
from test_deeponet_attention import ROOT, WAVES, distance, rng, same_parameters, untrained

QUICK = dict(variant=1, width=8, layers=2, functions=4, points=8, steps=4, optimizer="adam")
QUICK |= dict(learning_rate=0.02)


def decay(time=1.0, size=1.0, offset=0.0, **changes):
    """u' = -u and v' = u, from u = a and v = 0; in any units, and v in others than u."""
    scale = size * np.array([1, 1e3])

    def residual(field, a, point):
        u, (slope,), _ = da.derivatives(field, point)
        return [slope[0] + (u[0] - offset) / time, slope[1] - 1e3 * (u[0] - offset) / time]

    def start(u, a, point):
        return u(0 * point) - jnp.array([a[0, 0], offset])

    t, a = da.unit_grid(9), rng().normal(size=(40, 1, 1))
    values = offset + scale * a * np.hstack([np.exp(-t), 1 - np.exp(-t)])
    facts = dict(residual=residual, conditions={"start": start}, output_channels=2)
    facts |= dict(output_scale=scale, output_offset=offset) | changes
    problem = da.Problem([0], [[0], [time]], WAVES, WAVES, **facts)
    a = offset + size * a
    return da.Task(problem, *(da.Data(a[i], time * t, values[i]) for i in np.s_[:30, 30:]))


def quick(**settings):
    return da.configure(**QUICK | settings)


# Units, number types and shapes ---------------------------------------------------------------


def test_the_physics_loss_is_the_same_in_any_units():
    config = quick(loss="physics", steps=400)
    _, plain = da.run(config, task=decay())
    assert plain["error_mean"] < 0.2
    _, other = da.run(config, task=decay(time=3600, size=1e-6, offset=2e-5))
    for term, losses in plain["history"].items():
        assert np.allclose(other["history"][term][:20], losses[:20], rtol=1e-2)


def test_a_condition_has_its_own_weight_and_the_benchmarks_are_not_rescaled():
    model = untrained(decay(weights={"start": 5}).problem, loss="physics", condition_weight=2.0)
    assert (da.weight(model, "start"), da.weight(model, "residual")) == (10, 1)
    assert not any(make(da.Config()).unit_free for make, *_ in da.BENCHMARKS.values())


@pytest.mark.parametrize("dtype, size", [(np.float32, 1e20), (np.int16, 32767), (bool, 1)])
def test_statistics_and_scores_are_in_float64(dtype, size):
    x = (size * np.array([[1, -1, 0], [0, 1, 1]])).astype(dtype)[..., None]
    assert da.channel_scale(x).size[0] == pytest.approx(x.astype(float).std())
    assert np.allclose(da.relative_errors(np.zeros_like(x), x), 1)


def test_numpy_numbers_serve_as_settings_and_seeds(tmp_path):
    config = quick(variant=np.int64(1), learning_rate=np.float32(0.5), steps=np.arange(5)[4])
    result = da.run_seeds(config, np.arange(1), tmp_path, decay())
    assert json.loads((tmp_path / "result.json").read_text()) == result


def test_nothing_broadcasts_silently(capsys):
    u = np.ones((3, 3, 1))
    with pytest.raises(ValueError, match="cannot score shape"):
        da.relative_errors(u[..., 0], u)
    with pytest.raises(ValueError, match="apply takes"):
        da.apply(untrained(), np.ones((100, 1)), np.ones((4, 1)))
    with pytest.raises(ValueError, match="constrain must return 2"):
        da.run(quick(loss="physics"), task=decay(constrain=lambda u, a, x: u[0]))
    outer = {"outer": lambda u, a, point: u(point) - jnp.ones((3, 1))}
    da.run(quick(loss="physics"), task=decay(conditions=outer))
    assert "outer: size 6 at each point" in capsys.readouterr().out


# Causes and limits ----------------------------------------------------------------------------


@pytest.mark.parametrize(
    "changes, cause",
    [
        (dict(conditions={"wall": lambda u, a, x: jnp.log(-1 - u(x) ** 2)}), "wall term is not"),
        (dict(conditions={"residual": lambda u, a, x: u(x)}), "may not be called"),
        (dict(weights={"begin": 2}), "'begin' must name a condition"),
        (dict(output_scale=[1, 2, 3]), "one for each output channel"),
        (dict(output_scale=0), "positive"),
        (dict(inputs_are="numbers"), "'field' or 'parameters'"),
        (dict(residual=None), "needs a problem with a residual"),
    ],
)
def test_a_fault_in_a_problem_is_named(changes, cause):
    with pytest.raises((ValueError, FloatingPointError), match=cause) as caught:
        da.run(quick(loss="physics"), task=decay(**changes))
    assert "learning-rate" not in str(caught.value)


def test_a_masked_entry_is_refused_wherever_it_is_but_an_empty_mask_is_not():
    task, plain = decay(), da.run(quick(), task=decay())
    for part, name in product(["train", "test"], da.Data._fields):
        data = getattr(task, part)
        array = np.ma.masked_greater(getattr(data, name), 0.9)
        with pytest.raises(ValueError, match=f"{name} have masked"):
            da.run(quick(), task=task._replace(**{part: data._replace(**{name: array})}))
    with pytest.raises(ValueError, match="points have masked"):
        da.predict(plain[0], task.test.inputs, np.ma.masked_greater(task.test.points, 0.9))
    with pytest.raises(ValueError, match="masked"):
        da.Problem(np.ma.masked_equal([0, 1], 1), [[0], [1]], (), ())
    with pytest.raises(ValueError, match="masked"):
        solvers.solve_burgers([np.ma.masked_equal([0.0, 1, 2, 0], 2)])
    unmasked = task._replace(train=da.Data(*map(np.ma.masked_invalid, task.train)))
    assert da.run(quick(), task=unmasked)[1]["errors"] == plain[1]["errors"]


def test_derivatives_take_a_point_of_whole_numbers():
    for point in jnp.array([2]), np.array([2]), [2]:
        assert np.allclose(np.hstack(da.derivatives(lambda x: x[0] ** 3, point)), [8, 12, 12])


def test_what_is_suspect_is_said(capsys, tmp_path):
    task = decay()
    task.train.values[7] *= 1e12
    da.run(quick(), task=task, checkpoint=tmp_path / "new/folder/model.npz")
    assert "values of training function 7" in capsys.readouterr().err
    da.run(quick(learning_rate=9), task=decay())
    assert "worse than the mean solution" in capsys.readouterr().err
    on_a_square = replace(task.problem, sensors=da.unit_grid(2, 2))
    arrays = (data._replace(inputs=np.tile(data.inputs, (1, 4, 1))) for data in decay()[1:])
    task = da.Task(on_a_square, *arrays)
    jobs.plan(da, quick(variant=2), task)
    assert capsys.readouterr().err.count("covers 1 of the sensors' 2") == 1
    with pytest.raises(ValueError, match="at least 6"):
        da.positional_encoding(jnp.ones(3), 4, WAVES * 3)
    with pytest.raises(ValueError, match="transposed"):
        da.predict(untrained(), np.ones((100, 7)), np.ones((3, 2)))


def test_an_edited_pde_or_weight_does_not_get_the_old_result(tmp_path):
    task, config = decay(), quick(loss="physics")
    da.run_seeds(config, [0], tmp_path, task)

    def edited(u, a, point):
        return jnp.array(task.problem.residual(u, a, point)) + 1e-3 * u(point)

    for changes in dict(residual=edited), dict(weights={"start": 2}), dict(output_offset=1):
        with pytest.raises(ValueError, match="another run"):
            da.run_seeds(config, [0], tmp_path, decay(**changes))
    assert da.run_seeds(config, [0], tmp_path, decay())["runs"]


@pytest.mark.parametrize(
    "flags",
    ["--steps 2000000000", "--width 200000", "--functions 5000000", "--finish-points 99999"],
)
def test_sizes_past_the_limits_are_refused_before_any_work(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(da, "benchmark", None)
    assert da.main([*flags.split(), "--out", str(tmp_path / "out")]) == 2
    assert capsys.readouterr().err.count("\n") == 1 and not (tmp_path / "out").exists()


def test_running_out_of_memory_is_one_line(capsys):
    assert exit_status(lambda: np.ones(2**55)) == 2
    assert "out of memory" in capsys.readouterr().err


def test_a_gradient_through_apply_takes_bounded_memory():
    model, shape = untrained(), jax.ShapeDtypeStruct
    gradient = jax.jit(jax.grad(lambda a, x: da.apply(model, a, x).sum()))
    compiled = gradient.lower(shape((100, 1), np.float32), shape((10**6, 2), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e8


def test_the_solver_does_not_miss_a_narrow_source(monkeypatch):
    bump = np.exp(-(((np.linspace(0, 1, 151) - 0.5) / 0.02) ** 2))
    u = solvers.solve_diffusion_reaction([bump], reaction=0, times=3)
    # On an endless rod, the peak of a bump of width w reaches (√(w² + 4Dt) - w) w / 2D.
    assert u[0, 75, -1] == pytest.approx(np.sqrt(0.02**2 + 0.04) - 0.02, rel=1e-3)

    spike = np.ones((1, 1001))
    spike[0, 511] = 2  # between the nodes of the first two resolutions, which therefore agree
    monkeypatch.setattr(solvers, "_converged", lambda solve, f, ladder, sees: sees)
    sees = solvers.solve_diffusion_reaction(spike)
    assert not sees(spike, 72) and sees(np.ones((1, 1001)), 72)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="not resolved"):
        solvers._converged(lambda f, n: f[..., None], spike, [48, 72], sees)


def test_output_survives_a_windows_pipe(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    console.say("∂u café")
    assert pipe.buffer.getvalue().strip() == b"\\u2202u caf\xe9"
    assert da.make_parser("").format_help().isascii()
    script = [sys.executable, ROOT / "examples/attention_figure.py", "--help"]
    assert subprocess.check_output(script).isascii()


# Other sensors, further training, both losses, no reference -----------------------------------


@pytest.mark.parametrize("variant", [2, 3, 5])
def test_tokens_take_readings_from_other_sensors(variant):
    problem = da.Problem(3 + 2 * da.unit_grid(40), da.UNIT_SQUARE, WAVES, WAVES * 2)
    model, x = untrained(problem, variant=variant), rng().random((9, 2))

    def from_sensors(sensors):
        return da.predict(model, np.sin(2 * sensors.T), x, sensors=sensors)

    u = da.predict(model, np.sin(2 * problem.sensors.T), x)
    assert distance(from_sensors(problem.sensors[::-1]), u) < 1e-5
    for sensors in 3 + 2 * da.unit_grid(80), 3 + 2 * da.unit_grid(90) ** 1.5:  # even, and not
        counted = replace(model, problem=replace(problem, sensors=sensors))  # each token once
        without_shares = distance(da.predict(counted, np.sin(2 * sensors.T), x), u)
        assert distance(from_sensors(sensors), u) < without_shares / 3
    with pytest.raises(ValueError, match="outside"):
        from_sensors(problem.sensors + 0.5)
    with pytest.raises(ValueError, match="variant 2, 3 or 5"):
        da.predict(untrained(problem, variant=4), np.ones((1, 2)), x, sensors=[3, 4])


def test_half_the_sensors_give_the_ends_their_old_weight():
    old, new = da.unit_grid(100), da.unit_grid(50)
    model = untrained(da.Problem(old, da.UNIT_SQUARE, WAVES, WAVES * 2), variant=2)
    shares = da.with_sensors(model, new).head.shares[:, 0]
    at_the_end = np.mean(shares * np.exp(-20 * new[:, 0]))
    assert at_the_end == pytest.approx(np.exp(-20 * old).mean(), rel=0.01)


def test_a_model_trains_further_with_another_loss_and_keeps_its_scales(tmp_path):
    first, before = da.run(quick(steps=100), task=decay())
    task, path = decay(size=1.5), tmp_path / "further.npz"
    config = da.configure(loss="physics", optimizer="adam", steps=300, functions=4)
    model, after = da.run(config, task=task, checkpoint=path, start=first)
    assert (model.a_scale, model.u_scale) == (first.a_scale, first.u_scale)
    assert (model.config.variant, model.config.width) == (1, 8)
    assert after["error_mean"] < before["error_mean"] and after["history"]["start"][0] < 0.1
    assert same_parameters(da.load(path), model)
    with pytest.raises(ValueError, match="another run .start"):
        da.run(config, task=task, checkpoint=path, start=model)
    with pytest.raises(ValueError, match="--width 8"):
        da.run(replace(config, width=16), task=task, start=first)


def test_training_further_neither_drops_nor_adds_a_constraint():
    tasks = decay(), decay(constrain=lambda output, a, point: point * output)
    for one, other in tasks, tasks[::-1]:
        start = untrained(one.problem)
        with pytest.raises(ValueError, match="`constrain` must be in both"):
            da.run(quick(variant=2), task=other, start=start)


def test_both_losses_take_labels_for_the_first_few_functions():
    task = decay()
    few = task._replace(train=task.train._replace(values=task.train.values[:3]))
    model, result = da.run(quick(loss="both", steps=400), task=few)
    assert result["history"].keys() == {"data", "residual", "start"} and model.config.labelled == 3
    assert result["history"]["data"][-20:].mean() < 1e-2 and result["error_mean"] < 0.1
    inputs, points, values = da.benchmark(quick(pde="burgers", loss="both", labelled=2)).train
    assert len(inputs) > len(values) == 2 and np.allclose(values[:, points[:, 1] == 0], inputs[:2])


def test_without_a_reference_the_score_is_the_held_out_residual(tmp_path, capsys):
    task = decay()
    task = task._replace(test=da.Data(task.test.inputs))
    result = da.run_seeds(quick(loss="physics", steps=400), [0], tmp_path, task)
    assert result["score"] == "residual" and "with no reference" in capsys.readouterr().out
    last = np.load(tmp_path / "seed0.npz")["state/history/residual"][-50:]
    assert result["error_mean"] == pytest.approx(np.sqrt(last.mean()), rel=0.6)


def test_placement_adds_the_encoding_before_the_token_network_too():
    model = untrained(variant=3, placement="both")
    a = rng().normal(size=(100, 1)).astype(np.float32)
    gamma = jax.vmap(lambda x: da.positional_encoding(x, 8, model.problem.token_encoding))
    gamma, w = jax.jit(gamma)(model.problem.sensors), model.params
    tokens = da.mlp(w["token_ffn"], da.mlp(w["embed"], a) + gamma) + gamma
    pooled = jax.jit(da.self_attention, static_argnums=2)(w["self"], tokens, 2).mean(axis=0)
    context = jax.jit(lambda a: da.encode(model, a))(a)
    assert np.allclose(context, pooled, atol=1e-4)
