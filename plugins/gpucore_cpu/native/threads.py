"""Runs tasks on all cores.

The calling thread posts each step on a board in shared memory and starts on it at once. Helpers claim whatever is
left when they come, so nobody waits for a thread that is asleep or has no core. A whole list of steps runs without
Python. Helpers watch the board for a fraction of a millisecond after the last one, and then sleep.
"""

import contextlib
import ctypes
import functools
import math
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from llvmlite import ir

from gpucore import Tensor
from gpucore_cpu.native import simd
from gpucore_cpu.native.compiler import entry_point, inline, jit
from gpucore_cpu.native.forms import current_form
from gpucore_cpu.native.tiles import Pointer, Tile, builder, call, tile_of

# A step's frame is int64 words, and so is the board, where words with different writers are 128 bytes apart.
_ENTRY, _COUNT, _GRAIN, _SLOTS = range(4)
_UNCLAIMED, _FRAME, _CLAIM, _DONE, _BUSY, _THREADS, _YIELD, _BOARD = 16, 17, 18, 32, 48, 49, 50, 64
_PAUSES = 256  # a helper offers its core to other threads after so many idle looks at the board: some microseconds
_PATIENCE = 16384  # idle looks until a helper sleeps, or a caller that waits for one starts offering its core
_INTEGERS, _FLOATS = (int, np.integer), (float, np.floating)
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@attrs.frozen(eq=False)
class Step:
    """A task with its arguments, which it keeps alive."""

    count: int
    grain: int
    frame: bytes
    kept: object

    def __call__(self) -> None:
        Program([self])()


class Program:
    """Steps that run in order, each on all cores. It may be run any number of times."""

    def __init__(self, parts: Sequence["Step | Program"]) -> None:
        self.steps: list[Step] = [step for part in parts for step in getattr(part, "steps", [part])]
        self.frames = (ctypes.c_char_p * len(self.steps))(*(step.frame for step in self.steps))

    def __call__(self) -> None:
        _pool().run(self.frames)


class Task:
    """A function of `(start, stop, *arguments)` that does the items from `start` up to `stop`.

    It is compiled for the kinds of its arguments. A tensor or a contiguous array arrives as a `Pointer` (float16 as
    uint16), an int or bool as int64, a float as float32, and a NamedTuple of these as itself. Anything else is a
    constant: it is hashable, its `repr` tells it from any other, and its attributes can be read.

    Tasks cannot allocate or raise.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def bind(self, count: int, *arguments: Any, grain: int = 1, keep: object = None) -> Step:
        """A step over `count` items, of which a thread takes at least `grain` at a time. It holds on to `keep`."""
        slots: list[int] = []
        kept, grain = [keep], max(grain, 1)
        entry = entry_point(self.function, tuple(_pack(arguments, slots, kept)), current_form())
        return Step(count, grain, struct.pack(f"={_SLOTS + len(slots)}q", entry, count, grain, *slots), kept)

    def __call__(self, count: int, *arguments: Any, grain: int = 1) -> None:
        self.bind(count, *arguments, grain=grain)()


def _pack(arguments: Iterable[Any], slots: list[int], kept: list[object]) -> list[Any]:
    """Add the arguments' slots and what owns their memory, and give their kinds as `bridge.to_llvm` takes them."""
    kinds = []
    for argument in arguments:
        kind: Any
        if isinstance(argument, _INTEGERS):
            kind, slot = int, argument
        elif type(argument) is Tensor:
            kind, slot = argument.dtype.storage, argument.address if argument.size else 0
            kept.append(argument.buffer.hold())
        elif isinstance(argument, np.ndarray):
            if not argument.flags.c_contiguous:
                raise ValueError("tasks take contiguous arrays only")
            kind, slot = argument.dtype, argument.ctypes.data if argument.size else 0
            kept.append(argument)
        elif isinstance(argument, _FLOATS):
            kind, slot = float, int.from_bytes(np.float32(argument).tobytes(), sys.byteorder)
        elif hasattr(argument, "_fields"):
            kinds.append(argument._make(_pack(argument, slots, kept)))
            continue
        else:
            kind, slot = argument, 0
        kinds.append(kind)
        slots.append(slot)
    return kinds


def task(function: Callable[..., None]) -> Task:
    """Mark a function as a `Task`."""
    return Task(function)


def side_by_side(steps: Sequence[Step]) -> Step:
    """One step with the items of all, so that threads need not meet between them."""
    return steps[0] if len(steps) == 1 else _combined(_side_by_side, sum(step.count for step in steps), steps)


def in_turn(steps: Sequence[Step]) -> Step:
    """One step that does an item of each before the next item. An item may use the same item of an earlier step."""
    return _combined(_in_turn, steps[0].count, steps)


def _combined(how: Task, count: int, steps: Sequence[Step]) -> Step:
    frames = np.frombuffer(bytes(Program(steps).frames), np.int64)
    return how.bind(count, frames, len(steps), grain=min(step.grain for step in steps), keep=steps)


@task
def _side_by_side(start: int, stop: int, frames: Pointer, count: int) -> None:
    for index in range(count):
        frame = simd.cast(frames[index], np.int64)
        if start < frame[_COUNT] and stop > 0:
            _call(frame[_ENTRY], (frame + _SLOTS, simd.maximum(start, 0), simd.minimum(stop, frame[_COUNT])))
        start, stop = start - frame[_COUNT], stop - frame[_COUNT]


