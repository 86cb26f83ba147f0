"""What a layer keeps of a sequence between passes, and the context in which its tokens find each other."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import attrs

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import DType
from gpucore.core.tensor import Tensor
from gpucore.ops import PAGE, Batch, KVCache, Spec
from gpucore.ops.transformer.slots import Slots


@attrs.frozen
class KVPages:
    """Keys and values, in pages of float16 or int8."""

    kv_heads: int
    head_size: int
    window: int  # only so many of the latest tokens are needed; 0 for all
    dtype: DType = dtypes.float16

    def nbytes(self, pages: int) -> list[int]:
        """Of each tensor."""
        return [spec.nbytes for spec in self._specs(pages)]

    def allocate(self, device: Device, pages: int) -> KVCache:
        return KVCache(*(device.empty(spec.shape, spec.dtype, "KV cache") for spec in self._specs(pages)))

    def _specs(self, pages: int) -> list[Spec]:
        heads = Spec((pages, self.kv_heads, PAGE, self.head_size), self.dtype)
        scales = Spec((pages, self.kv_heads, PAGE, 2), dtypes.float32)
        return [heads, heads, scales] if self.dtype is dtypes.int8 else [heads, heads]


@attrs.frozen
class SharedPages:
    """Nothing of its own: it reads the keys and values of an earlier layer."""

    layer: int


@attrs.frozen
class RecurrentState:
    """Some float32 tensors that sum up the whole sequence. Each sequence has a slot of them, whatever its length."""

    shapes: tuple[tuple[int, ...], ...]

    def nbytes(self, slots: int) -> list[int]:
        """Of each tensor."""
        return [dtypes.float32.nbytes((slots, *shape)) for shape in self.shapes]

    def allocate(self, device: Device, slots: int) -> tuple[Tensor, ...]:
        return tuple(device.empty((slots, *shape), name="recurrent state") for shape in self.shapes)


State: TypeAlias = KVPages | SharedPages | RecurrentState


class Paged(NamedTuple):
    """A pass continues sequences whose earlier tokens are in a cache."""

    cache: KVCache
    batch: Batch
    inner: Mapping[int, Tensor] = MappingProxyType({})  # as in `Packed`, but here the ops allocate their own


class Recurrent(NamedTuple):
    """A pass continues sequences from their recurrent state."""

    state: tuple[Tensor, ...]  # one for each of the `RecurrentState`'s shapes
    batch: Batch
    slots: Slots
    inner: Mapping[int, Tensor] = MappingProxyType({})


class Packed(NamedTuple):
    """A pass holds whole texts, end to end, and nothing is kept."""

    spans: Tensor  # [tokens, 2]: where each token's text starts and ends
    inner: Mapping[int, Tensor]  # scratch [tokens, width] by a block's `inner_width`; they may all share memory
    attended: Tensor  # scratch for attention's output


Context: TypeAlias = Paged | Recurrent | Packed
