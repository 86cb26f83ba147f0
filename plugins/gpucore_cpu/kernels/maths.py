"""The maths functions that a kernel calls, as an LLVM module to link with it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from gpucore_cpu.kernels import elementary
from gpucore_cpu.native import Tile, current_form, simd
from gpucore_cpu.native.tiles import builder, emitting, llvm_type

_DTYPES = {"float": np.float32, "double": np.float64, "i32": np.int32, "i64": np.int64}


def _named(names: str) -> dict[str, Callable[..., Tile]]:
    return {name: getattr(elementary, name) for name in names.split()}


# Those that work in their arguments' own type.
_OWN: dict[str, dict[str, Callable[..., Tile]]] = {
    "float": _named("exp exp2 log sin cos tan atan atan2 asin acos tanh erf"),
    "double": _named("exp exp2 log sin cos atan atan2 asin acos tanh") | {"pow": elementary.long_pow},
}
# Those that float32 gets by way of float64, whose spare bits and range make plain formulas good enough.
_WIDENED: dict[str, Callable[..., Tile]] = _named("expm1 log1p cbrt hypot fmod sinh cosh asinh acosh atanh erfc") | {
    "pow": elementary.short_pow,
    "log2": lambda x, bits: elementary.log(x, bits) * (1 / math.log(2)),
    "log10": lambda x, bits: elementary.log(x, bits) * (1 / math.log(10)),
}
_FUSING = frozenset(["sin", "cos", "tan", "asin", "acos", "pow"])  # in `_OWN`, these count on a fused multiply-add
_BITS = {"float": 26, "double": 56}
_WIDENED_BITS = 30


class Wanted(NamedTuple):
    name: str
    parameters: tuple[str, ...]  # kinds
    result: str
    lanes: int  # 0 for scalars


def module(functions: Mapping[str, Wanted]) -> str:
    """The IR of these functions, by symbol."""
    written = ir.Module()
    for symbol, wanted in functions.items():
        result, *parameters = (
            llvm_type(_DTYPES[kind], wanted.lanes or 1) for kind in (wanted.result, *wanted.parameters)
        )
        function = ir.Function(written, ir.FunctionType(result, parameters), symbol)
        function.attributes.add("readnone")
        if wanted.lanes and "double" not in wanted.parameters and wanted.name in _OWN["float"]:
            function.attributes.add("alwaysinline")  # a call would spill every vector that is alive
        token = emitting.set(ir.IRBuilder(function.append_basic_block()))
        try:
            pairs = zip(wanted.parameters, function.args, strict=True)
            value = _body(wanted, *(Tile(np.dtype(_DTYPES[kind]), (argument,)) for kind, argument in pairs))
            builder().ret(value.value)
        finally:
            emitting.reset(token)
    return str(written)


def _body(wanted: Wanted, *arguments: Tile) -> Tile:
    name, kind, first = wanted.name, wanted.result, arguments[0]
    match name:
        case "half_to_float":
            return simd.from_half(first.astype(np.uint16))
        case "float_to_half":
            return simd.to_half(first).astype(np.int32)
        case "nextafter" if kind == "float":
            return elementary.by_libm("nextafterf", *arguments)
    if name in _OWN[kind] and (current_form().fuses or name not in _FUSING):
        return _OWN[kind][name](*arguments, _BITS[kind])
    wide = [each.astype(np.float64) if each.dtype.kind == "f" else each for each in arguments]
    if kind == "float" and name in _WIDENED:
        return _WIDENED[name](*wide, _WIDENED_BITS).astype(first.dtype)
    return elementary.by_libm(name, *wide).astype(first.dtype)
