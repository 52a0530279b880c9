"""Turn the layouts in which people keep operator data into one: `Functions`.

Each layout offers every reading of the arrays that fits their shapes. Exactly one must remain,
or the user chooses with --layout. docs/own-data.md lists the layouts.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from deeponet_support.console import say
from deeponet_support.problems import unit_box
from solvers import InputError, unit_grid

from .array_files import read_arrays
from .csv_tables import Table, read_table

MAX_CHANNELS = 8  # a longer last axis of gridded data is taken for an axis of the grid
BY_ROWS = "give a row for each function"
FNO_CHANNELS = {  # where those of `a` and of `u` are
    "fno": ("none", "none"),
    "fno-input-channels": ("last", "none"),
    "fno-output-channels": ("none", "last"),
    "fno-channels": ("last", "last"),
}


class Functions(NamedTuple):
    inputs: np.ndarray  # (N, m, c_a)
    points: Any = None  # (P, d) or (N, P, d)
    values: Any = None  # (N, P, c_u)
    sensors: Any = None  # (m, d_s), if the file gives them
    coordinates: tuple[str, ...] = ("x", "y", "z")
    columns: Mapping[str, dict[str, str]] = {}  # of tables: for each role, their names and units


class Reading(NamedTuple):
    read: Callable[[], Functions]
    offered: bool = True  # if not, it is taken only when --layout names it


type Readings = dict[str, Reading]


def _joined(name: str, entries: list) -> np.ndarray:
    """One array from the entries of NumPy's object array or MATLAB's cell array."""
    try:
        array = np.array(entries)
    except ValueError:
        need = "all functions need the same number of sensors, and of points"
        raise InputError(f"'{name}' holds arrays of different sizes: {need}") from None
    if array.ndim == 3 and array.shape[1] == 1 and isinstance(entries[0], np.ndarray):
        return array[:, 0] if array.shape[2] > 3 else array  # MATLAB saves a vector as a row
    return array


def _numbers(name: str, array: Any) -> np.ndarray:
    if isinstance(array, list):
        array = _joined(name, array)
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"'{name}' is not an array of real numbers")
    if array.size == 0:
        raise InputError(f"'{name}' is empty")
    if not np.isfinite(array).all():
        index = np.unravel_index(np.isfinite(array).argmin(), array.shape)
        raise InputError(f"'{name}' holds NaN or infinity, first at {list(map(int, index))}")
    return array if array.dtype in (np.float32, np.float64) else array.astype(float)


def _positions(x: np.ndarray, count: int | None) -> np.ndarray:
    """A vector of positions, which MATLAB saves as a row, becomes a column."""
    is_row = x.shape == (1, count) or (count != 1 and x.shape[:-1] == (1,) and x.size > 3)
    return x.reshape(-1, 1) if x.ndim == 1 or is_row else x


def _aligned(inputs: np.ndarray, points: Any = None, values: Any = None) -> Functions:
    """One entry for each function. Every other layout ends here, for its checks."""
    for name, array in ("inputs", inputs), ("values", values):
        if array is not None and array.ndim not in (2, 3):
            raise InputError(f"{name} have shape {array.shape}: {BY_ROWS}")
    inputs = np.atleast_3d(inputs)
    if points is None:
        if values is not None:
            raise InputError("there are values, but no points")
        return Functions(inputs)

    count = None if values is None else values.shape[1]
    if values is None and points.ndim == 2 and points.shape[1] > 3:
        count = points.shape[1]  # too many to be coordinates
    points = _positions(points, count)
    if points.shape == (len(inputs), count) and not count == len(inputs) <= 3:
        points = points[..., None]  # each function has its own points on a line
    if points.ndim > 3 or points.shape[-1] > 3:
        need = "need (P, d) or (N, P, d), with d <= 3. Are they transposed?"
        raise InputError(f"points have shape {points.shape}: {need}")
    if points.ndim == 3 and len(points) != len(inputs):
        raise InputError(f"{len(inputs)} input functions, but points for {len(points)}")
    if values is not None:
        values = np.atleast_3d(values)
        fits = len(values) == len(inputs) and count == points.shape[-2]
        if not fits and len(values) == points.shape[-2]:
            raise InputError(f"values of shape {values.shape[:2]} look transposed: {BY_ROWS}")
        if len(values) != len(inputs):
            if len(values) == inputs.shape[1]:
                raise InputError(f"inputs of shape {inputs.shape[:2]} look transposed: {BY_ROWS}")
            raise InputError(f"{len(inputs)} input functions, but values for {len(values)}")
        if count != points.shape[-2]:
            raise InputError(f"{points.shape[-2]} points, but {count} values for each function")
    if points.ndim == 3 and (points == points[0]).all():
        points = points[0]
    return Functions(inputs, points, values)


def _stack(groups: dict[Any, Any], what: str) -> np.ndarray:
    (first, rows), *others = groups.items()
    for label, other in others:
        if len(other) != len(rows):
            raise InputError(
                f"function {first} has {len(rows)} {what}, but function {label} has "
                f"{len(other)}: all need the same number"
            )
    return np.array(list(groups.values()))


def _rows(inputs: np.ndarray, points: Any = None, values: Any = None) -> Functions:
    """One row for each point, with its function's readings repeated. Rows may be in any order."""
    if points is None:
        raise InputError("there are inputs, but no points")
    if points.ndim == 3:  # still grouped as (function, point, ...)
        inputs, points = (x.reshape(-1, *x.shape[2:]) for x in (inputs, points))
        values = None if values is None else values.reshape(-1, *values.shape[2:])
    points = _positions(points, len(inputs))
    values = None if values is None else _positions(values, len(inputs))
    lengths = [len(x) for x in (inputs, points, values) if x is not None]
    if len(set(lengths)) > 1:
        raise InputError(f"inputs, points and values need a row for each point, but have {lengths}")
    groups: dict[bytes, list[int]] = {}
    for i, row in enumerate(inputs):
        groups.setdefault(row.tobytes(), []).append(i)
    rows = _stack(dict(enumerate(groups.values())), "points")
    return _aligned(inputs[rows[:, 0]], points[rows], None if values is None else values[rows])


