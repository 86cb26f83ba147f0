"""A device's memory: the cache of free blocks, the budget, and the record of what is in use.

Memory is in use for as long as its Lease lives. A dead lease's weak reference lands on a list, which the next call
reclaims. Each change to the books is a run of statements with no call in it, so an interrupt cannot split one.
"""

import contextlib
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import attrs

from gpucore.core.driver import Driver, Mark
from gpucore.core.errors import BudgetExceeded, Error, OutOfMemory
from gpucore.core.features import Feature
from gpucore.core.lease import Block, Lease
from gpucore.core.locking import postponing_forks
from gpucore.core.queues import mark_all
from gpucore.core.units import format_size

LARGE = 1 << 20  # from this size a dropped block is reclaimed at once, so that the driver can have it back
MAX_CACHED = 2 << 30
_NO_REUSE = -1  # the free list of blocks that can only go back to the driver
_ALWAYS_CACHED = 32 << 20  # however little is in use, so that a loop over small arrays never calls the driver
_GPU_PAGE = 2 << 20  # a GPU's driver gives a large block whole pages
_MOST_UNCHECKED = 128 << 20  # allocated before asking again what is free, which costs as much as an allocation
_FOR_CODE = 256 << 20  # the compiler's own memory, loaded kernels and recorded graphs
_FOR_OTHERS = 256 << 20  # a desktop, and other programs as they grow; at most a thirty-second of the device
_FOR_UNSEEN = 768 << 20  # what those and the driver have already, where it cannot say; at most a twelfth


@attrs.frozen
class Memory:
    """A device's memory, in bytes."""

    total: int
    free: int  # that the driver could still give
    used: int  # by live buffers
    cached: int  # held for reuse, and given up on demand
    peak: int
    budget: int | None
    reserve: int = 0  # of `free`, what plans leave for compiled code, graphs and other programs
    promised: int = 0  # to loaded models, which allocate their scratch as they need it

    @property
    def available(self) -> int:
        """The most that could be allocated now."""
        return self._within_budget(self.free + self.cached)

    @property
    def plannable(self) -> int:
        """What a model may count on, and still find there when it runs."""
        return max(0, self._within_budget(self.free + self.cached - self.reserve) - self.promised)

    def _within_budget(self, room: int) -> int:
        return room if self.budget is None else max(0, min(room, self.budget - self.used))


@attrs.frozen(eq=False)
class Promise:
    """Memory that later plans leave alone, for as long as this lives."""

    nbytes: int


@attrs.frozen
class Allocation:
    """One live buffer, as `Device.allocations` lists it."""

    name: str
    nbytes: int
    time: float  # when it was made, as `time.time()`

    @property
    def size(self) -> int:
        """The same as `nbytes`."""
        return self.nbytes


@lru_cache(1024)
def block_size(nbytes: int) -> int:
    """Round up by at most a sixteenth, or 2 MiB, so that near sizes share blocks."""
    if nbytes <= 4096:
        return (nbytes + 255) & -256 or 256
    step = 1 << min(nbytes.bit_length() - 5, 21)
    return (nbytes + step - 1) & -step


