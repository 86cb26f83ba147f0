"""The fields of /v1/responses, and the chat messages that its items stand for."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import pydantic
from pydantic import Field

from gpucore.llm.options import MAX_ALTERNATIVES
from gpucore.serve.bodies import ResponseFormat
from gpucore.serve.chat_body import Content, ConversationBody, Function, count_parts, template_role, text_of
from gpucore.serve.fields import Fields, JsonObject, Many, Some, invalid, unsupported

Messages: TypeAlias = list[dict[str, Any]]

_OF_ITEMS = {"type", "id", "status"}  # the type has chosen the class


class MessageItem(Fields):
    ignored: ClassVar = _OF_ITEMS | {"phase"}

    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, messages: Messages) -> None:
        if self.role == "assistant" and (turn := _open_turn(messages)) and not turn["content"]:
            turn["content"] = text_of(self.content)
        else:
            messages.append({"role": template_role(self.role), "content": text_of(self.content)})


class ReasoningItem(Fields):
    ignored: ClassVar = _OF_ITEMS | {"summary"}

    content: Content | None = None

    def add_to(self, messages: Messages) -> None:
        if self.content:
            messages.append({"role": "assistant", "content": "", "reasoning_content": text_of(self.content)})


class CallItem(Function):
    ignored: ClassVar = _OF_ITEMS | Function.ignored

    call_id: str

    def add_to(self, messages: Messages) -> None:
        if not (turn := _open_turn(messages)):
            messages.append(turn := {"role": "assistant", "content": ""})
        turn["content"] = turn["content"] or None  # as a chat's client says that there are only calls
        turn.setdefault("tool_calls", []).append(self.as_call(self.call_id))


class ResultItem(Fields):
    ignored: ClassVar = _OF_ITEMS

    call_id: str
    output: Content
    name: str | None = None

    def add_to(self, messages: Messages) -> None:
        content = text_of(self.output)
        messages.append({"role": "tool", "content": content, "name": self.name, "tool_call_id": self.call_id})


def _open_turn(messages: Messages) -> dict[str, Any] | None:
    """The assistant's reasoning, text and calls are separate items, but one message."""
    return messages[-1] if messages and messages[-1]["role"] == "assistant" else None


def _item_type(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else None
    if not isinstance(kind, str):
        return "message"
    if kind not in ("message", "reasoning", "function_call", "function_call_output"):
        raise unsupported("input", f"items of the type {kind[:80]}", "send messages, reasoning, and calls in full")
    return kind


Item: TypeAlias = Annotated[
    Annotated[MessageItem, pydantic.Tag("message")]
    | Annotated[ReasoningItem, pydantic.Tag("reasoning")]
    | Annotated[CallItem, pydantic.Tag("function_call")]
    | Annotated[ResultItem, pydantic.Tag("function_call_output")],
    pydantic.Discriminator(_item_type),
]


class Reasoning(Fields):
    idle: ClassVar = {"context": "auto", "mode": "standard"}
    ignored: ClassVar = {"summary", "generate_summary"}  # the reasoning comes in full

    effort: str | None = Field(None, max_length=80)


class Text(Fields):
    idle: ClassVar = {"verbosity": "medium"}

    format: ResponseFormat | None = None


class ResponsesBody(ConversationBody):
    idle: ClassVar = ConversationBody.idle | {"background": False, "truncation": "disabled"}
    ignored: ClassVar = ConversationBody.ignored - {"metadata"} | {
        "max_tool_calls"
    }  # a limit on OpenAI's built-in tools
    renamed: ClassVar = {"json_schema": "text", "reasoning_effort": "reasoning"}
    conversation_field = "input"

    input: Some[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Many[str] | None = None  # only log-probabilities are ours to leave out
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    metadata: JsonObject | None = None
    previous_response_id: str | None = None

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any, info: pydantic.ValidationInfo) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else count_parts(given, info)

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.previous_response_id is not None:
            fix = "it stores nothing, so send the earlier input and output as input"
            raise unsupported("previous_response_id", "previous_response_id", fix)
        if self.n != 1:
            raise invalid("n", "a response has one answer, so n must be 1")
        self._adopt("max_tokens", "max_output_tokens", self.max_output_tokens)
        if self.reasoning:
            self._adopt("reasoning_effort", "reasoning", self.reasoning.effort)
        if self.text and self.text.format:
            self._adopt("json_schema", "text", self.text.format.wanted("text"))

    @property
    def alternatives(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return self.top_logprobs if wanted else None

    def conversation(self) -> Messages:
        messages: Messages = []
        for item in self.input:
            item.add_to(messages)
        if not self.instructions:
            return messages
        # Many templates take one system message only.
        system = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "system" else []
        return [{"role": "system", "content": "\n\n".join([self.instructions, *system])}, *messages]
