"""Takes a program through the front end, the passes and an emitter. Only a miss in the cache imports this."""

import contextlib
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from gpucore.compiler import tree
from gpucore.compiler.emitter import Emitter
from gpucore.compiler.faults import MISALIGNED, Fault
from gpucore.compiler.interface import Interface
from gpucore.compiler.language.front import Declared, Translation
from gpucore.compiler.language.tokens import Refusal
from gpucore.compiler.source import PORTABLE_KERNELS, NotPortable, read_text
from gpucore.core import dtypes
from gpucore.core.errors import CompileFailed
from gpucore.core.locking import postponing_forks
from gpucore.core.toolchain import Parameter, Toolchain

if TYPE_CHECKING:
    from gpucore.compiler.passes.guards import Guards
    from gpucore.compiler.program import Program

_ON_NVIDIA = "#define WARP 32\n#define HAS_PTX 900\n#define __CUDA_ARCH__ 900"
_NARROW = {"half": dtypes.float16, "bf16": dtypes.bfloat16}
_COMPLEX = {"complex<float>": dtypes.complex64, "complex<double>": dtypes.complex128}


@contextlib.contextmanager
def _refusing(program: "Program") -> Iterator[None]:
    source = program.source
    try:
        with postponing_forks():  # it imports as it goes
            yield
    except RecursionError:
        raise CompileFailed(f"{source.label} is nested too deeply") from None
    except Refusal as refusal:
        lines = source.files.get(refusal.line.file, "").split("\n")
        written = "".join(lines[refusal.line.number - 1 : refusal.line.number]).strip()[:200]
        message = f"{refusal.line}: {written}\n{refusal.reason}"
        raise (NotPortable if source.language else CompileFailed)(message) from None


@lru_cache(2)  # the interface, then the tree
def _translation(text: str, prelude: str, options: tuple[str, ...], instance: str) -> Translation:
    return Translation(text, prelude, options, instance)


def _read(program: "Program", prelude: str = "") -> Translation:
    return _translation(program.defined(program.source.text), prelude, program.options, program.instance)


# The interface.


def interface(program: "Program") -> Interface:
    with _refusing(program):
        translation = _read(program)
        kernels, asserts = _parameters(translation), False
        if translation.may_assert:
            with contextlib.suppress(Refusal):  # it will be refused when it is compiled, unless it is native
                functions = tree.functions(*translation.module().kernels)
                asserts = any(isinstance(node, tree.Fail) for each in functions for node in tree.walk(*each.body))
    if re.search(r"^[ \t]*#[ \t]*(el)?if.*\b(WARP|HAS_PTX|__CUDA_ARCH__)\b", program.source.text, re.MULTILINE):
        with contextlib.suppress(Refusal):
            there = _parameters(Translation(program.defined(program.source.text), _ON_NVIDIA, program.options))
            for name in (name for name in kernels.keys() & there.keys() if kernels[name] != there[name]):
                raise CompileFailed(
                    f"the parameters of {name} depend on the device; choose them with constants instead"
                )
    return Interface(kernels, asserts)


def _parameters(translation: Translation) -> dict[str, tuple[Parameter, ...]]:
    return {name: tuple(_lay_out(declared)) for name, declared in translation.signatures().items()}


def _lay_out(parameters: list[Declared]) -> Iterator[Parameter]:
    end = 0
    for name, written, kind, optional in parameters:
        offset = tree.round_up(end, kind.alignment)
        end = offset + kind.size
        if not isinstance(kind, tree.Pointer):
            yield Parameter(name, written, _dtype(kind), False, offset, kind.size)
            continue
        element, lanes = kind.target, 1
        while isinstance(element, tree.Array):
            element = element.element
        plain = not isinstance(element, tree.Struct) or (element.library and element.name in _NARROW)
        alignment = 1 if plain else min(16, element.alignment)  # a tensor is aligned for its own type already
        if isinstance(element, tree.Struct) and element.vector:
            lanes, element = len(element.fields), element.fields[0].type
        dtype = None if element is tree.VOID or getattr(element, "union", False) else _dtype(element)
        yield Parameter(name, written, dtype, True, offset, 8, alignment, optional, lanes)


