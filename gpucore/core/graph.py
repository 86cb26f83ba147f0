"""Work recorded once and replayed many times."""

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Self

from gpucore.core import tracing
from gpucore.core.driver import Driver
from gpucore.core.errors import InvalidArgument, NotInitialized
from gpucore.core.lease import Lease
from gpucore.core.pool import Pool
from gpucore.core.sealed import Sealed
from gpucore.core.work import Recording, Scope, Scratch, Step, Work


class Graph(Sealed):
    """Work that was recorded by `with device.record() as graph:`, and that `replay` runs again with little overhead.

    Numbers and shapes are frozen when it is recorded, but tensors are read afresh at each replay.
    """

    def __init__(self, device: Driver, pool: Pool, scratch: Scratch | None = None) -> None:
        """Graphs that never run at once may share their `scratch`."""
        self.device, self._pool, self._scratch = device, pool, scratch
        self._ready: tuple[list[Work], list[Work], set[Lease | None]] | None = None
        self._nbytes = 0

    @property
    def nbytes(self) -> int:
        """The memory that was allocated while it was recorded, and that it keeps until it is freed."""
        return self._nbytes if self._ready else 0

    def __enter__(self) -> Self:
        self.device.check()
        if self.device.local.recording:
            raise InvalidArgument("recordings do not nest; finish the inner graph first, then replay it in the outer")
        recording = Recording(self._scratch)
        tracing.watch(recording)
        self.device.local.recording = recording
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        device = self.device
        recording, device.local.recording, self._scratch = device.local.recording, None, None
        if recording is None:
            return
        tracing.unwatch(recording)
        if failure is None:
            with self._pool.held(), tracing.untimed():
                segments = list(_captured(device, recording.work))
            self._nbytes = sum(lease.block.size for lease in recording.scratch)
            self._ready = segments, recording.work, recording.leases

    def replay(self) -> None:
        """Queue the recorded work."""
        if self._ready is None:
            raise NotInitialized("this graph was freed, or its recording did not finish")
        segments, recorded, leases = self._ready
        device = self.device
        if not tracing.watchers:
            for work in segments:
                work.step() if work.on_host else device.call(work.step)
        elif outer := device.local.recording:
            outer.work += _one_replay(recorded)
            outer.leases |= leases
        else:
            expanded = any(profile.expand_graphs for profile in tracing.profiles)
            whole = (work._replace(scopes=tracing.thread.scopes) for work in segments)
            for work in _one_replay(recorded) if expanded else whole:
                work.step() if work.on_host else tracing.run(device, work)

    def free(self) -> None:
        """Let go of its memory. Dropping it does the same."""
        self._ready = None


def on_host(device: Driver, step: Step) -> None:
    """Call `step` now or, while the device is recording, at this point of each replay."""
    if recording := device.local.recording:
        recording.work.append(Work(step, "graph", "host step", on_host=True))
    else:
        step()


def _captured(device: Driver, recorded: list[Work]) -> Iterator[Work]:
    """The host's steps, and one replay for each run of the device's work between them."""
    for hosted, run in itertools.groupby(recorded, attrgetter("on_host")):
        if hosted:
            yield from run
        else:
            yield Work(device.call(device.raw_capture, [work.step for work in run]), "graph", "replay")


def _one_replay(recorded: Iterable[Work]) -> list[Work]:
    scopes = *tracing.thread.scopes, Scope("graph", "replay")
    return [work._replace(scopes=scopes + work.scopes) for work in recorded]
