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
from helpers import ROOT, SQUARE, decay, quick, untrained

import deeponet_attention as da
import solvers
from deeponet_support import console, metrics, problems
from deeponet_support.console import exit_status
from test_deeponet_attention import TINY, WAVES, distance, rng, same_parameters

# Units, number types and shapes ---------------------------------------------------------------


def test_the_physics_loss_is_the_same_in_any_units():
    config = quick(loss="physics", steps=400)
    _, plain = da.run(config, task=decay())
    assert plain["error_mean"] < 0.2
    _, other = da.run(config, task=decay(time=3600, size=1e-6, offset=2e-5))
    for term, losses in plain["history"].items():
        assert np.allclose(other["history"][term][:20], losses[:20], rtol=1e-2)


def test_a_conditions_weight_joins_the_shared_one_and_may_be_zero():
    def trained(shared, own):
        return da.run(quick(loss="physics", condition_weight=shared), task=decay(weights=own))[0]

    assert same_parameters(trained(2.0, {"start": 4}), trained(8.0, {}))
    assert not same_parameters(trained(2.0, {}), trained(8.0, {}))
    without = da.run(quick(loss="physics"), task=decay(conditions={}))[0]
    assert (
        max(jax.tree.leaves(jax.tree.map(distance, trained(0.0, {}).params, without.params))) < 1e-5
    )


def test_physics_training_is_scaled_by_the_problem_and_not_by_any_solution():
    task = decay()
    scaled = task._replace(train=task.train._replace(values=7 + 100 * task.train.values))
    for loss in "physics", "both":  # with both, the solutions do reach the run
        assert da.run(quick(loss=loss), task=scaled)[0].u_scale == ((0, 0), (1, 1e3))
    assert da.run(quick(loss="both", train_functions=8, labelled=8))[0].u_scale == ((0,), (0.5,))


def test_collocation_points_fill_the_problems_own_box():
    terms = dict(residual=lambda u, a, x: x[:1] + 0 * u(x)[0], conditions={}, unit_free=False)
    task = decay(**terms)
    task = task._replace(problem=replace(task.problem, box=[[1], [3]]))
    _, result = da.run(quick(loss="physics", points=2000), task=task)
    assert result["history"]["residual"].mean() == pytest.approx(13 / 3, rel=0.02)


@pytest.mark.parametrize("dtype, size", [(np.float32, 1e20), (np.int16, 32767), (bool, 1)])
def test_statistics_and_scores_are_in_float64(dtype, size):
    x = (size * np.array([[1, -1, 0], [0, 1, 1]])).astype(dtype)[..., None]
    assert problems.channel_scale(x).size[0] == pytest.approx(x.astype(float).std())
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
    with pytest.raises(ValueError, match="apply takes .100, 1."):
        da.apply(untrained(), np.ones((1, 1)), np.ones((4, 2)))
    for ends in jnp.array([0.0, 1.0]), jnp.array([[0.0], [1.0]]):
        with pytest.raises(ValueError, match="one point.*vmap"):
            da.run(
                quick(loss="physics"), task=decay(conditions={"ends": lambda u, a, x, y=ends: u(y)})
            )
    with pytest.raises(ValueError, match="constrain must return 2"):
        da.run(quick(loss="physics"), task=decay(constrain=lambda u, a, x: u[0]))
    outer = {"outer": lambda u, a, point: u(point) - jnp.ones((3, 1))}
    da.run(quick(loss="physics"), task=decay(conditions=outer))
    assert "'outer': size 6" in capsys.readouterr().out


# Causes and limits ----------------------------------------------------------------------------


