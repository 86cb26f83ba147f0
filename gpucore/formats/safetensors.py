"""The safetensors format: eight bytes of length, a JSON header, then every tensor's bytes end to end."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType, dtype_of
from gpucore.core.errors import DtypeMismatch, FileFormat, InvalidArgument, ShapeMismatch
from gpucore.core.files import as_path, replacing
from gpucore.core.tensor import Shape, shape_of
from gpucore.formats.files import MappedFile, PathLike, check_size, map_file

MAX_HEADER = 100_000_000  # the format's own limit
_MAX_RANK, _MAX_SIZE = 32, 1 << 48  # beyond any real tensor, and within what NumPy can describe
_METADATA = "__metadata__"
_TYPES = {
    "BOOL": dtypes.bool_,
    "BF16": dtypes.bfloat16,
    "F4": dtypes.float4_e2m1fn,
    "F6_E2M3": dtypes.float6_e2m3fn,
    "F6_E3M2": dtypes.float6_e3m2fn,
    "F8_E4M3": dtype_of("float8_e4m3fn"),
    "F8_E4M3FNUZ": dtype_of("float8_e4m3fnuz"),
    "F8_E5M2": dtype_of("float8_e5m2"),
    "F8_E5M2FNUZ": dtype_of("float8_e5m2fnuz"),
    "F8_E8M0": dtype_of("float8_e8m0fnu"),
    **{f"F{bits}": dtype_of(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": dtype_of(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": dtype_of(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_COMPLEX = "C64"  # which is read as float32, with a last axis for the real and the imaginary part


@attrs.frozen
class Entry:
    """Where one tensor lies."""

    name: str
    dtype: DType
    shape: Shape
    offset: int  # from the start of the file
    _data: MappedFile = attrs.field(repr=False, eq=False)

    @property
    def path(self) -> Path:
        """The file that holds it."""
        return self._data.path

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return self.dtype.nbytes(self.shape)

    def read(self, out: Array, position: int = 0) -> None:
        """Fill the uint8 array `out` with the tensor's bytes from `position` on. Safe across threads."""
        self._data.read_into(self.offset + position, out)


@attrs.frozen
class Safetensors:
    """A file whose header has been checked: every tensor lies inside it, and they leave no gap or overlap."""

    path: Path
    metadata: Mapping[str, str]
    entries: Mapping[str, Entry]  # in the order of their bytes
    _data: MappedFile = attrs.field(repr=False)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Map a file and check its header. A damaged one raises FileFormat."""
        path = as_path(path)
        data = map_file(path)
        header, end = _header(path, data)
        metadata = header.pop(_METADATA, None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise FileFormat(f"{path} is damaged: its metadata must map strings to strings")
        entries = [_entry(data, name, fields, end) for name, fields in header.items()]
        entries.sort(key=lambda entry: (entry.offset, entry.nbytes))
        for entry in entries:
            if entry.offset != end:
                raise FileFormat(f"{path} is damaged: {entry.name} starts at byte {entry.offset:,}, not at {end:,}")
            end += entry.nbytes
        check_size(path, end, len(data))
        if len(data) > end:
            raise FileFormat(f"{path} is damaged: expected {end:,} bytes, found {len(data):,}; download it again")
        return cls(path, MappingProxyType(metadata), MappingProxyType({entry.name: entry for entry in entries}), data)

    def array(self, name: str) -> Array:
        """A read-only view of a tensor as it is stored, so bfloat16 and FP8 come as their bits. It may be unaligned."""
        if name not in self.entries:
            raise FileFormat(f"{self.path} has no tensor {name}")
        entry = self.entries[name]
        return np.ndarray(entry.dtype.storage_shape(entry.shape), entry.dtype.storage, self._data, entry.offset)


@attrs.frozen
class Pieces:
    """A tensor to write without ever holding all of it: `arrays` yields its stored elements in order."""

    shape: Shape = attrs.field(converter=shape_of)
    dtype: DType = attrs.field(converter=dtype_of)
    arrays: Iterable[Array]


def write(path: PathLike, tensors: Mapping[str, Array | Pieces], metadata: Mapping[str, str] | None = None) -> None:
    """Write a file whole or not at all. Wider types go first, so that every tensor is aligned."""
    if _METADATA in tensors or not all(isinstance(value, str) for value in (metadata or {}).values()):
        raise InvalidArgument(f"metadata maps strings to strings, and no tensor may be named {_METADATA}")
    given = {name: t if isinstance(t, Pieces) else Pieces(t.shape, t.dtype, [t]) for name, t in tensors.items()}
    ordered = sorted(given.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, tensor in ordered:
        if tensor.dtype not in _CODES:
            raise DtypeMismatch(f"{name} is {tensor.dtype}, which safetensors cannot hold")
        start, end = end, end + tensor.dtype.nbytes(tensor.shape)
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in ordered:
            written = 0
            for array in tensor.arrays:
                if array.dtype != tensor.dtype.storage:
                    raise DtypeMismatch(f"{name} is stored as {tensor.dtype.storage}, but a piece is {array.dtype}")
                written += file.write(array.ravel().view(np.uint8).data)
            if written != tensor.dtype.nbytes(tensor.shape):
                raise ShapeMismatch(f"{name} has shape {list(tensor.shape)}, but its pieces hold {written:,} bytes")


def _header(path: Path, data: MappedFile) -> tuple[dict[str, Any], int]:
    """The header, and where the tensors start."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            raise ValueError("a name occurs twice")
        return fields

    length = int.from_bytes(data[:8], "little")
    if length > MAX_HEADER or data[8:9] not in (b"{", b""):
        raise FileFormat(f"{path} is not a safetensors file: it starts with {data[:16]!r}")
    check_size(path, 8 + length, len(data))
    try:
        return json.loads(data[8 : 8 + length].decode(), object_pairs_hook=without_repeats), 8 + length
    except (ValueError, RecursionError) as error:
        raise FileFormat(f"{path} has a damaged header: {error}") from error


def _entry(data: MappedFile, name: str, fields: Any, base: int) -> Entry:
    path = data.path
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]} if _is_shape(shape):
            if code not in _TYPES and code != _COMPLEX:
                raise DtypeMismatch(f"{name} in {path} is {code}, but must be one of {', '.join(_TYPES)}, {_COMPLEX}")
            dtype, sizes = (dtypes.float32, (*shape, 2)) if code == _COMPLEX else (_TYPES[code], tuple(shape))
            if math.prod(sizes) % dtype.block:
                raise FileFormat(f"{path} is damaged: {name} is {code}{shape}, which is no whole number of bytes")
            if sizes and sizes[-1] % dtype.block:
                sizes = (math.prod(sizes),)  # its rows would start within a byte
            entry = Entry(name, dtype, sizes, base + start, data)
            if entry.nbytes != end - start:
                raise FileFormat(f"{path} is damaged: {name} is {code}{shape}, but is given {end - start:,} bytes")
            return entry
    raise FileFormat(f"{path} is damaged: {name} lacks a valid dtype, shape or data_offsets")


def _is_shape(sizes: list[Any]) -> bool:
    if len(sizes) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in sizes):
        return False
    return math.prod(filter(None, sizes)) <= _MAX_SIZE  # NumPy limits even the axes of an empty array
