"""Tools, schemas and reasoning in /v1/chat/completions, through OpenAI's own client."""

import json
import re
from typing import Literal

import pydantic
import pytest

from gpucore.llm import LLM
from support.serving import ask

openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.usefixtures("template"), pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "Hello"}]
ASKED = {"model": "tiny", "messages": HELLO, "seed": 1}
CALLS = "".join(
    f'<tool_call>\n{{"name": "go", "arguments": {{"city": "{city}"}}}}\n</tool_call>\n' for city in ("Oslo", "Rome")
)


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


TOOLS = [openai.pydantic_function_tool(Trip, name=name, description="") for name in ("go", "stay")]


@pytest.fixture(scope="module")
def llm(gguf_path):
    with LLM.load(gguf_path, "cpu", context=1024) as llm:  # the tools alone take 500 of its tokens
        yield llm


@pytest.fixture(params=["whole", "streamed"])
def complete(client, request):
    def complete(**asked):
        if request.param == "whole":
            return client.chat.completions.parse(**ASKED | asked)
        with client.chat.completions.stream(**ASKED | asked, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    return complete


def prompt_of(server, **body):
    tokens = ask(server.port, "/tokenize", body)[1]["tokens"]
    return ask(server.port, "/detokenize", {"tokens": tokens})[1]["content"]


def test_each_choice_fits_the_schema(complete):
    choices = complete(response_format=Trip, n=3).choices
    assert [(type(choice.message.parsed), choice.finish_reason) for choice in choices] == [(Trip, "stop")] * 3


def test_json_mode_and_regular_expressions(client, llm):
    closing = dict.fromkeys(llm.tokenizer.encode("a}")[-1:], 100)
    reply = client.chat.completions.create(**ASKED, response_format={"type": "json_object"}, logit_bias=closing)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    digits = {"extra_body": {"regex": r"[0-9]{3}-[ab]"}}
    assert re.fullmatch(r"\d{3}-[ab]", client.chat.completions.create(**ASKED, **digits).choices[0].message.content)
    assert re.fullmatch(r"\d{3}-[ab]", client.completions.create(model="tiny", prompt="a", **digits).choices[0].text)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "stay"}}}, {"stay"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"go", "stay"}),
    ],
)
def test_a_call_can_be_forced(complete, choice, names):
    [reply] = complete(tools=TOOLS, **choice).choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert call.function.name in names and isinstance(call.function.parsed_arguments, Trip)


def test_reasoning_text_and_calls_come_apart_and_can_be_sent_back(complete, says, server):
    says(f"<think>\nTwo places.\n</think>\n\nOff we go.\n{CALLS}")
    reply = complete(tools=TOOLS)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two places.", "Off we go.")
    assert [call.function.parsed_arguments.city for call in message.tool_calls] == ["Oslo", "Rome"]
    assert len({call.id for call in message.tool_calls}) == 2
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens / 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in message.tool_calls]
    prompt = prompt_of(server, messages=[*HELLO, message.model_dump(), *results])
    assert f"<think>\nTwo places.\n</think>\n\nOff we go.{CALLS.strip()}" in prompt and prompt.count("tool:Done") == 2


def test_only_the_first_piece_of_a_call_names_it(client, says):
    says(CALLS)
    first, *chunks, last = (
        each.choices[0] for each in client.chat.completions.create(**ASKED, tools=TOOLS, stream=True)
    )
    pieces = [piece for chunk in chunks for piece in chunk.delta.tool_calls]
    assert [(piece.index, piece.function.name) for piece in pieces if piece.id] == [(0, "go"), (1, "go")]
    assert sum(piece.function.name is not None for piece in pieces) == 2
    assert (first.delta.role, last.delta.to_dict(), last.finish_reason) == ("assistant", {}, "tool_calls")


def test_a_call_that_is_cut_short_says_so(client, llm, says):
    says(CALLS)
    limit = len(llm.tokenizer.encode(CALLS.partition("Oslo")[0]))
    [reply] = client.chat.completions.create(**ASKED, tools=TOOLS, max_tokens=limit).choices
    assert reply.finish_reason == "length" and '{"city": "Oslo'.startswith(
        reply.message.tool_calls[0].function.arguments
    )


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({}, "Sure<|im_end|><|im_start|>assistant:"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant:Sure"),
        ({"add_generation_prompt": False}, "Sure<|im_end|>"),
        ({"reasoning_effort": "none"}, "</think>\n\n"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
    ],
)
def test_fields_that_shape_the_prompt(server, llm, fields, end):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Sure"}], **fields}
    assert prompt_of(server, **body).replace("> ", ">").endswith(end)
    reply = ask(server.port, "/v1/chat/completions", body | {"max_tokens": 0})[1]
    assert reply["usage"]["prompt_tokens"] == ask(server.port, "/tokenize", body)[1]["count"]
