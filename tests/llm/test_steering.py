"""Biases, penalties and constraints, and the log-probabilities of a prompt."""

import collections

import numpy as np
import pytest

from gpucore.llm import LLM
from support.constraints import Residues, constrained
from support.decoders import assert_its_own, ids_of, log_softmax, plain_device, random_ids


@pytest.fixture(params=["cpu", "discrete"])
def exact(request, tiny):
    """NumPy's definitions, scheduled as on a CPU or as on a GPU."""
    with LLM.load(tiny(types="F32"), plain_device(request.param)) as llm:
        yield llm


def test_each_token_is_the_best_after_biases_and_penalties(exact):
    prompt, bias = random_ids(9), {7: 6.0, 300: 5.5, 11: -100}
    options = {"logit_bias": bias, "presence_penalty": 0.7, "frequency_penalty": 0.4, "ignore_eos": True}
    ids = ids_of(exact.generate(prompt, max_tokens=70, **options))
    for index, logits in enumerate(exact.logits(prompt + ids[:-1])[len(prompt) - 1 :]):
        logits[list(bias)] += list(bias.values())
        for token, count in collections.Counter(ids[:index]).items():
            logits[token] -= 0.7 + 0.4 * count
        assert logits[ids[index]] > logits.max() - 1e-3
    assert 1 < ids.count(7) < 35


def test_a_constraint_holds_in_a_mixed_batch_with_the_models_own_logprobs(tiny, device):
    with LLM.load(tiny(types="F16"), device) as llm:
        prompts = [random_ids(5 + 30 * seed, seed) for seed in range(3)]
        replies = [
            constrained(llm, prompts[0], Residues(), max_tokens=70, temperature=2, top_k=9, logprobs=2),
            llm.generate(prompts[1], max_tokens=40, ignore_eos=True),
            constrained(llm, prompts[2], Residues(), max_tokens=20, logit_bias={4: 100}),
        ]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_its_own(llm, prompt, reply.wait().tokens)
    for reply in replies[::2]:
        assert [token % 7 for token in ids_of(reply.tokens)] == [index % 7 for index in range(len(reply.tokens))]
    assert ids_of(replies[2].tokens)[4::7] == [4, 4, 4]
    assert any(token.alternatives[0][1] > token.logprob for token in replies[0].tokens)


def test_a_constraint_that_fails_ends_only_its_own_sequence(exact):
    failing = constrained(exact, [5, 6], Residues(fails_after=3), max_tokens=9)
    other = exact.generate([7, 8], max_tokens=9, ignore_eos=True)
    with pytest.raises(ValueError, match="no way on"):
        failing.wait()
    assert len(failing.tokens) == 3 and len(other.wait().tokens) == 9


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_prompts_logprobs_are_those_of_its_logits(tiny, device, max_tokens):
    with LLM.load(tiny(types="F16"), device, max_sequences=32) as llm:
        prompt = random_ids(300)
        llm.generate(prompt, max_tokens=1).wait()  # the prefix cache must not skip any
        reply = llm.generate(prompt, max_tokens=max_tokens, prompt_logprobs=True, logprobs=2, ignore_eos=True).wait()
        wanted, scored = log_softmax(llm.logits(prompt))[:-1], reply._sequence.prompt_logprobs
        assert ids_of(scored) == prompt[1:] and len(reply.tokens) == max_tokens and reply.finish_reason == "length"
        np.testing.assert_allclose([each.logprob for each in scored], wanted[np.arange(299), prompt[1:]], atol=0.02)
        np.testing.assert_allclose([each.alternatives[1][1] for each in scored], np.sort(wanted)[:, -2], atol=0.02)
        assert llm.generate([5], max_tokens=max_tokens, prompt_logprobs=True).wait().finish_reason
