import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from gpucore import Kernel

kernel = partial(Kernel.from_file, Path(__file__).with_name("subset.cu"))


def test_shared_memory_barriers_and_constant_tables(kernel_device):
    values = np.arange(128, dtype=np.int32)
    kernel("reverse")(x := kernel_device.asarray(values), threads=128, block=64)
    np.testing.assert_array_equal(x.numpy().reshape(2, 64), values.reshape(2, 64)[:, ::-1] * [[2], [3]])


def test_atomics(kernel_device):
    ints, bits, total = kernel_device.zeros(5, "int32"), kernel_device.asarray([0, 5], "uint32"), kernel_device.zeros(1)
    kernel("atomics")(ints, bits, total, grid=4, block=50)
    assert (ints.numpy().tolist(), bits.numpy().tolist()) == ([19900, -199, 199, 9, 4], [2**32 - 1, 0])
    assert total.numpy() == 100


@pytest.mark.parametrize(("block", "width"), [(256, 1), (256, 8), (256, 64), (96, 96), (96, 3), (50, 25)])
def test_reductions_for_any_block_and_group(kernel_device, block, width):
    values = np.random.default_rng(0).integers(-99, 99, 2 * block, np.int32)
    floats, ints = kernel_device.empty((2 * block, 4)), kernel_device.empty((2 * block, 4), np.int32)
    kernel("reductions")(kernel_device.asarray(values), width, floats, ints, grid=2, block=block)

    def over(reduce, size):
        return np.repeat(reduce(values.reshape(-1, size), axis=1), size)

    expected = [over(np.sum, width), over(np.max, width), over(np.min, width), over(np.sum, block)]
    np.testing.assert_array_equal(floats.numpy().T, expected)
    np.testing.assert_array_equal(ints.numpy().T[:3], [expected[0], over(np.max, block), over(np.min, block)])


def test_narrow_floats_and_vector_loads_at_every_alignment(kernel_device):
    values = np.arange(40) - 9.0
    a, b, c, d, e = (
        kernel_device.asarray(values, name) for name in ["float16", "bfloat16", "float32", "float16", "bfloat16"]
    )
    kernel("storage")(a, b, c, d, e, grid=1, block=8)
    for result in (c, d, e):
        np.testing.assert_array_equal(result.numpy(), 3 * values)


def test_maths_and_bits(kernel_device):
    out, ints, x = kernel_device.empty(18), kernel_device.empty(5, np.int32), 2.5
    kernel("maths")(x, out, ints, grid=1, block=1)
    expected = [x, x**0.5, x**-0.5, math.exp(x), 2**x, math.log(x), math.log2(x), x**3, math.sin(x), math.cos(x)]
    np.testing.assert_allclose(out.numpy(), [*expected, math.tanh(x), math.erf(x), 2, 3, 2, 1, x, 7.25], 1e-5)
    assert ints.numpy().tolist() == [4, 31, 3 - 4 + 10 - 128 + 1, 77, 1]


def test_scalars_convert_to_their_declared_types(kernel_device):
    out, scalars = kernel_device.empty(6, np.int64), kernel("scalars")
    scalars(-128, -(2**40), np.int64(65535), 3, 2**64 - 1, None, out, grid=1, block=1)
    assert out.numpy().tolist() == [-128, -(2**40), 65535, 12, 2**32 - 1, -1]
    scalars(True, 0, 0, np.float16(0.25), 0, kernel_device.asarray([5, 6], np.int32)[1:], out, grid=1, block=1)
    assert out.numpy().tolist() == [1, 0, 0, 1, 0, 6]


def test_indexing_past_four_gibibytes(kernel_device):
    if kernel_device.info.kind == "cpu":
        pytest.skip("needs a GPU's memory")
    x = kernel_device.empty(2**32 + 8, np.uint8)
    x[2**32 :].fill_bytes(0)
    kernel("poke")(x, 2**32 + 1, grid=1, block=2)
    kernel("poke")(x[2**32 + 5 :], 0, grid=1, block=1)
    assert x[2**32 :].numpy().tolist() == [0, 42, 42, 0, 0, 42, 0, 0]
