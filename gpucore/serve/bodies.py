"""The fields of every request that generates, and those of /v1/completions."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import pydantic
from pydantic import Field

from gpucore.serve.fields import Body, Fields, JsonObject, Some, check_count, invalid, length

Stop: TypeAlias = Annotated[str, Field(min_length=1, max_length=256)]

# The fields that `generate` takes under the same name. `Options` checks their ranges.
_OPTIONS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "stop",
    "ignore_eos",
    "speculate",
    "json_schema",
    "regex",
)


class StreamOptions(Fields):
    ignored: ClassVar = {"include_obfuscation"}

    include_usage: bool = False


class NamedSchema(Fields):
    ignored: ClassVar = {"name", "description", "strict"}  # a schema is always enforced

    given: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """Chat's API has the schema one level down, and that of /v1/responses and llama.cpp beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def wanted(self, field: str) -> dict[str, Any] | None:
        """The schema that a reply must fit, if any."""
        schema = (self.json_schema or self).given
        if schema is None and self.type == "json_schema":
            raise invalid(field, f'{field} has the type "json_schema", but no schema')
        if schema is not None and self.type == "text":
            raise invalid(field, f'{field} has a schema, so its type must be "json_schema"')
        return {"type": "object"} if schema is None and self.type == "json_object" else schema


class GenerationBody(Body):
    idle: ClassVar = {
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "tools": [],
        "tool_choice": "none",
        "modalities": ["text"],
    }
    ignored: ClassVar = Body.ignored | {
        "cache_prompt",
        "id_slot",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }
    renamed: ClassVar[dict[str, str]] = {"json_schema": "response_format"}  # the field that gives an option its value

    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions | None = None

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = Field(None, description="an object of token ids, each with a number")
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] | None = Field(
        None, description="a string of 1 to 256 characters, or up to 16 of them"
    )
    ignore_eos: bool = False
    speculate: bool = True

    response_format: ResponseFormat | None = None
    json_schema: JsonObject | None = None
    regex: str | None = None

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _by_id(cls, biases: Any, info: pydantic.ValidationInfo) -> Any:
        """JSON's keys are strings."""
        if not isinstance(biases, dict):
            return biases
        check_count(len(biases), "tokens", info)
        return {int(token): bias for token, bias in biases.items()}

    def model_post_init(self, _: Any) -> None:
        if self.response_format:
            self._adopt("json_schema", "response_format", self.response_format.wanted("response_format"))

    def _adopt(self, option: str, field: str, value: Any) -> None:
        """Give an option the value of another field that stands for it."""
        if value is not None:
            if getattr(self, option) not in (None, value):
                raise invalid(option, f"give {option} or {field}, not both")
            setattr(self, option, value)

    def field_of(self, option: str) -> str:
        """Where the client gave an option."""
        field = self.renamed.get(option, option)
        return field if field in self.model_fields_set else option

    @property
    def alternatives(self) -> int | None:
        """How many to list for each token, or None if no log-probabilities are wanted."""
        return None

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def options(self, sample: int) -> dict[str, Any]:
        """The keywords of `generate` for one of the `n` samples of a prompt."""
        seed = None if self.seed is None else self.seed + sample
        return {name: getattr(self, name) for name in _OPTIONS} | {"seed": seed, "logprobs": self.alternatives or 0}


class CompletionBody(GenerationBody):
    prompt: str | Some[int] | Some[str] | Some[Some[int]] = Field(
        description="a text, a list of token ids, or a list of either"
    )
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    parse_special: bool = True

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _count(cls, prompts: Any, info: pydantic.ValidationInfo) -> Any:
        if (count := length(prompts)) > 1 and not isinstance(prompts[0], int):
            check_count(count, "prompts", info)
        return prompts

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)

    def options(self, sample: int) -> dict[str, Any]:
        return super().options(sample) | {"prompt_logprobs": self.echo and self.logprobs is not None}
