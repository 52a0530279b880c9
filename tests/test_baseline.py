"""The baseline gets a fair search, equal time, and the same refinement."""

import baseline
import jobs
import numpy as np
import pytest
import report
import study
from test_study import made_up

import deeponet_attention as da


def landscape(flags):
    """The best is a width of 144 and 24 functions, by Muon."""
    miss = abs(np.log(flags["width"] / 144)) + abs(np.log(flags["functions"] / 24))
    return {"error_mean": miss + (1 if flags.get("optimizer") == "muon" else 1.5)}


def test_a_larger_model_is_tried_with_adam_and_then_searched(tmp_path, monkeypatch):
    def two_valleys(flags):  # SOAP's best is the start. Adam is worse there, but better far off.
        adam = flags.get("optimizer") == "adam"
        width, functions = (144, 192) if adam else (64, 96)
        miss = abs(np.log(flags["width"] / width)) + abs(np.log(flags["functions"] / functions))
        return {"error_mean": miss + (0.4 if adam else 1)}

    def search():
        best.update((yield from baseline.search("poisson", "data", tmp_path / "study.json")))

    best = {}
    monkeypatch.setattr(baseline, "trial", two_valleys)
    assert not jobs.run_all(search(), tmp_path / "study.json")
    assert (best["optimizer"], best["width"], best["functions"]) == ("adam", 144, 192)


def test_it_is_searched_trained_in_equal_time_refined_and_reported(tmp_path, monkeypatch):
    def train(settings, seed, *where):
        run = made_up(6e-3 if settings["variant"] == 1 else 2e-3, seed=seed)
        return {key: run[key] for key in ("errors", "error_mean", "error_std")}

    def refined(kind, checkpoint):
        return {"error_mean": 3e-4 if "variant1" in checkpoint else 1e-4}

    monkeypatch.setattr(baseline, "trial", landscape)
    monkeypatch.setattr(baseline, "equal_time", lambda flags: {"steps": 1234})
    monkeypatch.setattr(study, "train", train)
    monkeypatch.setattr(jobs, "measured", refined)
    cell = ["--pde", "dr", "--loss", "data", "--out", str(tmp_path)]
    assert study.main(["--controls", *cell]) == study.main(["--refine", *cell]) == 0
    records = jobs.read(tmp_path / "study.json")
    assert study.main(["--controls", *cell]) == 0 and jobs.read(tmp_path / "study.json") == records
    tables = report.study_tables(records)
    for flags in "--width 144", "--functions 24", "--optimizer muon", "--steps 1234":
        assert flags in tables["baseline"]
    assert "| 2.0e-3 (1) | 6.0e-3 (1) | 3.00 (" in tables["headline"]
    assert "| `dr` | data | 1.0e-4 (1) | 3.0e-4 (1) |" in tables["refined"]


@pytest.mark.parametrize("flags", ["--preset paper", "--steps 5", "--variant 1"])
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
    timed = baseline.equal_time(dict(pde="dr", loss="data", variant=1))
    assert timed == {"steps": 4 * config.steps, "rival_seconds": 8e-3 * config.steps}


def test_a_trial_scores_on_the_validation_functions_or_says_that_it_failed(monkeypatch):
    task = da.benchmark(da.configure(pde="poisson", train_functions=20), validation=True)
    monkeypatch.setattr(baseline, "rival", lambda pde, loss: (task, None))
    monkeypatch.setattr(baseline, "equal_time", lambda *_: {"steps": 5})
    flags = dict(pde="poisson", loss="data", variant=1, width=8, optimizer="adam")
    _, result = da.run(da.configure(**flags, steps=5), task=task)
    assert baseline.trial(flags) == {"steps": 5, "error_mean": result["error_mean"]}
    assert "not finite" in baseline.trial(flags | dict(learning_rate=2e9))["failure"]
