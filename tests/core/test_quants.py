import numpy as np
import pytest

from gpucore.core import dtypes
from gpucore.core.errors import DtypeMismatch, ShapeMismatch
from gpucore.core.quants import QUANTIZED, dequantize, random_blocks, scheme_of, unpack

each_type = pytest.mark.parametrize("dtype", QUANTIZED, ids=str)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@each_type
def test_weights_equal_the_gguf_package_bit_for_bit(dtype, rng):
    gguf = pytest.importorskip("gguf")
    blocks = random_blocks(dtype, (2, 301, 512), rng)
    expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[dtype.name.upper()])
    np.testing.assert_array_equal(dequantize(dtype, blocks), expected, strict=True)


@each_type
def test_the_common_form_loses_nothing(dtype, rng):
    blocks = random_blocks(dtype, (5, 768), rng)
    parts, scheme = unpack(dtype, blocks), scheme_of(dtype)
    scale, offset = (np.repeat(part, scheme.group, axis=1) for part in (parts.scale, parts.offset))
    np.testing.assert_array_equal(scale * parts.values - offset, dequantize(dtype, blocks), strict=True)
    np.testing.assert_array_equal(scheme.levels[parts.codes], parts.values, strict=True)
    assert set(parts.values.flat) == set(scheme.levels)
    assert parts.offset.any() == scheme.has_offset
    assert parts.block_scale.shape == parts.block_offset.shape == (5, 768 // dtype.block)


@each_type
def test_random_weights_are_centred_with_the_asked_spread(dtype, rng):
    weights = dequantize(dtype, random_blocks(dtype, (256, 1024), rng, std=0.05))
    assert abs(weights.mean()) < 0.002
    assert weights.std() == pytest.approx(0.05, rel=0.15)


@each_type
def test_slices_and_empty_arrays(dtype, rng):
    blocks = random_blocks(dtype, (6, 512), rng)
    half = blocks.shape[1] // 2
    np.testing.assert_array_equal(dequantize(dtype, blocks[::2, half:]), dequantize(dtype, blocks)[::2, 256:])
    assert dequantize(dtype, random_blocks(dtype, (0, 512), rng)).shape == (0, 512)
    assert unpack(dtype, blocks[:0]).scale.shape == (0, 512 // scheme_of(dtype).group)


def test_wrong_input_is_named():
    with pytest.raises(DtypeMismatch, match="float16 is not a quantised type"):
        dequantize(dtypes.float16, np.zeros(18, np.uint8))
    with pytest.raises(DtypeMismatch, match="uint8"):
        dequantize(dtypes.q4_0, np.zeros(18, np.float32))
    with pytest.raises(ShapeMismatch, match="18 bytes"):
        unpack(dtypes.q4_0, np.zeros((2, 9), np.uint8))
