"""In checked mode, finds races on shared memory and barriers that only some threads reach.

The kernel tells `observe` of each event. Two accesses race if different threads make them to one place between the
same barriers, one of them writes, and nothing else orders or excuses them: a warp's own synchronisation, both being
atomic or volatile, or two writes of one value.
"""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpucore.plugin import Array
from gpucore_cpu.kernels.variants import WARP
from gpucore_cpu.native import Pointer, current_form, jit, simd
from gpucore_cpu.native.compiler import entry_point


class Event(enum.IntEnum):
    READ = 0
    WRITE = 1
    VOLATILE_READ = 2
    VOLATILE_WRITE = 3
    ATOMIC = 4
    WARP_SYNC = 5
    BARRIER = 6
    RETURN = 7
    END_ROUND = 8  # every gang has reached a barrier or its end

    @property
    def volatile(self) -> "Event":
        return Event(self + Event.VOLATILE_READ)


_READ, _WRITE, _VOLATILE_READ, _VOLATILE_WRITE, _ATOMIC, _WARP_SYNC, _BARRIER, _RETURN, _END_ROUND = map(int, Event)
_VERBS = "reads", "writes", "reads", "writes", "atomically changes"

# A seat's state, in int64 words. Time counts the synchronisations of blocks and warps together.
_NOW, _ROUND_START, _WARP_STARTS = 0, 1, 2
_STOPS = _WARP_STARTS + 1024 // WARP  # for each thread: the barrier where it waits, as site + 1, or _RETURNED
# For each granule of shared memory: the last write, its value, two reads, and a plain write that an atomic hides.
_SHADOW = _STOPS + 1024
_SHADOW_WORDS = 5
_RETURNED = -1
# An access is a word of these fields, and a time of zero is none.
_THREAD_BITS, _EVENT_BITS, _SITE_BITS = 10, 3, 14
_SITE_SHIFT = _THREAD_BITS + _EVENT_BITS
_TIME_SHIFT = _SITE_SHIFT + _SITE_BITS
# A seat's finding: its kind, the block, and two accesses, or two threads with their stops.
FINDING_WORDS = 8
_RACE, _DIVERGENCE = 1, 2


