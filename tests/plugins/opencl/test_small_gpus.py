"""Ops and workloads within the limits of AMD, Intel and Apple GPUs. `make test-opencl` has the long version."""

import shutil

import attrs
import numpy as np
import pytest

import gpucore
from gpucore import ops
from gpucore.core import dtypes
from gpucore.ops.dispatch.operands import leaves, transform
from gpucore.ops.transformer.prepare import PIECES
from gpucore.search import Index
from support.decoders import assert_its_own, defined_logits, mean_kl, random_ids
from support.encoder_models import cosines, write_model
from support.gguf_models import write_random
from support.oclgrind import complaints
from support.shapes import write_shape
from support.small_gpu import SHARED

needs_oclgrind = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
LIMITS = ["--max-wgsize", "32", "--local-mem-size", str(SHARED)]

# A call for each kernel that is written for a size of block, and for each way to choose one.
CALLS = """
import numpy as np
from gpucore import ops
from gpucore.ops import Example, Norm, Weight
from support.small_gpu import SmallGpu

device, rng = SmallGpu(info, native), np.random.default_rng(0)
x = lambda *shape: rng.standard_normal(shape, np.float32)
weights = (Weight.sample(rng, (40, 32), gpucore.dtypes.q8_0),)
for op, *arguments in [
    (ops.add, x(300), x(300)),
    (ops.sum, x(2100)),
    (ops.argmax, x(2100)),
    (ops.softmax, x(1, 600)),
    (ops.cumsum, x(600)),
    (ops.argsort, x(2, 70)),
    (ops.sort, x(270).astype(np.float16)),
    (ops.matmul, x(17, 3), x(3, 5)),
    (ops.topk, x(1, 260), 257),
    (ops.similarity, x(5, 4), x(70, 4), "dot"),
    (ops.norm, x(1, 1030), Norm.sample(rng, 1030)),
    (ops.linear, x(4, 32), weights),
    (ops.linear, x(25, 32), weights),
]:
    assert (report := op.check(device, [Example(*arguments)])), report
for op in ops.attention, ops.short_conv:
    assert (report := op.check(device, list(op.examples(rng))[-1:])), report
"""

GREEDY = """
import pytest
from support.small_gpu import SmallGpu

device = SmallGpu(info, native)
x, kernel = device.zeros(8), lambda body: gpucore.Kernel("KERNEL void k(float* x) {" + body + "}")
with pytest.raises(gpucore.InvalidArgument, match="block=256 is impossible: this kernel takes 1 to 32 threads"):
    kernel("*x = 1;")(x, grid=1, block=256)
with pytest.raises(gpucore.CompileFailed, match="declares 32768 bytes of shared memory, and opencl:0 has 28672"):
    kernel("__shared__ float s[8192]; s[threadIdx.x] = 1; __syncthreads(); *x = s[1];")(x, threads=2)
with pytest.raises(gpucore.CompileFailed, match="has a double, but this device lacks the feature fp64"):
    kernel("double sum = *x; *x = sum;")(x, threads=1)
"""


@needs_oclgrind
def test_ops_fit_small_blocks_little_shared_memory_and_no_doubles(tmp_path):
    assert not complaints(CALLS, tmp_path, races=False, options=LIMITS)


@needs_oclgrind
def test_a_kernel_that_asks_for_too_much_is_told_the_limit(tmp_path):
    complaints(GREEDY, tmp_path, races=False, options=LIMITS)


def in_pieces(example, experts=0):
    """With each stack cut after every two of its experts, or each matrix at places that differ by type."""

    def cut(record):
        if not isinstance(record, ops.Weight):
            return record
        stored = record.parts[0].stored
        step = 2 * len(stored) // experts if experts else 7 if record.dtype is dtypes.q4_k else 11
        stored = stored if record.dtype.quantized else record.dtype.decode(stored)
        parts = (ops.Typed(stored[top : top + step], record.dtype) for top in range(0, len(stored), step))
        return attrs.evolve(record, layout=PIECES, parts=tuple(parts))

    args, values = transform((example.args, tuple(example.kwargs.values())), lambda leaf: leaf, cut)
    return ops.Example(*args, **dict(zip(example.kwargs, values, strict=True)))


