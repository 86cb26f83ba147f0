"""The paged cache and the batch, as tasks take them."""

from typing import Any, NamedTuple

import numpy as np

from gpucore import ops
from gpucore_cpu.native import jit, simd
from gpucore_cpu.ops.common import optional

PAGE = ops.PAGE


class Paged(NamedTuple):
    keys: Any
    values: Any
    scales: Any  # of an int8 cache
    pages: int
    kv_heads: int
    group: int  # query heads for each KV head
    positions: Any
    tokens: int
    tables: Any
    sequences: int
    longest: int  # pages in a table
    starts: Any

    @classmethod
    def of(cls, cache: ops.KVCache, batch: ops.Batch, heads: int) -> "Paged":
        pages, kv_heads = cache.keys.shape[:2]
        stored = cache.keys, cache.values, optional(cache.scales), pages, kv_heads, heads // kv_heads
        placed = batch.positions, len(batch.positions), batch.tables, *batch.tables.shape
        return cls._make((*stored, *placed, optional(batch.starts, np.int32)))


@jit
def position_of(paged: Paged, token: int) -> Any:
    """-1 if the tables have no entry for it."""
    return paged.positions[token] if 0 <= paged.positions[token] < paged.longest * PAGE else -1


@jit
def sequence_of(paged: Paged, token: int) -> int:
    """-1 for padding."""
    if position_of(paged, token) < 0:
        return -1
    if not simd.present(paged.starts):
        return token
    for following in range(paged.sequences + 1):
        if paged.starts[following] > token:
            return following - 1
    return -1


@jit
def slot_of(paged: Paged, sequence: int, position: int, kv_head: int) -> Any:
    """The row of the cache. A wrong table never leads outside it."""
    page = paged.tables[sequence * paged.longest + simd.minimum(position // PAGE, paged.longest - 1)]
    return (simd.clamp(page, 0, paged.pages - 1) * paged.kv_heads + kv_head) * PAGE + position % PAGE