def state_bytes(shared_bytes: int, granule: int) -> int:
    """A seat's state, which is zero when a launch starts."""
    return 8 * (_SHADOW + -(-shared_bytes // granule) * _SHADOW_WORDS)


def address() -> int:
    """Of `observe`'s machine code."""
    words = np.dtype(np.int64)
    return entry_point(observe, (words, words, words, words, int, int, int, int, int, int, int), current_form())


def observe(
    event: int,
    mask: int,
    state: Pointer,
    finding: Pointer,
    offsets: Pointer,
    values: Pointer,
    size: int,
    site: int,
    first_thread: int,
    block: int,
    threads: int,
    granule: int,
    shared_bytes: int,
) -> None:
    """An event in the lanes of a warp. An access is of `size` bytes, at an offset into shared memory for each lane."""
    if finding[0]:
        return
    finding[1] = block
    if event == _END_ROUND:
        _check_stops(state, finding, threads)
    if event == _END_ROUND or not state[_NOW]:
        state[_NOW] += 1
        state[_ROUND_START] = state[_NOW]
    if event == _WARP_SYNC:
        state[_NOW] += 1
        state[_WARP_STARTS + first_thread // WARP] = state[_NOW]
    for lane in range(WARP):
        if not mask >> lane & 1:
            continue
        thread, offset = first_thread + lane, offsets[lane]
        if event == _BARRIER or event == _RETURN:  # noqa: SIM109
            state[_STOPS + thread] = site + 1 if event == _BARRIER else _RETURNED
        elif event <= _ATOMIC and 0 <= offset <= shared_bytes - size:
            access = (
                state[_NOW] << _TIME_SHIFT | site % (1 << _SITE_BITS) << _SITE_SHIFT | event << _THREAD_BITS | thread
            )
            for place in range(offset // granule, (offset + size) // granule):
                value = values[lane] >> 8 * (place * granule - offset) << 64 - 8 * granule
                _touch(state, state + _SHADOW + place * _SHADOW_WORDS, finding, access, value)


@jit
def _touch(state: Pointer, shadow: Pointer, finding: Pointer, access: int, value: int) -> None:
    event = _event(access)
    rewrites = event == _WRITE and _event(shadow[0]) == _WRITE and shadow[1] == value
    if not rewrites:
        _check_pair(state, finding, shadow[0], access)
    _check_pair(state, finding, shadow[4], access)
    if event == _READ or event == _VOLATILE_READ:  # noqa: SIM109
        # Warps take turns in order, so the first reader and the latest other one stand for them all.
        if not _unordered(state, shadow[2], access):
            shadow[2] = access
        else:
            shadow[3] = access
        return
    _check_pair(state, finding, shadow[2], access)
    _check_pair(state, finding, shadow[3], access)
    if event != _WRITE and _event(shadow[0]) == _WRITE:  # the new one excuses others that the old one does not
        shadow[4] = shadow[0]
    if not (rewrites and _unordered(state, shadow[0], access)):
        shadow[0], shadow[1] = access, value


@jit
def _unordered(state: Pointer, earlier: int, access: int) -> bool:
    """Whether another thread made the earlier access, with no synchronisation of the two since."""
    time, thread, other = earlier >> _TIME_SHIFT, _thread(access), _thread(earlier)
    in_warp = other // WARP == thread // WARP and time < state[_WARP_STARTS + thread // WARP]
    return bool(time >= state[_ROUND_START] and other != thread and not in_warp)


@jit
def _check_pair(state: Pointer, finding: Pointer, earlier: int, access: int) -> None:
    excused = _event(earlier) >= _VOLATILE_READ and _event(access) >= _VOLATILE_READ
    if not finding[0] and not excused and _unordered(state, earlier, access):
        finding[0], finding[2], finding[3] = _RACE, earlier, access


@jit
def _check_stops(state: Pointer, finding: Pointer, threads: int) -> None:
    stops, waiter = state + _STOPS, -1
    for thread in range(threads):
        if waiter < 0 and stops[thread] > 0:
            waiter = thread
    stop = stops[simd.maximum(waiter, 0)]
    for thread in range(threads):
        if waiter >= 0 and stops[thread] != stop and stops[thread] != _RETURNED and not finding[0]:
            finding[0] = _DIVERGENCE
            finding[2], finding[3] = waiter, stop
            finding[4], finding[5] = thread, stops[thread]
        if waiter < 0 or stops[thread] > 0:  # with no thread waiting, the block has ended
            stops[thread] = 0


def _thread_of(access: Any) -> Any:
    return access & (1 << _THREAD_BITS) - 1


def _event_of(access: Any) -> Any:
    return access >> _THREAD_BITS & (1 << _EVENT_BITS) - 1


_thread, _event = jit(_thread_of), jit(_event_of)


def describe(findings: Array, sites: Sequence[str], grid: Sequence[int], block: Sequence[int]) -> str | None:
    """The finding of the earliest block, if any seat has one."""
    found = [row.tolist() for row in findings.reshape(-1, FINDING_WORDS) if row[0]]
    if not found:
        return None
    kind, index, *details = min(found, key=lambda row: row[1])

    def position(number: int, shape: Sequence[int]) -> str:
        return str(tuple(map(int, np.unravel_index(number, shape, order="F"))))

    def accessing(access: int) -> str:
        site = sites[access >> _SITE_SHIFT & (1 << _SITE_BITS) - 1]
        return f"thread {position(_thread_of(access), block)} {_VERBS[_event_of(access)]} at {site}"

    where = f"in block {position(index, grid)}"
    if kind == _RACE:
        first, second = map(accessing, details[:2])
        return f"a race on shared memory {where}: {first} where {second}, with no barrier between them"
    waiter, stop, other, elsewhere = details[:4]
    fate = f"waits at another, at {sites[elsewhere - 1]}" if elsewhere else "does not"
    return (
        f"a barrier that only some threads reach {where}: thread {position(waiter, block)} reaches the one at "
        f"{sites[stop - 1]}, but thread {position(other, block)} {fate}"
    )
