"""The paper's study: 30 cells and a depth sweep, each through the main file's command line.

python experiments/study.py --seeds 0 1 2     train what is unfinished
python experiments/study.py --list            print those commands, to run them elsewhere
python experiments/study.py --times           time each cell briefly, on an idle machine
python experiments/study.py --controls        three experiments that the paper lacks
python experiments/study.py --report          write the tables, verdicts and figures
"""

import argparse
import itertools
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # to run in a clone, uninstalled

import study_controls
import study_report
from records import Record, machine, read, write
from study_records import DEPTHS, PAIRS, find, scores

import deeponet_attention as da

MAIN = HERE.parent / "deeponet_attention.py"
Job = tuple[Record, Callable[[], Record]]  # what names a run, and what makes its results


def cells(flags: argparse.Namespace) -> list[Record]:
    """The chosen cells, the quick data loss first."""
    every = [(pde, loss, v, 1) for pde, loss in PAIRS for v in da.VARIANTS]
    every += [("dr", loss, 2, depth) for loss in ("data", "physics") for depth in DEPTHS[1:]]
    every.sort(key=lambda cell: cell[1])
    wanted = set(itertools.product(flags.pde, flags.loss, flags.variant, flags.depth))
    shared = {"preset": flags.preset} | ({} if flags.steps is None else {"steps": flags.steps})
    names = "pde", "loss", "variant", "depth"
    return [dict(zip(names, cell, strict=True)) | shared for cell in every if cell in wanted]


def folder(out: Path, settings: Record, seed: int) -> Path:
    words = (v if isinstance(v, str) else f"{k}{v}" for k, v in settings.items())
    return out / "-".join(words) / f"seed{seed}"


def command(settings: Record, seed: int, out: Path) -> list[str]:
    script = MAIN.relative_to(Path.cwd()) if MAIN.is_relative_to(Path.cwd()) else MAIN
    pairs = settings | {"seeds": seed, "out": folder(out, settings, seed)}
    return [str(script), *(word for k, v in pairs.items() for word in (f"--{k}", str(v)))]


def train(settings: Record, seed: int, out: Path) -> Record:
    """The main file resumes an unfinished run, and reuses a finished one."""
    place = folder(out, settings, seed)
    place.parent.mkdir(parents=True, exist_ok=True)
    with place.with_suffix(".log").open("ab") as log:
        arguments = [sys.executable, *command(settings, seed, out)]
        if status := subprocess.run(arguments, stdout=log, stderr=log).returncode:
            raise ValueError(f"exit status {status}; see {log.name}")
    runs = json.loads((place / "result.json").read_bytes())["runs"]
    return scores(next(run for run in runs if run["seed"] == seed))


def timing_jobs(rivals: list[Record]) -> Iterator[Job]:
    """The first job to run times them all in one process, so that a slow spell hits each alike."""

    @cache
    def timed() -> list[Record]:
        script = [sys.executable, str(HERE / "measure.py")]
        printed = subprocess.check_output([*script, "cell_times", json.dumps({"cells": rivals})])
        return json.loads(printed.splitlines()[-1])

    for i, cell in enumerate(rivals):
        yield dict(part="times", settings=cell, seed=0), partial(lambda i: timed()[i], i)


def jobs(flags: argparse.Namespace) -> Iterator[Job]:
    if flags.times:
        for pair in PAIRS:
            yield from timing_jobs([c for c in cells(flags) if (c["pde"], c["loss"]) == pair])
    elif flags.controls:
        shared = {k: v for k, v in cells(flags)[0].items() if k in ("preset", "steps")}
        for name in study_controls.plan(shared, flags.seeds, lambda: read(flags.results)):
            out = flags.out / name["part"] / name["encoded"]
            place = folder(out, name["settings"], name["seed"])
            twin = study_controls.twin(name, read(flags.results))
            yield name, twin.copy if twin else partial(study_controls.train, name, place)
    else:
        for seed, cell in itertools.product(flags.seeds, cells(flags)):
            name = dict(part="cells", settings=cell, seed=seed)
            yield name, partial(train, cell, seed, flags.out)


def commit() -> str:
    ask = ["git", "log", "-1", "--format=%h"]
    try:
        return subprocess.check_output(ask, cwd=HERE, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def run_all(todo: Iterable[Job], path: Path, total: int | None) -> list[str]:
    """Run what the results lack, and add each to them. Returns the runs that failed."""
    failed = []
    for number, (name, work) in enumerate(todo, 1):
        name = name | {"config": asdict(da.configure(**name["settings"]))}
        shown = name["settings"] | {k: name[k] for k in ("encoded", "seed") if k in name}
        label = " ".join([name["part"], *(f"{k}={v}" for k, v in shown.items())])
        found = [r for r in read(path) if all(r.get(k) == name[k] for k in name if k != "config")]
        if found and found[0]["config"] != name["config"]:
            raise ValueError(f"{path} has {label} from another preset's values: change --results")
        print(f"[{number}{f'/{total}' if total else ''}] {label}: ", end="", flush=True)
        if found:
            print("already finished")
            continue
        origin = {"commit": commit(), "machine": machine()}
        try:
            record = name | origin | work()  # a reused run keeps its own origin
        except (ValueError, FloatingPointError, subprocess.CalledProcessError) as error:
            print(f"FAILED: {error}")
            failed.append(label)
            continue
        write(path, [*read(path), record])  # read again: another process may have added to it
        print(f"error {record['error_mean']:.2e}" if "errors" in record else "timed")
    return failed


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes, add = parser.add_mutually_exclusive_group(), parser.add_argument
    for mode in "list", "times", "controls", "report":
        modes.add_argument(f"--{mode}", action="store_true")
    filters: Record = dict(pde=da.BENCHMARKS, variant=da.VARIANTS, depth=DEPTHS)
    for name, values in (filters | {"loss": ("data", "physics")}).items():
        every = list(values)
        add(f"--{name}", nargs="+", type=type(every[0]), choices=every, default=every)
    add("--preset", choices=list(da.PRESETS), default="cpu")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--steps", type=int, help="in place of the preset's, for a trial")
    add("--out", type=Path, default=Path("runs/study"), help="default: runs/study")
    add("--results", type=Path, help="default: study.json in --out; for --report, the recorded one")
    add("--docs", type=Path, default=HERE.parent / "docs", help="where --report writes")
    flags = parser.parse_args(argv)
    flags.results = flags.results or (HERE if flags.report else flags.out) / "study.json"
    return flags


def main(argv: list[str] | None = None) -> int:
    flags, failed = parse(argv), []

    def work() -> None:
        if not cells(flags):
            raise ValueError("no cell fits: depths above 1 belong to --pde dr --variant 2")
        if flags.report:
            study_report.write(find(read(flags.results), preset=flags.preset), flags.docs)
        elif flags.list:
            for seed, cell in itertools.product(flags.seeds, cells(flags)):
                print(shlex.join(["python", *command(cell, seed, flags.out)]))
        else:
            flags.results.parent.mkdir(parents=True, exist_ok=True)
            total = None if flags.controls else len(list(jobs(flags)))  # controls await a search
            failed.extend(run_all(jobs(flags), flags.results, total))
        if failed:
            heading = "These failed; the same command tries them again:"
            print(heading, *failed, sep="\n  ", file=sys.stderr)

    return da.exit_status(work) or int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
