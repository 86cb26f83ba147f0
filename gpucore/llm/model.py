"""The decoder, written once over the ops."""

from collections.abc import Sequence

import attrs

from gpucore import ops
from gpucore.core.tensor import Tensor
from gpucore.llm.architecture import Architecture
from gpucore.ops import Batch, KVCache, Norm, Projection, Rope, Weight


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


class _Residual:
    """The stream that each branch reads and adds to. A branch that ends in a norm waits to pair with the next."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._waiting: tuple[Tensor, Projection] | None = None

    def add(self, projection: Projection, y: Tensor) -> None:
        self._waiting = y, projection
        if not projection.branch_norm:
            self.settle()

    def through(self, projection: Projection) -> Tensor:
        if not self._waiting:
            return projection(self._x)
        both: tuple[Tensor, Tensor] = ops.linear_pair(*self._waiting, self._x, projection)
        self._x, self._waiting = both[0], None
        return both[1]

    def settle(self) -> Tensor:
        if self._waiting:
            (y, projection), self._waiting = self._waiting, None
            projection(y, residual=self._x, out=self._x)
        return self._x


@attrs.frozen(kw_only=True)
class Model:
    architecture: Architecture
    embeddings: Weight
    layers: tuple[Layer, ...]
    head: Projection  # with a cap on the logits, it divides by that and ends in tanh

    def embed(self, ids: Tensor) -> Tensor:
        """The first layer's input, [tokens, width]."""
        scale = self.architecture.width**0.5 if self.architecture.family.scaled_embeddings else 1.0
        x: Tensor = ops.lookup(ids, self.embeddings, scale)
        return x

    def forward(self, hidden: Tensor, batches: Sequence[Batch], caches: Sequence[KVCache], layers: slice) -> Tensor:
        """The output of some layers, which may overwrite their input."""
        x, scale = _Residual(hidden), self.architecture.attention_scale
        for layer, cache, batch in zip(self.layers[layers], caches[layers], batches[layers], strict=True):
            options = {"scale": scale, "window": layer.window, "q_norm": layer.q_norm, "k_norm": layer.k_norm}
            x.add(layer.output, ops.attention(x.through(layer.qkv), cache, batch, layer.rope, **options))
            x.add(layer.down, x.through(layer.gate_up))
        return x.settle()

    def logits(self, x: Tensor, out: Tensor) -> Tensor:
        """[rows, vocabulary], for some rows of what `forward` gave."""
        self.head(x, out=out)
        if cap := self.architecture.logit_cap:
            ops.multiply(out, cap, out=out)
        return out
