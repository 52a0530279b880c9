"""The baseline gets a fair search and equal time, and the floor is a floor."""

import baseline
import controls
import jobs
import numpy as np
import pytest
import report
import study
from test_study import made_up

import deeponet_attention as da


def landscape(flags, seconds):
    """The best is a width of 32 and a rate of 0.003, by Muon."""
    miss = abs(np.log(flags["width"] / 32)) + abs(np.log(flags["learning_rate"] / 3e-3))
    return {"error_mean": miss + (1 if flags["optimizer"] == "muon" else 1.5)}


def test_the_controls_search_then_train_in_equal_time_and_fill_the_report(tmp_path, monkeypatch):
    def train(settings, seed, out):
        run = made_up(6 if settings["variant"] == 1 else 2, seed=seed)
        return {key: run[key] for key in ("errors", "error_mean", "error_std")}

    timed = {"steps": 1234, "rival_seconds": 20}
    unchanged = dict(widths=[8, 16], floors=[2, 1], beyond={"usual": 0.5})
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(baseline, "trial", landscape)
    monkeypatch.setattr(baseline, "equal_time", lambda **flags: timed)
    monkeypatch.setattr(study, "train", train)
    monkeypatch.setattr(controls, "without_a_network", lambda pde: unchanged)
    monkeypatch.setattr(controls, "of_checkpoint", lambda path: {"beyond": {"usual": 0.25}})
    command = ["--controls", "--pde", "dr", "--loss", "data", "--out", str(tmp_path)]
    assert study.main(command) == 0
    records = jobs.read(tmp_path / "study.json")
    assert study.main(command) == 0 and jobs.read(tmp_path / "study.json") == records
    tables = report.control_tables(records)
    flags = "--optimizer muon --functions 32 --points 8 --learning-rate 0.003 --steps 1234`"
    assert flags in tables["baseline"] and "| 3.0× | 5.0e-1 |" in tables["headline"]
    assert "| `dr` | usual | 2.5e-1 | 2.5e-1 | 2.5e-1 | 5.0e-1 |" in tables["beyond"]
    floor, *models = report.draw_widths(records).axes[0].lines
    assert list(floor.get_ydata()) == [2, 1]
    assert [list(line.get_xdata()) for line in models] == [list(controls.WIDTHS)] * 2


@pytest.mark.parametrize(
    "flags", ["--preset paper", "--steps 5", "--optimizer adam", "--variant 1"]
)
def test_the_controls_refuse_what_is_not_the_default(flags, tmp_path, capsys):
    assert study.main(["--controls", "--out", str(tmp_path), *flags.split()]) == 2
    assert flags.split()[0] in capsys.readouterr().err


def test_a_step_that_costs_a_quarter_is_taken_four_times_as_often(monkeypatch):
    config = da.configure()
    ours = type("Timed", (), {"config": config})
    monkeypatch.setattr(baseline, "rival", lambda pde, loss: (da.Task(None, None, None), ours))
    monkeypatch.setattr(baseline, "Timed", lambda *arguments: None)
    rounds = np.array([[8, 2], [16, 4], [8, 7]])  # a slow spell for both, then a hiccup for one
    monkeypatch.setattr(baseline, "step_times", lambda trainers, count: rounds)
    timed = baseline.equal_time.__wrapped__(3, variant=1)
    assert timed == {"steps": 4 * config.steps, "rival_seconds": 8e-3 * config.steps}


def test_a_trial_scores_on_the_validation_functions_or_says_that_it_failed(monkeypatch):
    task = da.benchmark(da.configure(pde="poisson", train_functions=20), validation=True)
    monkeypatch.setattr(baseline, "rival", lambda pde, loss: (task, None))
    monkeypatch.setattr(baseline, "equal_time", lambda *_, **flags: {"steps": 5})
    flags = dict(pde="poisson", loss="data", variant=1, width=8, optimizer="adam")
    _, result = da.run(da.configure(**flags, steps=5), task=task)
    assert baseline.trial(flags, None) == {"steps": 5, "error_mean": result["error_mean"]}
    assert "not finite" in baseline.trial(flags | dict(learning_rate=2e9), None)["failure"]


def test_the_floor_is_what_the_best_modes_leave():
    rng, x = np.random.default_rng(0), np.arange(64) / 64
    waves = np.sin(2 * np.pi * np.outer([1, 2, 3], x))
    train, test = (rng.choice([-1, 1], (n, 3)) * [12, 4, 3] @ waves for n in (4000, 10))
    floors = controls.floors(train, 100 * test, [1, 2, 3])
    assert floors == pytest.approx([5 / 13, 3 / 13, 0], abs=0.005)
    assert controls.floors(train + 7, test - 2, [3]) == pytest.approx([0], abs=1e-9)  # the bias


def test_other_inputs_differ_as_their_names_say():
    for pde, (keyword, rougher, smoother) in controls.ROUGHER_AND_SMOOTHER.items():
        choices = {keyword: smoother}, {}, {keyword: rougher}
        inputs = [da.BENCHMARKS[pde][1](np.random.default_rng(0), 50, **c) for c in choices]
        smooth, usual, rough = (np.diff(a).std() / a.std() for a in inputs)
        assert smooth < usual < rough


def test_least_squares_is_exact_for_every_input_of_a_linear_problem(monkeypatch):
    def few(config):
        return da.Task(None, da.data_set("poisson", 0, 1100), da.data_set("poisson", 1, 5))

    monkeypatch.setattr(da, "benchmark", few)
    errors = controls.without_a_network("poisson")["beyond"]
    assert list(errors) == ["usual", "larger", "rougher", "smoother"]
    assert max(errors.values()) < 1e-6
    usual, larger, *others = (
        data.inputs.std() for data in controls.other_inputs("poisson").values()
    )
    assert [larger, *others] == pytest.approx([3 * usual, usual, usual])