def _plain(*arrays: Any) -> Readings:
    return {"plain": Reading(partial(_aligned, *arrays))}


def _triples(*arrays: Any) -> Readings:
    return {"triples": Reading(partial(_rows, *arrays))}


def _branch_trunk(name: str, inputs: np.ndarray, points: Any, values: Any) -> Readings:
    """DeepXDE's and Lu's arrays are aligned, or have a row for each point."""
    aligned, rows = (partial(read, inputs, points, values) for read in (_aligned, _rows))
    if points is None or points.ndim > 2 or len(points) != len(inputs):
        return {f"{name}-aligned": Reading(aligned)}
    if values is not None and values.shape[:2] != (len(inputs), len(points)):
        return {f"{name}-rows": Reading(rows)}
    # With no values to show it, rows show in that every function's readings are repeated.
    repeated = values is None and min(Counter(row.tobytes() for row in inputs).values()) > 1
    return {f"{name}-aligned": Reading(aligned, not repeated), f"{name}-rows": Reading(rows)}


def _burgers(inputs: np.ndarray, output: Any) -> Readings:
    """`output` is (N, t, x) by custom. The initial condition tells if it was transposed."""
    if output is None:
        same = partial(_aligned, inputs)
        return {"burgers-tx": Reading(same), "burgers-xt": Reading(same, offered=False)}
    if output.ndim != 3:
        raise InputError(f"'output' has shape {output.shape}: need (N, t, x)")

    def read(u: np.ndarray) -> Functions:
        functions = _aligned(inputs, unit_grid(*u.shape[1:]), u.reshape(len(u), -1))
        return functions._replace(coordinates=("x", "t"))

    both = {"burgers-tx": output.swapaxes(1, 2), "burgers-xt": output}  # each as (N, x, t)
    fitting = {k: u for k, u in both.items() if u.shape[:2] == inputs.shape}
    slack = 1e-3 * np.ptp(inputs)
    proven = {k: u for k, u in fitting.items() if np.abs(u[..., 0] - inputs).max() <= slack}
    return {k: Reading(partial(read, u)) for k, u in (proven or fitting or both).items()}


def _grid_forms(x: Any) -> dict[str, Any]:
    """The array as (N, *grid, channels), for each place where its channels may be."""
    if x is None:
        return dict.fromkeys(["none", "last", "first"])
    forms = {}
    bare = x[..., 0] if x.ndim > 2 and x.shape[-1] == 1 else x
    if 2 <= bare.ndim <= 4:
        forms["none"] = bare[..., None]
    if 3 <= bare.ndim <= 5 and bare.shape[-1] <= MAX_CHANNELS:
        forms["last"] = bare
    if 3 <= x.ndim <= 5 and x.shape[1] <= MAX_CHANNELS and x.shape[2] > 1:
        forms["first"] = np.moveaxis(x, 1, -1)  # as PyTorch keeps them
    if not forms:
        need = f"a 1-, 2- or 3-D grid, with at most {MAX_CHANNELS} channels before or after it"
        raise InputError(f"an array has shape {x.shape}: each function needs {need}")
    return forms


