"""The encoder's tuned kernels, at the sizes where their tiles end unevenly."""

from pathlib import Path

import numpy as np
import pytest

from gpucore import Kernel, dtypes, ops
from gpucore.ops.dispatch.launching import sample
from gpucore.ops.transformer.encoder_attention import example, spans_of

HALF = dtypes.float16


def assert_tuned_kernels_pass(report):
    assert report, report
    assert any("gpucore_cuda.encoder" in outcome.implementation for outcome in report.having("passed")), report


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(1, 384, 384), (17, 3072, 96), (64, 160, 1056), (129, 96, 224), (700, 768, 384), (9000, 64, 1152), (70, 312, 312)],
)
def test_linear(cuda, tokens, inputs, outputs):
    rng = np.random.default_rng(0)
    x, weights = sample(rng, (tokens, inputs), HALF), (ops.Weight.sample(rng, (outputs, inputs), dtypes.float32, HALF),)
    bias, residual = sample(rng, (outputs,)), sample(rng, (tokens, outputs), HALF)
    endings = [
        {"bias": bias, "residual": residual, "post_norm": ops.Norm.sample(rng, outputs, centered=True)},
        {"activation": "gelu"} if tokens < 1000 else {"activation": "relu", "bias": bias},
    ]
    if tokens == 17:
        endings += [{"activation": "silu", "residual": residual, "post_norm": ops.Norm.sample(rng, outputs)}]
    assert_tuned_kernels_pass(ops.linear.check(cuda, [ops.Example(x, weights, **ending) for ending in endings]))


@pytest.mark.parametrize(("size", "reach"), [(32, None), (64, 128), (128, None)])
def test_attention(cuda, size, reach):
    rng, counts = np.random.default_rng(0), [1] * 20 + [512, 31, 32, 33, 2, 5, 97]
    qkv = (2 * rng.standard_normal((sum(counts), 3 * 2 * size))).astype(np.float16)
    call = ops.Example(qkv, spans_of(counts).repeat(counts, 0), 2, reach and sample(rng, (2, 2 * reach + 1)))
    assert_tuned_kernels_pass(ops.encoder_attention.check(cuda, [call]))


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(3, 768, 1152), (70, 160, 96), (700, 128, 1120), (90, 72, 40)]
)
def test_gating_and_a_norm_before(card, tokens, inputs, outputs):
    rng = np.random.default_rng(0)
    x, norm = sample(rng, (tokens, inputs), HALF), ops.Norm.sample(rng, inputs, centered=True)
    weights = tuple(ops.Weight.sample(rng, (outputs, inputs), HALF, HALF) for _ in range(2))
    endings = [{"activation": "gelu"}, {"activation": "silu", "bias": sample(rng, (2 * outputs,))}]
    examples = [ops.Example(x, weights, gated=True, **ending) for ending in endings]
    assert_tuned_kernels_pass(ops.linear.check(card, [*examples, ops.Example(x, weights[:1], norm=norm)]))
    assert_tuned_kernels_pass(ops.norm.check(card, [ops.Example(x, norm)]))


@pytest.mark.parametrize(
    ("shape", "dtype", "mask"),
    [
        ((2, 2, 64), HALF, {}),
        ((2, 2, 64), HALF, {"window": 65}),
        ((3, 3, 32), HALF, {"window": 2}),
        ((4, 2, 128), dtypes.float32, {"causal": True}),
        ((3, 1, 256), dtypes.float32, {}),
        ((3, 1, 256), dtypes.float32, {"window": 257}),
    ],
    ids=str,
)
def test_attention_with_rope(card, shape, dtype, mask):
    """Short texts give larger values than long ones, and so larger errors. They are checked apart."""
    for counts in [1] * 20 + [63, 64, 65, 2, 5, 129], [300, 270]:
        rng, size = np.random.default_rng(0), shape[2]
        norms = {"q_norm": ops.Norm.sample(rng, size), "k_norm": ops.Norm.sample(rng, size)} if size > 64 else {}
        call = example(rng, counts, shape, dtype, rope=ops.Rope.sample(size), **norms, **mask)
        assert_tuned_kernels_pass(ops.encoder_attention.check(card, [call]))


@pytest.mark.parametrize("gated", [False, True])
def test_the_compiler_lets_hoppers_products_overlap(monkeypatch, tmp_path, gated):
    """A small change to the source can make it wait for each, which costs a quarter of the speed and nothing else."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from gpucore_cuda import toolchain

    logs, fetch = [], toolchain._fetch
    monkeypatch.setattr(toolchain, "_fetch", lambda program, _: logs.append(fetch(program, "ProgramLog")) or b"binary")
    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(tmp_path))
    source = Path(toolchain.__file__).parent / "encoder" / "many_rows.cu"
    Kernel.from_file(source, constants={"ACTIVATION": "GELU", "GATED": gated}, options=["-Xptxas=-v"]).program.build(
        toolchain.Nvrtc("sm_90")
    )
    assert b"many_rows" in logs[0]
    assert b"serialized" not in logs[0]
