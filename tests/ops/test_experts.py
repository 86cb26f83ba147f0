"""What the ops' own examples cannot show about `route`, `mix_experts` and `moe`."""

import attrs
import numpy as np
import pytest

import gpucore
from gpucore import DtypeMismatch, InvalidArgument, ShapeMismatch, dtypes, ops
from gpucore.core import quants
from gpucore.ops.dispatch.operands import transform


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def on(device, record):
    def upload(leaf):
        if isinstance(leaf, ops.Typed):
            return device.asarray(leaf.dtype.decode(leaf.stored), leaf.dtype)
        return device.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

    return transform(record, upload, lambda each: each.placed() if isinstance(each, ops.Weight) else each)


def mixture(rng):
    experts = ops.Experts.sample_clamped(rng, 8, 96, 160, dtypes.mxfp4)
    return ops.Router.sample(rng, 8, 96, 3, norm=experts.norm), experts


@pytest.mark.parametrize("tokens", [4, 90])
def test_a_token_gets_the_same_bits_in_any_company_and_from_a_recording(device, rng, tokens):
    arguments, x = on(device, mixture(rng)), device.empty((tokens, 96))
    given = rng.standard_normal(x.shape, np.float32)
    wanted = ops.moe(device.asarray(given), *arguments).numpy()[2]
    with device.record() as graph:
        ops.moe(x, *arguments, out=x)
    for others in (rng.standard_normal(x.shape), np.tile(given[2], (tokens, 1)), np.full(x.shape, np.nan)):
        others[2] = given[2]
        x.write(others.astype(np.float32))
        graph.replay()
        np.testing.assert_array_equal(x.numpy()[2], wanted)


def test_no_tokens(device, rng):
    assert ops.moe(device.empty((0, 96)), *on(device, mixture(rng))).numpy().shape == (0, 96)


def check(device, rng, tokens, top_k, experts):
    x = rng.standard_normal((tokens, experts.gate.shape[1]), np.float32)
    ids = rng.integers(0, experts.count, (tokens, top_k), np.int32)
    report = ops.mix_experts.check(device, [ops.Example(x, experts, ids, rng.random(ids.shape, np.float32))])
    assert report, report


def test_hundreds_of_experts_and_an_expert_with_thousands_of_tokens(device, rng):
    check(device, rng, 100, 4, ops.Experts.sample(rng, 300, 32, 32, dtypes.q8_0))
    check(device, rng, 2100, 1, ops.Experts.sample(rng, 1, 96, 32, dtypes.float32))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*quants.QUANTIZED, dtypes.float32, dtypes.float16, dtypes.bfloat16], ids=str)
def test_every_type(device, rng, dtype):
    for tokens in (1, 50):
        check(device, rng, tokens, 2, ops.Experts.sample(rng, 3, 256, 256, dtype))


def test_a_gate_and_an_up_projection_of_different_types(device, rng):
    experts = ops.Experts.sample(rng, 3, 64, 32, dtypes.q8_0)
    check(device, rng, 9, 2, attrs.evolve(experts, up=ops.Weight.sample(rng, (96, 64), dtypes.float32)))


@pytest.mark.slow
def test_experts_that_lie_past_4_gib(device, rng):
    """The gate and the up projection share one stack."""
    count, width, inner = 1025, 1024, 1024
    if device.memory().available < 14 << 30:
        pytest.skip("needs 14 GiB")
    ids, stack = np.array([[512, 1024], [0, 1024]], np.int32), device.zeros((count * inner, width))
    matrices = {expert: rng.normal(0, width**-0.5, (inner, width)).astype(np.float32) for expert in (0, 512, 1024)}
    for expert, values in matrices.items():
        stack[expert * inner : (expert + 1) * inner].write(values)
    weight, x = ops.prepare(stack), rng.standard_normal((2, width), np.float32)
    experts = ops.Experts(weight, weight, weight, count, "relu")
    got = ops.mix_experts(device.asarray(x), experts, device.asarray(ids), device.asarray(np.ones((2, 2), np.float32)))
    wanted = [
        sum(matrices[e] @ np.maximum(matrices[e] @ row, 0) ** 2 for e in two) for row, two in zip(x, ids, strict=True)
    ]
    np.testing.assert_allclose(got.numpy(), wanted, atol=1e-2)


@pytest.mark.parametrize(
    ("router", "experts", "error", "message"),
    [
        ({"top_k": 9}, {}, InvalidArgument, "from 1 to its 8 experts"),
        ({"scoring": "softmax"}, {}, InvalidArgument, "softmax_of_all"),
        ({"weight": np.zeros((7, 96), np.float32)}, {}, ShapeMismatch, "among 7 experts, but there are 8"),
        ({"weight": np.zeros((8, 96), np.float16)}, {}, DtypeMismatch, "router.weight is float16"),
        ({}, {"count": 4}, ShapeMismatch, r"experts.gate has shape \[1280, 96\]"),
        ({}, {"up_bias": np.zeros(160, np.float32)}, ShapeMismatch, "experts.up_bias"),
        ({}, {"activation": "swiglu"}, InvalidArgument, "clamped_swiglu"),
        ({}, {"norm": ops.Norm(np.ones(96, np.float32), centered=True)}, InvalidArgument, "RMS"),
    ],
)
def test_bad_arguments_are_named(rng, router, experts, error, message):
    cpu, records = gpucore.pick("cpu"), mixture(rng)
    changed = attrs.evolve(records[0], **router), attrs.evolve(records[1], **experts)
    with pytest.raises(error, match=message):
        ops.moe(cpu.empty((2, 96)), *on(cpu, changed))
