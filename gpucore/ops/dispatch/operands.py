"""An op's arguments: tensors and plain values, alone or within tuples and frozen attrs records."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from gpucore.core.dtypes import DType, dtype_of
from gpucore.core.errors import DtypeMismatch, InvalidArgument, ShapeMismatch
from gpucore.core.locking import cached_property
from gpucore.core.tensor import Shape, Tensor, shape_of

_SEQUENCES, _FLOATS = (tuple, list), (float, np.floating)  # `tuple | list` would build a union at each test


@attrs.frozen
class Spec:
    """The shape and type of a result."""

    shape: Shape = attrs.field(converter=shape_of)
    dtype: DType = attrs.field(converter=dtype_of)

    @cached_property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)


def _is_record(value: Any) -> bool:
    return hasattr(value, "__attrs_attrs__") and not isinstance(value, DType | type)


def _members(value: Any) -> tuple[Any, ...] | list[Any] | None:
    if isinstance(value, _SEQUENCES):
        return value
    return [getattr(value, field.name) for field in value.__attrs_attrs__] if _is_record(value) else None


def signature(value: Any, any_float: bool = False) -> Any:
    """All of `value` that may affect an op's checks, its result's shape, or which implementation runs."""
    if type(value) is Tensor:
        return value.signature
    if value is None:
        return None
    if isinstance(value, _FLOATS):
        return float if any_float else (float, float(value).hex())  # -0.0 equals 0.0, and NaN nothing
    members = _members(value)
    return (type(value), value) if members is None else (type(value), *map(signature, members))


def leaves(value: Any) -> Iterator[Any]:
    members = _members(value)
    if members is None:
        yield value
    for member in members or ():
        yield from leaves(member)


def transform(value: Any, change: Callable[[Any], Any], finish: Callable[[Any], Any] = lambda record: record) -> Any:
    """`value` with `change` applied to each leaf, and then `finish` to each record."""
    if isinstance(value, _SEQUENCES):
        make = getattr(value, "_make", tuple)  # a named tuple keeps its names
        return make([transform(member, change, finish) for member in value])
    if _is_record(value):
        fields = {
            field.alias: transform(getattr(value, field.name), change, finish) for field in attrs.fields(type(value))
        }
        return finish(type(value)(**fields))
    return change(value)


def expect(name: str, value: Any, shape: tuple[int | None, ...] | None = None, *dtypes: DType) -> Tensor:
    """For an op's `result`: check that `value` is a tensor, of `shape` (None for any size) and one of `dtypes`."""
    if not isinstance(value, Tensor):
        raise InvalidArgument(f"{name} must be a Tensor, as from device.asarray, not {type(value).__name__}")
    if shape is not None and (
        value.ndim != len(shape) or any(size not in (None, has) for size, has in zip(shape, value.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ShapeMismatch(f"{name} has shape {list(value.shape)}, but must be [{wanted}]")
    if dtypes and value.dtype not in dtypes:
        raise DtypeMismatch(f"{name} is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
    return value
