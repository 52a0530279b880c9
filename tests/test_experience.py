"""A model is scored on what it has not seen, and answers only what it can."""

import tracemalloc

import numpy as np
import pytest
from test_own_problems import decay, quick

import deeponet_attention as da
from deeponet_support import scales, scores, yardsticks
from test_deeponet_attention import WAVES, distance, problem_of, rng, untrained


def with_test(task, inputs, values):
    return task._replace(test=task.test._replace(inputs=inputs, values=values))


def test_no_function_is_scored_by_a_model_that_trained_on_it_or_on_its_copy(tmp_path, capsys):
    task = decay()
    first, clean = da.run(quick(), task=task, checkpoint=tmp_path / "first.npz")
    copies = task.train.inputs[:3].astype(np.float32), task.train.values[:3]
    mixed = [np.concatenate(pair) for pair in zip(copies, task.test[::2], strict=True)]
    _, result = da.run(quick(), task=with_test(task, *mixed))
    assert result["errors"] == pytest.approx(clean["errors"])
    assert "3 of 13 held-out functions are trained on" in capsys.readouterr().err

    second, _ = da.run(quick(), task=decay(size=1.1), start=da.load(tmp_path / "first.npz"))
    with pytest.raises(ValueError, match="every held-out function is also trained on"):
        da.run(quick(), task=with_test(decay(size=1.2), *copies), start=second)


def test_what_is_far_beyond_training_is_refused_unless_asked_for(tmp_path):
    task = decay(time=2.0, offset=300.0)
    da.run(quick(), task=task, checkpoint=tmp_path / "model.npz")
    model, (a, t, _) = da.load(tmp_path / "model.npz"), task.test
    assert np.isfinite(da.predict(model, 300 + 3 * (a - 300), [[-0.1], [2.2]])).all()
    for inputs, points, cause in [
        (a, 1000 * t, "a point is at 2000, far outside .0, 2."),
        (a, t - 1, "a point is at -1"),
        (a - 273, t, "a reading of 2"),
        (300 + 50 * (a - 300), t, "far beyond"),
    ]:
        with pytest.raises(ValueError, match=cause):
            da.predict(model, inputs, points)
        assert np.isfinite(da.predict(model, inputs, points, extrapolate=True)).all()


def on(sensors, **changes):
    waves = WAVES * sensors.shape[1]
    return untrained(da.Problem(sensors, da.UNIT_SQUARE, waves, WAVES * 2, **changes))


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


def test_a_row_of_parameters_is_learned_in_any_units():
    a, x = rng().uniform(1, 2, size=(60, 3)), da.unit_grid(6)
    u, problem = a[:, 1:2] / a[:, 2:] * x.T, da.Problem(da.unit_grid(3), [[0], [1]], WAVES, WAVES)
    errors = []
    for inputs in a * [1e11, 1e3, 1e-2], a * [1e-6, 1, 1e4] + [0, 300, 0]:
        task = da.Task(problem, da.Data(inputs[:50], x, u[:50]), da.Data(inputs[50:], x, u[50:]))
        errors.append(da.run(quick(steps=400), task=task)[1]["error_mean"])
    assert errors[0] < 0.1 and errors[1] == pytest.approx(errors[0], rel=0.05)


def scale_of(inputs, sensors):
    return scales.of_readings(da.channel_scale(inputs), inputs, da.Problem(sensors, [], (), ()))


def test_a_field_keeps_one_scale_unless_a_parameter_stands_in_its_row():
    x, c = da.unit_grid(40), rng().normal(size=(50, 2))
    held = c @ np.sin(np.pi * np.array([[1], [2]]) * x.T)  # 0 at one end, rounding at the other
    fields = [held, held.astype(np.float32), 300 + held, c[:, :1] * np.exp(-10 * x.T)]
    for field in fields:
        assert np.ndim(scale_of(field[..., None], x)[1]) == 1
    for pde in da.BENCHMARKS:
        inputs, sensors = da.data_set(pde, 0, 8, solved=False).inputs, problem_of(pde).sensors
        assert np.ndim(scale_of(inputs, sensors)[1]) == 1
    for unit in 1e11, 1e-7:
        row = np.c_[held[:, 1:-1], unit * rng().uniform(1, 2, 50)][..., None]
        scaled = scale_of(row, da.unit_grid(39)).standardise(row)
        assert np.allclose(scaled.std(axis=0), 1)


def test_a_setting_acts_or_is_refused():
    task = decay()
    start, _ = da.run(quick(train_functions=10), task=task)
    assert len(start.experience.sketches) == start.config.train_functions == 10
    for settings, first, cause in [
        (dict(variant=2), start, "--variant 1"),
        (dict(init="balanced"), start, "--init does nothing"),
        (dict(max_cycles=5), None, "--max-cycles does nothing"),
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
    assert peak_mb(lambda: yardsticks.least_squares(train, [test], np.array)) < 80
    model = on(da.unit_grid(10_000))
    assert peak_mb(lambda: da.with_sensors(model, da.unit_grid(9000))) < 100


def test_a_yardstick_never_costs_the_run(monkeypatch, capsys):
    monkeypatch.setattr(scores, "least_squares", lambda *_: np.ones(2**55))
    assert "least_squares_error" not in da.run(quick(), task=decay())[1]
    assert "least squares is left out" in capsys.readouterr().err


def test_least_squares_is_exact_for_a_linear_map_and_does_not_fit_noise():
    draw, x = rng(), da.unit_grid(7)
    a = 300 + draw.normal(size=(80, 15, 2)) * [1, 1e-4]
    u = ((a - 300).reshape(80, 30) @ draw.normal(size=(30, 7)) + 2)[..., None]
    test, scale = da.Data(a[60:], x, u[60:]), da.channel_scale(a)

    def fitted(*train):
        return yardsticks.least_squares(da.Data(*train), [test], scale.standardise)

    assert distance(fitted(a[:60], x, u[:60])[0], test.values) < 1e-8
    noise = draw.normal(size=(32, 7, 1))  # with no ridge, 32 functions would give wild numbers
    assert np.std(fitted(a[:32], x, noise)) < 0.5
    assert not fitted(a[:60], x / 2, u[:60])
