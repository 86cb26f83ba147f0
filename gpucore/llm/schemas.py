"""JSON schemas: taking them from a caller, narrowing them, and what must be known besides what llguidance checks."""

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias
from urllib.parse import unquote

from gpucore.core.errors import InvalidArgument

Schema: TypeAlias = dict[str, Any] | bool

_HOLD_ONE = "items", "additionalItems", "additionalProperties"
_HOLD_SEVERAL = "items", "prefixItems", "anyOf", "oneOf", "allOf"
_HOLD_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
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
_ALWAYS_TRUE: dict[str, list[Any]] = {  # generators write these, to no effect
    "uniqueItems": [False],
    "propertyNames": [{"type": "string"}],
    "format": ["binary", "password", "path"],
}
EXACT = 2**53  # llguidance holds numbers as float64
_ANNOTATIONS = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}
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


def answer_schema(given: GivenSchema) -> dict[str, Any]:
    """What an answer is held to. All that fits this fits the given one."""
    schema = read_schema(given)
    if _ASSERTIONS.isdisjoint(schema) and (keys := schema.keys() - _ANNOTATIONS):  # an example, or a wrapper
        raise InvalidArgument(
            f'the schema has no keyword that can be enforced, such as "type", but only {json.dumps(sorted(keys))[:200]}'
        )
    refuse_unenforceable(schema)
    if hasattr(given, "model_json_schema"):
        _require_all_fields(schema)
    return narrowed(schema)


def narrowed(given: dict[str, Any]) -> dict[str, Any]:
    """A copy whose tagged unions have their tags, and whose objects take only the properties that they list.

    Given the choice, a model makes up names of its own, whose values the reader then drops.
    """
    schema: dict[str, Any] = json.loads(json.dumps(given))
    _require_tags(schema)
    parts = list(subschemas(schema))
    separate = not any(map(_is_joint, parts))
    for each in parts:
        for keyword, values in _ALWAYS_TRUE.items():
            if each.get(keyword) in values:
                del each[keyword]
        if separate and each.get("properties"):
            each.setdefault("type", "object")
            close_object(each)
    return schema


def close_object(schema: dict[str, Any]) -> None:
    """Allow only the properties that it lists, unless it speaks of others."""
    listed, required = schema.get("properties"), schema.get("required", [])
    others = {"additionalProperties", "patternProperties", "minProperties", *_COMBINING}
    if isinstance(listed, dict) and isinstance(required, list) and others.isdisjoint(schema):
        schema["additionalProperties"] = any(str(name) not in listed for name in required)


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
    if not _can_end(schema):
        raise InvalidArgument("the schema requires itself, so no value of it could end; make that reference optional")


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


def _can_end(root: dict[str, Any]) -> bool:
    """Whether some finite value might fit. A part can end once each of its needs has a choice that can."""
    parts = list(subschemas(root))
    known, waiting, unmet = set(map(id, parts)), collections.defaultdict(list), {}
    for part in parts:
        needs = [choices for choices in _needs(part, root) if choices and known.issuperset(map(id, choices))]
        unmet[id(part)] = set(range(len(needs)))
        for number, choices in enumerate(needs):
            for choice in choices:
                waiting[id(choice)].append((id(part), number))
    ending = [part for part, needs in unmet.items() if not needs]
    while ending:
        for key, number in waiting.pop(ending.pop(), ()):
            unmet[key].discard(number)
            ending += [] if unmet[key] else [key]
    return not unmet[id(root)]


def _needs(part: dict[str, Any], root: dict[str, Any]) -> Iterator[list[Any]]:
    """Lists of schemas, of each of which a value of `part` must be or hold one."""
    lists = {keyword: value for keyword, value in part.items() if isinstance(value, list)}
    yield from (lists.get(keyword, []) for keyword in ("anyOf", "oneOf"))
    yield from ([each] for each in lists.get("allOf", ()))
    if "$ref" in part:
        yield [_resolve(part["$ref"], root)]
    if part.get("type") == "array" and part.get("minItems") and "prefixItems" not in part:
        yield [part.get("items")]
    if part.get("type") == "object" and isinstance(fields := part.get("properties"), dict):
        yield from ([fields.get(str(name))] for name in lists.get("required", ()))


def _require_all_fields(schema: dict[str, Any]) -> None:
    """A model that has not seen the schema would skip a field with a default, and cannot go back to it."""
    for each in subschemas(schema):
        if isinstance(fields := each.get("properties"), dict):
            # `next: Node = None` cannot be null, so it could never end.
            endless = {name for name, field in fields.items() if _is_bare_reference_to_none(field)}
            required = each.get("required", [])
            each["required"] = [*required, *(name for name in fields if name not in endless and name not in required)]


def _is_bare_reference_to_none(field: Schema) -> bool:
    return isinstance(field, dict) and "$ref" in field and field.get("default", ...) is None


def _require_tags(root: dict[str, Any]) -> None:
    """Make an `anyOf` of each tagged `oneOf`, which llguidance refuses if it is recursive or its tag has a default."""
    unions = [(each, _tagged_members(each, root)) for each in subschemas(root) if "oneOf" in each]
    if not all(members for _, members in unions):  # narrower members could hide an overlap in another
        return
    for union, members in unions:
        union["anyOf"], tag = union.pop("oneOf"), union.pop("discriminator")["propertyName"]
        for member in members:
            if tag not in member.setdefault("required", []):
                member["required"].append(tag)


def _tagged_members(union: dict[str, Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """Empty, unless they are objects, and no two have the same value of the union's discriminator."""
    try:
        tag = union["discriminator"]["propertyName"]
        members: list[Any] = [_resolve(each["$ref"], root) if "$ref" in each else each for each in union["oneOf"]]
        tags = [member["properties"][tag] for member in members]
        values = [value for each in tags for value in (each["enum"] if "enum" in each else [each["const"]])]
        objects = all(each["type"] == "object" and isinstance(each.get("required", []), list) for each in members)
        return members if objects and len(set(values)) == len(values) and "anyOf" not in union else []
    except (KeyError, TypeError):  # llguidance says what is wrong with it, if anything
        return []


def _is_joint(schema: dict[str, Any]) -> bool:
    """Whether a value must fit several schemas here, or fail some. No one of those can be narrowed by itself."""
    keywords = schema.keys() & _ASSERTIONS - {"type"}
    several = isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1
    with_siblings = len(keywords) > 1 and not keywords.isdisjoint({*_COMBINING, "const", "enum"})
    return several or with_siblings or "oneOf" in keywords


def _refuse_if_inexact(digits: str) -> None:
    if abs(int(digits)) > EXACT:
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
    start, *steps = unquote(str(reference)).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict | bool) else None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)
