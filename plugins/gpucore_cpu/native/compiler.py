"""From Python functions to machine code, by way of Numba and a cache on disk."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm

from gpucore.plugin import cache
from gpucore_cpu.native import machine
from gpucore_cpu.native.forms import Form
from gpucore_cpu.native.guard import undisturbed

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Marked:
    """A function that Numba learns about only when it meets one, so that marking imports nothing."""

    def __init__(self, function: Callable[..., Any], *, compiled: bool) -> None:
        self.function, self.compiled = function, compiled

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.function(*args, **named)

    @property
    def _numba_type_(self) -> Any:
        from gpucore_cpu.native import bridge

        return bridge.function_type(self.function, compiled=self.compiled)


def inline(function: _Function) -> _Function:
    """Mark Python that runs while its caller compiles.

    It is given `Tile`s (scalars too) and `Pointer`s, and constants as themselves. It returns one of those, a tuple
    of tiles and pointers, or None. It may call any Python but `jit` functions, which cannot be unrolled.
    """
    return cast(_Function, _Marked(function, compiled=False))


def jit(function: _Function) -> _Function:
    """Mark a function that tasks call. Numba compiles it, with numbers, tuples, tiles and pointers but no arrays."""
    return cast(_Function, _Marked(function, compiled=True))


@functools.cache
def entry_point(function: Callable[..., Any], arguments: tuple[Any, ...], form: Form) -> int:
    """The address of the machine code for a task; see `bridge.to_llvm`. It lasts as long as the process."""
    with undisturbed():
        beside = machine.digest(Path(inspect.getfile(function)).parent)  # a task may use any of it
        inputs = function.__module__, function.__qualname__, beside, repr(arguments)
        engine = machine.load(machine.cached(lambda: _compile(function, arguments, form), form, *inputs), form)
        address: int = engine.get_function_address("entry")
        engine.detach()  # never freed: a helper thread may still be in this code while the interpreter exits
        return address


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], form: Form) -> bytes:
    cache.note_miss(function.__name__, "this CPU")
    from gpucore_cpu.native import bridge

    module, entry = map(llvm.parse_assembly, bridge.to_llvm(function, arguments))
    module.link_in(entry)
    for used in module.functions:
        if used.is_declaration and used.name.startswith(("numba_", "NRT_", "Py")):
            raise TypeError(f"{function.__name__} needs {used.name} from Numba's runtime, which tasks run without")
    return cast(bytes, machine.target_machine(form).emit_object(module))
