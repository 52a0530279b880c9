"""Read a CSV table of functions, however a spreadsheet or a person saved it.

A table has one row for each function and position. Its header names a `function` column, any
of the coordinates x, y, z and t (or time), and one column for each channel.
"""

import csv
import json
import math
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from solvers import InputError

MAX_BYTES = 10**8
TIME = r".?s|\w*sec\w*|min\w*|h|hrs?|hours?|d|days?|weeks?|months?|a|yrs?|years?|steps?"
SPACE = rf".?.?m|\w*met(er|re)s?|in\w*|ft|feet|px|pixels?|rad\w*|deg(rees?)?|.?hz|\W|{TIME}"
PURE = r"|-|1|a\.?u\.?|units?|norm\w*|non-?dim\w*|dimensionless|./."
COORDINATES = {"x": SPACE, "y": SPACE, "z": SPACE, "t": TIME}  # and the units that each may have

type Rows = dict[int, list[str]]  # by line


class Table(NamedTuple):
    path: Path
    coordinates: dict[str, str]  # name -> unit
    channels: dict[str, str]
    ignored: list[str]
    functions: dict[str, np.ndarray]  # label -> (rows, coordinates + channels)


def _lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES / 1e6:g} MB: save it as .npz")
    raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw), "surrogateescape")  # labels stay distinct
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text.rstrip("\x1a").splitlines(keepends=True)


def _bare(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell)  # macOS may keep an accent apart from its letter
    return " ".join(cell.replace("\udca0", " ").split())  # a no-break space, as Windows saves it


def _name(cell: str) -> str:
    """A column's name, less its case, its unit in brackets, and NumPy's comment mark."""
    name = re.sub(r"[(\[].*", "", _bare(cell)).strip(" #").lower()
    return "t" if name == "time" else name


def _unit(cell: str) -> str:
    found = re.search(r"[(\[](.*)[)\]]", cell)
    return found[1].strip() if found else ""


def _header_and_rows(path: Path, channel: str, labelled: bool) -> tuple[list[str], Rows]:
    """The header is the first line that names a function, and a channel or else a coordinate."""
    lines = _lines(path)
    for start, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_name(cell) for cell in cells]
            has_channel = any(name.startswith(channel) for name in header)
            has_points = not labelled and any(name in COORDINATES for name in header)
            if "function" in header and (has_channel or has_points):
                reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                rows = [(start + 1 + reader.line_num, [*map(_bare, row)]) for row in reader]
                return cells, {number: row for number, row in rows if any(row)}
    wanted = f"'{channel}'" if labelled else "x, y, z or t"
    raise InputError(
        f"{path} has no header with the columns 'function' and {wanted}. "
        f"It begins {_bare(lines[0])[:200]!r}"
    )


def _column(rows: Rows, index: int) -> list[str]:
    return [row[index] if index < len(row) else "" for row in rows.values()]


def _decimal_mark(path: Path, cells: list[tuple[int, str]]) -> str:
    """Whichever of point and comma some number proves to be the decimal mark."""
    thousands = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
    marked = [(line, cell) for line, cell in cells if "," in cell or "." in cell]
    proofs = {}
    for line, cell in marked:
        if not thousands.fullmatch(cell):
            proofs[max(".,", key=cell.rfind)] = line, cell
    if len(proofs) == 2:
        where = " and ".join(f"{cell!r} on line {line}" for line, cell in proofs.values())
        raise InputError(f"{path} mixes decimal points and commas: {where}")
    if marked and not proofs:
        line, cell = marked[0]
        raise InputError(
            f"{path}, line {line}: {cell!r} may have decimals or thousands; "
            "choose with --decimal point or --decimal comma"
        )
    return next(iter(proofs), ".")


def _number(path: Path, line: int, cell: str, mark: str) -> float:
    whole, found, fraction = cell.replace("−", "-").partition(mark)
    group = "[,'’\udc92 ]" if mark == "." else "[.'’\udc92 ]"
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+", whole):
        whole = re.sub(group, "", whole)
    try:
        number = float(f"{whole}.{fraction}" if found else whole.replace(".", "?"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{path}, line {line}: {cell!r} is not a finite number")
    return number


def _counts_rows(cells: list[str]) -> bool:
    """Whether these are the numbers of the table's rows, as pandas and R write them."""
    return any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1))


