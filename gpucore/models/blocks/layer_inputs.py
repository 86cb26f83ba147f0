"""Gemma 4's per-layer embeddings (PLE), which give each layer an input of its own, and what ends its layers."""

from typing import Any, Self

import attrs

from gpucore import ops
from gpucore.core.tensor import Tensor
from gpucore.models.blocks.scope import Scope
from gpucore.models.parameters import Computed, Matrix, Stored
from gpucore.ops import Norm, Projection
from gpucore.ops.transformer.linear_pair import ResidualStream


@attrs.frozen
class LayerInputs:
    """[tokens, layers, size]: a token's row of a second table, plus a normed projection of its embedding, over √2."""

    words: Any
    projection: Projection
    norm: Norm
    layers: int
    size: int

    @classmethod
    def declare(cls, scope: Scope, size: int) -> Self:
        about = scope.architecture
        words = Matrix((Stored("per_layer_token_embd.weight", (about.vocabulary, about.layers * size)),))
        projection = scope.projection({"per_layer_model_proj": about.layers * size}, about.width, "none")
        # The projection is to be divided by √width, which only the norm's epsilon would notice.
        norm = scope.having(epsilon=about.epsilon * about.width).norm("per_layer_proj_norm", size, divisor=2**0.5)
        return cls(words, projection, norm, about.layers, size)

    def __call__(self, ids: Tensor, embedded: Tensor) -> Tensor:
        projected = self.projection(embedded).reshape(len(ids) * self.layers, self.size)
        ops.norm(projected, self.norm, out=projected)
        rows = ops.lookup(ids, self.words, (self.size / 2) ** 0.5).reshape(projected.shape)
        ops.add(projected, rows, out=projected)
        return projected.reshape(len(ids), self.layers, self.size)


@attrs.frozen
class LayerEnd:
    """After the feed-forward: a branch in which the stream gates the layer's input, and a scale on the whole stream."""

    layer: int
    gate: Projection | None
    output: Projection | None
    scale: Any  # [1], or None

    @classmethod
    def declare(cls, scope: Scope, size: int) -> Self:
        """With a `size` of 0 there is only the scale."""
        width, activation = scope.architecture.width, scope.architecture.activation
        stored = Stored(scope.name("layer_output_scale"), (1,), optional=True)
        scale = Computed((stored,), lambda value: value)
        if not size:
            return cls(scope.index, None, None, scale)
        gate = scope.projection({"inp_gate": size}, width, "none", activation=activation)
        return cls(scope.index, gate, scope.projection({"proj": width}, size, "none", branch_norm="post_norm"), scale)

    def __call__(self, x: ResidualStream, inputs: Tensor | None) -> None:
        if self.gate and self.output:
            gate = x.project(self.gate)
            x.add(self.output, ops.multiply_part(gate, inputs, self.layer, out=gate))
        if self.scale is not None:
            x.scale(self.scale)
