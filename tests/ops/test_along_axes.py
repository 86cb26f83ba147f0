"""`cumsum`, `sort`, `argsort`, `min`, `max`, `argmin` and `argmax`, beyond their examples."""

import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.ops.dispatch.launching import NUMBERS, sample
from gpucore.ops.everyday.axes import awkward

ON_PROCESSORS = [("cumsum", "uint8"), ("sort", "bfloat16"), ("argsort", "float64"), ("argmin", "int8")]


def check(name, device, examples):
    report = ops.table[name].check(device, examples)
    assert report, report
    assert not report.having("unsupported"), report


def values(name, rng, shape, dtype=dtypes.float32):
    """Half of the rows have an extreme value, which would decide most of a sum or all of a maximum."""
    if name == "cumsum" and dtype.floating:
        return sample(rng, shape, dtype)
    return awkward(rng, shape, dtype, rare=0.1 if "sort" in name else 1 / max(shape))


@pytest.mark.parametrize("name", ["cumsum", "sort", "argsort", "min", "argmax"])
def test_any_length(device, name):
    rng = np.random.default_rng(0)
    shapes = [(5, 1), (300, 2), (70, 64), (70, 65), (9, 129), (3, 2048), (2, 2049), (2, 4096), (2, 4097), (1, 70_001)]
    if device.info.kind != "cpu":
        shapes += [(40_000, 33), (3000, 700), (700, 5000), (3, 1_000_003), (1, 14_000_001)]
    check(name, device, [ops.Example(values(name, rng, shape), axis=1) for shape in shapes])


@pytest.mark.parametrize("name", ["cumsum", "argsort", "argmax"])
def test_any_axis(device, name):
    rng = np.random.default_rng(0)
    shapes = (3, 2500, 20), (130, 1, 3), (70, 1000)
    check(name, device, [ops.Example(values(name, rng, s), axis=axis) for s in shapes for axis in (None, 0, 1, -1)])


@pytest.mark.parametrize("name", ["cumsum", "sort", "argsort", "argmin"])
@pytest.mark.parametrize("dtype", [*NUMBERS, dtypes.bool_], ids=str)
def test_any_type(device, name, dtype):
    if device.info.kind == "cpu" and (name, dtype.name) not in ON_PROCESSORS:
        pytest.skip("compiling every type for a processor takes a minute")
    if (name, dtype) == ("cumsum", dtypes.float64) and gpucore.Feature.FP64 not in device.features:
        pytest.skip("needs doubles")
    rng = np.random.default_rng(0)
    check(name, device, [ops.Example(values(name, rng, shape, dtype), axis=1) for shape in [(220, 300), (2, 33_000)]])


def test_nan_and_signed_zeros_are_as_in_numpy(device):
    x = device.asarray(np.float32([0, np.nan, -0.0, -np.inf, -np.nan, 0, np.inf]))
    assert ops.argsort(x).numpy().tolist() == [3, 0, 2, 5, 6, 1, 4]
    np.testing.assert_array_equal(ops.sort(x).numpy(), [-np.inf, 0, 0, 0, np.inf, np.nan, np.nan])
    assert [ops.argmax(x).numpy(), ops.argmin(x).numpy(), ops.argmax(x[2:4]).numpy()] == [1, 1, 0]
    assert np.isnan([ops.min(x).numpy(), ops.max(x).numpy()]).all()
    assert np.signbit(ops.cumsum(x[2:3]).numpy()).all()


@pytest.mark.parametrize("size", [200_000, 1_000_000])
def test_many_halves_come_out_in_order(size):
    x = np.random.default_rng(0).standard_normal(size).astype(np.float16)
    np.testing.assert_array_equal(ops.sort(gpucore.pick("cpu").asarray(x)).numpy(), np.sort(x.astype(np.float64)))


def test_a_long_running_sum_neither_drifts_nor_varies(device):
    x = device.asarray(np.full(1 << 21, 0.1, np.float32))
    first = ops.cumsum(x).numpy()
    np.testing.assert_allclose(first, np.arange(1, x.size + 1) * 0.1, 1e-5)
    np.testing.assert_array_equal(ops.cumsum(x, out=x).numpy(), first)


@pytest.mark.parametrize("name", ["cumsum", "sort", "argsort", "argmax"])
def test_a_graph_replays_it_on_new_values(device, name):
    op, rng = ops.table[name], np.random.default_rng(0)
    x = device.zeros(70_001)
    out = op(x)
    with device.record() as graph:
        op(x, out=out)
    for _ in range(2):
        x.write(given := rng.integers(-99, 99, x.shape).astype(np.float32))
        graph.replay()
        np.testing.assert_array_equal(out.numpy(), op.definition(given))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ops.max(x[:0]), gpucore.ShapeMismatch, "nothing to choose from"),
        (lambda x: ops.argmax(x[:0], axis=0), gpucore.ShapeMismatch, "nothing to choose from"),
        (lambda x: ops.sort(x, axis=2), gpucore.InvalidArgument, "axis cannot be 2"),
        (lambda x: ops.sort(x, out=x), gpucore.InvalidArgument, "out overlaps x"),
        (lambda x: ops.cumsum(x, axis=(0, 1)), gpucore.InvalidArgument, "axis cannot be"),
    ],
)
def test_a_bad_call_names_its_fault(device, call, error, text):
    with pytest.raises(error, match=text):
        call(device.zeros((4, 4)))
