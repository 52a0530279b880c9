"""The examples, and every snippet in the docs."""

import json
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import cole_hopf
import gauss_newton
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import own_data
import own_pde
import pytest

import deeponet_attention as da
from deeponet_support import problems
from test_deeponet_attention import same_parameters

ROOT = Path(__file__).parents[1]
SMALL = ["--width", "16", "--layers", "2", "--points", "16", "--steps", "1500"]
SMALL += ["--optimizer", "adam", "--learning-rate", "0.01", "--heads", "2"]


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
    assert re.search(r"mean solution +1 +\S+ +\S+ +\S+\n", printed) and "no network" not in printed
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


def test_the_defaults_suit_a_history_and_flags_undo_them(tmp_path):
    def trained(name, *flags):
        command = [str(tmp_path / "data.npz"), "--steps", "1", "--out", str(tmp_path / name)]
        assert own_data.main([*command, "--variant", "1", *flags]) == 0
        model = da.load(tmp_path / name / "seed0.npz")
        return model.config.placement, model.config.heads, model.problem.token_encoding

    a, x, u = two_channels()
    np.savez(tmp_path / "data.npz", inputs=np.tile(a, (1, 20, 1)), points=x, values=u)
    assert trained("new") == ("both", da.Config.heads, [["waves", 8]])
    released = trained("old", "--placement", "after", "--heads", "2", "--sensor-cycles", "0")
    assert released == ("after", 2, [["waves", 3], ["waves", 3]])
    assert trained("further", "--start", str(tmp_path / "old/seed0.npz")) == released
    tokens, query = own_data.encodings(da.configure(), da.unit_grid(24, 24), 2, None)
    assert tokens == query


def test_the_split_holds_out_whole_functions():
    functions = own_data.Functions(*two_channels())
    first, second = own_data.split(functions, 0.25)
    assert (len(first.inputs), len(second.inputs)) == (45, 15)
    assert {*first.inputs[:, 0, 0], *second.inputs[:, 0, 0]} == {*functions.inputs[:, 0, 0]}
    assert np.array_equal(second.values, second.inputs[:, :1] * second.points[..., ::-1])


def test_copies_fall_on_one_side_of_the_split():
    twice = own_data.Functions(*(np.concatenate([x, x.astype(np.float32)]) for x in two_channels()))
    first, second = own_data.split(twice, 0.25)
    assert (len(first.inputs), len(second.inputs)) == (90, 30)
    assert np.abs(first.inputs[:, None] - second.inputs).max(axis=(2, 3)).min() > 1e-3


def test_training_further_holds_out_only_what_the_model_never_saw(tmp_path, capsys):
    a, x, u = two_channels()
    brief, first = ["--steps", "2", "--variant", "1"], tmp_path / "first/out"
    assert train(first.parent, a[:50], x[:50], u[:50], *brief) == 0
    assert train(tmp_path / "more", a, x, u, *brief, "--start", str(first / "seed0.npz")) == 0
    unseen = {*a[50:, 0, 0], *np.load(first / "predictions0.npz")["inputs"][:, 0, 0]}
    held = np.load(tmp_path / "more/out/predictions0.npz")["inputs"][:, 0, 0]
    assert len(held) == 12 and {*held} <= unseen

    predict = [str(first.parent / "data.npz"), "--predict", str(first / "seed0.npz"), "--out"]
    assert own_data.main([*predict, str(tmp_path / "new"), "--steps", "5"]) == 2
    assert own_data.main([*predict, str(tmp_path / "new")]) == 0
    said = capsys.readouterr().err
    assert "--steps does nothing" in said and "40 of these 50 functions were trained on" in said
    np.savez(first.parent / "data.npz", inputs=a, points=1000 * x)
    assert own_data.main([*predict, str(tmp_path / "far")]) == 2
    assert own_data.main([*predict, str(tmp_path / "far"), "--extrapolate"]) == 0


