"""Set before NumPy and JAX load, in each test worker and each process that a test starts."""

import gc
import os
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the workers already fill the cores
# Compiling is most of the suite's time, and many tests compile the same small programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")
gc.set_threshold(100_000)  # tracing makes millions of small objects
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
