"""A device in host memory that keeps its own books, fails on demand, and puts work off for as long as it may."""

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from gpucore import InvalidArgument
from gpucore.plugin import Array, DeviceInfo, Feature, HostDevice, Step, awaited_by_forks

CALLS = ("allocate", "release", "write", "read", "copy", "fill", "synchronize")

Fault: TypeAlias = Callable[[], BaseException]


class _Mark:
    """A step that only notes that its queue has reached it."""

    def __init__(self, device: "SimulatedDevice") -> None:
        self.device, self.queue, self.passed = device, device.queue, False

    def __call__(self) -> None:
        self.passed = True


class _Stream:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque()


class SimulatedDevice(HostDevice):
    """With Feature.STREAMS, queued work runs only when something waits for it, so a missing wait always shows."""

    peer_events = True

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self.default_queue = _Stream()
        self.capacity = info.memory  # lower it to stand for another program's use
        self.resident = True
        self.calls: Counter[str] = Counter()
        self.unreleased = 0  # allocations less releases
        self._blocks: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._faults: dict[str, Iterator[Fault | None]] = {}
        self._lock = awaited_by_forks()

    @property
    def allocated(self) -> int:
        """Bytes out of the driver's hands."""
        with self._lock:
            return sum(block.size for block in self._blocks.values())

    def inject(self, call: str, fault: Fault, *, after: int = 0, every: int | None = None) -> None:
        """Raise `fault()` from a driver call after it has worked `after` times: once, or one time in `every`."""
        if call not in CALLS:
            raise InvalidArgument(f"faults go in one of {', '.join(CALLS)}, not {call!r}")
        faults = itertools.cycle([fault, *[None] * (every - 1)]) if every else [fault]
        self._faults[call] = itertools.chain(itertools.repeat(None, after), faults)

    def heal(self) -> None:
        """Withdraw every fault that `inject` set up."""
        self._faults.clear()

    def _enter(self, call: str) -> None:
        with self._lock:
            self.calls[call] += 1
            if fault := next(self._faults.get(call, iter(())), None):
                raise fault()

    # Memory.

    def raw_allocate(self, nbytes: int) -> Array:
        self._enter("allocate")
        with self._lock:
            if nbytes > self.raw_free_memory():
                raise MemoryError(f"no room for {nbytes} bytes")
            block = super().raw_allocate(nbytes)
            self._blocks[id(block)] = block
            self.unreleased += 1
            return block

    def raw_release(self, handle: Array) -> None:
        with self._lock:
            del self._blocks[id(handle)]  # a KeyError here is a double release
            self.unreleased -= 1
        self._enter("release")

    def raw_free_memory(self) -> int:
        return max(0, self.capacity - self.allocated)

    def raw_resident(self, handle: Array) -> bool:
        return self.resident

    # Work.

    def raw_write(self, handle: Array, offset: int, data: Array) -> None:
        self._enter("write")
        self._now(partial(super().raw_write, handle, offset, data))

    def raw_read(self, handle: Array, offset: int, out: Array) -> None:
        self._enter("read")
        self._now(partial(super().raw_read, handle, offset, out))

    def raw_write_later(self, handle: Array, offset: int, data: Array) -> None:
        self._enter("write")
        self._later(partial(super().raw_write, handle, offset, data))

    def raw_read_later(self, handle: Array, offset: int, out: Array) -> None:
        self._enter("read")
        self._later(partial(super().raw_read, handle, offset, out))

    def raw_copy(self, target: Array, target_offset: int, source: Array, source_offset: int, nbytes: int) -> None:
        self._enter("copy")
        self._later(partial(super().raw_copy, target, target_offset, source, source_offset, nbytes))

    def raw_fill(self, handle: Array, offset: int, nbytes: int, byte: int) -> None:
        self._enter("fill")
        self._later(partial(super().raw_fill, handle, offset, nbytes, byte))

    def raw_synchronize(self) -> None:
        self.raw_passed(self.raw_mark(timed=False), wait=True)
        self._enter("synchronize")  # as on hardware, a fault is reported after the work has ended

    def raw_queue(self) -> _Stream | None:
        return _Stream() if Feature.STREAMS in self.features else None

    def raw_mark(self, timed: bool) -> object:
        if timed:
            return super().raw_mark(timed)
        mark = _Mark(self)
        self._later(mark)
        return mark

    def raw_passed(self, mark: object, wait: bool) -> bool:
        if not isinstance(mark, _Mark):
            return True
        with self._lock:
            while wait and not mark.passed:
                mark.queue.steps[0]()
                mark.queue.steps.popleft()
            return mark.passed

    def raw_follow(self, mark: object) -> None:
        if isinstance(mark, _Mark):
            self._later(partial(mark.device.raw_passed, mark, True))

    def _later(self, step: Step) -> None:
        if Feature.STREAMS in self.features:
            self.queue.steps.append(step)
        else:
            step()

    def _now(self, step: Step) -> None:
        self.raw_passed(self.raw_mark(timed=False), wait=True)
        step()
