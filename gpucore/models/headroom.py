"""Keeping a pre-norm encoder's residual stream within float16's range.

Trained models put huge values in a few places of the stream: 40,000 in ModernBERT-base, where float16 ends at 65,504.
Only norms read the stream, so it can be scaled by a power of two with no change in what they give.
"""

import dataclasses
from typing import Any

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.models.blocks import Attention, FeedForward, SummedEmbedding
from gpucore.models.encoder import EncoderModel
from gpucore.models.model import Layer
from gpucore.models.parameters import Computed
from gpucore.ops import Norm, Projection

# It makes room for values up to 4 million, and weights of 0.004 and more keep all their bits.
_SCALE = 1 / 64


def with_headroom(model: EncoderModel) -> EncoderModel:
    """The same function, declared so that the stream and the gated products are smaller."""
    embedding = model.embedding
    if not model.final_norm or not isinstance(embedding, SummedEmbedding):
        return model  # a norm after each branch keeps the stream small
    norm = attrs.evolve(embedding.norm, weight=_scaled(embedding.norm.weight), bias=_scaled(embedding.norm.bias))
    return attrs.evolve(
        model,
        embedding=attrs.evolve(embedding, norm=norm),
        layers=[Layer(_attention(layer.mixer), _feed_forward(layer.feed_forward)) for layer in model.layers],
        final_norm=_of_stream(model.final_norm),
    )


def _attention(block: Any) -> Attention:
    qkv: Projection = block.qkv
    if qkv.norm:
        qkv = attrs.evolve(qkv, norm=_of_stream(qkv.norm))
    else:
        qkv = attrs.evolve(qkv, weights=tuple(_times(matrix, 1 / _SCALE) for matrix in qkv.weights))
    weights = tuple(_times(matrix, _SCALE) for matrix in block.output.weights)
    output = attrs.evolve(block.output, weights=weights, bias=_scaled(block.output.bias))
    scaled: Attention = attrs.evolve(block, qkv=qkv, output=output)
    return scaled


def _feed_forward(block: Any) -> FeedForward:
    """The gate stays as it is, and what it multiplies shrinks."""
    (gate, up), bias = block.up.weights, _scaled(block.up.bias, np.repeat([1, _SCALE], block.inner_width))
    gated = attrs.evolve(block.up, weights=(gate, _times(up, _SCALE)), bias=bias, norm=_of_stream(block.up.norm))
    scaled: FeedForward = attrs.evolve(block, up=gated, down=attrs.evolve(block.down, bias=_scaled(block.down.bias)))
    return scaled


def _of_stream(norm: Norm) -> Norm:
    return attrs.evolve(norm, epsilon=norm.epsilon * _SCALE**2)


def _times(matrix: Any, scale: float) -> Any:
    return dataclasses.replace(matrix, scale=scale)


def _scaled(vector: Computed | None, scale: float | Array = _SCALE) -> Computed | None:
    if vector is None:
        return None

    def compute(*parts: Array | None) -> Array | None:
        values = vector.compute(*parts)
        return None if values is None else values * scale

    return dataclasses.replace(vector, compute=compute)
