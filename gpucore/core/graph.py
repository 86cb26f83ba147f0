"""Work recorded once and replayed many times."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from gpucore.core.buffer import Buffer
from gpucore.core.driver import Step
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, NotInitialized
from gpucore.core.pool import Lease, block_size

if TYPE_CHECKING:
    from gpucore.core.device import Device


class Recording:
    """The steps recorded so far, and the memory they use."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self.steps: list[Step] = []
        self.leases: set[Lease | None] = set()
        self._scratch: dict[Lease, weakref.ref[Buffer]] = {}  # made while recording, with its latest buffer

    def add(self, step: Step, leases: Iterable[Lease | None]) -> None:
        self.steps.append(step)
        self.leases.update(leases)

    def allocate(self, nbytes: int, name: str) -> Buffer:
        """Steps run in order, so memory that an earlier one has dropped can serve a later one."""
        size = block_size(nbytes)
        for lease, latest in self._scratch.items():
            if lease.block.size == size and getattr(latest(), "lease", None) is None:
                break
        else:
            lease = self.device.pool.lease(nbytes, name)
        buffer = Buffer(self.device, lease, nbytes, name)
        self._scratch[lease] = weakref.ref(buffer)
        return buffer

    def constant(self, data: Array) -> Buffer:
        """Host bytes as they are now, kept on the device for every replay."""
        device, name = self.device, "recorded constant"
        buffer = Buffer(device, device.pool.lease(data.size, name), data.size, name)
        device.call(device.raw_write, buffer.handle, 0, data)
        device.call(device.raw_synchronize)
        return buffer


class Graph:
    """Made by `with device.record() as graph:`. Scalars are frozen; tensors are read afresh at each replay."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._ready: tuple[Step, list[Step], set[Lease | None]] | None = None

    def __enter__(self) -> Self:
        self.device.check()
        if self.device.local.recording:
            raise InvalidArgument("recordings do not nest; finish the inner graph first, then replay it in the outer")
        self.device.local.recording = Recording(self.device)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        device = self.device
        recording, device.local.recording = device.local.recording, None
        if recording and failure is None:
            with device.pool.held():
                self._ready = device.call(device.raw_capture, recording.steps), recording.steps, recording.leases

    def replay(self) -> None:
        """Queue the recorded work."""
        if self._ready is None:
            raise NotInitialized("this graph was freed, or its recording did not finish")
        replay, steps, leases = self._ready
        if outer := self.device.local.recording:
            outer.steps += steps
            outer.leases |= leases
        else:
            self.device.call(replay)

    def free(self) -> None:
        """Let go of its memory. Dropping it does the same."""
        self._ready = None
