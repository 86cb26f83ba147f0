"""The threads that run steps.

The calling thread posts each step on a board in shared memory and starts on it at once. Helpers claim whatever is
left when they come, so nobody waits for a thread that is asleep or has no core. Helpers watch the board for a fraction
of a millisecond after their last work, fetching any `reading_list` meanwhile, and then sleep. They never run Python, so
they never hold up the interpreter.
"""

import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from gpucore import InvalidArgument
from gpucore_cpu.backend import usable_cores
from gpucore_cpu.native import simd
from gpucore_cpu.native.atomics import exchange, fetch_add, observe, publish
from gpucore_cpu.native.compiler import entry_point, inline, jit
from gpucore_cpu.native.forms import current_form
from gpucore_cpu.native.guard import undisturbed
from gpucore_cpu.native.reading_list import EDITION, LENGTH, READING_LIST, fetch_slice
from gpucore_cpu.native.tiles import Pointer, builder, call, tile_of

ENTRY, COUNT, GRAIN, SLOTS = range(4)  # a step's frame, in int64 words
# The board, where words with different writers are 128 bytes apart. A seat is a helper's lock and whether it sleeps.
_UNCLAIMED, _FRAME, _CLAIM, _DONE = 16, 17, 18, 32
_THREADS, _YIELD, _ACQUIRE, _RELEASE, _READING, _SEATS = 48, 49, 50, 51, 52, 64
_PAUSES = 256  # a helper offers its core to other threads after so many idle looks at the board: some microseconds
_PATIENCE = 16384  # idle looks until a helper sleeps, or a caller that waits for one starts offering its core
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@functools.cache
def thread_count() -> int:
    """`GPUCORE_CPU_THREADS`, or the physical cores that this process may use."""
    if chosen := os.environ.get("GPUCORE_CPU_THREADS", "").strip():
        if not chosen.isdecimal() or not 0 < int(chosen) <= 4096:
            raise InvalidArgument(f"GPUCORE_CPU_THREADS must be a whole number from 1 to 4096, not {chosen!r}")
        return int(chosen)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
            return min(usable_cores(), len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)}))
    import psutil

    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


class _Pool:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.board = np.zeros(_SEATS + 2 * thread_count(), np.int64)
        self.slots = struct.pack("=q", self.board.ctypes.data)
        self.lead, self._help = (_Entry(entry_point(f, (self.board.dtype,), current_form())) for f in (_lead, _help))
        # Python's own locks work on every system, and without the interpreter.
        python = ctypes.pythonapi
        give_way = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        functions = give_way, python.PyThread_acquire_lock, python.PyThread_release_lock
        self.board[[_YIELD, _ACQUIRE, _RELEASE]] = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", python))
        self.board[_SEATS::2] = [new_lock() for _ in range(thread_count())]
        self.reading = READING_LIST  # helpers outlive the modules at exit, and hold on to the pool
        self.board[[_THREADS, _READING]] = thread_count(), self.reading.ctypes.data
        with contextlib.suppress(RuntimeError):  # where no more threads can start, those that did do the work
            for seat in range(1, thread_count()):
                threading.Thread(target=self._sit, args=(seat,), name="gpucore-cpu", daemon=True).start()

    def _sit(self, seat: int) -> None:
        self._help(self.slots, seat, 0)


_pools: list[_Pool] = []  # at most one
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # threads do not survive a fork, so a child makes its own


def _start() -> _Pool:
    with undisturbed():
        if not _pools:
            _pools.append(_Pool())
        return _pools[0]


def run(frames: "ctypes.Array[ctypes.c_char_p] | bytes", count: int = -1) -> None:
    """Do the steps that `frames` points to, in turn; with no count, it is itself one frame.

    Calls from several threads take turns too.
    """
    pool = _pools[0] if _pools else _start()
    with pool.turn:
        pool.lead(pool.slots, frames, count)


@inline
def perform(frame: Pointer, start: Any, stop: Any, seat: Any = 0) -> None:
    """Do some items of a step. No two threads have the same seat, which is below `thread_count()`."""
    _call(frame[ENTRY], (frame + SLOTS, start, stop, seat))


def _lead(frames: int, count: int, board: Pointer) -> None:
    for index in range(simd.maximum(count, -count)):
        address = frames if count < 0 else simd.cast(frames, np.int64)[index]
        frame = simd.cast(address, np.int64)
        items = frame[COUNT]
        if items <= frame[GRAIN] or board[_THREADS] == 1:
            perform(frame, 0, items)
            continue
        board[_FRAME], board[_CLAIM], board[_DONE] = address, frame[GRAIN], 0
        publish(board + _UNCLAIMED, items)
        for seat in range(1, simd.minimum(board[_THREADS], (items - 1) // frame[GRAIN] + 1)):
            asleep = board + _SEATS + 2 * seat + 1
            if observe(asleep) and exchange(asleep, 1, 0):
                _call(board[_RELEASE], (board[_SEATS + 2 * seat],))
        _work(board, 0)
        waited = 0
        while observe(board + _DONE) < items:
            waited += 1
            _pause()
            if waited > _PATIENCE:
                _call(board[_YIELD], ())


def _help(seat: int, _: int, board: Pointer) -> None:
    lock, asleep = board[_SEATS + 2 * seat], board + _SEATS + 2 * seat + 1
    _call(board[_ACQUIRE], (lock, 1))
    reading = simd.cast(board[_READING], np.int64)
    idle, edition, fetched = 0, 0, 0
    while board[_THREADS]:
        idle = 0 if _work(board, seat) else idle + 1
        latest = observe(reading + EDITION)
        if latest != edition:
            edition, fetched = latest, 0
        if fetched < reading[LENGTH]:
            fetch_slice(reading, fetched, seat, board[_THREADS], board + _UNCLAIMED)
            fetched += 1
        _pause()
        if idle % _PAUSES == _PAUSES - 1:
            _call(board[_YIELD], ())
        if idle == _PATIENCE:
            # Whoever clears the mark decides: a leader that does releases the lock. Work may have come just before it.
            fetch_add(asleep, 1)
            if not (observe(board + _UNCLAIMED) > 0 and exchange(asleep, 1, 0)):
                _call(board[_ACQUIRE], (lock, 1))
            idle = 0


@jit
def _work(board: Pointer, seat: int) -> int:
    """Claim and do items while there are any, and count them. Claims shrink, so that all threads end together."""
    done = 0
    left = observe(board + _UNCLAIMED)
    while left > 0:
        size = simd.minimum(simd.maximum(left // (2 * board[_THREADS]), board[_CLAIM]), left)
        # Many threads come at once, and all but one would have to repeat a compare-and-swap. Late ones overdraw.
        left = fetch_add(board + _UNCLAIMED, -size)
        size = simd.minimum(size, left)
        if size > 0:
            # The step cannot end before these items do, so only now is its frame sure to stay.
            frame = simd.cast(board[_FRAME], np.int64)
            start = frame[COUNT] - left
            perform(frame, start, start + size, seat)
            fetch_add(board + _DONE, size)
            done += size
        left = observe(board + _UNCLAIMED)
    return done


@inline
def _call(address: Any, arguments: tuple[Any, ...]) -> None:
    values = [(each if isinstance(each, Pointer) else tile_of(each, np.int64)).value for each in arguments]
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder().call(builder().inttoptr(address.value, kind.as_pointer()), values)


@inline
def _pause() -> None:
    if current_form().x86:
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif current_form().arm:  # `yield` takes no time on most cores
        call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
