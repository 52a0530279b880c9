"""The CPU's share of the work, and its threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax


def on_host() -> AbstractContextManager:
    """For small work, which takes longer to compile for a GPU than to do on the CPU."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.default_device(jax.devices("cpu" if has_cpu else None)[0])


def meanwhile(function: Callable, *arguments: object) -> Future:
    """Begin such work in a thread of its own."""

    def work() -> Any:
        with on_host():
            return function(*arguments)

    threads = ThreadPoolExecutor(1)
    future = threads.submit(work)
    threads.shutdown(wait=False)
    return future