def test_other_sensors_are_scored_but_training_functions_are_not(tmp_path, capsys):
    def file(name, m, seed=0, decimals=16, every=1):
        x = np.linspace(0, 1, m)
        c = np.random.default_rng(seed).normal(size=(30, 2))
        a, u = (c @ np.cos(np.outer([1, 3], where)) for where in (x, np.linspace(0, 1, 5)))
        sensors = x.round(decimals)[::every]
        np.savez(
            tmp_path / name, inputs=a[:, ::every], sensors=sensors, points=da.unit_grid(5), values=u
        )
        return str(tmp_path / name)

    command = [file("a.npz", 31), *SMALL, "--steps", "2", "--test", file("b.npz", 61, seed=1)]
    assert own_data.main([*command, "--variant", "1", "--out", str(tmp_path / "one")]) == 2
    assert own_data.main([*command, "--out", str(tmp_path)]) == 0
    assert np.load(tmp_path / "predictions0.npz")["inputs"].shape == (30, 61, 1)
    for i, (new, said) in enumerate([
        (file("rounded.npz", 31, decimals=4), "30 of these 30 functions were trained on"),
        (file("finer.npz", 61), "30 of these 30 functions were trained on"),
        (file("subset.npz", 31, every=2), "no test error"),
    ]):  # fmt: skip
        flags = "--predict", str(tmp_path / "seed0.npz"), "--out", str(tmp_path / str(i))
        assert own_data.main([new, *flags]) == 0 and said in capsys.readouterr().err


def test_a_file_is_held_out_for_a_whole_word_of_its_name():
    names = "a_test.npz", "TEST2.mat", "myTestSet.npz", "latest.npz", "contest_train.npz"
    assert [own_data.named_test(Path(name)) for name in names] == [True] * 3 + [False] * 2


def test_the_users_files_survive_and_ours_are_made_again(tmp_path):
    brief, out = ["--steps", "2", "--variant", "1"], tmp_path / "out"
    out.mkdir()
    for name in "scores.json", "predictions0.npz":
        (out / name).write_text('{"mine": 1}')
        assert train(tmp_path, *two_channels(), *brief) == 2
        assert (out / name).read_text() == '{"mine": 1}'
        (out / name).unlink()
    assert train(tmp_path, *two_channels(), *brief) == 0
    whole = (out / "scores.json").read_bytes()
    for name in "scores.json", "predictions0.npz":
        (out / name).write_bytes((out / name).read_bytes()[:40])
    assert train(tmp_path, *two_channels(), *brief) == 0
    assert (out / "scores.json").read_bytes() == whole
    assert len(np.load(out / "predictions0.npz")["predictions"]) == 12


def test_columns_are_matched_by_name_and_a_linear_map_needs_no_network(tmp_path, capsys):
    def tables(name, header, sensors=(0, 0.5, 1)):
        (tmp_path / name).mkdir()
        a = np.random.default_rng(0).normal(size=12)
        rows = [f"{i},{x},{a[i] * x}" for i in range(12) for x in sensors]
        (tmp_path / name / "inputs.csv").write_text("\n".join([header, *rows]))
        (tmp_path / name / "values.csv").write_text("\n".join(["function,x,value", *rows]))
        return str(tmp_path / name)

    known, out = tables("known", "function,x (m),input_load"), ["--out", str(tmp_path / "out")]
    assert own_data.main([known, *SMALL, "--steps", "2", *out]) == 0
    assert "no network beat the row 'least squares'" in capsys.readouterr().out
    predict = ["--predict", str(tmp_path / "out/seed0.npz"), *out]
    for name, header, cause in [
        ("renamed", "function,x,input_heat", ": rename"),
        ("timed", "function,t,input_load", ": rename"),
        ("shrunk", "function,x (mm),input_load", "convert"),
    ]:
        other = tables(name, header)
        assert (
            own_data.main([known, "--test", other, *out]) == own_data.main([other, *predict]) == 2
        )
        assert capsys.readouterr().err.count(cause) == 2
    assert (
        own_data.main([tables("finer", "function,x,input_load", (0, 0.2, 0.7, 1)), *predict]) == 0
    )
    assert "4 sensors are at other positions" in capsys.readouterr().out


