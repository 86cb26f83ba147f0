"""What the ops along one axis share."""

import math
from typing import NamedTuple, Self

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import DType
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Shape, Tensor
from gpucore.ops.dispatch.checking import Typed
from gpucore.ops.dispatch.launching import NUMBERS
from gpucore.ops.dispatch.operands import expect

_FRACTION_BITS = {dtypes.float16: 10, dtypes.bfloat16: 7, dtypes.float32: 23, dtypes.float64: 52}


class Axis(NamedTuple):
    """A tensor seen as [outer, length, inner] about one of its axes."""

    outer: int
    length: int
    inner: int

    @classmethod
    def of(cls, x: Tensor, axis: int | None) -> Self:
        """None stands for all of x, flattened."""
        if axis is None:
            return cls(1, x.size, 1)
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not -x.ndim <= axis < x.ndim:
            raise InvalidArgument(f"x has {x.ndim} axes, so axis cannot be {axis!r}")
        axis %= x.ndim
        return cls(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))

    @property
    def rows(self) -> int:
        """How many lines run along the axis."""
        return self.outer * self.inner

    @property
    def size(self) -> int:
        """The number of elements in the whole tensor."""
        return self.rows * self.length


def expect_axis(x: Tensor, axis: int | None) -> Axis:
    return Axis.of(expect("x", x, None, *NUMBERS, dtypes.bool_), axis)


def shape_without(x: Tensor, axis: int | None) -> Shape:
    return () if axis is None else tuple(np.delete(x.shape, axis).tolist())


def shape_along(x: Tensor, axis: int | None) -> Shape:
    return (x.size,) if axis is None else x.shape


def ordering(dtype: DType) -> dict[str, int]:
    """The constants of kernels/everyday/ordering.cuh."""
    return {"BITS": 8 * dtype.itemsize, "FRACTION": _FRACTION_BITS.get(dtype, 0), "SIGNED": dtype.storage.kind == "i"}


def awkward(
    rng: "np.random.Generator", shape: tuple[int, ...], dtype: DType = dtypes.float32, rare: float = 0.1
) -> Typed:
    """Values for an example. A share of them is drawn from the type's extremes, so that they also tie."""
    if dtype is dtypes.bool_:
        return Typed(rng.random(shape) < 0.5, dtype)
    if dtype.floating:
        values, extremes = rng.standard_normal(shape), np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -1])
    else:
        limits = np.iinfo(dtype.storage)
        values = rng.integers(limits.min, limits.max, shape, dtype.storage, endpoint=True)
        extremes = np.array([limits.min, limits.max, 0, 1], dtype.storage)
    return Typed(np.where(rng.random(shape) < rare, rng.choice(extremes, shape), values), dtype)
