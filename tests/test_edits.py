"""The main file is safe to edit, and a result belongs to the code that made it."""

import ast
import inspect
import json
import re
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, decay, quick

import deeponet_attention as da
import solvers
from deeponet_support import checkpoints, fingerprints
from deeponet_support.method import Method
from test_deeponet_attention import TINY, WAVES, distance, rng

MAIN = (ROOT / "deeponet_attention.py").read_text("utf-8")
EXERCISES = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/exercises.md").read_text("utf-8"), re.S)
README = (ROOT / "README.md").read_text("utf-8")
SHORT = dict(width=16, heads=2, layers=2, steps=400)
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


def replaced(*pairs):
    source = MAIN
    for old, new in pairs:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def test_the_support_package_never_imports_the_main_file():
    modules = [f"deeponet_support.{path.stem}" for path in ROOT.glob("deeponet_support/[a-z]*.py")]
    script = f"import sys, {', '.join(modules)}; print('deeponet_attention' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"False"


def test_the_package_takes_only_the_names_that_one_file_lists():
    taken, importers = set(), set()
    for path in ROOT.glob("deeponet_support/*.py"):
        text = path.read_text("utf-8")
        taken |= set(re.findall(r"\bmethod\.(\w+)", text))
        imports = [
            x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Import | ast.ImportFrom)
        ]
        importers |= {path.name for x in imports if "deeponet_attention" in ast.unparse(x)}
    assert taken <= Method.__annotations__.keys() and len(Method.__annotations__) <= 16
    assert importers == {"method.py"}


def smooth_task(module):
    x = da.unit_grid(12)
    a = rng().normal(size=(120, 3)) @ np.cos([[1], [3], [5]] * x.T)
    data = [module.Data(part, x, np.cumsum(part, axis=1) / 12) for part in (a[:100], a[100:])]
    return module.Task(module.Problem(x, [[0], [1]], WAVES, WAVES), *data)


def test_the_attention_that_we_teach_is_the_one_that_trains(monkeypatch):
    monkeypatch.setattr(da, "one_head", lambda q, k, v: 0 * q)
    _, result = da.run(da.configure(**SHORT, optimizer="adam"), task=smooth_task(da))
    assert result["error_mean"] > 0.5
    q = jnp.ones((2, 4))
    assert not da.attention(q, q, q, heads=2).any()


def test_exercise_a_bias_for_distance_is_learned_with_no_edit_to_the_optimiser(edited):
    module = edited(applied(EXERCISES[3]))
    task = smooth_task(module)
    model, result = module.run(module.configure(**SHORT | dict(steps=1500)), task=task)
    assert abs(model.params["decay"] - 1) > 0.01 and result["error_mean"] < 0.05
    a, x, u = task.test
    sensors = da.unit_grid(23)  # the readings in between are interpolated
    finer = [np.interp(sensors[:, 0], x[:, 0], each) for each in a]
    assert distance(module.predict(model, finer, x, sensors), u) < 0.1


README_EXERCISES = {  # its words, and the edit that they ask for
    "In `tokenise`, delete `+ gamma`": (" + gamma  # FFN", "  # FFN"),
    "In `one_head`, make the weights `jnp.exp(0 * scores)`": ("(scores - largest)", "(0 * scores)"),
    'In `init_block`, start with `"k": -w_q`': ('"k": w_q.copy()', '"k": -w_q'),
    'In `diffusion_reaction`, drop `"boundary"` from `conditions`': (', "boundary": boundary', ""),
}


@pytest.mark.parametrize("words", README_EXERCISES)
def test_the_readmes_exercises_apply_and_change_the_loss_that_trains(words, edited):
    def loss(module):
        config = module.configure(**TINY, loss="physics")
        pde, data = module.pde_for(config), module.data_set("dr", 0, 4, solved=False)
        loss = jax.jit(module.loss_for(config, pde, module.Scales()))
        return sum(loss(module.init_params(config, pde, 0), data, jax.random.key(0)).values())

    assert re.findall(r"^\d\. (In `.*?), and run", README, re.M) == list(README_EXERCISES)
    old, new = README_EXERCISES[words]
    assert old in inspect.getsource(getattr(da, words.split("`")[1]))
    assert abs(loss(edited(replaced((old, new)))) / loss(da) - 1) > 1e-3


def test_a_bug_in_an_edit_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(da, "read_out", lambda params, z: z[None] + jnp.ones(3))
    with pytest.raises(ValueError, match="broadcasting"):
        da.main(["--train-functions", "8", "--out", str(tmp_path)])


def test_exercise_another_viscosity(edited):
    module = edited(applied(EXERCISES[0]))
    config = module.configure(**SMALL, pde="burgers")
    inputs, _, values = module.benchmark(config).train
    assert np.allclose(values.reshape(8, 101, 101), solvers.solve_burgers(inputs[..., 0], 0.03))
    residual = module.pde_for(config).residual
    assert residual(lambda x: x[:1] ** 2, None, jnp.zeros(2)) == pytest.approx(-0.06)
    assert np.isfinite(module.run(config)[1]["error_mean"])


def test_exercise_another_encoding(edited):
    module = edited(applied(EXERCISES[1]))
    model, _ = module.run(module.configure(**TINY, max_cycles=4))
    assert model.problem.token_encoding == (("octaves", 4), ("waves", 1))


