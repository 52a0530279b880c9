"""The benchmark measures the product, keeps what it has, and agrees with the docs."""

import json
import subprocess
import sys
from dataclasses import asdict

import benchmark
import benchmark_report
import measure
import pytest
from tables import fill

import deeponet_attention as da

TINY = dict(
    pde="poisson", variant=1, width=8, layers=2, train_functions=8, steps=24, optimizer="adam"
)
ELSEWHERE = json.dumps({"format": 1, "records": [dict(part="steps", settings={}, machine={})]})
RECORDS = benchmark.read(benchmark.HERE / "benchmark.json")


def test_a_traced_run_ends_on_the_error_of_a_plain_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    traced, plain = measure.training(**TINY), measure.resumable(**TINY)
    assert measure.resumable(**TINY) == plain and "already finished" in capsys.readouterr().out
    assert traced["error"] == traced["trace"][-1][1] == plain["error"]
    assert traced["trace"][-1][0] == traced["compile_seconds"] + traced["train_seconds"]


def test_peak_memory_is_that_of_the_new_process():
    # Through a new process too, since a child's peak starts from its parent's, and pytest is large.
    script = (
        "import sys, benchmark\n"
        "for size in 10**9, 1:\n"
        "    command = [sys.executable, '-c', f'b\"x\" * {size}; print(dict())']\n"
        "    print(benchmark.in_new_process(command)['peak_gb'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=benchmark.HERE)
    large, small = map(float, printed.split())
    assert 1 < large < 1.1 and small < 0.5


def test_a_part_resumes_after_a_failure(tmp_path, monkeypatch, capsys):
    asked = []

    def fails_once(command):
        asked.append(json.loads(command[-1])["pde"])
        if len(asked) == 2:
            raise ValueError("this measurement failed")
        return {}

    monkeypatch.setattr(benchmark, "in_new_process", fails_once)
    command = ["steps", "--results", str(tmp_path / "results.json")]
    assert [benchmark.main(command), benchmark.main(command)] == [2, 0]
    assert asked == ["dr", "burgers", "burgers", "poisson"]
    assert len(benchmark.read(tmp_path / "results.json")) == 3


@pytest.mark.parametrize(
    "part, content, cause",
    [
        ("steps", "notes", "not a file of results"),
        ("steps", ELSEWHERE, "another machine"),
        ("search", None, "--peer-python"),
        ("peer", None, "needs the results"),
        ("report", None, "has no results"),
    ],
)
def test_what_cannot_be_measured_is_refused(part, content, cause, tmp_path, capsys):
    path = tmp_path / "results.json"
    if content:
        path.write_text(content)
    assert benchmark.main([part, "--results", str(path), "--docs", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err
    assert (path.read_text() if path.exists() else None) == content


def test_the_docs_show_the_recorded_results():
    page = (benchmark.HERE.parent / "docs/results.md").read_text("utf-8")
    assert "<!-- presets -->" in page and fill(page, benchmark_report.tables(RECORDS)) == page


def test_the_recorded_runs_have_todays_settings():
    runs = [record for record in RECORDS if record["kind"] in ("training", "resumable")]
    assert runs and all(r["config"] == asdict(da.configure(**r["settings"])) for r in runs)
