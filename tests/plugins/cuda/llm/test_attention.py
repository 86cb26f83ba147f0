import numpy as np
import pytest

from gpucore import dtypes, ops
from gpucore.ops import PAGE, AttentionExtras, Batch, KVCache, Rope, Temperature
from gpucore.ops.transformer.attention import _example, _in_int8, _wild_example
from gpucore_cuda.llm import attention_plans

SHAPES = [(8, 2, 128), (3, 1, 64), (4, 1, 256), (12, 1, 128)]
FAMILIES = {
    "llama": ((8, 2, 128), {"interleaved": True}),
    "qwen35": ((12, 2, 256), {"normed": True, "turned": 64, "extras": AttentionExtras(gated=True)}),
    "gpt-oss": ((16, 2, 64), {"extras": AttentionExtras(sinks=np.linspace(-3, 9, 16, dtype=np.float32))}),
    "gemma4": ((16, 2, 512), {"normed": True, "extras": AttentionExtras(parts="qk", v_norm_epsilon=0.1)}),
    "gemma4-shared": ((4, 1, 256), {"normed": True, "extras": AttentionExtras(parts="q")}),
    "phi3": ((3, 3, 96), {"turned": 72, "magnitude": 1.2, "extras": AttentionExtras(temperature=Temperature(0.3, 99))}),
}


@pytest.fixture
def full_card(monkeypatch):
    """Plans prefill as if there were queries enough to fill the card, which NumPy would take long to check."""
    monkeypatch.setattr(attention_plans, "_blocks", lambda work, warps: 1000)


def test_the_ops_own_examples(card, passes):
    passes(ops.attention, card)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_long_sequences_are_split_and_merged(card, passes, shape):
    rng = np.random.default_rng(0)
    cases = [([9000], 0), ([3, 2047, -1, 383, 384], 0), ([3000], 1000)]
    passes(ops.attention, card, [_example(rng, shape, cached, window=window) for cached, window in cases])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_short_sequence(card, passes, shape):
    rng = np.random.default_rng(2)
    cases = [(0, 0), (75, 0), (128, 0), (255, 0), (256, 0), (700, 100)]
    passes(ops.attention, card, [_example(rng, shape, [cached], window=window) for cached, window in cases])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prompts_of_several_tiles(card, passes, shape):
    rng = np.random.default_rng(1)
    passes(ops.attention, card, [_example(rng, shape, [0, 333], [400, 130], window=window) for window in (0, 150)])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_decodes(card, passes, family):
    rng, (shape, options) = np.random.default_rng(4), FAMILIES[family]
    cases = [([0], 0), ([79], 0), ([2500], 0), ([900], 128), ([3, 700, -1, 384], 0), ([15] * 40, 0)]
    examples = [_example(rng, shape, cached, window=window, **options) for cached, window in cases]
    passes(ops.attention, card, examples)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draft_is_verified_in_one_launch(card, passes, monkeypatch, family):
    monkeypatch.setattr(attention_plans, "_MOST_PAGES_READ", {4: 1000, 8: 1000})
    rng, (shape, options) = np.random.default_rng(8), FAMILIES[family]
    cases = [([2558], [4], 0), ([14], [8], 0), ([0, 1000, 190], [3, 0, 2], 0), ([1020], [5], 128), ([126], [3], 0)]
    examples = [_example(rng, shape, old, new, window=window, padding=0, **options) for old, new, window in cases]
    passes(ops.attention, card, examples)


def test_a_short_pass_with_wild_positions_and_starts(card, passes):
    rng, scattered = np.random.default_rng(9), [3, 70, -1, 9, 128, 127, 2, 65]
    all_starts = [-9, 4, 1, 6, 1 << 30], [2, -7, 99, 3, 5], [1, 1, 0, 3, 7], [0, 0, 0, 0, 0]
    passes(ops.attention, card, [_wild_example(rng, scattered, starts) for starts in all_starts])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_few_tokens_at_depth_split_their_keys(card, passes, family):
    rng, (shape, options) = np.random.default_rng(5), FAMILIES[family]
    cases = [([2558], [9], 0), ([0, 1000, 190], [3, 0, 5], 0), ([1020], [30], 300)]
    examples = [_example(rng, shape, cached, new, window=window, **options) for cached, new, window in cases]
    passes(ops.attention, card, examples)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_that_fill_the_card(card, passes, full_card, family):
    rng, (shape, options) = np.random.default_rng(6), FAMILIES[family]
    passes(ops.attention, card, [_example(rng, shape, [0, 633], [270, 70], window=w, **options) for w in (0, 150)])


