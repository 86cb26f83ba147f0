"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable
from typing import Any

from gpucore.core.errors import InvalidArgument
from gpucore.formats.syntax import ID, ID_LENGTH
from gpucore.llm.chat.markers import SIGIL, Markers, leading_marker
from gpucore.llm.grammar.tightening import has_open_object, tightened

ANYTHING = "/(?s:.*)/"
# White space is bounded, or a model that is unsure could write it for ever.
INDENTED = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}
ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ANY_ESCAPES = {"json_allow_general_unicode_escapes": True}
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}  # with them, a listed key could pass for an additional one
_PIECES = re.compile(f"({SIGIL.pattern}|{re.escape(ID)})")
# Where Rust's classes are not within Python's. A model that is asked for digits is not meant to write Tamil ones.
_CLASSES = {r"\d": "[0-9]", r"\w": r"[\p{L}\p{N}_]", r"\W": r"[^\p{L}\p{N}_]", r"\S": r"[^\s\x1c-\x1f]"}
_IN_LARK = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", r"\Z": "$", r"\<": "<", r"\>": ">"}


class Lark:
    """Its methods return expressions, for the body of a rule. Texts may have sigils.

    The lexer takes the longest lexeme and never goes back. So a free text is one terminal, which says where it ends.
    """

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._names: dict[tuple[str, str], str] = {}  # by head and body
        self._lines: list[str] = []
        self._count = 0

    def source(self, start: str) -> str:
        # Forcing would call our tokenizer from within llguidance, where an interrupt cannot pass.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def new_name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", "", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", "", body)

    def json(self, schema: dict[str, Any], layout: dict[str, Any], lenient: bool = False) -> str:
        escapes = _NO_UNICODE_ESCAPES if has_open_object(schema) else _ANY_ESCAPES
        settings = {"x-guidance": {**layout, **escapes, "lenient": lenient}}
        return self.rule("%json " + json.dumps(tightened(schema) | settings, ensure_ascii=False))

    def literal(self, *spellings: str) -> str:
        """Any one of them."""
        return either(" ".join(map(self._piece, filter(None, _PIECES.split(text)))) or '""' for text in spellings)

    def through(self, body: str, *ends: str) -> str:
        """A text that matches the terminal `body`, up to the first of `ends`, and then that."""
        ways = []
        for end in ends:
            if SIGIL.match(end):
                ways.append(f"{body}? {self.literal(end)}")
            else:
                first = trigger(end)
                ways.append(
                    f"{self._named('rule', '[lazy]', f'{body} {quoted(first)}')} {self.literal(end[len(first) :])}"
                )
        return either(ways)

    def _piece(self, text: str) -> str:
        if text == ID:
            return f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"
        return f"<[{self.markers.ids[text]}]>" if text in self.markers.ids else quoted(text)

    def _named(self, stem: str, options: str, body: str) -> str:
        if (key := (stem + options, body)) not in self._names:
            self._names[key] = self.new_name(stem)
            self.define(self._names[key] + options, body)
        return self._names[key]


def trigger(spelling: str) -> str:
    """The start of a spelling, after which a model must go on with it."""
    return leading_marker(spelling) or _PIECES.split(spelling)[0]


def either(ways: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(ways)) + ")"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """What it matches, Python's `re` matches too."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidArgument("a regular expression cannot end with a lone backslash")
    changes = _CLASSES | _IN_LARK
    escaped = re.sub(r"(?s)\\.|[/\n\r]", lambda found: changes.get(found[0], found[0]), pattern)
    return f"/{escaped}/" if pattern else '""'


def without(text: str) -> str:
    """For a terminal: whatever does not have this text in it."""
    return f"~({ANYTHING} {quoted(text)} {ANYTHING})"
