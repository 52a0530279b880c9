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
ELSEWHERE = json.dumps({"format": 1, "records": [dict(part="scaling", settings={}, machine={})]})


def test_a_refinement_is_scored_on_the_test_functions(tmp_path, monkeypatch):
    model, result = da.run(da.configure(**TINY))
    da.save(model, tmp_path / "model.npz")
    monkeypatch.setattr(measure.gauss_newton, "refine", lambda model: model)
    assert measure.refined(str(tmp_path / "model.npz"))["errors"] == result["errors"]
    assert measure.training(**TINY)["error_mean"] == result["error_mean"]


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
    assert jobs.in_new_process([sys.executable, "-c", "print('{\"a\": 1}')"])["a"] == 1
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
        asked.extend(json.loads(command[-1]).values())
        if len(asked) == 2:
            raise da.InputError("this measurement failed")
        return {}

    monkeypatch.setattr(jobs, "in_new_process", fails_once)
    command = ["scaling", "--results", str(tmp_path / "results.json")]
    assert [benchmark.main(command), benchmark.main(command)] == [1, 0]
    assert asked == ["dr", "poisson", 300, 3000, "poisson"]
    assert len(jobs.read(tmp_path / "results.json")) == 4


@pytest.mark.parametrize(
    "part, content, cause",
    [
        ("scaling", "notes", "not a file of results"),
        ("scaling", ELSEWHERE, "another machine"),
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
    assert jobs.machine()["cores"] == 3


def test_what_users_call_can_be_timed(monkeypatch):
    configure = da.configure
    monkeypatch.setattr(da, "configure", lambda **settings: configure(**TINY | {"variant": 2}))
    seconds = measure.calls("poisson")
    assert seconds.keys() < report.MEASURED.keys() and min(seconds.values()) > 0


def test_the_peer_gets_our_time_at_its_best_rate_and_at_half_of_it(tmp_path):
    def record(part, error, **settings):
        times = dict(train_seconds=20.2, compile_seconds=10)
        return dict(part=part, settings=settings, seed=0, error_mean=error, **times)

    records = [record("peer", 1, loss=loss, variant=2) for loss in ("data", "physics")]
    for loss in "data", "physics":
        records += [record("search", abs(x - 4), loss=loss, learning_rate=x) for x in (2, 4, 8)]
    jobs.write(tmp_path / "r.json", records)
    runs = [run for kind, run in benchmark.plan("peer", tmp_path / "r.json") if kind == "deepxde"]
    assert [(run["learning_rate"], run["seconds"]) for run in runs] == [(4, 30), (2, 30)] * 2
