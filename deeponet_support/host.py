"""The CPU's share of the work, and its threads."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager

import jax

interrupted = threading.Event()  # set by whoever catches Ctrl-C


def cores() -> int:
    """Those that this process may use: on a cluster, far fewer than the node has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def on_host() -> AbstractContextManager:
    """For small work, which takes longer to compile for a GPU than to do on the CPU."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.default_device(jax.devices("cpu" if has_cpu else None)[0])


def meanwhile(function: Callable, *arguments: object) -> Future:
    """Begin this in a thread of its own, on the caller's device and in its precision."""
    future: Future = Future()
    device, x64 = jax.default_device.value, jax.enable_x64.value

    def work() -> None:
        try:
            with jax.default_device(device), jax.enable_x64(x64):
                future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name=__name__, daemon=True).start()
    atexit.unregister(_leave)  # last in, first out: it must run before JAX's own handlers
    atexit.register(_leave)
    return future


def _leave() -> None:
    """A compilation cannot be stopped, and JAX crashes if it is torn down in the middle of one."""
    for thread in threading.enumerate():
        if thread.name != __name__:
            continue
        if interrupted.is_set() or getattr(sys, "last_type", None) is KeyboardInterrupt:
            sys.stdout.flush()
            os._exit(130)
        thread.join()
