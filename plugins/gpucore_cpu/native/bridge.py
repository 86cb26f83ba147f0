"""Teaches Numba about tiles, pointers, constants and inline functions. Imported only when something must be compiled.

An inline function has no signature of its own: it is run once on a throwaway builder to see what it returns, and
again to emit its code.
"""

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, entrypoints, types
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler import Compiler
from numba.core.datamodel import default_manager, models
from numba.core.imputils import lower_constant
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic
from numba.np.numpy_support import as_dtype, from_dtype

from gpucore_cpu.native.forms import Form, current_form
from gpucore_cpu.native.tiles import Pointer, Seat, Tile, emitting, llvm_type

# Numba looks for its extensions once, and fails if any installed package's entry points are malformed.
with contextlib.suppress(Exception):
    entrypoints.init_all()


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, element: np.dtype[Any], lanes: int, rows: int) -> None:
        self.element, self.rows = element, rows
        self.llvm = ir.ArrayType(llvm_type(element, lanes), rows)
        super().__init__(f"Tile({element}, {rows} x {lanes})")


class PointerType(types.CPointer):  # type: ignore[misc]
    """A subclass, so that pointers in other people's code gain no operators."""


class ConstantType(types.Dummy):  # type: ignore[misc]
    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Constant({value!r})")


class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: TileType) -> None:
        super().__init__(manager, kind, kind.llvm)


default_manager.register(TileType, _TileModel)
default_manager.register(PointerType, models.PointerModel)
default_manager.register(ConstantType, models.OpaqueModel)
lower_constant(ConstantType)(lambda context, builder, kind, value: context.get_dummy_value())


def type_of(value: Any) -> Any:
    """Numba's type for a value of an inline function."""
    match value:
        case Tile() if value.lanes == len(value.rows) == 1:
            return from_dtype(value.dtype)
        case Tile():
            return TileType(value.dtype, value.lanes, len(value.rows))
        case Pointer():
            return PointerType(from_dtype(value.dtype))
        case tuple() if value and isinstance(value[0], Tile | Pointer):
            return types.BaseTuple.from_types([type_of(item) for item in value], type(value))
        case int():
            return types.literal(value)
        case None:
            return types.none
    return ConstantType(value)


def _wrap(kind: Any, value: Any) -> Any:
    """What an inline function is given for one of Numba's values."""
    part = emitting.get().extract_value
    match kind:
        case types.Literal():
            return kind.literal_value
        case ConstantType() | types.Omitted():
            return kind.value
        case types.NoneType():
            return None
        case types.NumberClass():
            return as_dtype(kind.instance_type)
        case TileType():
            return Tile(kind.element, tuple(part(value, row) for row in range(kind.rows)))
        case PointerType():
            return Pointer(as_dtype(kind.dtype), value)
        case types.BaseTuple():
            members = [_wrap(item, part(value, index)) for index, item in enumerate(kind)]
            return kind.instance_class(*members) if isinstance(kind, types.BaseNamedTuple) else tuple(members)
    return Tile(as_dtype(kind), (value,))


