"""The instruction sets that kernels are compiled for."""

import contextlib
import functools
import os
from collections.abc import Iterator

import attrs
import llvmlite.binding as llvm

from gpucore_cpu.backend import processor_flags
from gpucore_cpu.native.guard import undisturbed

_AVX2 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "popcnt"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
# With these set, Numba's own code generator may not know the x86 intrinsics, and LLVM would abort the process.
_NUMBA_TARGET_SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX")


@attrs.frozen(cache_hash=True)
class Form:
    """One instruction set. The generic form uses no intrinsic, so it runs on any CPU."""

    name: str
    lanes: int  # float32 values in a register
    features: frozenset[str] = attrs.field(repr=False)

    @property
    def x86(self) -> bool:
        return "avx2" in self.features

    @property
    def arm(self) -> bool:
        return "neon" in self.features

    @property
    def halves(self) -> bool:
        """Whether instructions convert float16. Elsewhere LLVM would call a library that may be missing."""
        return self.x86 or self.arm

    @property
    def fuses(self) -> bool:
        """Whether `simd.fma` is sure to round only once. The instruction came with those for float16."""
        return self.halves

    @property
    def vnni(self) -> bool:
        """Whether one instruction sums the products of four unsigned and four signed bytes."""
        return bool(self.features & {"avx512vnni", "avxvnni"})


FORMS = (
    Form("avx512-vnni", 16, _AVX512 | {"avx512vnni"}),
    Form("avx512", 16, _AVX512),
    Form("avx2-vnni", 8, _AVX2 | {"avxvnni"}),
    Form("avx2", 8, _AVX2),
    Form("neon-dotprod", 4, frozenset({"neon", "dotprod"})),
    Form("neon", 4, frozenset({"neon"})),
    Form("generic", 4, frozenset()),
)
_forced: list[Form] = []


@functools.cache
def usable_forms() -> tuple[Form, ...]:
    """The forms that this CPU runs, best first."""
    present = _arm_features() if llvm.get_process_triple().startswith(("aarch64", "arm64")) else _x86_features()
    return tuple(form for form in FORMS if form.features <= present)


def _arm_features() -> set[str]:
    """LLVM does not report the dot products. Code for them also counts on the float16 arithmetic of Armv8.2."""
    return {"neon", "dotprod"} if {"ASIMDDP", "ASIMDHP"} <= processor_flags() else {"neon"}


def _x86_features() -> set[str]:
    if not any(name in os.environ for name in _NUMBA_TARGET_SETTINGS):
        with undisturbed(), contextlib.suppress(RuntimeError):  # LLVM cannot list the features of every CPU
            return {name for name, has in llvm.get_host_cpu_features().items() if has}
    return set()


@functools.cache
def read_streams() -> int:
    """How many pages a core should fetch side by side. With four, recent Xeons read faster, and Zen 5 slower."""
    with undisturbed():
        return 4 if "rapids" in llvm.get_host_cpu_name() else 1


def current_form() -> Form:
    return _forced[-1] if _forced else usable_forms()[0]


@contextlib.contextmanager
def use_form(form: Form) -> Iterator[None]:
    """Run kernels in one of `usable_forms()`, in every thread. For tests and benchmarks."""
    _forced.append(form)
    try:
        yield
    finally:
        _forced.pop()
