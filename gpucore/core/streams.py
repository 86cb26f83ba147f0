"""Queues of work that can overlap, the events that order them, and a timer."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from gpucore.core.driver import Mark, Queue
from gpucore.core.errors import Error, InvalidArgument, NotInitialized
from gpucore.core.sealed import Sealed

if TYPE_CHECKING:
    from gpucore.core.device import Device


@contextlib.contextmanager
def on_queue(device: "Device", queue: Queue) -> Iterator[None]:
    """Send this thread's work to a native stream."""
    before = device.local.queue
    try:
        device.local.queue = queue
        yield
    finally:
        device.local.queue = before


class Event:
    """A point in a stream's work, from `device.event()` or `stream.event()`."""

    __slots__ = ("__weakref__", "_device", "_mark")  # as strict as Sealed, and far quicker to make

    def __init__(self, device: "Device", timed: bool = False) -> None:
        device.refuse_recording("make an event")
        self._device = device
        self._mark = device.call(device.raw_mark, timed)

    @property
    def device(self) -> "Device":
        return self._device

    @property
    def mark(self) -> Mark:
        """The backend's own event."""
        return self._mark

    @property
    def done(self) -> bool:
        return self._device.call(self._device.raw_passed, self._mark, False)

    def synchronize(self) -> None:
        self._device.call(self._device.raw_passed, self._mark, True)


class Stream(Sealed):
    """A queue of its own. Within `with stream:`, this thread's work on the device goes there.

    It starts after the work queued so far. On a device without Feature.STREAMS, all work simply runs in order.
    """

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._queue = device.call(device.raw_queue)
        self._outer: dict[int, list[Queue]] = {}  # by thread
        self._open = weakref.finalize(self, retire_streams, device)
        self._open.atexit = False
        if self._queue is not None:
            device.streams[self._open] = self._queue
            self.wait(device.event())

    def event(self) -> Event:
        with self:
            return self.device.event()

    def wait(self, event: Event) -> None:
        """Make this stream's later work wait for `event`, without blocking the host."""
        with self:
            self.device.wait(event)

    def synchronize(self) -> None:
        with self:
            self.device.event().synchronize()
            if self.device._after_waiting:
                self.device._after_waiting()

    def close(self) -> None:
        """Wait for its work and end it. Dropping it does the same."""
        if self._queue is None:
            self.device.drain()
        elif self._queue is self.device.local.queue:
            raise InvalidArgument("a stream cannot be closed within its own `with` block")
        self._open.detach()
        retire_streams(self.device)

    def __enter__(self) -> Self:
        if not self._open.alive:
            raise NotInitialized("this stream was closed")
        self._outer.setdefault(threading.get_ident(), []).append(self.device.local.queue)
        self.device.local.queue = self._queue
        return self

    def __exit__(self, *_: object) -> None:
        self.device.local.queue = self._outer[threading.get_ident()].pop()


def retire_streams(device: "Device") -> None:
    """Wait for each stream that was closed or dropped, then forget it. What an interrupt leaves, the next call does."""
    for life, queue in device.streams.copy().items():
        if life.peek() is None:
            with on_queue(device, queue), contextlib.suppress(Error):
                device.call(device.raw_synchronize)
            device.streams.pop(life, None)


class Timer(Sealed):
    """Measures the device's time for the work queued within `with device.timer() as timer:`."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._events: list[Event] = []

    def __enter__(self) -> Self:
        self._events = [Event(self.device, timed=True)]
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self._events.append(Event(self.device, timed=True))

    @property
    def seconds(self) -> float:
        """Waits for that work to end."""
        if len(self._events) != 2:
            raise InvalidArgument("a timer is read after its `with` block")
        start, end = self._events
        end.synchronize()
        return self.device.call(self.device.raw_elapsed, start.mark, end.mark)
