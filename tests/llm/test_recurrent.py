"""Models with recurrent state: snapshots for prefix reuse, preemption, and the memory plan."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucore.llm import LLM, runner
from support.decoders import assert_its_own, ids_of, plain_device, random_ids
from support.shapes import write_shape

SAMPLED = {"temperature": 1.5, "ignore_eos": True}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_shape(tmp_path_factory.mktemp("hybrid") / "model.gguf", "tiny-lfm2")


def assert_exact(llm, prompt, tokens):
    """A short convolution forgets within a few tokens, so a wrong state would hide in a mean."""
    ids = prompt + ids_of(tokens)
    logits = llm.logits(ids[:-1])[len(prompt) - 1 :].astype(float)
    wanted = logits[np.arange(len(tokens)), ids_of(tokens)] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose([token.logprob for token in tokens], wanted, atol=0.02)


def test_the_next_turn_resumes_near_the_end_of_the_last(hybrid, device):
    with LLM.load(hybrid, device) as llm:
        prompt = random_ids(150)
        reply = llm.generate(prompt, max_tokens=200, **SAMPLED).wait()
        turns = [[*prompt, *ids_of(reply.tokens), 5, 6], [*prompt[:-3], 7], [*prompt, *ids_of(reply.tokens)][:321]]
        later = [llm.generate(turn, max_tokens=3, **SAMPLED).wait() for turn in turns]
        assert [each.cached_tokens for each in later] == [320, 128, 320]
        for ids, each in zip([prompt, *turns], [reply, *later], strict=True):
            assert_exact(llm, ids, each.tokens)


def test_a_prompt_of_one_token_keeps_its_state_from_step_to_step(hybrid, device):
    with LLM.load(hybrid, device) as llm:
        assert_exact(llm, [5], llm.generate([5], max_tokens=5, **SAMPLED).wait().tokens)


def test_a_prefix_that_prompts_share_gets_a_snapshot(hybrid):
    with LLM.load(hybrid, "cpu") as llm:
        prompts = [random_ids(129) + random_ids(100, seed) for seed in (1, 2, 3)]
        replies = [llm.generate(prompt, max_tokens=2, **SAMPLED).wait() for prompt in prompts]
        assert [reply.cached_tokens for reply in replies] == [0, 0, 128]
        assert_exact(llm, prompts[2], replies[2].tokens)


def test_a_long_reply_leaves_other_snapshots_alone(hybrid):
    with LLM.load(hybrid, "cpu", max_sequences=1) as llm:
        llm.generate(first := random_ids(100), max_tokens=1).wait()
        llm.generate([5], max_tokens=500, **SAMPLED).wait()
        assert llm.generate(first, max_tokens=1).wait().cached_tokens == 64


@pytest.mark.parametrize("options", [{}, {"seed": 3, "temperature": 1}])
def test_text_repeats_whatever_the_cache_holds(hybrid, device, options):
    with LLM.load(hybrid, device) as llm:
        replies = [list(llm.generate(random_ids(300), max_tokens=70, ignore_eos=True, **options)) for _ in range(3)]
    assert replies[0] == replies[1] == replies[2]


def test_a_batch_larger_than_the_cache_is_preempted_and_resumed(hybrid, device):
    with LLM.load(hybrid, device, context=256, cache_tokens=384) as llm:
        prompts = [random_ids(40 + 9 * seed, seed) for seed in range(5)]
        for prompt, reply in zip(prompts, llm.generate_batch(prompts, max_tokens=120, **SAMPLED), strict=True):
            assert_its_own(llm, prompt, reply.tokens)


def test_a_pass_that_is_abandoned_halfway_leaves_no_wrong_state(hybrid, monkeypatch):
    monkeypatch.setattr(runner, "PIECE_SECONDS", 0)
    for pieces in range(1, 9):
        with LLM.load(hybrid, plain_device()) as llm:
            prompt = random_ids(llm.plan.pass_tokens + 1 + 1)
            kept, dropped = llm.generate(prompt, max_tokens=2, **SAMPLED), llm.generate(random_ids(200, 1))
            for each in kept, dropped:
                each.expect("one caller")
            for _ in range(pieces):
                kept.advance()
            dropped.close()
            assert_exact(llm, prompt, kept.wait().tokens)


def test_the_plan_counts_the_state_and_has_fewer_sequences_on_a_small_device(hybrid, device, used):
    with LLM.load(hybrid, device) as llm:
        roomy, before = llm.plan, used()
        assert roomy.state_slots > roomy.max_sequences == 64
        assert roomy.weights + roomy.cache <= before < roomy.total
        llm.check_residency()
    device.set_budget(device.memory().used + roomy.weights + roomy.scratch // 4)
    with LLM.load(hybrid, device) as llm:
        assert llm.plan.max_sequences < 64 and len(llm.generate_batch([[5]] * 70, max_tokens=2)) == 70


STEMS = [random_ids(400, seed) for seed in range(2)]
REQUEST = st.tuples(st.sampled_from(STEMS), st.sampled_from([2, 63, 65, 129, 257, 400]), st.sampled_from([None, 1]))


@settings(max_examples=10)
@given(st.sampled_from(["cpu", "discrete"]), st.lists(st.tuples(REQUEST, st.integers(0, 5)), min_size=3, max_size=12))
def test_any_order_of_requests_gives_each_its_own_tokens(hybrid, kind, requests):
    with LLM.load(hybrid, plain_device(kind), max_sequences=2, cache_tokens=1024) as llm:
        started = []
        for (stem, length, seed), taken in requests:
            started.append((stem[:length], llm.generate(stem[:length], max_tokens=12, seed=seed, **SAMPLED)))
            list(itertools.islice(started[-1][1], taken))
        for prompt, generation in [(prompt, generation.wait()) for prompt, generation in started]:
            assert_exact(llm, prompt, generation.tokens)
