"""Lines for the user, and a command's exit status for each way to fail."""

import sys
from collections.abc import Callable

from solvers import InputError


def say(text: str) -> None:
    """Print at once, escaping what the console or pipe cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def exit_status(work: Callable[[], object]) -> int:
    """Do the work. Bad input becomes one line; a bug keeps its traceback."""
    try:
        work()
    except (InputError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2
    except (MemoryError, RuntimeError, ValueError) as error:  # JAX raises each of these for it
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
        if not (exhausted or isinstance(error, MemoryError)):
            raise
        print("error: out of memory: lower --functions, --points or --width", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stopped: the same command resumes from the last checkpoint", file=sys.stderr)
        return 130
    return 0
