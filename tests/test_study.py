"""The study runs the right commands, judges made-up results rightly, and agrees with the docs."""

import json
import re
import shlex
from dataclasses import asdict
from itertools import pairwise

import jax
import jobs
import measure
import numpy as np
import pytest
import report
import study
import verdicts
from jobs import read
from verdicts import FAILS, HOLDS, OPEN, UNTESTED

import deeponet_attention as da

RECORDS = read(study.HERE / "study.json")
ONE_CELL = ["--pde", "poisson", "--loss", "physics", "--variant", "1"]


def test_the_list_is_every_cell_once_as_the_main_file_reads_it(capsys):
    assert study.main(["--list", "--seeds", "0", "1", "--out", "my runs"]) == 0
    lines = capsys.readouterr().out.splitlines()
    runs = [da.make_parser("").parse_args(shlex.split(line)[2:]) for line in lines]
    assert len(runs) == len({run.out for run in runs}) == 2 * (30 + 6)
    assert len({(r.pde, r.loss, r.variant) for r in runs if r.depth == 1}) == 30
    assert {(r.pde, r.variant) for r in runs if r.depth > 1} == {("dr", 2)}
    assert study.main(["--list", *ONE_CELL]) == 0 and capsys.readouterr().out.count("\n") == 1
    assert study.main([*ONE_CELL, "--depth", "2"]) == 2


def test_it_survives_a_failed_run_and_skips_a_finished_one(tmp_path, capsys):
    command = [
        *ONE_CELL,
        "--steps",
        "2",
        "--preset",
        "paper-small",
        "--out",
        str(tmp_path),
        "--seeds",
    ]
    assert study.main([*command, "-1", "0"]) == 1  # the main file refuses the first seed
    assert "seed=-1" in capsys.readouterr().err
    (record,) = read(tmp_path / "study.json")
    result = json.loads(next(tmp_path.glob("*/seed0/result.json")).read_text())
    assert record["config"] == result["config"] and record["error_mean"] == result["error_mean"]
    assert study.main([*command, "0"]) == 0 and "already finished" in capsys.readouterr().out
    assert read(tmp_path / "study.json") == [record]


def test_variants_1_and_2_come_first():
    first = [(c["variant"], c["depth"]) for c in study.cells(study.parse([]))[:12]]
    assert first == [(1, 1), (2, 1)] * 6


def test_it_stops_when_the_time_is_up_and_goes_on_later(tmp_path, capsys):
    command = [*ONE_CELL, "--steps", "2", "--preset", "paper-small", "--out", str(tmp_path)]
    assert study.main([*command, "--seeds", "0", "1", "--minutes", "0.001"]) == 0
    printed = capsys.readouterr().out
    assert "time is up" in printed and "seed=1" not in printed
    assert read(tmp_path / "study.json") == []
    assert study.main([*command, "--minutes", "60"]) == 0
    (record,) = read(tmp_path / "study.json")
    assert record["device"] == jax.devices()[0].device_kind
    assert study.main([*command, "--minutes", "nan"]) == 2


def test_a_problems_cells_are_timed_together_and_each_gets_its_own(tmp_path, monkeypatch):
    groups = []

    def measured(kind, cells):
        groups.append(cells)
        return {"cells": [{"timed": cell} for cell in cells]}

    monkeypatch.setattr(jobs, "measured", measured)
    assert study.main(["--times", "--out", str(tmp_path)]) == 0
    assert [len(group) for group in groups] == [16, 10, 10]
    assert [r["timed"] == r["settings"] for r in read(tmp_path / "study.json")] == [True] * 36


def test_a_failed_timing_is_tried_once_for_each_problem(tmp_path, monkeypatch):
    tried = []

    def measured(kind, cells):
        tried.append(cells[0]["pde"])
        raise da.InputError("this measurement failed")

    monkeypatch.setattr(jobs, "measured", measured)
    assert study.main(["--times", "--out", str(tmp_path)]) == 1 and tried == list(da.BENCHMARKS)


@pytest.mark.parametrize("rounds, interval", [(9, (2, 8)), (15, (4, 12))])  # from the sign test
def test_the_interval_of_a_time_follows_the_number_of_rounds(rounds, interval):
    assert verdicts.time_ratio(np.arange(rounds, 0, -1))[1:] == interval


