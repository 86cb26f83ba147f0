"""Joins the header's functions to those of `functions`, converting what goes in and out. No exception gets past.

A C parameter beyond the Python function's own is where its result goes.
"""

import contextlib
import inspect
import operator
import threading
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from gpucore.capi import functions, handles, values
from gpucore.capi.values import STRING, CData, CType, ffi
from gpucore.core.errors import Error, OutOfMemory
from gpucore.registry import driver_cache, inventory

_PREFIX = "python_"
_CHARACTERS = ffi.typeof("char[]")
_handle_kinds: set[CType] = set()
_lasting_strings: dict[str, CData] = {}


def bind(embedded: ModuleType) -> None:
    """`embedded` is cffi's module within libgpucore.so."""

    def report(error: BaseException) -> int:
        if not isinstance(error, Error):
            error = (OutOfMemory if isinstance(error, MemoryError) else Error)(f"{type(error).__name__}: {error}")
        embedded.lib.set_last_error(_encoded(str(error).replace("\0", "\\0")))
        return error.code

    signatures = {
        name.removeprefix(_PREFIX): ffi.typeof(getattr(embedded.lib, name)).args
        for name in dir(embedded.lib)
        if name.startswith(_PREFIX)
    }
    _handle_kinds.update(kinds[0] for name, kinds in signatures.items() if name.endswith("_free"))
    for name, kinds in signatures.items():
        call = handles.release if name.endswith("_free") else _converting(getattr(functions, name), kinds)
        embedded.ffi.def_extern(_PREFIX + name, error=Error.code)(_guarded(call, report))
    for hook in (cancel_generations, finish_work):
        embedded.ffi.def_extern()(hook)
    warnings.showwarning = lambda message, *_: functions.warnings.append(str(message))


def cancel_generations() -> None:
    """As the host exits, so that the calls under way end soon."""
    for generation in handles.all_of("gpucore_generation"):
        generation.close()


def finish_work() -> None:
    """As the host exits, once no call is under way."""
    for device in inventory.opened():
        with contextlib.suppress(Error):
            device.synchronize()
    driver_cache.remove_temporary_cache()


def _guarded(call: Callable[..., None], report: Callable[[BaseException], int]) -> Callable[..., int]:
    def guarded(*arguments: Any) -> int:
        try:
            call(*arguments)
        except BaseException as error:
            return report(error)
        return 0

    return guarded


def _converting(function: Callable[..., Any], kinds: tuple[CType, ...]) -> Callable[..., None]:
    parameters = inspect.signature(function).parameters.values()
    readers = [_reader(kind, parameter) for kind, parameter in zip(kinds, parameters, strict=False)]

    def call(*arguments: Any) -> None:
        function(*map(operator.call, readers, arguments))

    def call_for_result(*arguments: Any) -> None:
        out = values.required(arguments[-1], "the pointer for the result")
        result = function(*map(operator.call, readers, arguments))
        if result is not None:  # C has zeroed it
            out[0] = _for_c(result, kinds[-1].item, _lender(arguments[0], function) if lends else _lasting)

    lends = function in functions.LENDING
    return call if len(readers) == len(kinds) else call_for_result


def _reader(kind: CType, parameter: inspect.Parameter) -> Callable[[Any], Any]:
    name, optional = parameter.name, parameter.annotation == str | None
    if kind is STRING:
        return lambda pointer: None if optional and not pointer else values.text(pointer, name)
    if kind in _handle_kinds:
        return lambda handle: handles.find(handle).value
    return lambda argument: argument


def _for_c(result: Any, kind: CType, string: Callable[[str], CData]) -> Any:
    if kind is STRING:
        return string(result)
    if kind.kind == "struct":
        return _fields(result, kind, string)
    return handles.hold(kind, result) if kind in _handle_kinds else result


def _fields(result: Mapping[str, Any], kind: CType, string: Callable[[str], CData]) -> dict[str, Any]:
    """Only those that the struct has, since an earlier release may have built the library."""
    return {
        name: string(value) if field.type is STRING else value
        for name, field in kind.fields
        if (value := result.get(name)) is not None
    }


def _lender(handle: CData, function: Callable[..., Any]) -> Callable[[str], CData]:
    """Makes strings that the handle keeps, in place of those from this thread's last such call."""
    lent: list[CData] = []
    handles.find(handle).kept[function, threading.get_ident()] = lent

    def lend(text: str) -> CData:
        lent.append(_new_string(text))
        return lent[-1]

    return lend


def _lasting(text: str) -> CData:
    return _lasting_strings.setdefault(text, _new_string(text))


def _new_string(text: str) -> CData:
    return ffi.new(_CHARACTERS, _encoded(text))


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
