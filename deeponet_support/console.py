"""Lines for the user: news on stdout, and warnings on stderr."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

PATIENCE = 8  # seconds without a line
_last_line = 0.0  # when it was said
_doing: list[str] = []  # the innermost piece of work is the last


def say(text: str) -> None:
    """Print at once, escaping what the console or pipe cannot encode."""
    global _last_line
    _last_line = monotonic()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


@contextmanager
def busy(doing: str) -> Iterator[None]:
    """Show signs of life during a long piece of work."""
    done, begun = threading.Event(), monotonic()

    def remind() -> None:
        while not done.wait(1):
            if monotonic() - max(_last_line, begun - PATIENCE / 2) > PATIENCE:
                say(f"still {[doing, *_doing][-1]}")

    _doing.append(doing)
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        _doing.pop()
