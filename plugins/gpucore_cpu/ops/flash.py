"""Flash attention: many queries, a block of keys at a time, with an online softmax.

Each query is a lane, so the softmax never sums across lanes, and keys and values are read as they lie. Only the
queries and the results are transposed.
"""

from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore_cpu.native import Pointer, Tile, current_form, inline, jit, simd

LARGEST_HEAD = 512  # keeps the state small enough for the stack
KEY_BLOCK = 64  # the most keys at a time
FLOOR = -3e38  # below any score, yet finite, so that a query that has seen no key has no NaN


@attrs.frozen(cache_hash=True)
class Flash:
    """The sizes of the work."""

    size: int  # of a head
    lanes: int = attrs.Factory(lambda: current_form().lanes)
    narrow: bool = False  # for so few queries that a second register of them would be empty

    @property
    def width(self) -> int:
        """Queries at a time."""
        return self.lanes if self.narrow else self.lanes * (4 if current_form().arm else 2)

    @property
    def height(self) -> int:
        """Rows of a product in registers."""
        return 8 if self.lanes == 16 or self.narrow else 4

    @property
    def padded(self) -> int:
        return -(-self.size // self.lanes) * self.lanes


class State(NamedTuple):
    """Rows of a float32 for each query."""

    queries: Pointer
    scores: Pointer  # a row for each key of a block
    mixed: Pointer  # the weighted sum of the values so far
    running: Pointer  # the largest score, and the sum of the weights


@inline
def new_state(flash: Flash) -> State:
    return State(*(simd.scratch(np.float32, rows * flash.width) for rows in (flash.padded, KEY_BLOCK, flash.padded, 2)))


@jit
def begin(flash: Flash, state: State, source: Pointer, offsets: Pointer, scale: Any) -> None:
    """Take the query at each of `width` offsets."""
    queries, _, mixed, running = state
    for lane in range(0, flash.width, flash.lanes):
        for at in range(0, flash.size, flash.lanes):
            square = _gather(source + at, offsets + lane, flash.lanes, flash.size - at) * scale
            simd.store(queries + at * flash.width + lane, simd.transpose(square), flash.width)
    for row in range(flash.padded):
        simd.store(mixed + row * flash.width, simd.full(0, np.float32, flash.width))
    simd.store(running, simd.full(FLOOR, np.float32, flash.width))
    simd.store(running + flash.width, simd.full(0, np.float32, flash.width))


@jit
def score(flash: Flash, state: State, keys: Pointer, stride: int, count: int) -> None:
    """Set a row of scores for each key. The caller may then change them."""
    for key in range(0, count, flash.height):
        sums = simd.full(0, np.float32, flash.width, flash.height)
        for at in range(flash.size):
            column = simd.load(keys + key * stride + at, 1, flash.height, stride, height=count - key)
            sums = simd.fma(simd.load(state.queries + at * flash.width, flash.width), column, sums)
        simd.store(state.scores + key * flash.width, sums, flash.width)


@jit
def absorb(flash: Flash, state: State, values: Pointer, stride: int, count: int) -> None:
    """Add the values, weighted by their scores."""
    _, scores, mixed, running = state
    width = flash.width
    peak = before = simd.load(running, width)
    for key in range(count):
        peak = simd.maximum(simd.load(scores + key * width, width), peak)
    decay = simd.exp(before - peak)
    total = simd.load(running + width, width) * decay
    for key in range(count):
        weights = simd.exp(simd.load(scores + key * width, width) - peak)
        simd.store(scores + key * width, weights)
        total += weights
    simd.store(running, peak)
    simd.store(running + width, total)
    for at in range(0, flash.size, flash.height):
        sums = simd.load(mixed + at * width, width, flash.height, width) * decay
        for key in range(count):
            column = _elements(flash, values + key * stride + at, flash.size - at)
            sums = simd.fma(simd.load(scores + key * width, width), column, sums)
        simd.store(mixed + at * width, sums, width)


@jit
def finish(flash: Flash, state: State, target: Pointer, offsets: Pointer, count: int) -> None:
    """Write the results of the first `count` queries at their offsets."""
    _, scores, mixed, running = state
    for lane in range(0, count, flash.lanes):
        share = 1 / simd.load(running + flash.width + lane, flash.lanes)
        for at in range(0, flash.size, flash.lanes):
            square = simd.load(mixed + at * flash.width + lane, flash.lanes, flash.lanes, flash.width) * share
            simd.store(scores, simd.transpose(square), flash.lanes)
            for row in range(simd.minimum(count - lane, flash.lanes)):
                result = simd.load(scores + row * flash.lanes, flash.lanes)
                simd.store(target + offsets[lane + row] + at, result, count=flash.size - at)


@inline
def _gather(source: Pointer, offsets: Pointer, lanes: int, count: int) -> Tile:
    return simd.stack([simd.load(source + offsets[row], lanes, count=count) for row in range(lanes)])


@inline
def _elements(flash: Flash, source: Pointer, left: int) -> Tile:
    return simd.load(source, 1, flash.height, 1, height=left if flash.size % flash.height else None)
