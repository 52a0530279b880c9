"""The CPU's share of the work, and its threads."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from scipy.linalg import cython_lapack


def on_host() -> AbstractContextManager:
    """For small work, which takes longer to compile for a GPU than to do on the CPU."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.default_device(jax.devices("cpu" if has_cpu else None)[0])


def meanwhile(function: Callable, *arguments: Any) -> Future:
    """Begin such work in a thread of its own."""

    def work() -> Any:
        with on_host():
            return function(*arguments)

    threads = ThreadPoolExecutor(1)
    future = threads.submit(work)
    threads.shutdown(wait=False)
    return future


@contextmanager
def one_lapack_thread() -> Iterator[None]:
    """JAX factorises with SciPy's OpenBLAS, whose threads then spin on the cores that JAX needs."""
    library = ctypes.CDLL(cython_lapack.__file__)
    if not hasattr(library, "scipy_openblas_set_num_threads"):  # SciPy has another BLAS here
        yield
        return
    threads = library.scipy_openblas_get_num_threads()
    library.scipy_openblas_set_num_threads(1)
    try:
        yield
    finally:
        library.scipy_openblas_set_num_threads(threads)
