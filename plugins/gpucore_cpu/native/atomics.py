"""Sequentially consistent access to the int64 words that threads share."""

from typing import Any

import numpy as np

from gpucore_cpu.native.compiler import inline
from gpucore_cpu.native.tiles import Pointer, Tile, builder, tile_of


@inline
def observe(word: Pointer) -> Any:
    return Tile(word.dtype, (builder().load_atomic(word.value, "seq_cst", 8),))


@inline
def publish(word: Pointer, value: Any) -> None:
    builder().store_atomic(tile_of(value, np.int64).value, word.value, "seq_cst", 8)


@inline
def fetch_add(word: Pointer, value: Any) -> Any:
    """Gives what the word was before."""
    return Tile(word.dtype, (builder().atomic_rmw("add", word.value, tile_of(value, np.int64).value, "seq_cst"),))


@inline
def exchange(word: Pointer, old: Any, new: Any) -> Any:
    outcome = builder().cmpxchg(word.value, tile_of(old, np.int64).value, tile_of(new, np.int64).value, "seq_cst")
    return Tile(np.dtype(np.bool_), (builder().extract_value(outcome, 1),))
