"""`min`, `max`, `argmin` and `argmax`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call, Run
from gpucore.ops.dispatch.launching import (
    block_size,
    fitted,
    is_gpu,
    portable_kernel,
    repays_compiling,
    sample,
    slow_in_numpy,
)
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec
from gpucore.ops.everyday.axes import Axis, awkward, expect_axis, ordering, shape_without

_kernel = portable_kernel("everyday/extremes.cu")
_LEAST_EACH, _MOST_EACH = 32, 1 << 16  # elements for a thread
_THREADS_A_UNIT = 8192  # several times what a multiprocessor holds, so that the last wave matters little


def _min(x: Array, axis: int | None = None) -> Any:
    """The lowest element along one axis, or of all. It is NaN if any is."""
    return x.min(axis)


def _max(x: Array, axis: int | None = None) -> Any:
    """The highest element along one axis, or of all. It is NaN if any is."""
    return x.max(axis)


def _argmin(x: Array, axis: int | None = None) -> Any:
    """The int64 position of the first lowest element, or of the first NaN, along one axis or in x flattened."""
    return x.argmin(axis)


def _argmax(x: Array, axis: int | None = None) -> Any:
    """The int64 position of the first highest element, or of the first NaN, along one axis or in x flattened."""
    return x.argmax(axis)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(rng.integers(-99, 99, 9001).astype(np.float32))
    yield Example(awkward(rng, (67, 5), rare=0.5), axis=1)
    yield Example(awkward(rng, (35, 21), dtypes.float16), axis=-1)
    yield Example(sample(rng, (2, 70, 17)), axis=1)
    yield Example(awkward(rng, (3, 130), dtypes.int64, rare=0.01), axis=1)
    yield Example(np.array([[-0.0, 0], [0, -0.0], [-np.inf, -np.inf]], np.float32), axis=1)
    yield Example(sample(rng, (0, 3)), axis=1)


def _cut(device: Device, axis: Axis) -> tuple[int, int]:
    """How many threads share a part of the axis, and how long a part is."""
    if not is_gpu(device) or axis.inner >= 16 or axis.length <= 8:  # neighbouring threads take neighbouring rows
        group = 1
    else:
        group = 8 if axis.length <= 128 else 32 if axis.length <= 2048 else 256
    threads = device.info.units * (_THREADS_A_UNIT if is_gpu(device) else 256)
    parts = threads // (group * axis.rows or 1) or 1
    return group, group * int(np.clip(-(-axis.length // (parts * group * 8)) * 8, _LEAST_EACH, _MOST_EACH))


def _define(name: str, definition: Callable[..., Any], *, lowest: bool, position: bool) -> Op:
    def result(x: Tensor, axis: int | None) -> Spec:
        if not expect_axis(x, axis).length:
            raise ShapeMismatch(f"x has shape {list(x.shape)}, so there is nothing to choose from")
        return Spec(shape_without(x, axis), dtypes.int64 if position else x.dtype)

    op = Op(name, definition, result, examples=_examples)

    def beats_numpy(call: Call) -> bool:
        """Across rows, NumPy is fast only for the values of wide ones."""
        inner = Axis.of(call.x, call.axis).inner
        return slow_in_numpy(call) or (repays_compiling(call.x) and inner > 1 and (position or inner < 256))

    @op.portable(planned=True, beats_numpy=beats_numpy)
    def in_passes(call: Call) -> Run:
        device, dtype, axis, passes = call.device, call.x.dtype, Axis.of(call.x, call.axis), []
        while True:
            group, span = _cut(device, axis)
            parts = -(-axis.length // span)
            size, kernel = axis.rows * parts, _kernel.specialize(**ordering(dtype), GROUP=group, STRIDED=axis.inner > 1)
            (kernel,), group = fitted(device, kernel, most=group, constant="GROUP")
            sizes, block = (size, axis.length, parts, axis.inner, span), block_size(device, kernel)
            launch = kernel.planned(device, *sizes, lowest, threads=size * group, block=block if is_gpu(device) else 16)
            if parts == 1:
                break
            passes.append((launch, Spec(size, dtype), Spec(size, dtypes.int64)))
            axis = axis._replace(length=parts)

        def run(x: Tensor, axis: int | None, out: Tensor) -> None:
            found = x, None
            for earlier, values, positions in passes:
                given = found
                found = op.allocate(device, values), op.allocate(device, positions) if position else None
                earlier(*given, *found)
            launch(*found, *((None, out) if position else (out, None)))

        return run

    return op


min = _define("min", _min, lowest=True, position=False)
max = _define("max", _max, lowest=False, position=False)
argmin = _define("argmin", _argmin, lowest=True, position=True)
argmax = _define("argmax", _argmax, lowest=False, position=True)
