"""A folder belongs to one run, from before its work. Its seeds may be separate processes."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from solvers import InputError

from . import checkpoints, metrics
from .console import say
from .runs import Job

NO_LOCKS = "the file system of {} has no locks, which keep runs apart: put --out on another"


def acquire(path: Path, seconds: float = 0) -> sqlite3.Connection | None:
    """A lock to `close`, or None if someone else holds it for longer than that."""
    connection = None  # on every system, SQLite's locks end with their process, however it dies
    try:
        connection = sqlite3.connect(path, timeout=seconds, isolation_level=None)
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
        return connection
    except sqlite3.Error as error:
        if connection:
            connection.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return None
        if error.sqlite_errorname.startswith("SQLITE_IOERR") and "LOCK" in error.sqlite_errorname:
            raise InputError(NO_LOCKS.format(path.parent)) from error
        raise InputError(f"cannot write to {path.parent} ({error}): change --out") from error


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    """Have the folder to ourselves for a moment."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}): change --out") from error
    if not (lock := acquire(path := folder / ".deeponet.lock", seconds=1)):
        with TemporaryDirectory(prefix=".", dir=folder) as private:
            if not (lock := acquire(Path(private) / "lock")):  # some answer "busy" to everything
                raise InputError(NO_LOCKS.format(folder))
            lock.close()
        attempts = (acquire(path, seconds=1) for _ in range(600))  # short, to hear Ctrl-C
        lock = next(filter(None, attempts), None)
    if not lock:
        raise InputError(f"another process does not let go of {folder}: stop it, or change --out")
    with closing(lock):
        yield


def in_use(folder: Path) -> dict[str, str]:
    """The files that live processes hold, each with the name of its run. Ask during a `turn`."""
    for path in folder.glob(".*.deeponet.held"):
        if lock := acquire(path):  # its process has let go, or was killed
            lock.close()
            path.unlink()
    return dict(path.name[1:].rsplit(".", 3)[:2] for path in folder.glob(".*.deeponet.held"))


@contextmanager
def holding(path: Path, run: str = "") -> Iterator[None]:
    """Be the only one to write this checkpoint. Enter during a `turn`, and leave outside one."""
    taken, name = path.name in in_use(path.parent), f".{path.name}.{run}.deeponet.held"
    if taken or not (lock := acquire(path.with_name(name))):
        raise InputError(f"{path} belongs to a run in progress: wait for it, or change --out")
    try:
        yield
    finally:
        with turn(path.parent):
            lock.close()
            in_use(path.parent)


@contextmanager
def own_checkpoint(checkpoint: str | Path | None) -> Iterator[Path | None]:
    with ExitStack() as held:
        if path := Path(checkpoint) if checkpoint else None:
            with turn(path.parent):
                held.enter_context(holding(path))
        yield path


def derived_json(path: Path, key: str = "runs") -> dict[str, Any]:
    """A file that we make from checkpoints. It is {} if missing or cut short, never if foreign."""
    if not path.exists():
        return {}
    content = path.read_bytes()
    try:
        found = json.loads(content)
        if all("seed" in entry for entry in found["runs"]) and found["format"] > 0 and key in found:
            return found
    except ValueError:
        ours = b'{\n "format"'.startswith(content[:11].rstrip(b"\0"))
        if ours and any(path.parent.glob("seed*.npz")):
            return {}
    except (KeyError, TypeError):
        pass
    raise InputError(f"{path} is not a result of this program: change --out")


