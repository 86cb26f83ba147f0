"""Cutting a text at natural breaks into pieces that fit a model."""

import re
from collections.abc import Callable, Generator, Sequence

import attrs

from gpucore.core.errors import InvalidArgument

_USUAL, _AMPLE = 4, 16  # characters a token: the first guess, and the most that is guessed
_AIM = 0.95  # of the room, so that most guesses fit
# Best first. The leading `.*` finds the last of each.
_BREAKS = [
    re.compile(f"(?s).*(?:{pattern})")
    for pattern in (
        r"\n[ \t\r]{0,8}\n|[\f\u2029]",  # a paragraph
        r"[.!?\u2026\u061f\u0964][\"')\]\u2019\u201d]?\s|[\u3002\uff01\uff1f][\u300d\u300f\u201d]?",  # a sentence
        r"[\n\r]",
        r"[,;:]\s|[\u3001\uff0c\uff1b]",  # a clause
        r"\s",
        r"[!-/:-@]",  # punctuation
    )
]


@attrs.frozen
class Piece:
    """Part of a text: `text` is `whole[start:end]`."""

    text: str
    start: int
    end: int


def split(texts: Sequence[str], count: Callable[[list[str]], list[int]], room: int) -> list[list[Piece]]:
    """For each text, pieces that follow one another without a gap, none with a `count` of tokens over `room`.

    A piece starts where the last one ended, so the texts advance side by side to give the tokenizer's threads a batch.
    """
    pieces: list[list[Piece]] = [[] for _ in texts]
    cutters = [_cut(text, room, own) for text, own in zip(texts, pieces, strict=True)]
    candidates = {cutter: next(cutter) for cutter in cutters}
    while candidates:
        for cutter, tokens in zip(list(candidates), count(list(candidates.values())), strict=True):
            try:
                candidates[cutter] = cutter.send(tokens)
            except StopIteration:
                del candidates[cutter]
    return pieces


def _cut(text: str, room: int, pieces: list[Piece]) -> Generator[str, int, None]:
    """Fills `pieces`. It yields each candidate for one, and is sent that one's count of tokens.

    Each piece's length is guessed from the one before, so most of the text is tokenised once.
    """
    start, size = 0, _USUAL * room
    while start < len(text):
        end, tokens = yield from _fit(text, start, size, room)
        pieces.append(Piece(text[start:end], start, end))
        size = int(_AIM * room * min((end - start) / max(tokens, 1), _AMPLE)) + 1
        start = end


def _fit(text: str, start: int, size: int, room: int) -> Generator[str, int, tuple[int, int]]:
    """The end and the tokens of a piece of about `size` characters, or of more or fewer if that guess is bad."""
    may_grow = True
    while True:
        end = _last_break(text, start + size // 2, start + size)
        tokens = yield text[start:end]
        if tokens <= room:
            if end == len(text) or 3 * tokens >= room or not may_grow:
                return end, tokens
            size *= 2
        elif end - start > 1:
            size, may_grow = (end - start) * 7 // 8, False
        else:
            raise InvalidArgument(f"the character at {start} does not fit a piece of {room} tokens")


def _last_break(text: str, least: int, most: int) -> int:
    if most >= len(text):
        return len(text)
    matches = (pattern.match(text, least, most) for pattern in _BREAKS)
    return next((match.end() for match in matches if match), most)
