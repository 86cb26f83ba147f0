"""What follows the matrix product in `linear`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.launching import kernel_enum
from gpucore.ops.transformer.norm import Norm

_erf = np.vectorize(math.erf, otypes=[np.float32])

ACTIVATION_FUNCTIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
}
ACTIVATIONS = kernel_enum("activations.cuh")  # their names in kernels, by number
ACTIVATION_NUMBERS = {name: ACTIVATIONS.index((name or "identity").upper()) for name in ACTIVATION_FUNCTIONS}

SWIGLU_SLOPE, SWIGLU_LIMIT = 1.702, 7.0  # gpt-oss's, as in activations.cuh


def _clamped_swiglu(gate: Array, up: Array) -> Array:
    gate, up = np.minimum(gate, SWIGLU_LIMIT), np.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT)
    y: Array = gate / (1 + np.exp(-SWIGLU_SLOPE * gate)) * (up + 1)
    return y


def _gating(activation: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda gate, up: activation(gate) * up


# What an expert makes of its gate and up products.
GATINGS = {name: _gating(function) for name, function in ACTIVATION_FUNCTIONS.items() if name}
GATINGS["clamped_swiglu"] = _clamped_swiglu


class Epilogue(NamedTuple):
    """`post_norm(branch_norm(activation(product + bias)) + residual)`. With `gated`, one half gates the other."""

    bias: Tensor | None = None
    activation: int = ACTIVATION_NUMBERS[None]
    gated: bool = False
    residual: Tensor | None = None
    branch_norm: Norm | None = None
    post_norm: Norm | None = None

    @property
    def elementwise(self) -> tuple[Tensor | None, int, bool, Tensor | None]:
        """The steps that need no whole row, in the order in which kernels take them."""
        return self.bias, self.activation, self.gated, self.residual
