"""From Python functions to machine code, by way of Numba and a cache on disk."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import llvmlite.binding as llvm

from gpucore import __version__
from gpucore.plugin import awaited_by_forks, cache
from gpucore_cpu.native.forms import Form

_Function = TypeVar("_Function", bound=Callable[..., Any])
_compiling = awaited_by_forks()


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
    with _compiling:
        sources = _digest(Path(__file__).parent), _digest(Path(inspect.getfile(function)).parent)
        target = __version__, llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name(), form
        key = cache.fingerprint(function.__module__, function.__qualname__, *sources, repr((arguments, target)))
        code = cache.fetch(key)
        if code is None:
            code = _compile(function, arguments, form)
            cache.store(key, code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(form))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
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
    return cast(bytes, _machine(form).emit_object(module))


def _machine(form: Form) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    x86 = target.name.startswith("x86")
    # On x86 the form alone says which instructions there are, so that forcing one gives what a lesser CPU runs.
    cpu = "x86-64" if x86 else "generic" if sys.platform != "darwin" else llvm.get_host_cpu_name()
    features = ",".join(f"+{name}" for name in sorted(form.features))
    return target.create_target_machine(cpu, features, opt=3, reloc="static" if x86 else "default", jit=True)


@functools.cache
def _digest(folder: Path) -> str:
    """Stands for the source in a folder. A task may use what is beside it and what is beside this file."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py*")))).hexdigest()
