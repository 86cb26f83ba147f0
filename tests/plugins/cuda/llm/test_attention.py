import numpy as np
import pytest

from gpucore import dtypes, ops
from gpucore.ops import PAGE, Batch, KVCache, Rope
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


def test_steps_back_to_back_in_a_graph_see_each_others_keys(card):
    rng = np.random.default_rng(3)
    rope, tables = Rope(card.asarray(np.ones(32, np.float32))), card.zeros((1, 1), np.int32)
    batches = [Batch(card.asarray(np.int32([position])), tables) for position in range(PAGE)]
    qkv = card.asarray(rng.standard_normal((PAGE, 1, 3 * 64), np.float32))

    def decode(after_each):
        cache = KVCache(*(card.zeros((1, 1, PAGE, 64), dtypes.float16) for _ in range(2)))
        out = card.empty((PAGE, 1, 64))
        for step, batch in enumerate(batches):
            ops.attention(qkv[step], cache, batch, rope, scale=0.125, out=out[step])
            after_each()
        return out

    wanted = decode(card.synchronize).numpy()
    with card.record() as graph:
        got = decode(lambda: None)
    graph.replay()
    np.testing.assert_array_equal(got.numpy(), wanted)
