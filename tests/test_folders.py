"""The command line, and the folder that belongs to one run."""

import ctypes
import gc
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, decay, quick

import deeponet_attention as da
import solvers
from deeponet_support import checkpoints, folders
from test_deeponet_attention import TINY, distance, same_parameters

SETTINGS = TINY | {"pde": "poisson", "variant": 2, "encoding": "paper", "optimizer": "soap"}


def flags(out, **settings):
    pairs = (SETTINGS | settings | {"out": out}).items()
    return [word for name, value in pairs for word in ("--" + name.replace("_", "-"), str(value))]


def contents(folder):
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".deeponet.lock"
    }


@cache
def finished_files(temporary):
    assert da.main(flags(temporary / "finished")) == 0
    return contents(temporary / "finished")


@pytest.fixture
def out(tmp_path, tmp_path_factory, capsys):
    """A folder that holds a finished run."""
    for name, content in finished_files(tmp_path_factory.getbasetemp()).items():
        (tmp_path / name).write_bytes(content)
    capsys.readouterr()
    return tmp_path


def test_a_run_writes_its_files_and_a_new_process_predicts_the_same(out):
    assert contents(out).keys() == {"result.json", "seed0.npz", "seed0.png"}
    result = json.loads((out / "result.json").read_text())
    assert result.keys() >= {"config", "device", "parameters", "error_std", "format"}
    assert 0 < result["least_squares_error"] < 2
    assert min(result[k] for k in ("train_seconds", "compile_seconds", "inference_ms")) > 0
    test = da.benchmark(da.configure(**SETTINGS)).test
    np.savez(out / "in.npz", a=test.inputs[..., 0], x=test.points)
    script = (
        "import sys, numpy as np, deeponet_attention as da; from pathlib import Path;"
        "out = Path(sys.argv[1]); d = np.load(out / 'in.npz');"
        "np.save(out / 'u.npy', da.predict(da.load(out / 'seed0.npz'), d['a'], d['x']))"
    )
    subprocess.run([sys.executable, "-c", script, out], cwd=ROOT, check=True)
    errors = list(map(distance, np.load(out / "u.npy"), test.values[..., 0], strict=True))
    assert np.allclose(errors, result["runs"][0]["errors"], rtol=1e-12)
    assert np.allclose(
        [np.mean(errors), np.std(errors)], [result["error_mean"], result["error_std"]]
    )


def test_finished_seeds_are_reused_and_new_ones_merged(out, capsys):
    before = contents(out)
    assert da.main([*flags(out), "--seeds", "0", "1"]) == 0
    printed, result = capsys.readouterr().out, json.loads((out / "result.json").read_text())
    assert "seed 0: already finished" in printed and " data " in printed and "left" in printed
    assert contents(out)["seed0.npz"] == before["seed0.npz"]
    first, second = (entry["error_mean"] for entry in result["runs"])
    assert f"of each seed                     {first:.2e}, {second:.2e}" in printed
    assert first != second and result["error_mean"] == pytest.approx((first + second) / 2)


def test_a_killed_run_resumes_to_the_same_numbers(tmp_path, capsys):
    command = flags(tmp_path, steps=600, checkpoint_every=7)
    arguments = [sys.executable, ROOT / "deeponet_attention.py", *command]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step") for line in process.stdout)
        process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    assert checkpoints.read(tmp_path / "seed0.npz", da.Config).meta["seed"] == 0
    assert np.load(tmp_path / "seed0.npz")["state/step"] < 600
    assert da.main(command) == 0
    assert "resuming from step" in capsys.readouterr().out
    unbroken, result = da.run(da.configure(**SETTINGS | {"steps": 600}))
    assert same_parameters(unbroken, da.load(tmp_path / "seed0.npz"))
    assert np.array_equal(
        np.load(tmp_path / "seed0.npz")["state/history/data"], result["history"]["data"]
    )


def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch, capsys):
    writes = []

    def disk_fills_up(descriptor):
        writes.append(descriptor)
        if len(writes) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_fills_up)
    assert da.main(flags(tmp_path, checkpoint_every=2)) == 2
    assert "No space left" in capsys.readouterr().err
    assert contents(tmp_path).keys() == {"seed0.npz"}
    assert np.load(tmp_path / "seed0.npz")["state/step"] == 2


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(tmp_path, capsys):
    command = flags(tmp_path, variant=1, learning_rate=2e9, optimizer="adam", checkpoint_every=1)
    assert da.main(command) == 1
    assert "not finite at step 2" in capsys.readouterr().err
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(da.load(tmp_path / "seed0.npz")))


