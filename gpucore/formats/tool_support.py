"""What a chat template does with tools, as found by giving it a made-up conversation."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self, TypeAlias, get_args

import attrs

from gpucore.core.errors import InvalidArgument
from gpucore.formats.messages import Message, ToolCall
from gpucore.formats.syntax import CALLS, ID, Calls

Context: TypeAlias = dict[str, Any]  # a template's variables, with its messages
# Where a template looks for the tools. The second is SmolLM3's, and the third Phi-4-mini's.
Place: TypeAlias = Literal["tools", "xml_tools", "system message"]

_PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}, "required": ["n"]}
_TOOL = {"type": "function", "function": {"name": "offered_tool", "description": "A tool", "parameters": _PARAMETERS}}
_FIRST, _SECOND = ToolCall("a" * 9, "first_call", {"n": 7}), ToolCall("b" * 9, "second_call", {"n": 8})
_QUESTION = {"role": "user", "content": "Hi"}
# Templates disagree on how a message that only calls tools says so. `transformers` gives them the first.
NO_CONTENT: tuple[Message, ...] = {}, {"content": None}, {"content": ""}


def offering(context: Context, place: Place) -> Context:
    """The context, with its `tools` in that place too."""
    tools, messages = context["tools"], context["messages"]
    if place != "system message":
        return {place: tools, **context}
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *messages]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    return context | {"messages": [{"tools": json.dumps(functions, ensure_ascii=False), **messages[0]}, *messages[1:]]}


def in_form(context: Context, form: Message) -> Context:
    """The context, with that form for the messages that have no content."""
    return context | {"messages": [{"role": each["role"], **form, **each} for each in context["messages"]]}


def forms_with_calls(render: Callable[[Context], str]) -> list[Message]:
    """Those of `NO_CONTENT` in which a template writes a made-up call."""

    def writes_calls(form: Message) -> bool:
        return _FIRST.name in _made_up(lambda context: render(in_form(context, form)), "tools", _FIRST)

    return list(filter(writes_calls, NO_CONTENT))


@attrs.frozen
class ToolSupport:
    """What one template does."""

    place: Place | None = None  # None if it never shows tools to the model
    calls: Calls | None = None  # None if its syntax is not one of ours
    writes_calls: bool = False  # those in a message's `tool_calls`
    writes_several: bool = False  # in one message

    @classmethod
    def probe(cls, render: Callable[[Context], str]) -> Self:
        text = partial(_made_up, render)
        place = next((place for place in get_args(Place) if "offered_tool" in text(place)), None)
        if place is None:
            return cls()
        if _FIRST.name not in (called := text(place, _FIRST)):
            prompt = text(place)
            return cls(place, next((calls for calls in CALLS if calls.sign and calls.sign in prompt), None))
        samples = {calls: calls.write([(_FIRST.name, _FIRST.arguments)]).replace(ID, _FIRST.id) for calls in CALLS}
        found = [calls for calls, sample in samples.items() if _unspaced(sample) in _unspaced(called)]
        fullest = max(found, key=lambda calls: len(samples[calls]), default=None)
        return cls(place, fullest, True, _SECOND.name in text(place, _FIRST, _SECOND))


def _made_up(render: Callable[[Context], str], place: Place, *calls: ToolCall) -> str:
    """The text of a question that these calls answer, or "" if the template refuses that."""
    messages: list[Message] = [_QUESTION]
    if calls:
        messages.append({"role": "assistant", "tool_calls": [call.as_dict() for call in calls]})
    context = {"messages": messages, "tools": [_TOOL], "documents": None, "add_generation_prompt": not calls}
    try:
        return render(offering(context, place))
    except InvalidArgument:
        return ""


def _unspaced(text: str) -> str:
    return "".join(text.split())
