"""Files that a release saved open in every later one. Never write a fixture again."""

import json
import shutil
from pathlib import Path

import numpy as np
import own_data
import pytest
from helpers import decay, rewritten

import deeponet_attention as da
from deeponet_support import validation
from test_deeponet_attention import WAVES, distance, same_parameters

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4 = FOLDERS = [
    Path(__file__).parent / f"fixtures/format{n}" for n in (1, 2, 3, 4)
]
PREDICTIONS, PREDICTIONS_2, PREDICTIONS_3, PREDICTIONS_4 = ALL = [
    json.loads((folder / "predictions.json").read_bytes()) for folder in FOLDERS
]
SAVED = {
    f"{folder.name}/{name}": each
    for folder, predicted in zip(FOLDERS, ALL, strict=True)
    for name, each in predicted.items()
    if name != "own-problem"
}


def predictions(model):
    a = np.sin(np.arange(len(model.problem.sensors)) / 7)[None]
    return da.predict(model, a, np.array([[3, 30], [17, 8], [26, 19]]) / 31, extrapolate=True)[0]


def copied(name, folder):
    return shutil.copy(FORMAT_1.parent / f"{name}.npz", folder)


@pytest.fixture
def few_functions(monkeypatch):
    data_set = da.data_set
    monkeypatch.setattr(da, "data_set", lambda pde, k, n, solved=True: data_set(pde, k, 8, solved))


@pytest.mark.parametrize("name", SAVED)
def test_each_model_predicts_what_it_did_also_when_saved_again(name, tmp_path):
    model = da.load(FORMAT_1.parent / f"{name}.npz")
    assert distance(predictions(model), SAVED[name]["saved"]) < 1e-5
    da.save(model, tmp_path / "again.npz")
    assert np.array_equal(predictions(da.load(tmp_path / "again.npz")), predictions(model))


@pytest.mark.parametrize(
    "name", ["format1/variant1-adam", "format4/half-way-adam", "format4/half-way-muon"]
)
def test_a_half_finished_run_ends_where_it_would_have(name, tmp_path, few_functions):
    def another_optax(meta, arrays):
        return {k.replace("optimizer/1", "optimizer/7/renamed"): x for k, x in arrays.items()}

    path = rewritten(copied(name, tmp_path), tmp_path, another_optax)
    model, _ = da.run(da.load(path).config, checkpoint=path)
    assert distance(predictions(model), SAVED[name]["finished"]) < 1e-4
    assert distance(predictions(model), SAVED[name]["saved"]) > 5e-3


def test_a_deep_run_goes_on_and_trains_the_layers_that_it_was_given(tmp_path, few_functions):
    path = copied("format1/variant2-muon", tmp_path)
    before = da.load(path)
    after, _ = da.run(before.config, checkpoint=path)
    first, last = (model.params["cross"][1]["ffn"][1]["w"] for model in (before, after))
    assert not first.any() and last.all()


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
    shutil.copy(FORMAT_1 / "seed0.npz", tmp_path)
    saved = json.loads((FORMAT_1 / "result.json").read_text())
    monkeypatch.delattr(da, "train")
    config = da.load(tmp_path / "seed0.npz").config
    result = da.run_seeds(config, out=tmp_path)  # the result is missing, so it scores again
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
    with pytest.raises(ValueError, match="does not fit the code"):
        da.load(
            rewritten(path, tmp_path, lambda _, w: {k: w[k] for k in w if "cross/0/v" not in k})
        )


@pytest.mark.parametrize(
    "name",
    ["format2/variant1-before-the-finish", "format2/variant2-in-the-finish"]
    + ["format3/in-the-finish", "format4/before-the-finish", "format4/in-the-finish"],
)
def test_a_run_stopped_under_gauss_newton_goes_on_with_start(name, tmp_path, few_functions, capsys):
    path = Path(shutil.move(copied(name, tmp_path), tmp_path / "seed0.npz"))
    saved, content = da.load(path), path.read_bytes()
    assert "has trained for only" in capsys.readouterr().err
    assert da.main(["--out", str(tmp_path)]) == 2 and "--start" in capsys.readouterr().err
    flags = "--steps 2 --optimizer adam --learning-rate 1e-6 --train-functions 8 --start"
    assert da.main([*flags.split(), str(path), "--out", str(tmp_path / "on")]) == 0
    further = da.load(tmp_path / "on/seed0.npz")
    assert 0 < distance(predictions(further), predictions(saved)) < 1e-2
    assert path.read_bytes() == content


