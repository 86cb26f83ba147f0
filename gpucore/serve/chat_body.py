"""The fields of a request that holds a conversation, and those of /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import pydantic
from pydantic import Field

from gpucore.llm.options import MAX_ALTERNATIVES
from gpucore.serve.bodies import GenerationBody
from gpucore.serve.fields import Fields, JsonObject, Many, Some, check_count, invalid, length, unsupported


class Part(Fields):
    ignored: ClassVar = {"annotations", "cache_control", "logprobs", "parsed", "prompt_cache_breakpoint"}

    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content: TypeAlias = Annotated[Many[Part], pydantic.BeforeValidator(_as_parts)]


def text_of(content: list[Part]) -> str:
    return "\n".join([part.text for part in content])


def template_role(role: str) -> str:
    return "system" if role == "developer" else role  # OpenAI's newer name, which templates lack


class Function(Fields):
    ignored: ClassVar = {"parsed_arguments"}

    name: str
    arguments: str | JsonObject = "{}"

    def as_call(self, id: str | None) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return call if id is None else {"id": id, **call}


class Call(Fields):
    ignored: ClassVar = {"index"}

    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Fields):
    idle: ClassVar = {"tool_calls": []}
    ignored: ClassVar = {"annotations", "cache_control", "parsed"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as other servers name it
    tool_calls: Many[Call] | None = None
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        """As `LLM.chat` takes it, which passes over fields of None."""
        return {
            "role": template_role(self.role),
            "content": None if self.content is None else text_of(self.content),
            "name": self.name if self.role == "tool" else None,  # some templates say which tool has answered
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": self.tool_calls and [call.function.as_call(call.id) for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }


class ConversationBody(GenerationBody):
    """What /v1/chat/completions and /v1/responses share. `LLM.chat_prompt` checks the tools and the effort."""

    idle: ClassVar = GenerationBody.idle | {"tool_choice": None, "parse_special": False}
    ignored: ClassVar = GenerationBody.ignored - {"parallel_tool_calls"}
    conversation_field: ClassVar[str]

    tools: Many[JsonObject] | None = None
    tool_choice: str | JsonObject | None = Field(None, description='"none", "auto", "required" or a function')
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, max_length=80)
    chat_template_kwargs: JsonObject | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @pydantic.field_validator("tools", mode="before")
    @classmethod
    def _only_functions(cls, tools: Any, info: pydantic.ValidationInfo) -> Any:
        check_count(length(tools), "tools", info)
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind != "function":
                raise unsupported("tools", f"tools of the type {kind[:80]}", "give only functions")
        return tools

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.add_generation_prompt and self.continue_final_message:
            raise invalid("add_generation_prompt", "give add_generation_prompt or continue_final_message, not both")

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)

    def conversation(self) -> list[dict[str, Any]]:
        """The messages, as `LLM.chat` takes them."""
        raise NotImplementedError

    def chat_options(self) -> dict[str, Any]:
        """The keywords of `LLM.chat_prompt`."""
        names = "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "continue_final_message"
        variables = self.chat_template_kwargs or {}
        if self.add_generation_prompt is False:
            variables = variables | {"add_generation_prompt": False}
        return {name: getattr(self, name) for name in names} | {"chat_template_kwargs": variables}


def count_parts(messages: Any, info: pydantic.ValidationInfo) -> Any:
    def parts(message: Any) -> int:
        if not isinstance(message, dict):
            return 1
        return max(1, sum(len(value) for value in message.values() if isinstance(value, list)))

    if isinstance(messages, list):
        check_count(sum(map(parts, messages)), "messages or parts", info)
    return messages


class ChatBody(ConversationBody):
    idle: ClassVar = ConversationBody.idle | {"functions": [], "function_call": "none", "verbosity": "medium"}
    conversation_field = "messages"

    messages: Annotated[Some[Message], pydantic.BeforeValidator(count_parts)]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._adopt("max_tokens", "max_completion_tokens", self.max_completion_tokens)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def conversation(self) -> list[dict[str, Any]]:
        return [message.plain() for message in self.messages]
