"""Chats with tools and reasoning, through the whole engine."""

import json

import attrs
import pytest

pytest.importorskip("llguidance")

from gpucore import InvalidArgument
from gpucore.llm import ChatOptions, Options, ToolCall
from gpucore.llm.chat.prompt import ChatKeywords
from gpucore.llm.options import Keywords
from support.chat_templates import SMALL
from support.replies import ASK

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "The weather in a city", "parameters": CITY},
    },
    {"name": "get_time", "description": "The time of day"},
]


def scripted(llm, prompt, text, **options):
    """The reply of a model that writes `text`, and then ends its turn."""
    ids = iter([*llm.tokenizer.encode(text), llm.tokenizer.eos_id])
    reply = llm.generate(prompt, **options)
    accept = reply._sequence.accept
    reply._sequence.accept = lambda _, logprobs: accept([next(ids)], logprobs)
    return reply


@pytest.fixture
def chat_llm(shared_llm):
    before, shared_llm.tokenizer.chat_template = shared_llm.tokenizer.chat_template, SMALL["hermes"]
    yield shared_llm
    shared_llm.tokenizer.chat_template = before


def prompt_text(llm, messages, **keywords):
    return llm.tokenizer.decode(llm.chat_prompt(messages, **keywords).ids)


def test_tokens_tell_reasoning_text_and_calls_apart(chat_llm):
    calls = [("get_weather", {"city": "Oslo"}), ("get_time", {})]
    written = "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)
    prompt = chat_llm.chat_prompt(ASK, tools=TOOLS[:2])
    reply = scripted(chat_llm, prompt, f"<think>\nHm.\n</think>\n\nOn it.\n{written}")
    tokens = list(reply)
    assert "".join(token.reasoning for token in tokens) == reply.reasoning == "Hm."
    assert "".join(token.text for token in tokens) == reply.text == "On it."
    deltas = [delta for token in tokens for delta in token.tool_calls]
    assert [(delta.index, delta.name) for delta in deltas if delta.id] == [(0, "get_weather"), (1, "get_time")]
    assert len(deltas) > 6 and "".join(delta.arguments for delta in deltas) == '{"city": "Oslo"}{}'
    assert [(call.name, call.arguments) for call in reply.tool_calls] == calls
    assert reply.finish_reason == tokens[-1].finish_reason == "tool_calls"

    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in reply.tool_calls]
    assert f"Hm.\n</think>\n\nOn it.{written}<|im_end|>" in prompt_text(chat_llm, [*ASK, reply.message, *results])


def test_a_call_that_is_cut_short_is_no_call(chat_llm):
    whole = chat_llm.chat(ASK, tools=TOOLS, tool_choice="get_weather", reasoning_effort="none").wait()
    [call] = whole.tool_calls
    assert isinstance(call, ToolCall) and (call.name, list(call.arguments)) == ("get_weather", ["city"])
    count = next(token.index for token in whole.tokens if token.tool_calls) + 3
    cut = chat_llm.chat(ASK, tools=TOOLS, tool_choice="get_weather", reasoning_effort="none", max_tokens=count)
    assert (cut.tool_calls, cut.text, cut.finish_reason) == ([], "", "length")


def test_reasoning_is_kept_apart_only_in_a_chat(chat_llm):
    prompt, text = chat_llm.chat_prompt(ASK), "<think>a STOP</think> b STOP c"
    reply = scripted(chat_llm, prompt, text, stop="STOP")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("a STOP", "b ", "stop")
    assert scripted(chat_llm, prompt.ids, text).text == text
    assert scripted(chat_llm, prompt, "\n <thin air").text == "\n <thin air"


def test_a_final_message_is_continued(chat_llm):
    def continued(content, text):
        prompt = chat_llm.chat_prompt([*ASK, {"role": "assistant", "content": content}], continue_final_message=True)
        assert chat_llm.tokenizer.decode(prompt.ids).endswith(f"assistant:{content}")
        reply = scripted(chat_llm, prompt, text)
        return reply.reasoning, reply.text

    assert continued("It is", " <think>warm") == ("", " <think>warm")
    assert continued("<think>It is", "n't</think>Cold") == ("n't", "Cold")
    with pytest.raises(InvalidArgument, match="whole messages"):
        chat_llm.chat([*ASK, {"role": "assistant", "content": "{"}], continue_final_message=True, json_schema={})


def test_the_effort_reaches_the_template(chat_llm):
    off = prompt_text(chat_llm, ASK, reasoning_effort="none")
    assert off.endswith("</think>\n\n") and "<think>" not in prompt_text(chat_llm, ASK, reasoning_effort="low")
    assert prompt_text(chat_llm, ASK, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == off
    chat_llm.tokenizer.chat_template = SMALL["harmony"]
    levels = [prompt_text(chat_llm, ASK, reasoning_effort=effort).split("<")[1] for effort in ("none", "high")]
    assert levels == ["s>low", "s>high"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, "a tool is like"),
        ({"tools": [{"name": 'a"b'}]}, "letters, digits"),
        ({"tools": TOOLS * 2}, "two tools are named get_weather"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, 'the tool f: .* "object"'),
        ({"tools": [{"name": "f", "parameters": {"properties": 5}}]}, "the tool f"),
        ({"tools": TOOLS, "tool_choice": "get_wether"}, "get_weather"),
        ({"tools": TOOLS, "tool_choice": 5}, "tool_choice is"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": []}}, "not a template variable"),
        ({"template": {}, "chat_template_kwargs": {"a": 1}}, "only one"),
        ({"parallel_tool_calls": "no"}, "True or False"),
        ({"reasoning_effort": "great"}, "one of none"),
        ({"tool_choise": "auto"}, "tool_choice"),
        ({"logit_bias": {512: 1}}, "512 is no token id"),
    ],
)
def test_wrong_keywords(chat_llm, keywords, message):
    with pytest.raises(InvalidArgument, match=message):
        chat_llm.chat(ASK, **keywords)


def test_a_template_without_tools_refuses_them(shared_llm):
    with pytest.raises(InvalidArgument, match="no place for tools"):
        shared_llm.chat(ASK, tools=TOOLS)
    assert shared_llm.chat_prompt(ASK, tools=TOOLS, tool_choice="none") == shared_llm.chat_prompt(ASK, tools=[])


def test_the_typed_keywords_are_the_options():
    assert Keywords.__optional_keys__ == attrs.fields_dict(Options).keys()
    assert ChatKeywords.__optional_keys__ == attrs.fields_dict(ChatOptions).keys()


@pytest.mark.slow
def test_a_real_model_calls_a_tool_and_uses_its_result(granite):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    reply = granite.chat(messages, tools=TOOLS, max_tokens=100)
    [call] = reply.tool_calls
    assert (call.name, call.arguments, reply.text) == ("get_weather", {"city": "Oslo"}, "")
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'}]
    answer = granite.chat(messages, tools=TOOLS, max_tokens=100)
    assert "17" in answer.text and not answer.tool_calls
