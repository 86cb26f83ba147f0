import numpy as np
import pytest

from gpucore import dtypes, ops
from gpucore.core import quants
from gpucore.ops import Example, Norm, Projection, Typed, Weight

TYPES = [*quants.QUANTIZED, dtypes.float32, dtypes.float16, dtypes.bfloat16]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type_multiplies(card, passes, dtype):
    rng = np.random.default_rng(1)
    inputs = 1280 if dtype.block == 256 else 1184
    weights = (Weight.sample(rng, (203, inputs), dtype),)
    passes(ops.linear, card, [Example(normal(rng, tokens, inputs), weights) for tokens in (1, 3, 150)])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_tiles_lose_nothing_and_are_no_larger_than_the_file(cuda, dtype):
    rng = np.random.default_rng(2)
    stored = Weight.sample(rng, (48, 2304), dtype).parts[0]
    tensor = cuda.asarray(dtype.decode(stored.stored), dtype)
    weight = ops.prepare(tensor)
    wanted = quants.dequantize(dtype, stored.stored) if dtype.quantized else tensor.numpy()
    np.testing.assert_array_equal(ops.lookup(cuda.asarray(np.arange(48, dtype=np.int32)), weight).numpy(), wanted)
    assert (
        weight.nbytes
        <= tensor.nbytes * (58 / 56 if dtype is dtypes.iq1_m else 138 / 136 if dtype is dtypes.iq4_xs else 1) + 48 * 4
    )


@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 13, 32, 64, 300])
def test_fusions(card, passes, tokens):
    rng = np.random.default_rng(tokens)

    def weights(inputs, *kinds):
        return tuple(Weight.sample(rng, (rows, inputs), dtype) for rows, dtype in kinds)

    q4, q6 = dtypes.q4_k, dtypes.q6_k
    narrow, wide, norm = normal(rng, tokens, 512), normal(rng, tokens, 9728), Norm.sample(rng, 512)
    down, residual = weights(9728, (200, q4)), normal(rng, tokens, 200)
    examples = [
        Example(narrow, weights(512, (4500, q4), (130, q4), (130, q6)), norm=norm, bias=normal(rng, 4760)),
        Example(narrow, weights(512, (5000, q4), (5000, q4)), norm=norm, activation="silu", gated=True),
        Example(narrow, weights(512, (70, q4), (70, q4)), bias=normal(rng, 140), activation="gelu_tanh", gated=True),
        Example(narrow, weights(512, (40, q4), (40, q6)), activation="gelu", gated=True),
        Example(narrow, weights(512, *[(20, q4)] * 5), activation="relu", norm=Norm.sample(rng, 512, centered=True)),
        Example(wide, down, residual=residual),
        Example(wide, down, residual=residual, branch_norm=Norm.sample(rng, 200), norm=Norm.sample(rng, 9728)),
        Example(wide, down, residual=residual, branch_norm=Norm.sample(rng, 200, centered=True)),
    ]
    passes(ops.linear, card, examples)


@pytest.mark.parametrize("tokens", [1, 4, 13, 150])
def test_types_with_codebooks_mix_in_one_launch(card, passes, tokens):
    rng = np.random.default_rng(tokens)
    kinds = (300, dtypes.iq1_m), (40, dtypes.iq3_xxs), (40, dtypes.q4_k)
    weights = tuple(Weight.sample(rng, (rows, 768), dtype) for rows, dtype in kinds)
    passes(ops.linear, card, [Example(normal(rng, tokens, 768), weights, norm=Norm.sample(rng, 768))])


@pytest.mark.parametrize("width", [36, 1152, 4096])
def test_a_branch_joins_inside_the_next_product(card, passes, width):
    rng = np.random.default_rng(width)

    def projection(inputs, *outputs, **more):
        dtype = dtypes.float16 if inputs % 32 else dtypes.q5_0
        return Projection(tuple(Weight.sample(rng, (rows, inputs), dtype) for rows in outputs), **more)

    first, norm = projection(256, width, branch_norm=Norm.sample(rng, width)), Norm.sample(rng, width)
    seconds = [
        projection(width, 1024, 250, 250, norm=norm, bias=normal(rng, 1524)),
        projection(width, 2500, 2500, norm=norm, activation="gelu_tanh", gated=True),
    ]
    for second in seconds:
        passes(ops.linear_pair, card, [Example(30 * normal(rng, 1, 256), first, normal(rng, 1, width), second)])


def test_a_matrix_taller_than_a_block_has_threads(card, passes):
    rng = np.random.default_rng(3)
    passes(ops.linear, card, [Example(normal(rng, 1, 256), (Weight.sample(rng, (90_001, 256), dtypes.q4_k),))])


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_values_beyond_float16(card, passes, size):
    rng = np.random.default_rng(4)
    floats = Weight("plain", dtypes.bfloat16, (40, 256), (Typed(normal(rng, 40, 256) * size, dtypes.bfloat16),))
    weights = [Weight.sample(rng, (40, 256), dtypes.q4_k), floats]
    inputs = [normal(rng, tokens, 256) * np.float32(size) for tokens in (1, 2, 150)]
    passes(ops.linear, card, [Example(x, (weight,)) for x in inputs for weight in weights])