def test_exercise_a_fourth_pde(edited, tmp_path):
    module = edited(applied(EXERCISES[2]))
    flags = "--pde advection --variant 1 --loss physics --layers 3 --steps 1000 --out"
    assert module.main([*flags.split(), str(tmp_path), "--train-functions", "200"]) == 0
    assert json.loads((tmp_path / "result.json").read_bytes())["error_mean"] < 0.3
    assert module.load(tmp_path / "seed0.npz").problem.conditions.keys() == {"initial", "periodic"}


def test_exercise_a_sixth_variant(edited, tmp_path):
    module = edited(applied(EXERCISES[4]))
    flags = "--variant 6 --width 8 --layers 1 --steps 2 --train-functions 8 --optimizer adam --out"
    assert module.main([*flags.split(), str(tmp_path)]) == 0
    assert module.load(tmp_path / "seed0.npz").params.keys() > {"branch", "self", "cross"}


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
    ],
)
def test_a_config_is_checked_however_it_was_made(settings, cause):
    with pytest.raises(ValueError, match=cause):
        da.run(da.Config(**settings))


@pytest.mark.parametrize(
    "old, new, same",
    [
        ("import jax\n", "import jax  # a note\n\n", True),
        ('"""Affine layers on the last axis,', '"""Another docstring,', True),
        ("def first_run(steps: int = 2000)", "def first_run(steps: int = 200)", True),
        (
            "x: Array, activation: Callable = jax.nn.gelu) ->",
            "x: Array, activation=jnp.tanh) ->",
            False,
        ),
        ("gain=2)", "gain=3)", False),
        ("for layer in layers[:-1]", "for layer in layers[:-2]", False),
        ("0]), point[:1])", "0]), point[1:])", False),
        ('"""Each field is also a command-line flag.', '"""Another docstring.', True),
        ("REACTION = 0.01", "REACTION = 0.02", False),
        ("u**2 - f", "u**2 + f", False),
        ("done / 0.02", "done / 0.2", False),
        ("fold_in(key, state.step)", "fold_in(key, 0)", False),
        ("every: int = 20", "every: int = 50", False),
        ("    summed: bool = False  #", "    summed: bool = True  #", False),
        ("            after.append(new)\n", "        after.append(new)\n", False),
        (
            "        self.steps, self.optimizer = config.steps,",
            "        self.steps, self.optimizer = 9,",
            False,
        ),
    ],
)
def test_an_edit_changes_the_fingerprint_and_a_comment_does_not(old, new, same, edited):
    after = fingerprints.of_code(edited(replaced((old, new))).support.method)
    assert (after == fingerprints.of_code(da.support.method)) == same


@pytest.mark.parametrize(
    "module, name, value",
    [
        (da, "VISCOSITY", 0.02),
        (da, "one_head", lambda q, k, v: q),
        (da, "warm_up_and_decay", lambda *_: lambda step: 1e-3),
        (solvers, "TOLERANCE", 1e-2),
        (solvers, "_etdrk4", None),
    ],
)
def test_so_does_an_edit_in_a_notebook(module, name, value, monkeypatch):
    before = fingerprints.of_code(da.support.method)
    monkeypatch.setattr(module, name, value)
    assert fingerprints.of_code(da.support.method) != before
    monkeypatch.undo()
    assert fingerprints.of_code(da.support.method) == before


def test_after_an_edit_nothing_is_reused_merged_resumed_or_loaded(tmp_path, monkeypatch):
    da.run_seeds(quick(), [0], tmp_path, decay())
    monkeypatch.setattr(da, "trunk", lambda layers, x, *_: da.mlp(layers, x))
    with pytest.raises(ValueError, match="no longer predicts"):
        da.load(tmp_path / "seed0.npz")
    with pytest.raises(ValueError, match="been edited"):
        da.run(quick(), task=decay(), checkpoint=tmp_path / "seed0.npz")
    (tmp_path / "seed0.npz").unlink()
    with pytest.raises(ValueError, match="been edited"):
        da.run_seeds(quick(), [1], tmp_path, decay())


def test_an_edit_that_leaves_the_model_alone_still_reuses_and_merges_nothing(tmp_path, edited):
    da.run_seeds(quick(), [0], tmp_path, decay())
    module = edited(replaced(("done / 0.02", "done / 0.03")))
    config = module.load(tmp_path / "seed0.npz").config
    for seed, lost in (0, "seed0.png"), (1, "seed0.png"), (0, "result.json"):
        (tmp_path / lost).unlink(missing_ok=True)
        with pytest.raises(ValueError, match="has since been edited"):
            module.run_seeds(config, [seed], tmp_path, decay())


def test_a_stopped_run_does_not_go_on_under_other_physics(tmp_path, monkeypatch):
    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    def residual(u, a, x):  # so narrow that no sample of points would notice it
        return u(x) - source[0] * (jnp.abs(x - 0.5) < 1e-6)

    source, save = [1.0], checkpoints.save
    monkeypatch.setattr(checkpoints, "save", save_and_stop)
    arguments = quick(loss="physics"), 0, decay(residual=residual), tmp_path / "seed0.npz", 2
    with pytest.raises(KeyboardInterrupt):
        da.run(*arguments)
    source[0] = 2.0
    with pytest.raises(ValueError, match="edited.*--start"):
        da.run(*arguments)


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
