"""`cast`."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType, TypeLike, dtype_of
from gpucore.core.errors import DtypeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example, Typed
from gpucore.ops.dispatch.implementation import Call, Run
from gpucore.ops.dispatch.launching import NUMBERS, fitted, portable_kernel, sample, types_fit
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_kernel = portable_kernel("everyday/cast.cu")


def _is_integer(dtype: DType) -> bool:
    return not dtype.floating and dtype is not dtypes.bool_


def _definition(x: Array, dtype: TypeLike) -> Array:
    """x as another type. Floats round to the nearest float, and truncate to the nearest integer there is; NaN to 0."""
    dtype = dtype_of(dtype)
    if x.dtype.kind == "f" and _is_integer(dtype):
        limits = np.iinfo(dtype.storage)
        low, beyond = np.float64(limits.min), np.float64(limits.max + 1)
        if not low <= x.min(initial=0) <= x.max(initial=0) < beyond:
            whole = np.where((x >= low) & (x < beyond), x, 0).astype(dtype.storage)
            whole[x < low], whole[x >= beyond] = limits.min, limits.max
            return whole
    return dtype.decode(dtype.encode(x))


def _result(x: Tensor, dtype: TypeLike) -> Spec:
    expect("x", x, None, *NUMBERS, dtypes.bool_)
    if dtype_of(dtype).quantized:
        raise DtypeMismatch(f"it does not quantise, so cannot make {dtype}")
    if dtype_of(dtype) not in dtypes.ALL:
        raise DtypeMismatch(f"only kernels take complex and structured types, so it cannot make {dtype_of(dtype)}")
    return Spec(x.shape, dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    extremes = np.array([0, -0.0, 65504, 1e5, -np.inf, 6e-8, 1 + 2**-8], np.float32)
    yield Example(extremes, dtypes.float16)
    yield Example(sample(rng, (3, 347)), dtypes.bfloat16)
    yield Example(sample(rng, (1030,), dtypes.float16), dtypes.float32)
    yield Example(Typed(rng.uniform(-99, 99, 33), dtypes.float32), dtypes.int32)
    for dtype in dtypes.int32, dtypes.uint8:
        yield Example(
            np.array([np.nan, np.inf, -np.inf, 2**31, -(2**31), 255.5, 256, -0.5, -1, 1e30], np.float32), dtype
        )


cast = Op("cast", _definition, _result, examples=_examples)


@cast.portable(when=types_fit, planned=True)
def convert(call: Call) -> Run:
    size, target = call.x.size, dtype_of(call.dtype)
    saturates = call.x.dtype.floating and _is_integer(target)
    rule = "TRUTH" if target is dtypes.bool_ else "SATURATE" if saturates else "CONVERT"
    (kernel,), block = fitted(call.device, _kernel.specialize(FROM=call.x.dtype, TO=target, RULE=rule))
    launch = kernel.planned(call.device, size, threads=-(-size // 4), block=block)
    return lambda x, dtype, out: launch(x, out)
