"""The tokens of a reply, and the sequence that the engine makes them from."""

import copy
import functools
import itertools
import secrets
import zlib
from collections.abc import Callable, Hashable
from typing import Literal, TypeAlias

import attrs

from gpucore.core.dtypes import Array
from gpucore.core.errors import InferenceFailed
from gpucore.formats.tokenizer import Tokenizer
from gpucore.llm.chat.parser import PlainReply, ReplyParser, ToolCallDelta
from gpucore.llm.history import History
from gpucore.llm.options import Options
from gpucore.llm.steering import Constraint, Guide

FinishReason: TypeAlias = Literal["stop", "tool_calls", "length", "cancelled", "error"]

_numbers = itertools.count()


@attrs.frozen
class ScoredToken:
    """A token of a prompt, and how likely the model found it."""

    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest ids there, with their log-probabilities

    @classmethod
    def of(cls, ids: list[int], logprobs: list[float]) -> "ScoredToken":
        """From a row of `ops.log_probabilities`: the token itself comes first, and then the alternatives."""
        return cls(ids[0], logprobs[0], tuple(zip(ids[1:], logprobs[1:], strict=True)))


@attrs.frozen
class Token:
    """One generated token. The one that ends a turn comes too, with no text of its own."""

    id: int
    text: str  # what it adds to the reply: empty while a character or a possible stop string is incomplete
    index: int  # from 0, in the reply
    logprob: float  # the model's own, before any option
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest ids, with their log-probabilities
    finish_reason: FinishReason | None = None  # on the last token
    offset: int = 0  # where its own characters start in the reply, even if they are held back
    reasoning: str = ""  # what it adds to the reasoning, which is no part of the text
    tool_calls: tuple[ToolCallDelta, ...] = ()


