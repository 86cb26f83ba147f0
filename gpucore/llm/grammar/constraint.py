"""Holds a sequence to a grammar, through llguidance."""

import functools
import itertools
import re
from collections.abc import Set
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import InferenceFailed, InvalidArgument, UnsupportedModel
from gpucore.core.locking import cached_property
from gpucore.formats.extras import require
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.vocabulary import Kind
from gpucore.llm.chat.markers import Markers
from gpucore.llm.chat.reply_format import ReplyFormat
from gpucore.llm.chat.tools import Tool
from gpucore.llm.grammar.lark import ON_ONE_LINE, Lark
from gpucore.llm.grammar.reply import reply_grammar
from gpucore.llm.options import blaming

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 16  # an agent sends the same tools at each turn
_KEPT_TOOLS = 512
# Where a grammar allows all of a slice, llguidance takes its tokens without trying each. Its own slices suit only
# strings of any characters. With these, masks for a pattern such as [a-z ]{500,} are 3 to 8 times as quick.
_WORD_SLICES = "[a-z ]{1,16}", "[a-zA-Z ]{1,16}"
_MOST_DIGITS = 40  # in a row: enough for a 128-bit integer


class _Digits(NamedTuple):
    """Ends a number that has grown too long. JSON sets no limit, and a small model can write digits for ever."""

    lengths: dict[int, int]  # of the tokens that are only digits
    others: Array  # a mask of the rest
    quote: int  # a token that may come next in a text or a string, but not in a number

    @classmethod
    def of(cls, tokens: list[bytes]) -> Self:
        lengths = {token: len(data) for token, data in enumerate(tokens) if data.isdigit()}
        others = np.ones(-(-len(tokens) // 32) * 32, bool)
        others[list(lengths)] = False
        quote = tokens.index(b'"') if b'"' in tokens else 0
        return cls(lengths, np.packbits(others, bitorder="little").view(np.uint32), quote)

    def are_too_many(self, ids: list[int]) -> bool:
        """At the end of a reply."""
        run = itertools.takewhile(self.lengths.__contains__, reversed(ids[-_MOST_DIGITS:]))
        return sum(self.lengths[token] for token in run) >= _MOST_DIGITS

    def ending(self, mask: Array) -> Array:
        in_number = not mask[self.quote // 32] >> self.quote % 32 & 1
        without: Array = mask[: len(self.others)] & self.others[: len(mask)]
        return without if in_number and without.any() else mask


class GrammarConstraint:
    """A `Constraint`. Without `digits`, numbers may have any length."""

    def __init__(self, fresh: "LLMatcher", ends: Set[int], digits: _Digits | None) -> None:
        self._fresh, self._ends, self._digits = fresh, ends, digits
        self.reset()

    def write_mask(self, out: Array) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(out)]
        if self._matcher.is_error():  # its mask would end the reply as though that were complete
            raise InferenceFailed(f"the grammar could not go on: {_reason(self._matcher.get_error())}")
        if self._digits and self._digits.are_too_many(self._ids):
            mask = self._digits.ending(mask)
        out[: len(mask)] = mask

    def advance(self, token: int) -> None:
        self._ids.append(token)
        if token not in self._ends:  # a draft may have one, and llguidance rolls back only the first kind rightly
            self._matcher.consume_token(token)

    def rollback(self, count: int) -> None:
        dropped = [self._ids.pop() for _ in range(count)]
        self._matcher.rollback(sum(token not in self._ends for token in dropped))

    def reset(self) -> None:
        self._matcher = self._fresh.deep_copy()
        self._ids: list[int] = []


class Grammars:
    """Compiles grammars for one vocabulary. llguidance is imported, and given that vocabulary, only for the first."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def constraint(self, form: ReplyFormat) -> GrammarConstraint:
        """Refuses whatever it could not enforce."""
        with blaming("tools"):
            for tool in form.toolset.tools.values() if form.toolset else ():
                self._check(tool)
        option = "json_schema" if form.json_schema is not None else "regex" if form.regex is not None else "tools"
        with blaming(option):
            try:
                matcher = self._compiled(reply_grammar(form))
            except RecursionError:
                raise InvalidArgument(f"{option} cannot be enforced: it is nested too deeply") from None
            if isinstance(matcher, str):
                raise InvalidArgument(f"{option} cannot be enforced: {matcher}")
        return GrammarConstraint(matcher, self._tokenizer.end_ids, self._indexed[1] if form.regex is None else None)

    def _check(self, tool: Tool) -> None:
        lark = Lark(self._markers)
        if fault := _fault(lark.source(lark.json(tool.parameters, ON_ONE_LINE, tool.lenient))):
            hint = "" if tool.lenient else '; with "strict": false in the tool, unsupported keywords are passed over'
            raise InvalidArgument(f"the parameters of the tool {tool.name} cannot be enforced: {fault}{hint}")

    def _compile(self, grammar: str) -> "LLMatcher | str":
        """Or what is wrong with it."""
        guidance = require("llguidance")
        limits = guidance.LLParserLimits(verbose_errors=False)
        matcher: LLMatcher = guidance.LLMatcher(self._indexed[0], grammar, log_level=0, limits=limits)
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        return _reason(trial.get_error()) if trial.is_error() else matcher

    @cached_property
    def _indexed(self) -> tuple["LLTokenizer", _Digits]:
        tokenizer, guidance = self._tokenizer, require("llguidance")
        if not (ends := sorted(tokenizer.end_ids)):
            raise UnsupportedModel("this model has no token that ends a reply, so a grammar could not end one")
        tokens = list(map(tokenizer.stream().bytes_of, range(len(tokenizer))))
        kinds, structural = tokenizer.vocabulary.kinds, {*ends, *self._markers.sigils}
        # Text never matches a special token. llguidance marks those with a first byte of 255, which UTF-8 lacks.
        special = [
            token
            for token, data in enumerate(tokens)
            if kinds[token] == Kind.CONTROL or token in structural or data[:1] in (b"", b"\xff")
        ]
        for token in special:
            tokens[token] = b"\xff<%d>" % token
        description: Any = SimpleNamespace(
            tokens=tokens, special_token_ids=special, eos_token_id=ends[0], bos_token_id=None
        )
        slices = [*guidance.LLTokenizer.general_slices(), *_WORD_SLICES]
        indexed = guidance.LLTokenizer(guidance.TokenizerWrapper(description), eos_token=ends, slices=slices)
        return indexed, _Digits.of(tokens)


@functools.lru_cache(_KEPT_TOOLS)
def _fault(grammar: str) -> str:
    return _reason(require("llguidance").LLMatcher.validate_grammar(grammar))


def _reason(error: str) -> str:
    """llguidance's message, without the grammar that it quotes, which the caller never wrote."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d+ )?\s*\||\s*\^*$", line)]
    return re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(lines))[:500]