def _fno(a: np.ndarray, u: Any) -> Readings:
    """Both lie on regular grids. A short first or last axis may be the grid's, or hold channels."""

    def flat(x: Any) -> tuple[Any, ...]:
        return unit_grid(*x.shape[1:-1]), x.reshape(len(x), -1, x.shape[-1])

    def read(a: np.ndarray, u: Any) -> Functions:
        sensors, inputs = flat(a)
        return _aligned(inputs, *(() if u is None else flat(u)))._replace(sensors=sensors)

    a_forms, u_forms = both = _grid_forms(a), _grid_forms(u)
    readings = {}
    for name, (i, j) in FNO_CHANNELS.items():
        if i in a_forms and j in u_forms:
            offered = u is not None or j == "none"  # with no u, its channels make no difference
            readings[name] = Reading(partial(read, a_forms[i], u_forms[j]), offered)
    if "first" in a_forms or "first" in u_forms:
        first = [forms.get("first", next(iter(forms.values()))) for forms in both]
        if readings:  # a first axis of length 1 is not worth a question
            moved = [forms.get("first") for forms in both]
            offered = any(x is not None and x.shape[-1] > 1 for x in moved)
        else:  # what only u settles would be open again when predicting
            offered = len(a_forms) == 1
        readings["fno-channels-first"] = Reading(partial(read, *first), offered)
    return readings


# Each layout's readings, and its keys: for the training functions, then for the held-out ones.
LAYOUTS: dict[str, tuple[Callable[..., Readings], list[str]]] = {
    "plain": (_plain, ["inputs points values", "test_inputs test_points test_values"]),
    "deepxde": (partial(_branch_trunk, "deepxde"), ["X[0] X[1] y"]),
    "lu": (partial(_branch_trunk, "lu"), ["X_train0 X_train1 y_train", "X_test0 X_test1 y_test"]),
    "triples": (_triples, ["u_train y_train s_train", "u_test y_test s_test"]),
    "burgers": (_burgers, ["input output"]),
    "fno": (_fno, ["a u"]),
}
KEYS = {key for _, parts in LAYOUTS.values() for keys in parts for key in keys.split()}
KEYS |= {"X", "sensors", "test_sensors", "x", "z", "t"}


def _candidates(arrays: dict, layout: str | None, labelled: bool) -> dict[str, list[list[str]]]:
    """The layouts whose keys the file has, and those keys for each of its one or two parts."""
    found, faults = {}, []
    for family, (_, parts) in LAYOUTS.items():
        present = [keys.split() for keys in parts if keys.split()[0] in arrays]
        lacking = [key for keys in present for key in keys if key not in arrays]
        if labelled and lacking:
            faults.append(f"has '{present[0][0]}' but no '{lacking[0]}'")
        elif present:
            found[family] = present
    if not found:
        wanted = "; or ".join(parts[0].replace(" ", ", ") for _, parts in LAYOUTS.values())
        fault = faults[0] if faults else "no known layout fits"
        raise InputError(f"{fault}. The keys that are read are {wanted}")
    if layout and (family := layout.split("-")[0]) in found:
        return {family: found[family]}
    if labelled:
        return found

    # Training passes over a lone key, such as a coefficient `a`, so predicting must too.
    def count(parts: list[list[str]]) -> int:
        held = [arrays[key] for key in parts[0] if key in arrays]
        return min(2, sum(isinstance(x, list) or np.size(x) > 1 for x in held))

    most = max(map(count, found.values()))
    return {family: parts for family, parts in found.items() if count(parts) == most}


