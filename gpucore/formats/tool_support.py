"""What a chat template does with tools, as found by giving it a made-up conversation."""

import json
from collections.abc import Callable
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


def offering(context: Context, place: Place) -> Context:
    """The context, with its `tools` in that place too."""
    tools, messages = context["tools"], context["messages"]
    if place != "system message":
        return {place: tools, **context}
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *messages]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    return context | {"messages": [{"tools": json.dumps(functions, ensure_ascii=False), **messages[0]}, *messages[1:]]}


@attrs.frozen
class ToolSupport:
    """What one template does."""

    place: Place | None = None  # None if it never shows tools to the model
    calls: Calls | None = None  # None if its syntax is not one of ours
    writes_calls: bool = False  # those in a message's `tool_calls`
    writes_several: bool = False  # in one message

    @classmethod
    def probe(cls, render: Callable[[Context], str]) -> Self:
        def text(place: Place, *calls: ToolCall) -> str:
            messages: list[Message] = [_QUESTION]
            if calls:
                messages.append({"role": "assistant", "tool_calls": [call.as_dict() for call in calls]})
            context = {"messages": messages, "tools": [_TOOL], "documents": None, "add_generation_prompt": not calls}
            try:
                return render(offering(context, place))
            except InvalidArgument:
                return ""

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


def _unspaced(text: str) -> str:
    return "".join(text.split())
