"""A folder belongs to one run, from before its work. Its seeds may be separate processes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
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

    def unfinished(self) -> Iterator[int]:
        for seed in self.seeds:
            runs, picture = self.runs(), self.picture(seed)
            whole = picture.exists() and b"IEND" in picture.read_bytes()[-12:]
            if seed in runs and self.checkpoint(seed).exists() and whole:
                say(f"seed {seed}: already finished, so reusing it")
                scores.warn_if_useless(runs[seed], self.job.config)
            else:
                yield seed

    def add(self, result: dict[str, Any], figure: Figure) -> None:
        checkpoints.write_atomically(self.picture(result["seed"]), figure.savefig)
        entry = {name: x for name, x in result.items() if name not in ("history", "example")}
        self.write({result["seed"]: entry | {"start": self.job.start}})

    def write(self, new: dict[int, dict[str, Any]]) -> dict[str, Any]:
        """Merge these seeds into result.json, and return all that it holds."""
        job, yardsticks = self.job, self.job.yardsticks
        with locks.turn(self.path):
            runs = [entry for _, entry in sorted((self.runs() | new).items())]
            result = {"format": checkpoints.FORMAT, "config": asdict(job.config)}
            result |= {k: runs[-1][k] for k in ("device", "parameters", "score") if k in runs[-1]}
            for k in "error_mean", "error_std", "train_seconds", "compile_seconds", "inference_ms":
                result[k] = float(np.mean([entry[k] for entry in runs]))
            result |= yardsticks | {"runs": runs, "fingerprint": job.fingerprint}
            checkpoints.write_text(self.path / "result.json", json.dumps(result, indent=1))
        return result

    def summary(self) -> dict[str, Any]:
        result = self.write({})
        say(scores.report(self.job.config, result))
        return result

    def inspect(self, busy: set[str]) -> None:
        """Refuse what is not this run's, and take on finished seeds that result.json has lost."""
        runs, job = self.runs(), self.job
        if busy and (self.path / RUNNING).exists():
            job.check_same(self.path, json.loads((self.path / RUNNING).read_bytes()))
        for path in sorted(self.path.glob("seed*.npz")):
            if found := re.fullmatch(r"seed(\d+)\.npz", path.name):
                seed = int(found[1])
                saved = job.resumable(path, seed)
                lost = saved and saved.step == job.config.steps and seed not in runs
                if lost and seed not in self.seeds and path.name not in busy:
                    self.seeds.append(seed)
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
    _make(path)
    folder = Folder(path, job, list(seeds))
    with ExitStack() as held:
        held.callback(_tidy, path)
        with locks.turn(path):
            folder.inspect(locks.in_use(path))
            for seed in folder.seeds:
                held.enter_context(locks.holding(folder.checkpoint(seed)))
            claim = {"format": checkpoints.FORMAT, "config": asdict(job.config)} | job.identity
            (path / RUNNING).write_text(json.dumps(claim))
        values = ", ".join(f"{name}={value}" for name, value in asdict(job.config).items())
        say(f"device: {jax.devices()[0].device_kind}\nsettings: {values}\nfiles: {path}")
        yield folder


def _tidy(path: Path) -> None:
    with locks.turn(path):
        if not locks.in_use(path):
            (path / RUNNING).unlink(missing_ok=True)