def _choose(arrays: dict, layout: str | None, labelled: bool) -> tuple[str, list, list]:
    """The one reading of the arrays: its name, the keys that it uses, and its one or two parts."""
    arrays = dict(arrays)
    pair = arrays.get("X", [])  # NumPy stacks a pair of equal shapes into one array
    if (isinstance(pair, list) or np.ndim(pair) > 2) and len(pair) == 2:
        arrays["X[0]"], arrays["X[1]"] = pair
    if "test_inputs" in arrays and "points" in arrays:
        arrays.setdefault("test_points", arrays["points"])

    def numbers(keys: list[str]) -> list:
        return [_numbers(key, arrays[key]) if key in arrays else None for key in keys]

    options, used = {}, {}
    for family, present in _candidates(arrays, layout, labelled).items():
        parts = [LAYOUTS[family][0](*numbers(keys)) for keys in present]
        for name in parts[0]:
            if all(name in part for part in parts):
                options[name] = [part[name] for part in parts]
                used[name] = [key for keys in present for key in keys if key in arrays]
    if not options:
        raise InputError("its training and test arrays are laid out differently")
    offered = [name for name in options if all(reading.offered for reading in options[name])]
    if layout not in options and (layout or len(offered) != 1):
        problem = "can be read in several ways" if offered else "its layout is in doubt"
        problem = f"cannot be read as {layout}" if layout else problem
        raise InputError(f"{problem}; choose --layout {' or --layout '.join(offered or options)}")
    name = layout or offered[0]
    return name, used[name], [reading.read() for reading in options[name]]


def _refuse_dropped_keys(arrays: dict[str, Any], name: str, used: list[str]) -> None:
    for key in sorted(arrays.keys() - used):
        if re.fullmatch(r"(test_)?(inputs|points|values|sensors)|\w_(train|test)\d?", key):
            raise InputError(f"layout {name} has no place for '{key}': complete or drop it")
        if key not in ("x", "y", "z", "t") or not name.startswith(("fno", "burgers")):
            continue
        axis = np.squeeze(arrays[key])
        steps = np.diff(axis) if axis.ndim == 1 and axis.dtype.kind in "iuf" else np.zeros(0)
        if not np.allclose(steps, steps[:1], 1e-2, 0):
            raise InputError(f"layout {name} is an even grid, but '{key}' is not: use plain keys")


def _with_sensors(part: Functions, key: str, arrays: dict[str, Any]) -> Functions:
    _, m, channels = part.inputs.shape
    if key in arrays:
        sensors = _positions(_numbers(key, arrays[key]), m)
        if sensors.ndim != 2 or len(sensors) != m:
            hint = ": is either array transposed?"
            raise InputError(f"'{key}' has shape {sensors.shape}, for {m} readings{hint}")
        return part._replace(sensors=sensors)
    if part.sensors is None and m <= MAX_CHANNELS < channels:
        raise InputError(
            f"inputs have {m} sensors of {channels} channels. If so, give 'sensors'; "
            "if they are transposed, put the channels last"
        )
    return part


def _on_a_line(part: Functions) -> Functions:
    """With no values to count, a row of 2 or 3 positions on a line looks like a single point."""
    points = part.points
    if part.values is not None or points is None or points.ndim == 3 or points.shape[1] == 1:
        return part
    if len(points) not in (1, len(part.inputs)):
        return part
    is_shared = (points == points[0]).all()
    return part._replace(points=points[0, :, None] if is_shared else points[..., None])


