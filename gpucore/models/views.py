"""Stored tensors seen in another shape or type. A view holds no data, and works out only the bytes that are read."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from gpucore.core import dtypes, quants
from gpucore.core.dtypes import Array, DType
from gpucore.formats.gguf import GGUFTensor
from gpucore.formats.safetensors import Entry

FileTensor: TypeAlias = GGUFTensor | Entry
Read: TypeAlias = Callable[[Array, int], None]  # fills a uint8 array with the bytes from a position on

_CONVERTED_AT_ONCE = 1 << 20  # weights; bounds the host's temporaries


class View(NamedTuple):
    name: str
    path: Path
    dtype: DType
    shape: tuple[int, ...]
    read: Read

    @classmethod
    def of(cls, tensor: FileTensor) -> "View":
        return cls(tensor.name, tensor.path, tensor.dtype, tensor.shape, tensor.read)

    @property
    def rows(self) -> int:
        """Of all its matrices together."""
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.dtype.nbytes(self.shape[-1:])

    def bytes_of(self, rows: range) -> Array:
        """uint8 [rows, row_bytes], for consecutive rows."""
        stored = np.empty((len(rows), self.row_bytes), np.uint8)
        self.read(stored.reshape(-1), rows.start * self.row_bytes)
        return stored

    def values(self, rows: range | None = None) -> Array:
        """All of it, or some consecutive rows, as float32."""
        dtype, stored = self.dtype, self.bytes_of(rows or range(self.rows))
        values = quants.dequantize(dtype, stored) if dtype.quantized else dtype.decode(stored.view(dtype.storage))
        return values.astype(np.float32, copy=False).reshape((len(rows), -1) if rows else self.shape)


def stacked(parts: Sequence[View]) -> View:
    """Tensors of one shape and type, along a new first axis."""
    first = parts[0]
    read = _by_pieces(first.dtype.nbytes(first.shape), lambda index, out, position: parts[index].read(out, position))
    return first._replace(shape=(len(parts), *first.shape), read=read)


def selected(whole: View, rows: Sequence[int]) -> View:
    """Some rows of each matrix, in any order."""
    *stack, height, width = whole.shape
    indices, row_bytes = np.asarray(rows), whole.row_bytes

    def read_run(matrix: int, out: Array, position: int) -> None:
        whole.read(out, (matrix * height + rows[0]) * row_bytes + position)

    def gather(matrix: int, wanted: range) -> Array:
        chosen = matrix * height + indices[wanted.start : wanted.stop]
        first = int(chosen.min())
        span = whole.bytes_of(range(first, int(chosen.max()) + 1))
        return np.asarray(span[chosen - first])

    read = read_run if (np.diff(indices) == 1).all() else _by_rows(row_bytes, gather)
    return whole._replace(shape=(*stack, len(rows), width), read=_by_pieces(len(rows) * row_bytes, read))


def transposed(whole: View) -> View:
    """Each matrix of floats, with its rows for columns."""
    *stack, height, width = whole.shape

    def columns(matrix: int, wanted: range) -> Array:
        stored = whole.bytes_of(range(matrix * height, (matrix + 1) * height)).view(whole.dtype.storage)
        return np.ascontiguousarray(stored[:, wanted.start : wanted.stop].T)

    row_bytes = whole.dtype.nbytes((height,))
    read = _by_pieces(width * row_bytes, _by_rows(row_bytes, columns))
    return whole._replace(shape=(*stack, width, height), read=read)


def converted(whole: View, dtype: DType, scale: float = 1) -> View:
    """As if it were stored as `dtype`, and times `scale`."""
    if dtype is whole.dtype and scale == 1:
        return whole
    row_bytes, step = dtype.nbytes(whole.shape[-1:]), max(_CONVERTED_AT_ONCE // whole.shape[-1], 1)

    def convert(piece: int, wanted: range) -> Array:
        values = whole.values(range(piece * step + wanted.start, piece * step + wanted.stop))
        return dtype.encode(values if scale == 1 else values * np.float32(scale))

    return whole._replace(dtype=dtype, read=_by_pieces(step * row_bytes, _by_rows(row_bytes, convert)))


def microscaled(codes: View, scales: View) -> View:
    """MXFP4 in GGUF's blocks, from uint8 codes [..., blocks, 16] and scales [..., blocks], as safetensors has it."""

    def join(_: int, wanted: range) -> Array:
        # A byte holds two neighbours there, but in GGUF two weights that are 16 apart.
        pairs = codes.bytes_of(wanted).view(np.uint64)
        first, second = pairs[:, 0], pairs[:, 1]
        nibbles = np.uint64(0x0F0F0F0F0F0F0F0F)
        blocks = np.empty((len(wanted), dtypes.mxfp4.itemsize), np.uint8)
        blocks[:, :1] = flat_scales.bytes_of(wanted)
        blocks[:, 1::2] = (first & nibbles | (second & nibbles) << 4).view(np.uint8).reshape(-1, 8)
        blocks[:, 2::2] = (first >> 4 & nibbles | second & ~nibbles).view(np.uint8).reshape(-1, 8)
        return blocks

    flat_scales = scales._replace(shape=(*scales.shape, 1))
    shape = *scales.shape[:-1], scales.shape[-1] * dtypes.mxfp4.block
    read = _by_rows(dtypes.mxfp4.itemsize, join)
    return codes._replace(dtype=dtypes.mxfp4, shape=shape, read=lambda out, position: read(0, out, position))


_ReadPiece: TypeAlias = Callable[[int, Array, int], None]  # a `Read` within the piece of that index


def _by_pieces(piece_bytes: int, read_piece: _ReadPiece) -> Read:
    """For bytes that come in pieces of one size, such as the matrices of a stack."""

    def read(out: Array, position: int) -> None:
        while out.size:
            piece, within = divmod(position, piece_bytes)
            count = min(out.size, piece_bytes - within)
            read_piece(piece, out[:count], within)
            out, position = out[count:], position + count

    return read


def _by_rows(row_bytes: int, make: Callable[[int, range], Array]) -> _ReadPiece:
    """For pieces of which `make` gives only whole rows."""

    def read(piece: int, out: Array, position: int) -> None:
        first, skipped = divmod(position, row_bytes)
        rows = make(piece, range(first, -(-(position + out.size) // row_bytes)))
        out[:] = rows.reshape(-1).view(np.uint8)[skipped:][: out.size]

    return read
