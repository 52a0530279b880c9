"""A model is scored on what it has not seen, and answers only what it can."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from helpers import SQUARE, decay, quick, untrained

import deeponet_attention as da
from deeponet_support import metrics, problems, training_range, validation
from test_deeponet_attention import WAVES, distance, rng


def with_test(task, inputs, values):
    return task._replace(test=task.test._replace(inputs=inputs, values=values))


def test_no_function_is_scored_by_a_model_that_trained_on_it_or_on_its_copy(tmp_path, capsys):
    task = decay()
    first, clean = da.run(quick(), task=task, checkpoint=tmp_path / "first.npz")
    copies = task.train.inputs[:3].astype(np.float32), task.train.values[:3]
    mixed = [np.concatenate(pair) for pair in zip(copies, task.test[::2], strict=True)]
    _, result = da.run(quick(), task=with_test(task, *mixed))
    assert result["errors"] == pytest.approx(clean["errors"])
    assert "3 of 13 test functions are trained on" in capsys.readouterr().err

    second, _ = da.run(quick(), task=decay(size=1.1), start=da.load(tmp_path / "first.npz"))
    with pytest.raises(ValueError, match="every test function is also trained on"):
        da.run(quick(), task=with_test(decay(size=1.2), *copies), start=second)


def test_what_is_far_beyond_training_is_refused_unless_asked_for(tmp_path):
    task = decay(time=2.0, offset=300.0)
    da.run(quick(), task=task, checkpoint=tmp_path / "model.npz")
    model, (a, t, _) = da.load(tmp_path / "model.npz"), task.test
    assert np.isfinite(da.predict(model, 300 + 3 * (a - 300), [[-0.1], [2.2]])).all()
    for inputs, points, cause in [
        (a, 1000 * t, "a point is at 2000 .* -0.25 to 2.25"),
        (a, t - 1, "a point is at -1"),
        (a - 273, t, "a reading is 2"),
        (300 + 50 * (a - 300), t, "a reading is .* but training had"),
    ]:
        with pytest.raises(ValueError, match=cause):
            da.predict(model, inputs, points)
        assert np.isfinite(da.predict(model, inputs, points, extrapolate=True)).all()


def on(sensors, **changes):
    waves = WAVES * sensors.shape[1]
    return untrained(da.Problem(sensors, SQUARE, waves, WAVES * 2, **changes))


@pytest.mark.parametrize("d", [1, 2])
def test_other_sensors_must_cover_the_old_ones_and_may_be_any_finer_grid(d):
    def cells(n, offset):
        return (da.unit_grid(*[n] * d) * (n - 1) + offset) / n

    model = on(cells(4, 0))
    for sensors in cells(8, 0), cells(16, 0), cells(4, 0.5), cells(12, 0.5):
        assert len(da.with_sensors(model, sensors).problem.sensors) == len(sensors)
    model = on(cells(16, 0))
    for sensors, cause in (cells(16, 0) / 2, "unread"), (cells(16, 0) * 1000, "outside"):
        with pytest.raises(ValueError, match=cause):
            da.with_sensors(model, sensors)
    assert da.with_sensors(model, cells(16, 0) / 2, extrapolate=True).problem.sensors.max() < 0.5


@pytest.mark.parametrize("d", [1, 2])
def test_a_problems_own_code_gets_readings_at_its_own_sensors(d):
    old, new = da.unit_grid(*[9] * d), rng().random((200 * d * d, d))
    model = on(old, constrain=lambda output, a, point: a[5] + 0 * output)
    moved = da.with_sensors(da.with_sensors(model, da.unit_grid(*[20] * d)), new)
    u = da.predict(moved, [np.sin(2 * new.sum(axis=1))], [[0.5, 0.5]])
    assert u.item() == pytest.approx(np.sin(2 * old[5].sum()), abs=5e-3)


def test_a_row_of_parameters_is_declared_and_then_learned_in_any_units(tmp_path):
    def task(inputs, inputs_are):
        problem = da.Problem(da.unit_grid(3), [[0], [1]], WAVES, WAVES, inputs_are=inputs_are)
        return da.Task(problem, da.Data(inputs[:50], x, u[:50]), da.Data(inputs[50:], x, u[50:]))

    a, x = rng().uniform(1, 2, size=(60, 3)), da.unit_grid(6)
    u, errors = a[:, 1:2] / a[:, 2:] * x.T, []
    for i, inputs in enumerate([a * [1e11, 1e3, 1e-2], a * [1e-6, 1, 1e4] + [0, 300, 0]]):
        with pytest.raises(ValueError, match="inputs_are='parameters'"):
            da.run(quick(), task=task(inputs, None))
        path = tmp_path / f"{i}.npz"
        _, result = da.run(quick(steps=400), task=task(inputs, "parameters"), checkpoint=path)
        errors.append(result["error_mean"])
    assert errors[0] < 0.1 and errors[1] == pytest.approx(errors[0], rel=0.05)
    with pytest.raises(ValueError, match="another run .its inputs are parameters"):
        da.run(quick(steps=400), task=task(inputs, "field"), checkpoint=path)
    assert np.ndim(da.run(quick(), task=task(inputs, "field"))[0].a_scale.size) == 1


@pytest.mark.parametrize("m", [17, 40, 200])
@pytest.mark.parametrize("n", [20, 1000])
def test_no_field_is_taken_for_parameters(m, n):
    draw, x = rng(), np.linspace(0, 1, m)
    tenth, sines = draw.uniform(0.9, 1.1, (n, 1)), np.sin(np.pi * np.outer([1, 2, 3], x))
    fields = {
        "pulse": tenth * np.exp(-((x - draw.normal(0.5, 0.06, (n, 1))) ** 2) / 0.005),
        "fixed pulse": tenth * np.exp(-((x - 0.5) ** 2) / 0.005),
        "ramp": tenth * x,
        "inflow": tenth * 4 * x * (1 - x),
        "one sine": draw.normal(size=(n, 1)) * sines[1],
        "sines": draw.normal(size=(n, 3)) @ sines,
        "step": tenth * (np.abs(x - 0.5) < 0.1),
        "decay": draw.normal(size=(n, 1)) * np.exp(-30 * x),
        "white noise": draw.normal(size=(n, m)),
        "point load": np.eye(m)[draw.integers(m, size=n)],
        "log-normal": np.exp(3 * draw.normal(size=(n, 3)) @ sines),
    }
    for name, a in fields.items():
        noisy = a + 1e-4 * draw.normal(size=a.shape)
        for saved in a, a.astype(np.float32), noisy, 300 + noisy:
            assert not validation.look_like_parameters(saved[..., None], x[:, None]), name


@pytest.mark.parametrize(
    "sizes, offsets",
    [
        ([2e11, 1e3, 0.01], 0),
        ([0.01, 2e11], [-0.015, 0]),  # a load of either sign
        ([2e11, 7e10, 1e3, 1], 0),
        ([1, 2, 3, 1, 1e-3], 0),
        ([0, 1, 2, 3], [2e11, 0, 0, 0]),  # one that is the same in every function
        ([10, 3e4], [101_325, 5e4]),
        ([10, 5], [101_325, 300]),  # each is hidden by the other's offset
        ([2e11, 0, 1e-3], [0, 1, 0]),
    ],
)
def test_a_row_in_several_units_is_noticed_and_each_gets_its_scale(sizes, offsets):
    a = (rng().uniform(1, 2, (60, len(sizes))) * sizes + offsets)[..., None]
    assert validation.look_like_parameters(a, da.unit_grid(len(sizes)))
    scale = problems.parameter_scale(a)
    assert np.allclose(scale.standardise(a).std(axis=0)[:, 0], np.sign(sizes))
    assert np.allclose(scale.standardise(a.astype(np.float32)), scale.standardise(a), atol=1e-2)


def test_large_readings_that_move_together_still_hide_the_small_ones():
    draw = rng()
    e, nu, length, force = draw.uniform([0.7, 0.27, 1, 1], [2.1, 0.33, 2, 5], (300, 4)).T
    beam = np.c_[1e11 * e, 1e11 * e / 2 / (1 + nu), length, 1e3 * force]
    field = cosines(300)
    for a in beam, np.c_[10 * field[:, :12], 1e5 * field[::-1]], np.c_[field, 1e-3 * nu]:
        assert validation.look_like_parameters(a[..., None], da.unit_grid(a.shape[1]))


@pytest.mark.parametrize("pde", da.BENCHMARKS)
def test_no_benchmark_is_taken_for_parameters(pde):
    inputs, points, values = da.data_set(pde, 0, 30)
    assert not validation.look_like_parameters(inputs, da.BENCHMARKS[pde][0]().sensors)
    assert not validation.look_like_parameters(values, points)  # a field in 2-D, with walls at 0


def test_a_model_answers_where_it_had_points_and_one_gap_further():
    task = decay()  # its points are an eighth apart, up to 1
    task = task._replace(problem=replace(task.problem, box=[[0], [5]]))
    (a, _, _), model = task.test, da.run(quick(), task=task)[0]
    assert np.isfinite(da.predict(model, a, [1.1])).all()
    with pytest.raises(ValueError, match="a point is at 1.17"):
        da.predict(model, a, [1.17])
    further, _ = da.run(quick(loss="physics"), task=task, start=model)  # which fills the box
    assert np.isfinite(da.predict(further, a, [5.0])).all()


def cosines(count):
    return rng().normal(size=(count, 3)) @ np.cos(np.outer([1, 3, 5], np.linspace(0, 1, 40)))


def seen(train, test):
    scale = problems.channel_scale(train[..., None])
    return training_range.among(
        *(training_range.sketch(scale, a[..., None]) for a in (test, train))
    )


@pytest.mark.parametrize("offset, size", [(0, 1), (101_325, 10), (101_325, 1), (0, 1e-20)])
def test_a_float32_copy_is_known_on_either_side(offset, size):
    a = offset + size * cosines(200)
    single, expected = a.astype(np.float32), np.arange(50, 150) < 100
    assert (seen(a[:100], single[50:150]) == expected).all()
    assert (seen(single[:100], a[50:150]) == expected).all()


def test_functions_that_differ_are_no_copies_and_printed_ones_are():
    a = cosines(600)
    for new in a * 10 ** rng().uniform(-9, 0, (600, 1)), 3e5 + 1e-3 * a:
        assert not seen(new[:500], new[500:]).any()
    assert seen(a, np.char.mod("%g", a).astype(float)).all()
    pressures = 101_325 + 10 * a
    assert seen(pressures, pressures.astype(np.float32).astype(str).astype(float)).all()


def with_range(pde):
    inputs = da.data_set(pde, 0, 2000, solved=False).inputs
    model = replace(untrained(pde=pde), a_scale=problems.channel_scale(inputs))
    model = replace(model, training_range=training_range.gained(model, da.Data(inputs), None, None))
    return model, da.data_set(pde, 2, 200, solved=False).inputs


def test_poisson_knows_one_size_and_one_mean():
    (model, a), x = with_range("poisson"), np.zeros((1, 2))
    for inputs in a, 1.1 * a, 0.9 * a + 0.05:
        training_range.check_range(model, inputs, x)
    for inputs, cause in [
        (2 * a, "size of 2 .* only 1:"),
        (a / 10, "size of 0.1 "),
        (0 * a + 1, "mean of 1 .* only 0:"),
    ]:
        with pytest.raises(ValueError, match=cause):
            training_range.check_range(model, inputs, x)


@pytest.mark.parametrize("pde", ["dr", "burgers"])
def test_a_model_that_saw_many_sizes_takes_any_from_zero_to_double(pde):
    (model, a), x = with_range(pde), np.zeros((1, 2))
    for factor in 0, 0.01, 1, 2:
        training_range.check_range(model, factor * a, x)
    with pytest.raises(ValueError, match="extrapolate"):
        training_range.check_range(model, 10 * a, x)


def test_the_range_of_sizes_is_saved_and_grows_with_further_training(tmp_path):
    def of_size(size):
        x, a = da.unit_grid(40), cosines(40)
        a *= size / np.sqrt((a**2).mean(axis=1, keepdims=True))
        data = da.Data(a[:30], x, a[:30]), da.Data(a[30:], x, a[30:])
        return da.Task(da.Problem(x, [[0], [1]], WAVES, WAVES), *data)

    da.run(quick(), task=of_size(1), checkpoint=tmp_path / "first.npz")
    first, (small, x, _) = da.load(tmp_path / "first.npz"), of_size(0.1).test
    with pytest.raises(ValueError, match="has a size of"):
        da.predict(first, small, x)
    second, _ = da.run(quick(), task=of_size(0.1), start=first)
    assert np.isfinite(da.predict(second, np.vstack([small, 10 * small]), x)).all()


def test_a_setting_acts_or_is_refused():
    task = decay()
    start, _ = da.run(quick(train_functions=10), task=task)
    assert len(start.training_range.sketches) == start.config.train_functions == 10
    for settings, first, cause in [
        (dict(variant=2), start, "has variant 1"),
        (dict(init="glorot"), start, "has init plain"),
        (dict(train_functions=31), None, "has only 30"),
    ]:
        with pytest.raises(ValueError, match=cause):
            da.run(quick(**settings), task=task, start=first)


def peak_mb(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def test_memory_grows_with_the_job():
    a, x = rng().normal(size=(50_000, 20, 1)), da.unit_grid(20)  # 8 MB
    train, test = da.Data(a[:40_000], x, a[:40_000]), da.Data(a[40_000:], x, a[40_000:])
    assert peak_mb(lambda: metrics.least_squares(train, [test], np.array)) < 80
    model = on(da.unit_grid(10_000))
    assert peak_mb(lambda: da.with_sensors(model, da.unit_grid(9000))) < 100


def test_a_baseline_never_costs_the_run(monkeypatch, capsys):
    monkeypatch.setattr(metrics, "least_squares", lambda *_: np.ones(2**55))
    assert "least_squares_error" not in da.run(quick(), task=decay())[1]
    assert "least squares is left out" in capsys.readouterr().err


def test_least_squares_is_exact_for_a_linear_map_and_does_not_fit_noise():
    draw, x = rng(), da.unit_grid(7)
    a = 300 + draw.normal(size=(80, 15, 2)) * [1, 1e-4]
    u = ((a - 300).reshape(80, 30) @ draw.normal(size=(30, 7)) + 2)[..., None]
    test, scale = da.Data(a[60:], x, u[60:]), problems.channel_scale(a)

    def fitted(*train):
        return metrics.least_squares(da.Data(*train), [test], scale.standardise)

    assert distance(fitted(a[:60], x, u[:60])[0], test.values) < 1e-8
    noise = draw.normal(size=(32, 7, 1))  # with no ridge, 32 functions would give wild numbers
    assert np.std(fitted(a[:32], x, noise)) < 0.5
    assert not fitted(a[:60], x / 2, u[:60])
