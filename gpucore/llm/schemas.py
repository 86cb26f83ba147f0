"""JSON schemas: taking them from a caller, and what must be known of one besides what llguidance checks."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias
from urllib.parse import unquote

from gpucore.core.errors import InvalidArgument

Schema: TypeAlias = dict[str, Any] | bool

_HOLD_ONE = "items", "additionalItems", "additionalProperties"
_HOLD_SEVERAL = "items", "prefixItems", "anyOf", "oneOf", "allOf"
_HOLD_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_BOUNDS = {"minimum": 1, "maximum": -1, "exclusiveMinimum": 1, "exclusiveMaximum": -1}
_NUMBER_KEYWORDS = {*_BOUNDS, "multipleOf"}
_KEYWORDS = {  # by type, those that `shapes` leaves to its callers
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    "boolean": set(),
    "null": set(),
}
_INTRICATE = {"prefixItems", "additionalItems", "patternProperties", "minProperties", "maxProperties"}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_ASSERTIONS = {"type", "const", "enum"}.union(_INTRICATE, _COMBINING, *_KEYWORDS.values())
_ALWAYS_TRUE = {"uniqueItems": False, "propertyNames": {"type": "string"}}  # generators write these, to no effect
_EXACT = 2**53  # llguidance holds numbers as float64
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class HasSchema(Protocol):
    """Such as a pydantic model's class."""

    def model_json_schema(self) -> dict[str, Any]: ...


GivenSchema: TypeAlias = Mapping[str, Any] | str | HasSchema


class Shape(NamedTuple):
    """One kind of value that a schema allows."""

    kind: str  # a type's name; "const", for one scalar; or "intricate", for what only llguidance can read
    schema: dict[str, Any]  # for a type, only the keywords that apply to it


def read_schema(given: GivenSchema) -> dict[str, Any]:
    """A copy, made of JSON values."""
    try:
        value = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        value = json.loads(value) if isinstance(value, str) else value
        schema = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False, default=_as_dict).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidArgument(f'a schema is a mapping such as {{"type": "object"}}, not {type(schema).__name__}')
    return schema


def subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """The schema and all those within it."""
    pending = [schema]
    while pending:
        if isinstance(each := pending.pop(), dict):
            yield each
            pending += [each.get(keyword) for keyword in _HOLD_ONE]
            for keyword in _HOLD_SEVERAL:
                pending += each[keyword] if isinstance(each.get(keyword), list) else ()
            for keyword in _HOLD_BY_NAME:
                pending += each[keyword].values() if isinstance(each.get(keyword), dict) else ()


def refuse_unenforceable(schema: dict[str, Any]) -> None:
    """What llguidance would compile, though a reply could then break it."""
    for each in subschemas(schema):
        least, required = each.get("minProperties"), each.get("required")
        if isinstance(least, int) and least > max(1, len(required) if isinstance(required, list) else 0):
            raise InvalidArgument("minProperties above 1 cannot be enforced, as a key could come twice; use required")
        json.loads(json.dumps([each.get("const"), each.get("enum")]), parse_int=_refuse_if_inexact)


def has_open_object(schema: dict[str, Any]) -> bool:
    """Whether any object in it has rules for some keys, and allows others."""
    return any(
        (each.get("properties") or each.get("patternProperties")) and each.get("additionalProperties") is not False
        for each in subschemas(schema)
    )


def tightened(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy for llguidance, all of whose numbers still fit once a reader has rounded them to float64."""
    tight: dict[str, Any] = json.loads(json.dumps(schema))
    for each in list(subschemas(tight)):
        for keyword, value in _ALWAYS_TRUE.items():
            if each.get(keyword) == value:
                del each[keyword]
        for keyword, inward in _BOUNDS.items():
            _tighten(each, keyword, inward)
    return tight


def shapes(schema: Schema, root: dict[str, Any]) -> list[Shape]:
    """The alternatives of a schema that is within `root`, which llguidance has accepted."""
    found, pending, seen = [], [schema], set()
    while pending:
        if (each := pending.pop(0)) is False or id(each) in seen:
            continue
        seen.add(id(each))
        each = {} if each is True else each
        keywords = each.keys() & _ASSERTIONS
        if keywords == {"$ref"} and (target := _resolve(each["$ref"], root)) is not None:
            pending.append(target)
        elif keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(each["allOf"]) == 1):
            pending += each[keywords.pop()]  # llguidance takes oneOf only where no two can both hold
        else:
            found += _own_shapes(each, keywords)
    return found


def standing_alone(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A schema from within `root`, with all that it refers to."""
    if not any("$ref" in each for each in subschemas(schema)):
        return schema
    whole: dict[str, Any] = json.loads(json.dumps(schema | {"$defs": {"root": root}}))
    for each in subschemas(whole):
        if isinstance(each.get("$ref"), str) and each["$ref"].partition("/")[0] == "#":
            each["$ref"] = "#/$defs/root" + each["$ref"][1:]
    whole["$defs"]["root"].pop("$id", None)
    return whole


def _tighten(schema: dict[str, Any], keyword: str, inward: int) -> None:
    """One bound of a range. `inward` is the sign of a step from there into the range."""
    bound: Any = schema.get(keyword)
    if type(bound) not in (int, float):
        return
    if bound * inward < -_EXACT:
        bound = schema[keyword] = -inward * _EXACT
    if abs(bound) >= _EXACT or schema.get("type") == "integer":
        return
    if keyword.startswith("exclusive"):  # 0.99999999999999999999 would be read as 1
        bound = schema[keyword] = bound + inward * max(math.ulp(bound), 1e-30)
    # llguidance leaves out the numbers that a bound starts with, such as 0.9 for a maximum of 0.95.
    whole, _, digits = repr(bound).partition(".")
    if bound * inward < 0 and len(digits) > 1 and digits.isdigit() and isinstance(schema.get("allOf", []), list):
        starts = [float(f"{whole}.{digits[:count]}") for count in range(1, min(len(digits), 7))]
        schema["allOf"] = [*schema.get("allOf", []), {"anyOf": [{keyword: schema.pop(keyword)}, {"enum": starts}]}]


def _refuse_if_inexact(digits: str) -> None:
    if abs(int(digits)) > _EXACT:
        raise InvalidArgument(f"a const or enum cannot hold {digits}, which is over 2**53; make it a string")


def _own_shapes(schema: dict[str, Any], keywords: set[str]) -> list[Shape]:
    types = schema.get("type", [kind for kind, own in _KEYWORDS.items() if own & keywords] or list(_KEYWORDS))
    types = [types] if isinstance(types, str) else types
    if keywords - {"type"} in ({"const"}, {"enum"}):
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if all(type(value) in _TYPE_NAMES for value in values):
            allowed = {*types, "integer"} if "number" in types else types
            return [Shape("const", {"const": value}) for value in values if _TYPE_NAMES[type(value)] in allowed]
    if keywords & {"const", "enum", *_INTRICATE, *_COMBINING} or isinstance(schema.get("items"), list):
        return [Shape("intricate", schema)]
    return [Shape(kind, {key: schema[key] for key in sorted(_KEYWORDS[kind] & keywords)}) for kind in types]


def _resolve(reference: str, root: dict[str, Any]) -> Schema | None:
    """None for any but a plain pointer."""
    start, *steps = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict | bool) else None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)
