"""The examples, and every snippet in docs/usage.md."""

import json
import re
import shlex
from pathlib import Path

import cole_hopf
import look_inside
import numpy as np
import own_data
import own_pde
import pytest

import deeponet_attention as da
import solvers

ROOT = Path(__file__).parents[1]
SMALL = ["--width", "16", "--layers", "2", "--points", "16", "--steps", "3000"]


def test_burgers_solution_is_one_head_whose_keys_need_a_running_integral():
    with_integral, without = cole_hopf.errors(2)
    assert with_integral < 1e-6 and without > 0.05


def two_channels(seed=0):
    """Two input functions on a line; two outputs at each function's own points in a plane."""
    rng = np.random.default_rng(seed)
    weights, points = rng.normal(size=(60, 1, 2)), rng.random((60, 30, 2))
    return weights * np.linspace(1, 2, 5)[:, None], points, weights * points[..., ::-1]


def train(folder, inputs, points, values, *flags):
    folder.mkdir(exist_ok=True)
    np.savez(folder / "data.npz", inputs=inputs, points=points, values=values)
    return own_data.main([str(folder / "data.npz"), "--out", str(folder / "out"), *SMALL, *flags])


def test_units_do_not_matter_and_a_saved_model_predicts_the_same(tmp_path, capsys):
    a, x, u = two_channels()
    assert train(tmp_path / "clean", a, x, u) == 0
    printed = capsys.readouterr().out
    assert "48 to train, 12 held out" in printed and "evenly spaced on a line" in printed
    awkward = a * [1e4, 1e-3] + 3e5, x * [1e-3, 50] - 7e4, u * [1e4, 1] + [0, 3e5]
    assert train(tmp_path / "awkward", *awkward) == 0

    clean, scaled = (
        json.loads((tmp_path / name / "out/scores.json").read_text())["runs"][0]
        for name in ("clean", "awkward")
    )
    assert max(clean["centred"]) < 0.15
    assert scaled["centred"] == pytest.approx(clean["centred"], rel=0.3)
    assert scaled["error"][1] < 1e-5  # the offset flatters it

    out = tmp_path / "awkward/out"
    saved = np.load(out / "predictions0.npz")
    np.savez(tmp_path / "new.npz", inputs=saved["inputs"], points=saved["points"])
    command = [str(tmp_path / "new.npz"), "--predict", str(out / "seed0.npz"), "--out", str(out)]
    assert own_data.main(command) == 0
    assert np.array_equal(np.load(out / "predictions.npz")["predictions"], saved["predictions"])

    capsys.readouterr()
    assert own_data.main(command) == 2
    assert train(tmp_path / "clean", a, x, -u) == 2  # other data, the same folder
    assert train(tmp_path / "bad", a, x, u * np.nan) == 2
    causes = "exists", "another run", "NaN"
    lines = capsys.readouterr().err.splitlines()
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))


def test_the_split_holds_out_whole_functions():
    functions = own_data.Functions(*two_channels())
    first, second = own_data.split(functions, 0.25)
    assert (len(first.inputs), len(second.inputs)) == (45, 15)
    assert {*first.inputs[:, 0, 0], *second.inputs[:, 0, 0]} == {*functions.inputs[:, 0, 0]}
    assert np.array_equal(second.values, second.inputs[:, :1] * second.points[..., ::-1])


def test_own_pde_learns_with_its_boundary_built_in(tmp_path):
    config = da.configure(loss="physics", variant=1, points=64, learning_rate=1e-2, steps=1500)
    task, path = own_pde.make_task(own_pde.BUILT_IN), tmp_path / "heat.npz"
    model, result = da.run(config, task=task, checkpoint=path)
    assert result["error_mean"] < 0.05
    ends, a = [[0, 0.1], [2, 0.4]], task.test.inputs
    assert np.abs(da.predict(model, a, ends)).max() < 1e-6

    with pytest.raises(ValueError, match="constrain"):
        da.load(path)
    with pytest.raises(ValueError, match="another problem"):
        da.load(path, own_pde.PENALISED)
    residual = look_inside.pde_residual(da.load(path, own_pde.BUILT_IN), a, task.test.points)
    assert np.sqrt(np.mean(residual**2)) < 0.1


def test_every_snippet_in_the_usage_page_runs(tmp_path, monkeypatch, capsys):
    """In order, in one folder, as a reader would; only with smaller and shorter runs."""
    configure = da.configure
    small = dict(steps=3, width=8, layers=1, train_functions=4, optimizer="adam")
    monkeypatch.setattr(da, "configure", lambda **settings: configure(**settings | small))
    data_set = solvers.data_set
    monkeypatch.setattr(
        solvers,
        "data_set",
        lambda pde, stream, count, solved=True: data_set(pde, stream, min(count, 4), solved),
    )
    monkeypatch.chdir(tmp_path)
    programs = {"deeponet_attention.py": da.main, "examples/own_data.py": own_data.main}
    programs["examples/own_pde.py"] = lambda _: own_pde.main()
    names = {}
    snippets = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/usage.md").read_text("utf-8"), re.S)
    assert {language for language, _ in snippets} == {"python", "sh", "csv"}
    for language, text in snippets:
        if language == "python":
            exec(text, names)
        elif language == "csv":
            Path("tables").mkdir(exist_ok=True)
            Path(f"tables/{'inputs' if 'input' in text else 'values'}.csv").write_text(text)
        else:
            for _, program, *flags in map(shlex.split, text.splitlines()):
                assert not programs[program](flags), flags
    table = re.findall(r"^ +(\d) +0 +2 ", capsys.readouterr().out, re.M)
    assert table == ["1", "2"]  # the comparison: two variants, each with two seeds
