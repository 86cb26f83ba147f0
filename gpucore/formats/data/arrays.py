"""NumPy's .npy and .npz. Pickled objects are never loaded."""

import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument, suggest
from gpucore.formats.data.options import ReadOptions
from gpucore.formats.data.source import Source, reading
from gpucore.formats.data.table import matches

_DAMAGED = "is not a whole .npy file of numbers or strings"


def read_npy(source: Source, options: ReadOptions) -> Iterator[str] | Array:
    """A plain file is mapped, not read."""
    if options.field is not None:
        raise InvalidArgument(f"{source.name} is one array, with no field {options.field!r}")
    if source.path is None:
        return _read(source.name, source.stream)
    with reading(source.name, _DAMAGED):
        array = np.lib.format.open_memmap(source.path, "r")
    if source.path.stat().st_size > array.offset + array.nbytes:
        raise _more_than_one(source.name)
    return _rows(source.name, np.asarray(array))


def read_npz(source: Source, options: ReadOptions) -> Iterator[str] | Array:
    with reading(source.name, "is not a whole .npz file"), zipfile.ZipFile(source.seekable()) as archive:
        members = archive.namelist()
        if not members or not all(member.endswith(".npy") for member in members):
            raise FileFormat(f"{source.name} is a workbook, a document or an archive; save it as CSV or text")
        names = [member.removesuffix(".npy") for member in members]
        if options.field is None and len(names) > 1:
            raise FileFormat(f"{source.name} holds several arrays; choose with --field: {', '.join(names)}")
        if len(found := matches(options.field or names[0], names)) != 1:
            raise FileFormat(f"{source.name}: {suggest('array', str(options.field), names)}")
        with archive.open(members[found[0]]) as member:
            return _read(source.name, member)


def _read(name: str, stream: IO[bytes]) -> Iterator[str] | Array:
    with reading(name, _DAMAGED):
        array = np.lib.format.read_array(stream)
    if stream.read(1):
        raise _more_than_one(name)
    return _rows(name, array)


def _rows(name: str, array: Array) -> Iterator[str] | Array:
    if array.dtype.kind != "U":
        return array
    if array.shape[1:] not in ((), (1,)):
        raise FileFormat(f"{name} holds strings of shape {list(array.shape)}, but texts are one flat list")
    return map(str, array.flat)


def _more_than_one(name: str) -> FileFormat:
    return FileFormat(
        f"{name} goes on after its first array, as when np.save is called twice on one open file; "
        "join the arrays with np.concatenate, and save them as one"
    )
