"""The command line's exit status for each way to fail."""

import sys
from collections.abc import Callable

import jax

from solvers import Refusal

from . import host


class Diverged(FloatingPointError):
    """The loss is no longer finite."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def exit_status(work: Callable[[], object]) -> int:
    """Do the work. Our own refusals become one line; a bug keeps its traceback."""
    try:
        work()
    except (Refusal, OSError, Diverged) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, Diverged) else 2
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error).lower():
            raise
        print("error: out of memory: lower --functions, --points or --width", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        host.interrupted.set()
        print("stopped: the same command resumes from the last checkpoint", file=sys.stderr)
        return 130
    return 0