def _dtype(kind: tree.Type) -> dtypes.DType:
    if isinstance(kind, tree.Scalar):
        return dtypes.dtype_of(kind.name)
    assert isinstance(kind, tree.Struct)
    if kind.library and (known := (_NARROW | _COMPLEX).get(kind.name)):
        return known
    fields = kind.fields[:1] if kind.union else kind.fields or (tree.Field("nothing", tree.UINT8, 0),)
    layout = {
        "names": [each.name or f"at {each.offset}" for each in fields],
        "offsets": [each.offset for each in fields],
    }
    return dtypes.dtype_of(layout | {"formats": [_format(each.type) for each in fields], "itemsize": kind.size})  # type: ignore[arg-type]


def _format(kind: tree.Type) -> np.dtype[Any]:
    return np.dtype((_format(kind.element), (kind.length,))) if isinstance(kind, tree.Array) else _dtype(kind).storage


# The tree, and its text.


def verify(program: "Program") -> None:
    """Raise if it is outside the language."""
    with _refusing(program):
        _read(program).module()


def text(program: "Program", toolchain: Toolchain, checked: bool) -> str:
    with _refusing(program):
        module, _ = _guarded(program, toolchain, checked)
        if isinstance(toolchain, Emitter):
            return toolchain.emit(toolchain.mend(module))
        if toolchain.language == "cuda":
            from gpucore.compiler.printers.cuda import CudaPrinter

            return CudaPrinter().module(toolchain.mend(module))
        from gpucore.compiler.printers.opencl import OpenclPrinter

        if "#define HAS_PTX" not in toolchain.prelude:
            module = _in_lockstep(module, toolchain)
        return OpenclPrinter().module(toolchain.mend(module))


def _prelude(toolchain: Toolchain, checked: bool) -> str:
    if isinstance(toolchain, Emitter):
        prelude = toolchain.prelude
    elif toolchain.language == "cuda":
        prelude = "#define WARP 32"
    else:
        macros = re.findall(r"^#define (?:WARP|HAS_PTX) .*", toolchain.prelude, re.MULTILINE)
        prelude = "\n".join([*macros, _text_of("opencl.cuh")])
    # What assembly reads and writes cannot be checked.
    return prelude + "\n#undef HAS_PTX\n#undef HAS_OPENCL_C" * checked


@cache
def _text_of(name: str) -> str:
    return read_text(PORTABLE_KERNELS / "library" / "preludes" / name)


def _guarded(program: "Program", toolchain: Toolchain, checked: bool) -> tuple[tree.Module, "Guards | None"]:
    reports = checked or program.asserts()
    module = _read(program, _prelude(toolchain, checked)).module(asserts=reports)
    if not reports:
        return module, None
    from gpucore.compiler.passes.guards import Guards

    guards = Guards(Translation(_text_of("faults.cuh")).helpers()["report"], checked)
    return guards.module(module), guards


def _in_lockstep(module: tree.Module, toolchain: Toolchain) -> tree.Module:
    from gpucore.compiler.passes.divergence import needs_lockstep

    if not (diverging := [*filter(needs_lockstep, module.kernels)]):
        return module
    from gpucore.compiler.passes.lockstep import Lockstep

    helpers = Translation(f"#define MAX_BLOCK {toolchain.max_threads}\n{_text_of('lockstep.cuh')}").helpers()
    lockstep = Lockstep(helpers)
    kernels = (lockstep.function(each) if each in diverging else each for each in module.kernels)
    return attrs.evolve(module, kernels=tuple(kernels))


def explain(program: "Program", toolchain: Toolchain, checked: bool, kernel: str, fault: Fault) -> str:
    """The same passes give the same numbers, so no table of them need be kept with the binary."""
    with _refusing(program):
        _, guards = _guarded(program, toolchain, checked)
    assert guards
    (line, failure), target = [*guards.sites][fault.site], [*guards.targets][fault.target]
    if failure:
        what = failure
    elif not fault.target:
        what = "it uses a null pointer"
    elif fault.length < 0:
        what = f"the access at byte {fault.element} of {target} must be aligned to {fault.length // MISALIGNED} bytes"
    else:
        what = f"index {fault.element} is out of bounds for {target}, which has {fault.length} elements"
    return f"{kernel}: {line}, thread {fault.thread} of block {fault.block}: {what}"
