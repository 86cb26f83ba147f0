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
_summarise, _scale = (portable_kernel("everyday/softmax_long.cu", f"{name}_parts") for name in ("summarise", "scale"))
_MOST_HELD = 16384  # elements of a row that a block keeps in its registers
_SHORTEST_PART = 2048  # of a longer row, that is worth a block
_BLOCKS_A_UNIT = 8  # that fill a multiprocessor
_FEWEST_PARTS = 4  # that repay a second launch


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
    yield Example(np.where(np.arange(17_001) < 5000, -np.inf, 3 * rng.standard_normal(17_001)).astype(np.float32))
    yield Example(np.array([[1000, 999, -np.inf], [-1000, -1001, -1002]], np.float32))


softmax = Op("softmax", _definition, _result, examples=_examples, in_place=["x"])


@softmax.portable(planned=True)
def by_row(call: Call) -> Run:
    width = call.x.shape[-1]
    rows = width and call.x.size // width
    if rows and width > _MOST_HELD and is_gpu(call.device):
        parts = min(_BLOCKS_A_UNIT * call.device.info.units // rows, width // _SHORTEST_PART)
        if parts >= _FEWEST_PARTS:
            return _plan_parts(call, rows, width, parts)
    held = 8 if width <= 2048 else 16 if width <= _MOST_HELD else 4  # a long row gains more from spare registers
    group = group_size(call.device, width, held)
    kernel = _kernel.specialize(T=call.x.dtype, GROUP=group, HELD=held)
    (kernel,), group = fitted(call.device, kernel, most=group, constant="GROUP")
    block = block_size(call.device, kernel) if is_gpu(call.device) else 32
    return kernel.planned(call.device, rows, width, threads=rows * group, block=block)


def _plan_parts(call: Call, rows: int, width: int, parts: int) -> Run:
    device, kernels = call.device, [each.specialize(T=call.x.dtype) for each in (_summarise, _scale)]
    block = block_size(device, *kernels)
    summarise, scale = (each.planned(device, width, parts, grid=rows * parts, block=block) for each in kernels)
    summary = Spec(rows * parts, dtypes.float32)

    def run(x: Tensor, out: Tensor) -> None:
        tops, totals = softmax.allocate(device, (summary, summary))
        summarise(x, tops, totals)
        scale(x, tops, totals, out)

    return run
