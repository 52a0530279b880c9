"""The main file is safe to edit, and a result belongs to the code that made it."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from test_own_problems import decay, quick

import deeponet_attention as da
import solvers
from deeponet_support import checkpoints, fingerprints
from test_deeponet_attention import ROOT, TINY

MAIN = (ROOT / "deeponet_attention.py").read_text("utf-8")
EXERCISES = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/exercises.md").read_text("utf-8"), re.S)
SMALL = TINY | dict(variant=1, layers=1)


def applied(diff):
    """The main file, after a diff whose hunks are parted by `@@` lines."""
    source = MAIN
    for hunk in re.split(r"^@@.*\n", diff, flags=re.M)[1:]:
        lines = hunk.splitlines()
        old, new = ("\n".join(x[1:] for x in lines if x[:1] != other) for other in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


@pytest.fixture
def edited(monkeypatch):
    def module_of(source):
        module = type(sys)("edited")
        module.__file__ = da.__file__
        monkeypatch.setitem(sys.modules, "edited", module)
        exec(compile(source, "edited", "exec"), vars(module))
        return module

    return module_of


def test_cut_at_its_banner_the_file_trains_with_only_the_solvers(tmp_path):
    (tmp_path / "tutorial.py").write_text(MAIN[: MAIN.index("# The tutorial ends")], "utf-8")
    shutil.copy(ROOT / "solvers.py", tmp_path)
    script = "import sys; sys.modules['deeponet_support'] = None"
    script += "; import tutorial; print(tutorial.first_run(1000))"
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) < 0.12


def test_the_support_package_never_imports_the_main_file():
    for path in (ROOT / "deeponet_support").glob("*.py"):
        assert not re.search(r"(import|from) deeponet_attention\b", path.read_text("utf-8"))


def test_exercise_another_viscosity(edited):
    module = edited(applied(EXERCISES[0]))
    config = module.configure(**SMALL, pde="burgers")
    inputs, _, values = module.benchmark(config).train
    assert np.allclose(values.reshape(8, 101, 101), solvers.solve_burgers(inputs[..., 0], 0.03))
    residual = module.problem_for(config).residual
    assert residual(lambda x: x[:1] ** 2, None, jnp.zeros(2)) == pytest.approx(-0.06)
    assert np.isfinite(module.run(config)[1]["error_mean"])


def test_exercise_another_encoding(edited):
    module = edited(applied(EXERCISES[1]))
    for pde in module.BENCHMARKS:
        problem = module.problem_for(module.configure(pde=pde, encoding="octaves", max_cycles=4))
        assert problem.token_encoding[0] == problem.query_encoding[0] == ("octaves", 4)
    model, _ = module.run(module.configure(**TINY, encoding="octaves"))
    assert model.problem.query_encoding[0][0] == "octaves"


def test_exercise_a_fourth_pde_whose_terms_are_unit_free(edited, tmp_path):
    module = edited(applied(EXERCISES[2]))
    flags = "--pde advection --variant 1 --loss physics --optimizer muon --steps 1500 --out"
    assert module.main([*flags.split(), str(tmp_path), "--train-functions", "200"]) == 0
    assert json.loads((tmp_path / "result.json").read_bytes())["error_mean"] < 0.3
    units = dict(checkpoints.read(tmp_path / "seed0.npz", module.Config).units)
    assert units.keys() == {"residual", "initial", "periodic"} and units["residual"] != (1,)
    assert module.configure(pde="advection").steps == module.Config().steps


@pytest.mark.parametrize("row", [(0, 0, 0, 0), (1, 0, 1, 0), (1, 0, 0, 1)])
def test_an_impossible_variant_is_an_error(row, monkeypatch):
    monkeypatch.setitem(da.VARIANTS, 5, da.Parts(*row))
    with pytest.raises(ValueError, match="needs tokens"):
        da.run(da.configure(variant=5))


@pytest.mark.parametrize(
    "settings, cause",
    [
        (dict(optimizer="Adam"), "must be one of"),
        (dict(encoding="mine"), "must be one of"),
        (dict(preset="paper"), "use configure"),
        (dict(pde="heat"), "none of"),
        (dict(steps=0), "--steps"),
        (dict(heads=3), "must divide"),
        (dict(optimizer="muon", damping=1.0), "does nothing"),
    ],
)
def test_a_config_is_checked_however_it_was_made(settings, cause):
    with pytest.raises(ValueError, match=cause):
        da.run(da.Config(**settings))


@cache
def fingerprint(source):
    module = type(sys)("edited")
    sys.modules["edited"] = module
    exec(compile(source, "edited", "exec"), vars(module))
    finished = dict(optimizer="gauss-newton", finish_share=0.5)
    config = module.configure(**SMALL | finished | dict(layers=2, loss="both"))
    return module.plan(config, None, None).fingerprint


@pytest.mark.parametrize(
    "old, new, part",
    [
        ("import jax\n", "import jax  # a note\n", None),
        ("jax.nn.gelu(", "jnp.tanh(", "network"),
        ("gain=2)", "gain=3)", "initial values"),
        ("REACTION = 0.01", "REACTION = 0.02", "data"),
        ("u**2 - f", "u**2 + f", "residual term"),
        ("done / 0.02", "done / 0.2", "optimiser"),
        ("config.finish_rate * ", "0.1 * config.finish_rate * ", "finish"),
    ],
)
def test_an_edit_changes_the_fingerprint_and_a_comment_does_not(old, new, part):
    assert MAIN.count(old) == 1
    changed = fingerprints.differences(fingerprint(MAIN), fingerprint(MAIN.replace(old, new)))
    assert part in changed if part else not changed


def test_after_an_edit_nothing_is_reused_merged_resumed_or_loaded(tmp_path, monkeypatch):
    da.run_seeds(quick(), [0], tmp_path, decay())
    monkeypatch.setattr(da, "trunk", lambda layers, x: da.mlp(layers, x))
    with pytest.raises(ValueError, match="no longer predicts"):
        da.load(tmp_path / "seed0.npz")
    with pytest.raises(ValueError, match="edited: .*network"):
        da.run(quick(), task=decay(), checkpoint=tmp_path / "seed0.npz")
    (tmp_path / "seed0.npz").unlink()
    with pytest.raises(ValueError, match="edited: .*network"):
        da.run_seeds(quick(), [1], tmp_path, decay())


def test_a_model_is_not_loaded_under_another_constrain(tmp_path):
    task = decay(constrain=lambda output, a, point: point * output)
    da.run(quick(), task=task, checkpoint=tmp_path / "model.npz")
    other = replace(task.problem, constrain=lambda output, a, point: point**2 * output)
    with pytest.raises(ValueError, match="no longer predicts"):
        da.load(tmp_path / "model.npz", other)


def test_each_run_uses_the_code_and_the_data_as_they_now_are(monkeypatch):
    rate = [1.0]
    task = decay(residual=lambda u, a, x: rate[0] * u(x), conditions={}, unit_free=False)
    first = da.run(quick(loss="physics"), task=task)[1]["history"]["residual"][0]
    rate[0] = 3.0
    second = da.run(quick(loss="physics"), task=task)[1]["history"]["residual"][0]
    assert second == pytest.approx(9 * first)

    config = da.configure(**SMALL, pde="poisson")
    before = da.benchmark(config).train.values
    monkeypatch.setattr(da, "CONDUCTIVITY", 0.02)
    assert np.allclose(da.benchmark(config).train.values, before / 2)
