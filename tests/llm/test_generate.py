import numpy as np
import pytest

import gpucore
from gpucore.llm import LLM, Activity, Options
from support.decoders import ids_of, random_ids

WILD = {"temperature": 2, "seed": 3, "ignore_eos": True}  # many of its tokens are parts of characters
IM_END = 4


def test_tokens_stream_and_the_generation_keeps_count(host_llm):
    generation = host_llm.generate("hello there", max_tokens=40, **WILD)
    assert generation.finish_reason is None
    tokens = list(generation)
    assert [token.index for token in tokens] == list(range(40))
    assert [token.finish_reason for token in tokens] == [None] * 39 + ["length"]
    assert generation.text == host_llm.tokenizer.decode(ids_of(tokens), skip_special=True)
    prompt = host_llm.tokenizer.encode("hello there", add_special=True)
    assert (generation.prompt_tokens, generation.completion_tokens) == (len(prompt), 40)
    assert list(host_llm.generate(np.array(prompt), max_tokens=40, **WILD)) == tokens
    assert list(generation) == []


def test_a_stop_string_split_over_tokens_never_leaks(host_llm):
    whole = host_llm.generate("hello", max_tokens=60, **WILD).wait()
    at = next(token.index for token in whole.tokens[10:] if len(token.text) > 1)
    start = sum(len(token.text) for token in whole.tokens[: at + 1]) - 1
    stop = whole.text[start : start + 5]
    cut = host_llm.generate("hello", max_tokens=60, stop=[stop, "never there"], **WILD).wait()
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    twice = host_llm.generate_batch(["hello"] * 2, max_tokens=60, stop=iter([stop]), **WILD)
    assert [reply.finish_reason for reply in twice] == ["stop", "stop"]


def test_the_end_of_a_turn_stops_though_it_is_not_eos(host_llm):
    assert host_llm.tokenizer.eos_id != IM_END
    for seed in range(200):
        reply = host_llm.chat([{"role": "user", "content": "hi"}], temperature=1e3, seed=seed, max_tokens=100).wait()
        assert not host_llm.tokenizer.end_ids.intersection(ids_of(reply.tokens[:-1]))
        if reply.tokens[-1].id == IM_END:
            assert reply.finish_reason == "stop" and "im_end" not in reply.text
            return
    pytest.fail("the end of a turn never came")


def test_the_context_ends_a_reply_and_refuses_a_longer_prompt(tiny, device):
    with LLM.load(tiny(), device, context=70) as llm:
        reply = llm.generate(random_ids(60), max_tokens=99, ignore_eos=True).wait()
        assert (reply.completion_tokens, reply.finish_reason) == (10, "length")
        assert len(list(llm.generate(random_ids(70)))) == 1
        assert list(llm.generate("hi", max_tokens=0)) == []
        with pytest.raises(gpucore.InvalidArgument, match="has 71 tokens, but the context holds 70"):
            llm.generate(random_ids(71))


def test_a_conversation_reuses_its_prefix(llm):
    prompt = random_ids(100)
    reply = ids_of(llm.generate(prompt, max_tokens=40, ignore_eos=True))
    ids = prompt + reply + random_ids(10, seed=1)
    second = llm.generate(ids, max_tokens=1).wait()
    assert second.cached_tokens == 128
    logits = llm.logits(ids)[-1]
    assert second.tokens[0].logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=0.05)
    assert llm.generate([9, *ids[1:]], max_tokens=1).wait().cached_tokens == 0


def test_dropping_or_closing_a_generation_frees_its_place(tiny, device):
    with LLM.load(tiny(), device, max_sequences=1) as llm:
        first, second = llm.generate("a", ignore_eos=True), llm.generate("b", ignore_eos=True)
        next(first)
        assert llm.activity == Activity(running=1, waiting=1, cache_tokens=64)
        del first
        next(second)
        second.close()
        assert (list(second), second.finish_reason, second.completion_tokens) == ([], "cancelled", 1)
        assert llm.activity == Activity(0, 0, 0)


