"""Weights that lie in several tensors, since no one buffer of their device can hold them."""

import itertools
from collections.abc import Iterator

from gpucore.ops.transformer.prepare import PIECES, PLAIN, Weight


def are_stored(*weights: Weight) -> bool:
    """Whether their rows are as a file stores them, which is how the portable kernels read them."""
    return all(weight.layout in (PLAIN, PIECES) for weight in weights)


def pieces_of(*weights: Weight) -> Iterator[tuple[int, tuple[Weight, ...]]]:
    """For weights of one height: each run of rows that is whole in all of them, as its first row and plain weights."""
    if all(weight.layout == PLAIN for weight in weights):
        yield 0, weights
        return
    cuts = {0}.union(*(itertools.accumulate(map(len, weight.parts)) for weight in weights))
    for first, end in itertools.pairwise(sorted(cuts)):
        yield first, tuple(_rows(weight, first, end - first) for weight in weights)


def _rows(weight: Weight, first: int, count: int) -> Weight:
    for part in weight.parts:
        if first < len(part):
            break
        first -= len(part)
    return Weight(PLAIN, weight.dtype, (count, weight.shape[1]), (part[first : first + count],))
