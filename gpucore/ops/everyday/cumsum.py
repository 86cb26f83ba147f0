"""`cumsum`."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call, Run
from gpucore.ops.dispatch.launching import (
    arithmetic_type,
    block_size,
    fitted,
    is_gpu,
    portable_kernel,
    sample,
    types_fit,
)
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec
from gpucore.ops.everyday.axes import Axis, awkward, expect_axis, shape_along
from gpucore.ops.everyday.sum import sum_type

Scan: TypeAlias = Callable[[Tensor, Tensor], None]  # from a tensor to its running sums

_by_tiles, _by_threads = (portable_kernel("everyday/scan.cu", name) for name in ("scan_by_tiles", "scan_by_threads"))
_THREAD_BYTES = 64  # of a tile, as in scan.cuh
_SERIAL = 128  # elements that one thread adds in a row: few enough that float32 does not drift


def _definition(x: Array, axis: int | None = None) -> Array:
    """The running sums along one axis, or of all of x flattened. Types are as in `sum`."""
    return x.cumsum(axis, np.float64 if x.dtype.kind == "f" else None)


def _result(x: Tensor, axis: int | None) -> Spec:
    expect_axis(x, axis)
    return Spec(shape_along(x, axis), sum_type(x.dtype))


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (2, 4500)), axis=1)
    yield Example(sample(rng, (130, 37)), axis=-1)
    yield Example(sample(rng, (2, 150, 3)), axis=1)
    yield Example(awkward(rng, (40, 9)), axis=1)
    yield Example(sample(rng, (9, 33), dtypes.float16))
    yield Example(awkward(rng, (2100,), dtypes.int32))
    yield Example(sample(rng, (3, 0)), axis=1)


cumsum = Op("cumsum", _definition, _result, examples=_examples, in_place=["x"])


@cumsum.portable(when=types_fit, planned=True)
def reduce_then_scan(call: Call) -> Run:
    scan = plan_scan(call.device, Axis.of(call.x, call.axis), call.x.dtype, sum_type(call.x.dtype))
    return lambda x, axis, out: scan(x, out)


def plan_scan(device: Device, axis: Axis, source: DType, target: DType) -> Scan:
    """A long axis is cut into parts. Their totals get a scan of their own, and each part then starts from that."""
    if not axis.size:
        return lambda x, out: None
    wide = arithmetic_type(target)
    by_tiles = is_gpu(device) and axis.inner == 1
    finishing, reducing = (
        (_by_tiles if by_tiles else _by_threads).specialize(FROM=source, TO=to, WIDE=wide, TOTALS=totals)
        for to, totals in [(target, False), (wide, True)]
    )
    geometry: dict[str, Any]
    if by_tiles:
        items = _THREAD_BYTES // wide.itemsize
        (alone,), block = fitted(device, finishing)
        if axis.length <= block * items:
            finishing = alone
        else:
            (finishing, reducing), block = fitted(device, finishing, reducing)
        tile = block * items
        parts = -(-axis.length // tile)
        # Short rows run on from one to the next, as many to a tile as fit whole.
        stretch, span = (axis.length, tile) if parts > 1 else (axis.size, tile - tile % axis.length)
        tiles = -(-stretch // span)
        sizes = stretch, span, tiles, min(axis.length, tile)
        geometry = {"grid": axis.size // stretch * tiles, "block": block}
    else:
        parts = -(-axis.length // _SERIAL)
        sizes = axis.rows * parts, axis.length, axis.inner, _SERIAL
        block = block_size(device, finishing, reducing if parts > 1 else finishing, most=128)
        geometry = {"threads": axis.rows * parts, "block": block}

    finish = finishing.planned(device, *sizes, **geometry)
    if parts == 1:
        return lambda x, out: finish(x, None, out)
    reduce = reducing.planned(device, *sizes, **geometry)
    scan_totals, spec = plan_scan(device, axis._replace(length=parts), wide, wide), Spec(axis.rows * parts, wide)

    def scan(x: Tensor, out: Tensor) -> None:
        totals = cumsum.allocate(device, spec)
        reduce(x, None, totals)
        scan_totals(totals, totals)
        finish(x, totals, out)

    return scan
