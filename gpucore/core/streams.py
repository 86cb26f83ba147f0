"""Queues of work that can overlap, the events that order them, and a timer."""

import threading
import weakref
from typing import Self

from gpucore.core.driver import Driver, Queue
from gpucore.core.errors import InvalidArgument, NotInitialized
from gpucore.core.queues import drain, refuse_recording, retire_streams
from gpucore.core.sealed import Sealed


class Event:
    """A point in a stream's work, from `device.event()` or `stream.event()`."""

    __slots__ = ("__weakref__", "_device", "_mark")  # as strict as Sealed, and far quicker to make

    def __init__(self, device: Driver, timed: bool = False) -> None:
        refuse_recording(device, "make an event")
        self._device = device
        self._mark = device.call(device.raw_mark, timed)

    @property
    def device(self) -> Driver:
        """The device on which it was recorded."""
        return self._device

    @property
    def done(self) -> bool:
        """Whether the work before it has finished. Asking does not wait."""
        return self._device.call(self._device.raw_passed, self._mark, False)

    def synchronize(self) -> None:
        """Block until the work before it has finished."""
        self._device.call(self._device.raw_passed, self._mark, True)


def follow(device: Driver, event: Event) -> None:
    """Make later work on this thread's stream wait for `event`. Where the driver cannot see it, the host waits."""
    refuse_recording(device, "wait for an event")
    if not isinstance(event, Event):
        raise InvalidArgument(f"wait takes an Event, as from stream.event(), not {type(event).__name__}")
    if event._device is device or (device.peer_events and event._device.info.backend == device.info.backend):
        device.call(device.raw_follow, event._mark)
    else:
        event.synchronize()


class Stream(Sealed):
    """A queue of its own. Within `with stream:`, this thread's work on the device goes there.

    It starts after the work queued so far. On a device without Feature.STREAMS, all work simply runs in order.
    """

    def __init__(self, device: Driver) -> None:
        self.device = device
        self._queue = device.call(device.raw_queue)
        self._outer: dict[int, list[Queue]] = {}  # by thread
        self._open = weakref.finalize(self, retire_streams, device)
        self._open.atexit = False
        if self._queue is not None:
            device._side_queues[self._open] = self._queue
            self.wait(Event(device))

    def event(self) -> Event:
        """An event that passes when the work now on this stream has finished."""
        with self:
            return Event(self.device)

    def wait(self, event: Event) -> None:
        """Make this stream's later work wait for `event`, without blocking the host."""
        with self:
            follow(self.device, event)

    def synchronize(self) -> None:
        """Block until the work now on this stream has finished."""
        with self:
            Event(self.device).synchronize()
            if self.device._after_waiting:
                self.device._after_waiting()

    def close(self) -> None:
        """Wait for its work and end it. Dropping it does the same."""
        if self._queue is None:
            drain(self.device)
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


class Timer(Sealed):
    """Measures the device's time for the work queued within `with device.timer() as timer:`."""

    def __init__(self, device: Driver) -> None:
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
        return self.device.call(self.device.raw_elapsed, start._mark, end._mark)
