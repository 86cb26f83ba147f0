"""`sketch_rows`: a coarse copy of vectors, from which `scan_sketch` bounds their scores."""

from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.launching import by_rows, portable_kernel, row_group
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import expect
from gpucore.ops.search.admit_rows import admit_rows
from gpucore.ops.search.scoring import LINEAR_METRICS, expect_metric

_mean, _kernel = (portable_kernel("search/sketch_rows.cu", name) for name in ("sample_mean", "sketch_rows"))


@attrs.frozen
class Sketch:
    """Vectors [rows, width] and their coarse copy. A backend that makes its own `layout` serves it in `scan_sketch`."""

    SAMPLES = 1024  # rows that give the centre
    SHARE = 0.3  # the most that a copy may add to the size of the vectors
    MAX_WIDTH = 1 << 16  # so that a product of codes fits in 32 bits

    vectors: Any
    metric: str
    layout: str | None = None  # None if there is no copy
    parts: tuple[Tensor, ...] = ()

    def placed(self) -> Any:
        """In an example, what this becomes once its vectors are on a device."""
        return sketch_rows(self.vectors, self.metric)

    @classmethod
    def pays(cls, vectors: Tensor, bits: int) -> bool:
        """Whether to make a copy with `bits` for each value, in rows padded to 16 values, and 8 bytes a row besides."""
        rows, width = vectors.shape
        return rows > 0 and width <= cls.MAX_WIDTH and -(-width // 16) * 2 * bits + 8 <= cls.SHARE * 4 * width


def _definition(vectors: Array, metric: str) -> Any:
    """The Sketch of vectors that have passed `admit_rows`, for the metric "dot" or "l2". It keeps the tensor."""


def _result(vectors: Tensor, metric: str) -> None:
    expect("vectors", vectors, (None, None), dtypes.float32)
    expect_metric(metric, LINEAR_METRICS)


sketch_rows = Op("sketch_rows", _definition, _result)


@sketch_rows.implement(priority=1)
def without_copy(vectors: Tensor, metric: str) -> Sketch:
    return Sketch(vectors, metric)


@sketch_rows.portable(when=lambda call: Sketch.pays(call.vectors, bits=8))
def as_int8(vectors: Tensor, metric: str) -> Sketch:
    """The parts are the centre with its direction, the codes row by row, and each row's terms."""
    device, (rows, width) = vectors.device, vectors.shape
    centre = device.empty((2, width), name="index centre")
    codes = device.empty((rows, -(-width // 16) * 16), np.int8, "index codes")
    terms = device.empty((rows, 2), np.uint32, "index terms")
    mean = _mean.specialize(METRIC=metric.upper(), GROUP=row_group(device, width))  # one program for both
    mean(vectors, rows, width, min(rows, Sketch.SAMPLES), centre, threads=width, block=32)
    admit_rows(centre[:1], True, out=(centre[1:], device.empty(1, np.uint8)))
    by_rows(_kernel, device, rows, width, METRIC=metric.upper())(vectors, centre, rows, width, codes, terms)
    return Sketch(vectors, metric, "int8", (centre, codes, terms))