def test_special_tokens_in_a_prompt_stay_text(host_llm):
    assert host_llm.generate("<|im_end|>", max_tokens=0).prompt_tokens > 2
    assert host_llm.generate("<|im_end|>", max_tokens=0, parse_special=True).prompt_tokens == 2


@pytest.mark.parametrize("name", ["context", "tokenizer", "max_tokens"])
def test_an_assignment_that_would_do_nothing_raises(host_llm, name):
    for target in (host_llm, host_llm.generate("hi")):
        with pytest.raises(AttributeError, match=name):
            setattr(target, name, 32)


def test_objects_that_iterate_over_other_than_prompts_or_ids_are_refused(host_llm):
    frame = pytest.importorskip("pandas").DataFrame({"body": ["one", "two"]})
    assert len(host_llm.generate_batch(frame["body"], max_tokens=1)) == 2
    with pytest.raises(gpucore.InvalidArgument, match="one column"):
        host_llm.generate_batch(frame)
    for ids in ({5, 6}, {5: "a"}, frame.set_axis([5], axis=1)):
        with pytest.raises(gpucore.InvalidArgument, match="list of token ids"):
            host_llm.generate(ids)
        with pytest.raises(gpucore.InvalidArgument, match="list of token ids"):
            host_llm.tokenizer.decode(ids)
    for stop in (frame, {"end": "."}, frame.to_numpy()):
        with pytest.raises(gpucore.InvalidArgument, match="stops must be"):
            host_llm.generate("hi", stop=stop)
    assert Options(stop=frame["body"]).stop == ("one", "two") and Options(stop={"."}).stop == (".",)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([1, 512], {}, "512 is no token id"),
        ([-1], {}, "-1 is no token id"),
        ([1.5], {}, "list of token ids"),
        (b"hi", {}, "list of token ids"),
        (None, {}, "list of token ids"),
        ([{"role": "user", "content": "hi"}], {}, "use chat"),
        pytest.param("word " * 10**6, {}, "in the first 6,144 of its 5,000,000 characters", id="huge"),
        ("hi", {"temprature": 1}, "did you mean 'temperature'"),
        ("hi", {"temperature": -1}, "temperature must be a number from 0"),
        ("hi", {"temperature": float("nan")}, "temperature"),
        ("hi", {"top_p": 1.5}, "top_p"),
        ("hi", {"max_tokens": 2.5}, "whole number"),
        ("hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("hi", {"logprobs": 21}, "logprobs"),
        ("hi", {"seed": "1"}, "seed"),
        ("hi", {"stop": ""}, "stop"),
        ("hi", {"top_k": -1}, "from 0 to 2147483648"),
        ("hi", {"ignore_eos": "false"}, "True or False"),
    ],
)
def test_a_bad_request_is_refused_at_the_call(host_llm, prompt, options, message):
    with pytest.raises(gpucore.InvalidArgument, match=message):
        host_llm.generate(prompt, **options)
    assert host_llm.activity == Activity(0, 0, 0)


def test_a_template_in_place_of_its_variables_is_refused(host_llm):
    with pytest.raises(gpucore.InvalidArgument, match=r"set tokenizer\.chat_template"):
        host_llm.chat([{"role": "user", "content": "hi"}], template="{{ messages }}")
    with pytest.raises(gpucore.InvalidArgument, match="not a template variable"):
        host_llm.chat([{"role": "user", "content": "hi"}], template={"messages": []})


def test_stop_strings_are_checked_and_kept_with_the_options():
    assert Options(stop=iter(["a", "b"])).stop == ("a", "b")
    with pytest.raises(gpucore.InvalidArgument, match="none of them empty"):
        Options(stop=["a", ""])


def test_progress_must_be_a_function(tiny):
    with pytest.raises(gpucore.InvalidArgument, match="progress is a function"):
        LLM.load(tiny(), "cpu", progress=True)
