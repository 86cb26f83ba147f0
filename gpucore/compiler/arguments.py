"""Which values each parameter takes, and how they are packed for a launch."""

import struct
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import DType
from gpucore.core.toolchain import Parameter

CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)
}
UNFIT = (struct.error, OverflowError, TypeError, ValueError, FloatingPointError)  # what packing raises


def packer(parameters: tuple[Parameter, ...]) -> Callable[..., bytes]:
    """Lays arguments out as the parameters lie, and refuses any that does not fit its type."""
    layout, end, records = "<", 0, {}
    for index, parameter in enumerate(parameters):
        code = "Q" if parameter.pointer else CODES.get(str(parameter.dtype), f"{parameter.size}s")
        if parameter.dtype and code.endswith("s"):
            records[index] = parameter.dtype
        layout += "x" * (parameter.offset - end) + code
        end = parameter.offset + parameter.size
    pack = struct.Struct(layout).pack
    if not records:
        return pack
    return lambda *values: pack(
        *(_record(each, records[at]) if at in records else each for at, each in enumerate(values))
    )


def _record(value: Any, dtype: DType) -> bytes:
    """A struct, a vector, a complex number or a bfloat16."""
    if dtype is dtypes.bfloat16:
        return dtype.encode(np.asarray(struct.unpack("f", struct.pack("f", value)))).tobytes()
    if isinstance(value, np.ndarray | np.void) and value.size == 1 and _same_layout(value.dtype, dtype.storage):
        return value.tobytes()
    packed = bytearray(dtype.itemsize)
    for (offset, leaf), number in zip(_leaves(dtype.storage), _numbers(value, dtype.storage), strict=True):
        struct.pack_into("<" + CODES[leaf.name], packed, offset, number)
    return bytes(packed)


def _numbers(value: Any, kind: np.dtype[Any]) -> Iterator[Any]:
    """One for each leaf of `kind`, from its fields in order or by name."""
    if kind.names is not None:
        named = value.dtype.names if isinstance(value, np.void | np.ndarray) else isinstance(value, Mapping) and value
        if named:
            if sorted(named) != sorted(kind.names):
                raise ValueError("its fields have other names")
            value = [
                np.asarray(value[name]).reshape(kind[name].shape)[()] if hasattr(value, "dtype") else value[name]
                for name in kind.names
            ]
        for name, item in zip(kind.names, value, strict=True):
            yield from _numbers(item, kind[name])
    elif kind.subdtype:
        element, (length, *rest) = kind.subdtype
        for _, item in zip(range(length), value, strict=True):
            yield from _numbers(item, np.dtype((element, tuple(rest))))
    elif kind.kind == "c" and isinstance(value, Number):
        yield from (complex(value).real, complex(value).imag)  # type: ignore[call-overload]
    else:
        yield value


def _leaves(kind: np.dtype[Any], start: int = 0) -> Iterator[tuple[int, np.dtype[Any]]]:
    """Each real number within it, by its offset."""
    if kind.fields is not None:
        for name in kind.names or ():
            yield from _leaves(kind[name], start + kind.fields[name][1])
    elif kind.subdtype or kind.kind == "c":
        part = kind.subdtype[0] if kind.subdtype else np.finfo(kind).dtype
        for offset in range(0, kind.itemsize, part.itemsize):
            yield from _leaves(part, start + offset)
    elif kind.kind == "S":
        yield from ((start + offset, np.dtype(np.int8)) for offset in range(kind.itemsize))
    else:
        yield start, kind


def _same_layout(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Names need not match, but the same names in another order are a mistake."""
    shuffled = given.names != wanted.names and sorted(given.names or ()) == sorted(wanted.names or ())
    return given.itemsize == wanted.itemsize and not shuffled and set(_leaves(given)) == set(_leaves(wanted))


class Accepted(dict[DType, bool]):
    """Whether a pointer takes a tensor of each element type."""

    def __init__(self, pointer: Parameter) -> None:
        self._wanted, self._lanes = pointer.dtype, pointer.lanes

    def __missing__(self, given: DType) -> bool:
        return self.setdefault(given, self._takes(given))

    def _takes(self, given: DType) -> bool:
        wanted = self._wanted
        if wanted is None or given is wanted:
            return True
        if wanted is dtypes.uint8 and (given.quantized or given is dtypes.bool_):
            return True
        if given.storage.kind in "Vc":
            return _same_layout(
                given.storage, np.dtype((wanted.storage, self._lanes)) if self._lanes > 1 else wanted.storage
            )
        # A struct of one type, such as {float x, y, z}, also takes a plain tensor of that type.
        row = np.dtype((given.storage, wanted.itemsize // given.itemsize or 1))
        return wanted.storage.kind == "V" and given.storage.name == given.name and _same_layout(row, wanted.storage)
