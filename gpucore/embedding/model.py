"""The encoder's weights on a device, and its forward pass."""

from typing import NamedTuple

import attrs

from gpucore import ops
from gpucore.core.dtypes import DType
from gpucore.core.tensor import Tensor
from gpucore.embedding.description import Description
from gpucore.formats.safetensors import Entry
from gpucore.ops import Norm, Weight


class Batch(NamedTuple):
    """Texts packed end to end, as int32 tensors."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    spans: Tensor  # [tokens, 2]: where each token's text starts and ends
    pooled: Tensor  # [texts, 2]: the tokens that make each vector


class Scratch(NamedTuple):
    """Room for a batch's activations. `qkv` and `inner` may share memory."""

    x: Tensor
    attended: Tensor
    qkv: Tensor
    inner: Tensor


@attrs.frozen
class Linear:
    weight: Weight
    bias: Tensor | None
    activation: str | None = None
    norm: Norm | None = None  # of the sum with the residual

    def __call__(self, x: Tensor, *, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        y: Tensor = ops.linear(
            x,
            (self.weight,),
            bias=self.bias,
            activation=self.activation,
            residual=residual,
            post_norm=self.norm,
            out=out,
        )
        return y


@attrs.frozen
class Layer:
    qkv: Linear
    mix: Linear
    up: Linear
    down: Linear


@attrs.frozen
class Model:
    description: Description
    dtype: DType  # of the activations
    words: Tensor
    places: Tensor  # with the first token type's embedding added in
    norm: Norm
    relative_bias: Tensor | None
    layers: tuple[Layer, ...]
    head: tuple[Linear | Norm, ...]
    stored: dict[str, Entry]  # where in its files each tensor came from

    @property
    def blocks(self) -> range:
        """Each layer has two: attention, then feed-forward. Between them, only `Scratch.x` holds anything."""
        return range(2 * len(self.layers))

    def forward(self, batch: Batch, scratch: Scratch, out: Tensor, blocks: range) -> None:
        """Queue the work of some of its blocks. The last puts each text's vector in `out`."""
        x, heads = scratch.x, self.description.heads
        if self.blocks[0] in blocks:
            ops.embedding_sum(batch.ids, batch.positions, self.words, self.places, self.norm, self.dtype, out=x)
        for block in blocks:
            layer = self.layers[block // 2]
            if block % 2 == 0:
                qkv = layer.qkv(x, out=scratch.qkv)
                attended = ops.encoder_attention(qkv, batch.spans, heads, self.relative_bias, out=scratch.attended)
                layer.mix(attended, residual=x, out=x)
            else:
                layer.down(layer.up(x, out=scratch.inner), residual=x, out=x)
        if self.blocks[-1] in blocks:
            self._pool(x, batch, out)

    def _pool(self, x: Tensor, batch: Batch, out: Tensor) -> None:
        vectors = ops.pool(x, batch.pooled, self.description.pooling, out=None if self.head else out)
        for step in self.head:
            target = out if step is self.head[-1] else None
            vectors = ops.norm(vectors, step, out=target) if isinstance(step, Norm) else step(vectors, out=target)