@pytest.mark.parametrize(
    "changes, cause",
    [
        (
            dict(conditions={"wall": lambda u, a, x: jnp.log(-1 - u(x) ** 2)}),
            "wall loss is not",
        ),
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
    da.support.plan(quick(variant=2), task)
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
    ["--steps 2000000000", "--width 200000", "--functions 5000000", "--train-functions 50000000"],
)
def test_sizes_past_the_limits_are_refused_before_any_work(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(da, "data_set", None)
    assert da.main([*flags.split(), "--out", str(tmp_path / "out")]) == 2
    assert capsys.readouterr().err.count("\n") == 1 and not (tmp_path / "out").exists()


def test_running_out_of_memory_is_one_line(capsys):
    assert exit_status(lambda: np.ones(2**55)) == 2
    assert exit_status(lambda: jnp.ones(2**44)) == 2
    assert capsys.readouterr().err.count("out of memory") == 2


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
    problem = da.Problem(3 + 2 * da.unit_grid(40), SQUARE, WAVES, WAVES * 2)
    model, x = untrained(problem, variant=variant), rng().random((9, 2))

    def from_sensors(sensors):
        return da.predict(model, np.sin(2 * sensors.T), x, sensors=sensors)

    u = da.predict(model, np.sin(2 * problem.sensors.T), x)
    assert distance(from_sensors(problem.sensors[::-1]), u) < 1e-5
    for sensors in 3 + 2 * da.unit_grid(80), 3 + 2 * da.unit_grid(90) ** 1.5:  # even, and not
        moved = da.with_sensors(model, sensors)
        counted = replace(moved, moved=replace(moved.moved, quadrature=np.ones(len(sensors))))
        without_shares = distance(da.predict(counted, np.sin(2 * sensors.T), x), u)
        assert distance(from_sensors(sensors), u) < without_shares / 3
    with pytest.raises(ValueError, match="outside"):
        from_sensors(problem.sensors + 0.5)
    with pytest.raises(ValueError, match="variant 2, 3 or 5"):
        da.predict(untrained(problem, variant=4), np.ones((1, 2)), x, sensors=[3, 4])


def test_half_the_sensors_give_the_ends_their_old_weight():
    old, new = da.unit_grid(100), da.unit_grid(50)
    model = untrained(da.Problem(old, SQUARE, WAVES, WAVES * 2), variant=2)
    shares = da.with_sensors(model, new).moved.quadrature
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
    with pytest.raises(ValueError, match="has width 8"):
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


def test_the_test_functions_may_have_other_sensors(tmp_path, capsys):
    def functions(count, sensors, seed):
        c, k = np.random.default_rng(seed).normal(size=(count, 2)), np.array([[1.0], [3]])
        return da.Data(c @ np.cos(k * sensors.T), x, c @ (np.sin(k * x.T) / k))

    def run(sensors, seed):
        problem = da.Problem(x, [[0], [1]], WAVES, WAVES, test_sensors=sensors)
        task = da.Task(problem, functions(50, x, 0), functions(60, sensors, seed))
        return da.run(quick(variant=2, steps=300), task=task)[1]

    x = da.unit_grid(16)
    same, finer = run(x, 1), run(da.unit_grid(31), 1)
    assert finer["error_mean"] == pytest.approx(same["error_mean"], rel=0.3)
    assert not capsys.readouterr().err
    assert len(run(da.unit_grid(31), 0)["errors"]) == 10  # the other 50 are trained on
    run(da.unit_grid(20), 0)
    assert "no test error" in capsys.readouterr().err


def test_an_exact_boundary_holds_after_loading_and_training_further(tmp_path):
    cell = dict(pde="poisson", loss="physics")
    config = da.configure(**TINY | cell, variant=1, boundary="exact")
    model, result = da.run(config, checkpoint=tmp_path / "exact.npz")
    loaded = da.load(tmp_path / "exact.npz")
    further, _ = da.run(da.configure(**TINY, pde="poisson"), start=loaded)
    a, x, _ = result["example"]
    edge = ((x == 0) | (x == 1)).any(axis=1)
    assert np.allclose(da.predict(loaded, a, x), da.predict(model, a, x))
    for u in (da.predict(each, a, x)[0] for each in (loaded, further)):
        assert not u[edge].any() and u[~edge].all()


# Scores -----------------------------------------------------------------------------------------


def test_only_a_reference_that_is_zero_to_rounding_is_left_out(capsys):
    task = decay()
    task.test.values[:3] *= np.array([0, 1e-16, 1e-5])[:, None, None]
    model, result = da.run(quick(), task=task)
    a, x, u = (each if each.ndim == 2 else each[2:] for each in task.test)
    assert result["errors"] == pytest.approx(da.relative_errors(da.predict(model, a, x), u).mean(1))
    assert "2 of 10 references are 0" in capsys.readouterr().out
    assert "the median is" in metrics.report(model.config, result | {"runs": [result]})


@pytest.mark.parametrize("constant", [0.0, 1.8e-5, 300.0])
def test_a_constant_channel_is_predicted_as_that_and_not_scored(constant, tmp_path, capsys):
    task = decay()
    task.train.values[..., 1] = task.test.values[..., 1] = constant
    result = da.run_seeds(quick(), [0], tmp_path, task)
    model, (a, x, u) = da.load(tmp_path / "seed0.npz"), task.test
    predicted = da.predict(model, a, x)
    assert np.allclose(predicted[..., 1], constant, rtol=1e-12, atol=0)
    first = da.relative_errors(predicted[..., :1], u[..., :1]).mean()
    assert result["error_mean"] == pytest.approx(first) and result["least_squares_error"] < 1e-6
    assert "channel 1 is constant" in capsys.readouterr().out
    with pytest.raises(ValueError, match="takes a channel to be constant"):
        da.run(quick(), task=decay(), start=model)


# Predicting and saving --------------------------------------------------------------------------


def test_predict_takes_one_function_or_one_point_and_names_apply_under_grad():
    model, a, x = untrained(variant=1), rng().normal(size=(2, 100)), rng().random((3, 2))
    u = da.predict(model, a, x)
    for inputs, points, expected in [
        (a[0], x, u[0]),
        (a[0, :, None], x, u[0, :, None]),
        (a, x[1], u[:, 1]),
        (a[1], x[2], u[1, 2]),
    ]:
        found = da.predict(model, inputs, points)
        assert found.shape == expected.shape and np.allclose(found, expected, atol=1e-5)
    with pytest.raises(ValueError, match="use apply"):
        jax.grad(lambda a: da.predict(model, a, x).sum())(a)
    assert np.allclose(da.apply(model, a[0, :, None], x)[:, 0], u[0], atol=1e-5)


def test_any_model_is_saved_with_changed_weights_or_other_sensors(tmp_path):
    model, _ = da.run(quick(variant=2, train_functions=8))
    changed = jax.tree.map(lambda w: 1.1 * w, model)
    for each in model, changed, da.with_sensors(changed, da.unit_grid(50)):
        da.save(each, tmp_path / "new/model.npz")
        a, x = np.sin(3 * each.problem.sensors.T), da.unit_grid(3, 3)
        assert np.array_equal(
            da.predict(da.load(tmp_path / "new/model.npz"), a, x), da.predict(each, a, x)
        )
    with pytest.raises(ValueError, match="another run"):
        da.run(model.config, checkpoint=tmp_path / "new/model.npz")


@pytest.mark.parametrize("layout", ["line", "meshgrid", "scattered"])
def test_input_at_reads_a_linear_function_exactly_wherever_the_sensors_are(layout):
    draw, side = rng(), np.linspace(0, 1, 7) ** 2
    sensors = {
        "line": draw.permutation(side)[:, None],
        "meshgrid": np.stack(np.meshgrid(side, side[::2]), axis=-1).reshape(-1, 2),
        "scattered": np.vstack([da.unit_grid(2, 2), draw.random((30, 2))]),
    }[layout] * 0.1 + 3
    slopes, points = (
        draw.normal(size=(sensors.shape[1], 2)),
        3 + 0.1 * draw.random((50, sensors.shape[1])),
    )
    read = jax.jit(jax.vmap(lambda x: da.input_at((sensors - 3) @ slopes, sensors, x)))
    assert np.allclose(read(points), (points - 3) @ slopes, atol=1e-5)
    assert np.abs(read(points + 5)).max() < 0.11 * np.abs(slopes).sum()  # no wild values outside
    with pytest.raises(ValueError, match="one position"):
        da.input_at(sensors, sensors, np.ones(3))


def test_a_prediction_that_is_not_finite_is_not_left_out_of_the_score():
    task = decay()
    spoiled = task.test.values.copy()
    spoiled[3] = np.nan
    model = untrained(task.problem, variant=1)
    result = metrics.score(da.support.method, lambda *_: spoiled, model, (), task.test)
    assert np.isnan(result["error_mean"]) and len(result["errors"]) == 10
