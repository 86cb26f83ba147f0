"""Work recorded once and replayed many times."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from gpucore.core import tracing
from gpucore.core.buffer import Buffer
from gpucore.core.driver import Step
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, NotInitialized
from gpucore.core.pool import Lease, block_size
from gpucore.core.sealed import Sealed
from gpucore.core.tracing import Scope, Work

if TYPE_CHECKING:
    from gpucore.core.device import Device


class Recording:
    """The steps recorded so far, and the memory they use."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self.work: list[Work] = []
        self.leases: set[Lease | None] = set()
        self._scratch: dict[Lease, weakref.ref[Buffer]] = {}  # made while recording, with its latest buffer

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

    @property
    def scratch_bytes(self) -> int:
        return sum(lease.block.size for lease in self._scratch)

    def constant(self, data: Array) -> Buffer:
        """Host bytes as they are now, kept on the device for every replay."""
        device, name = self.device, "recorded constant"
        buffer = Buffer(device, device.pool.lease(data.size, name), data.size, name)
        device.call(device.raw_write, buffer.handle, 0, data)
        device.call(device.raw_synchronize)
        return buffer


class Graph(Sealed):
    """Made by `with device.record() as graph:`. Scalars are frozen; tensors are read afresh at each replay."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._ready: tuple[Step, list[Work], set[Lease | None]] | None = None
        self._nbytes = 0

    @property
    def nbytes(self) -> int:
        """The memory that was allocated while it was recorded, and that it keeps until it is freed."""
        return self._nbytes if self._ready else 0

    def __enter__(self) -> Self:
        self.device.check()
        if self.device.local.recording:
            raise InvalidArgument("recordings do not nest; finish the inner graph first, then replay it in the outer")
        recording = Recording(self.device)
        tracing.watch(recording)
        self.device.local.recording = recording
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        device = self.device
        recording, device.local.recording = device.local.recording, None
        if recording is None:
            return
        tracing.unwatch(recording)
        if failure is None:
            with device.pool.held(), tracing.untimed():
                replay = device.call(device.raw_capture, [work.step for work in recording.work])
            self._nbytes = recording.scratch_bytes
            self._ready = replay, recording.work, recording.leases

    def replay(self) -> None:
        """Queue the recorded work."""
        if self._ready is None:
            raise NotInitialized("this graph was freed, or its recording did not finish")
        replay, recorded, leases = self._ready
        device = self.device
        if not tracing.watchers:
            device.call(replay)
        elif outer := device.local.recording:
            outer.work += _one_replay(recorded)
            outer.leases |= leases
        elif any(profile.expand_graphs for profile in tracing.profiles):
            for work in _one_replay(recorded):
                tracing.run(device, work)
        else:
            tracing.queue(device, replay, (), "graph", "replay")

    def free(self) -> None:
        """Let go of its memory. Dropping it does the same."""
        self._ready = None


def _one_replay(recorded: Iterable[Work]) -> list[Work]:
    scopes = *tracing.thread.scopes, Scope("graph", "replay")
    return [work._replace(scopes=scopes + work.scopes) for work in recorded]
