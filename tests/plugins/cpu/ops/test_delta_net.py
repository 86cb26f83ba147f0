import numpy as np
import pytest

import gpucore
from gpucore import ops
from gpucore.ops.transformer.convolution import example_passes
from gpucore.ops.transformer.delta_net import example


@pytest.mark.slow
def test_every_instruction_set_agrees(form):
    rng, sizes = np.random.default_rng(0), ops.DeltaHeads(2, 64, 6, 64)
    examples = [example(rng, sizes, batch, slots) for batch, slots in example_passes()]
    report = ops.delta_net.check(gpucore.pick("cpu"), examples)
    assert report, report
    assert sum(each.implementation.startswith("gpucore_cpu") for each in report.having("passed")) == len(examples)