def test_format_4_of_ones_own_problem_predicts_and_resumes(tmp_path):
    task = decay(
        time=2.0, offset=300.0, constrain=lambda u, a, point: 300 + (u - 300) * (1 + point)
    )
    path, (a, x, _) = copied("format4/own-problem", tmp_path), task.test
    saved = da.load(path, task.problem)
    finished, _ = da.run(saved.config, task=task, checkpoint=path)
    for model, name in (saved, "saved"), (finished, "finished"):
        expected = np.subtract(PREDICTIONS_4["own-problem"][name], 300)
        assert distance(da.predict(model, a[0], x[::4]) - 300, expected) < 1e-4


def test_format_2_of_ones_own_problem_resumes_unless_its_code_was_edited(tmp_path):
    task = decay(constrain=lambda output, a, point: output * (1 + point))
    config = da.load(FORMAT_2 / "own-problem.npz", task.problem).config
    # Format 2 knows a task by its bytes, and the last bits of exp depend on the processor.
    name = {"pde": validation.adopted(config, task)[0].pde}
    path = rewritten(FORMAT_2 / "own-problem.npz", tmp_path, lambda m, _: m["config"].update(name))
    with pytest.raises(ValueError, match="edited: constrain"):
        da.run(config, task=decay(constrain=lambda output, a, point: output), checkpoint=path)
    model, _ = da.run(config, task=task, checkpoint=path)
    u = da.predict(model, task.test.inputs[:1], task.test.points[::4])[0]
    assert distance(u, PREDICTIONS_2["own-problem"]["finished"]) < 1e-4


def test_a_folder_of_format_2_is_reused_by_the_command_that_made_it(tmp_path, few_functions):
    for name in "seed0.npz", "result.json":
        shutil.copy(FORMAT_2 / name, tmp_path)
    model = da.load(tmp_path / "seed0.npz")
    assert distance(predictions(model), PREDICTIONS_2["seed0"]["saved"]) < 1e-5
    flags = "--pde poisson --variant 5 --boundary exact --optimizer adam --steps 6 --width 8"
    flags += " --layers 2 --heads 2 --functions 2 --points 8 --train-functions 8"
    flags += " --max-cycles 3 --learning-rate 0.005 --decay-power 2 --out"
    assert da.main([*flags.split(), str(tmp_path)]) == 0
    assert (tmp_path / "result.json").read_bytes() == (FORMAT_2 / "result.json").read_bytes()
    (tmp_path / "result.json").unlink()
    assert da.main([*flags.split(), str(tmp_path)]) == 0
    was, now = (json.loads((f / "result.json").read_bytes()) for f in (FORMAT_2, tmp_path))
    assert now["format"] == 5 and now["error_mean"] == pytest.approx(was["error_mean"], rel=1e-5)


