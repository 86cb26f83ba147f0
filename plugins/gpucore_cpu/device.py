"""The processor as a device."""

import itertools
from collections.abc import Sequence
from typing import Any

import psutil

from gpucore.plugin import HostDevice, Step


class CpuDevice(HostDevice):
    def raw_free_memory(self) -> int:
        return int(psutil.virtual_memory().available)

    def raw_capture(self, steps: Sequence[Step]) -> Step:
        """Compiled steps that follow one another replay as one call, with no Python between them."""
        from gpucore_cpu import native

        merged: list[Step] = []
        for compiled, group in itertools.groupby(steps, lambda step: isinstance(step, native.Program | native.Step)):
            run: list[Any] = list(group)
            merged += [native.Program(run)] if compiled else run
        return super().raw_capture(merged)