def test_the_times_fill_table_5(tmp_path, monkeypatch):
    configure, tiny = da.configure, dict(width=8, layers=1, functions=1, points=2, steps=50)
    monkeypatch.setattr(da, "configure", lambda **settings: configure(**settings | tiny))
    monkeypatch.setattr(jobs, "measured", lambda kind, cells: measure.cell_times(cells))
    command = ["--times", "--preset", "paper", "--pde", "burgers", "--variant", "1", "--out"]
    assert study.main([*command, str(tmp_path)]) == 0
    data, physics = records = read(tmp_path / "study.json")
    assert data["step_ms"] == physics["data_step_ms"] != physics["step_ms"]
    assert all(min(*r["step_ms"], r["inference_ms"]) > 0 for r in records)
    assert "| `burgers` | data | " in report.study_tables(records)["table5, paper"]


def made_up(error, part="cells", seed=0, **settings):
    errors = error * np.linspace(0.1, 1.9, 200) * np.random.default_rng(seed).uniform(0.99, 1.01)
    scores = dict(errors=errors.tolist(), error_mean=errors.mean(), error_std=errors.std())
    return dict(
        part=part, seed=seed, settings=settings, config=asdict(da.configure(**settings)), **scores
    )


def as_in_the_paper(seeds=(0, 1, 2)):
    records = []
    for cell in study.cells(study.parse([])):
        pde, physics, variant = cell["pde"], cell["loss"] == "physics", cell["variant"]
        error = {1: 10, 2: 2, 3: 3 if pde == "poisson" else 12, 4: 1.5, 5: 1.2}[variant]
        if physics and pde != "poisson" and variant == 4:
            error = 1
        records += [made_up(error / cell["depth"] ** 0.33, seed=k, **cell) for k in seeds]
        data_ms = 1 if variant in (1, 3) else 3.6 if not physics else 2.4
        ms = data_ms * ((2.87 if variant in (1, 3) else 7.82) if physics else 1)
        times = dict(step_ms=[ms] * 9, data_step_ms=[data_ms] * 9, inference_ms=1, device="a GPU")
        records.append(made_up(0, "times", **cell) | times)
    return records


def judged(records):
    checks = verdicts.study_checks(records)
    return [verdicts.verdict([c for c in checks if c.claim == n]) for n in verdicts.CLAIMS]


def test_verdicts_follow_the_results():
    records = as_in_the_paper()
    assert judged(records) == [HOLDS] * 9 + [FAILS] and judged([]) == [UNTESTED] * 10
    on_a_cpu = [r | {"device": "cpu"} for r in records]
    assert judged(on_a_cpu) == [HOLDS] * 6 + [UNTESTED] * 2 + [HOLDS, FAILS]
    # One seed cannot tell apart errors that differ by a quarter.
    assert judged(as_in_the_paper([0]))[:6] == [HOLDS, HOLDS, OPEN, OPEN, OPEN, OPEN]
    for run in study.find(records, part="cells", pde="burgers", loss="data", variant=5):
        run["errors"] = [20 * error for error in run["errors"]]
    assert judged(records)[:5] == [FAILS, HOLDS, FAILS, HOLDS, HOLDS]
    assert judged(records)[8] == FAILS
    for run in study.find(records, part="cells", pde="dr", loss="data", variant=4):
        run["errors"] = [2 * error for error in run["errors"]]
    assert judged(records)[9] == HOLDS


def test_some_of_the_variants_can_confirm_the_best_ones_lead_but_not_refute_it():
    def judged(errors):
        runs = {v: [] for v in da.VARIANTS}
        runs |= {v: [made_up(error, seed=k) for k in range(3)] for v, error in errors.items()}
        return next(c.verdict for c in verdicts.variant_checks("dr", "data", runs) if c.low == 3.5)

    assert judged({1: 10, 2: 2}) == HOLDS and judged({1: 10, 2: 4}) == UNTESTED
    assert judged({1: 10, 2: 4, 3: 4, 4: 4, 5: 4}) == FAILS


def test_the_bootstrap_is_paired():
    over, under = ([made_up(error, seed=k) for k in range(3)] for error in (1.01, 1))
    assert verdicts.error_ratio(over, under) == pytest.approx([1.01] * 3)
    for run in under:
        run["errors"].reverse()
    _, low, high = verdicts.error_ratio(over, under)
    assert low < 0.95 and high > 1.05


def test_an_interval_from_three_seeds_holds_the_truth_95_times_in_100():
    draw = np.random.default_rng(0).lognormal

    def runs():  # both sides are alike, so the true ratio is 1
        return [dict(seed=k, errors=draw(0, 0.15) * draw(0, 0.1, 50)) for k in range(3)]

    intervals = [verdicts.error_ratio(runs(), runs())[1:] for _ in range(400)]
    assert 0.92 < np.mean([low < 1 < high for low, high in intervals]) < 0.98


