"""Drafts change how many passes a reply takes, and nothing else."""

import itertools

import numpy as np
import pytest

from gpucore import UnsupportedModel
from gpucore.llm import LLM, lookup, speculation
from support.constraints import Residues, constrained
from support.decoders import ids_of, log_softmax, plain_device, random_ids
from support.shapes import write_shape

SAMPLED = {"temperature": 1.0, "top_k": 3, "seed": 7, "ignore_eos": True}
SMALL = {"types": "F32", "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
PROMPT = random_ids(40)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return {
        "dense": tiny(**SMALL),
        "window": tiny("gemma3", **SMALL, sliding_window=20, num_hidden_layers=2),
        "recurrent": write_shape(tmp_path_factory.mktemp("hybrid") / "model.gguf", "tiny-lfm2"),
        "mtp": write_shape(tmp_path_factory.mktemp("mtp") / "model.gguf", "tiny-qwen3.5-mtp"),
    }


@pytest.fixture(autouse=True)
def usual_costs(monkeypatch):
    """On a GPU, these models are too small for any draft to repay the host's time."""
    for name in "_TENSOR_CORES", "_OTHER_GPU":
        monkeypatch.setattr(speculation, name, speculation._CPU)


@pytest.fixture
def script(monkeypatch):
    """Makes prompt lookup always draft from the given texts, with each token wrong where `wrong` says so."""

    def use(texts, wrong):
        def draft(self, ids, count):
            text = next(text for text in texts if text[:9] == ids[:9])
            return [(text[at] + wrong(at)) % 512 for at in range(len(ids), len(ids) + count)]

        def search(self, ids, end):
            self.chance = 0.9

        monkeypatch.setattr(lookup.PromptLookup, "draft", draft)
        monkeypatch.setattr(lookup.PromptLookup, "_search", search)

    return use


@pytest.fixture
def free_drafts(monkeypatch):
    """A model's drafts seem to cost nothing, even if it is as large as the one that it drafts for."""
    sizes = itertools.cycle([1, 1e-3])
    monkeypatch.setattr(speculation, "_step_bytes", lambda *_: next(sizes))
    monkeypatch.setattr(lookup.PromptLookup, "_search", lambda *_: None)


def assert_same(reply, plain):
    assert [(each.id, each.text) for each in reply.tokens] == [(each.id, each.text) for each in plain.tokens]
    np.testing.assert_allclose(*([each.logprob for each in one.tokens] for one in (reply, plain)), atol=0.02)
    assert reply.finish_reason == plain.finish_reason


WRONG = {"always right": lambda at: 0, "always wrong": lambda at: 1, "mixed": lambda at: at % 7 in (2, 3)}


@pytest.mark.parametrize("drafts", WRONG)
@pytest.mark.parametrize("model", ["dense", "window", "recurrent"])
def test_sampled_frequencies_fit_whatever_the_drafts(models, script, model, drafts):
    with LLM.load(models[model], plain_device(), max_sequences=1) as llm:
        plain = llm.generate(PROMPT, max_tokens=200, speculate=False, **SAMPLED).wait()
        script([PROMPT + ids_of(plain.tokens)], WRONG[drafts])
        reply = llm.generate(PROMPT, max_tokens=200, **SAMPLED).wait()
        ids = ids_of(reply.tokens)
        logits = llm.logits(PROMPT + ids[:-1])[-200:]
    assert_same(reply, plain)
    assert reply.drafted_tokens > 100 and not plain.drafted_tokens
    share = reply.accepted_tokens / reply.drafted_tokens
    assert {"always right": share == 1, "always wrong": share == 0, "mixed": 0.1 < share < 0.9}[drafts]
    expected = np.exp(log_softmax(np.sort(logits)[:, :-4:-1])).sum(0)
    ranks = np.bincount((logits > logits[np.arange(200), ids, None]).sum(1), minlength=3)
    assert ((ranks - expected) ** 2 / expected).sum() < 13.8  # chi-squared, exceeded once in a thousand


@pytest.mark.parametrize("model", ["dense", "recurrent"])
def test_a_batch_with_every_option_gets_the_same_tokens(models, script, device, model):
    prompts = [random_ids(20 + 20 * seed, seed) for seed in range(3)]
    penalised = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logprobs": 2, "logit_bias": {9: 3}}

    def run(llm, **options):
        options |= {"max_tokens": 50, "temperature": 4.0, "top_k": 2, "seed": 1}
        replies = [
            llm.generate(prompts[0], ignore_eos=True, **options),
            llm.generate(prompts[1], ignore_eos=True, **options, **penalised),
            constrained(llm, prompts[2], Residues(), **options),
        ]
        for reply in replies:
            reply.expect("one caller")
        return [reply.wait() for reply in replies]

    with LLM.load(models[model], device) as llm:
        plain = run(llm, speculate=False)
        script([prompt + ids_of(each.tokens) for prompt, each in zip(prompts, plain, strict=True)], WRONG["mixed"])
        for reply, wanted in zip(run(llm), plain, strict=True):
            assert_same(reply, wanted)
            assert 0 < reply.accepted_tokens < reply.drafted_tokens


def test_a_stop_string_within_a_draft_ends_the_reply_there(models, script):
    with LLM.load(models["dense"], plain_device()) as llm:
        whole = llm.generate(PROMPT, max_tokens=40, speculate=False, **SAMPLED).wait()
        options = SAMPLED | {"max_tokens": 40, "stop": "".join(token.text for token in whole.tokens[8:11])}
        plain = llm.generate(PROMPT, speculate=False, **options).wait()
        script([PROMPT + ids_of(whole.tokens)], WRONG["always right"])
        assert_same(reply := llm.generate(PROMPT, **options).wait(), plain)
        assert reply.finish_reason == "stop" and reply.accepted_tokens


def test_the_pages_and_state_of_a_speculated_reply_serve_the_next_turn(models, script):
    with LLM.load(models["recurrent"], plain_device()) as other, LLM.load(models["recurrent"], plain_device()) as llm:
        options = {"max_tokens": 110, "ignore_eos": True, "repetition_penalty": 2}
        text = PROMPT + ids_of(other.generate(PROMPT, speculate=False, **options))
        script([text], WRONG["mixed"])
        assert llm.generate(PROMPT, **options).wait().accepted_tokens
        turn = [model.generate(text[:129], max_tokens=3, speculate=False).wait() for model in (llm, other)]
        assert turn[0].cached_tokens == 128
        assert_same(*turn)


def test_a_reply_that_repeats_itself_is_drafted_and_one_that_does_not_is_left_alone(models, device):
    with LLM.load(models["dense"], device) as llm:
        cycle = constrained(llm, PROMPT, Residues(), max_tokens=200, logit_bias=dict.fromkeys(range(7, 14), 100)).wait()
        fresh = llm.generate(PROMPT * 2, max_tokens=200, temperature=3, seed=1, ignore_eos=True).wait()
    assert ids_of(cycle.tokens) == [7 + index % 7 for index in range(200)] and cycle.accepted_tokens > 140
    assert not fresh.drafted_tokens


@pytest.mark.parametrize(("added", "dropped"), [(1, 1), (5, 0), (0, 5), (3, 20)])
def test_a_copy_resumes_one_token_after_a_change(added, dropped):
    prompt = list(range(100, 200))
    guesser, rest = lookup.PromptLookup(prompt), prompt[30 + dropped :]
    ids = prompt + prompt[:30] + list(range(added)) + rest[:1]
    guesser.follow(ids)
    assert guesser.chance > 0.5 and guesser.draft(ids, 7) == rest[1:8]


def test_the_passes_that_verify_stay_recorded(tiny):
    """Each would keep a sampler's scratch of its own, which for a real vocabulary is more than all its layers need."""
    with LLM.load(tiny(**SMALL, vocab_size=32768), "cpu") as llm:
        reply = llm.generate(PROMPT, max_tokens=99, logit_bias={7: 100}).wait()
        kept = llm._engine.scheduler.runner._kept
        assert reply.accepted_tokens > 80 and any(shape.tokens == 16 and kept[shape].recordings for shape in kept)


def test_kept_replies_do_not_keep_their_indexes(models):
    with LLM.load(models["dense"], plain_device()) as llm:
        replies = [llm.generate(PROMPT, max_tokens=5, ignore_eos=True).wait() for _ in range(3)]
        assert len(llm._engine.scheduler._speculator._lookups) == 1 < len(replies)


def test_the_same_drafts_are_made_however_the_reply_is_read(models):
    options = {"max_tokens": 150, "logit_bias": {7: 30, 8: 28.5}, "temperature": 1, "seed": 2}
    with LLM.load(models["dense"], plain_device("discrete")) as llm:
        whole, streamed = llm.generate(PROMPT, **options).wait(), llm.generate(PROMPT, **options)
        for _ in streamed:
            llm._engine.scheduler.queue.note(streamed._sequence)  # which keeps any step from being queued early
    assert whole.tokens == streamed.tokens and whole.drafted_tokens == streamed.drafted_tokens > 0


@pytest.mark.parametrize("model", ["dense", "window", "recurrent"])
@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_a_model_that_drafts_for_itself_is_always_right(models, free_drafts, model, kind):
    prompts = [random_ids(300), PROMPT]
    with LLM.load(models[model], plain_device(kind), draft=models[model]) as llm:
        for batch in prompts[:1], prompts:
            plain = llm.generate_batch(batch, max_tokens=70, speculate=False, **SAMPLED)
            for reply, wanted in zip(llm.generate_batch(batch, max_tokens=70, **SAMPLED), plain, strict=True):
                assert_same(reply, wanted)
                assert reply.accepted_tokens == reply.drafted_tokens > 30


def test_a_batch_drafts_with_the_mtp_layer_of_a_gguf_file(models, free_drafts):
    prompts = [random_ids(50), PROMPT]
    with LLM.load(models["mtp"], plain_device("discrete")) as llm:
        plain = llm.generate_batch(prompts, max_tokens=30, speculate=False, **SAMPLED)
        for reply, wanted in zip(llm.generate_batch(prompts, max_tokens=30, **SAMPLED), plain, strict=True):
            assert_same(reply, wanted)
            assert reply.drafted_tokens


def test_a_draft_model_that_is_wrong_is_soon_rested(models, tiny, free_drafts, device, used):
    with LLM.load(models["dense"], device, draft=tiny(**SMALL, seed=1)) as llm:
        # No top-k: in so long a reply its last place nearly ties, and a GPU rounds a step and a draft differently.
        options = {"max_tokens": 300, "temperature": 1.0, "seed": 7, "ignore_eos": True}
        reply = llm.generate(PROMPT, **options).wait()
        assert_same(reply, llm.generate(PROMPT, speculate=False, **options).wait())
        assert 0 < reply.drafted_tokens <= 11 * 15  # seven tries at most, and one after each of four rests
        assert used() <= llm.plan.total
        llm.check_residency()
    assert not used()


def test_a_token_that_the_draft_model_lacks_only_stops_the_drafts(models, tiny, free_drafts, monkeypatch):
    monkeypatch.setattr("gpucore.llm.loading._compare_vocabularies", lambda *_: None)  # as if the rest were padding
    with LLM.load(tiny(**SMALL, vocab_size=640), "cpu", draft=models["dense"]) as llm:
        reply = llm.generate([5, 600, 7], max_tokens=9, repetition_penalty=1.1, ignore_eos=True).wait()
        assert reply.completion_tokens == 9 and not reply.drafted_tokens


def test_a_draft_model_with_another_vocabulary_is_refused(models, tiny, device, used):
    with pytest.raises(UnsupportedModel, match="vocabulary"):
        LLM.load(models["dense"], device, draft=tiny("gemma3"))
    assert not used()
