import numpy as np
import pytest

from gpucore import ops
from gpucore.ops.transformer.attention import _example

SHAPES = [(8, 2, 128), (3, 1, 64), (4, 1, 256), (12, 1, 128)]


def test_the_ops_own_examples(card, passes):
    passes(ops.attention, card)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_long_sequences_are_split_and_merged(card, passes, shape):
    rng = np.random.default_rng(0)
    cases = [([9000], 0), ([3, 2047, -1, 383, 384], 0), ([3000], 1000)]
    passes(ops.attention, card, [_example(rng, shape, cached, window=window) for cached, window in cases])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_short_sequence(card, passes, shape):
    rng = np.random.default_rng(2)
    cases = [(0, 0), (75, 0), (128, 0), (255, 0), (256, 0), (700, 100)]
    passes(ops.attention, card, [_example(rng, shape, [cached], window=window) for cached, window in cases])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prompts_of_several_tiles(card, passes, shape):
    rng = np.random.default_rng(1)
    passes(ops.attention, card, [_example(rng, shape, [0, 333], [400, 130], window=window) for window in (0, 150)])
