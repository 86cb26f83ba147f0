"""Reading a request's JSON. A field that we lack is refused by name, unless it cannot change the answer."""

import contextlib
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar, cast

import orjson
import pydantic
from pydantic import Field

from gpucore.core.errors import FeatureNotSupported, InvalidArgument
from gpucore.serve.wire import Failure, check_size

T = TypeVar("T")

# pydantic looks for its plugins once, and fails if any installed package's entry points are malformed.
with contextlib.suppress(Exception):
    pydantic.TypeAdapter(int)


def _not_too_deep(value: T) -> T:
    """orjson reads deeper values than it writes, and a reply may repeat this one a few levels down."""
    try:
        orjson.dumps([[[[value]]]])
    except orjson.JSONEncodeError:
        raise ValueError("it is nested too deeply") from None
    return value


Many: TypeAlias = Annotated[list[T], Field(fail_fast=True)]  # or each wrong item costs an error
Some: TypeAlias = Annotated[list[T], Field(min_length=1, fail_fast=True)]
JsonObject: TypeAlias = Annotated[dict[str, Any], pydantic.AfterValidator(_not_too_deep)]


class Fields(pydantic.BaseModel, strict=True, extra="forbid"):
    """A field's description says what it must be, where the parser's own message would not."""

    idle: ClassVar[dict[str, Any]] = {}  # fields that we lack, each with the value that turns it off
    ignored: ClassVar[set[str]] = set()  # fields that cannot change the answer
    known: ClassVar[frozenset[str]]  # the names that a client may use for the rest

    @classmethod
    def __pydantic_init_subclass__(cls, **settings: Any) -> None:
        cls.known = frozenset(field.alias or name for name, field in cls.model_fields.items())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        idle, ignored = cls.idle, cls.ignored
        asked = {
            name: value for name, value in given.items() if name not in ignored and value not in (None, idle.get(name))
        }
        strangers = asked.keys() - cls.known
        return {min(strangers): None} if strangers else asked  # one is enough, and each would cost an error

    @classmethod
    def parse(cls, given: Any, max_inputs: int) -> Self:
        """From what `read_json` gave."""
        try:
            return cls.model_validate(given, context=max_inputs)
        except pydantic.ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)
        fault = min(faults, key=lambda fault: fault["type"] != "extra_forbidden")
        field, path = str(fault["loc"][0])[:80], ".".join(map(str, fault["loc"]))[:80]
        if fault["type"] == "extra_forbidden":
            off = f", or set it to {orjson.dumps(cls.idle[field]).decode()}" if field in cls.idle else ""
            raise unsupported(field, path, f"leave it out{off}")
        wanted = cls.model_fields[field].description
        raise invalid(field, f"{field} must be {wanted}" if wanted else f"{path}: {fault['msg']}")


class Body(Fields):
    ignored: ClassVar = {"user"}

    model: str | None = Field(None, max_length=4096)


def read_json(data: bytes) -> dict[str, Any]:
    try:
        given = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise InvalidArgument(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise InvalidArgument("the body must be a JSON object")
    return given


def invalid(field: str, message: str) -> Failure:
    return Failure(400, InvalidArgument(message), field)


def unsupported(field: str, what: str, fix: str) -> Failure:
    return Failure(400, FeatureNotSupported(f"this server cannot honour {what}; {fix}"), field)


def check_count(count: int, unit: str, info: pydantic.ValidationInfo) -> None:
    """For a validator to call before any item of its field is checked, which takes far longer."""
    check_size(str(info.field_name), count, cast(int, info.context), unit)


def length(items: Any) -> int:
    """Whatever is not a list of some counts as one."""
    return len(items) if isinstance(items, list) and items else 1
