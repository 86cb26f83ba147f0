"""Vectors and ids as callers give them."""

import io
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Set, ValuesView
from typing import Any, TypeAlias

import numpy as np

from gpucore import ops
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.errors import DtypeMismatch, InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.search.admit_rows import NOT_FINITE

Matrix: TypeAlias = Array | Tensor  # real numbers of any type; an array may have any strides

_PIECE = 16 << 20  # bytes that are converted or copied at a time
_UNINDEXED = (Set, Iterator, ValuesView)  # which NumPy takes for one object


def as_matrix(values: Any, device: Device | None, name: str, width: int | None) -> tuple[Matrix, bool]:
    """`values` as [rows, width] without a copy, and whether it was a lone vector. No device means the host."""
    if type(values) is not np.ndarray and isinstance(values, Set) and not isinstance(values, KeysView):
        raise InvalidArgument(f"{name} must be in order, which a {type(values).__name__} is not; give a list")
    on_device = isinstance(values, Tensor) or hasattr(values, "__cuda_array_interface__")
    matrix: Matrix = device.asarray(values) if on_device and device else _as_array(values, name, "biuf", "real numbers")
    lone = matrix.ndim == 1 and matrix.size > 0
    if lone:
        matrix = matrix.reshape(1, -1)
    elif matrix.ndim == 1 and width:
        matrix = matrix.reshape(0, width)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ShapeMismatch(f"{name} have shape {list(matrix.shape)}, but must be [rows, {width or 'width'}]")
    if width and matrix.shape[1] != width:
        raise ShapeMismatch(f"{name} have width {matrix.shape[1]}, but the index has width {width}")
    return matrix, lone


def on_host(values: Any, name: str, width: int | None) -> tuple[Array, bool]:
    """`as_matrix`, with a tensor copied to the host."""
    matrix, lone = as_matrix(values.numpy() if isinstance(values, Tensor) else values, None, name, width)
    return np.asarray(matrix), lone


def rows_at_once(width: int) -> int:
    return max(1, _PIECE // (4 * width))


def fill(target: Tensor, source: Matrix) -> None:
    """Copy as float32, in bounded host memory."""
    if isinstance(source, Tensor) and source.dtype is target.dtype:
        target.copy_from(source)
    elif isinstance(source, Tensor):
        ops.cast(source, target.dtype, out=target)
    elif source.dtype == np.float32 and source.flags.c_contiguous:
        target.write(source)
    else:
        step = rows_at_once(source.shape[1])
        with np.errstate(over="ignore"):  # the infinity is refused later, with its row
            for start in range(0, len(source), step):
                target[start : start + step].write(np.ascontiguousarray(source[start : start + step], np.float32))


def refuse_faults(faults: Array, name: str, first: int) -> None:
    """Raise for the first fault that `ops.admit_rows` found, in rows numbered from `first`."""
    if faults.any():
        row = int(np.flatnonzero(faults)[0])
        what = "NaN or infinity, as float32" if faults[row] == NOT_FINITE else "a value beyond 1e15, too large to score"
        raise InvalidArgument(f"row {first + row} of the {name} holds {what}")


def as_ids(values: Any, name: str, issued: int) -> Array:
    """Ids as flat int64, each of which is below `issued`."""
    ids = _as_array(values, name, "iu", "whole numbers").ravel()
    if hasattr(values, "columns") and len(values.columns) > 1:
        raise InvalidArgument(f'{name} must be one column, not a whole {type(values).__name__}; give table["id"]')
    if ids.size == issued > 2 and ids.min() >= 0 and ids.max() <= 1:
        raise DtypeMismatch(f"{name} has a 0 or 1 for each id, like a mask; give the ids, as from np.flatnonzero")
    if (unknown := ids[(ids < 0) | (ids >= issued)]).size:
        raise InvalidArgument(f"the index has no id {unknown[0]}; it has given out {issued}, counting from 0")
    return ids.astype(np.int64)


def as_filter(where: Any, issued: int) -> Array:
    """Either a boolean for each id, or a list of ids."""
    where = _as_array(where, "where", "biu", "booleans or ids")
    if where.dtype == np.bool_:
        if where.shape != (issued,):
            raise ShapeMismatch(f"where has shape {list(where.shape)}, but needs a boolean for each of {issued} ids")
        return np.asarray(where)
    if where.squeeze().ndim > 1:
        raise ShapeMismatch(f"where has shape {list(where.shape)}, but one flat list of ids serves all the queries")
    return as_ids(where, "where", issued)


def as_mask(where: Array, issued: int) -> Array:
    """A boolean for each id, from what `as_filter` gave."""
    if where.dtype == np.bool_:
        return where
    mask = np.zeros(issued, bool)
    mask[where] = True
    return mask


def _as_array(values: Any, name: str, kinds: str, meaning: str) -> Array:
    if type(values) is not np.ndarray and (advice := _advice(values)):
        raise InvalidArgument(f"{name} must be {meaning}, not a {type(values).__name__}; {advice}")
    try:
        array = np.asarray(list(values) if isinstance(values, _UNINDEXED) else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{name} must be lists of equal length, or an array that NumPy reads: {error}") from error
    if array.size and array.dtype.kind not in kinds:
        raise DtypeMismatch(f"{name} must be {meaning}, not {array.dtype if array.ndim else type(values).__name__}")
    return array


def _advice(values: Any) -> str | None:
    """What to give in place of an object that NumPy would read as keys, bytes, lines or hidden values."""
    if isinstance(values, Mapping | ItemsView):
        return "give its keys() or its values()"
    if isinstance(values, bytes | bytearray) or (isinstance(values, memoryview) and values.format == "B"):
        return "give np.frombuffer of it, with the type that it holds"
    if isinstance(values, io.IOBase):
        return "read it first, as with np.load"
    if hasattr(values, "filled") and np.ma.is_masked(values):
        return "give its filled() or compressed() values"
    return None
