"""C's strings, arrays and option structs, as Python's values."""

import functools
import json
import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import cffi
import numpy as np
from numpy.typing import DTypeLike

from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument

CData: TypeAlias = Any
CType: TypeAlias = Any

ffi = cffi.FFI()
STRING, STRINGS = ffi.typeof("char *"), ffi.typeof("char **")


def required(pointer: CData, name: str) -> CData:
    if not pointer:
        raise InvalidArgument(f"{name} is NULL")
    return pointer


def text(pointer: CData, name: str) -> str:
    try:
        return str(ffi.string(required(pointer, name)), "utf-8")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{name} is not UTF-8, at byte {error.start}") from None


def items(pointer: CData, count: int, name: str) -> list[CData]:
    _refuse_negative(name, count)
    return ffi.unpack(required(pointer, name), count) if count else []


def array(pointer: CData, shape: tuple[int, ...], dtype: DTypeLike, name: str) -> Array:
    """A view of the caller's memory, which must not outlive the call."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    _refuse_negative(name, max(nbytes, *shape))
    return np.ndarray(shape, dtype, ffi.buffer(required(pointer, name), nbytes) if nbytes else None)


def json_object(given: str | None, name: str = "extra") -> dict[str, Any]:
    try:
        parsed = {} if given is None else json.loads(given)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidArgument(f"{name} must be a JSON object, not {type(parsed).__name__}")
    return parsed


def keywords(struct: CData) -> dict[str, Any]:
    """The fields that are not zero, and those in its `extra`. `struct` may be a pointer to one, or NULL."""
    if not struct:
        return {}
    given = {name: read(value, name) for name, read in _readers(ffi.typeof(struct)) if (value := getattr(struct, name))}
    given.pop("reserved", None)
    extra = json_object(given.pop("extra", None))
    if at_odds := [name for name, value in given.items() if name in extra and extra[name] != value]:
        raise InvalidArgument(f"{at_odds[0]} is given both as a field and in extra, with different values")
    return given | extra


def refuse_reserved(words: CData, name: str = "reserved") -> None:
    if any(words):
        raise InvalidArgument(f"a struct's `{name}` is not zero; start from zeros, and use this library's own header")


def _refuse_negative(name: str, size: int) -> None:
    if size > sys.maxsize:
        raise InvalidArgument(f"{name} cannot be that large; was a negative count cast to size_t?")


@functools.cache
def _readers(kind: CType) -> list[tuple[str, Callable[[CData, str], Any]]]:
    by_type = {STRING: text, STRINGS: _texts_to_null}
    fields = (kind.item if kind.kind == "pointer" else kind).fields
    return [
        (name, refuse_reserved if name == "reserved" else by_type.get(field.type, lambda number, _: number))
        for name, field in fields
    ]


def _texts_to_null(pointer: CData, name: str) -> list[str]:
    found: list[str] = []
    while item := pointer[len(found)]:
        found.append(text(item, name))
    return found