class Sequence:
    """A request as the engine sees it. Only the thread whose turn it is changes it, but for what is wanted of it."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        tokenizer: Tokenizer,
        context: int,
        constraint: Constraint | None = None,
        new_parser: Callable[[], ReplyParser] | None = None,  # for a reply that is more than free text
    ) -> None:
        self.ids, self.prompt_tokens, self.options = prompt, len(prompt), options
        self.guide = Guide.of(options, constraint)
        room = max(context - len(prompt), 1)
        self.end = len(prompt) + (room if options.max_tokens is None else min(options.max_tokens, room))
        self.seed = secrets.randbits(32) if options.seed is None else zlib.crc32(hex(options.seed).encode())
        self.tokens: list[Token] = []
        self.error: BaseException | None = None
        self.logits: Array | None = None  # if set, it is filled for every position, and nothing is generated
        self.prompt_logprobs: list[ScoredToken] = []  # from its second token on, if the options ask for them
        self.finish_reason: FinishReason | None = "length" if options.max_tokens == 0 and not self.to_score else None

        self.number = next(_numbers)  # in order of arrival
        self.caller: Hashable | None = None  # the same for all of one call; None until somebody asks for it
        self.asked_at = 0  # when that first happened, on the count of `number`
        self.given = 0  # tokens that its reader has taken
        self.wanted: float = 0  # once asked for, it pauses at so many tokens
        self.overtaken = 0  # by later sequences, while it waited for pages

        self.pages: list[int] = []
        self.window_pages: list[int] = []  # in sliding-window layers, where those have a cache of their own
        self.window_start = 0  # the index of the first of them among its pages
        self.slot: int | None = None  # of its recurrent state
        self.snapshots: dict[int, int] = {}  # the slots that have, or will get, the state after so many tokens instead
        self.digests: list[bytes] = []  # of its whole pages, as far as they have been needed
        self.cached = 0  # positions whose keys and values are in its pages, or on their way there
        self.verified = 0  # those known to have given finite logits
        self.prefill_end = 0  # it takes steps once so many are cached
        self.reused = 0  # those of the prompt that an earlier sequence computed
        self.draft: list[int] = []  # a guess at its next tokens, while a pass verifies it
        self.drafted = self.accepted = 0  # tokens in all its drafts, and those that were right
        self.history = History()  # of the cached positions
        self.script: History | None = None  # how its prompt was computed before, if it is to be so again

        new_plain = functools.partial(PlainReply, tokenizer, prompt[-1], options.stop)
        self._new_text: Callable[[], PlainReply | ReplyParser] = new_parser or new_plain
        self._text = self._new_text()
        self._ends = frozenset() if options.ignore_eos else tokenizer.end_ids

    @property
    def pending(self) -> int:
        """The tokens that the model has yet to see."""
        return len(self.ids) - self.cached

    @property
    def to_score(self) -> int:
        """How many positions, from the first, must give their logits. It is 0 once they have."""
        if self.logits is not None:
            return len(self.ids)
        unscored = self.options.prompt_logprobs and len(self.prompt_logprobs) < self.prompt_tokens - 1
        return self.prompt_tokens - 1 if unscored else 0

    @property
    def prefilling(self) -> bool:
        """Whether it needs a pass of its own before it can take steps."""
        return self.cached < self.prefill_end or self.script is not None

    @property
    def paused(self) -> bool:
        """Whether it has run as far ahead of its reader as it may."""
        return len(self.tokens) >= self.wanted and self.caller is not None

    def shadow(self) -> "Sequence":
        """Its ids and its way of sampling, for another model to go on from."""
        shadow = copy.copy(self)
        shadow.ids, shadow.digests, shadow.guide = self.ids.copy(), self.digests.copy(), None
        shadow._forget_pages()
        return shadow

    def claim(self, caller: Hashable | None) -> None:
        """Somebody asks for it for the first time."""
        self.asked_at = next(_numbers)
        self.caller = self.number if caller is None else caller

    def accept(self, ids: list[int], logprobs: list[float]) -> None:
        """Take a row of what `ops.sample` gave."""
        token, count = ids[0], self.options.logprobs
        self.verified = len(self.ids)
        self.ids.append(token)
        ended, offset = token in self._ends, self._text.decoded
        text = "" if ended else self._text.push(token)
        reason: FinishReason | None = None
        if ended or self._text.stopped or len(self.ids) >= self.end:
            text += self._text.finish()
            reason = "stop" if ended or self._text.stopped else "length"
        parts = self._text.take_parts()
        if ended and self._text.calls:
            reason = "tool_calls"
        alternatives = tuple(zip(ids[1 : 1 + count], logprobs[1 : 1 + count], strict=True)) if count else ()
        self.tokens.append(Token(token, text, len(self.tokens), logprobs[0], alternatives, reason, offset, *parts))
        if reason:
            self.finish(reason)

    def confirms(self, token: int) -> bool:
        """Whether its draft goes on with the token that it has just accepted, so that the next row counts too."""
        if self.finish_reason or self.draft[:1] != [token]:
            self.draft = []
            return False
        self.draft, self.cached, self.accepted = self.draft[1:], self.cached + 1, self.accepted + 1
        return True

    def recover(self) -> None:
        """Forget its pages, and undo or complete an `accept` that was interrupted."""
        self._forget_pages()
        if self.guide:
            self.guide.reset()
        given = self.prompt_tokens + len(self.tokens)
        if len(self.ids) > given:
            self._text = self._new_text()
            for token in self.tokens:
                self._text.push(token.id)
            self._text.take_parts()  # its tokens have those
            del self.ids[given:]
        if self.tokens and (reason := self.tokens[-1].finish_reason):
            self.finish(reason)
        elif len(self.ids) >= self.end and not self.to_score:
            self.finish("length")

    def _forget_pages(self) -> None:
        self.pages, self.cached, self.verified, self.draft = [], 0, 0, []
        self.window_pages, self.window_start, self.slot, self.snapshots = [], 0, None, {}

    def fail_as_not_finite(self) -> None:
        cause = f"the model's logits are not finite within {len(self.ids)} tokens; its weights may be damaged"
        self.finish("error", InferenceFailed(cause))

    def finish(self, reason: FinishReason, error: BaseException | None = None) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, reason
