"""Elements of any type as signed keys of their own size, in NumPy's order: -0 equals 0, and NaN is the highest."""

from typing import Any

import attrs
import numpy as np

from gpucore import DType, Tensor
from gpucore_cpu.native import Tile, inline, simd


@attrs.frozen(cache_hash=True)
class Order:
    dtype: DType
    reverse: bool = False  # of numbers alone

    @property
    def lanes(self) -> int:
        return 64 // self.dtype.itemsize

    @property
    def highest(self) -> int:
        return (1 << 8 * self.dtype.itemsize - 1) - 1


def as_words(x: Tensor) -> Tensor:
    """Its bits, as signed integers."""
    return x.reshape(-1).reinterpret(f"int{8 * x.dtype.itemsize}")


@inline
def keys_of(words: Tile, order: Order) -> Any:
    if not order.dtype.floating:
        keys = words if order.dtype.storage.kind == "i" else words ^ ~order.highest
        return keys ^ -1 if order.reverse else keys
    size, infinite = words & order.highest, int(order.dtype.encode(np.array(np.inf)).view(words.dtype))
    return simd.where(
        size > infinite, order.highest, simd.where(words >= 0 if order.reverse else words < 0, -size, size)
    )
