"""Work recorded once and replayed many times."""

from collections.abc import Iterable
from typing import Self

from gpucore.core import tracing
from gpucore.core.driver import Driver
from gpucore.core.errors import InvalidArgument, NotInitialized
from gpucore.core.lease import Lease
from gpucore.core.pool import Pool
from gpucore.core.sealed import Sealed
from gpucore.core.work import Recording, Scope, Step, Work


class Graph(Sealed):
    """Made by `with device.record() as graph:`. Scalars are frozen; tensors are read afresh at each replay."""

    def __init__(self, device: Driver, pool: Pool) -> None:
        self.device, self._pool = device, pool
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
        recording = Recording()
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
            with self._pool.held(), tracing.untimed():
                replay = device.call(device.raw_capture, [work.step for work in recording.work])
            self._nbytes = sum(lease.block.size for lease in recording.scratch)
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
