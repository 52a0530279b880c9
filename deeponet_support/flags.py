"""The command line: a flag for each setting, and an exit status for each way to fail."""

import argparse
import sys
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import jax


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def make_parser(
    config_class: Any, description: str, without: Collection[str] = (), **choices: Collection[str]
) -> argparse.ArgumentParser:
    """A flag for each setting and each option of `run_seeds`. Settings not given stay absent."""
    parser = _Parser(description=description, argument_default=argparse.SUPPRESS)
    parser.epilog = "Defaults: dr, variant 2, data, depth 1; the rest from the cpu preset."
    add = parser.add_argument
    for each in fields(config_class):
        if each.name not in without:
            allowed = choices.get(each.name, each.metadata["choices"])
            add(flag(each.name), type=each.type, help=each.metadata["help"], choices=allowed)
    add("--seeds", type=int, nargs="+", default=[0], help="one run for each (default: 0)")
    add("--out", type=Path, default=None, help="folder for the results (default: under runs/)")
    add("--checkpoint-every", type=int, default=1000, help="steps between saves (default: 1000)")
    add("--start", type=Path, default=None, metavar="CHECKPOINT", help="train this model further")
    return parser


def exit_status(work: Callable[[], object]) -> int:
    """Do the work. A failure that the user can mend becomes one line, not a traceback."""
    try:
        work()
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error).lower():
            raise
        print("error: out of memory: lower --functions, --points or --width", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stopped: the same command resumes from the last checkpoint", file=sys.stderr)
        return 130
    return 0
