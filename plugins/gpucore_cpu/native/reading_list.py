"""Memory that a step will probably read soon, and that idle helpers bring into their caches meanwhile.

The list has *regions* of equal items. Each helper that is awake fetches the slice of a region that `by_seat` would
give it. Regions are read only by prefetches, so they may be wrong, half written or already freed.
"""

import numpy as np

from gpucore_cpu.native import simd
from gpucore_cpu.native.atomics import fetch_add, observe
from gpucore_cpu.native.compiler import jit
from gpucore_cpu.native.tiles import Pointer

EDITION, LENGTH, _REGIONS = range(3)  # in int64 words
_START, _ITEMS, _ITEM_BYTES, _REGION_WORDS = range(4)
_MOST_REGIONS = 48  # three matrices of 16 experts
_STREAMS, _LINES = 4, 4  # parts of a slice that take turns, so that a Xeon keeps more reads in flight; lines a turn
READING_LIST = np.zeros(_REGIONS + _MOST_REGIONS * _REGION_WORDS, np.int64)


@jit
def note_region(reading: Pointer, place: int, start: Pointer, items: int, item_bytes: int) -> None:
    """Earlier places are fetched first."""
    if place < _MOST_REGIONS:
        region = reading + _REGIONS + place * _REGION_WORDS
        region[_START], region[_ITEMS], region[_ITEM_BYTES] = simd.as_integer(start), items, item_bytes


@jit
def post_regions(reading: Pointer, count: int) -> None:
    """Helpers drop the list that they had, and start on the first so many places."""
    reading[LENGTH] = simd.minimum(count, _MOST_REGIONS)
    fetch_add(reading + EDITION, 1)


@jit
def slice_of(items: int, seat: int, seats: int) -> tuple[int, int]:
    """Where a seat's items of a region start and stop."""
    return items * seat // seats, items * (seat + 1) // seats


@jit
def fetch_slice(reading: Pointer, place: int, seat: int, seats: int, waiting: Pointer) -> None:
    """It gives up as soon as any work is `waiting`."""
    region = reading + _REGIONS + place * _REGION_WORDS
    first, end = slice_of(region[_ITEMS], seat, seats)
    start = simd.cast(region[_START], np.uint8) + first * region[_ITEM_BYTES]
    part = (end - first) * region[_ITEM_BYTES] // _STREAMS
    for at in range(0, part, 64 * _LINES):
        if observe(waiting) > 0:
            return
        for stream in range(_STREAMS):
            simd.prefetch(start + stream * part + at, _LINES, 2)
