"""Tells the reasoning, the text and the tool calls of a reply apart, token by token."""

import codecs
import secrets
import string
from collections.abc import Iterable, Sequence

import attrs

from gpucore.formats.streaming import StopFilter, TextStream
from gpucore.formats.syntax import ID, ID_LENGTH, Reasoning
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.vocabulary import Kind, SpacePrefix
from gpucore.llm.chat.argument_parser import ArgumentReader
from gpucore.llm.chat.reply_format import ReplyFormat, Start
from gpucore.llm.chat.scanner import Reading, Scanner
from gpucore.llm.chat.tools import Toolset

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@attrs.frozen
class ToolCallDelta:
    """A piece of a tool call. The first has its `id` and `name`, and the `arguments` of all join to a JSON object."""

    index: int  # of the call, from 0 in the reply
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class PlainReply(TextStream):
    """What takes the place of a `ReplyParser` for a reply that is all text."""

    __slots__ = ()
    calls = 0

    def __init__(self, tokenizer: Tokenizer, previous: int, stop: Iterable[str]) -> None:
        super().__init__(tokenizer.vocabulary, previous, StopFilter(stop), skip_special=True)

    def take_parts(self) -> tuple[str, tuple[ToolCallDelta, ...]]:
        return "", ()


class ReplyParser:
    """Like a `TextStream`, but it gives only the answer's text. `take_parts` has the rest.

    Stop strings apply only to free text, so they cannot cut what a grammar has promised.
    """

    def __init__(self, form: ReplyFormat, tokenizer: Tokenizer, stop: Iterable[str] = ()) -> None:
        self._form, self._markers, self._vocabulary = form, form.markers, tokenizer.vocabulary
        self._bytes_of = tokenizer.stream(skip_special=True).bytes_of
        self._utf8, self._scanner = _Utf8Decoder("replace"), Scanner()
        self._stop = StopFilter(stop if form.free_text else ())
        self._openers = form.openers if form.toolset and form.toolset.tools else ()
        self.decoded = 0  # characters of the answer so far
        self.calls = 0  # that have begun
        self._text = self._reasoning = ""  # not yet taken
        self._deltas: list[ToolCallDelta] = []
        self._space = ""  # held back, since it is dropped at the end of reasoning and before a call
        self._reasoning_now = self._calling = False
        self._reader = self._reply()

    @property
    def stopped(self) -> bool:
        return self._stop.stopped

    def push(self, token: int) -> str:
        """The answer's new text."""
        if sigil := self._markers.sigils.get(token):
            self._feed(self._utf8.decode(b"", final=True) + sigil)
        else:
            self._feed(self._utf8.decode(self._bytes_of(token)))
        if self._vocabulary.kinds[token] == Kind.CONTROL and not (self._reasoning_now or self._calling):
            self._text += self._stop.push_hidden(self._vocabulary.tokens[token])
        text, self._text = self._text, ""
        return text

    def finish(self) -> str:
        """The text still held back. A call that was cut short stays unfinished."""
        self._feed(self._utf8.decode(b"", final=True))
        if not self._calling:
            self._scanner.ended = True
            self._feed("")
            self._give(self._space)
        text, self._text = self._text, ""
        return text + self._stop.flush()

    def take_parts(self) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """The reasoning and the pieces of calls that have come since the last time."""
        parts = self._reasoning, tuple(self._deltas)
        self._reasoning, self._deltas = "", []
        return parts

    def _feed(self, text: str) -> None:
        self._scanner.unread += text
        next(self._reader, None)

    def _reply(self) -> Reading[None]:
        form, scanner, syntax = self._form, self._scanner, self._form.reasoning
        in_text = form.openers_in_text if self._openers else ()
        start, framed = form.start, bool(syntax and syntax.turn)
        if form.free_text and start is Start.BEFORE and self._vocabulary.model.prefix is not SpacePrefix.NEVER:
            yield from self._drop(" ")  # SentencePiece's own
        while not self._calling:  # once for each message, where a reply has several
            if start is not Start.IN_TEXT:
                if syntax:
                    yield from self._any_reasoning(syntax, start)
                if (yield from scanner.take(self._openers)):
                    break
                frames = self._markers.spell_all(syntax.answer) if syntax else ()
                framed = bool((yield from scanner.take([frame for frame in frames if frame])))
            if form.json_schema is not None:
                yield from scanner.skip_space()
            ends = [self._markers.spell(syntax.answer_end)] if syntax and framed and form.free_text else []
            if not (found := (yield from scanner.until([*ends, *in_text], self._add_text))):
                return
            start, self._calling = Start.BEFORE, found in in_text
        if form.toolset and not self.stopped:
            self._calling = True
            self._text += self._stop.flush()
            yield from self._calls(form.toolset)

    def _any_reasoning(self, syntax: Reasoning, start: Start) -> Reading[None]:
        scanner, opener = self._scanner, [self._markers.spell(syntax.open)]
        begun = start is Start.IN_REASONING or bool((yield from scanner.take(opener)))
        while begun:
            self._reasoning_now = True
            yield from scanner.skip_space()
            yield from scanner.until([self._markers.spell(syntax.close)], self._add_reasoning)
            self._reasoning_now, self._space = False, ""
            if self._form.regex is None:
                yield from scanner.skip_space()
            elif syntax.blank_line:
                yield from self._drop("\n")
                yield from self._drop("\n")
            begun = bool(syntax.turn and (yield from scanner.take(opener)))

    def _calls(self, toolset: Toolset) -> Reading[None]:
        syntax = toolset.syntax
        reader = ArgumentReader(self._scanner, syntax.notation, self._markers, self._add_arguments)
        between = [spelling.rpartition(ID)[2] for spelling in self._markers.spell_all(syntax.between)]
        while True:
            name = yield from self._name(self._markers.spell_all(syntax.after_name))
            self._deltas.append(ToolCallDelta(self.calls, "", _new_id(), name))
            self.calls += 1
            yield from reader.arguments(toolset.tools[name].parameters)
            yield from self._scanner.until(between)

    def _name(self, spellings: Sequence[str]) -> Reading[str]:
        """Reads on to the arguments, past any id that the model makes up."""
        after_id = {spelling.partition(ID)[0]: spelling.partition(ID)[2] for spelling in spellings}
        pieces: list[str] = []
        if rest := after_id[(yield from self._scanner.until(list(after_id), pieces.append))]:
            yield from self._scanner.until([rest])
        return "".join(pieces)

    def _drop(self, character: str) -> Reading[None]:
        if (yield from self._scanner.peek()) == character:
            yield from self._scanner.read()

    def _add_reasoning(self, text: str) -> None:
        self._reasoning += self._up_to_space(self._markers.show(text))

    def _add_text(self, text: str) -> None:
        text = self._markers.show(text)
        self._give(self._up_to_space(text) if self._openers else text)

    def _add_arguments(self, text: str) -> None:
        if self._deltas and (last := self._deltas[-1]).index == self.calls - 1:
            self._deltas[-1] = ToolCallDelta(last.index, last.arguments + text, last.id, last.name)
        elif text:
            self._deltas.append(ToolCallDelta(self.calls - 1, text))

    def _up_to_space(self, text: str) -> str:
        text = self._space + text
        given = text.rstrip()
        self._space = text[len(given) :]
        return given

    def _give(self, text: str) -> None:
        self.decoded += len(text)
        self._text += self._stop.push(text)


def _new_id() -> str:
    """Of the one form that every template takes."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
