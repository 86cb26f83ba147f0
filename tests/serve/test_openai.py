"""OpenAI's own client gets what the library gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # plain completions, in that client

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}


def test_models_are_listed_without_their_paths(client):
    assert [model.id for model in client.models.list()] == ["tiny", "bert", "ranker"]
    assert client.models.retrieve("bert").owned_by == "gpucore"
    with pytest.raises(openai.NotFoundError, match="GPU-E121"):
        client.models.retrieve("owner/other")
    with pytest.raises(openai.NotFoundError, match="serves 'tiny'"):
        client.completions.create(model="bert", prompt="a")


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(client, embedder, encoding):
    texts = ["one", "", "Größe 東京 🙂", "a longer text, with commas"]
    reply, wanted = client.embeddings.create(model="bert", input=texts, **encoding), embedder.embed(texts)
    assert [row.index for row in reply.data] == [0, 1, 2, 3]
    assert np.array_equal(np.float32([row.embedding for row in reply.data]), wanted.vectors)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == wanted.tokens.sum()
    for size in (64, 16):
        rows = client.embeddings.create(model="bert", input=texts, dimensions=size, **encoding).data
        assert np.array_equal(np.float32([row.embedding for row in rows]), embedder.encode(texts, dimensions=size))


def test_a_long_text_is_cut_only_on_request(client, embedder):
    texts = ["short", "word " * 100]
    with pytest.raises(openai.BadRequestError, match="text 1 is over the 48 tokens"):
        client.embeddings.create(model="bert", input=texts)
    reply = client.embeddings.create(model="bert", input=texts, extra_body={"truncate": True})
    assert np.array_equal(np.float32(reply.data[1].embedding), embedder.encode(texts)[1])


def test_a_completion(client, llm):
    reply, wanted = client.completions.create(prompt="Once", **GREEDY), llm.generate("Once", max_tokens=12).wait()
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(wanted.text, "length")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (wanted.prompt_tokens, 12)
    assert (reply.object, reply.usage.total_tokens) == ("text_completion", wanted.prompt_tokens + 12)
    assert client.completions.create(prompt="Once", model="tiny", temperature=0).usage.completion_tokens == 16
    assert client.completions.create(prompt="Once", model="tiny", max_tokens=0).choices[0].finish_reason == "length"


@pytest.mark.parametrize("prompts", [["one", "two"], [[7, 8, 9], [10]]], ids=["texts", "ids"])
def test_each_prompt_gets_n_seeded_samples(client, llm, prompts):
    asked = {"model": "tiny", "prompt": prompts, "n": 2, "seed": 5, "max_tokens": 6}
    wanted = [llm.generate(p, max_tokens=6, temperature=1, seed=seed).wait() for p in prompts for seed in (5, 6)]
    reply, streamed = client.completions.create(**asked), [""] * 4
    for chunk in client.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in reply.choices] == streamed == [each.text for each in wanted]
    assert reply.usage.prompt_tokens == wanted[0].prompt_tokens + wanted[2].prompt_tokens


def test_a_chat_can_go_on_from_its_own_reply(client, llm):
    first = client.chat.completions.create(messages=HELLO, **GREEDY).choices[0].message
    assert (first.role, first.content) == ("assistant", llm.chat(HELLO, max_tokens=12).wait().text)

    parts = {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]}
    asked = {"model": "tiny", "temperature": 0, "max_completion_tokens": 5}
    second = client.chat.completions.create(messages=[parts, *HELLO, first.model_dump(), *HELLO], **asked)
    plain = [
        {"role": "system", "content": "Be\nbrief"},
        *HELLO,
        {"role": "assistant", "content": first.content},
        *HELLO,
    ]
    assert second.choices[0].message.content == llm.chat(plain, max_tokens=5).wait().text


def test_a_streamed_chat_ends_with_its_reason_and_usage(client, llm):
    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=HELLO, stream=True, **usage, **GREEDY)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == llm.chat(HELLO, max_tokens=12).wait().text
    assert [choice.delta.role for choice in choices] == ["assistant", *[None] * (len(choices) - 1)]
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(choices) - 1), "length"]
    assert not choices[0].delta.content and choices[-1].delta.to_dict() == {}
    assert (last.choices, last.usage.completion_tokens, last.id) == ([], 12, chunks[0].id)
    with client.chat.completions.stream(messages=HELLO, model="tiny", stop="e", seed=1) as helper:
        assert helper.get_final_completion().choices[0].finish_reason == "stop"


def test_a_stop_string_never_leaks(client, llm):
    text = llm.generate("Once", max_tokens=12).wait().text
    stop = text[5:9]
    choices = [chunk.choices[0] for chunk in client.completions.create(prompt="Once", stop=stop, stream=True, **GREEDY)]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text.split(stop)[0], "stop")


def test_log_probabilities(client, llm):
    wanted = llm.chat(HELLO, max_tokens=12, logprobs=3).wait().tokens
    listed = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=3, **GREEDY).choices[0].logprobs
    assert [entry.logprob for entry in listed.content] == pytest.approx([token.logprob for token in wanted], abs=1e-3)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in listed.content)

    wanted = llm.generate("Once", max_tokens=12).wait().tokens
    chunks = [
        chunk.choices[0].logprobs
        for chunk in client.completions.create(prompt="Once", logprobs=2, stream=True, **GREEDY)
    ]
    offsets = np.cumsum([0, *(len(token.text) for token in wanted[:-1])]).tolist()
    assert [offset for chunk in chunks for offset in chunk.text_offset] == offsets
    for chunk in chunks:
        assert [top[token] for top, token in zip(chunk.top_logprobs, chunk.tokens, strict=True)] == chunk.token_logprobs


def test_offsets_do_not_move_while_text_is_held_for_a_stop_string(client):
    plain = client.completions.create(prompt="Once", logprobs=0, **GREEDY).choices[0]
    held = client.completions.create(prompt="Once", logprobs=0, stop=plain.text[:-1] + "\0", **GREEDY).choices[0]
    assert (held.text, held.logprobs.text_offset) == (plain.text, plain.logprobs.text_offset)


def test_the_bytes_of_tokens_join_into_the_characters_that_they_split(client, llm):
    options = {"max_tokens": 60, "temperature": 5, "seed": 1}
    ids = [token.id for token in llm.chat(HELLO, **options) if token.id not in llm.tokenizer.end_ids]
    choice = client.chat.completions.create(messages=HELLO, logprobs=True, **GREEDY | options).choices[0]
    spelled = [bytes(entry.bytes) for entry in choice.logprobs.content]
    assert any("\ufffd" in data.decode(errors="replace") for data in spelled)
    assert b"".join(spelled).decode(errors="replace") == llm.tokenizer.decode(ids)


@pytest.mark.parametrize("option", [{"logit_bias": {9: 100}}, {"presence_penalty": -2}, {"frequency_penalty": -2}])
def test_biases_and_penalties_reach_the_model(client, llm, option):
    text = client.completions.create(prompt="Once", **option, **GREEDY).choices[0].text
    assert text == llm.generate("Once", max_tokens=12, **option).text != llm.generate("Once", max_tokens=12).text


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client, llm, max_tokens, stream):
    prompt, asked = "Once upon a time", GREEDY | {"max_tokens": max_tokens, "stream": stream}
    reply = client.completions.create(prompt=prompt, echo=True, logprobs=2, **asked)
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    tokens, scores, tops, offsets = (
        [value for choice in choices for value in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    rest, ids = llm.generate(prompt, max_tokens=max_tokens).wait(), llm.tokenizer.encode(prompt, True)
    ids += [token.id for token in rest.tokens]
    logits = llm.logits(ids)[:-1]
    wanted = logits[range(len(logits)), ids[1:]] - np.logaddexp.reduce(logits, axis=1)
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (prompt + rest.text, "length")
    assert (tokens[0], scores[0], tops[0]) == ("<s>", None, None)
    assert scores[1:] == pytest.approx(wanted.tolist(), abs=2e-3)
    assert [top[token] for top, token in zip(tops[1:], tokens[1:], strict=True)] == pytest.approx(scores[1:])
    count = rest.prompt_tokens
    assert all(prompt.startswith(tokens[at], offsets[at]) for at in range(2, count))
    assert offsets[count:] == [len(prompt) + token.offset for token in rest.tokens]


def test_each_choice_echoes_its_own_prompt(client, llm):
    prompts = [llm.tokenizer.encode(text) for text in ("one", "two")]
    reply = client.completions.create(model="tiny", prompt=prompts, n=2, echo=True, max_tokens=0)
    assert [(choice.text, choice.logprobs) for choice in reply.choices] == [("one", None)] * 2 + [("two", None)] * 2


def test_a_field_is_refused_unless_it_cannot_change_the_answer(client):
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}, "audio": None, "user": "a"}
    idle |= {"metadata": {"a": "b"}, "prompt_cache_key": "k", "service_tier": "flex", "store": True}
    idle |= {"parallel_tool_calls": False, "tools": [], "tool_choice": "auto", "verbosity": "medium"}
    reply = client.chat.completions.create(messages=[HELLO[0] | {"name": "Ann"}], **idle, **GREEDY)
    assert reply.choices == client.chat.completions.create(messages=HELLO, **GREEDY).choices
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(messages=HELLO, web_search_options={}, **GREEDY)
    assert (raised.value.code, raised.value.param) == ("GPU-E112", "web_search_options")


def test_clients_at_once_get_their_own_text(client, llm):
    def chat(messages):
        chunks = client.chat.completions.create(messages=messages, stream=True, **GREEDY)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    chats = [[{"role": "user", "content": f"I am client {number}"}] for number in range(32)]
    wanted = [llm.chat(messages, max_tokens=12).wait().text for messages in chats]
    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(chat, chats)) == wanted
    assert len(set(wanted)) > 8
