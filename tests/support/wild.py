"""Examples of ops with values that no careful caller would give."""

import numpy as np

from gpucore import ops
from gpucore.ops.dispatch.operands import leaves, transform

_NO_TENSOR_RESULT = "prefetch_experts", "prepare", "sketch_rows", "unpacking"
WITH_EXAMPLES = [
    name
    for name, op in ops.table.items()
    if op.definition.__module__.startswith("gpucore.") and name not in _NO_TENSOR_RESULT
]


def _extremes(dtype):
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return np.array([np.nan, np.inf, -np.inf, limits.max, limits.min, limits.smallest_subnormal, -0.0, -1], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, limits.max // 2, limits.min // 2, limits.min and -1, 0, 1, 64], dtype)


def spoiled(example, rng, share):
    """`example` with about this share of the elements of each tensor set to extremes."""

    def spoil(value):
        if isinstance(value, ops.Typed):
            return ops.Typed(spoil(value.dtype.decode(value.stored)), value.dtype)
        if not isinstance(value, np.ndarray):
            return value
        return np.where(rng.random(value.shape) < share, rng.choice(_extremes(value.dtype), value.shape), value)

    args, values = transform((example.args, tuple(example.kwargs.values())), spoil)
    return ops.Example(*args, **dict(zip(example.kwargs, values, strict=True)))


def _size(example):
    parts = leaves((example.args, tuple(example.kwargs.values())))
    return sum(np.prod(part.shape) for part in parts if isinstance(part, np.ndarray | ops.Typed))


def run_on_extremes(device, name, count):
    """Run the op's smallest examples, spoiled. Fails if anything writes outside a tensor or raises."""
    rng, op = np.random.default_rng(0), ops.table[name]
    smallest = sorted(filter(_size, op.examples(rng)), key=_size)[:count]
    report = op.check(device, [spoiled(example, rng, share) for example in smallest for share in (0.03, 0.5)])
    assert report.having("passed") or report.having("failed"), report
    faults = [each for each in report.having("failed") if "wrote outside" in each.detail or "GPU-E" in each.detail]
    assert not faults, faults
