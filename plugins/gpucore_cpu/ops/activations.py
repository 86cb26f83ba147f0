"""The activations of `linear` and of experts, chosen at run time so that one kernel has them all."""

import math
from typing import Any

from gpucore.ops import ACTIVATIONS, SWIGLU_LIMIT, SWIGLU_SLOPE
from gpucore_cpu.native import Tile, inline, jit, simd

_IDENTITY, _SILU, _GELU, _RELU, _TANH = map(ACTIVATIONS.index, ["IDENTITY", "SILU", "GELU", "RELU", "TANH"])
_CLAMPED_SWIGLU = ACTIVATIONS.index("CLAMPED_SWIGLU")
# The logarithm of the normal distribution's tail from 0 to 6, fitted so that GELU is within 1.2e-7.
_LOG_TAIL = (1.9641904e-05, -0.00050394869, 0.0055036147, -0.036869006, -0.31811243, -0.7979135, -0.69314639)


@jit
def activate(x: Tile, activation: int) -> Tile:
    """`activation` is an index into ACTIVATIONS."""
    if activation == _GELU:
        return _gelu(x)
    if activation == _RELU:
        return simd.maximum(0, x)  # type: ignore[no-any-return]
    if activation == _IDENTITY:
        return x
    logistic = 1 / (1 + simd.exp(x * -2 if activation == _TANH else -x if activation == _SILU else -_cubic(x)))
    return logistic * 2 - 1 if activation == _TANH else logistic * x


@jit
def gated(gate: Tile, up: Tile, activation: int) -> Any:
    if activation != _CLAMPED_SWIGLU:
        return activate(gate, activation) * up
    gate, up = simd.minimum(SWIGLU_LIMIT, gate), simd.maximum(-SWIGLU_LIMIT, simd.minimum(SWIGLU_LIMIT, up))
    return gate / (1 + simd.exp(gate * -SWIGLU_SLOPE)) * (up + 1)


@inline
def _gelu(x: Tile) -> Tile:
    size = simd.minimum(simd.absolute(x), 6)
    return simd.fma(-size, simd.exp(simd.polynomial(size, _LOG_TAIL)), simd.maximum(0, x))


@inline
def _cubic(x: Tile) -> Tile:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * simd.fma(x * x, 0.044715 * slope, slope)
