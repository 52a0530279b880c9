"""The main file and solvers.py are enough to run the command."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

import deeponet_attention as da

FLAGS = ["--width", "8", "--layers", "2", "--train-functions", "20", "--steps", "40"]
SOAP = "return soap(rate, decay=min(max(1 - 20 / steps, 0.9), most_decay))"


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "deeponet_support", None)  # as if it were not there


def same_error(alone, whole):
    count, error = re.search(r"([\d,]+) parameters, relative L2 error (\S+), \d+ s", alone).groups()
    return re.search(rf"Table 2\) +{count}\n.* {re.escape(error)}, standard deviation", whole)


@pytest.mark.parametrize("optimizer", [SOAP, "return optax.lbfgs()"], ids=["soap", "lbfgs"])
def test_a_renamed_or_edited_copy_prints_the_same_error_with_the_package(optimizer, tmp_path):
    def printed(script):
        script += "; runpy.run_path('mine.py', run_name='__main__')"
        command = [sys.executable, "-c", f"import runpy, sys; {script}", *FLAGS]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    source = (ROOT / "deeponet_attention.py").read_text("utf-8")
    assert source.count(SOAP) == 1
    (tmp_path / "mine.py").write_text(source.replace(SOAP, optimizer), "utf-8")
    shutil.copy(ROOT / "solvers.py", tmp_path)
    said = printed("sys.modules['deeponet_support'] = None")  # it may be installed
    assert "step     40/40  data loss" in said and not (tmp_path / "runs").exists()
    assert same_error(said, printed(f"sys.path.append({str(ROOT)!r})"))


@pytest.mark.parametrize("flags", ["--loss both --pde burgers", "--loss physics --pde poisson"])
def test_the_physics_loss_ends_on_the_same_error_too(flags, tmp_path, monkeypatch, capsys):
    command = [*FLAGS, *flags.split(), "--variant", "1", "--optimizer", "adam"]
    assert da.main([*command, "--out", str(tmp_path)]) == 0
    whole = capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "deeponet_support", None)
    assert da.main(command) == 0 and same_error(capsys.readouterr().out, whole)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--out here", "--out needs the folder deeponet_support/"),
        ("--start seed0.npz", "--start needs the folder deeponet_support/"),
        ("--heads 3", "must divide"),
        ("--variant 1 --depth 2", "--depth"),
        ("--steps 0", "--steps"),
        ("--boundary exact", "as poisson has"),
        ("--train-functions 50000000", "at most 100,000"),
        ("--functions 5000000", "past the limit"),
        ("--steps 2000000000", "at most 10,000,000"),
    ],
)
def test_what_two_files_cannot_do_is_said_in_one_line(flags, cause, alone, capsys):
    assert da.main(flags.split()) == 2
    said = capsys.readouterr().err
    assert cause in said and said.count("\n") == 1


def test_a_loss_that_is_not_finite_ends_the_run(alone, capsys):
    assert da.main([*FLAGS, "--variant", "1", "--optimizer", "adam", "--learning-rate", "2e9"]) == 1
    assert "not finite at step" in capsys.readouterr().err
