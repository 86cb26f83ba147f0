"""`add` and `multiply`."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gpucore.compiler.kernel import Enqueue, Kernel
from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import DtypeMismatch, InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.checking import Example
from gpucore.ops.launching import NUMBERS, arithmetic_type, portable_kernel, sample, types_fit
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect

_PER_BLOCK = 1024  # elements, as in the kernel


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


def _examples(rng: np.random.Generator) -> Iterator[Example]:
    for dtype, shape in [(dtypes.float32, (3, 1031)), (dtypes.bfloat16, (5, 7)), (dtypes.int32, (2, 9))]:
        yield Example(sample(rng, shape, dtype), sample(rng, shape, dtype))
    yield Example(sample(rng, (4, 3, 5)), sample(rng, (3, 5)))
    yield Example(sample(rng, (1025,)), 2.5)
    yield Example(sample(rng, (0, 3)), sample(rng, (3,)))


def _define(name: str, definition: Callable[..., Any], operator: str) -> Op:
    op = Op(name, definition, _result, examples=_examples, in_place=["a", "b"], any_float=True)

    def typed(name: str) -> Callable[[DType], Kernel]:
        kernel = portable_kernel("elementwise.cu", name, constants={"OPERATOR": operator})
        return cache(lambda dtype: kernel.specialize(T=dtype, WIDE=arithmetic_type(dtype)))

    pairs, repeated, scalar = map(typed, ("pairs", "repeated", "scalar"))

    @op.portable(when=types_fit)
    def broadcast(a: Tensor, b: Any, out: Tensor) -> None:
        grid = -(-a.size // _PER_BLOCK)
        if isinstance(b, Tensor):
            repeated(a.dtype)(a, b, out, a.size, b.size, grid=grid, block=256)
        else:
            scalar(a.dtype)(a, b, out, a.size, grid=grid, block=256)

    @lru_cache(256)
    def planned(dtype: DType, size: int, device: Device) -> tuple[Callable[..., bytes], Enqueue]:
        return pairs(dtype).planned(device, -(-size // _PER_BLOCK), 256)

    @op.portable(when=lambda call: types_fit(call) and getattr(call.b, "shape", None) == call.a.shape != ())
    def alike(a: Tensor, b: Tensor, out: Tensor) -> None:
        """The commonest small op, so it does not have the kernel repeat the op's checks."""
        pack, queue = planned(a.dtype, a.size, a.device)
        x, y, z = leases = a.buffer.hold(), b.buffer.hold(), out.buffer.hold()
        arguments = pack(x.block.address + a.offset, y.block.address + b.offset, z.block.address + out.offset, a.size)
        queue(arguments, leases)

    return op


add = _define("add", _add, "+")
multiply = _define("multiply", _multiply, "*")
