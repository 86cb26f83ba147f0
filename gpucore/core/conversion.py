"""Host data as a tensor stores it. NumPy would make an array of nearly anything, so what it would lose is refused."""

import sys
from numbers import Number
from typing import Any

import numpy as np

from gpucore.core.dtypes import Array, DType, dtype_of
from gpucore.core.errors import DtypeMismatch, Error, InvalidArgument

_EXACT_IN_FLOATS = 2.0**53
_NOT_NUMBERS = {"U": "strings", "T": "strings", "S": "bytes", "M": "dates", "m": "durations"}  # by NumPy's kind


def host_array(values: Any, dtype: DType | None, *, truncate: bool = False) -> tuple[DType, Array]:
    """`values` as a tensor of `dtype`, or of their own type, stores them. `truncate` lets integers drop fractions."""
    try:
        if type(values) is not np.ndarray:
            refuse_masked(values)
        array = np.asarray(values, dtype.storage if dtype and dtype.storage.names else None)
        if dtype is None and array.dtype.kind in "biufc":
            dtype = dtype_of(array.dtype)
        elif dtype is None or array.dtype != dtype.storage:
            if stranger := _other_than_numbers(array):
                raise (InvalidArgument if dtype else DtypeMismatch)(
                    f"no element type holds {stranger}; a tensor is made from an array or a list of numbers"
                )
            dtype = dtype or dtype_of(array.dtype)
            if _integral(dtype) and array.dtype == np.float64 and (np.abs(array) >= _EXACT_IN_FLOATS).any():
                array = np.asarray(values, object)  # a list's integers were rounded by way of floats
            _refuse_loss(array, dtype, truncate)
        return dtype, dtype.encode(array)
    except Error:
        raise
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidArgument(f"cannot make a tensor of this {type(values).__name__}: {error}") from error


def refuse_masked(values: Any) -> None:
    """A tensor has no mask, so the hidden elements would come back as data."""
    if "numpy.ma" in sys.modules and _has_masked(values):
        raise InvalidArgument("some elements are masked, and a tensor has no mask; give them a value with .filled()")


def _has_masked(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return bool(values) and not isinstance(values[0], Number) and any(map(_has_masked, values))
    return isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)


def _other_than_numbers(array: Array) -> str | None:
    """What else it holds. NumPy takes a set, a dict or a generator as one object, and would parse strings."""
    if array.dtype.kind != "O":
        return _NOT_NUMBERS.get(array.dtype.kind)
    return next((f"a {type(each).__name__}" for each in array.flat if not isinstance(each, Number | np.bool_)), None)


def _integral(dtype: DType) -> bool:
    return dtype.storage.kind in "iu" and dtype.storage.name == dtype.name


def _refuse_loss(array: Array, dtype: DType, truncate: bool) -> None:
    if array.dtype.kind == "c" and dtype.storage.kind != "c":
        raise DtypeMismatch(f"{dtype} cannot hold complex numbers; take .real or abs() first")
    if not (_integral(dtype) and array.size and array.dtype.kind in "iufO") or np.can_cast(array.dtype, dtype.storage):
        return
    limits = np.iinfo(dtype.storage)
    for extreme in np.array([array.min(), array.max()], array.dtype).tolist():  # Python's numbers compare exactly
        if not limits.min - 1 < extreme < limits.max + 1:
            raise InvalidArgument(f"{dtype} cannot hold {extreme}: its range is {limits.min} to {limits.max}")
    if not truncate and array.dtype.kind in "fO" and np.any(array % 1):
        raise InvalidArgument(f"{dtype} cannot hold fractions; round them first")