def test_own_datas_folder_of_format_2_opens_and_trains_further_only_on_its_split(tmp_path, capsys):
    def command(rows, out, *flags):
        np.savez(tmp_path / "f.npz", inputs=a[rows], points=x, values=a[rows].cumsum(axis=1))
        small = ["--variant", "1", "--width", "8", "--layers", "2", "--steps", "4"]
        small += ["--optimizer", "muon", "--decay-power", "2", "--functions", "8", "--points", "48"]
        small += ["--heads", "4"]
        return own_data.main([str(tmp_path / "f.npz"), *small, "--out", str(out), *flags])

    a, x = np.random.default_rng(0).normal(size=(10, 6)), np.linspace(0, 1, 6)
    old = shutil.copytree(FORMAT_2 / "own-data", tmp_path / "old")
    assert command(slice(10), old) == 0
    was, now = (json.loads((f / "scores.json").read_bytes()) for f in (FORMAT_2 / "own-data", old))
    assert now["runs"][0]["error"] == pytest.approx(was["runs"][0]["error"], rel=1e-5)
    start = "--start", str(old / "seed0.npz")
    assert command(slice(10), tmp_path / "same", *start) == 0
    assert command(slice(9), tmp_path / "other", *start) == 2
    assert "does not record which functions" in capsys.readouterr().err
    second = "--start", str(tmp_path / "same/seed0.npz")
    assert command(slice(9), tmp_path / "other", *second) == 2
    assert "does not record which functions" in capsys.readouterr().err


@pytest.mark.parametrize("folder", [FORMAT_3, FORMAT_4], ids=["format 3", "format 4"])
def test_no_seed_joins_those_of_an_earlier_release(folder, tmp_path, few_functions):
    out = shutil.copytree(folder / "released", tmp_path / "out")
    with pytest.raises(ValueError, match="earlier release|upgraded"):
        da.run_seeds(da.load(out / "seed0.npz").config, [1], out)
    assert (out / "result.json").read_bytes() == (folder / "released/result.json").read_bytes()


def scales_task(name):
    """A row of parameters, or a ramp that format 3 took for one. No function rounds them."""
    x, r = np.arange(6.0)[:, None] / 5, 1 + np.arange(36.0).reshape(12, 3) * 7 % 37 / 37
    if name == "row":
        a, u = r * [1e11, 1e3, 1e-2], r[:, 1:2] / r[:, 2:] * x.T
    else:
        a = (1 + r[:, :1] / 10) * x.T
        u = a * a
    problem = da.Problem(x[: a.shape[1]], np.array([[0.0], [1.0]]), WAVES, WAVES)
    return da.Task(problem, da.Data(a[:9], x, u[:9]), da.Data(a[9:], x, u[9:]))


@pytest.mark.parametrize("version, name", [(1, "row"), (2, "row"), (3, "row"), (3, "ramp")])
def test_a_saved_run_goes_on_with_its_own_scales(version, name, tmp_path):
    folder, task = FORMAT_1.with_name(f"format{version}"), scales_task(name)
    expected = json.loads((folder / "own-scales.json").read_bytes())[name]
    path = shutil.copy(folder / f"{name}.npz", tmp_path / "seed0.npz")
    saved, (a, x, _) = da.load(path), task.test
    assert distance(da.predict(saved, a[:1], x)[0], expected["saved"]) < 1e-5
    da.run_seeds(saved.config, [0], tmp_path, task)
    finished = da.load(path)
    assert finished.a_scale == saved.a_scale
    assert distance(da.predict(finished, a[:1], x)[0], expected["finished"]) < 1e-4

    result = (tmp_path / "result.json").read_bytes()
    (tmp_path / "seed0.png").unlink()
    da.run_seeds(saved.config, [0], tmp_path, task)
    assert (tmp_path / "result.json").read_bytes() == result and (tmp_path / "seed0.png").exists()
    if version == 3:
        da.run_seeds(saved.config, [1], tmp_path, task)
        assert da.load(tmp_path / "seed1.npz").a_scale == saved.a_scale


def test_format_3_as_released_predicts_what_it_did_and_is_reused(tmp_path, few_functions):
    out = shutil.copytree(FORMAT_3 / "released", tmp_path / "out")
    model, was = da.load(out / "seed0.npz"), json.loads((out / "result.json").read_bytes())
    expected = json.loads((FORMAT_3 / "own-scales.json").read_bytes())["released"]["saved"]
    assert distance(predictions(model), expected) < 1e-5
    assert da.run_seeds(model.config, [0], out) == was


def test_an_unknown_history_stays_unknown():
    assert da.load(FORMAT_3 / "row.npz").training_range.whole_history
    assert not da.load(FORMAT_3 / "started-from-format-2.npz").training_range.whole_history