class Pool:
    def __init__(self, device: Driver) -> None:
        self.device = device
        self.lock = threading.Lock()
        self.used = self.cached = self.peak = 0
        self.budget: int | None = None
        self._limit = device.info.memory
        self._largest = device.info.max_allocation or device.info.memory
        self._max_cached = min(device.info.memory // 8, MAX_CACHED)
        # Giving a block back to a GPU's driver waits for the device, so a large card keeps more.
        always = _ALWAYS_CACHED if device.info.kind == "cpu" else max(_ALWAYS_CACHED, device.info.memory // 64)
        self._always_cached = min(always, self._max_cached)
        self._taken = 0  # from the driver, with its rounding
        self._unchecked = 0  # what may still be allocated before asking it what is free
        self._promises: list[weakref.ref[Promise]] = []
        self._live: dict[int, Block] = {}  # by the id of its `on_drop`
        self._dropped: list[weakref.ref[Lease]] = []
        self._drop, self._large_drop = self._dropped.append, self._reclaim_now
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._unfenced: list[Block] = []  # dropped while other streams ran
        self._fenced: list[tuple[list[Mark], list[Block]]] = []  # free once these marks pass
        self._holds: set[object] = set()

    def lease(self, nbytes: int, name: str) -> Lease:
        size = block_size(nbytes)
        lease = Lease()
        # Callbacks run newest first. `on_drop` runs no Python code, so an interrupt cannot stop it.
        on_large_drop = weakref.ref(lease, self._large_drop) if size >= LARGE else None
        on_drop = weakref.ref(lease, self._drop)
        key, now = id(on_drop), time.time()
        with self.lock:
            if self._dropped:
                self._reclaim()
            used = self.used + nbytes
            if used > self._limit or nbytes > self._largest:
                raise self._refusal(nbytes, name)
            blocks = self._free[size]
            if not blocks:
                self._refill(size, nbytes, name)
            block = lease.block = self._live[key] = blocks[-1]
            del blocks[-1]
            block.name, block.nbytes, block.time = name, nbytes, now
            block.on_drop, block.on_large_drop = on_drop, on_large_drop
            self.used = used
            self.cached -= size
            if used > self.peak:
                self.peak = used
        return lease

    @property
    def headroom(self) -> int:
        """What the budget, or else the device's size, leaves. Unlike `stats`, it does not wait on the driver."""
        with self.lock:
            self._reclaim()
            return self._limit - self.used

    def footprint(self, nbytes: int) -> int:
        """What a buffer of this size takes of the device's free memory."""
        return self._paged(block_size(nbytes))

    def promise(self, nbytes: int) -> Promise:
        promise = Promise(nbytes)
        with self.lock:
            self._promises = [*(each for each in self._promises if each()), weakref.ref(promise)]
        return promise

    def stats(self) -> Memory:
        with self.lock:
            self._reclaim()
            return self._stats()

    def leases(self) -> list[Lease]:
        with self.lock:
            self._reclaim()
            return [lease for block in self._live.values() if (lease := block.on_drop())]

    def require(self, nbytes: int, name: str) -> None:
        """Raise now, with the figures, if `nbytes` more would not fit."""
        with self.lock:
            self._reclaim()
            if nbytes > self._stats().available:
                raise self._shortage(nbytes, name)

    def set_budget(self, budget: int | None) -> None:
        total = self.device.info.memory
        limit = total if budget is None else min(budget, total)
        with self.lock:
            self._reclaim()
            if self.used > limit:
                raise BudgetExceeded(
                    f"{self.device.id} already uses {format_size(self.used)}, over a budget of "
                    f"{format_size(limit)}; free some first"
                )
            self.budget, self._limit = budget, limit
            self._shrink(limit - self.used)

    def trim(self) -> None:
        with self.lock:
            self._reclaim()
            self._shrink(0)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Release nothing meanwhile: freeing waits for the device, which a driver may forbid during capture."""
        hold = object()
        try:
            with self.lock:
                self._holds.add(hold)
            yield
        finally:
            self._holds.discard(hold)

    def _reclaim_now(self, _: object) -> None:
        if not self.lock.locked():  # the collector may have stopped this very thread inside the lock
            try:
                with self.lock:
                    self._reclaim()
            except Error:  # contextlib.suppress would be a fifth of the cost of an allocation
                pass

    def _reclaim(self) -> None:
        dropped, live = self._dropped, self._live
        while dropped:
            key = id(dropped[0])
            if key not in live:  # its allocation failed
                del dropped[0]
                continue
            block = live[key]
            if self.device._side_queues:
                free_list = self._unfenced
            else:
                free_list = self._free[_NO_REUSE if block.exported else block.size]
            del dropped[0], live[key]
            self.used -= block.nbytes
            self.cached += block.size
            free_list += (block,)
            if block.exported:
                self._release(free_list)
        if self.cached > self._always_cached:
            allowed = min(self._always_cached + self.used, self._max_cached)
            if self.cached > allowed:
                self._shrink(allowed - allowed // 4)  # further than it must, so that it is seldom needed

    def _refill(self, size: int, nbytes: int, name: str) -> None:
        """See that there is a free block of `size`."""
        self._pass_fences(wait=False)
        if self._free[size]:
            return
        self._shrink(self._limit - self.used - size)
        self._unchecked -= size
        if self.cached and self._unchecked < 0:
            # The driver and the system cannot ask for the cache back, so it stays out of their reserve.
            memory = self._stats()
            spare = memory.free - memory.reserve - size
            self._unchecked = min(max(spare // 8, LARGE), _MOST_UNCHECKED)
            self._shrink(memory.cached + spare)
        try:
            self._allocate(size)
        except OutOfMemory:
            if not self.cached:
                raise self._shortage(nbytes, name) from None
            self._shrink(0)
            try:
                self._allocate(size)
            except OutOfMemory:
                raise self._shortage(nbytes, name) from None

    def _allocate(self, size: int) -> None:
        block, paged, device = Block(None, 0, size), self._paged(size), self.device
        free_list = self._free[_NO_REUSE]  # while it is half made
        try:
            block.handle = device.call(device.raw_allocate, min(size, self._largest))
            block.address = device.raw_address(block.handle)
            free_list = self._free[size]
        finally:
            if block.handle is not None:
                free_list += (block,)
                self.cached += size
                self._taken += paged

    def _paged(self, size: int) -> int:
        return size if size <= LARGE or self.device.info.kind == "cpu" else -(-size // _GPU_PAGE) * _GPU_PAGE

    def _pass_fences(self, wait: bool) -> None:
        """Free the blocks that no stream can still be using."""
        device = self.device
        if device.problem:
            self._fenced, self._unfenced = [([], blocks) for _, blocks in [*self._fenced, ([], self._unfenced)]], []
        if self._unfenced:
            batch = mark_all(device), self._unfenced
            self._fenced += (batch,)
            self._unfenced = []
        while self._fenced and all(device.call(device.raw_passed, mark, wait) for mark in self._fenced[0][0]):
            blocks = self._fenced[0][1]
            while blocks:
                block = blocks[-1]
                self._free[_NO_REUSE if block.exported else block.size] += (block,)
                del blocks[-1]
            del self._fenced[0]

    def _shrink(self, keep: int) -> None:
        """Give blocks back to the driver, least recently used first, until at most `keep` bytes are cached."""
        if self.cached <= keep or self._holds:
            return
        self._pass_fences(wait=True)
        free_lists = [blocks for blocks in self._free.values() if blocks]
        for blocks in sorted(free_lists, key=lambda blocks: blocks[-1].time):
            while blocks and self.cached > keep:
                self._release(blocks)

    def _release(self, blocks: list[Block]) -> None:
        if self._holds:
            return
        block, device = blocks[-1], self.device
        paged = self._paged(block.size)
        del blocks[-1]
        self.cached -= block.size
        self._taken -= paged
        with contextlib.suppress(Error):  # clean-up is quiet; a fatal error is noted for the next call
            device.call(device.raw_release, block.handle)
        block.handle = None

    def _stats(self) -> Memory:
        device, info = self.device, self.device.info
        reported = 0 if device.problem else device.call(device.raw_free_memory)
        limits = [max(0, info.memory - self._taken), *([] if reported is None else [reported])]
        reserve = min(info.memory // 32, _FOR_OTHERS) + (_FOR_CODE if Feature.KERNELS in info.features else 0)
        if info.in_host_memory:
            with postponing_forks():
                from gpucore.core import host_memory

            limits.append(host_memory.free(self._taken if info.kind == "cpu" else 0))
        elif reported is None:
            reserve += min(info.memory // 12, _FOR_UNSEEN)
        promised = sum(promise.nbytes for each in self._promises if (promise := each()))
        return Memory(info.memory, min(limits), self.used, self.cached, self.peak, self.budget, reserve, promised)

    def _refusal(self, nbytes: int, name: str) -> Error:
        if self.used + nbytes > self._limit:
            return self._shortage(nbytes, name)
        return OutOfMemory(
            f"{name} needs {format_size(nbytes)}, but one buffer on {self.device.id} holds at most "
            f"{format_size(self._largest)}; split the data"
        )

    def _shortage(self, nbytes: int, name: str) -> Error:
        need = f"{name} needs {format_size(nbytes)} on {self.device.id}, with {format_size(self.used)} in use"
        if self.budget is not None and self.used + nbytes > self.budget:
            return BudgetExceeded(
                f"{need} of a budget of {format_size(self.budget)}; free some, or raise it with set_budget"
            )
        memory = self._stats()
        return OutOfMemory(
            f"{need} and {format_size(memory.available)} available of {format_size(memory.total)}; "
            "free some, or use less data or a larger device"
        )
