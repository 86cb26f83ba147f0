"""`cast`."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, TypeLike, dtype_of
from gpucore.core.errors import DtypeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.checking import Example, Typed
from gpucore.ops.implementation import Call, Run
from gpucore.ops.launching import NUMBERS, portable_kernel, sample, types_fit
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect

_kernel = portable_kernel("cast.cu")


def _definition(x: Array, dtype: TypeLike) -> Array:
    """x as another type. Floats round to the nearest float and truncate to integers, which they must fit."""
    dtype = dtype_of(dtype)
    return dtype.decode(dtype.encode(x))


def _result(x: Tensor, dtype: TypeLike) -> Spec:
    expect("x", x, None, *NUMBERS, dtypes.bool_)
    if dtype_of(dtype).quantized:
        raise DtypeMismatch(f"it does not quantise, so cannot make {dtype}")
    return Spec(x.shape, dtype)


def _examples(rng: np.random.Generator) -> Iterator[Example]:
    extremes = np.array([0, -0.0, 65504, 1e5, -np.inf, 6e-8, 1 + 2**-8], np.float32)
    yield Example(extremes, dtypes.float16)
    yield Example(sample(rng, (3, 347)), dtypes.bfloat16)
    yield Example(sample(rng, (1030,), dtypes.float16), dtypes.float32)
    yield Example(Typed(rng.uniform(-99, 99, 33), dtypes.float32), dtypes.int32)


cast = Op("cast", _definition, _result, examples=_examples)


@cast.portable(when=types_fit, planned=True)
def convert(call: Call) -> Run:
    size, target = call.x.size, dtype_of(call.dtype)
    kernel = _kernel.specialize(FROM=call.x.dtype, TO=target, TRUTH=target is dtypes.bool_)
    launch = kernel.planned(call.device, size, grid=-(-size // 1024), block=256)
    return lambda x, dtype, out: launch(x, out)
