"""Waiting for a device's native streams: the default one, and those that `Stream`s have added."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from gpucore.core.driver import Driver, Mark, Queue
from gpucore.core.errors import CopyFailed, Error


@contextlib.contextmanager
def on_queue(device: Driver, queue: Queue) -> Iterator[None]:
    """Send this thread's work to a native stream."""
    before = device.local.queue
    try:
        device.local.queue = queue
        yield
    finally:
        device.local.queue = before


def on_default_queues(devices: Sequence[Driver], work: Callable[[], None]) -> None:
    """Do `work` outside any stream that this thread is using on these devices."""
    for device in devices:
        if device.local.queue is not None:
            with on_queue(device, None):
                return on_default_queues(devices, work)
    return work()


def refuse_recording(device: Driver, action: str) -> None:
    if device.local.recording:
        raise CopyFailed(f"cannot {action} while recording, since nothing has run yet; do it after a replay")


def wait_for_stream(device: Driver) -> None:
    """Wait for this thread's stream alone."""
    device.call(device.raw_synchronize)


def wait_for_all(device: Driver) -> None:
    if not device._side_queues and device.local.queue is None:
        return device.call(device.raw_synchronize)
    for queue in [None, *device._side_queues.values()]:
        with on_queue(device, queue):
            wait_for_stream(device)
    return retire_streams(device)


def synchronize(device: Driver) -> None:
    refuse_recording(device, "synchronize")
    wait_for_all(device)
    if device._after_waiting:
        device._after_waiting()


def drain(device: Driver) -> None:
    """`device.synchronize()` for clean-up code: it never raises."""
    with contextlib.suppress(Error):
        wait_for_all(device)


def before_reading(device: Driver) -> None:
    """Outside any stream, a read sees the work of them all."""
    refuse_recording(device, "read to the host")
    if device._side_queues and device.local.queue is None:
        wait_for_all(device)
    if device._after_waiting:
        device._after_waiting()


def mark_all(device: Driver) -> list[Mark]:
    marks = []
    for queue in [None, *device._side_queues.values()]:
        with on_queue(device, queue):
            marks.append(device.call(device.raw_mark, False))
    return marks


def retire_streams(device: Driver) -> None:
    """Wait for each stream that was closed or dropped, then forget it. What an interrupt leaves, the next call does."""
    for finalizer, queue in device._side_queues.copy().items():
        if finalizer.peek() is None:
            with on_queue(device, queue), contextlib.suppress(Error):
                wait_for_stream(device)
            device._side_queues.pop(finalizer, None)
