"""The ways to cut a block into gangs, and which of them suit a launch."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpucore_cpu.native import current_form

WARP = 32
_NARROWEST = 4  # lanes that are still worth a vector


class Traits(NamedTuple):
    """What a launch must know of a kernel before it picks a variant."""

    warps: bool  # its gangs must be whole warps
    retries: bool  # it swaps atomically in a loop, where lanes in step would keep undoing or locking out each other
    rows: bool  # it looks at threadIdx.y
    streams: bool  # it has no loop, barrier or shared memory, so its threads are best run in the order of their data
    monitored: bool  # for races and divergent barriers
    shared_bytes: int  # static
    max_threads: int


class Variant(NamedTuple):
    """How a block is cut into gangs, whose threads run in the lanes of vectors. Each has machine code of its own.

    A gang lies within a row of the block, which is `whole` gangs or ends in a `ragged` one. Where that would waste
    lanes or break up warps, the rows are `folded` into one first.
    """

    width: int
    rows: Literal["whole", "ragged", "folded"]
    transposed: bool = False  # x and y change places, in the block and in the grid

    def gangs(self, block: Sequence[int]) -> int:
        threads = math.prod(block)
        row = threads if self.rows == "folded" else block[self.transposed]
        return -(-row // self.width) * (threads // row)


def variants_for(traits: Traits, block: Sequence[int]) -> tuple[Variant, ...]:
    """The natural one, then those that would do better if its lanes turn out not to touch neighbouring elements."""
    x, y, threads = block[0], block[1], math.prod(block)
    if not traits.warps and (traits.retries or threads <= 2):
        return (Variant(1, "whole"),)
    if traits.warps or traits.monitored:
        return (Variant(WARP, "whole" if x % WARP == 0 else "ragged" if x == threads else "folded"),)
    widest = 2 * current_form().lanes  # two registers a value: the second hides the first one's latency

    def along(length: int, *, transposed: bool = False) -> Variant:
        width = min(widest, 1 << (length - 1).bit_length())
        return Variant(width, "ragged" if length % width else "whole", transposed)

    variants = [Variant(widest, "folded") if x < _NARROWEST <= threads else along(x)]
    if y >= _NARROWEST and traits.rows:  # as in a[threadIdx.x][threadIdx.y]
        variants.append(along(y, transposed=True))
    elif x % widest == 0:  # as in a[threadIdx.x / 16][threadIdx.x % 16]
        variants += [Variant(width, "whole") for width in (16, 8) if width < widest]
    return (*variants, Variant(1, "whole"))
