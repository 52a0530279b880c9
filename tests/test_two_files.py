"""The main file and solvers.py are enough to run the command."""

import re
import shutil
import subprocess
import sys

import pytest

import deeponet_attention as da
from test_deeponet_attention import ROOT

FLAGS = ["--width", "8", "--layers", "2", "--train-functions", "20", "--steps", "40"]
FLAGS += ["--finish-functions", "8"]


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "deeponet_support", None)  # as if it were not there


def test_two_files_print_the_error_that_a_clone_does(tmp_path, capsys):
    for name in "deeponet_attention.py", "solvers.py":
        shutil.copy(ROOT / name, tmp_path)
    script = "import runpy, sys; sys.modules['deeponet_support'] = None"  # it may be installed
    script += "; runpy.run_path('deeponet_attention.py', run_name='__main__')"
    said = subprocess.check_output([sys.executable, "-c", script, *FLAGS], cwd=tmp_path, text=True)
    assert "step     40/40  data loss" in said
    count, error = re.search(r"(\d+) parameters, relative L2 error (\S+), \d+ s", said).groups()

    assert da.main([*FLAGS, "--out", str(tmp_path / "out")]) == 0
    whole = capsys.readouterr().out
    assert re.search(rf"Table 2\) +{count}\n.* {error}, standard deviation over functions", whole)
    assert ("Muon took over" in said) == ("Muon took over" in whole)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--out here", "--out needs the folder deeponet_support/"),
        ("--start seed0.npz", "--start needs the folder deeponet_support/"),
        ("--heads 3", "must divide"),
        ("--variant 1 --depth 2", "--depth"),
        ("--steps 0", "--steps"),
        ("--boundary exact", "as poisson does"),
    ],
)
def test_what_two_files_cannot_do_is_said_in_one_line(flags, cause, alone, capsys):
    assert da.main(flags.split()) == 2
    said = capsys.readouterr().err
    assert cause in said and said.count("\n") == 1


@pytest.mark.parametrize("variant, slow", [(2, False), (5, True)])
def test_a_run_without_the_shortcut_says_so(variant, slow, alone, capsys, monkeypatch):
    monkeypatch.setattr(da, "run_alone", lambda *_: 0.0)
    assert da.main(["--pde", "poisson", "--variant", str(variant), *FLAGS]) == 0
    assert ("will be slow" in capsys.readouterr().out) == slow


def test_a_loss_that_is_not_finite_ends_the_run(alone):
    with pytest.raises(SystemExit, match="not finite"):
        da.main([*FLAGS[:-2], "--variant", "1", "--optimizer", "adam", "--learning-rate", "2e9"])
