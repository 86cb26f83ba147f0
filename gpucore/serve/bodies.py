"""The fields that each request may have. Any other is refused, unless its value asks for nothing."""

import contextlib
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar, cast

import orjson
import pydantic
from pydantic import Field

from gpucore.core.errors import FeatureNotSupported, InvalidArgument
from gpucore.llm.options import MAX_ALTERNATIVES
from gpucore.serve.responses import Failure, check_size

T = TypeVar("T")
Some: TypeAlias = Annotated[list[T], Field(min_length=1, fail_fast=True)]  # or each wrong item costs an error
Stop: TypeAlias = Annotated[str, Field(min_length=1, max_length=256)]

# pydantic looks for its plugins once, and fails if any installed package's entry points are malformed.
with contextlib.suppress(Exception):
    pydantic.TypeAdapter(int)


class Fields(pydantic.BaseModel, strict=True, extra="forbid"):
    """A field's description says what it must be, where the parser's own message would not."""

    idle: ClassVar[dict[str, Any]] = {}  # OpenAI's fields that we lack, each with the value that turns it off

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asked = {name: value for name, value in given.items() if value not in (None, cls.idle.get(name))}
        strangers = asked.keys() - cls.model_fields.keys()
        return {min(strangers): None} if strangers else asked  # one is enough, and each would cost an error

    @classmethod
    def parse(cls, body: bytes, max_inputs: int) -> Self:
        try:
            return cls.model_validate(orjson.loads(body), context=max_inputs)
        except orjson.JSONDecodeError as error:
            raise InvalidArgument(f"the body is not valid JSON: {error}") from None
        except pydantic.ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)
        fault = min(faults, key=lambda fault: fault["type"] != "extra_forbidden")
        if not fault["loc"]:
            raise InvalidArgument("the body must be a JSON object")
        field, path = str(fault["loc"][0])[:80], ".".join(map(str, fault["loc"]))[:80]
        if fault["type"] == "extra_forbidden":
            off = f", or set it to {orjson.dumps(cls.idle[field]).decode()}" if field in cls.idle else ""
            raise Failure(400, FeatureNotSupported(f"this server cannot honour {path}; leave it out{off}"), field)
        wanted = cls.model_fields[field].description
        raise Failure(400, InvalidArgument(f"{field} must be {wanted}" if wanted else f"{path}: {fault['msg']}"), field)


class Body(Fields):
    model: str | None = Field(None, max_length=4096)
    user: str | None = None  # only names the caller


class EmbeddingBody(Body):
    input: str | Some[str] = Field(description="a text, or a list of one or more texts (not token ids)")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool | None = None

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _count(cls, texts: Any, info: pydantic.ValidationInfo) -> Any:
        check_size("input", _length(texts), cast(int, info.context), "texts")
        return texts


class StreamOptions(Fields):
    idle = {"include_obfuscation": False}

    include_usage: bool = False


class GenerationBody(Body):
    """What both kinds of completion share. `Options` checks the ranges of its own fields."""

    idle = {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logit_bias": {},
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "store": False,
        "metadata": {},
        "service_tier": "auto",
    }

    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] = Field(
        default_factory=list, description="a string of 1 to 256 characters, or up to 16 of them"
    )
    ignore_eos: bool = False

    @property
    def alternatives(self) -> int | None:
        """How many to list for each token, or None if no log-probabilities are wanted."""
        raise NotImplementedError

    def options(self, sample: int) -> dict[str, Any]:
        """The keywords of `generate` for one of the `n` samples of a prompt."""
        names = "max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "ignore_eos"
        seed = None if self.seed is None else self.seed + sample
        return {name: getattr(self, name) for name in names} | {"seed": seed, "logprobs": self.alternatives or 0}


class CompletionBody(GenerationBody):
    prompt: str | Some[int] | Some[str] | Some[Some[int]] = Field(
        description="a text, a list of token ids, or a list of either"
    )
    max_tokens: int | None = 16
    logprobs: int | None = None
    parse_special: bool = True

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _count(cls, prompts: Any, info: pydantic.ValidationInfo) -> Any:
        if (count := _length(prompts)) > 1 and not isinstance(prompts[0], int):
            check_size("prompt", count, cast(int, info.context), "prompts")
        return prompts

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)


class Part(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    idle = {"tool_calls": [], "annotations": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: Some[Part]

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name, which templates lack
        return {"role": role, "content": [{"text": part.text} for part in self.content]}


class ChatBody(GenerationBody):
    idle = GenerationBody.idle | {"parse_special": False}

    messages: Some[Message]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)

    @pydantic.field_validator("messages", mode="before")
    @classmethod
    def _count(cls, messages: Any, info: pydantic.ValidationInfo) -> Any:
        """Before any is checked, which takes far longer."""
        if isinstance(messages, list):
            parts = sum(_length(message.get("content")) if isinstance(message, dict) else 1 for message in messages)
            check_size("messages", parts, cast(int, info.context), "messages or parts")
        return messages

    def model_post_init(self, _: Any) -> None:
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise Failure(400, InvalidArgument("give max_tokens or max_completion_tokens, not both"), "max_tokens")
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, InvalidArgument("top_logprobs needs logprobs to be true"), "top_logprobs")

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _length(texts: Any) -> int:
    return len(texts) if isinstance(texts, list) and texts else 1
