"""`add` and `multiply`."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import DtypeMismatch, InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call, Run
from gpucore.ops.dispatch.launching import NUMBERS, arithmetic_type, fitted, portable_kernel, sample, types_fit
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect


def _add(a: Array, b: Any, out: Array | None = None) -> Any:
    """a + b, where b is a number, or a tensor of a's type whose shape ends a's."""
    return np.add(a, b if isinstance(b, np.ndarray) else _number(a, b), out=out)


def _multiply(a: Array, b: Any, out: Array | None = None) -> Any:
    """a * b, where b is a number, or a tensor of a's type whose shape ends a's."""
    return np.multiply(a, b if isinstance(b, np.ndarray) else _number(a, b), out=out)


def _number(a: Array, b: float) -> Any:
    return np.float32(b) if a.dtype == np.float16 else a.dtype.type(b)


def _result(a: Tensor, b: Any) -> Spec:
    expect("a", a, None, *NUMBERS)
    if isinstance(b, Tensor):
        if b.ndim > a.ndim or a.shape[a.ndim - b.ndim :] != b.shape:
            raise ShapeMismatch(f"b has shape {b.shape}, which is not a's shape {a.shape} or the end of it")
        expect("b", b, None, a.dtype)
    elif not isinstance(b, int | float | np.integer | np.floating):
        raise InvalidArgument(f"b must be a Tensor or a number, not {type(b).__name__}")
    elif not a.dtype.floating:
        limits = np.iinfo(a.dtype.storage)
        if not isinstance(b, int | np.integer) or not limits.min <= b <= limits.max:
            raise DtypeMismatch(f"a is {a.dtype}, which cannot hold b = {b!r}; cast a first")
    elif isinstance(b, int) and abs(b) > sys.float_info.max:
        raise InvalidArgument("b is too large for any float")
    return Spec(a.shape, a.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for dtype, shape in [(dtypes.float32, (3, 1031)), (dtypes.bfloat16, (5, 7)), (dtypes.int32, (2, 9))]:
        yield Example(sample(rng, shape, dtype), sample(rng, shape, dtype))
    yield Example(sample(rng, (4, 3, 5)), sample(rng, (3, 5)))
    yield Example(sample(rng, (1025,)), 2.5)
    yield Example(sample(rng, (0, 3)), sample(rng, (3,)))


def _define(name: str, definition: Callable[..., Any], operator: str) -> Op:
    op = Op(name, definition, _result, examples=_examples, in_place=["a", "b"], any_float=True)

    kernels = {
        name: portable_kernel("everyday/elementwise.cu", name, constants={"OPERATOR": operator})
        for name in ("pairs", "repeated", "scalar")
    }

    @op.portable(when=types_fit, planned=True)
    def by_element(call: Call) -> Run:
        a, b, wide = call.a, call.b, arithmetic_type(call.a.dtype)
        name = "scalar" if not isinstance(b, Tensor) else "pairs" if b.size == a.size else "repeated"
        sizes = (a.size, b.size) if name == "repeated" else (a.size,)
        (kernel,), block = fitted(call.device, kernels[name].specialize(T=a.dtype, WIDE=wide))
        launch = kernel.planned(call.device, *sizes, threads=-(-a.size // 4), block=block)
        if name == "scalar" and wide is dtypes.float32:  # a number beyond its range becomes infinity, as in NumPy
            return lambda a, b, out: launch(a, b if -3e38 < float(b) < 3e38 else ctypes.c_float(b).value, out)
        return launch

    return op


add = _define("add", _add, "+")
multiply = _define("multiply", _multiply, "*")
