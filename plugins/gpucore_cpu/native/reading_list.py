"""Memory that a step will probably read soon, and that idle helpers bring into their caches meanwhile.

The list has *runs* of equal items. Each helper fetches the slice of a run that `by_seat` would give it. Nothing is
read but by prefetches, so a run may be wrong, half written or already freed.
"""

import numpy as np

from gpucore_cpu.native import simd
from gpucore_cpu.native.atomics import fetch_add, observe
from gpucore_cpu.native.compiler import jit
from gpucore_cpu.native.tiles import Pointer

EDITION, LENGTH, _RUNS = range(3)  # in int64 words
_START, _ITEMS, _ITEM_BYTES, _RUN_WORDS = range(4)
_MOST_RUNS = 48
_STREAMS, _LINES = 4, 4  # a slice is fetched in so many parts side by side, so many lines at a time
READING_LIST = np.zeros(_RUNS + _MOST_RUNS * _RUN_WORDS, np.int64)


@jit
def note_run(reading: Pointer, place: int, start: Pointer, items: int, item_bytes: int) -> None:
    """Earlier places are fetched first."""
    if place < _MOST_RUNS:
        run = reading + _RUNS + place * _RUN_WORDS
        run[_START], run[_ITEMS], run[_ITEM_BYTES] = simd.as_integer(start), items, item_bytes


@jit
def post_runs(reading: Pointer, count: int) -> None:
    """Helpers drop the list that they had, and start on the first so many places."""
    reading[LENGTH] = simd.minimum(count, _MOST_RUNS)
    fetch_add(reading + EDITION, 1)


@jit
def slice_of(items: int, seat: int, seats: int) -> tuple[int, int]:
    """Where a seat's items of a run start and stop."""
    return items * seat // seats, items * (seat + 1) // seats


@jit
def fetch_slice(reading: Pointer, place: int, seat: int, seats: int, waiting: Pointer) -> None:
    """It gives up as soon as any work is `waiting`."""
    run = reading + _RUNS + place * _RUN_WORDS
    first, end = slice_of(run[_ITEMS], seat, seats)
    start = simd.cast(run[_START], np.uint8) + first * run[_ITEM_BYTES]
    part = (end - first) * run[_ITEM_BYTES] // _STREAMS
    for at in range(0, part, 64 * _LINES):
        if observe(waiting) > 0:
            return
        for stream in range(_STREAMS):
            simd.prefetch(start + stream * part + at, _LINES, 2)
