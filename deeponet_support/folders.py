"""A folder belongs to one run, from before its work. Its seeds may be separate processes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from solvers import Refusal

from . import checkpoints, locks, scores
from .console import say
from .jobs import Job

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RUNNING = ".deeponet.running"  # what the live processes are training, until a checkpoint tells


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot write to {folder} ({error.strerror}): change --out") from error


@contextmanager
def own_checkpoint(checkpoint: str | Path | None) -> Iterator[Path | None]:
    with ExitStack() as held:
        if path := Path(checkpoint) if checkpoint else None:
            _make(path.parent)
            with locks.turn(path.parent):
                held.enter_context(locks.holding(path))
        yield path


def derived_json(path: Path) -> dict[str, Any]:
    """A file that we make from checkpoints. It is {} if missing or cut short, never if foreign."""
    if not path.exists():
        return {}
    content = path.read_bytes()
    try:
        found = json.loads(content)
        if all("seed" in entry for entry in found["runs"]) and found["format"] > 0:
            return found
    except ValueError:
        ours = b'{\n "format"'.startswith(content[:11].rstrip(b"\0"))
        if ours and any(path.parent.glob("seed*.npz")):
            return {}
    except (KeyError, TypeError):
        pass
    raise Refusal(f"{path} is not a result of this program: change --out")


@dataclass
class Folder:
    path: Path
    job: Job
    seeds: list[int]
    trained: set[int] = field(default_factory=set)  # the seeds whose checkpoints were at their end

    def checkpoint(self, seed: int) -> Path:
        return self.path / f"seed{seed}.npz"

    def picture(self, seed: int) -> Path:
        return self.path / f"seed{seed}.png"

    def runs(self) -> dict[int, dict[str, Any]]:
        """The finished seeds in result.json."""
        path = self.path / "result.json"
        result = derived_json(path)
        if result and "config" not in result:
            raise Refusal(f"{path} is not a result of this program: change --out")
        for entry in result.get("runs", []):
            self.job.check_same(path, result | entry)
        return {entry["seed"]: entry for entry in result.get("runs", [])}

    def read_checkpoints(self) -> None:
        """Refuse those of another run. New seeds take the scales and units of the others."""
        names = [re.fullmatch(r"seed(\d+)\.npz", path.name) for path in self.path.glob("seed*")]
        seeds = sorted(int(name[1]) for name in names if name)
        found = [checkpoints.read(self.checkpoint(seed), type(self.job.config)) for seed in seeds]
        if newest := max(found, key=lambda saved: saved.meta["format"], default=None):
            self.job = self.job.following(newest.path, newest.meta)
        for seed in seeds:
            if (saved := self.job.resumable(self.checkpoint(seed), seed)) and saved.finished:
                self.trained.add(seed)

    def finished(self, seed: int) -> bool:
        picture = self.picture(seed)
        drawn = picture.exists() and b"IEND" in picture.read_bytes()[-12:]
        whole = seed in self.trained and drawn
        return seed in self.runs() and (whole or not os.access(self.path, os.W_OK))

    def unfinished(self) -> Iterator[int]:
        for seed in self.seeds:
            if self.finished(seed):
                say(f"seed {seed}: already finished, so reusing it")
                scores.warn_if_useless(self.runs()[seed], self.job.config)
            else:
                yield seed

    def add(self, result: dict[str, Any], figure: Figure) -> None:
        """Merge a seed into result.json, unless it has only been drawn again."""
        job, seed = self.job, result["seed"]
        checkpoints.write_atomically(self.picture(seed), figure.savefig)
        entry = {name: x for name, x in result.items() if name not in ("history", "example")}
        with locks.turn(self.path):
            known = self.runs()
            if seed in known and seed in self.trained:
                return
            known[seed] = entry | {"start": job.start_digest}
            runs = [known[seed] for seed in sorted(known)]
            merged = {"format": checkpoints.FORMAT, "config": asdict(job.config)}
            merged |= {k: entry[k] for k in ("device", "parameters", "score") if k in entry}
            for k in "error_mean", "error_std", "train_seconds", "compile_seconds", "inference_ms":
                merged[k] = float(np.mean([run[k] for run in runs]))
            merged |= job.yardsticks | {"runs": runs} | job.identity
            checkpoints.write_text(self.path / "result.json", json.dumps(merged, indent=1))

    def summary(self) -> dict[str, Any]:
        result = derived_json(self.path / "result.json")
        if "yardsticks" not in result:  # as before format 3
            result = self.job.yardsticks | result
        say(scores.report(self.job.config, result))
        return result

    def inspect(self, busy: set[str]) -> None:
        """Refuse what is not this run's, and take on finished seeds that result.json has lost."""
        runs, job = self.runs(), self.job
        if busy and (self.path / RUNNING).exists():
            job.check_same(self.path, json.loads((self.path / RUNNING).read_bytes()))
        lost = self.trained - runs.keys() - set(self.seeds)
        self.seeds += [seed for seed in sorted(lost) if self.checkpoint(seed).name not in busy]
        finishes = job.config.optimizer == "gauss-newton"
        if (
            finishes
            and set(self.seeds) - set(runs)
            and any("finish" not in r for r in runs.values())
        ):
            raise Refusal(f"{self.path} holds seeds of an earlier finish: change --out")
        for seed in self.seeds:
            ours = seed in runs or self.checkpoint(seed).exists()
            if self.picture(seed).exists() and not ours:
                raise Refusal(f"{self.picture(seed)} belongs to no run of ours: change --out")


@contextmanager
def claimed(path: Path, job: Job, seeds: Sequence[int]) -> Iterator[Folder]:
    """If all of the seeds are finished, this only reads the folder."""
    folder = Folder(path, job, list(seeds))
    folder.read_checkpoints()
    with ExitStack() as held:
        if not all(map(folder.finished, seeds)):
            _make(path)
            with locks.turn(path):
                held.callback(_tidy, path)
                folder.read_checkpoints()  # again, since another process may have moved on
                folder.inspect(locks.in_use(path))
                for seed in folder.seeds:
                    held.enter_context(locks.holding(folder.checkpoint(seed)))
                claim = {"format": checkpoints.FORMAT, "config": asdict(folder.job.config)}
                (path / RUNNING).write_text(json.dumps(claim | folder.job.identity))
        values = ", ".join(f"{name}={value}" for name, value in asdict(job.config).items())
        say(f"device: {jax.devices()[0].device_kind}\nsettings: {values}\nfiles: {path}")
        yield folder


def _tidy(path: Path) -> None:
    with locks.turn(path):
        if not locks.in_use(path):
            (path / RUNNING).unlink(missing_ok=True)
