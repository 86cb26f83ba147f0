import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.core import quants


@pytest.mark.parametrize("dtype", [*quants.QUANTIZED, dtypes.float32, dtypes.float16, dtypes.bfloat16], ids=str)
def test_a_map_of_bits_does_and_undoes_each_layout(dtype, monkeypatch):
    cpu, rng, shape = gpucore.pick("cpu"), np.random.default_rng(0), (64, 512 if dtype.quantized else 40)
    tensor = cpu.asarray(quants.random_blocks(dtype, shape, rng) if dtype.quantized else rng.normal(size=shape), dtype)
    weight = ops.prepare(tensor)
    restored = ops.move_bits(weight.parts[0], ops.unpacking(weight).on(cpu))
    np.testing.assert_array_equal(restored.numpy().ravel(), tensor.reinterpret(np.uint8).numpy())

    monkeypatch.setattr("gpucore_cpu.ops.prepare._LARGE", 0)
    np.testing.assert_array_equal(ops.prepare(tensor).parts[0].numpy(), weight.parts[0].numpy())