def _told_apart(places: list[tuple], cells: list[str]) -> str | None:
    """A function with different cells at one position: their column may be a position too.

    A place is a row's function and coordinates. With no coordinates, all its rows share one.
    """
    seen: dict[tuple, str] = {}
    for place, cell in zip(places, cells, strict=True):
        if cell and seen.setdefault(place, cell) != cell:
            return place[0]
    return None


def _scattered_position(name: str, places: list[tuple], cells: list[str]) -> str | None:
    """A function whose rows differ in this column, if its numbers may be a further coordinate.

    Scattered points differ in every coordinate, so no two rows need share the ones that we know.
    """
    if not all(re.fullmatch(r"[-+−]?[\d.,'’ ]*\d[.,]?([eE][-+]?\d+)?", cell) for cell in cells):
        return None
    names_an_axis = set(re.split(r"[^a-z]+", name)) & {*COORDINATES, "time"}
    if not names_an_axis and all(cell.isdigit() for cell in cells):  # a node's number, or a flag
        return None
    functions = {place[0] for place in places}
    points = {place[1:] for place in places}
    is_shared = len(set(places)) == len(functions) * len(points)
    if is_shared and _told_apart([("all", *place[1:]) for place in places], cells):
        return None  # it differs between functions at one point, so it was measured there
    return _told_apart([place[:1] for place in places], cells)


def read_table(
    path: Path, channel: str, decimal: str | None = None, labelled: bool = True
) -> Table:
    """The table whose channels are the columns that start with `channel`, sorted by name.

    Unless `labelled`, those columns may be missing, or all blank.
    """
    try:
        titles, rows = _header_and_rows(path, channel, labelled)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV table: {error}") from error
    header = list(map(_name, titles))
    units = dict(zip(header, map(_unit, titles), strict=True))
    coordinates = [name for name in COORDINATES if name in header]
    for name in coordinates:
        if not re.fullmatch(f"{COORDINATES[name]}|{PURE}", units[name].lower()):
            raise InputError(
                f"{path}: the column {name!r} is in {units[name]!r}, which is no unit for that "
                f"coordinate. Call it {channel}_{name} if it is a channel, or else drop the unit"
            )
    channels = [name for name in header if name.startswith(channel)]
    channels.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    if not labelled and not any(any(_column(rows, header.index(name))) for name in channels):
        channels = []
    used = ["function", *coordinates, *channels]
    if any(header.count(name) > 1 for name in used):
        raise InputError(f"{path} names a column twice: {', '.join(header)}")
    if not rows:
        raise InputError(f"{path} has a header, but no rows")

    label, *columns = (header.index(name) for name in used)
    for line, row in rows.items():
        if len(row) <= max([label, *columns]) or any(row[len(header) :]):
            raise InputError(f"{path}, line {line}: {len(row)} cells under {len(header)} columns")
        if not row[label]:
            raise InputError(f"{path}, line {line}: the function's label is missing")
    if decimal:
        mark = {"point": ".", "comma": ","}[decimal]
    else:
        mark = _decimal_mark(path, [(line, row[i]) for line, row in rows.items() for i in columns])

    functions: dict[str, list[list[float]]] = {}
    places = []
    for line, row in rows.items():
        numbers = [_number(path, line, row[i], mark) for i in columns]
        functions.setdefault(row[label].casefold(), []).append(numbers)
        places.append((row[label].casefold(), *numbers[: len(coordinates)]))
    for i, name in enumerate(header):
        if name in used:
            continue
        cells = _column(rows, i)
        # A count that runs on from one function to the next is no position.
        if _counts_rows(cells) and (len(functions) > 1 or not name):
            continue
        if function := _told_apart(places, cells):
            name = name or f"column {i + 1}"
            raise InputError(
                f"{path}: function {function} has rows that differ in {name}, but in no "
                f"coordinate. If {name} holds a coordinate, call it x, y, z or t; if not, delete it"
            )
        if function := _scattered_position(name, places, cells):
            name = name or f"column {i + 1}"
            raise InputError(
                f"{path}: {name} changes from point to point of function {function}. If {name} "
                "holds a coordinate, call it x, y, z or t; if not, delete it"
            )
    ignored = [name for name in header if name and name not in used]
    arrays = {name: np.array(numbers) for name, numbers in functions.items()}
    where, what = ({name: units[name] for name in names} for names in (coordinates, channels))
    return Table(path, where, what, ignored, arrays)