@dataclass
class Folder:
    path: Path
    job: Job
    seeds: list[int]
    trained: set[int] = field(default_factory=set)  # the seeds whose checkpoints were at their end
    earlier: bool = False  # whether an earlier release finished any of them

    def checkpoint(self, seed: int) -> Path:
        return self.path / f"seed{seed}.npz"

    def runs(self) -> dict[int, dict[str, Any]]:
        """The finished seeds in result.json."""
        result = derived_json(path := self.path / "result.json", "config")
        self.earlier |= result.get("format", checkpoints.FORMAT) < checkpoints.FORMAT
        for entry in result.get("runs", []):
            self.job.check_same(path, result | entry)
        return {entry["seed"]: entry for entry in result.get("runs", [])}

    def read_checkpoints(self) -> None:
        """Refuse those of another run. New seeds take the scales and units of the others."""
        names = [re.fullmatch(r"seed(\d+)\.npz", path.name) for path in self.path.glob("seed*")]
        for seed in sorted(int(name[1]) for name in names if name):
            if saved := self.job.resumable(self.checkpoint(seed), seed):
                self.job = self.job.following(saved.meta)
                self.trained |= {seed} if saved.finished else set()
                self.earlier |= saved.finished and saved.meta["format"] < checkpoints.FORMAT

    def finished(self, seed: int) -> bool:
        picture = self.checkpoint(seed).with_suffix(".png")
        whole = seed in self.trained and picture.exists() and b"IEND" in picture.read_bytes()[-12:]
        return seed in self.runs() and (whole or not os.access(self.path, os.W_OK))

    def unfinished(self) -> Iterator[int]:
        for seed in self.seeds:
            if self.finished(seed):
                whose = " by an earlier release" if self.earlier else ""
                say(f"seed {seed}: already finished{whose}, so reusing it")
                metrics.warn_if_useless(self.runs()[seed], self.job.config)
            else:
                yield seed

    def add(self, result: dict[str, Any], figure: Any) -> None:
        """Merge a seed into result.json, unless it has only been drawn again."""
        job, seed = self.job, result["seed"]
        checkpoints.write_atomically(self.checkpoint(seed).with_suffix(".png"), figure.savefig)
        entry = {name: x for name, x in result.items() if name not in ("history", "example")}
        with turn(self.path):
            known = self.runs()
            if seed in known and seed in self.trained:
                return
            known[seed] = entry | {"start": job.identity["start"]}
            runs = [known[seed] for seed in sorted(known)]
            merged = {"format": checkpoints.FORMAT, "config": asdict(job.config)}
            merged |= {k: entry[k] for k in ("device", "parameters", "score") if k in entry}
            for k in "error_mean", "error_std", "train_seconds", "compile_seconds", "inference_ms":
                merged[k] = float(np.mean([run[k] for run in runs]))
            merged |= job.baselines | {"runs": runs} | job.identity
            checkpoints.write_text(self.path / "result.json", json.dumps(merged, indent=1))

    def summary(self) -> dict[str, Any]:
        result = derived_json(self.path / "result.json")
        result = result if "yardsticks" in result else self.job.baselines | result  # format 1 or 2
        say(metrics.report(self.job.config, result))
        return result

    def inspect(self, busy: dict[str, str]) -> None:
        """Refuse what is not this run's, and take on finished seeds that result.json has lost."""
        if set(busy.values()) - {"", self.job.name}:
            raise InputError(f"{self.path} holds another run, in progress: change --out")
        lost = self.trained - (runs := self.runs()).keys() - set(self.seeds)
        self.seeds += [seed for seed in sorted(lost) if self.checkpoint(seed).name not in busy]
        if self.earlier and set(self.seeds) - self.trained:
            raise InputError(f"{self.path} holds seeds of an earlier release: change --out")
        for path in map(self.checkpoint, set(self.seeds) - runs.keys()):
            if (picture := path.with_suffix(".png")).exists() and not path.exists():
                raise InputError(f"{picture} belongs to no run of ours: change --out")


@contextmanager
def claimed(path: Path, job: Job, seeds: Sequence[int]) -> Iterator[Folder]:
    """If all of the seeds are finished, this only reads the folder."""
    folder = Folder(path, job, list(seeds))
    folder.read_checkpoints()
    with ExitStack() as held:
        if not all(map(folder.finished, seeds)):
            with turn(path):
                folder.read_checkpoints()  # again, since another process may have moved on
                folder.inspect(in_use(path))
                for seed in folder.seeds:
                    held.enter_context(holding(folder.checkpoint(seed), folder.job.name))
        values = ", ".join(f"{name}={value}" for name, value in asdict(job.config).items())
        say(f"device: {jax.devices()[0].device_kind}\nsettings: {values}\nfiles: {path}")
        yield folder
