"""/v1/responses, through OpenAI's own client."""

import itertools
from typing import Literal

import pydantic
import pytest

import gpucore
from gpucore.llm import LLM
from gpucore.llm.runner import Runner
from support.serving import ask, connect, events, send

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.usefixtures("template")

ASKED = {"model": "tiny", "input": "Hello", "temperature": 0}
CALL = '<tool_call>\n{"name": "go", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
EVERYTHING = f"<think>\nTwice.\n</think>\n\nOff we go.\n{CALL}{CALL}"


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


TOOLS = [{"type": "function", "name": "go", "parameters": Trip.model_json_schema(), "strict": True}]


@pytest.fixture(params=["whole", "streamed"])
def respond(client, request):
    def respond(**asked):
        if request.param == "whole":
            return client.responses.parse(**ASKED | asked)
        with client.responses.stream(**ASKED | asked) as stream:
            return list(stream)[-1].response

    return respond


def test_a_response_is_the_chats_reply(respond, llm):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    wanted = llm.chat(messages, max_tokens=9).wait()
    response = respond(instructions="Be brief", max_output_tokens=9, store=True, metadata={"a": "b"})
    assert (response.output_text, response.metadata) == (wanted.text, {"a": "b"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (wanted.prompt_tokens, 9)


def test_text_fits_its_format(respond):
    response = respond(text_format=Trip)
    assert isinstance(response.output_parsed, Trip) and response.status == "completed"


def test_a_call_can_be_forced(respond):
    [call] = respond(tools=TOOLS, tool_choice={"type": "function", "name": "go"}).output
    assert (call.type, call.name) == ("function_call", "go") and Trip.model_validate_json(call.arguments)


def test_log_probabilities_are_those_of_the_text(respond, says):
    says("<think>\nHm.\n</think>Yes, 東京")
    [part] = respond(top_logprobs=2).output[-1].content
    assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == part.text == "Yes, 東京"
    assert all(len(entry.top_logprobs) == 2 for entry in part.logprobs)


def test_output_sent_back_as_input_is_one_message(respond, says, monkeypatch):
    def chat_prompt(self, messages, **keywords):
        seen.append([{name: value for name, value in each.items() if value is not None} for each in messages])
        return real(self, messages, **keywords)

    says(EVERYTHING)
    output = respond(tools=TOOLS).output
    reasoning, message, *calls = output
    assert (reasoning.content[0].text, message.content[0].text, len(calls)) == ("Twice.", "Off we go.", 2)

    seen, real = [], LLM.chat_prompt
    monkeypatch.setattr(LLM, "chat_prompt", chat_prompt)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in calls]
    start = [{"role": "developer", "content": "B"}, {"role": "user", "content": [{"type": "input_text", "text": "C"}]}]
    respond(instructions="A", input=[*start, *output, *results], max_output_tokens=1)
    function = {"name": "go", "arguments": '{"city": "Oslo"}'}
    made = [{"id": call.call_id, "type": "function", "function": function} for call in calls]
    assert seen == [
        [
            {"role": "system", "content": "A\n\nB"},
            {"role": "user", "content": "C"},
            {"role": "assistant", "content": "Off we go.", "reasoning_content": "Twice.", "tool_calls": made},
            *({"role": "tool", "content": "Done", "tool_call_id": call.call_id} for call in calls),
        ]
    ]


def test_events_come_in_order_and_fit_the_clients_types(server, says):
    says(EVERYTHING)
    with connect(server.port) as connection:
        send(connection, "/v1/responses", ASKED | {"tools": TOOLS, "stream": True})
        lines = connection.getresponse().readlines()
    sent = list(events(lines))
    kinds = [event["type"] for event in sent]
    assert [line.split()[1].decode() for line in lines if line.startswith(b"event: ")] == kinds
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(sent)

    def item(name, parts):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if parts else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = item("reasoning_text", True) + item("output_text", True) + 2 * item("function_call_arguments", False)
    wanted = [f"response.{kind}" for kind in ("created", "in_progress", *items, "completed")]
    assert [kind for kind, _ in itertools.groupby(kinds)] == wanted
    assert sent[-1]["response"]["output"] == [each["item"] for each in sent if each["type"].endswith("item.done")]
    joined = "".join(event["delta"] for event in sent if "delta" in event)
    assert joined == "Twice.Off we go." + 2 * '{"city": "Oslo"}'


def test_a_response_with_no_text_still_has_its_message(server):
    [message] = ask(server.port, "/v1/responses", ASKED | {"max_output_tokens": 0})[1]["output"]
    assert (message["status"], message["content"][0]["text"]) == ("incomplete", "")


def test_a_fault_in_a_stream_is_raised(client, monkeypatch):
    def fail(*_, **__):
        raise gpucore.OutOfMemory("full")

    monkeypatch.setattr(Runner, "step", fail)
    stream = client.responses.create(**ASKED, stream=True)
    assert next(stream).type == "response.created"
    with pytest.raises(openai.APIError, match="GPU-E104"):
        list(stream)
