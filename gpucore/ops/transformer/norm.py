"""`norm`: RMS and layer normalisation."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import FLOATS, by_rows, portable_kernel, sample, slow_in_numpy
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_kernel = portable_kernel("transformer/norm.cu")


@attrs.frozen
class Norm:
    """An RMS norm, or with `centered` a layer norm. Its weight and bias are float32 [width]."""

    weight: Any
    bias: Any = None
    epsilon: float = 1e-5
    centered: bool = False

    @property
    def is_rms(self) -> bool:
        """Whether it only scales, which is what most kernels can fuse."""
        return not self.centered and self.bias is None

    def apply(self, x: Array) -> Array:
        """The definition, for a Norm of arrays."""
        x = x.astype(np.float32, copy=False)
        if self.centered:
            x = x - x.mean(-1, keepdims=True)
        y: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(self.epsilon)) * self.weight
        return y if self.bias is None else y + self.bias

    @classmethod
    def sample(cls, rng: "np.random.Generator", width: int, centered: bool = False) -> "Norm":
        """A norm with random weights, for an op's examples."""
        weight = rng.uniform(0.5, 1.5, width).astype(np.float32)
        return cls(weight, sample(rng, (width,)) if centered else None, centered=centered)


def expect_norm(name: str, norm: Norm, width: int) -> None:
    if not isinstance(norm, Norm):
        raise InvalidArgument(f"{name} must be a Norm(weight, ...), not {type(norm).__name__}")
    expect(f"{name}.weight", norm.weight, (width,), dtypes.float32)
    if norm.bias is not None:
        expect(f"{name}.bias", norm.bias, (width,), dtypes.float32)


def expect_rms_norm(name: str, norm: Norm | None, width: int) -> None:
    """For a place that takes an RMS norm with no bias, or none."""
    if norm is not None:
        expect_norm(name, norm, width)
        if not norm.is_rms:
            raise InvalidArgument(f"{name} must be an RMS norm, with no bias")


def rms_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    """An RMS norm with no bias, or the lack of one, as kernels take it."""
    return (norm.weight, norm.epsilon) if norm else (None, 0.0)


def _definition(x: Array, norm: Norm) -> Array:
    """Each row of x [tokens, width], normalised."""
    return norm.apply(x)


def _result(x: Tensor, norm: Norm) -> Spec:
    expect_norm("norm", norm, expect("x", x, (None, None), *FLOATS).shape[1])
    return Spec(x.shape, x.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (67, 45)), Norm.sample(rng, 45))
    yield Example(sample(rng, (3, 1152)), Norm.sample(rng, 1152, centered=True))
    yield Example(sample(rng, (5, 384), dtypes.float16), Norm.sample(rng, 384, centered=True))


norm = Op("norm", _definition, _result, examples=_examples, in_place=["x"])


@norm.portable(beats_numpy=slow_in_numpy)
def by_row(x: Tensor, norm: Norm, out: Tensor) -> None:
    launch = by_rows(_kernel, x.device, *x.shape, T=x.dtype)
    launch(x, norm.weight, norm.bias, out, *x.shape, norm.epsilon, norm.centered)
