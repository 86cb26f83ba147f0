import numpy as np
import pytest

import gpucore
from gpucore import ops


@pytest.mark.parametrize("vocabulary", [1, 16, 33, 2500])
def test_draws_are_those_of_the_definition_for_any_options_and_with_ties(vocabulary):
    rng, rows = np.random.default_rng(vocabulary), 200
    choices = [0, 0.3, 1, 9], [0, 1, 2, 15, 1e9], [0, 0.33, 0.93, 1], [0, 0.03, 1], [1, 1.25, 0.5]
    options = np.stack([rng.choice(each, rows) for each in choices], 1).astype(np.float32)
    logits = rng.integers(-40, 40, (rows, vocabulary)).astype(np.float32) / 4
    seeds, seen = (rng.integers(0, 1 << 32, shape, np.uint32) for shape in (rows, (rows, -(-vocabulary // 32))))
    sampler = ops.Sampler(options, seeds, seen, rng.integers(0, 999, rows, np.int32), np.zeros(rows, np.int32))
    report = ops.sample.check(gpucore.pick("cpu"), [ops.Example(logits, sampler, min(vocabulary, 4))])
    assert report and len(report.having("passed")) == 3, report  # tuned, portable and the definition