def test_only_the_papers_method_judges_the_paper():
    tables = report.study_tables(as_in_the_paper())
    assert "agrees" not in tables["claims"] and "| 200 ± " in tables["table3, cpu"]


def test_tables_1_and_2_print_and_write_nothing(tmp_path, capsys):
    assert study.main(["--sizes", "--preset", "paper", "--docs", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert (
        "| `dr` | data | 64 | 4 |" in printed
        and "| 46,081 |" in printed
        and not list(tmp_path.iterdir())
    )


def test_a_report_keeps_the_tables_that_it_has_no_records_for(tmp_path):
    jobs.write(tmp_path / "r.json", [made_up(1e-3, variant=2)])
    names = "baseline", "refined", "table5, cpu"
    page = "".join(f"<!-- {name} -->\nkept\n<!-- end -->\n" for name in names)
    (tmp_path / "results.md").write_text(page)
    flags = ["--results", str(tmp_path / "r.json"), "--docs", str(tmp_path)]
    assert study.main(["--report", *flags]) == 0
    assert (tmp_path / "results.md").read_text() == page


def test_the_paper_preset_judges_where_it_has_run_and_stands_beside_the_papers_errors():
    runs = [made_up(e, variant=v, preset="paper-small") for v, e in [(1, 9e-3), (2, 3e-3)]]
    runs.append(made_up(5e-4, preset="paper"))
    tables = report.study_tables(runs)
    assert "| 3.4e-3, derived | 5.0e-4 (1) | 3.0e-3 (1) |" in tables["quoted"]
    assert "| 3 (`dr` data: variant 1 ÷ 2) | not run |" in tables["claims"].splitlines()[2]
    tables = report.study_tables([*runs, made_up(5e-4, variant=1, preset="paper")])
    assert "| 1 (`dr` data: variant 1 ÷ 2) | disagrees |" in tables["claims"].splitlines()[3]


def test_a_report_refuses_what_is_not_todays_study(tmp_path):
    with pytest.raises(ValueError, match="not the study"):
        report.write_study([made_up(1e-3, steps=5)], tmp_path)
    with pytest.raises(ValueError, match="earlier release"):
        report.write_study([made_up(1e-3) | {"config": asdict(da.Config(width=128))}], tmp_path)
    with pytest.raises(ValueError, match="no results"):
        report.write_study([], tmp_path)


def test_the_ablation_changes_one_thing_at_a_time():
    names = [name for name, _ in study.plan(study.parse(["--ablation"]))]
    configs = [name["config"] for name in names[1::2]]  # those of variant 2
    assert configs[0] == asdict(da.configure(preset="paper-small"))
    changed = [{k for k in a if a[k] != b[k]} for a, b in pairwise(configs)]
    assert changed == [{"encoding", "max_cycles"}, {"optimizer"}]

    runs = [made_up(i + 1, name["part"], **name["settings"]) for i, name in enumerate(names)]
    rows = report.study_tables(runs)["ablation"].splitlines()[2:]
    shown = [float(x) for row in rows for x in re.findall(r"(\S+) \(1\)", row)]
    assert shown == pytest.approx(range(1, 7), rel=0.05)


@pytest.mark.parametrize("flags", ["--preset paper", "--steps 5", "--pde burgers", "--depth 8"])
def test_the_ablation_refuses_flags_that_would_change_or_empty_it(flags, tmp_path, capsys):
    assert study.main(["--ablation", *flags.split(), "--out", str(tmp_path)]) == 2
    assert "--ablation" in capsys.readouterr().err


def test_the_docs_show_the_recorded_results_of_todays_presets():
    tables = report.study_tables(RECORDS)
    tables |= report.benchmark_tables(read(study.HERE / "benchmark.json"))
    readme, results = (
        (study.HERE.parent / name).read_text("utf-8") for name in ("README.md", "docs/results.md")
    )
    shown = dict(re.findall(r"<!-- ([^>]*) -->\n(.*?)<!-- end -->", readme + results, re.S))
    assert {"headline", "quoted", "claims"} <= shown.keys()
    for name, table in shown.items():
        assert table and table == tables[name], name
    for r in (r for r in RECORDS if "config" in r):
        assert r["config"] == asdict(da.configure(**r["settings"]))
