"""A layer's paged KV cache, in float16 or int8, and how NumPy writes and reads it."""

from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Shape
from gpucore.ops.dispatch.operands import expect

PAGE = 64  # tokens in a page of the cache


@attrs.frozen
class KVCache:
    """One layer's keys and values, each [pages, KV heads, PAGE, head size]: float16, or with `scales` int8.

    An int8 head is its codes times its scale, and its largest code is 127 or -127. A few channels of a trained model's
    keys dwarf the rest, so an int8 cache holds each key after a Hadamard transform, which spreads them out. That works
    on runs of the largest power of two that divides the head size, in Sylvester's order, and keeps lengths.

    Slots past the end of a sequence may hold anything, NaN included.
    """

    keys: Any
    values: Any
    scales: Any = None  # float32 [pages, KV heads, PAGE, 2]: each key's, and its value's


def expect_cache(cache: KVCache) -> Shape:
    """Check it, and give the shape of its keys."""
    dtype = dtypes.float16 if cache.scales is None else dtypes.int8
    shape = expect("cache.keys", cache.keys, (None, None, PAGE, None), dtype).shape
    expect("cache.values", cache.values, shape, dtype)
    if cache.scales is not None:
        expect("cache.scales", cache.scales, (*shape[:3], 2), dtypes.float32)
    if not shape[0]:
        raise ShapeMismatch("the cache has no pages")
    return shape


def write(cache: KVCache, pages: Array, positions: Array, keys: Array, values: Array) -> None:
    """Store float32 [tokens, KV heads, head size], each token in its page."""
    slots = pages, slice(None), positions % PAGE
    if cache.scales is None:
        cache.keys[slots], cache.values[slots] = keys, values
        return
    levels, cache.scales[slots] = in_steps(keys, values)
    cache.keys[slots], cache.values[slots] = np.moveaxis(np.rint(levels), 2, 0)


def read(cache: KVCache, pages: Array, positions: Array) -> tuple[Array, Array]:
    """The keys and the values that `write` stored."""
    slots = pages, slice(None), positions % PAGE
    keys, values = cache.keys[slots].astype(np.float32), cache.values[slots].astype(np.float32)
    if cache.scales is None:
        return keys, values
    key_scales, value_scales = np.split(cache.scales[slots], 2, axis=2)
    return hadamard(keys * key_scales), values * value_scales


def in_steps(keys: Array, values: Array) -> tuple[Array, Array]:
    """The codes before they are rounded, [tokens, KV heads, 2, head size], and their scales."""
    both = np.stack([hadamard(keys), values], axis=2)
    scales = np.abs(both).max(-1) / np.float32(127)
    return both / np.maximum(scales, np.finfo(np.float32).tiny)[..., None], scales


def hadamard(heads: Array) -> Array:
    """It is its own inverse and keeps dot products, so kernels apply it to the queries in place of undoing it."""
    size = heads.shape[-1]
    run = size & -size
    signs = np.ones((1, 1), np.float32)
    while len(signs) < run:
        signs = np.block([[signs, signs], [signs, -signs]])
    mixed: Array = heads.reshape(-1, run) @ signs * np.float32(run**-0.5)
    return mixed.reshape(heads.shape)
