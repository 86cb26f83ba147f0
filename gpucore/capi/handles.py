"""The objects that C holds. A handle is a number that is never used twice, so a stale one cannot reach anything."""

import itertools
from collections.abc import Hashable
from typing import Any

import attrs

from gpucore.capi.values import CData, CType, ffi
from gpucore.core.errors import InvalidArgument


@attrs.frozen
class Held:
    kind: CType  # such as `gpucore_llm *`
    value: Any
    kept: dict[Hashable, Any] = attrs.Factory(dict)  # what lasts as long as it does, such as strings that it lent


_numbers = itertools.count(1 << 32, 16)  # they look like addresses, as Go's collector wants
_held: dict[CData, Held] = {}  # pointers compare by address, whatever their types


def hold(kind: CType, value: Any) -> CData:
    handle = ffi.cast(kind, next(_numbers))
    _held[handle] = Held(kind, value)
    return handle


def find(handle: CData) -> Held:
    """What is behind a handle, which must be of the kind that its parameter is declared as."""
    held, wanted = _held.get(handle), ffi.typeof(handle)
    if held is not None and held.kind is wanted:
        return held
    given = f"a {_name(held.kind)}" if held else "one that was freed or never made" if handle else "NULL"
    raise InvalidArgument(f"this takes a {_name(wanted)}, not {given}")


def release(handle: CData) -> None:
    """Close the object, if it is of a kind that closes. Any other ends with the last call that is using it."""
    value = find(handle).value
    if _held.pop(handle, None) and hasattr(value, "close"):
        value.close()


def all_of(name: str) -> list[Any]:
    return [held.value for held in _held.copy().values() if _name(held.kind) == name]


def _name(kind: CType) -> str:
    return str(kind.item.cname).removeprefix("struct ")
