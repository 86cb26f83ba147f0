"""The processor as a device."""

import itertools
from collections.abc import Sequence
from typing import Any

from gpucore.plugin import Entry, HostDevice, Launcher, Step, Toolchain, postponing_forks


class CpuDevice(HostDevice):
    sealed = True

    @property
    def toolchain(self) -> Toolchain:
        with postponing_forks():
            from gpucore_cpu.kernels.toolchain import TOOLCHAIN
        return TOOLCHAIN

    def raw_load(self, binary: bytes, entry: Entry) -> Launcher:
        with postponing_forks():
            from gpucore_cpu.kernels.launcher import CpuLauncher
        return CpuLauncher(binary, entry)

    def raw_capture(self, steps: Sequence[Step]) -> Step:
        """Compiled steps that follow one another replay as one call, with no Python between them."""
        with postponing_forks():
            from gpucore_cpu import native

        merged: list[Step] = []
        for compiled, group in itertools.groupby(steps, lambda step: isinstance(step, native.Program | native.Step)):
            run: list[Any] = list(group)
            merged += [native.Program(run)] if compiled else run
        return super().raw_capture(merged)