def test_own_pde_states_the_wave_equation_and_builds_its_ends_in(tmp_path):
    task, path = own_pde.make_task(), tmp_path / "string.npz"
    a = task.test.inputs[0]
    k = np.pi / own_pde.LENGTH * np.arange(1, 4)
    heights = np.linalg.lstsq(np.sin(own_pde.SENSORS * k), a[:, 0])[0]

    def exact(point):
        return (heights * jnp.sin(k * point[0]) @ jnp.cos(k * a[0, 1] * point[1]))[None]

    assert np.allclose(jax.vmap(exact)(task.test.points)[:, 0], task.test.values[0], atol=1e-8)
    physics = task.problem.residual, task.problem.conditions, task.test.points[::20], 20
    terms = jax.jit(lambda a: da.physics_mismatches(exact, a, *physics))(a)
    sizes = problems.typical_sizes(task.problem, task.test.inputs, physics=True)
    assert sizes.keys() > terms.keys()
    for name, size in sizes.items():
        assert name == "constrain" or np.abs(terms[name]).max() < 1e-4 * size[0]

    config = da.configure(loss="physics", variant=1, width=8, layers=1, optimizer="adam", steps=2)
    model, _ = da.run(config, task=task, checkpoint=path)
    assert np.abs(da.predict(model, a[None], [[0, 1e-3], [own_pde.LENGTH, 0]])).max() < 1e-8
    with pytest.raises(ValueError, match="constrain"):
        da.load(path)
    with pytest.raises(ValueError, match="constrain"):
        da.load(path, replace(task.problem, constrain=None))
    assert same_parameters(da.load(path, task.problem), model)


@pytest.fixture
def small_runs(monkeypatch):
    configure = da.configure
    small = dict(steps=3, width=8, heads=1, layers=1, optimizer="adam")

    def smaller(**settings):
        if "train_functions" in settings:
            settings["train_functions"] = 20  # as many as `fewer` makes
        return configure(**settings | small)

    monkeypatch.setattr(da, "configure", smaller)
    data_set = da.data_set

    def fewer(pde, stream, count, solved=True):
        return data_set(pde, stream, min(count, 20), solved)

    monkeypatch.setattr(da, "data_set", fewer)


def test_every_cell_of_the_tour_runs_and_was_saved_with_its_outputs(small_runs, monkeypatch):
    path = ROOT / "examples/tour.ipynb"
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert path.stat().st_size < 500_000
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    kinds = {output["output_type"] for cell in cells for output in cell["outputs"]}
    assert "display_data" in kinds and "error" not in kinds

    monkeypatch.chdir(path.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", plt.close)
    names, one_head = {}, da.one_head
    for cell in cells:
        exec("".join(cell["source"]), names)
    assert np.allclose(names["by_hand"], da.one_head(names["q"], names["k"], names["v"]))
    assert da.one_head is one_head and names["mine"].head is names["sigmoid_head"]


def test_every_snippet_in_the_manual_runs(small_runs, tmp_path, monkeypatch, capsys):
    """In order, in one folder, as a reader would; only with smaller and shorter runs."""
    monkeypatch.chdir(tmp_path)
    programs = {"deeponet_attention.py": da.main, "examples/own_data.py": own_data.main}
    programs["examples/gauss_newton.py"] = lambda words: gauss_newton.main([*words, "--steps", "2"])
    programs["examples/own_pde.py"] = lambda _: own_pde.main()
    names = {}
    page = (ROOT / "docs/usage.md").read_text("utf-8").partition("## Copy a piece")[0]
    page += "".join((ROOT / f"docs/own-{name}.md").read_text("utf-8") for name in ("data", "pde"))
    snippets = re.findall(r"```(\w+)\n(.*?)```", page, re.S)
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
