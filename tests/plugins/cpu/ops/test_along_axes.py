"""The sizes at which the CPU's own sorts and extremes take over from NumPy, and share their work."""

import numpy as np
import pytest

from gpucore import dtypes, ops
from gpucore.ops.everyday.axes import awkward
from gpucore_cpu.ops import sort


def passes(op, examples):
    report = op.check("cpu", examples)
    assert report, report
    assert sum("gpucore_cpu" in each.implementation for each in report.having("passed")) == len(examples), report


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("shape", [(1, 700_000, 1), (3, 200_001, 1), (1, 300, 2000), (300_000, 1, 1)])
def test_a_sort_is_shared_among_any_number_of_threads(monkeypatch, threads, shape):
    monkeypatch.setattr(sort, "thread_count", lambda: threads)
    values = awkward(np.random.default_rng(0), shape).stored
    sort._sort(got := np.empty_like(values), values)
    np.testing.assert_array_equal(got, np.sort(values, 1))


@pytest.mark.parametrize(("name", "dtype"), [("argmax", dtypes.float32), ("min", dtypes.int64)], ids=str)
def test_the_first_extreme_of_a_long_row_is_found_in_any_part(name, dtype):
    examples = []
    for first in (0, 511, 65_536, 1_099_998):
        values = np.zeros((1, 1_100_000), dtype.storage)
        values[0, [first, -1]] = 1 if "max" in name else -1
        examples.append(ops.Example(values, axis=1))
    passes(ops.table[name], examples)
