"""The main file is safe to edit, and a result belongs to the code that made it."""

import inspect
import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_own_problems import decay, quick

import deeponet_attention as da
import solvers
from deeponet_support import checkpoints, fingerprints, jobs
from test_deeponet_attention import ROOT, TINY, WAVES, distance, rng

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


def smooth_task(module):
    x = da.unit_grid(12)
    a = rng().normal(size=(120, 3)) @ np.cos([[1], [3], [5]] * x.T)
    data = [module.Data(part, x, np.cumsum(part, axis=1) / 12) for part in (a[:100], a[100:])]
    return module.Task(module.Problem(x, [[0], [1]], WAVES, WAVES), *data)


def test_the_attention_that_we_teach_is_the_one_that_trains(monkeypatch):
    monkeypatch.setattr(da, "one_head", lambda q, k, v: 0 * q)
    _, result = da.run(da.configure(**SHORT, optimizer="muon"), task=smooth_task(da))
    assert result["error_mean"] > 0.5
    q = jnp.ones((2, 4))
    assert not da.attention(q, q, q, heads=2).any()


def test_exercise_a_bias_for_distance_is_learned_with_no_edit_to_the_finish(edited):
    module = edited(applied(EXERCISES[3]))
    config = module.configure(**SHORT, finish_share=0.5, finish_functions=32)
    job = jobs.plan(module, config, smooth_task(module))
    loop = module.train(module.first_state(job.model), job.data, jax.random.key(0))
    states = {step: state for step, state, _ in loop}
    before, after = (states[step].model.params["decay"] for step in (200, 400))
    assert 1 != before != after and states[400].optimizer.gain > 10
    assert not states[400].optimizer.given_up
    a, x, u = job.test
    sensors = da.unit_grid(23)  # the readings in between are interpolated
    finer = [np.interp(sensors[:, 0], x[:, 0], each) for each in a[..., 0]]
    assert distance(module.predict(states[400].model, finer, x, sensors), u[..., 0]) < 0.1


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
        problem, data = module.problem_for(config), module.data_set("dr", 0, 4, solved=False)
        params = module.init_params(jax.random.key(0), config, problem)
        model = module.new_model(params, config, problem, data)
        data = module.standardised(model, data)
        return jax.jit(module.batch_loss)(model, data, jax.random.key(0))[0]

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
    units = dict(checkpoints.read(tmp_path / "seed0.npz", module.Config).meta["units"])
    assert units.keys() == {"residual", "initial", "periodic"} and units["residual"] != [1]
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
    return jobs.plan(module, config).fingerprint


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


@pytest.mark.parametrize(
    "old, new, same",
    [
        ("import jax\n", "import jax  # a note\n\n", True),
        ('"""Variant 1, whole."""', "'Another docstring.'", True),
        ("fold_in(key, step)  #", "fold_in(key, 0)  #", False),
        ("loss < 4 * lowest", "loss < 5 * lowest", False),
        ("learning_rate / 3", "learning_rate * 3", False),
        ("        step = stop\n", "    step = stop\n", False),
    ],
)
def test_any_edit_to_the_code_changes_its_syntax(old, new, same, tmp_path, monkeypatch):
    before = fingerprints.syntax(da)
    (tmp_path / "mine.py").write_text(replaced((old, new)), "utf-8")
    monkeypatch.setattr(da, "__file__", tmp_path / "mine.py")
    assert (fingerprints.syntax(da) == before) == same


def test_an_edit_that_the_numbers_miss_reuses_and_merges_nothing(tmp_path, monkeypatch):
    out = tmp_path / "out"
    da.run_seeds(quick(), [0], out, decay())
    (tmp_path / "mine.py").write_text(replaced(("loss < 4 *", "loss < 5 *")), "utf-8")
    monkeypatch.setattr(da, "__file__", tmp_path / "mine.py")
    assert da.load(out / "seed0.npz").config.steps == 4
    for seed, lost in (0, "seed0.png"), (1, "seed0.png"), (0, "result.json"):
        (out / lost).unlink(missing_ok=True)
        with pytest.raises(ValueError, match="has since been edited"):
            da.run_seeds(quick(), [seed], out, decay())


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
