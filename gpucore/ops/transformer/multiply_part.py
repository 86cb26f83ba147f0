"""`multiply_part`: an elementwise product with some of the columns of a wider tensor."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import across, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_kernel = portable_kernel("transformer/multiply_part.cu", overlap=True)


def _definition(x: Array, parts: Array, index: int) -> Array:
    """`x * parts[:, index]`, for x [tokens, width] and parts [tokens, count, width], both float32."""
    product: Array = x * parts[:, index]
    return product


def _result(x: Tensor, parts: Tensor, index: int) -> Spec:
    tokens, width = expect("x", x, (None, None), dtypes.float32).shape
    count = expect("parts", parts, (tokens, None, width), dtypes.float32).shape[1]
    if not isinstance(index, int) or not 0 <= index < count:
        raise InvalidArgument(f"index must be a whole number from 0 to {count - 1}, not {index!r}")
    return Spec(x.shape, x.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (1, 256)), sample(rng, (1, 3, 256)), 2)
    yield Example(sample(rng, (9, 37)), sample(rng, (9, 5, 37)), 1)


multiply_part = Op("multiply_part", _definition, _result, examples=_examples, in_place=["x"])


@multiply_part.portable()
def by_element(x: Tensor, parts: Tensor, index: int, out: Tensor) -> None:
    tokens, count, width = parts.shape
    across(_kernel, x.device, tokens, width)(x, parts, count, width, index, out)
