"""Turning ids into text one at a time, and ending that text at a stop string."""

import codecs
from collections.abc import Iterable, Sequence, Set

from gpucore.core.errors import InvalidArgument
from gpucore.formats.text_lists import list_items
from gpucore.formats.vocabulary import Kind, SpacePrefix, Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_WHOLE = frozenset({Kind.CONTROL.value, Kind.USER_DEFINED.value})  # never part of a run of text
_UNUSED, _CONTROL = Kind.UNUSED.value, Kind.CONTROL.value
_SHOWN, _HIDDEN_START, _HIDDEN_REST = "s", "H", "h"  # what a held character is


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop if isinstance(stop, Set) else list_items(stop, "stop") if isinstance(stop, Iterable) else [stop])
    if not all(isinstance(text, str) and text for text in stops):
        raise InvalidArgument(f"stop must be a string or several, none of them empty, not {stop!r}")
    return stops


class StopFilter:
    """Passes text through up to the first stop string, holding back whatever may be the start of one.

    Hidden text, that of a special token, never comes out. A stop string is found with it or without it, but never
    starts in the middle of it: "<|im_start|>user" stops there, and "start" does not.
    """

    def __init__(self, stop: str | Iterable[str] | None) -> None:
        self._stops = stop_strings(stop)
        self._initials = {text[0] for text in self._stops}
        self._held = self._kinds = ""  # of equal length
        self.stopped = False

    def push(self, text: str) -> str:
        """As much text as is now certain to come before any stop string."""
        if not (self._held or self.stopped) and self._initials.isdisjoint(text):
            return text
        return self._add(text, _SHOWN * len(text))

    def push_hidden(self, text: str) -> str:
        return self._add(text, _HIDDEN_START.ljust(len(text), _HIDDEN_REST)) if text and self._stops else ""

    def flush(self) -> str:
        """What was held back, now that nothing more will come."""
        return "" if self.stopped else self._release(len(self._held))

    def _add(self, text: str, kinds: str) -> str:
        if self.stopped:
            return ""
        self._held, self._kinds = self._held + text, self._kinds + kinds
        readings: list[Sequence[int]] = [range(len(self._held))]  # each lists places in the held text
        if _HIDDEN_START in self._kinds:
            readings.append([place for place, kind in enumerate(self._kinds) if kind == _SHOWN])
        complete, begun = [], [len(self._held)]
        for places in readings:
            read = "".join([self._held[place] for place in places])
            for at, start in enumerate(places):
                if read[at] in self._initials and self._kinds[start] != _HIDDEN_REST:
                    rest = read[at:]
                    complete += [(places[at + len(stop) - 1], start) for stop in self._stops if rest.startswith(stop)]
                    begun += [start for stop in self._stops if stop.startswith(rest)]
        self.stopped = bool(complete)
        # The first to be complete wins, so that the result is the same however the text was divided.
        return self._release(min(complete)[1] if complete else min(begun))

    def _release(self, count: int) -> str:
        shown = "".join([self._held[place] for place in range(count) if self._kinds[place] == _SHOWN])
        self._held, self._kinds = self._held[count:], self._kinds[count:]
        return shown


class TextStream:
    """The text of one sequence, as its ids arrive. Made by `Tokenizer.stream`."""

    # These refuse other assignments, as Sealed would, but at no cost to each token.
    __slots__ = "_decoded", "_prefix", "_skip_special", "_starts_run", "_stop", "_utf8", "_vocabulary"

    def __init__(self, vocabulary: Vocabulary, previous: int | None, stop: StopFilter, skip_special: bool) -> None:
        self._vocabulary = vocabulary
        self._prefix = vocabulary.model.prefix
        self._utf8 = _Utf8Decoder("replace")
        self._stop = stop
        self._decoded = 0
        self._skip_special = skip_special
        self._starts_run = previous is None or self._kind(previous) in _WHOLE

    @property
    def decoded(self) -> int:
        """The characters so far, those held back included."""
        return self._decoded

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared. No more text comes after that."""
        return self._stop.stopped

    def push(self, token_id: int) -> str:
        """The new text, which is empty while a character or a possible stop string is incomplete."""
        data, kind = self.bytes_of(token_id), self._vocabulary.kinds[token_id]
        if kind in _WHOLE:
            self._starts_run |= self._prefix is not SpacePrefix.FIRST
        elif self._starts_run:
            data = data if self._prefix is SpacePrefix.NEVER else data.removeprefix(b" ")
            self._starts_run = False
        if kind == _CONTROL and self._skip_special:
            return self._stop.push_hidden(self._vocabulary.tokens[token_id])
        self._decoded += len(text := self._utf8.decode(data))
        return self._stop.push(text)

    def bytes_of(self, token_id: int) -> bytes:
        """A token as it reads in the middle of a text, which may be part of a character. The stream is unchanged."""
        kind = self._kind(token_id)
        if kind == _UNUSED or (kind == _CONTROL and self._skip_special):
            return b""
        token = self._vocabulary.tokens[token_id]
        return token.encode() if kind == _CONTROL else self._vocabulary.model.spell(token, kind)

    def finish(self) -> str:
        """The text still held back; call it after the last id. An unfinished character becomes U+FFFD."""
        return self._stop.push(self._utf8.decode(b"", final=True)) + self._stop.flush()

    def _kind(self, token_id: int) -> int:
        kinds = self._vocabulary.kinds
        try:
            if token_id >= 0:
                return kinds[token_id]
        except (IndexError, TypeError):
            pass
        raise InvalidArgument(f"{token_id!r} is not a token id; those are whole numbers from 0 to {len(kinds) - 1}")
