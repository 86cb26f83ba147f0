"""Text in which a marker's own token can be told from the same characters, spelled out by other tokens."""

import re

from gpucore.formats.syntax import MARKER, MARKERS, Spellings
from gpucore.formats.vocabulary import Vocabulary

_FIRST_SIGIL = 0xD800  # lone surrogates, which no decoded text has
SIGIL = re.compile("[\ud800-\udfff]")


class Markers:
    """Each marker that a vocabulary holds whole is written as one character, its sigil. The others stay as they are."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.sigils: dict[int, str] = {}  # by token id
        self.ids: dict[str, int] = {}  # by sigil
        self._by_marker: dict[str, str] = {}
        self._shown: dict[int, str] = {}
        for code, marker in enumerate(MARKERS, _FIRST_SIGIL):
            if (token := vocabulary.control.get(marker, vocabulary.added.get(marker))) is not None:
                self.sigils[token] = self._by_marker[marker] = chr(code)
                self.ids[chr(code)] = token
                self._shown[code] = "" if marker in vocabulary.control else marker

    def spell(self, text: str) -> str:
        """A part of a family's syntax, with sigils."""
        return MARKER.sub(lambda found: self._by_marker.get(found[0], found[0]), text)

    def spell_all(self, spellings: Spellings) -> Spellings:
        return tuple(map(self.spell, spellings))

    def show(self, text: str) -> str:
        """As a reader sees it, where markers have no meaning: without the special ones."""
        return text.translate(self._shown)


def leading_marker(text: str) -> str:
    """The marker or sigil that a text starts with, or else ""."""
    found = SIGIL.match(text) or MARKER.match(text)
    return found[0] if found else ""
