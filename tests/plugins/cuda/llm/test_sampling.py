import numpy as np

from gpucore import ops


def test_the_ops_own_examples(card, passes):
    passes(ops.sample, card)


def test_a_large_vocabulary_draws_as_the_definition_does(card, passes):
    rng = np.random.default_rng(0)
    options = np.float32([(0.8, 0, 0.95, 0, 1), (1, 40, 0.9, 0.05, 1.1), (2, 0, 0.3, 0, 1), (1, 9000, 1, 0, 1)] * 6)
    count, vocabulary = len(options), 151_936
    seeds, seen = (rng.integers(0, 1 << 32, shape, np.uint32) for shape in (count, (count, vocabulary // 32)))
    sampler = ops.Sampler(options, seeds, seen, np.arange(count, dtype=np.int32), np.zeros(count, np.int32))
    passes(ops.sample, card, [ops.Example(rng.standard_normal((count, vocabulary), np.float32), sampler, 2)])
