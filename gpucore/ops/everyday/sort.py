"""`sort` and `argsort`."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call, Run
from gpucore.ops.dispatch.launching import BLOCK, fitted, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec
from gpucore.ops.everyday.axes import Axis, awkward, expect_axis, ordering, shape_along
from gpucore.ops.everyday.cumsum import plan_scan

_Step: TypeAlias = Callable[[Tensor, Tensor], None]  # from a tensor to its result

_by_counting, _by_digits = (
    portable_kernel("everyday/sort_short.cu", f"sort_by_{name}") for name in ("counting", "digits")
)
_count, _scatter = (portable_kernel("everyday/sort_long.cu", f"{name}_digits") for name in ("count", "scatter"))
_swap_axes = portable_kernel("everyday/transpose.cu")
_SHORT_BYTES, _LONG_BYTES = 32, 64  # of keys for each thread, in rows that fit a tile and in longer ones
_MOST_COUNTED = 64  # up to which comparing every pair is less work than a radix sort


def _sort(x: Array, axis: int | None = -1) -> Array:
    """x in ascending order along one axis, or flattened if that is None. NaN comes last, and -0 equals 0."""
    if x.dtype == np.float16:  # NumPy's AVX-512 sort of these leaves some out of order
        return np.sort(x.astype(np.float32), axis).astype(np.float16)
    return np.sort(x, axis)


def _argsort(x: Array, axis: int | None = -1) -> Array:
    """The int64 positions that put x in the order of `sort`. It is stable: equal elements keep their order."""
    return np.argsort(x, axis, kind="stable")


def _sort_result(x: Tensor, axis: int | None) -> Spec:
    expect_axis(x, axis)
    return Spec(shape_along(x, axis), x.dtype)


def _argsort_result(x: Tensor, axis: int | None) -> Spec:
    return Spec(_sort_result(x, axis).shape, dtypes.int64)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(awkward(rng, (67, 5), rare=0.5))
    yield Example(awkward(rng, (3, 150)))
    yield Example(awkward(rng, (4200,), dtypes.float16))
    yield Example(awkward(rng, (2, 9, 3), dtypes.int64, rare=0.5), axis=1)
    yield Example(awkward(rng, (2, 3)), axis=None)
    yield Example(sample(rng, (3, 0)))


sort = Op("sort", _sort, _sort_result, examples=_examples)
argsort = Op("argsort", _argsort, _argsort_result, examples=_examples)


def _indexable(call: Call) -> bool:
    return Axis.of(call.x, call.axis).length < 2**31


@sort.portable(when=_indexable, planned=True)
def values_by_radix(call: Call) -> Run:
    return _plan(call.device, Axis.of(call.x, call.axis), call.x.dtype, indexed=False)


@argsort.portable(when=_indexable, planned=True)
def indices_by_radix(call: Call) -> Run:
    return _plan(call.device, Axis.of(call.x, call.axis), call.x.dtype, indexed=True)


def _plan(device: Device, axis: Axis, dtype: DType, indexed: bool) -> Run:
    if not axis.size:
        return lambda x, axis, out: None
    short = axis.length <= BLOCK * _items(_SHORT_BYTES, dtype)
    sort_rows = (_plan_short if short else _plan_long)(device, axis, dtype, indexed)
    if axis.inner == 1:
        return lambda x, axis, out: sort_rows(x, out)

    given, result = Spec(axis.size, dtype), Spec(axis.size, dtypes.int64 if indexed else dtype)
    into_rows = _plan_swap(device, given, axis.length, axis.inner)
    back = _plan_swap(device, result, axis.inner, axis.length)

    def run(x: Tensor, axis: int | None, out: Tensor) -> None:
        rows, ordered = sort.allocate(device, (given, result))
        into_rows(x, rows)
        sort_rows(rows, ordered)
        back(ordered, out)

    return run


def _items(nbytes: int, dtype: DType) -> int:
    return nbytes // max(dtype.itemsize, 4)


def _plan_swap(device: Device, spec: Spec, rows: int, columns: int) -> _Step:
    kernel, (size,) = _swap_axes.specialize(T=dtypes.dtype_of(f"uint{8 * spec.dtype.itemsize}")), spec.shape
    return kernel.planned(device, size, rows, columns, threads=size)


def _plan_short(device: Device, axis: Axis, dtype: DType, indexed: bool) -> _Step:
    items = _items(_SHORT_BYTES, dtype)
    kernel = (_by_counting if axis.length <= _MOST_COUNTED else _by_digits).specialize(**ordering(dtype), ITEMS=items)
    (kernel,), block = fitted(device, kernel)
    if axis.length > block * items:
        return _plan_long(device, axis, dtype, indexed)
    share = max(axis.size // (4 * device.info.units), block, axis.length)  # a small job still fills the device
    span = min(share, block * items) // axis.length * axis.length
    launch = kernel.planned(device, axis.size, axis.length, span, grid=-(-axis.size // span), block=block)
    return (lambda x, out: launch(x, None, out)) if indexed else (lambda x, out: launch(x, out, None))


def _plan_long(device: Device, axis: Axis, dtype: DType, indexed: bool) -> _Step:
    """A least-significant-digit radix sort, with a pass for each digit. A block has a thread for each of its values."""
    items = _items(_LONG_BYTES, dtype)
    constants: dict[str, Any] = ordering(dtype) | {"ITEMS": items, "INDEXED": indexed}
    kernels, block = fitted(device, _count.specialize(**constants), _scatter.specialize(**constants))
    tiles, shifts = -(-axis.length // (block * items)), range(0, 8 * dtype.itemsize, block.bit_length() - 1)
    count, scatter = (each.planned(device, axis.length, tiles, grid=axis.rows * tiles, block=block) for each in kernels)
    table = Axis(axis.rows * block, tiles, 1)
    scan = plan_scan(device, table, dtypes.uint32, dtypes.uint32)
    specs = Spec(table.size, dtypes.uint32), Spec(axis.size, dtype), Spec(axis.size, dtypes.uint32)

    def run(x: Tensor, out: Tensor) -> None:
        counts, order = sort.allocate(device, specs[0]), None
        for later, shift in zip(reversed(range(len(shifts))), shifts, strict=True):
            values, next_order, indices = None, None, None
            if indexed and later:
                values, next_order = sort.allocate(device, specs[1:])
            elif indexed:
                indices = out
            else:  # to and fro, so as to end in `out`
                values = sort.allocate(device, specs[1]) if later % 2 else out
            count(x, counts, shift)
            if tiles > 1:
                scan(counts, counts)
            scatter(x, order, counts, values, next_order, indices, shift)
            x, order = values, next_order  # type: ignore[assignment]

    return run
