"""Read named arrays from .npz and .mat files. No code in a file is ever run."""

import pickle
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io

from solvers import InputError

MAX_BYTES = 2 * 10**9  # of the arrays that are read, once unpacked
OTHER_FORMATS = {  # by how they begin
    b"MATLAB 7.3": "is a MATLAB v7.3 file: save it again with -v7",
    b"\x89HDF": "is an HDF5 file: read it with h5py, and save its arrays with numpy.savez",
    b"# Created by Oct": "is in Octave's text format: save it again with -v7",
    b"Octave-1-": "is in Octave's binary format: save it again with -v7",
    b"\x1f\x8b": "is compressed with gzip: unpack it, or in Octave save it with -v7",
    b"\x93NUMPY": "holds one unnamed array: save all of them in one file with numpy.savez",
    b"\x80\x02\x8a\x0a": "is a PyTorch file: save its tensors with numpy.savez",
}


class _Inert:
    """Stands in for NumPy's constructors in a pickle: it only records what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _unpickled(item: Any) -> Any:
    """What the stand-ins stand for. An array of objects becomes nested lists."""
    if isinstance(item, list | tuple):
        entries = [_unpickled(entry) for entry in item]
        _check_size(sum(getattr(entry, "nbytes", 8) for entry in entries))  # repeats are saved once
        return entries
    if not isinstance(item, _Inert):
        return item
    if hasattr(item, "state"):
        _, shape, dtype, fortran, content = item.state
    else:  # one of NumPy's scalars
        dtype, content = item.arguments
        shape, fortran = (), False
    if isinstance(content, list):
        return np.fromiter(_unpickled(content), object).reshape(shape).tolist()
    raw = content.encode("latin1") if isinstance(content, str) else content  # Python 2's
    numbers = np.frombuffer(raw, np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1]))
    return numbers.reshape(shape, order="F" if fortran else "C")


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        constructors = "_reconstruct", "ndarray", "dtype", "scalar"
        if module.split(".")[0] == "numpy" and name in constructors:
            return _Inert
        raise _Refused(f"holds a pickled {module}.{name}; only NumPy arrays are read")


class _Refused(Exception):
    """A file that is whole, but that we will not read."""


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise _Refused(f"unpacks to {size / 1e9:.3g} GB, past the limit of {MAX_BYTES / 1e9:g} GB")


def _read_npy(file: IO[bytes]) -> Any:
    npy = np.lib.format
    old = npy.read_magic(file) == (1, 0)
    _, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        return _unpickled(_ArraysOnly(file, encoding="latin1").load())
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_npz(path: Path, wanted: Collection[str]) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            raise _Refused("is a PyTorch file: save its tensors with numpy.savez")
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        _check_size(sum(info.file_size for name, info in members.items() if name in wanted))
        return {
            name: _read_npy(archive.open(info)) if name in wanted else None
            for name, info in members.items()
        }


def _unpacked_size(variable: bytes) -> int:
    """After the file's header, a variable has a tag: its type, and its size with all it holds."""
    integers = "<u4" if variable[126:128] == b"IM" else ">u4"
    kind, size = np.frombuffer(variable[128:136], integers)
    if kind == 15:  # compressed, with the real tag inside
        _, size = np.frombuffer(zlib.decompressobj().decompress(variable[136:], 8), integers)
    return int(size)


def _read_mat(path: Path, wanted: Collection[str]) -> dict[str, Any]:
    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 0:  # -v4 has no cells and no compression
            sizes = {name: 8 * np.prod(shape) for name, shape, _ in scipy.io.whosmat(file)}
        else:  # where `whosmat` fails on a string or a table
            variables = scipy.io.matlab.varmats_from_mat(file)
            sizes = {name: _unpacked_size(each.getvalue()) for name, each in variables}
    names = [name for name in sizes if name in wanted]
    _check_size(sum(sizes[name] for name in names))
    found = scipy.io.loadmat(path, variable_names=names)
    arrays = dict.fromkeys(name for name in sizes if name not in ("", "None"))  # unnamed
    for name in names:
        is_cell = found[name].dtype == object
        arrays[name] = found[name].squeeze().tolist() if is_cell else found[name]
    return arrays


def read_arrays(path: Path, wanted: Collection[str]) -> dict[str, Any]:
    """Every key of the file: an array, a list of objects, or None where it is not `wanted`."""
    with path.open("rb") as file:
        start = file.read(16)
    suffix = path.suffix.lower()
    if not start:
        raise InputError(f"{path} is empty")
    for mark, fault in OTHER_FORMATS.items():
        if start.startswith(mark):
            raise InputError(f"{path} {fault}")
    if not start.startswith((b"PK", b"MATLAB")) and suffix not in (".npz", ".mat"):
        raise InputError(f"{path} is not an .npz file, a .mat file or a folder of CSV tables")
    try:
        is_mat = not start.startswith(b"PK") and (start[:6] == b"MATLAB" or suffix == ".mat")
        return (_read_mat if is_mat else _read_npz)(path, wanted)
    except _Refused as error:
        raise InputError(f"{path} {error}") from None
    except Exception as error:  # zipfile, zlib, pickle, NumPy and SciPy each fail in their own way
        raise InputError(f"{path} is cut short or damaged: save or copy it again") from error
