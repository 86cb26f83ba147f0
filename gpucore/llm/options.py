"""What a caller may ask of a generation, and the checks of it."""

import contextlib
import json
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias, TypedDict, TypeVar

import attrs

from gpucore.core.errors import InvalidArgument, suggest
from gpucore.formats.encoder import check_text
from gpucore.formats.streaming import stop_strings
from gpucore.llm.schemas import GivenSchema, answer_schema

Validator: TypeAlias = Callable[[Any, "attrs.Attribute[Any]", Any], None]
Record = TypeVar("Record", bound=attrs.AttrsInstance)

MAX_ALTERNATIVES = 20


class BadOption(InvalidArgument):
    """An InvalidArgument that knows which option is at fault."""

    option: str

    @classmethod
    def about(cls, option: str, message: str) -> "BadOption":
        error = cls(message)
        error.option = option
        return error

    @classmethod
    def of(cls, field: "attrs.Attribute[Any]", wanted: str, value: Any) -> "BadOption":
        return cls.about(field.name, f"{field.name} must be {wanted}, not {value!r}")


@contextlib.contextmanager
def blaming(option: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise BadOption.about(option, error.message) from None


def from_keywords(record: type[Record], given: Mapping[str, Any]) -> Record:
    if unknown := given.keys() - (known := attrs.fields_dict(record)):
        raise InvalidArgument(suggest("option", min(unknown), known))
    return record(**given)


def whole_number(least: float = -math.inf, most: float = math.inf, *, optional: bool = False) -> Validator:
    return _within((int, numbers.Integral), "a whole number", least, most, optional)


def _number(least: float, most: float) -> Validator:
    return _within((float, int, numbers.Real), "a number", least, most, False)


def _within(kind: Any, noun: str, least: float, most: float, optional: bool) -> Validator:
    """`kind` lists the built-in types first, since testing for an abstract one is slow."""

    def validate(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        if not (optional and value is None) and not (isinstance(value, kind) and least <= value <= most):
            span = (
                "" if least == -math.inf else f" from {least:.10g} " + ("up" if most == math.inf else f"to {most:.10g}")
            )
            raise BadOption.of(field, noun + span, value)

    return validate


def truth(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if value not in (True, False):
        raise BadOption.of(field, "True or False", value)


def _biases(given: Mapping[int, float] | None) -> Mapping[int, float]:
    return MappingProxyType(dict(given or {})) if isinstance(given, Mapping | None) else given


def _by_token(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    def fits(token: Any, bias: Any) -> bool:
        return isinstance(token, numbers.Integral) and isinstance(bias, numbers.Real) and -100 <= float(bias) <= 100

    if not isinstance(value, Mapping):
        raise BadOption.of(field, "a mapping from token ids to numbers", value)
    for token, bias in value.items():
        if not fits(token, bias):
            raise BadOption.of(field, "token ids, each with a number from -100 to 100", {token: bias})


def _schema_text(given: GivenSchema | None) -> str | None:
    if given is None:
        return None
    with blaming("json_schema"):
        return json.dumps(answer_schema(given), ensure_ascii=False)


def _pattern(given: str | None) -> str | None:
    with blaming("regex"):
        return None if given is None else check_text(given, "regex")


@attrs.frozen(kw_only=True)
class Options:
    """The keywords of `generate` and `chat`. By default, each token is the likeliest one."""

    max_tokens: int | None = attrs.field(default=None, validator=whole_number(0, optional=True))
    temperature: float = attrs.field(default=0.0, validator=_number(0, 1e6))
    top_k: int = attrs.field(default=0, validator=whole_number(0, 2**31))
    top_p: float = attrs.field(default=1.0, validator=_number(0, 1))
    min_p: float = attrs.field(default=0.0, validator=_number(0, 1))
    repetition_penalty: float = attrs.field(default=1.0, validator=_number(1e-6, 1e6))
    presence_penalty: float = attrs.field(default=0.0, validator=_number(-2, 2))  # for each token that the reply has
    frequency_penalty: float = attrs.field(default=0.0, validator=_number(-2, 2))  # and for each time that it has it
    logit_bias: Mapping[int, float] = attrs.field(default=None, converter=_biases, validator=_by_token, hash=False)
    seed: int | None = attrs.field(default=None, validator=whole_number(optional=True))
    stop: tuple[str, ...] = attrs.field(default=(), converter=stop_strings)
    logprobs: int = attrs.field(default=0, validator=whole_number(0, MAX_ALTERNATIVES))  # alternatives for each token
    prompt_logprobs: bool = attrs.field(default=False, validator=truth)  # score the prompt's own tokens too
    ignore_eos: bool = attrs.field(default=False, validator=truth)
    parse_special: bool = attrs.field(default=False, validator=truth)  # in a prompt that is given as text
    speculate: bool = attrs.field(default=True, validator=truth)  # check several guessed tokens in a step
    json_schema: str | None = attrs.field(default=None, converter=_schema_text)  # that the answer must fit
    regex: str | None = attrs.field(default=None, converter=_pattern)  # that all of the answer must match

    def __attrs_post_init__(self) -> None:
        if self.json_schema is not None and self.regex is not None:
            raise BadOption.about("regex", "give json_schema or regex, not both")


class Keywords(TypedDict, total=False):
    """`Options`, as the keywords of a call."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[str] | None
    logprobs: int
    prompt_logprobs: bool
    ignore_eos: bool
    parse_special: bool
    speculate: bool
    json_schema: GivenSchema | None
    regex: str | None
