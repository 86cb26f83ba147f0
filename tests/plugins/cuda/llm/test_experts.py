import attrs
import numpy as np
import pytest

from gpucore import dtypes, ops
from gpucore.ops import Example, Experts, Norm, Projection, Router, SharedExpert, Weight

q4, q6, q8 = dtypes.q4_k, dtypes.q6_k, dtypes.q8_0


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def shared_expert(rng, width, inner, up, down, activation="silu", after=None, gate=None):
    pair = tuple(Weight.sample(rng, (inner, width), up) for _ in range(2))
    first = Projection(pair, Norm.sample(rng, width), activation=activation, gated=True)
    return SharedExpert(first, Projection((Weight.sample(rng, (width, inner), down),), branch_norm=after), gate)


def qwen3_5(rng):
    width, norm = 512, Norm.sample(rng, 512)
    shared = shared_expert(rng, width, 256, q8, q8, gate=Router.sample(rng, 1, width, 1).weight)
    return Router.sample(rng, 70, width, 8, norm=norm), Experts.sample(rng, 70, width, 256, q4, q6, norm=norm), shared


def with_codebooks(rng):
    width, norm = 512, Norm.sample(rng, 512)
    experts = Experts.sample(rng, 16, width, 256, dtypes.iq2_xs, dtypes.iq3_s, norm=norm)
    return (
        Router.sample(rng, 16, width, 4, norm=norm),
        experts,
        shared_expert(rng, width, 256, dtypes.iq1_s, dtypes.iq2_s),
    )


def gpt_oss(rng):
    experts = Experts.sample_clamped(rng, 8, 2880, 352, dtypes.mxfp4)
    return Router.sample(rng, 8, 2880, 2, norm=experts.norm, bias=normal(rng, 8)), experts


def gemma4(rng):
    width, norms = 768, [Norm.sample(rng, 768) for _ in range(5)]
    router = Router.sample(rng, 32, width, 5, norm=norms[0], scales=rng.uniform(0.5, 1.5, 32).astype(np.float32))
    experts = Experts.sample(rng, 32, width, 160, q4, q8, activation="gelu_tanh", norm=norms[1])
    return router, experts, shared_expert(rng, width, 2112, q4, dtypes.q5_0, "gelu_tanh", norms[2]), *norms[3:]


@pytest.mark.parametrize("family", [qwen3_5, with_codebooks, gpt_oss, gemma4], ids=lambda family: family.__name__)
def test_a_layer_for_a_token_a_few_a_batch_and_a_prompt(card, passes, family):
    rng = np.random.default_rng(1)
    router, *rest = family(rng)
    width = router.weight.shape[1]
    passes(ops.moe, card, [Example(normal(rng, tokens, width), router, *rest) for tokens in (1, 2, 12, 300)])


def test_more_rows_than_a_block_has_threads(card, passes):
    rng = np.random.default_rng(2)
    width, norm = 64, Norm.sample(rng, 64)
    tall = Experts.sample(rng, 2, width, 96 * 1024, q8, norm=norm)
    wide = Experts.sample(rng, 2, 8192, 32, q8, norm=Norm.sample(rng, 8192))
    for experts in (tall, wide):
        width = experts.gate.shape[1]
        passes(
            ops.moe, card, [Example(normal(rng, 1, width), Router.sample(rng, 2, width, 1, norm=experts.norm), experts)]
        )


def test_groups_of_every_size_and_a_gate_of_another_type(card, passes):
    rng = np.random.default_rng(3)
    sizes = [0, 1, 31, 32, 33, 64, 65, 128, 129, 300]
    ids = rng.permutation(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)).reshape(-1, 3)
    experts = Experts.sample(rng, len(sizes), 256, 200, q4, dtypes.float16)
    unlike = attrs.evolve(experts, up=Weight.sample(rng, experts.up.shape, q6))
    x, scores = normal(rng, len(ids), 256), rng.uniform(0.1, 1, ids.shape).astype(np.float32)
    passes(ops.mix_experts, card, [Example(x, each, ids, scores) for each in (experts, unlike)])


@pytest.mark.parametrize(("tokens", "count"), [(1, 512), (7, 129), (40, 256), (300, 128), (1000, 250)])
def test_routers_are_as_accurate_as_float32(card, passes, tokens, count):
    rng = np.random.default_rng(tokens)
    router = Router.sample(rng, count, 2880, 10, norm=Norm.sample(rng, 2880), bias=normal(rng, count))
    passes(ops.route, card, [Example(normal(rng, tokens, 2880), router)])


def test_a_token_gets_the_same_bits_whatever_shares_its_pass(card):
    rng = np.random.default_rng(4)

    def weight(*shape):
        return ops.prepare(card.asarray(normal(rng, *shape), dtypes.float16))

    norm = Norm(card.asarray(normal(rng, 128)), epsilon=1e-6)
    router = Router(card.asarray(normal(rng, 6, 128)), 2, norm)
    experts = Experts(weight(6 * 64, 128), weight(6 * 64, 128), weight(6 * 128, 64), 6, norm=norm)
    x = normal(rng, 400, 128)
    crowded = np.concatenate([x[:50], np.tile(x[399], (350, 1))])
    first, second = (ops.moe(card.asarray(each), router, experts).numpy() for each in (x, crowded))
    np.testing.assert_array_equal(first[:50], second[:50])
