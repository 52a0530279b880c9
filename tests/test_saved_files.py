"""Files that a release saved open in every later one. Never write a fixture again."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import deeponet_attention as da
import solvers
from test_deeponet_attention import WAVES, distance, same_parameters

FORMAT_1 = Path(__file__).parent / "fixtures/format1"
PREDICTIONS = json.loads((FORMAT_1 / "predictions.json").read_bytes())


def predictions(model):
    a = np.sin(np.arange(len(model.problem.sensors)) / 7)[None]
    return da.predict(model, a, np.array([[3, 30], [17, 8], [26, 19]]) / 31)[0]


def rewritten(path, folder, change):
    arrays = dict(np.load(path))
    meta = json.loads(arrays.pop("meta").item())
    arrays = change(meta, arrays) or arrays
    np.savez(folder / "changed.npz", meta=json.dumps(meta), **arrays)
    return folder / "changed.npz"


@pytest.fixture
def few_functions(monkeypatch):
    data_set = solvers.data_set
    monkeypatch.setattr(da, "benchmark", da.benchmark.__wrapped__)
    monkeypatch.setattr(solvers, "data_set", lambda pde, k, n, *rest: data_set(pde, k, 8, *rest))


@pytest.mark.parametrize("name", [name for name in PREDICTIONS if "saved" in PREDICTIONS[name]])
def test_each_variant_predicts_what_it_did(name):
    model = da.load(FORMAT_1 / f"{name}.npz")
    assert distance(predictions(model), PREDICTIONS[name]["saved"]) < 1e-5


@pytest.mark.parametrize("name", ["variant1-adam", "variant2-muon"])
def test_a_half_finished_run_ends_where_it_would_have(name, tmp_path, few_functions):
    def another_optax(meta, arrays):
        return {k.replace("optimizer/1", "optimizer/7/renamed"): x for k, x in arrays.items()}

    path = rewritten(FORMAT_1 / f"{name}.npz", tmp_path, another_optax)
    model, _ = da.run(da.load(path).config, checkpoint=path)
    assert distance(predictions(model), PREDICTIONS[name]["finished"]) < 1e-4
    assert distance(predictions(model), PREDICTIONS[name]["saved"]) > 1e-2


def test_a_half_finished_run_of_ones_own_problem_does_too(tmp_path):
    def residual(u, a, point):
        return da.derivatives(u, point)[1][0] - a[0]

    x, a = 2 * da.unit_grid(5), np.arange(20.0).reshape(4, 5) / 8
    physics = dict(residual=residual, conditions={"start": lambda u, a, point: u(0 * point)})
    problem = da.Problem(x / 2, x[::4], WAVES, WAVES, **physics)
    task = da.Task(problem, da.Data(a), da.Data(a, x, a[:, :1] * x.T))
    path = shutil.copy(FORMAT_1 / "own-problem.npz", tmp_path)
    model, _ = da.run(da.load(path).config, task=task, checkpoint=path)
    assert distance(da.predict(model, a[:1], x)[0], PREDICTIONS["own-problem"]["finished"]) < 1e-4


def test_a_finished_folder_opens_whole_and_compiles_no_training(tmp_path, capsys, monkeypatch):
    for name in "seed0.npz", "result.json":
        shutil.copy(FORMAT_1 / name, tmp_path)
    saved = json.loads((tmp_path / "result.json").read_text())
    monkeypatch.delattr(da, "descend_and_finish")
    config = da.load(tmp_path / "seed0.npz").config
    result = da.run_seeds(config, out=tmp_path)  # the figure is missing, so it scores again
    assert "resuming from step 6 of 6" in capsys.readouterr().out
    assert np.allclose(result["runs"][0]["errors"], saved["runs"][0]["errors"], rtol=1e-4)
    assert result["compile_seconds"] == saved["compile_seconds"]


def test_a_missing_setting_takes_its_default_and_an_unknown_one_is_named(tmp_path):
    path = FORMAT_1 / "variant2-muon.npz"

    def without_optimizer(meta, arrays):
        del meta["config"]["optimizer"]

    older = da.load(rewritten(path, tmp_path, without_optimizer))
    assert older.config == da.load(path).config and same_parameters(older, da.load(path))
    with pytest.raises(ValueError, match="newer release"):
        da.load(rewritten(path, tmp_path, lambda meta, _: meta["config"].update(colour=1)))
    with pytest.raises(ValueError, match="no state/model/params/.* of shape"):
        da.load(rewritten(path, tmp_path, lambda meta, _: meta["config"].update(width=16)))


def test_settings_keep_the_order_in_which_they_were_released():
    saved = json.loads((FORMAT_1 / "result.json").read_bytes())["config"]
    assert [f.name for f in fields(da.Config)][: len(saved)] == list(saved)
