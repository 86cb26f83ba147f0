"""`softmax`."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call, Run
from gpucore.ops.dispatch.launching import FLOATS, block_size, fitted, group_size, is_gpu, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_kernel = portable_kernel("everyday/softmax.cu")


def _definition(x: Array) -> Array:
    """exp(x), scaled to sum to 1 along the last axis."""
    x = x.astype(np.float32, copy=False)
    weights: Array = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _result(x: Tensor) -> Spec:
    if not expect("x", x, None, *FLOATS).shape:
        raise ShapeMismatch("x needs at least one axis")
    return Spec(x.shape, x.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (67, 45)))
    yield Example(sample(rng, (2, 1500), dtypes.float16))
    yield Example(sample(rng, (2, 4300)))
    yield Example(np.array([[1000, 999, -np.inf], [-1000, -1001, -1002]], np.float32))


softmax = Op("softmax", _definition, _result, examples=_examples, in_place=["x"])


@softmax.portable(planned=True)
def by_row(call: Call) -> Run:
    width = call.x.shape[-1]
    rows = width and call.x.size // width
    held = 8 if width <= 2048 else 16 if width <= 16384 else 4  # a long row gains more from spare registers
    group = group_size(call.device, width, held)
    kernel = _kernel.specialize(T=call.x.dtype, GROUP=group, HELD=held)
    (kernel,), group = fitted(call.device, kernel, most=group, constant="GROUP")
    block = block_size(call.device, kernel) if is_gpu(call.device) else 32
    return kernel.planned(call.device, rows, width, threads=rows * group, block=block)
