"""Locks that end with their process, however it dies. SQLite has them on every system."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from solvers import Refusal

from .console import busy

NO_LOCKS = "the file system of {} has no locks, which keep runs apart: put --out on another"


def acquire(path: Path, seconds: float = 0) -> sqlite3.Connection | None:
    """A lock to `close`, or None if someone else holds it for longer than that."""
    connection = None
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
            raise Refusal(NO_LOCKS.format(path.parent)) from error
        raise Refusal(f"cannot write to {path.parent} ({error}): change --out") from error


def _check_locks_work(folder: Path) -> None:
    """Some file systems answer "busy" to every request, even for a file that nobody else knows."""
    with TemporaryDirectory(prefix=".", dir=folder) as private:
        if not (lock := acquire(Path(private) / "lock")):
            raise Refusal(NO_LOCKS.format(folder))
        lock.close()


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    """Have the folder to ourselves for a moment."""
    path = folder / ".deeponet.lock"
    if not (lock := acquire(path, seconds=1)):
        _check_locks_work(folder)
        with busy(f"waiting for another process to let go of {folder}"):
            attempts = (acquire(path, seconds=1) for _ in range(600))  # short, to hear Ctrl-C
            lock = next(filter(None, attempts), None)
    if not lock:
        raise Refusal(f"another process does not let go of {folder}: stop it, or change --out")
    with closing(lock):
        yield


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def in_use(folder: Path) -> set[str]:
    """The names of the files that live processes hold. Ask during a `turn`."""
    names = set()
    for path in folder.glob(".seed*.npz.lock"):
        if lock := acquire(path):
            lock.close()
            path.unlink()  # its run was killed
        else:
            names.add(path.name[1:].removesuffix(".lock"))
    return names


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Be the only one to train this checkpoint. Enter during a `turn`, and leave outside one."""
    lock = acquire(_beside(path))
    if not lock:
        raise Refusal(f"{path} belongs to a run in progress: wait for it, or change --out")
    try:
        yield
    finally:
        with turn(path.parent):
            lock.close()
            _beside(path).unlink(missing_ok=True)
