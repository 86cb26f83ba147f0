import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.core import quants
from gpucore_cpu.native import read_streams
from gpucore_cpu.native.reading_list import LENGTH, READING_LIST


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


def sampled_experts(rng, *types, width=96, inner=160):
    """Five of them, whose rows do not fill whole panels."""
    cpu = gpucore.pick("cpu")
    shapes = (5 * inner, width), (5 * inner, width), (5 * width, inner)
    values = (
        quants.random_blocks(dtype, shape, rng, 0.1) if dtype.quantized else rng.normal(0, 0.1, shape)
        for dtype, shape in zip(types, shapes, strict=True)
    )
    return ops.Experts(*(ops.prepare(cpu.asarray(each, dtype)) for each, dtype in zip(values, types, strict=True)), 5)


@pytest.mark.parametrize(("up", "size"), [(dtypes.q8_0, 160), (dtypes.float32, 160), (dtypes.float32, 75)])
def test_a_lone_token_gets_the_bits_that_it_does_in_a_batch(up, size):
    cpu, rng = gpucore.pick("cpu"), np.random.default_rng(1)
    experts = sampled_experts(rng, dtypes.q8_0, up, dtypes.float32, inner=size)
    x, scores = cpu.asarray(rng.standard_normal((4, 96), np.float32)), cpu.asarray(rng.random((4, 3), np.float32))
    ids = cpu.asarray(np.int32([[4, 0, 2], [1, 1, 3], [-1, 2, 9], [7, 7, 7]]))
    together = ops.mix_experts(x, experts, ids, scores).numpy()
    for row in range(4):
        alone = ops.mix_experts(x[row : row + 1], experts, ids[row : row + 1], scores[row : row + 1])
        np.testing.assert_array_equal(alone.numpy()[0], together[row])


def test_a_hint_lists_each_experts_matrices_in_turn():
    experts = sampled_experts(np.random.default_rng(2), *3 * [dtypes.q8_0])
    ops.prefetch_experts(experts, gpucore.pick("cpu").asarray(np.int32([[3, 1]])))
    runs = READING_LIST[LENGTH + 1 :].reshape(-1, 3)[: READING_LIST[LENGTH]]
    wanted = [(weight, expert) for expert in (3, 1) for weight in experts.weights]
    for (start, panels, panel_bytes), (weight, expert) in zip(runs, wanted, strict=True):
        assert (start, panels * panel_bytes) == (
            weight.parts[0].address + expert * weight.nbytes // 5,
            weight.nbytes // 5,
        )


def test_a_hint_of_wild_ids_or_of_weights_since_freed_does_no_harm():
    rng = np.random.default_rng(3)
    for ids in rng.integers(-(2**31), 2**31, (1, 100), np.int32), np.int32([[0, 4]]), np.zeros((1, 0), np.int32):
        ops.prefetch_experts(sampled_experts(rng, *3 * [dtypes.q8_0]), gpucore.pick("cpu").asarray(ids))
        gpucore.pick("cpu").release_cached()
        check_against_linear(dtypes.q8_0, 1)


@pytest.mark.parametrize("processor", ["sapphirerapids", "znver5"])
def test_either_order_of_prefetching_gives_the_same(monkeypatch, request, processor):
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: processor)
    request.addfinalizer(read_streams.cache_clear)
    read_streams.cache_clear()
    check_against_linear(dtypes.q8_0, 1)
    assert read_streams() == (4 if processor == "sapphirerapids" else 1)
