import numpy as np
import pytest

from gpucore import ops
from gpucore.ops.dispatch.launching import WILD
from gpucore.ops.transformer.convolution import example_pass, example_passes
from gpucore.ops.transformer.delta_net import example
from gpucore_cuda.llm.support import kernel
from gpucore_cuda.toolchain import Nvrtc


def prompts():
    """Sequences that begin and end within chunks, with snapshots, padding, and starts that name nothing."""
    saved = {3: 7, 63: 4, 64: 5, 100: 6, 199: 2, 200: 0, 270: 3}
    targets = [saved.get(token, -1) for token in range(280)]
    yield example_pass([2, 0, -1], targets, [1, 200, 201, 275], {65: -1, 128: WILD[1], 273: -1, 274: -1})
    yield example_pass([2, WILD[0], 1, 1], targets, [WILD[2], 200, 7, 265, WILD[1]], {0: WILD[2]})


def batches():
    """So many sequences that no head is split, and a draft of several rounds."""
    yield example_pass([0, -1] * 18 + [2], [-1] * 35 + [1, 2])
    yield example_pass([0] * 17 + [2], [-1] * 134 + [1, 2], [*range(0, 128, 8), 130, 131, 136])
    yield example_pass([2, -1], [1, 3, -1, 4, 5, -1, 6, 7, 2, 0], [0, 9, 9], {9: -1})


def examples(sizes, tiled):
    rng = np.random.default_rng(0)
    return [
        example(rng, sizes, batch, slots, tiled=tiled) for batch, slots in (*example_passes(), *batches(), *prompts())
    ]


@pytest.mark.parametrize("op", [ops.delta_net, ops.short_conv], ids=lambda op: op.name)
def test_the_examples(card, passes, op):
    passes(op, card)


@pytest.mark.parametrize(("key_heads", "heads", "tiled"), [(2, 2, False), (2, 4, True), (2, 6, False)])
def test_groups_of_heads(card, passes, key_heads, heads, tiled):
    passes(ops.delta_net, card, examples(ops.DeltaHeads(key_heads, 128, heads, 128), tiled))


@pytest.mark.parametrize("target", ["sm_90", "sm_120"])
def test_a_step_in_clusters_compiles_with_no_system_call(target):
    """The file's own variant is for every card, and so has no clusters."""
    sizes = {"KEY_HEADS": 16, "KEY_SIZE": 128, "HEADS": 32, "VALUE_SIZE": 128, "TILED": True, "TAPS": 4}
    plan = {"CLUSTERED": True, "SPLITS": 4, "ROUND": 4}
    step = kernel("delta_step.cu", "delta_step").specialize(**sizes, **plan)
    assert b"__cuda_syscall" not in step.program.build(Nvrtc(target))
