"""Reads the arguments of a call, in any family's notation, and gives them as JSON while they arrive.

The grammar has made the text well formed, so none of this checks it.
"""

import json
import re
from typing import Any

from gpucore.formats.syntax import JSON, Notation
from gpucore.llm.chat.argument_shapes import BARE, is_text, parameter_schema, raw_shapes
from gpucore.llm.chat.markers import Markers
from gpucore.llm.chat.scanner import Reading, Scanner, Sink
from gpucore.llm.schemas import Shape

_AS_JSON = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = {"x": 2, "u": 4}  # after each of these escapes


class ArgumentReader:
    def __init__(self, scanner: Scanner, notation: Notation, markers: Markers, sink: Sink) -> None:
        self._scanner, self._notation, self._markers, self._sink = scanner, notation, markers, sink
        self._quotes = [markers.spell(notation.quote)] if notation.quote else []

    def arguments(self, parameters: dict[str, Any]) -> Reading[None]:
        scanner, notation = self._scanner, self._notation
        if notation is JSON:
            return (yield from self._value())
        self._sink("{")
        comma = ""
        while not (yield from scanner.take([self._markers.spell(notation.close)])):
            yield from scanner.take([text for text in (notation.separator.strip(), notation.before_key) if text])
            self._sink(comma)
            key = yield from self._key(notation.after_key)
            if notation.raw_strings and (shapes := raw_shapes(parameter_schema(parameters, key), parameters)):
                yield from self._raw(shapes)
            else:
                yield from self._value()
                if notation.after_value:
                    yield from scanner.until([notation.after_value])
            comma = ", "
        self._sink("}")

    def _key(self, end: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._scanner.until([end], pieces.append)
        key = "".join(pieces).strip()
        self._sink(json.dumps(key, ensure_ascii=False) + ": ")
        return key

    def _raw(self, shapes: list[Shape]) -> Reading[None]:
        """A text with no quotes. If it could be another type of value, it is given only at its end."""
        others = {shape.kind for shape in shapes if not is_text(shape)}
        if not others:
            return (yield from self._verbatim(self._notation.after_value))
        pieces: list[str] = []
        yield from self._scanner.until([self._notation.after_value], pieces.append)
        text = "".join(pieces)
        if any(BARE[kind].fullmatch(text) for kind in others & BARE.keys()):
            self._sink(_AS_JSON.get(text, text))
        else:
            self._sink(text if _collection_type(text) in others else json.dumps(text, ensure_ascii=False))

    def _value(self) -> Reading[None]:
        """JSON, or a Python literal, or Gemma's form of either."""
        scanner = self._scanner
        brackets: list[str] = []
        key_comes = False
        while True:
            yield from scanner.skip_space()
            first = yield from scanner.peek()
            if quote := (yield from scanner.take(self._quotes)):
                yield from self._verbatim(quote)
            elif first in "'\"":
                yield from self._quoted()
            elif first in "[]{},:":
                self._sink((yield from scanner.read()) + (" " if first in ",:" else ""))
                if first in "[{":
                    brackets.append(first)
                elif first in "]}":
                    brackets.pop()
            elif key_comes:
                yield from self._key(":")
            else:
                yield from self._word()
            if not brackets:
                return
            key_comes = first in "{," and brackets[-1] == "{"

    def _word(self) -> Reading[None]:
        word = yield from self._scanner.read()
        while (character := (yield from self._scanner.peek())).isalnum() or character in "+-.":
            word += yield from self._scanner.read()
        self._sink(_AS_JSON.get(word, word))

    def _verbatim(self, end: str) -> Reading[None]:
        self._sink('"')
        yield from self._scanner.until([end], self._characters)
        self._sink('"')

    def _quoted(self) -> Reading[None]:
        scanner = self._scanner
        quote = yield from scanner.read()
        self._sink('"')
        while (yield from scanner.until([quote, "\\"], self._characters)) != quote:
            letter = yield from scanner.read()
            if letter in _HEX_DIGITS and (digits := (yield from self._hex(_HEX_DIGITS[letter]))):
                self._sink("\\u" + digits.zfill(4))
            elif letter in '"\\/bfnrt':
                self._sink("\\" + letter)
            else:  # as in Python, an unknown escape keeps its backslash
                self._characters(letter if letter == "'" else "\\" + letter)
        self._sink('"')

    def _hex(self, count: int) -> Reading[str]:
        """So many digits, if they come next. This never waits for text beyond the string's end."""
        for length in range(1, count + 1):
            if not re.fullmatch("[0-9a-fA-F]+", (yield from self._scanner.peek(length))):
                return ""
        return (yield from self._scanner.read(count))

    def _characters(self, text: str) -> None:
        self._sink(json.dumps(text, ensure_ascii=False)[1:-1])


def _collection_type(text: str) -> str | None:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return "array" if isinstance(value, list) else "object" if isinstance(value, dict) else None
