"""Runs the grammar and the parser of a reply with no model: over a given text, or by choosing tokens at random."""

from typing import NamedTuple

import numpy as np
from gguf import TokenType

from gpucore.formats.syntax import MARKERS
from gpucore.formats.tokenizer import Tokenizer
from gpucore.llm import ChatOptions, Options
from gpucore.llm.chat.markers import Markers
from gpucore.llm.chat.parser import ReplyParser
from gpucore.llm.chat.prompt import render_chat, reply_format
from gpucore.llm.grammar.constraint import Grammars
from support.gguf_models import write_vocabulary

ENDS = ["<|eot_id|>", "<|end_of_text|>", "<turn|>", "<|tool_response>", "<|call|>", "<|return|>"]
# Real vocabularies have tokens that cross from one part of a reply into the next.
_JOINED = [
    '{"',
    '"}',
    '",',
    '":',
    '"}}',
    "}]",
    "</",
    ">Ċ",
    "ĊĊ",
    "Ċ</",
    '":Ġ"',
    "')",
    "',",
    ")]",
    "={",
    ".<",
    "Ġ{",
    "Ċ<",
]
ASK = [{"role": "user", "content": "Hi"}]


def marker_tokenizer(path, whole=True):
    """With a token for each marker, or else with none, so that a model would spell them out."""
    extra = dict.fromkeys(_JOINED, TokenType.NORMAL) | dict.fromkeys(ENDS, TokenType.CONTROL)
    if whole:
        extra |= dict.fromkeys([*MARKERS, "<tool_response>", "</tool_response>"], TokenType.USER_DEFINED)
    return Tokenizer.from_gguf(write_vocabulary(path, "qwen2", extra))


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, str]]  # names and arguments


class Replier:
    def __init__(self, tokenizer):
        self.tokenizer, self._markers = tokenizer, Markers(tokenizer.vocabulary)
        self._grammars = Grammars(tokenizer, self._markers)
        self.spellings = list(map(tokenizer.stream().bytes_of, range(len(tokenizer))))
        self._byte_ids = {data[0]: token for token, data in enumerate(self.spellings) if len(data) == 1}
        closing = np.array([bool(set(data) & set(b"\"'}])<>,\n")) for data in self.spellings])
        self._weights = np.where(closing, 6.0, 1.0)
        self._weights[list(self._markers.sigils)] = 40
        self._weights[list(tokenizer.end_ids)] = 3

    def ask(self, template, messages=ASK, json_schema=None, regex=None, **keywords):
        self.tokenizer.chat_template = template
        self.prompt = render_chat(self.tokenizer, messages, ChatOptions(**keywords), 10**6)
        options = Options(json_schema=json_schema, regex=regex)
        self.form = reply_format(self.tokenizer, self._markers, self.prompt, options)
        self._constraint = self._grammars.constraint(self.form) if self.form and self.form.constrained else None
        return self

    def encode(self, text, bytewise=False):
        ids = self.tokenizer.encode(text, parse_special=True)
        return self.bytewise(ids) if bytewise else ids

    def bytewise(self, ids):
        pieces = [
            [token] if token in self._markers.sigils else map(self._byte_ids.get, self.spellings[token])
            for token in ids
        ]
        return [token for piece in pieces for token in piece]

    def accepts(self, text):
        """As a whole reply."""
        self._constraint.reset()
        for token in self.encode(text):
            if not self._allowed()[token]:
                return False
            self._constraint.advance(token)
        return self._allowed()[list(self.tokenizer.end_ids)].all()

    def wander(self, random, most=600):
        """The ids of a reply that the grammar allows, or None if it grew too long."""
        self._constraint.reset()
        ids = []
        while len(ids) < most:
            if (token := self._choose(random)) in self.tokenizer.end_ids:
                return ids
            ids.append(token)
            self._constraint.advance(token)
        return None

    def survives_drafts(self, ids, random):
        """Whether a reply's masks stay the same when other tokens are tried, and taken back, before each of its own."""
        self._constraint.reset()
        for token in ids:
            before, count = self._allowed(), random.randint(1, 4)
            for _ in range(count):
                self._constraint.advance(self._choose(random))
            self._allowed()
            self._constraint.rollback(count)
            if (self._allowed() != before).any() or not before[token]:
                return False
            self._constraint.advance(token)
        return True

    def parse(self, ids, stop=()):
        parser = ReplyParser(self.form, self.tokenizer, stop)
        reasoning, text, calls = "", "", []
        for token in [*ids, None]:
            text += parser.finish() if token is None else parser.push(token)
            thought, deltas = parser.take_parts()
            reasoning += thought
            for delta in deltas:
                if delta.name:
                    calls.append((delta.name, ""))
                calls[delta.index] = (calls[delta.index][0], calls[delta.index][1] + delta.arguments)
        return Parsed(reasoning, text, calls)

    def _choose(self, random):
        shares = np.cumsum(self._weights * self._allowed())
        return int(shares.searchsorted(random.random() * shares[-1], side="right"))

    def _allowed(self):
        mask = np.zeros(-(-len(self.tokenizer) // 32), np.uint32)
        self._constraint.write_mask(mask)
        return np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(self.tokenizer)]
