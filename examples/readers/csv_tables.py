"""Read a CSV table of functions, however a spreadsheet or a person saved it.

A table has one row for each function and position. Its header names a `function` column, any
of the coordinates x, y, z and t, and one column for each channel.
"""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_BYTES = 10**8
COORDINATES = ("x", "y", "z", "t")


class Table(NamedTuple):
    coordinates: list[str]
    channels: list[str]
    ignored: list[str]
    functions: dict[str, np.ndarray]  # label -> (rows, coordinates + channels)


def _lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_BYTES / 1e6:g} MB: save it as .npz")
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text.rstrip("\x1a").splitlines(keepends=True)


def _name(cell: str) -> str:
    """A column's name, less its case, its unit in brackets, and NumPy's comment mark."""
    return re.sub(r"[(\[].*", "", cell).strip().lstrip("#").strip().lower()


def _header_and_rows(path: Path, channel: str) -> tuple[list[str], dict[int, list[str]]]:
    """The header is the first line that names a function and a channel. Rows are by line."""
    lines = _lines(path)
    for start, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_name(cell) for cell in cells]
            if "function" in header and any(name.startswith(channel) for name in header):
                reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                rows = [(start + 1 + reader.line_num, [c.strip() for c in row]) for row in reader]
                return header, {number: row for number, row in rows if any(row)}
    raise ValueError(f"{path} has no header with the columns 'function' and '{channel}'")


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
        raise ValueError(f"{path} mixes decimal points and commas: {where}")
    if marked and not proofs:
        line, cell = marked[0]
        raise ValueError(
            f"{path}, line {line}: {cell!r} may have decimals or thousands; "
            "choose with --decimal point or --decimal comma"
        )
    return next(iter(proofs), ".")


def _number(path: Path, line: int, cell: str, mark: str) -> float:
    whole, found, fraction = cell.replace("−", "-").partition(mark)
    group = "[,'’\\s]" if mark == "." else "[.'’\\s]"
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+", whole):
        whole = re.sub(group, "", whole)
    try:
        number = float(f"{whole}.{fraction}" if found else whole.replace(".", "?"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{path}, line {line}: {cell!r} is not a finite number")
    return number


def read_table(path: Path, channel: str, decimal: str | None = None) -> Table:
    """The table whose channels are the columns that start with `channel`, sorted by name."""
    try:
        header, rows = _header_and_rows(path, channel)
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV table: {error}") from error
    coordinates = [name for name in COORDINATES if name in header]
    channels = [name for name in header if name.startswith(channel)]
    channels.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    used = ["function", *coordinates, *channels]
    if any(header.count(name) > 1 for name in used):
        raise ValueError(f"{path} names a column twice: {', '.join(header)}")
    if not rows:
        raise ValueError(f"{path} has a header, but no rows")

    label, *columns = (header.index(name) for name in used)
    for line, row in rows.items():
        if len(row) <= max(label, *columns) or any(row[len(header) :]):
            raise ValueError(f"{path}, line {line}: {len(row)} cells under {len(header)} columns")
        if not row[label]:
            raise ValueError(f"{path}, line {line}: the function's label is missing")
    if decimal:
        mark = {"point": ".", "comma": ","}[decimal]
    else:
        mark = _decimal_mark(path, [(line, row[i]) for line, row in rows.items() for i in columns])

    functions: dict[str, list[list[float]]] = {}
    for line, row in rows.items():
        numbers = [_number(path, line, row[i], mark) for i in columns]
        functions.setdefault(" ".join(row[label].casefold().split()), []).append(numbers)
    ignored = [name for name in header if name and name not in used]
    return Table(coordinates, channels, ignored, {k: np.array(v) for k, v in functions.items()})
