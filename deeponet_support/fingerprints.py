"""A result belongs to the code and the data that made it."""

import dis
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from .method import Method
from .problems import Task, channel_scale

LIBRARIES = {"jax", "jaxlib", "optax", "numpy", "scipy", "deeponet_support"}
LIBRARIES |= sys.stdlib_module_names
WRAPPED = "__wrapped__ __func__ __self__ fget fun func args keywords"  # by `jit`, `partial`, ...
TOLERANCE = 1e-5  # so that another machine's rounding passes


def of_code(method: Method, *more: object) -> str:
    """A digest of the code and constants that the method can reach, less comments and docstrings.

    It reads them from memory, and so sees a notebook's edit as it does a file's."""
    roots = [getattr(method, name) for name in Method.__annotations__]
    return hashlib.sha256(ascii(list(_contents([roots, more], {}))).encode()).hexdigest()[:16]


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in LIBRARIES


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for each in dis.get_instructions(code):
        nested = isinstance(each.argval, CodeType)
        yield from _instructions(each.argval) if nested else [(each.opname, each.argval)]


def _contents(x: Any, seen: dict[int, Any], names: tuple = ()) -> Iterator[object]:
    """`names` are those in the code that refers to x, which say what it takes from a module."""
    parts: Any = ()
    if isinstance(x, str | bytes | Number | slice | None):
        yield x
    elif isinstance(x, np.ndarray | jax.Array) and x.dtype.name.startswith(("f", "i", "u", "b")):
        yield x.shape, hashlib.sha256(np.asarray(x, np.float32).tobytes()).hexdigest()
    elif isinstance(x, tuple):
        yield len(x)
        parts = x
    elif isinstance(x, ModuleType):
        yield "module" if _is_ours(x.__name__) else x.__name__
        parts = [vars(x)[name] for name in names if name in vars(x) and _is_ours(x.__name__)]
    elif id(x) not in seen:
        seen[id(x)] = x  # kept, so that no other object takes its id
        if isinstance(x, Mapping | list):
            parts = x.items() if isinstance(x, Mapping) else x
        elif isinstance(x, set | frozenset):
            parts = sorted(map(repr, x))
        elif isinstance(x, FunctionType):
            yield from _of_function(x, seen)
        elif isinstance(x, type) and _is_ours(x.__module__):
            members = {k: v for k, v in vars(x).items() if not k.startswith("__annotate")}
            parts = [x.__bases__, *(v for k, v in members.items() if k[:2] != "__" or callable(v))]
        elif _is_ours(type(x).__module__):
            parts = type(x), getattr(x, "__dict__", None)
        else:  # a library's object, which may wrap a function of ours
            yield getattr(x, "__name__", type(x).__name__)
            parts = [getattr(x, name, None) for name in WRAPPED.split()]
    for part in parts:
        yield from _contents(part, seen)


def _of_function(function: FunctionType, seen: dict[int, Any]) -> Iterator[object]:
    steps, names = [("library", function.__qualname__)], ()  # type: list, tuple
    if _is_ours(function.__globals__.get("__name__")):
        steps = list(_instructions(function.__code__))
        names = tuple(dict.fromkeys(name for _, name in steps if isinstance(name, str)))
    used = [function.__globals__.get(name) for step, name in steps if step == "LOAD_GLOBAL"]
    used += [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
    for part in steps, function.__defaults__, function.__kwdefaults__, *used:
        yield from _contents(part, seen, names)


def of_task(task: Task) -> dict[str, list[float]]:
    """Every number of a user's task. Its name will not do, since that follows their last bits."""

    def of_array(x: np.ndarray) -> list[float]:
        x = x if x.ndim == 3 else x[None]
        scale, draw = channel_scale(x), np.random.RandomState(0)  # NumPy never changes this stream
        within, across = draw.normal(size=x[0].size), draw.normal(size=(4, len(x)))
        likeness = across @ [scale.standardise(each).ravel() @ within for each in x] / x.size**0.5
        place = np.arcsinh(np.divide(scale.shift, scale.size)), np.log(scale.size) / 10
        return np.hstack([1.0, likeness, *place]).tolist()

    problem, train, test = task
    arrays = {"sensors": problem.sensors, "box": problem.box}
    arrays |= {f"training {name}": x for name, x in train._asdict().items()}
    arrays |= {f"held-out {name}": x for name, x in test._asdict().items()}
    found = {name: of_array(x) for name, x in arrays.items() if x is not None}
    words: list = [problem.token_encoding, problem.query_encoding, problem.readout_norm]
    words += [list(problem.conditions), {name: np.shape(x) for name, x in arrays.items()}]
    digest = hashlib.sha256(json.dumps(words, default=float).encode()).digest()
    return found | {"shapes and encodings": list(map(float, digest[:8]))}


def differences(saved: Mapping[str, list], now: Mapping[str, list]) -> list[str]:
    """The names of the saved parts that no longer have the same numbers."""
    gaps = {k: np.subtract(x, now[k]) for k, x in saved.items() if len(x) == len(now.get(k, []))}
    norm = np.linalg.norm
    return [k for k, x in saved.items() if k not in gaps or norm(gaps[k]) > TOLERANCE * norm(x)]
