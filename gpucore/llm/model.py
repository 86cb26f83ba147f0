"""The decoder, written once over the ops."""

from collections.abc import Sequence

import attrs

from gpucore import ops
from gpucore.core.tensor import Tensor
from gpucore.llm.architecture import Architecture
from gpucore.ops import Batch, KVCache, Norm, Rope, Weight


@attrs.frozen
class Projection:
    """The weights of one call to `linear`."""

    weights: tuple[Weight, ...]
    bias: Tensor | None = None
    norm: Norm | None = None  # before
    branch_norm: Norm | None = None  # after

    def __call__(self, x: Tensor, **more: object) -> Tensor:
        y: Tensor = ops.linear(x, self.weights, norm=self.norm, bias=self.bias, branch_norm=self.branch_norm, **more)
        return y


@attrs.frozen(kw_only=True)
class Layer:
    qkv: Projection
    q_norm: Norm | None
    k_norm: Norm | None
    rope: Rope
    window: int
    output: Projection
    gate_up: Projection
    down: Projection


@attrs.frozen(kw_only=True)
class Model:
    architecture: Architecture
    embeddings: Weight
    layers: tuple[Layer, ...]
    head: Projection  # with a cap on the logits, its norm already divides by that

    def forward(self, ids: Tensor, batch: Batch, caches: Sequence[KVCache]) -> Tensor:
        """The last layer's output, [tokens, width]."""
        family, scale = self.architecture.family, self.architecture.attention_scale
        x: Tensor = ops.lookup(ids, self.embeddings, self.architecture.width**0.5 if family.scaled_embeddings else 1.0)
        for layer, cache in zip(self.layers, caches, strict=True):
            norms = {"q_norm": layer.q_norm, "k_norm": layer.k_norm}
            y = ops.attention(layer.qkv(x), cache, batch, layer.rope, scale=scale, window=layer.window, **norms)
            layer.output(y, residual=x, out=x)
            y = layer.gate_up(x, activation=family.activation, gated=True)
            layer.down(y, residual=x, out=x)
            del y  # the next layer reuses its memory
        return x

    def logits(self, x: Tensor, out: Tensor) -> Tensor:
        """[rows, vocabulary], for some rows of what `forward` gave."""
        if cap := self.architecture.logit_cap:
            ops.multiply(self.head(x, activation="tanh", out=out), cap, out=out)
        else:
            self.head(x, out=out)
        return out
