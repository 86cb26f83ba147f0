import numpy as np
import pytest

import gpucore
from gpucore import ops
from gpucore.ops.transformer.attention import _example
from gpucore_cpu.native import usable_forms, use_form

# The conformance suite runs every example in the best form. Beside dot products, forms differ only in their lanes.
NARROWER = {form.lanes: form for form in usable_forms() if form.lanes < usable_forms()[0].lanes}


def assert_tuned_and_right(op, examples):
    report = op.check(gpucore.pick("cpu"), examples)
    assert report, report
    assert sum(each.implementation.startswith("gpucore_cpu") for each in report.having("passed")) == len(examples)


@pytest.mark.parametrize("lanes", NARROWER)
def test_narrower_registers_agree(lanes):
    rng = np.random.default_rng(0)
    with use_form(NARROWER[lanes]):
        calls = [([130, -1, 3], None), ([0, 70], [75, 9])]
        assert_tuned_and_right(ops.attention, [_example(rng, (3, 1, 48), *call, window=70) for call in calls])
        assert_tuned_and_right(ops.encoder_attention, [list(ops.encoder_attention.examples(rng))[3]])


@pytest.mark.parametrize("window", [0, 1, 64, 65, 100, 1 << 30])
def test_windows_at_the_edges_of_pages_and_tiles(window):
    rng = np.random.default_rng(window)
    calls = [([127, 128, 300], None), ([60, 0, 129], [140, 1, 11])]
    assert_tuned_and_right(ops.attention, [_example(rng, (3, 1, 64), *call, window=window) for call in calls])


def test_a_few_tokens_at_depth_take_narrow_tiles():
    rng, extras = np.random.default_rng(0), ops.AttentionExtras(sinks=np.float32([4, -1, 2]))
    calls = [([190], [2]), ([0, 63, 5, 700], [1, 7, 0, 2])]
    assert_tuned_and_right(ops.attention, [_example(rng, (3, 1, 64), *call, extras=extras) for call in calls])


def test_rope_holds_at_far_positions():
    assert_tuned_and_right(ops.attention, [_example(np.random.default_rng(0), (3, 1, 64), [130_000], window=2)])


@pytest.mark.parametrize("starts", [None, [0, 1, 9999], [-50, 7, -3]])
def test_a_wrong_batch_touches_nothing_outside_the_cache(starts):
    cpu = gpucore.pick("cpu")
    memory = cpu.zeros((2, 4, 1, ops.PAGE, 64), "float16")
    cache = ops.KVCache(memory[0][1:3], memory[1][1:3])
    positions, tables = cpu.asarray([5, 70], "int32"), cpu.asarray([[-1, 0], [1 << 30, 2]], "int32")
    batch = ops.Batch(positions, tables, starts and cpu.asarray(starts, "int32"))
    ops.attention(cpu.asarray(np.ones((2, 320), np.float32)), cache, batch, ops.Rope(cpu.zeros(32)), scale=1.0)
    assert not memory.numpy()[:, [0, 3]].any()
