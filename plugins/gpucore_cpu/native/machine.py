"""Machine code: the target that it is made for, its cache on disk, and loading it."""

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from gpucore import __version__
from gpucore.plugin import cache
from gpucore_cpu.native.forms import Form


def target_machine(form: Form) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    x86 = target.name.startswith("x86")
    # The form alone says which instructions there are, so that forcing one gives what a lesser CPU runs.
    cpu = "x86-64" if x86 else _arm_core(form) if form.arm else "generic"
    features = ",".join(f"+{name}" for name in sorted(form.features))
    return target.create_target_machine(cpu, features, opt=3, reloc="static" if x86 else "default", jit=True)


def _arm_core(form: Form) -> str:
    """An early core with the form's instructions. LLVM's generic one runs in order, and its schedules spill."""
    if "dotprod" not in form.features:
        return "cortex-a72"
    return "apple-m1" if sys.platform == "darwin" else "neoverse-n1"


def cached(build: Callable[[], bytes], form: Form, *inputs: str) -> bytes:
    """What `build` makes for `form` from `inputs`, from the cache on disk if it is there."""
    target = __version__, llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name(), form
    key = cache.fingerprint(*inputs, digest(Path(__file__).parent), repr(target))
    built = cache.fetch(key)
    if built is None:
        built = build()
        cache.store(key, built)
    return built


def load(code: bytes, form: Form) -> Any:
    """An engine that holds an object file in executable memory for as long as it lives."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(form))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@functools.cache
def digest(folder: Path) -> str:
    """Stands for the source in a folder."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py*")))).hexdigest()