@task
def _in_turn(start: int, stop: int, frames: Pointer, count: int) -> None:
    for item in range(start, stop):
        for index in range(count):
            frame = simd.cast(frames[index], np.int64)
            _call(frame[_ENTRY], (frame + _SLOTS, item, item + 1))


@functools.cache
def thread_count() -> int:
    """`GPUCORE_CPU_THREADS`, or the physical cores that this process may use, within its container's quota."""
    chosen = os.environ.get("GPUCORE_CPU_THREADS", "").strip()
    if chosen:
        return max(int(chosen), 1)
    if sys.platform != "linux":
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no limit reads "max" or -1
            quota, period = (int(word) for name in names for word in Path("/sys/fs/cgroup", name).read_text().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


class _Pool:
    def __init__(self) -> None:
        self._board = np.zeros(_BOARD, np.int64)
        self._board[_THREADS] = thread_count()
        give_way = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        self._board[_YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self._slots = struct.pack("=q", self._board.ctypes.data)
        self._serve = _Entry(entry_point(_serve, (self._board.dtype,), current_form()))
        self._turn = threading.RLock()
        self._wake = threading.Condition()
        self._asleep = 0
        with contextlib.suppress(RuntimeError):  # where no more threads can start, those that did do the work
            for _ in range(thread_count() - 1):
                threading.Thread(target=self._help, name="gpucore-cpu", daemon=True).start()

    def run(self, frames: "ctypes.Array[ctypes.c_char_p]") -> None:
        with self._turn:
            try:
                self._board[_BUSY] = 1
                if self._asleep:
                    with self._wake:
                        self._wake.notify_all()
                self._serve(self._slots, ctypes.addressof(frames), len(frames))
            finally:
                self._board[_BUSY] = 0

    def _help(self) -> None:
        while True:
            self._serve(self._slots, 0, 0)
            with self._wake:
                self._asleep += 1
                if not self._board[_BUSY]:
                    self._wake.wait()
                self._asleep -= 1


_pools: dict[int, _Pool] = {}


def _pool() -> _Pool:
    """This process's pool. Threads do not survive a fork, so a child makes its own."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())


def _serve(frames: int, count: int, board: Pointer) -> None:
    """Lead the steps whose frames are listed at an address, or with no address, help until there is no more work."""
    for index in range(count):
        frame = simd.cast(simd.cast(frames, np.int64)[index], np.int64)
        items = frame[_COUNT]
        if items <= frame[_GRAIN] or board[_THREADS] == 1:
            _call(frame[_ENTRY], (frame + _SLOTS, 0, items))
            continue
        board[_FRAME], board[_CLAIM], board[_DONE] = simd.cast(frames, np.int64)[index], frame[_GRAIN], 0
        _publish(board + _UNCLAIMED, items)
        _work(board)
        waited = 0
        while _observe(board + _DONE) < items:
            waited += 1
            _pause()
            if waited > _PATIENCE:
                _call(board[_YIELD], ())
    idle = 0
    while not frames and (idle < _PATIENCE or _observe(board + _BUSY)):
        idle = 0 if _work(board) else idle + 1
        _pause()
        if idle % _PAUSES == _PAUSES - 1:
            _call(board[_YIELD], ())


@jit
def _work(board: Pointer) -> int:
    """Claim and do items while there are any, and count them. Claims shrink, so that all threads end together."""
    done = 0
    left = _observe(board + _UNCLAIMED)
    while left > 0:
        size = simd.minimum(simd.maximum(left // (2 * board[_THREADS]), board[_CLAIM]), left)
        if _exchange(board + _UNCLAIMED, left, left - size):
            # The step cannot end before these items do, so only now is its frame sure to stay.
            frame = simd.cast(board[_FRAME], np.int64)
            start = frame[_COUNT] - left
            _call(frame[_ENTRY], (frame + _SLOTS, start, start + size))
            _add(board + _DONE, size)
            done += size
        left = _observe(board + _UNCLAIMED)
    return done


@inline
def _observe(word: Pointer) -> Any:
    return Tile(word.dtype, (builder().load_atomic(word.value, "acquire", 8),))


@inline
def _publish(word: Pointer, value: Any) -> None:
    builder().store_atomic(value.value, word.value, "release", 8)


@inline
def _add(word: Pointer, value: Any) -> None:
    builder().atomic_rmw("add", word.value, value.value, "release")


@inline
def _exchange(word: Pointer, old: Any, new: Any) -> Any:
    outcome = builder().cmpxchg(word.value, old.value, new.value, "acq_rel", "acquire")
    return Tile(np.dtype(np.bool_), (builder().extract_value(outcome, 1),))


@inline
def _call(address: Any, arguments: tuple[Any, ...]) -> None:
    values = [(each if isinstance(each, Pointer) else tile_of(each, np.int64)).value for each in arguments]
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder().call(builder().inttoptr(address.value, kind.as_pointer()), values)


@inline
def _pause() -> None:
    if current_form().x86:
        call("llvm.x86.sse2.pause", ir.VoidType())
