"""`steer`: logits with some tokens banned, and others made more or less likely."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import WILD, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

BANNED = -1e30  # `sample` takes only finite logits. No temperature or penalty lifts this one, or overflows with it
_kernel = portable_kernel("transformer/steer.cu")


@attrs.frozen
class Steering:
    """For each row of some logits, a mask of the allowed tokens or none, and a sparse row of biases (CSR)."""

    masks: Any  # uint32 [masks, ceil(vocabulary / 32)]: bit `id % 32` of word `id // 32`
    mask_of: Any  # int32 [rows]; a row whose entry names no mask allows every token
    starts: Any  # int32 [rows + 1]: row r has the biases from `starts[r]` up to `starts[r + 1]`
    ids: Any  # int32 [biases], rising within a row
    biases: Any  # float32 [biases]

    @property
    def arguments(self) -> tuple[Any, ...]:
        """For a kernel over steering.cuh."""
        return self.masks, len(self.masks), self.mask_of, self.starts, self.ids, self.biases, len(self.ids), BANNED


def _definition(logits: Array, steering: Steering) -> Array:
    """float32 logits [rows, vocabulary] plus their biases, or `BANNED` where a mask lacks the token."""
    steered, vocabulary = logits.copy(), logits.shape[1]
    starts = steering.starts.clip(0, len(steering.ids))
    for row, mask, start, end in zip(steered, steering.mask_of, starts, starts[1:], strict=False):
        ids = steering.ids[start:end]
        known = (ids >= 0) & (ids < vocabulary)
        row[ids[known]] += steering.biases[start:end][known]
        if 0 <= mask < len(steering.masks):
            allowed = np.unpackbits(steering.masks[mask].view(np.uint8), count=vocabulary, bitorder="little")
            np.putmask(row, allowed == 0, BANNED)
    return steered


def _result(logits: Tensor, steering: Steering) -> Spec:
    rows, vocabulary = expect("logits", logits, (None, None), dtypes.float32).shape
    expect("steering.masks", steering.masks, (None, -(-vocabulary // 32)), dtypes.uint32)
    expect("steering.mask_of", steering.mask_of, (rows,), dtypes.int32)
    expect("steering.starts", steering.starts, (rows + 1,), dtypes.int32)
    expect("steering.ids", steering.ids, (None,), dtypes.int32)
    expect("steering.biases", steering.biases, steering.ids.shape, dtypes.float32)
    return Spec(logits.shape, dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    def example(vocabulary: int, masks: int, mask_of: list[int], starts: list[int], ids: list[int]) -> Example:
        bits = rng.integers(0, 1 << 32, (masks, -(-vocabulary // 32)), np.uint32)
        rows, spans, tokens = (np.array(each, np.int32) for each in (mask_of, starts, ids))
        steering = Steering(bits, rows, spans, tokens, sample(rng, (len(ids),)))
        return Example(sample(rng, (len(mask_of), vocabulary)), steering)

    yield example(9001, 1, [0], [0, 0], [])
    yield example(77, 0, [-1, 0, -1], [0, 5, 5, 7], [0, 3, 4, 50, 76, 3, 9])
    yield example(45, 2, [1, *WILD[1:3], 0], [WILD[2], 4, 2, 4, WILD[1]], [WILD[2], 2, 44, 45, 7, WILD[1]])


steer = Op("steer", _definition, _result, examples=_examples)


@steer.portable()
def by_tokens(logits: Tensor, steering: Steering, out: Tensor) -> None:
    _kernel(logits, *logits.shape, *steering.arguments, out, threads=logits.size)
