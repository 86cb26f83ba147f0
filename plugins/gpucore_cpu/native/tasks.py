"""Tasks, and the steps and programs that are made of them."""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from gpucore import Tensor
from gpucore_cpu.native import simd
from gpucore_cpu.native.atomics import fetch_add, observe
from gpucore_cpu.native.compiler import entry_point
from gpucore_cpu.native.forms import current_form
from gpucore_cpu.native.reading_list import slice_of
from gpucore_cpu.native.threads import COUNT, SLOTS, perform, run, thread_count
from gpucore_cpu.native.tiles import Pointer, Seat

_INTEGERS, _FLOATS = (int, np.integer), (float, np.floating)
_APART = 16  # words between counters that different threads write


@attrs.frozen(eq=False)
class Step:
    """A task with its arguments, which it keeps alive."""

    count: int
    grain: int
    frame: bytes
    kept: object
    names: tuple[str, ...]  # of its tasks

    @property
    def __name__(self) -> str:
        """For profiles."""
        return _joined([self])

    def __call__(self) -> None:
        run(self.frame)


class Program:
    """Steps that run in order, each on all cores. It may be run any number of times."""

    def __init__(self, parts: Sequence["Step | Program"]) -> None:
        self.steps: list[Step] = [step for part in parts for step in getattr(part, "steps", [part])]
        self.frames = (ctypes.c_char_p * len(self.steps))(*(step.frame for step in self.steps))

    @property
    def __name__(self) -> str:
        return _joined(self.steps)

    def __call__(self) -> None:
        run(self.frames, len(self.frames))


def _names(steps: Sequence[Step]) -> tuple[str, ...]:
    return tuple(name for step in steps for name in step.names)


def _joined(steps: Sequence[Step]) -> str:
    return " + ".join(dict.fromkeys(name.lstrip("_") for name in _names(steps)))


class Task:
    """A function of `(start, stop, *arguments)` that does the items from `start` up to `stop`.

    It is compiled for the kinds of its arguments. A tensor or a contiguous array arrives as a `Pointer` (float16 as
    uint16), an int or bool as int64, a float as float32, and a NamedTuple of these as itself. Anything else is a
    constant: it is hashable, its `repr` tells it from any other, and its attributes can be read.

    Tasks cannot allocate or raise.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.names = function, (function.__name__,)

    def bind(self, count: int, *arguments: Any, grain: int = 1, keep: object = None) -> Step:
        """A step over `count` items, of which a thread takes at least `grain` at a time. It holds on to `keep`."""
        slots: list[int] = []
        kept, grain = [keep], max(grain, 1)
        entry = entry_point(self.function, tuple(_pack(arguments, slots, kept)), current_form())
        frame = struct.pack(f"={SLOTS + len(slots)}q", entry, count, grain, *slots)
        return Step(count, grain, frame, kept, self.names)

    def __call__(self, count: int, *arguments: Any, grain: int = 1) -> None:
        self.bind(count, *arguments, grain=grain)()


def _pack(arguments: Iterable[Any], slots: list[Any], kept: list[object]) -> list[Any]:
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


def by_seat(steps: Sequence[Step], regions: int) -> Program:
    """As `in_turn`, for items in so many equal regions, of which each thread does the same slice every time.

    So a helper finds in its own cache what it fetched from the `reading_list`. Threads that finish early steal slices.
    """
    items, rest = divmod(steps[0].count, regions)
    assert not rest and all(step.count == steps[0].count for step in steps)
    seats, grain = thread_count(), min(step.grain for step in steps)
    taken = np.zeros(seats * _APART, np.int64)
    step = _combined(_by_seat, min(steps[0].count, seats * grain), steps, regions, items, taken, seats)
    return Program([_clear.bind(1, taken, seats), step])


def _combined(how: Task, count: int, steps: Sequence[Step], *more: Any) -> Step:
    frames = np.frombuffer(bytes(Program(steps).frames), np.int64)
    step = how.bind(count, frames, len(steps), Seat, *more, grain=min(step.grain for step in steps), keep=steps)
    return Step(count, step.grain, step.frame, step.kept, _names(steps))


@task
def _side_by_side(start: int, stop: int, frames: Pointer, count: int, seat: int) -> None:
    for index in range(count):
        frame = simd.cast(frames[index], np.int64)
        if start < frame[COUNT] and stop > 0:
            perform(frame, simd.maximum(start, 0), simd.minimum(stop, frame[COUNT]), seat)
        start, stop = start - frame[COUNT], stop - frame[COUNT]


@task
def _in_turn(start: int, stop: int, frames: Pointer, count: int, seat: int) -> None:
    for item in range(start, stop):
        for index in range(count):
            perform(simd.cast(frames[index], np.int64), item, item + 1, seat)


@task
def _clear(start: int, stop: int, taken: Pointer, seats: int) -> None:
    for seat in range(seats):
        taken[seat * _APART] = 0


@task
def _by_seat(
    start: int, stop: int, frames: Pointer, count: int, seat: int, regions: int, items: int, taken: Pointer, seats: int
) -> None:
    """Work stealing. `start` and `stop` are ignored: whichever thread comes goes on until every slice is taken."""
    for turn in range(seat, seat + seats):
        owner = turn % seats
        first, end = slice_of(items, owner, seats)
        counter = taken + owner * _APART
        while first < end and observe(counter) < regions:
            region = fetch_add(counter, 1)
            if region < regions:
                for index in range(count):
                    perform(simd.cast(frames[index], np.int64), region * items + first, region * items + end, seat)
