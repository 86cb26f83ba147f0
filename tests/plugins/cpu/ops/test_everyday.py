import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.ops import Example, Typed
from gpucore.ops.dispatch.launching import FLOATS, sample

rng = np.random.default_rng(0)


def assert_compiled_and_right(op, *examples):
    report = op.check("cpu", examples)
    assert report, report
    assert sum("gpucore_cpu" in outcome.implementation for outcome in report.having("passed")) == len(examples)


@pytest.mark.parametrize(("op", "dtype"), [(ops.add, "float32"), (ops.add, "bfloat16"), (ops.multiply, "float16")])
def test_add_and_multiply(op, dtype):
    a, rows = sample(rng, (17, 4099), dtype := dtypes.dtype_of(dtype)), sample(rng, (4001, 17), dtype)
    others = sample(rng, a.shape, dtype), sample(rng, (4099,), dtype), 2.5, -3, np.float64(1e60)
    assert_compiled_and_right(op, *(Example(a, b) for b in others), Example(rows, sample(rng, (17,), dtype)))


def test_casts_round_as_the_definition_does(form):
    cpu, values = gpucore.pick("cpu"), rng.integers(0, 2**32, 70_001, np.uint32).view(np.float32)
    values[:6] = 65519.99, 65520, 1 + 2**-8, 1 + 3 * 2**-8, -0.0, np.finfo(np.float32).max
    for dtype in FLOATS[1:]:
        narrow = ops.cast(cpu.asarray(values), dtype)
        with np.errstate(all="ignore"):
            wanted = ops.cast.definition(values, dtype)
        assert "everyday" in ops.cast.explain(narrow, "float32").chosen.name
        assert np.array_equal(ops.cast(narrow, "float32").numpy(), wanted, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_softmax(dtype):
    far = rng.standard_normal((300, 257)) - 1000
    far[::2, 5:] = -np.inf
    assert_compiled_and_right(ops.softmax, Example(Typed(far, dtype)), Example(sample(rng, (30_000, 3), dtype)))


def test_softmax_of_a_long_row_and_of_rows_with_no_answer():
    values = rng.standard_normal((4, 300_007), np.float32)
    values[1, 9], values[2, 9], values[3] = np.nan, np.inf, -np.inf
    found = ops.softmax(x := gpucore.pick("cpu").asarray(values), out=x).numpy()
    assert np.allclose(found[0], ops.softmax.definition(values[0]), 1e-5, 0) and np.isnan(found[1:]).all()


@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
def test_sums(dtype):
    shapes = [(3, 70_001), (70_001, 3), (2, 131, 2051), (1, 70_001, 1)]
    examples = [Example(sample(rng, shape, dtype), axis) for shape in shapes for axis in (None, 0, 1, -1)]
    assert_compiled_and_right(ops.sum, *examples)
