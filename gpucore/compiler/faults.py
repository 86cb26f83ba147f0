"""Reads what kernels report: a failed assert, or in checked mode a bad access. passes/guards.py makes them report."""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import int64, uint64
from gpucore.core.errors import LaunchFailed
from gpucore.core.lease import Lease
from gpucore.core.locking import ForkSafeLock
from gpucore.core.queues import drain, wait_for_stream
from gpucore.core.toolchain import Parameter

MISALIGNED = -1  # a length below zero is this times the alignment that the access needed
_WORDS = 12
_numbers = itertools.count(1)
_lock = ForkSafeLock()


class Fault(NamedTuple):
    """As kernels/library/preludes/faults.cuh writes it."""

    site: int
    target: int
    element: int
    length: int
    thread: tuple[int, ...]
    block: tuple[int, ...]


class Reporting(NamedTuple):
    """A loaded kernel that takes a report."""

    number: int
    explain: Callable[[Fault], str]

    @classmethod
    def of(cls, explain: Callable[[Fault], str]) -> "Reporting":
        return cls(next(_numbers), explain)


def with_report(parameters: tuple[Parameter, ...], checked: bool) -> tuple[Parameter, ...]:
    """The kernel's own parameters, then those that passes/guards.py adds."""
    end = max((each.offset + each.size for each in parameters), default=0)
    sizes = ["shared", *(f"size of {each.name}" for each in parameters if each.pointer)] if checked else []
    added = [("report", uint64), ("program", uint64), *((name, int64) for name in sizes)]
    return parameters + tuple(
        Parameter(name, name, dtype, name == "report", -(-end // 8) * 8 + 8 * index, 8)
        for index, (name, dtype) in enumerate(added)
    )


class Report:
    """Memory on a device for the first fault of some launches. Calling it waits for them, and raises that fault."""

    def __init__(self, device: Device) -> None:
        self._device, self.lease = device, pool_of(device).lease(8 * _WORDS, "report of faults")
        self._queued: dict[int, Reporting] = {}
        self._recorded = weakref.WeakKeyDictionary[Lease, Reporting]()  # a graph may run these at any time
        self._clear()

    @classmethod
    def shared(cls, device: Device) -> "Report":
        """The one that the device reads whenever it has waited, for launches that do not wait themselves."""
        with _lock:
            if not isinstance(device._after_waiting, Report):
                device._after_waiting = cls(device)
            return device._after_waiting

    def expect(self, kernel: Reporting) -> None:
        with _lock:
            if not (recording := self._device.local.recording):
                self._queued[kernel.number] = kernel
                return
            recording.leases.add(life := Lease())  # which ends with the graph
            life.block, self._recorded[life] = self.lease.block, kernel
            weakref.finalize(life, self._queued.__setitem__, kernel.number, kernel)

    def _clear(self) -> None:
        self._device.call(self._device.raw_write, self.lease.block.handle, 0, np.zeros(8 * _WORDS, np.uint8))
        wait_for_stream(self._device)

    def _read(self) -> list[int]:
        words = np.empty(_WORDS, np.int64)
        self._device.call(self._device.raw_read, self.lease.block.handle, 0, words.view(np.uint8))
        return [*map(int, words)]

    def __call__(self) -> None:
        with _lock:
            kernels = self._queued | {each.number: each for each in self._recorded.values()}
            if not self._device._side_queues:  # or work may still be queued on another
                self._queued.clear()
        if not kernels or not self._read()[0]:
            return
        drain(self._device)  # the report may have been half written
        failed, number, site, target, element, length, *position = self._read()
        if failed:
            self._clear()
            kernel = kernels.get(number) or self._queued.get(number)
            fault = Fault(site, target, element, length, tuple(position[:3]), tuple(position[3:]))
            raise LaunchFailed(
                kernel.explain(fault) if kernel else "a kernel that has since been dropped reported a fault"
            )
