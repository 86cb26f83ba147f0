"""The grammar of a tool's arguments, in each family's notation.

llguidance reads a schema only as JSON. For other notations, strings, lists and objects are spelled out here, while
numbers and intricate schemas stay JSON, which the parser reads in any notation.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from gpucore.core.errors import InvalidArgument
from gpucore.formats.syntax import JSON, Notation
from gpucore.llm.chat.argument_shapes import FORMATS, WORDS, is_text, raw_shapes, unwrapped
from gpucore.llm.chat.markers import SIGIL
from gpucore.llm.chat.tools import Tool
from gpucore.llm.grammar.lark import ANYTHING, ON_ONE_LINE, Lark, either, quoted, regex, without
from gpucore.llm.schemas import Schema, Shape, shapes, standing_alone

_COMMA, _COLON = "/, ?/", "/: ?/"
_BARE_KEY = r"[\w$@#.-]([\w$@#. /\[\]-]*[\w$@#.\]-])?"
_MOST_KEYS = 64  # the bits in a rule's parameter
_IN_QUOTES = {quote: rf"/{quote}([^{quote}\\]|\\[^u]|\\u([^dD'\x22\\]|[dD][0-7]))*{quote}/" for quote in "'\""}


def arguments_grammar(lark: Lark, notation: Notation, tool: Tool) -> str:
    if notation is JSON:
        return lark.json(tool.parameters, ON_ONE_LINE, tool.lenient)
    return _Writer(lark, notation, tool).arguments()


class _Writer:
    def __init__(self, lark: Lark, notation: Notation, tool: Tool) -> None:
        self._lark, self._notation, self._tool, self._root = lark, notation, tool, tool.parameters
        self._quote = lark.markers.spell(notation.quote)
        self._values: dict[str, str] = {}  # the names of rules, by their schemas

    def arguments(self) -> str:
        lark, notation = self._lark, self._notation
        found = shapes(unwrapped(self._root), self._root)
        if [shape.kind for shape in found] != ["object"] or not _can_list(found[0].schema, bare=True):
            raise InvalidArgument(
                f"this model writes arguments one by one, so it takes up to {_MOST_KEYS} properties with plain names, "
                "and no anyOf, oneOf, allOf, patternProperties or limit on their number beside them"
            )

        def member(key: str, schema: Schema) -> str:
            named = lark.terminal(f"{quoted(notation.before_key)} {key} {quoted(notation.after_key)}")
            if notation.raw_strings and (raw := raw_shapes(schema, self._root)):
                words = [quoted(word) for shape in raw if shape.kind == "null" for word in WORDS["null"]]
                return (
                    f"{named} {self._up_to(either([*map(_text, filter(is_text, raw)), *words]), notation.after_value)}"
                )
            return f"{named} {self._value(schema)} {lark.literal(notation.after_value)}"

        members = self._members(found[0].schema, member, _COMMA if notation.separator else "", bare=True)
        return f"{members} {lark.literal(lark.markers.spell(notation.close))}"

    def _value(self, schema: Schema) -> str:
        if (key := json.dumps(schema)) not in self._values:
            self._values[key] = name = self._lark.new_name()  # first, since a schema may refer to itself
            if not (found := shapes(schema, self._root)):
                raise InvalidArgument(f"no value fits {key}")
            self._lark.define(name, either(map(self._shape, found)))
        return self._values[key]

    def _shape(self, shape: Shape) -> str:
        kind, schema = shape
        if kind == "const":
            return self._constant(schema["const"])
        if kind in WORDS:
            return self._lark.literal(*WORDS[kind])
        if is_text(shape):
            return self._string(shape)
        if kind == "array":
            return self._array(schema)
        if kind == "object" and _can_list(schema, bare=bool(self._quote)):
            return self._object(schema)
        return self._json(schema if kind == "intricate" else schema | {"type": kind})

    def _json(self, schema: dict[str, Any]) -> str:
        return self._lark.json(standing_alone(schema, self._root), ON_ONE_LINE, self._tool.lenient)

    def _constant(self, value: object) -> str:
        if self._quote and isinstance(value, str) and self._notation.quote not in value:
            return self._lark.literal(self._quote) + f" {quoted(value)} " + self._lark.literal(self._quote)
        as_json = json.dumps(value, ensure_ascii=False)
        return either(map(quoted, [as_json, repr(value)] if str(value).isprintable() else [as_json]))

    def _string(self, shape: Shape) -> str:
        if self._quote:
            return f"{self._lark.literal(self._quote)} {self._up_to(_text(shape), self._quote)}"
        if not shape.schema:
            return either(_IN_QUOTES.values())
        unescaped = self._lark.terminal(rf""""'" ({_text(shape)} & /[^'\\]*/) "'" """)
        return either([unescaped, self._json(shape.schema | {"type": "string"})])

    def _up_to(self, text: str, end: str) -> str:
        if SIGIL.match(end):
            return f"{self._lark.terminal(text)} {self._lark.literal(end)}"
        return self._lark.terminal(f"({text} & {without(end.rstrip())}) {quoted(end)}")

    def _array(self, schema: dict[str, Any]) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = "" if most == 1 else f"({_COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: dict[str, Any]) -> str:
        def member(key: str, schema: Schema) -> str:
            return f"{self._lark.terminal(key)} {_COLON} {self._value(schema)}"

        return f'"{{" {self._members(schema, member, _COMMA, bare=bool(self._quote))} "}}"'

    def _members(self, schema: dict[str, Any], member: Callable[[str, Schema], str], comma: str, bare: bool) -> str:
        """In any order, and each listed one at most once. `member` gets a key's terminal and its value's schema."""
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", "properties" not in schema)
        required = list(dict.fromkeys(schema.get("required", ())))
        names = required + [name for name in listed if name not in required and listed[name] is not False]
        keys = {name: quoted(name) if bare else self._constant(name) for name in [*names, *listed]}

        members = [self._lark.rule(member(keys[name], listed.get(name, others or True))) for name in names]
        other = ""
        if others is not False:
            key = regex(_BARE_KEY) if bare else r"""/"[^"\\]*"|'[^'\\]*'/"""
            other = self._lark.rule(member(f"({key} & ~{either(keys.values())})" if keys else key, others))
        if not members:
            return f"({other} ({comma} {other})*)?" if other else ""

        rest = self._lark.new_name()  # its parameter has a bit set for each of `members` that has come
        starts = [f"{each} {rest}::{1 << bit:#x}" for bit, each in enumerate(members)]
        steps = [f"{comma} {each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members)]
        if other:
            starts.append(f"{other} {rest}::0x0")
            steps.append(f"{comma} {other} {rest}::_")
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self._lark.define(f"{rest}::_", " | ".join([end, *steps]))
        return either(starts) + ("" if required else "?")


def _can_list(schema: dict[str, Any], bare: bool) -> bool:
    names = {*schema.get("properties", ()), *schema.get("required", ())}
    return len(names) <= _MOST_KEYS and not (bare and not all(re.fullmatch(_BARE_KEY, name) for name in names))


def _text(shape: Shape) -> str:
    """For a terminal: the characters of a string of this shape."""
    schema = shape.schema
    if shape.kind == "const":
        return quoted(schema["const"])
    rules = []
    if "minLength" in schema or "maxLength" in schema:
        rules.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):  # which may be found anywhere, unless it is anchored
        before = "" if pattern.startswith("^") else ANYTHING
        after = "" if pattern.endswith("$") else ANYTHING
        anchored = before and after and re.search(r"(?<![\\\[])[$^]", pattern)
        rules.append(regex(pattern) if anchored else f"({before} {regex(pattern)} {after})")
    if "format" in schema:
        rules.append(regex(FORMATS[schema["format"]]))
    return f"({' & '.join(rules)})" if rules else ANYTHING
