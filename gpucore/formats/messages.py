"""The messages of a conversation: checking them, and giving their tool calls the form that a template needs."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from gpucore.core.errors import InvalidArgument
from gpucore.formats.encoder import check_text
from gpucore.formats.syntax import ID_LENGTH

Message: TypeAlias = Mapping[str, Any]

_TEXT_PARTS = "text", "input_text", "output_text"
_REASONING = "reasoning_content", "thinking", "reasoning"  # one field, as different clients name it


@attrs.frozen
class ToolCall:
    """A call that the model asks for. Answer it with `{"role": "tool", "tool_call_id": call.id, "content": ...}`."""

    id: str
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """As it stands in a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def checked_messages(messages: Sequence[Message]) -> list[Message]:
    """The messages without their fields of None, each with its content as one string unless it only calls tools."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgument('messages must be a list such as [{"role": "user", "content": "Hi"}]')
    checked: list[Message] = []
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or not role.isidentifier():
            raise InvalidArgument(f'message {index} must be a mapping with a "role", one word such as "user"')
        fields = {name: value for name, value in message.items() if value is not None}
        if isinstance(parts := fields.get("content"), list | tuple):
            if not all(map(_is_text, parts)):
                raise InvalidArgument(f"message {index} has a part that is not text")
            fields["content"] = "\n".join(part["text"] for part in parts)
        if calls := fields.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                raise InvalidArgument(f"the tool_calls of message {index} must be a list")
            fields["tool_calls"] = [_checked_call(call, index) for call in calls]
        if "content" in fields or not calls:
            check_text(fields.get("content"), f"the content of message {index}")
        if given := [fields[name] for name in _REASONING if name in fields]:
            check_text(given[0], f"the reasoning of message {index}")
            fields = {"thinking": given[0], **fields, "reasoning_content": given[0]}
        checked.append(fields)
    return checked


def with_one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """A message with several calls becomes a message for each, followed by that call's result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        answers: dict[int, list[Message]] = {}
        for place, result in enumerate(results):  # one without a known id answers the call in its own place
            place = places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))
            answers.setdefault(place, []).append(result)
        for place, call in enumerate(calls):
            yield {**({"role": message["role"]} if place else message), "tool_calls": [call]}
            yield from answers.get(place, ())


def with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse an id of any other length than their own."""
    if "tool_call_id" in message:
        return {**message, "tool_call_id": _short_id(message["tool_call_id"])}
    if "tool_calls" in message:
        return {**message, "tool_calls": [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]}
    return message


def with_preamble_as_reasoning(message: Message) -> Message:
    """gpt-oss's template has one place for whatever came before a call, and refuses two texts for it."""
    if not all(map(message.get, ("tool_calls", "content", "thinking"))):
        return message
    return {**message, "content": "", "thinking": f"{message['thinking']}\n\n{message['content']}"}


def _short_id(given: object) -> str:
    if isinstance(given, str) and len(given) == ID_LENGTH:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]


def _checked_call(call: object, index: int) -> dict[str, Any]:
    """In OpenAI's form, with the arguments as a mapping."""
    call = call.as_dict() if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InvalidArgument(
            f'a call in message {index} must be like {{"function": {{"name": ..., "arguments": ...}}}}'
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"the arguments of a call in message {index} are not JSON: {error}") from None
    if not (isinstance(arguments, Mapping) and all(isinstance(key, str) for key in arguments)):
        raise InvalidArgument(f"the arguments of a call in message {index} must be a JSON object")
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)