@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma4", "phi3"])
def test_every_kernel_at_sizes_that_suit_a_sanitizer(card, passes, request, family):
    rng, (shape, options) = np.random.default_rng(11), FAMILIES[family]
    calls = [([70], None), ([300], None), ([190], [4]), ([130], [9])]
    passes(ops.attention, card, [_example(rng, shape, *call, padding=0, **options) for call in calls])
    request.getfixturevalue("full_card")
    passes(ops.attention, card, [_example(rng, shape, [560], [33], **options)])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_an_int8_cache(card, passes, request, family):
    rng, (shape, options) = np.random.default_rng(12), FAMILIES[family]

    def check(*calls):
        examples = (_example(rng, shape, old, new, window=window, padding=0, **options) for old, new, window in calls)
        passes(ops.attention, card, [_in_int8(rng, example) for example in examples])

    check(([0], None, 0), ([95], None, 0), ([2500], None, 0), ([900], None, 128), ([3, 700, -1, 384], None, 0))
    check(([1022], [4], 0), ([0, 600, 190], [3, 0, 2], 100), ([1020], [30], 300))
    request.getfixturevalue("full_card")
    check(([0, 633], [70, 70], 0), ([0, 633], [70, 70], 150))


@pytest.mark.parametrize("family", ["llama", "gemma4", "phi3"])
def test_every_int8_kernel_at_sizes_that_suit_a_sanitizer(card, passes, request, family):
    rng, (shape, options) = np.random.default_rng(13), FAMILIES[family]
    calls = [([70], None), ([600], None), ([190], [4]), ([130], [9])]
    passes(ops.attention, card, [_in_int8(rng, _example(rng, shape, *call, padding=0, **options)) for call in calls])
    request.getfixturevalue("full_card")
    passes(ops.attention, card, [_in_int8(rng, _example(rng, shape, [560], [33], **options))])


def test_many_short_prompts(card, passes):
    rng = np.random.default_rng(10)
    passes(ops.attention, card, [_example(rng, (3, 1, 64), *rng.integers(0, 30, (2, 70)).tolist())])


@pytest.mark.parametrize("tokens", [4, 12])
def test_a_split_tokens_result_does_not_depend_on_the_others_in_its_pass(card, tokens):
    rng = np.random.default_rng(7)
    cache = KVCache(*(card.asarray(rng.standard_normal((40, 1, PAGE, 64)).astype(np.float16)) for _ in range(2)))
    queries, tables = card.asarray(rng.standard_normal((tokens, 64), np.float32)), card.asarray(np.int32([range(40)]))

    def first_result(*positions):
        batch = Batch(card.asarray(np.resize(np.int32(positions), tokens)), tables, card.asarray(np.int32([0, 4])))
        options = {"scale": 0.125, "window": 1000, "extras": AttentionExtras(parts="q")}
        return ops.attention(queries, cache, batch, None, **options).numpy()[0]

    np.testing.assert_array_equal(first_result(1500, -1, -1, -1), first_result(1500, 7, 2559, 1501))


def test_steps_back_to_back_in_a_graph_see_each_others_keys(card):
    rng = np.random.default_rng(3)
    rope, tables = Rope(card.asarray(np.ones(32, np.float32))), card.zeros((1, 1), np.int32)
    batches = [Batch(card.asarray(np.int32([position])), tables) for position in range(PAGE)]
    qkv = card.asarray(rng.standard_normal((PAGE, 1, 3 * 64), np.float32))

    def decode(after_each):
        cache = KVCache(*(card.zeros((1, 1, PAGE, 64), dtypes.float16) for _ in range(2)))
        out = card.empty((PAGE, 1, 64))
        for step, batch in enumerate(batches):
            ops.attention(qkv[step], cache, batch, rope, scale=0.125, out=out[step])
            after_each()
        return out

    wanted = decode(card.synchronize).numpy()
    with card.record() as graph:
        got = decode(lambda: None)
    graph.replay()
    np.testing.assert_array_equal(got.numpy(), wanted)
