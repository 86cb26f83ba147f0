"""`sum`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call, Run
from gpucore.ops.dispatch.launching import arithmetic_type, block_size, group_size, portable_kernel, sample, types_fit
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec
from gpucore.ops.everyday.axes import Axis, expect_axis, shape_without

_kernel = portable_kernel("everyday/sum.cu")
_FAN_IN = 64  # elements a thread adds in one pass


def _definition(x: Array, axis: int | None = None) -> Any:
    """The sum over one axis, or over all. Floats keep their type, added in at least float32; integers give 64 bits."""
    wide = np.float64 if x.dtype.kind == "f" else None  # across rows, NumPy adds one by one and would drift
    return x.sum(axis, wide)


def sum_type(dtype: DType) -> DType:
    return dtype if dtype.floating else dtypes.uint64 if dtype.storage.kind == "u" else dtypes.int64


def _result(x: Tensor, axis: int | None) -> Spec:
    expect_axis(x, axis)
    return Spec(shape_without(x, axis), sum_type(x.dtype))


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(rng.uniform(size=5003).astype(np.float32))
    yield Example(rng.uniform(size=(2, 16411)).astype(np.float32), axis=1)
    yield Example(sample(rng, (3, 70, 5)), axis=1)
    yield Example(sample(rng, (9, 33), dtypes.float16), axis=-1)
    yield Example(sample(rng, (11, 3), dtypes.int32), axis=0)
    yield Example(sample(rng, (0, 3)), axis=0)


sum = Op("sum", _definition, _result, examples=_examples)


@sum.portable(when=types_fit, planned=True)
def in_passes(call: Call) -> Run:
    x, axis, device, result = call.x, call.axis, call.device, _result(call.x, call.axis)
    _, length, inner = Axis.of(x, axis)
    source, wide, passes = x.dtype, arithmetic_type(result.dtype), []
    while True:
        group = group_size(device, length, _FAN_IN // 2) if inner == 1 and wide is dtypes.float32 else 1
        parts = max(1, -(-length // (group * _FAN_IN)))
        size = math.prod(result.shape) * parts
        kernel = _kernel.specialize(FROM=source, TO=result.dtype if parts == 1 else wide, WIDE=wide, GROUPS=group > 1)
        block = block_size(device, kernel)
        group = min(group, block)
        launch = kernel.planned(device, size, length, parts, inner, group, threads=size * group, block=block)
        if parts == 1:
            break
        passes.append((launch, Spec(size, wide)))
        source, length = wide, parts

    def run(x: Tensor, axis: int | None, out: Tensor) -> None:
        for earlier, spec in passes:
            partial_sums = sum.allocate(device, spec)
            earlier(x, partial_sums)
            x = partial_sums
        launch(x, out)

    return run
