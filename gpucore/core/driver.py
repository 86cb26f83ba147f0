"""What a backend implements. The core checks every argument first, so these methods only do the work."""

import functools
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import DeviceLost, DriverError, Error, FeatureNotSupported, OutOfMemory
from gpucore.core.info import DeviceInfo
from gpucore.core.lease import Handle
from gpucore.core.toolchain import Entry, Launcher, Toolchain
from gpucore.core.work import Recording, Step

T = TypeVar("T")
Queue: TypeAlias = Any  # a native stream
Mark: TypeAlias = Any  # a native event


class ThreadState(threading.local):
    queue: Queue = None  # None for the default one
    recording: Recording | None = None


class Driver(ABC):
    """The implementer's side of a Device. Host data is always a flat uint8 array, and no size is ever zero.

    Work goes to `self.queue` and runs in order. A backend without streams can ignore queues.
    """

    fork_safe = False  # true if a child process can go on using it
    sealed = False  # true if the backend sets no public attribute once it is open, so that any such assignment raises
    _after_waiting: Callable[[], None] | None = None  # raises what kernels have reported, such as a failed assert

    def __init__(self, info: DeviceInfo) -> None:
        self.info, self.id, self.features = info, info.id, info.features
        self.problem: Error | None = None  # once set, every call raises it
        self.local = ThreadState()
        self._side_queues: dict[weakref.finalize[Any, Any], Queue] = {}  # beside the default, by their Streams' lives

    def check(self) -> None:
        """Raise the error that ended the device, if any."""
        if self.problem:
            raise type(self.problem)(self.problem.message)

    def call(self, raw: Callable[..., T], *args: Any) -> T:
        """Call into the backend, turning what it raises into a gpucore error."""
        if self.problem:
            self.check()
        try:
            return raw(*args)
        except Exception as error:
            raise failure_of(self, error) from error.__cause__ if isinstance(error, Error) else error

    # Required.

    @abstractmethod
    def raw_allocate(self, nbytes: int) -> Handle:
        """New memory, aligned to 16 bytes or more. Raise MemoryError if there is none."""

    @abstractmethod
    def raw_release(self, handle: Handle) -> None:
        """Give memory back, once the work queued on it has ended."""

    @abstractmethod
    def raw_write(self, handle: Handle, offset: int, data: Array) -> None:
        """Copy to the device. The caller may change `data` as soon as this returns."""

    @abstractmethod
    def raw_read(self, handle: Handle, offset: int, out: Array) -> None:
        """Copy to the host, and return when `out` is filled."""

    @abstractmethod
    def raw_copy(self, target: Handle, target_offset: int, source: Handle, source_offset: int, nbytes: int) -> None:
        """Copy within the device. The ranges never overlap."""

    @abstractmethod
    def raw_free_memory(self) -> int | None:
        """Bytes the driver could still give, or None if it cannot say."""

    @abstractmethod
    def raw_synchronize(self) -> None:
        """Wait for the work on `self.queue`."""

    # Optional: memory.

    def raw_address(self, handle: Handle) -> int:
        """The pointer, where there is one. With HOST_VIEW, the host can read and write it."""
        return handle.ctypes.data if isinstance(handle, np.ndarray) else 0

    def raw_fill(self, handle: Handle, offset: int, nbytes: int, byte: int) -> None:
        """Set a range of bytes to one value. By default this writes them from the host."""
        pattern = np.full(min(nbytes, 1 << 24), byte, np.uint8)
        for start in range(0, nbytes, pattern.size):
            self.raw_write(handle, offset + start, pattern[: nbytes - start])

    def raw_resident(self, handle: Handle) -> bool:
        """Whether the driver says that this is the device's own memory."""
        return True

    # Optional: errors.

    def raw_error(self, error: Exception) -> Error:
        """The gpucore error for an exception from any raw method. DeviceLost ends the device."""
        kind = OutOfMemory if isinstance(error, MemoryError) else DriverError
        return kind(f"{self.id}: {type(error).__name__}: {error}")

    # Optional: Feature.KERNELS.

    @property
    def toolchain(self) -> Toolchain:
        """The compiler that turns kernel source into binaries for `raw_load`."""
        raise FeatureNotSupported(f"{self.id} does not compile kernels; use gpucore.pick(require={{Feature.KERNELS}})")

    def raw_load(self, binary: bytes, entry: Entry) -> Launcher:
        """One kernel of a binary from `self.toolchain`."""
        raise NotImplementedError

    # Optional: Feature.STREAMS.

    default_queue: Queue = None
    peer_events = False  # true if `raw_follow` also takes the marks of this backend's other devices

    @property
    def queue(self) -> Queue:
        """The native stream on which this thread's work goes."""
        return self.local.queue or self.default_queue

    def raw_queue(self) -> Queue:
        """A new native stream."""
        return None

    def raw_mark(self, timed: bool) -> Mark:
        """An event that passes when the work now on `self.queue` has ended."""
        self.raw_synchronize()
        return time.perf_counter()

    def raw_passed(self, mark: Mark, wait: bool) -> bool:
        """Whether `mark` has passed. With `wait`, block until it has."""
        return True

    def raw_follow(self, mark: Mark) -> None:
        """Make later work on `self.queue` wait for `mark`."""
        return

    def raw_elapsed(self, start: Mark, end: Mark) -> float:
        """Seconds between two timed marks that have passed."""
        return float(end - start)

    def raw_delay(self) -> None:
        """Keep `self.queue` busy for as long as the host takes to queue a launch, which a profile then leaves out."""
        return

    def raw_pinned(self, nbytes: int) -> Array | None:
        """Host memory that copies without staging, or None if any memory does as well."""
        return None

    def raw_staging(self, nbytes: int) -> Array | None:
        """As `raw_pinned`, for the copy threads' own use: it is never mapped, and no forked process reads it."""
        return self.raw_pinned(nbytes)

    def raw_pin(self, data: Array) -> Array:
        """The same memory, page-locked if that makes copies faster, for as long as the array that this gives lives."""
        return data

    def raw_map(self, pinned: Array) -> Handle | None:
        """A handle by which kernels reach memory from `raw_pinned`, or None if they cannot. It is never released."""
        return None

    def raw_write_later(self, handle: Handle, offset: int, data: Array) -> None:
        """Queue a copy to the device, keeping `data` alive until it ends."""
        self.raw_write(handle, offset, data)

    def raw_read_later(self, handle: Handle, offset: int, out: Array) -> None:
        """Queue a copy to the host, keeping `out` alive until it ends."""
        self.raw_read(handle, offset, out)

    # Optional: Feature.GRAPHS.

    def raw_capture(self, steps: Sequence[Step]) -> Step:
        """One call that does what calling each step does. Steps only queue work: they neither allocate nor wait."""
        return functools.partial(_replay, steps)  # in a traceback, a closure would keep their memory

    # Optional: Feature.DLPACK.

    dlpack_device: tuple[int, int] = (1, 0)  # DLPack's device type and index

    @property
    def dlpack_stream(self) -> int | None:
        """`self.queue` as DLPack numbers it."""
        return None

    def raw_adopt(self, address: int, nbytes: int) -> Handle:
        """A handle on another library's memory. It is never released."""
        raise NotImplementedError

    def raw_hand_over(self, stream: int | None) -> None:
        """Make another library's stream, as DLPack numbers it, wait for the work on `self.queue`."""
        self.raw_synchronize()


def _replay(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def failure_of(device: Driver, error: Exception) -> Error:
    """The gpucore error for a backend's exception, noting it if it is fatal."""
    failure = error if isinstance(error, Error) else device.raw_error(error)
    if isinstance(failure, DeviceLost) and not device.problem:
        device.problem = DeviceLost(f"{device.id} is lost until the process restarts; first cause: {failure.message}")
    return failure