def _unwrap(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    match kind:
        case TileType():
            return cgutils.pack_array(builder, value.rows)
        case types.Literal():
            return context.get_constant_generic(builder, kind.literal_type, value)
        case types.BaseTuple():
            items = [_unwrap(context, builder, *item) for item in zip(kind, value, strict=True)]
            return context.make_tuple(builder, kind, items)
    return value.value if isinstance(value, Tile | Pointer) else context.get_dummy_value()


def _trace(function: Callable[..., Any], builder: Any, kinds: Any, values: Any) -> Any:
    token = emitting.set(builder)
    try:
        return function(*map(_wrap, kinds, values))
    finally:
        emitting.reset(token)


def _signature(function: Callable[..., Any], kinds: Any) -> Any:
    inputs = ir.FunctionType(ir.VoidType(), [default_manager[kind].get_value_type() for kind in kinds])
    trial = ir.Function(ir.Module(), inputs, "trial")
    result = _trace(function, ir.IRBuilder(trial.append_basic_block()), kinds, trial.args)
    return templates.signature(type_of(result), *kinds)


def _lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _unwrap(context, builder, signature.return_type, _trace(function, builder, signature.args, values))

    return lower


def intrinsic_of(function: Callable[..., Any]) -> Any:
    """An inline function as one of Numba's intrinsics."""
    parameters = inspect.signature(function).parameters

    def typer(context: Any, *args: Any, **named: Any) -> Any:
        given = inspect.signature(function).bind(*args, **named).arguments
        kinds = [given.get(name, ConstantType(parameter.default)) for name, parameter in parameters.items()]
        return _signature(function, kinds), _lowering(function)

    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([first, *parameters.values()])  # type: ignore[attr-defined]
    typer.__name__ = function.__name__
    return intrinsic(prefer_literal=True)(typer)


class _Optimiser(JITCPUCodegen):  # type: ignore[misc]
    """Numba's back end, less the machine code, which would never run."""

    def _add_module(self, module: Any) -> None:
        pass

    def set_env(self, name: str, environment: Any) -> None:
        pass


@functools.cache
def _optimiser() -> Any:
    return _Optimiser("gpucore")


class _ArmPipeline(Compiler):  # type: ignore[misc]
    """Numba does not find the dot products among an Arm core's features, and LLVM would abort the process at one."""

    def __init__(self, typing_context: Any, target_context: Any, library: Any, *others: Any) -> None:
        super().__init__(typing_context, target_context, _optimiser().create_library("task"), *others)


def dispatcher_of(function: Callable[..., Any], *, inlined: bool = True) -> Any:
    """A function for Numba to compile. It has no runtime, so its machine code stands alone."""
    options = {"nopython": True, "error_model": "numpy", "boundscheck": False, "debug": False, "forceinline": inlined}
    options |= {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return CPUDispatcher(
        function, targetoptions=options, pipeline_class=_ArmPipeline if current_form().arm else Compiler
    )


@functools.cache
def _function_of(function: Callable[..., Any], compiled: bool, form: Form) -> Any:
    """One for each form, since Numba remembers what it made of a function."""
    return dispatcher_of(function) if compiled else intrinsic_of(function)


def function_type(function: Callable[..., Any], *, compiled: bool) -> Any:
    known = _function_of(function, compiled, current_form())
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(known)


def _define_operator(function: Callable[..., Any], *overloads: tuple[type, ...]) -> None:
    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        prefer_literal = True

        def generic(self, kinds: Any, named: Any) -> Any:
            ours = any(all(map(isinstance, kinds, classes)) for classes in overloads)
            return _signature(function, kinds) if ours else None

    templates.infer_global(function)(Template)
    for classes in overloads:
        lower_builtin(function, *classes)(_lowering(function))


_MIXED = (TileType, TileType), (TileType, types.Number), (types.Number, TileType)
for _name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift"):
    _extra = [(PointerType, types.Integer)] if _name == "add" else []
    _define_operator(getattr(operator, f"__{_name}__"), *_MIXED, *_extra)
    _define_operator(getattr(operator, f"__i{_name}__"), *_MIXED, *_extra)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _define_operator(getattr(operator, _name), *_MIXED)
_define_operator(operator.neg, (TileType,))
_define_operator(operator.getitem, (TileType, types.IntegerLiteral))


@templates.infer_getattr
class _ConstantAttributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = ConstantType

    def generic_resolve(self, kind: ConstantType, name: str) -> Any:
        return type_of(getattr(kind.value, name))


@lower_getattr_generic(ConstantType)  # type: ignore[untyped-decorator]
def _constant_attribute(context: Any, builder: Any, kind: ConstantType, value: Any, name: str) -> Any:
    attribute = getattr(kind.value, name)
    return _unwrap(context, builder, type_of(attribute), attribute)


def _argument_type(argument: Any) -> Any:
    """A dtype stands for a pointer, and `int` or `float` for a number."""
    if isinstance(argument, np.dtype):
        return PointerType(from_dtype(np.dtype(np.uint16) if argument == np.float16 else argument))
    if hasattr(argument, "_fields"):
        return types.BaseTuple.from_types([_argument_type(member) for member in argument], type(argument))
    return {int: types.int64, Seat: types.int64, float: types.float32}.get(argument) or ConstantType(argument)


def to_llvm(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[str, str]:
    """IR for `function(start, stop, *arguments)`, and for `void entry(int64 *slots, start, stop, seat)`."""
    module = ir.Module()
    word = ir.IntType(64)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [word.as_pointer(), word, word, word]), "entry")
    builder = ir.IRBuilder(entry.append_basic_block())
    slots, start, stop, seat = entry.args
    addresses = (builder.gep(slots, [word(index)]) for index in itertools.count())

    def read(kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return cpu_target.target_context.make_tuple(builder, kind, [read(member) for member in kind])
        return builder.load(builder.bitcast(next(addresses), default_manager[kind].get_value_type().as_pointer()))

    kinds = [types.int64, types.int64, *map(_argument_type, arguments)]
    given = zip(arguments, map(read, kinds[2:]), strict=True)
    values = [start, stop, *(seat if argument is Seat else value for argument, value in given)]
    dispatcher = dispatcher_of(function, inlined=False)
    dispatcher.compile(tuple(kinds))
    compiled = dispatcher.overloads[tuple(kinds)]
    context = compiled.target_context
    callee = context.declare_function(module, compiled.fndesc)
    context.call_conv.call_function(builder, callee, compiled.fndesc.restype, kinds, values)
    builder.ret_void()
    return compiled.library.get_llvm_str(), str(module)
