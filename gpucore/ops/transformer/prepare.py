"""`prepare`: a weight matrix, put once into the layout that its backend multiplies fastest."""

from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes, quants
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import DtypeMismatch, FeatureNotSupported, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Typed
from gpucore.ops.dispatch.launching import FLOATS
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import expect

PLAIN = "plain"  # the layout whose one part is the tensor as it was given
PIECES = "pieces"  # and one whose parts are runs of its rows, for a matrix above the device's largest allocation


@attrs.frozen
class Weight:
    """A matrix [outputs, inputs]. A backend that makes its own `layout` serves it in every op that takes a Weight."""

    layout: str
    dtype: DType  # as it was given
    shape: tuple[int, ...]
    parts: tuple[Any, ...]  # tensors, and whatever else the layout needs

    @property
    def nbytes(self) -> int:
        """The device memory that its parts hold."""
        return sum(part.nbytes for part in self.parts if isinstance(part, Tensor))

    def values(self, rows: Any = slice(None)) -> Array:
        """For definitions, which get a Weight of arrays: some of its rows as float32."""
        if self.layout not in (PLAIN, PIECES):
            raise FeatureNotSupported(f"NumPy definitions cannot read a weight in the layout {self.layout!r}")
        stored = (self.parts[0] if self.layout == PLAIN else np.concatenate(self.parts))[rows]
        return quants.dequantize(self.dtype, stored) if self.dtype.quantized else np.asarray(stored, np.float32)

    def expect(self, name: str) -> None:
        """Anyone may make a plain one, and kernels read as much as its shape and type say."""
        if self.layout == PLAIN:
            expect(f"{name}'s tensor", self.parts[0], self.shape, self.dtype)
        elif self.layout == PIECES:
            for part in self.parts:
                expect(f"a piece of {name}", part, (None, self.shape[1]), self.dtype)
            if (rows := sum(map(len, self.parts))) != self.shape[0]:
                raise ShapeMismatch(f"{name} has {self.shape[0]} rows, but its pieces have {rows}")

    def placed(self) -> Any:
        """In an example, what this becomes once its values are on a device."""
        return self if self.layout == PIECES else prepare(*self.parts)

    @classmethod
    def sample(
        cls, rng: "np.random.Generator", shape: tuple[int, int], dtype: DType, activations: DType = dtypes.float32
    ) -> "Weight":
        """A random matrix, for an op's examples."""
        spread = shape[1] ** -0.5
        values = quants.random_blocks(dtype, shape, rng, spread) if dtype.quantized else rng.normal(0, spread, shape)
        return cls(PLAIN, dtype, shape, (Typed(values, dtype), activations))


def _definition(weight: Array, activations: DType = dtypes.float32) -> Any:
    """The Weight for a tensor [outputs, inputs] that will multiply activations of this type. It may keep the tensor."""


def _result(weight: Tensor, activations: DType) -> None:
    expect("weight", weight, (None, None), *FLOATS, *quants.QUANTIZED)
    if (dtype := dtypes.dtype_of(activations)) not in FLOATS:
        raise DtypeMismatch(f"activations is {dtype}, but must be {' or '.join(map(str, FLOATS))}")


prepare = Op("prepare", _definition, _result)


@prepare.implement(priority=1)
def as_it_is(weight: Tensor, activations: DType) -> Weight:
    # Kernels read quantised blocks by whole words, and a view of bytes may start anywhere.
    return Weight(PLAIN, weight.dtype, weight.shape, (weight if weight.aligned else weight.copy(),))
