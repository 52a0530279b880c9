"""The benchmark measures the product, keeps what it has, and agrees with the docs."""

import json
import subprocess
import sys

import benchmark
import jobs
import measure
import pytest
import report

import deeponet_attention as da

TINY = dict(
    pde="poisson", variant=1, width=8, layers=2, train_functions=8, steps=24, optimizer="adam"
)
ELSEWHERE = json.dumps({"format": 1, "records": [dict(part="steps", settings={}, machine={})]})


def test_a_timed_run_ends_on_the_error_of_a_plain_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    timed, plain = measure.training(**TINY), measure.resumable(**TINY)
    assert measure.resumable(**TINY) == plain and "already finished" in capsys.readouterr().out
    assert timed["error_mean"] == plain["error_mean"]


def test_peak_memory_is_that_of_the_new_process():
    # Through a new process too, since a child's peak starts from its parent's, and pytest is large.
    script = (
        "import sys; sys.path.append('..'); import jobs\n"
        "for size in 10**9, 1:\n"
        "    command = [sys.executable, '-c', f'b\"x\" * {size}; print(dict())']\n"
        "    print(jobs.in_new_process(command)['peak_gb'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=benchmark.HERE)
    large, small = map(float, printed.split())
    assert 1 < large < 1.1 and small < 0.5


def test_a_measurement_needs_no_wait4(monkeypatch):
    monkeypatch.delattr(jobs.os, "wait4", raising=False)
    assert jobs.in_new_process([sys.executable, "-c", "print('{\"a\": 1}')"]) == {"a": 1}
    with pytest.raises(ValueError, match="failed"):
        jobs.in_new_process([sys.executable, "-c", "exit(3)"])


def test_records_of_format_1_open_whole():
    path = benchmark.HERE.parent / "tests/fixtures/format1/records.json"
    saved = json.loads(path.read_bytes())["records"]
    for old, new in zip(saved, jobs.read(path), strict=True):
        assert old.pop("error" if "kind" in old else "error_mean") == new["error_mean"]
        assert old.pop("config", {}).items() <= new.get("config", {}).items()
        assert old.items() <= new.items() and new["seed"] == 0


def test_a_part_resumes_after_a_failure(tmp_path, monkeypatch, capsys):
    asked = []

    def fails_once(command):
        asked.append(json.loads(command[-1])["pde"])
        if len(asked) == 2:
            raise da.InputError("this measurement failed")
        return {}

    monkeypatch.setattr(jobs, "in_new_process", fails_once)
    command = ["steps", "--results", str(tmp_path / "results.json")]
    assert [benchmark.main(command), benchmark.main(command)] == [1, 0]
    assert asked == ["dr", "burgers", "poisson", "burgers"]
    assert len(jobs.read(tmp_path / "results.json")) == 3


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


@pytest.mark.skipif(not hasattr(jobs.os, "sched_getaffinity"), reason="only Linux lends out cores")
def test_only_the_cores_that_the_process_may_use_are_counted(monkeypatch):
    monkeypatch.setattr(jobs.os, "cpu_count", lambda: 128)
    monkeypatch.setattr(jobs.os, "sched_getaffinity", lambda pid: {3, 7, 8})
    assert jobs.cores() == 3


def test_the_steps_and_a_large_prediction_can_be_timed(monkeypatch):
    configure = da.configure
    monkeypatch.setattr(da, "configure", lambda **settings: configure(**TINY | settings))
    monkeypatch.setattr(measure, "ROUNDS", 1)
    assert (
        measure.scaling(1, "sensors")["step_ms"] > 0 and measure.step_ratio("poisson")["ratio"] > 0
    )
    assert measure.million_points("poisson")["seconds"] > 0


def test_a_table_lists_the_seeds_as_the_command_line_does():
    assert report.flags(dict(max_cycles=2, seeds=3)) == "`--max-cycles 2 --seeds 0 1 2`"
