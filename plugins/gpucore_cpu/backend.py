"""Describes the processor that this process runs on."""

import importlib
import os
import platform

import numpy as np

from gpucore import plugin
from gpucore.plugin import Backend, Device, DeviceInfo, Feature

_LEVELS = {
    2: ("SSE42", "SSSE3", "POPCNT"),
    3: ("AVX2", "FMA3", "F16C"),
    4: ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"),
}
_FEATURES = {
    "cpu.avx2": _LEVELS[3],
    "cpu.avx512": _LEVELS[4],
    "cpu.vnni": (*_LEVELS[4], "AVX512VNNI"),
    "cpu.vbmi": (*_LEVELS[4], "AVX512VBMI"),
    "cpu.avx512_bf16": (*_LEVELS[4], "AVX512BF16"),
    "cpu.neon": ("ASIMD",),
    "cpu.dotprod": ("ASIMDDP",),
}


class CpuBackend(Backend):
    name, priority, api_version = "cpu", 60, 1

    def probe(self) -> list[DeviceInfo]:
        present = processor_flags()
        level = max((level for level, needs in _LEVELS.items() if present.issuperset(needs)), default=1)
        vectors = [feature for feature, needs in _FEATURES.items() if present.issuperset(needs)]
        info = DeviceInfo(
            backend=self.name,
            name=_model(),
            level=(level, 0),
            memory=plugin.host_memory.total(),
            features={Feature.KERNELS, Feature.HOST_VIEW, Feature.DLPACK, Feature.FP64, *vectors},
            runtime_version=f"NumPy {np.__version__}",
            units=usable_cores(),
        )
        return [info]

    def preload(self) -> None:
        importlib.import_module("gpucore_cpu.native")

    def open(self, info: DeviceInfo) -> Device:
        from gpucore_cpu.device import CpuDevice

        return CpuDevice(info)

    def diagnose(self) -> dict[str, str]:
        return {"NumPy": np.__version__, "Numba": importlib.import_module("numba").__version__}


def processor_flags() -> set[str]:
    """What the processor and the operating system both support, under NumPy's names."""
    flags = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return {flag for flag, supported in flags.items() if supported}


def _model() -> str:
    lines = plugin.host_memory.system_file("/proc/cpuinfo").splitlines()
    names = (line.partition(":")[2].strip() for line in lines if "model name" in line)
    return next(names, "") or platform.processor() or platform.machine()


def usable_cores() -> int:
    """The cores this process may run on, within a container's quota of processor time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = plugin.host_memory.system_file("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, max(1, int(quota) // int(period))) if quota.isdigit() else cores