def sensor_order(given: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    """The order that puts the `given` sensors where the `wanted` ones are, if there is one."""
    if given.shape != wanted.shape:
        return None
    given, wanted = map(unit_box(wanted).standardise, (given, wanted))
    gap = KDTree(wanted).query(wanted, k=[2])[0].min()
    rounding = np.clip(gap / 4, 1e-6, 1e-4)  # as to four decimals
    for order in np.arange(len(given)), KDTree(given).query(wanted)[1]:
        if np.abs(given[order] - wanted).max() <= rounding and len(set(order)) == len(order):
            return order
    return None


def match_columns(known: Mapping[str, Any], new: Mapping[str, Any], whose: str) -> None:
    """Columns are sorted by name, so the same names are in the same order."""
    for role in known.keys() & new.keys():
        old, now = known[role], new[role]
        if old and now and list(old) != list(now):
            raise InputError(f"the {role} of {whose} are {list(now)}, not {list(old)}: rename them")
        for name in old.keys() & now.keys():
            units = [re.sub(r"[^ -~]", "?", unit) for unit in (old[name], now[name])]
            if all(units) and units[0] != units[1]:
                raise InputError(f"{name} is in {units[1]} in {whose}, not {units[0]}: convert it")


def _paired(inputs: Table, values: Table) -> dict[str, np.ndarray]:
    """The values of each function, in the order of the inputs."""
    labels = [list(table.functions) for table in (inputs, values)]
    if re.search("[\udc80-\udcff]", "".join(labels[0] + labels[1])):  # letters that are not UTF-8
        plain = [[re.sub(r"[^ -~]", "?", label) for label in each] for each in labels]
        labels = plain if all(len(set(each)) == len(each) for each in plain) else labels
    if unpaired := set(labels[0]) ^ set(labels[1]):
        both = f"{inputs.path} and {values.path.name}"
        raise InputError(f"function {min(unpaired)} is in only one of the two tables, {both}")
    rows = dict(zip(labels[1], values.functions.values(), strict=True))
    return {label: rows[label] for label in labels[0]}


def _from_tables(inputs: Table, values: Table | None) -> Functions:
    readings = _stack(inputs.functions, f"readings in {inputs.path}")
    d_s = len(inputs.coordinates)
    sensors = readings[0, :, :d_s] if d_s else None
    if sensors is not None:
        for i, label in enumerate(inputs.functions):
            if (order := sensor_order(readings[i, :, :d_s], sensors)) is None:
                fault = f"function {label} has sensors at other positions than the first"
                raise InputError(f"{inputs.path}: {fault}, but all must share them")
            readings[i] = readings[i, order]
    columns = {"sensor coordinates": inputs.coordinates, "input channels": inputs.channels}
    if values is None:
        return Functions(readings[..., d_s:], sensors=sensors, columns=columns)
    if not (d := len(values.coordinates)):
        found = ", ".join(["function", *values.channels, *values.ignored])
        raise InputError(f"{values.path} needs a coordinate column, x, y, z or t. It has {found}")
    if d > 3:
        raise InputError(f"{values.path} has the coordinates x, y, z and t: the limit is 3")
    rows = _stack(_paired(inputs, values), f"points in {values.path}")
    known = rows[..., d:] if values.channels else None
    functions = _aligned(readings[..., d_s:], rows[..., :d], known)
    columns |= {"coordinates": values.coordinates, "output channels": values.channels}
    return functions._replace(sensors=sensors, coordinates=(*values.coordinates,), columns=columns)


def _read_folder(folder: Path, decimal: str | None, labelled: bool) -> list[Functions]:
    files = {path.name.lower(): path for path in folder.iterdir()}

    def table(name: str, channel: str, needed: bool) -> Any:
        if name not in files:
            if needed:
                tables = ", ".join(sorted(file for file in files if file.endswith(".csv")))
                raise InputError(f"{folder} has no {name}. Its tables are: {tables or 'none'}")
            return None
        found = read_table(files[name], channel, decimal, labelled=needed)
        ignored = f"; ignored {', '.join(found.ignored)}" if found.ignored else ""
        say(f"{files[name]}: columns {', '.join(found.coordinates | found.channels)}{ignored}")
        return found

    parts = []
    for prefix in "", "test_":
        if not prefix or files.keys() & {"test_inputs.csv", "test_values.csv"}:
            inputs = table(f"{prefix}inputs.csv", "input", True)
            parts.append(_from_tables(inputs, table(f"{prefix}values.csv", "value", labelled)))
    match_columns(parts[0].columns, parts[-1].columns, f"the test tables in {folder}")
    return parts


def read(
    path: Path,
    layout: str | None = None,
    decimal: str | None = None,
    labelled: bool = True,
    d: int | None = None,
) -> list[Functions]:
    """The functions in a file or a folder: one set, or a training set and a held-out one.

    Unless `labelled`, the values may be missing. The model's number of coordinates, `d`, then
    settles what their shape would have.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.is_dir() or path.name.lower() in ("inputs.csv", "values.csv"):
        return _read_folder(path if path.is_dir() else path.parent, decimal, labelled)
    if path.suffix.lower() == ".csv":
        raise InputError(f"{path}: CSV data is a folder that holds inputs.csv and values.csv")

    arrays = read_arrays(path, KEYS)
    try:
        name, used, parts = _choose(arrays, layout, labelled)
        own = "test_sensors" if "test_sensors" in arrays and len(parts) == 2 else "sensors"
        keys = ["sensors", own]
        parts = [_with_sensors(part, key, arrays) for part, key in zip(parts, keys, strict=False)]
        taken = [*used, *keys, *["X"] * ("X[0]" in used)]
        if not layout:
            _refuse_dropped_keys(arrays, name, taken)
    except ValueError as error:
        keys_found = ", ".join(arrays) or "none"
        raise InputError(f"{path} (keys: {keys_found}): {error}") from None
    ignored = ", ".join(key for key in arrays if key not in taken)
    say(f"{path}: layout {name} ({', '.join(used)})" + (f"; ignored {ignored}" if ignored else ""))
    return [_on_a_line(part) for part in parts] if d == 1 else parts
