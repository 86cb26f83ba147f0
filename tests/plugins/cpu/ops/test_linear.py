import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.core import quants
from gpucore.ops.transformer.epilogue import ACTIVATION_FUNCTIONS

FLOATS = dtypes.float32, dtypes.float16, dtypes.bfloat16


@pytest.fixture
def cpu():
    return gpucore.pick("cpu")


def weight(cpu, rng, shape, dtype):
    """A prepared weight, and its values."""
    stored = quants.random_blocks(dtype, shape, rng) if dtype.quantized else rng.normal(0, 0.02, shape)
    tensor = cpu.asarray(stored, dtype)
    values = quants.dequantize(dtype, stored) if dtype.quantized else tensor.numpy()
    return ops.prepare(tensor), values.astype(np.float64)


def roundable(rng, tokens, depth):
    """Activations that int8 holds exactly, so that quantised kernels must be as exact as float ones."""
    codes = rng.integers(-127, 128, (tokens, -(-depth // 16), 16))
    codes[..., 5] = 127
    return (codes * rng.uniform(0.001, 0.02, (*codes.shape[:2], 1))).reshape(tokens, -1)[:, :depth].astype(np.float32)


def assert_close(got, wanted):
    np.testing.assert_allclose(got.numpy(), wanted, rtol=0, atol=3e-6 * np.abs(wanted).max())


def check_product(cpu, dtype, tokens, shape=(37, 512)):
    rng = np.random.default_rng(0)
    (prepared, values), x = weight(cpu, rng, shape, dtype), roundable(rng, tokens, shape[1])
    assert_close(ops.linear(cpu.asarray(x), (prepared,)), x @ values.T)


@pytest.mark.parametrize("dtype", [*quants.QUANTIZED, *FLOATS], ids=str)
def test_every_type_is_repacked_with_no_loss_and_little_growth(cpu, dtype):
    check_product(cpu, dtype, 1)
    assert weight(cpu, np.random.default_rng(0), (64, 512), dtype)[0].nbytes <= 1.05 * dtype.nbytes((64, 512))


@pytest.mark.parametrize("dtype", [dtypes.q4_k, dtypes.q6_k, dtypes.q8_0, dtypes.iq4_nl, dtypes.float16], ids=str)
def test_every_instruction_set_agrees(cpu, form, dtype):
    check_product(cpu, dtype, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [dtypes.iq1_m, dtypes.iq2_xs, dtypes.iq3_s], ids=str)
def test_every_instruction_set_reads_codebooks(cpu, form, dtype):
    check_product(cpu, dtype, 3)


@pytest.mark.parametrize("tokens", [2, 8, 13, 35, 700])
def test_any_number_of_tokens(cpu, tokens):
    check_product(cpu, dtypes.q8_0, tokens, (70, 1056))
    check_product(cpu, dtypes.float32, tokens, (70, 301))


@pytest.mark.parametrize("activation", ACTIVATION_FUNCTIONS)
def test_activations_hold_over_their_whole_range(cpu, activation):
    values = np.float32([*np.linspace(-12, 12, 999), -1e4, -100, 0, 100, 1e4, np.nan])[:, None]
    got = ops.linear(cpu.asarray([[1]], "float32"), (ops.prepare(cpu.asarray(values)),), activation=activation)
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_allclose(got.numpy().T, ACTIVATION_FUNCTIONS[activation](values), rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("second", [dtypes.q4_0, dtypes.float32], ids=str)
def test_mixed_weights_add_to_a_residual_in_place(cpu, second):
    rng = np.random.default_rng(0)
    (gate, up), (a, b) = zip(*(weight(cpu, rng, (40, 64), dtype) for dtype in (dtypes.q8_0, second)), strict=True)
    x, bias = roundable(rng, 3, 64), rng.standard_normal(80, np.float32)
    y = x @ np.vstack([a, b]).T + bias
    for gated, wanted in [(False, np.maximum(y, 0)), (True, np.maximum(y[:, :40], 0) * y[:, 40:])]:
        out = cpu.asarray(np.ones_like(wanted), "float32")
        options = {"bias": cpu.asarray(bias), "activation": "relu", "gated": gated}
        assert_close(ops.linear(cpu.asarray(x), (gate, up), **options, residual=out, out=out), wanted + 1)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_rounding_to_int8_hides_no_fault(cpu, fault):
    x = np.ones((3, 64), np.float32)
    x[0], x[1, 40] = 0, fault
    got = ops.linear(cpu.asarray(x), (weight(cpu, np.random.default_rng(0), (16, 64), dtypes.q8_0)[0],)).numpy()
    assert not got[0].any() and not np.isfinite(got[1]).any() and np.isfinite(got[2]).all()


@pytest.mark.parametrize(("tokens", "outputs", "depth"), [(0, 4, 8), (3, 0, 8), (3, 4, 0)])
def test_empty_shapes(cpu, tokens, outputs, depth):
    got = ops.linear(cpu.zeros((tokens, depth)), (ops.prepare(cpu.zeros((outputs, depth))),))
    np.testing.assert_array_equal(got.numpy(), np.zeros((tokens, outputs), np.float32), strict=True)


def test_a_graph_keeps_compiled_and_python_steps_in_order(cpu):
    rng = np.random.default_rng(0)
    (prepared, values), x = weight(cpu, rng, (48, 48), dtypes.float32), cpu.empty((3, 48))
    with cpu.record() as graph:
        y = ops.linear(ops.linear(ops.add(ops.linear(x, (prepared,)), 1), (prepared,)), (prepared,))
    for _ in range(2):
        x.write(given := roundable(rng, 3, 48))
        graph.replay()
        assert_close(y, (given @ values.T + 1) @ values.T @ values.T)
