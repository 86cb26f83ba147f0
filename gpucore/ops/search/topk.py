"""`topk`."""

import math
from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import FLOATS, block_size, portable_kernel, sample, slow_in_numpy
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.search.merge_topk import Ranked, merge_kernel, ranked_specs
from gpucore.ops.search.scoring import expect_count

_kernel = portable_kernel("search/topk.cu")
_by_counting = portable_kernel("search/topk_short.cu")
_MOST_COUNTED = 64  # elements in a row, up to which comparing every pair is quicker on an H200 than a block a row
_SMALL_ROOM, _ROOM = 1024, 4096  # keys of 8 bytes that a block can sort
_PER_THREAD = 32  # elements; with fewer, a second launch costs more than sharing a row saves


def _definition(x: Array, k: int) -> tuple[Array, Array]:
    """The k highest values along the last axis, highest first, and their int64 indices; all of them if there are fewer.

    The lowest index comes first among equals, and NaN comes last.
    """
    k = min(k, x.shape[-1])
    indices = np.empty((*x.shape[:-1], k), np.int64)
    for row in np.ndindex(x.shape[:-1]) if k else ():
        costs = -x[row]
        near = np.flatnonzero(~(costs > np.partition(costs, k - 1)[k - 1]))
        indices[row] = near[np.argsort(costs[near], kind="stable")[:k]]
    return np.take_along_axis(x, indices, -1), indices


def _result(x: Tensor, k: int) -> tuple[Spec, Spec]:
    if not expect("x", x, None, *FLOATS).shape or x.shape[-1] >> 31:
        raise ShapeMismatch(f"x has shape {list(x.shape)}, but needs a last axis shorter than 2**31")
    return ranked_specs((*x.shape[:-1], min(expect_count("k", k), x.shape[-1])), x.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (2, 3, 700)), 10)
    yield Example(sample(rng, (2, 50), dtypes.float16), 70)
    yield Example(np.array([-0.0, np.nan, 0, -np.inf, np.inf, -1], np.float32), 6)
    yield Example(np.tile(np.array([-0.0, np.nan, 0, -np.inf, np.inf, -1], np.float32), 20), 110)
    yield Example(sample(rng, (2, 150), dtypes.float16), 170)
    yield Example(rng.integers(0, 5, 9000).astype(np.float32), 3)
    yield Example(rng.integers(0, 900, 4200).astype(np.float32), 2100)
    # Only a few of the interleaved maxima see the high values, so the first floor is too low.
    yield Example(np.where(np.arange(12_000) % 64 < 15, rng.random(12_000), 0).astype(np.float32), 16)


topk = Op("topk", _definition, _result, examples=_examples)


@topk.portable(beats_numpy=slow_in_numpy)
def by_counting_or_floor(x: Tensor, k: int, out: Ranked) -> None:
    width = x.shape[-1]
    if width > _MOST_COUNTED:
        select(x, None, None, out)
    elif out[0].size:
        _by_counting.specialize(T=x.dtype)(x, *out, x.size, width, out[0].shape[-1], threads=x.size)


def select(x: Tensor, labels: Tensor | None, counts: Tensor | None, out: Ranked) -> None:
    """Fill `out` with the highest of each row, or of its first `counts`, under their `labels` if there are any."""
    if not out[0].size:
        return
    device, width, k, rows = x.device, x.shape[-1], out[0].shape[-1], math.prod(x.shape[:-1])
    # A driver takes some shared memory for itself, so the keys cannot have all of 32 KB.
    room = _ROOM if device.toolchain.max_shared >= 48 << 10 else _ROOM // 2
    kernel = _kernel.specialize(T=x.dtype, ROOM=_SMALL_ROOM if 4 * k <= _SMALL_ROOM else room)
    most = 64 if device.info.kind == "cpu" else 1024 if rows < device.info.units or k > 256 else 256
    block = block_size(device, kernel, most=most)
    if 2 * k > room:  # sort every part, and merge them
        parts, length = _power_of_two(-(-width // (room - 1))), min(k, room)
    elif counts is None:
        parts, length = max(1, min(-(-4 * device.info.units // rows), width // max(_PER_THREAD * block, 64 * k))), k
    else:  # counts are seldom near the width
        parts, length = 1, k

    found = out if parts == 1 else topk.allocate(device, ranked_specs((rows, parts * length), x.dtype))
    slots = min(room, max(64, _power_of_two(4 * k)))
    kernel(x, labels, counts, width, parts, length, slots, *found, grid=rows * parts, block=block)
    if 2 * k > room:
        _merge_runs(found, parts, out)
    elif parts > 1:
        select(found[0], found[1], None, out)


def _merge_runs(runs: Ranked, parts: int, out: Ranked) -> None:
    device, dtype, (rows, length) = out[0].device, out[0].dtype, runs[0].reshape(-1, runs[0].shape[-1]).shape
    length, kernel = length // parts, merge_kernel.specialize(T=dtype)
    while parts := parts // 2:
        pairs, kept = rows * parts, min(2 * length, out[0].shape[-1])
        merged = out if parts == 1 else topk.allocate(device, ranked_specs((pairs, kept), dtype))
        seconds = [each.reshape(-1)[length:] for each in runs]
        kernel(*runs, length, *seconds, length, pairs, 2, 0, None, 0, kept, *merged, threads=2 * pairs * length)
        runs, length = merged, kept


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
