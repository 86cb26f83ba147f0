"""Sliding-window layers keep only their window."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucore.llm import LLM
from support.decoders import allowed_kl, assert_its_own, ids_of, log_softmax, mean_kl, plain_device, random_ids

GEMMA = {"family": "gemma3", "types": "F16", "sliding_window": 100, "max_position_embeddings": 32768}
SAMPLED = {"temperature": 1.5, "ignore_eos": True}


def test_a_long_context_takes_a_fraction_of_the_memory(tiny, device, used):
    with LLM.load(tiny(**GEMMA), device, context=32768, cache_tokens=32768) as llm:
        every_layer_whole = 32768 * 4 * 7 * 256
        assert llm.plan.cache < every_layer_whole / 3 and used() < llm.plan.total


def test_the_results_are_those_of_a_whole_cache(tiny, device):
    prompt = random_ids(900 if device.info.kind == "cpu" else 5000)
    with LLM.load(tiny(**GEMMA), device, max_sequences=1) as small:
        assert small.plan.window_tokens < len(prompt)
        reply, logits = small.generate(prompt, max_tokens=140, **SAMPLED).wait(), small.logits(prompt)
    with LLM.load(tiny(**GEMMA), device, cache_tokens=6000, max_sequences=64) as whole:
        assert not whole.plan.window
        assert mean_kl(whole.logits(prompt), logits) < allowed_kl(device, "F16")
        assert_its_own(whole, prompt, reply.tokens)


def test_a_prefix_is_reused_while_its_last_window_is_there(tiny):
    with LLM.load(tiny(**GEMMA), "cpu", max_sequences=1) as llm:

        def cached(ids):
            reply = llm.generate(ids, max_tokens=3, **SAMPLED).wait()
            wanted.append((ids, reply.tokens))
            return reply.cached_tokens

        prompt, wanted = random_ids(1500), []
        assert [cached(prompt), cached([*prompt, 5]), cached([*prompt[:1300], 5])] == [0, 1472, 1280]
        assert [cached([*prompt[:300], 5]), cached([*prompt[:300], 6])] == [0, 256]
        assert [cached(random_ids(1000, seed=1)), cached(prompt), cached(prompt)] == [0, 0, 1472]
        for ids, tokens in wanted:
            assert_its_own(llm, ids, tokens)


def test_greedy_text_repeats_once_the_window_is_gone(tiny):
    with LLM.load(tiny(**GEMMA), "cpu", max_sequences=1) as llm:
        prompt = random_ids(700)
        prompt += ids_of(llm.generate(prompt, max_tokens=90, ignore_eos=True)) + random_ids(9)
        first = list(llm.generate(prompt, max_tokens=9, ignore_eos=True))
        llm.generate(random_ids(1000, seed=1), max_tokens=1).wait()
        again = llm.generate(prompt, max_tokens=9, ignore_eos=True).wait()
        assert again.tokens == first and not again.cached_tokens


STEMS = [random_ids(700, seed) for seed in range(2)]
REQUEST = st.tuples(st.sampled_from(STEMS), st.sampled_from([2, 127, 190, 256, 450, 700]), st.sampled_from([None, 1]))


@pytest.fixture(scope="module")
def narrow(tiny):
    return tiny(
        "gemma3",
        "F32",
        sliding_window=70,
        max_position_embeddings=1024,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        head_dim=16,
    )


@settings(max_examples=15)
@given(st.lists(st.tuples(REQUEST, st.integers(0, 5)), min_size=3, max_size=7))
def test_any_order_of_requests_gives_each_its_own_tokens(narrow, requests):
    with (
        LLM.load(narrow, plain_device(), max_sequences=2) as llm,
        LLM.load(narrow, plain_device(), context=768, cache_tokens=768) as whole,
    ):
        assert llm.plan.window and not whole.plan.window
        started = []
        for (stem, length, seed), taken in requests:
            started.append((stem[:length], llm.generate(stem[:length], max_tokens=6, seed=seed, **SAMPLED)))
            list(itertools.islice(started[-1][1], taken))
        for prompt, generation in started:
            ids = ids_of(generation.wait().tokens)
            wanted = log_softmax(whole.logits(prompt + ids[:-1])[-6:])[np.arange(6), ids]
            np.testing.assert_allclose([token.logprob for token in generation.tokens], wanted, atol=2e-3)
