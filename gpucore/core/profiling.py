"""The device's time for each kernel, op and copy, from a timed mark on either side of it."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

from gpucore.core import timeline, tracing
from gpucore.core.driver import Driver, Mark
from gpucore.core.errors import Error, InvalidArgument
from gpucore.core.locking import ForkSafeLock
from gpucore.core.sealed import Sealed
from gpucore.core.timeline import Record, Timing, Track
from gpucore.core.work import Work

_MAX_PENDING = 2048  # pairs of marks on a stream. Each mark is an object of the driver's.


class _Pending(NamedTuple):
    work: Work
    thread: threading.Thread
    start: Mark
    end: Mark


class _StreamLog:
    """The work of one stream. It runs in order, so each piece is placed by its distance from the one before."""

    def __init__(self, device: Driver, track: Track, began: float) -> None:
        self.device, self.track = device, track
        self.timings: list[Timing] = []
        self._queue = device.local.queue  # kept, so that no later stream gets its id
        self._pending: deque[_Pending] = deque()
        self._latest: Mark = device.call(device.raw_mark, True)
        device.call(device.raw_passed, self._latest, True)
        self._latest_time = time.perf_counter() - began

    def add(self, pending: _Pending) -> None:
        self._pending.append(pending)
        if len(self._pending) >= _MAX_PENDING:
            self.settle(keep=_MAX_PENDING // 2)

    def settle(self, keep: int = 0) -> None:
        """Wait for the oldest marks and turn them into times."""
        if len(self._pending) > keep:
            self.device.call(self._settle, keep)

    def _settle(self, keep: int) -> None:
        device = self.device
        while len(self._pending) > keep:
            work, thread, start, end = self._pending[0]
            device.raw_passed(end, True)
            began = self._latest_time + device.raw_elapsed(self._latest, start)
            seconds = device.raw_elapsed(start, end)
            self._pending.popleft()
            self.timings.append(Timing(work.kind, work.name, work.nbytes, work.scopes, thread, began, seconds))
            self._latest, self._latest_time = end, began + seconds


class Profile(Sealed):
    """Times all work, of every thread and device, within `with gpucore.profile() as profile:`."""

    def __init__(self, *, expand_graphs: bool = True) -> None:
        self.expand_graphs = expand_graphs
        self._began: float | None = None
        self._logs: dict[tuple[Driver, int], _StreamLog] = {}
        self._records: tuple[Record, ...] | None = None

    def __enter__(self) -> Self:
        if self._began is not None:
            raise InvalidArgument("a profile serves one `with` block; make another with gpucore.profile()")
        self._began = time.perf_counter()
        tracing.watch(self)
        tracing.profiles.append(self)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self not in tracing.profiles:  # this is a forked child
            return
        tracing.profiles.remove(self)
        tracing.unwatch(self)
        logs, faults = self._logs.copy(), []
        for log in logs.values():
            try:
                with _turn(log.device):
                    log.settle()
            except Error as fault:
                faults.append(fault)
        self._records = timeline.nest((log.track, log.timings) for log in logs.values())
        self._logs.clear()
        if faults and failure is None:
            raise faults[0]

    @property
    def records(self) -> tuple[Record, ...]:
        """Every op, kernel, copy and graph replay, in order of their start. Each comes before its own children."""
        if self._records is None:
            raise InvalidArgument("a profile is read after its `with` block, in the process that began it")
        return self._records

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format, which Perfetto opens."""
        timeline.save_trace(self.records, path)

    def __str__(self) -> str:
        return timeline.table(self.records)

    def __repr__(self) -> str:
        return "<Profile, unfinished>" if self._records is None else f"<Profile of {len(self._records)} records>"

    @staticmethod
    def time(device: Driver, work: Work, profiles: Sequence["Profile"]) -> None:
        """Run `work` between two marks, which all the open profiles share."""
        key = device, id(device.local.queue)
        with _turn(device):
            logs = [profile._logs.get(key) or profile._new_log(key) for profile in profiles]
            with tracing.untimed():
                start, end = device.call(_between_marks, device, work)
            # Without its step, which would keep the step's memory in use.
            pending = _Pending(work._replace(step=tuple), threading.current_thread(), start, end)
            for log in logs:
                log.add(pending)

    def _new_log(self, key: tuple[Driver, int]) -> _StreamLog:
        device, stream = key[0], 0
        if device.local.queue is not None:
            stream = 1 + sum(log.device is device and log.track.stream > 0 for log in self._logs.copy().values())
        return self._logs.setdefault(key, _StreamLog(device, Track(device.id, stream), self._began or 0))


def profile(*, expand_graphs: bool = True) -> Profile:
    """For `with gpucore.profile() as profile:`. Afterwards print it, read its `records`, or `save` a trace.

    A graph replays one step at a time, so that each is timed. With `expand_graphs=False` it is timed as a whole.
    """
    return Profile(expand_graphs=expand_graphs)


def _between_marks(device: Driver, work: Work) -> tuple[Mark, Mark]:
    step, mark = work.step, device.raw_mark
    device.raw_delay()
    start = mark(True)
    step()
    return start, mark(True)


def _turn(device: Driver) -> ForkSafeLock:
    """Threads take turns on a device, or one's work would land between another's marks."""
    return _turns.get(device) or _turns.setdefault(device, ForkSafeLock())


def _stop_in_child() -> None:
    while tracing.profiles:
        tracing.unwatch(tracing.profiles.pop())


_turns: weakref.WeakKeyDictionary[Driver, ForkSafeLock] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
