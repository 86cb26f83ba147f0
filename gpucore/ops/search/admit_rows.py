"""`admit_rows`: rows checked, and scaled if their metric asks for it."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.search.scoring import by_wide_groups

NOT_FINITE, TOO_LARGE = 1, 2

_LIMIT = 1e15  # on an element, so that sums of squares stay far within float32
_kernel = portable_kernel("search/admit_rows.cu")


def faults_of(peaks: Array, unit: bool, limit: float = _LIMIT) -> Array:
    """Each row's fault, from its largest magnitude."""
    return np.where(np.isfinite(peaks), TOO_LARGE * ((peaks > limit) & (not unit)), NOT_FINITE)


def _definition(x: Array, unit: bool, limit: float = _LIMIT) -> tuple[Array, Array]:
    """The rows of x, at length 1 if `unit`, and each one's fault. A row with a fault comes out as zeros.

    The fault is 1 for NaN or infinity, 2 for a value beyond `limit` in a row that is not scaled, and else 0.
    """
    peak = np.abs(x).max(1, initial=0, keepdims=True)
    faults = faults_of(peak, unit, limit)
    if unit:
        x = x / peak
        x /= np.sqrt(np.square(x).sum(1, keepdims=True))
    return np.where((faults > 0) | (peak == 0), np.float32(0), x), faults[:, 0].astype(np.uint8)


def _result(x: Tensor, unit: bool, limit: float) -> tuple[Spec, Spec]:
    expect("x", x, (None, None), dtypes.float32)
    return Spec(x.shape, x.dtype), Spec(x.shape[:1], dtypes.uint8)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    odd = np.array([[0, 0, 0], [1, np.nan, 2], [-np.inf, 0, 0], [3e30, -4e30, 0], [3e-30, 0, 4e-30]], np.float32)
    for unit in (True, False):
        yield Example(odd, unit)
        yield Example(sample(rng, (67, 45)), unit)
    yield Example(sample(rng, (3, 777)), True)


admit_rows = Op("admit_rows", _definition, _result, examples=_examples, in_place=["x"])


@admit_rows.portable()
def by_row(x: Tensor, unit: bool, limit: float, out: tuple[Tensor, Tensor]) -> None:
    by_wide_groups(_kernel, x)(x, *out, *x.shape, int(unit), limit)
