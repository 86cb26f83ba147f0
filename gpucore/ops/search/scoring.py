"""What the search ops share. docs/internals/search.md says how they fit together."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpucore.compiler.kernel import Kernel
from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, suggest
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.launching import by_rows
from gpucore.ops.dispatch.operands import expect

LINEAR_METRICS = ("dot", "l2")  # cosine is dot, once rows have unit length
METRICS = ("cosine", *LINEAR_METRICS)


def expect_metric(metric: str, known: tuple[str, ...] = METRICS) -> None:
    if not isinstance(metric, str) or metric not in known:
        raise InvalidArgument(suggest("metric", str(metric), known))


def expect_count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InvalidArgument(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def expect_operands(queries: Tensor, vectors: Tensor, allowed: Tensor | None) -> None:
    rows, width = expect("vectors", vectors, (None, None), dtypes.float32).shape
    expect("queries", queries, (None, width), dtypes.float32)
    if allowed is not None:
        expect("allowed", allowed, (-(-rows // 8),), dtypes.uint8)


def as_bits(mask: Array) -> Array:
    """A boolean for each row, as the ops' `allowed` takes them."""
    return np.packbits(mask, bitorder="little")


def from_bits(allowed: Array | None, rows: int) -> Array:
    return np.ones(rows, bool) if allowed is None else np.unpackbits(allowed, count=rows, bitorder="little").view(bool)


def by_wide_groups(kernel: Kernel, x: Tensor, **constants: Any) -> Callable[..., None]:
    """`by_rows` with more threads to a row, for kernels that a lone query waits on."""
    return by_rows(kernel, x.device, len(x), 4 * x.shape[1], **constants)