def test_ops_take_weights_in_pieces(opencl):
    rng = np.random.default_rng(0)
    for op, chosen in [(ops.linear, slice(-4, None)), (ops.lookup, slice(-5, -1))]:
        report = op.check(opencl, [in_pieces(each) for each in list(op.examples(rng))[chosen]])
        assert report and not report.having("unsupported"), report
    report = ops.mix_experts.check(
        opencl, [in_pieces(each, each.args[1].count) for each in ops.mix_experts.examples(rng)]
    )
    assert report and not report.having("unsupported"), report


def test_pieces_must_add_up(opencl):
    weight = ops.Weight(PIECES, dtypes.float32, (9, 4), (opencl.zeros((4, 4)),) * 2)
    with pytest.raises(gpucore.ShapeMismatch, match="has 9 rows, but its pieces have 8"):
        ops.lookup(opencl.zeros(1, np.int32), weight)


def with_buffers_of(device, nbytes):
    return type(device)(attrs.evolve(device.info, max_allocation=nbytes), device.native)


def test_a_decoder_has_a_table_a_head_and_a_cache_above_the_largest_allocation(opencl, tmp_path):
    from gpucore.llm import LLM

    path, ids = write_random(tmp_path / "model.gguf", "llama", "F32", vocab_size=2000), random_ids(70)
    with LLM.load(path, with_buffers_of(opencl, 500_000), context=512) as llm:
        assert llm.plan.cache > 500_000
        assert mean_kl(defined_logits(path, ids), llm.logits(ids)) < 1e-4
        assert_its_own(llm, ids, list(llm.generate(ids, max_tokens=3, ignore_eos=True)))


def test_a_context_too_long_for_one_buffer_is_refused_with_one_that_fits(opencl, tmp_path):
    from gpucore.llm import LLM

    path = write_random(tmp_path / "model.gguf", "llama", "Q8_0")
    with pytest.raises(gpucore.OutOfMemory, match=r"in buffers of up to 64 KiB, so a context of 256 would fit"):
        LLM.load(path, with_buffers_of(opencl, 65536), context=512)


def test_a_stack_of_experts_may_be_above_the_largest_allocation(opencl, tmp_path):
    from gpucore.llm import LLM

    sizes = {"block_count": 1, "embedding_length": 64, "vocab_size": 512, "context_length": 128, "expert_count": 40}
    sizes |= {"attention.head_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 96}
    path, ids = write_shape(tmp_path / "model.gguf", "qwen3-30b-a3b", **sizes), random_ids(9)
    with LLM.load(path, with_buffers_of(opencl, 400_000)) as llm:
        experts = llm._engine.scheduler.runner.workspace.model.layers[0].feed_forward.experts
        assert [len(list(leaves(weight.parts))) for weight in experts.weights] == [3, 3, 3]
        assert mean_kl(defined_logits(path, ids), llm.logits(ids)) < 1e-4


def test_an_encoders_table_may_be_above_the_largest_allocation(opencl, tmp_path):
    from gpucore.embedding import Embedder
    from gpucore.embedding.golden import reference

    write_model(tmp_path)
    texts = ["Which device is the fastest?", "zebra quartz jinx", "a"]
    vectors = Embedder.load(tmp_path, with_buffers_of(opencl, 50_000)).encode(texts)
    assert cosines(vectors, reference(tmp_path, texts)).min() > 0.9999


def test_an_index_and_its_scores_may_be_above_the_largest_allocation(opencl):
    vectors = np.random.default_rng(0).standard_normal((5000, 16), np.float32)
    _, ids = Index(vectors, device=with_buffers_of(opencl, 100_000)).search(vectors[::50], k=1)
    assert ids[:, 0].tolist() == list(range(0, 5000, 50))
