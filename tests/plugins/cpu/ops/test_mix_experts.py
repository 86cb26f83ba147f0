import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.core import quants


def check_against_linear(dtype, tokens):
    """Both round their inputs to int8 alike, so they must agree far more closely than either does with NumPy."""
    cpu, rng, count, width, inner = gpucore.pick("cpu"), np.random.default_rng(0), 3, 96, 32
    shapes = [(count, inner, width), (count, inner, width), (count, width, inner)]
    stacks = [quants.random_blocks(dtype, shape, rng, 0.1) for shape in shapes]
    x, ids = cpu.asarray(rng.standard_normal((tokens, width), np.float32)), rng.integers(0, count, tokens, np.int32)
    experts = ops.Experts(*(ops.prepare(cpu.asarray(np.vstack(stack), dtype)) for stack in stacks), count)
    got = ops.mix_experts(x, experts, cpu.asarray(ids[:, None]), cpu.asarray(np.ones((tokens, 1), np.float32))).numpy()
    for expert in range(count):
        gate, up, down = (ops.prepare(cpu.asarray(stack[expert], dtype)) for stack in stacks)
        wanted = ops.linear(ops.linear(x, (gate, up), activation="silu", gated=True), (down,)).numpy()
        np.testing.assert_allclose(got[ids == expert], wanted[ids == expert], rtol=0, atol=1e-6)


def test_groups_of_every_size_agree_with_linear():
    for tokens in (1, 22, 57, 6000):
        check_against_linear(dtypes.q8_0, tokens)


@pytest.mark.slow
def test_so_does_every_instruction_set(form):
    check_against_linear(dtypes.mxfp4, 57)
    assert ops.route.check("cpu")