def assert_refused(command, cause, folder, capsys):
    before = contents(folder)
    try:
        status = da.main(command)
    except SystemExit as stop:
        status = stop.code
    message = capsys.readouterr().err
    assert status == 2 and cause in message and message.count("\n") == 1
    assert contents(folder) == before


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"colour": "red"}, "--colour"),
        ({"variant": 6}, "--variant"),
        ({"steps": 0}, "--steps"),
        ({"learning_rate": "nan"}, "--learning-rate"),
        ({"seeds": -1}, "--seeds"),
        ({"checkpoint_every": 0}, "--checkpoint-every"),
        ({"heads": 3}, "must divide"),
        ({"variant": 1, "depth": 2}, "--depth"),
        ({"variant": 3, "depth": 2}, "--depth"),
        ({"finish_share": 1}, "--finish-share"),
        ({"condition_weight": -1}, "--condition-weight"),
        ({"encoding": "mine"}, "--encoding"),
        ({"steps": 7}, "another run (steps 6, not 7)"),
    ],
)
def test_bad_flags_are_refused(settings, cause, out, capsys):
    assert_refused(flags(out, **settings), cause, out, capsys)


def test_bad_folders_and_files_are_refused(out, capsys):
    assert_refused(flags(out / "result.json" / "below"), "cannot write", out, capsys)
    (out / "result.json").write_text("[1, 2]")
    assert_refused(flags(out), "not a result", out, capsys)
    (out / "result.json").unlink()
    assert_refused(flags(out, width=16), "another run", out, capsys)

    checkpoint = out / "seed0.npz"
    whole, arrays = checkpoint.read_bytes(), dict(np.load(checkpoint))
    for broken in whole[: len(whole) // 2], b"", b"plain text":
        checkpoint.write_bytes(broken)
        assert_refused(flags(out), "cut short", out, capsys)
    np.savez(checkpoint, weights=np.ones(3))
    assert_refused(flags(out), "no checkpoint", out, capsys)
    np.savez(checkpoint, **arrays | {"meta": json.dumps({"format": 99})})
    assert_refused(flags(out), "newer release", out, capsys)
    checkpoint.unlink()
    assert_refused(flags(out), "belongs to no run", out, capsys)


def test_predict_refuses_bad_arrays(out):
    model, a, x = da.load(out / "seed0.npz"), np.ones((2, 1024)), da.unit_grid(32, 32)[:5]
    for inputs, points, cause in [
        (a[:, 1:], x, r"inputs must have shape \(N, 1024, 1\)"),
        (a, x.T, "points must have shape"),
        (a, np.stack([x] * 3), "points must have shape"),
        (a * np.nan, x, "NaN"),
        (a, x * np.nan, "NaN"),
        (a, x + 0.01, "grid only"),
        (a, x - 1, "grid only"),
    ]:
        with pytest.raises(ValueError, match=cause):
            da.predict(model, inputs, points)


def test_files_that_are_cut_short_are_made_again_for_every_seed(out):
    assert da.main([*flags(out), "--seeds", "1"]) == 0
    before = contents(out)
    for name in "result.json", "seed0.png":
        (out / name).write_bytes(before[name][:200])
    assert da.main(flags(out)) == 0
    was, now = (json.loads(files["result.json"]) for files in (before, contents(out)))
    assert [run["errors"] for run in now["runs"]] == [run["errors"] for run in was["runs"]]
    assert contents(out)["seed0.png"] == before["seed0.png"]


def test_a_folder_belongs_to_its_run_before_any_checkpoint_but_other_seeds_may_join(tmp_path):
    ours, other = (da.support.plan(quick(), decay(size=size)) for size in (1, 2))
    with folders.claimed(tmp_path, ours, [0]):
        with pytest.raises(ValueError, match="another run"), folders.claimed(tmp_path, other, [1]):
            pass
        with pytest.raises(ValueError, match="in progress"), folders.claimed(tmp_path, ours, [0]):
            pass
        with pytest.raises(ValueError, match="in progress"):
            da.run(quick(), task=decay(), checkpoint=tmp_path / "seed0.npz")
        assert [run["seed"] for run in da.run_seeds(quick(), [1], tmp_path, decay())["runs"]] == [1]
    with folders.claimed(tmp_path / "unused", ours, [0]):
        pass
    with folders.claimed(tmp_path / "unused", other, [0]) as folder:  # the first left nothing
        assert list(folder.unfinished()) == [0]


@pytest.mark.parametrize("content", [b"my notes", b'{"runs": [], "format": 1}', b""])
def test_a_result_file_of_the_users_is_never_replaced(content, tmp_path, capsys):
    (tmp_path / "result.json").write_bytes(content)
    assert_refused(flags(tmp_path), "not a result", tmp_path, capsys)


def test_training_holds_lapack_to_one_thread_and_then_gives_the_others_back(monkeypatch):
    library = ctypes.CDLL(solvers.cython_lapack.__file__)
    if not hasattr(library, "scipy_openblas_set_num_threads"):
        pytest.skip("SciPy has another BLAS here")
    seen, train = set(), da.train

    def watched(*given):
        for chunk in train(*given):
            seen.add(library.scipy_openblas_get_num_threads())
            yield chunk

    monkeypatch.setattr(da, "train", watched)
    with solvers.one_lapack_thread():  # which undoes the next line
        library.scipy_openblas_set_num_threads(2)
        da.run(quick(), task=decay())
        assert seen == {1} and library.scipy_openblas_get_num_threads() == 2


def test_a_finished_folder_is_shown_without_a_write(out, monkeypatch, capsys):
    def read_only(*_, **__):
        raise PermissionError("a read-only folder")

    for module, name in (sqlite3, "connect"), (os, "replace"), (Path, "write_text"):
        monkeypatch.setattr(module, name, read_only)
    assert da.main(flags(out)) == 0 and "relative L2 error" in capsys.readouterr().out
    assert da.main([*flags(out), "--seeds", "1"]) == 2


def test_a_task_is_the_same_in_its_last_bit_but_not_with_one_value_changed(tmp_path):
    def changed(part, change):
        data = getattr(decay(), part)
        return decay()._replace(**{part: data._replace(values=change(data.values))})

    def one_value(values):
        values[-1, 4, 0] += 0.01
        return values

    first = da.run_seeds(quick(), [0], tmp_path, decay())
    again = da.run_seeds(quick(), [0, 1], tmp_path, changed("train", lambda u: np.nextafter(u, 9)))
    assert again["runs"][0] == first["runs"][0] and again["config"] == first["config"]
    for part, name in ("train", "training"), ("test", "held-out"):
        with pytest.raises(ValueError, match=f"the task has other {name} values"):
            da.run_seeds(quick(), [0], tmp_path, changed(part, one_value))


@pytest.mark.parametrize("x64", [False, True])
def test_a_run_goes_on_in_its_own_precision_whatever_jaxs_mode(x64, tmp_path, monkeypatch):
    save, path = checkpoints.save, tmp_path / "seed0.npz"

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with jax.enable_x64(x64), monkeypatch.context() as patch:
        _, unbroken = da.run(quick(), task=decay())
        patch.setattr(checkpoints, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            da.run(quick(), task=decay(), checkpoint=path, checkpoint_every=2)
    with jax.enable_x64(not x64):
        result = da.run_seeds(quick(), [0], tmp_path, decay())
    assert result["runs"][0]["errors"] == unbroken["errors"]
    with jax.enable_x64(x64):
        assert da.run_seeds(quick(), [0], tmp_path, decay()) == result


def test_runs_loads_and_predictions_leave_no_compiled_programs_behind(tmp_path):
    task, counts = decay(), []
    for seed in range(4):
        da.run(quick(), seed, task, tmp_path / f"{seed}.npz")
        da.predict(da.load(tmp_path / f"{seed}.npz"), *task.test[:2])
        gc.collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[3] <= counts[1]


@pytest.mark.parametrize("pde", da.BENCHMARKS)
def test_a_benchmark_problem_holds_no_large_array(pde):
    """JAX remembers the static fields of the last few thousand models that it has seen."""
    config = da.configure(pde=pde)
    tracemalloc.start()
    problems = [da.pde_for(config) for _ in range(10)]
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept / len(problems) < 100_000


def test_a_killed_write_leaves_nothing_for_good(tmp_path):
    for name in ".seed0.npz.123.tmp", ".result.json.45.tmp", "mine.tmp":
        (tmp_path / name).write_bytes(b"cut short")
    da.run_seeds(quick(), [0], tmp_path, decay())
    assert contents(tmp_path).keys() == {"result.json", "seed0.npz", "seed0.png", "mine.tmp"}


@pytest.mark.parametrize("answer", ["SQLITE_BUSY", "SQLITE_IOERR_LOCK"])  # for ENOLCK and ENOSYS
def test_a_file_system_without_locks_is_named(answer, tmp_path, monkeypatch):
    def connect(*_, **__):
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorname, error.sqlite_errorcode = answer, getattr(sqlite3, answer)
        raise error

    monkeypatch.setattr(sqlite3, "connect", connect)
    with pytest.raises(ValueError, match="has no locks"):
        da.run_seeds(quick(), [0], tmp_path, decay())


def test_ctrl_c_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    def stopped(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "save", stopped)
    assert da.main(flags(tmp_path)) == 130 and "resumes" in capsys.readouterr().err


def test_a_gradient_that_is_not_finite_spoils_no_checkpoint(tmp_path):
    task = decay(conditions={"root": lambda u, a, x: jax.numpy.sqrt(0 * u(x))})
    with pytest.raises(FloatingPointError, match="gradient is not finite at step 1"):
        da.run(quick(loss="physics"), 0, task, tmp_path / "seed0.npz", checkpoint_every=1)
    assert not (tmp_path / "seed0.npz").exists()
