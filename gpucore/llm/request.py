"""What a caller asks for, the tokens that come back, and the sequence that turns one into the other."""

import itertools
import math
import numbers
import secrets
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import attrs

from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, suggest
from gpucore.formats.streaming import stop_strings
from gpucore.formats.tokenizer import Tokenizer
from gpucore.llm.history import History

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]
Validator: TypeAlias = Callable[[Any, "attrs.Attribute[Any]", Any], None]
Record = TypeVar("Record", bound=attrs.AttrsInstance)

MAX_ALTERNATIVES = 20
_numbers = itertools.count()


class BadOption(InvalidArgument):
    """An InvalidArgument that knows which option is at fault."""

    option: str

    @classmethod
    def of(cls, field: "attrs.Attribute[Any]", wanted: str, value: Any) -> "BadOption":
        error = cls(f"{field.name} must be {wanted}, not {value!r}")
        error.option = field.name
        return error


def from_keywords(record: type[Record], given: Mapping[str, Any]) -> Record:
    if unknown := given.keys() - (known := attrs.fields_dict(record)):
        raise InvalidArgument(suggest("option", min(unknown), known))
    return record(**given)


def whole_number(least: float = -math.inf, most: float = math.inf, *, optional: bool = False) -> Validator:
    return _within((int, numbers.Integral), "a whole number", least, most, optional)


def _number(least: float, most: float) -> Validator:
    return _within((float, int, numbers.Real), "a number", least, most, False)


def _within(kind: Any, noun: str, least: float, most: float, optional: bool) -> Validator:
    """`kind` lists the built-in types first, since testing for an abstract one is slow."""

    def validate(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        if not (optional and value is None) and not (isinstance(value, kind) and least <= value <= most):
            span = (
                "" if least == -math.inf else f" from {least:.10g} " + ("up" if most == math.inf else f"to {most:.10g}")
            )
            raise BadOption.of(field, noun + span, value)

    return validate


def _truth(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if value not in (True, False):
        raise BadOption.of(field, "True or False", value)


@attrs.frozen(kw_only=True)
class Options:
    """The keywords of `generate` and `chat`. By default, each token is the likeliest one."""

    max_tokens: int | None = attrs.field(default=None, validator=whole_number(0, optional=True))
    temperature: float = attrs.field(default=0.0, validator=_number(0, 1e6))
    top_k: int = attrs.field(default=0, validator=whole_number(0, 2**31))
    top_p: float = attrs.field(default=1.0, validator=_number(0, 1))
    min_p: float = attrs.field(default=0.0, validator=_number(0, 1))
    repetition_penalty: float = attrs.field(default=1.0, validator=_number(1e-6, 1e6))
    seed: int | None = attrs.field(default=None, validator=whole_number(optional=True))
    stop: tuple[str, ...] = attrs.field(default=(), converter=stop_strings)
    logprobs: int = attrs.field(default=0, validator=whole_number(0, MAX_ALTERNATIVES))  # alternatives for each token
    ignore_eos: bool = attrs.field(default=False, validator=_truth)
    parse_special: bool = attrs.field(default=False, validator=_truth)  # in a prompt that is given as text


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


class Sequence:
    """A request as the engine sees it. Only the thread whose turn it is changes it, but for what is wanted of it."""

    def __init__(self, prompt: list[int], options: Options, tokenizer: Tokenizer, context: int) -> None:
        self.ids, self.prompt_tokens, self.options = prompt, len(prompt), options
        room = max(context - len(prompt), 1)
        self.end = len(prompt) + (room if options.max_tokens is None else min(options.max_tokens, room))
        self.seed = secrets.randbits(32) if options.seed is None else zlib.crc32(hex(options.seed).encode())
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = "length" if options.max_tokens == 0 else None
        self.error: BaseException | None = None
        self.logits: Array | None = None  # if set, it is filled for every position, and nothing is generated

        self.number = next(_numbers)  # in order of arrival
        self.caller: Hashable | None = None  # the same for all of one call; None until somebody asks for it
        self.asked_at = 0  # when that first happened, on the count of `number`
        self.given = 0  # tokens that its reader has taken
        self.wanted: float = 0  # once asked for, it pauses at so many tokens
        self.overtaken = 0  # by later sequences, while it waited for pages

        self.pages: list[int] = []
        self.window_pages: list[int] = []  # in sliding-window layers, where those have a cache of their own
        self.window_start = 0  # the index of the first of them among its pages
        self.digests: list[bytes] = []  # of its whole pages, as far as they have been needed
        self.cached = 0  # positions whose keys and values are in its pages, or on their way there
        self.verified = 0  # those known to have given finite logits
        self.prefill_end = 0  # it takes steps once so many are cached
        self.reused = 0  # those of the prompt that an earlier sequence computed
        self.history = History()  # of the cached positions
        self.script: History | None = None  # how its prompt was computed before, if it is to be so again

        self._tokenizer = tokenizer
        self._text = tokenizer.stream(after=prompt, stop=options.stop, skip_special=True)
        self._ends = frozenset() if options.ignore_eos else tokenizer.end_ids

    @property
    def pending(self) -> int:
        """The tokens that the model has yet to see."""
        return len(self.ids) - self.cached

    @property
    def prefilling(self) -> bool:
        """Whether it needs a pass of its own before it can take steps."""
        return self.cached < self.prefill_end or self.script is not None

    @property
    def paused(self) -> bool:
        """Whether it has run as far ahead of its reader as it may."""
        return len(self.tokens) >= self.wanted and self.caller is not None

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
        alternatives = tuple(zip(ids[1 : 1 + count], logprobs[1 : 1 + count], strict=True)) if count else ()
        self.tokens.append(Token(token, text, len(self.tokens), logprobs[0], alternatives, reason, offset))
        if reason:
            self.finish(reason)

    def recover(self) -> None:
        """Forget its pages, and undo or complete an `accept` that was interrupted."""
        self.pages, self.cached, self.verified = [], 0, 0
        self.window_pages, self.window_start = [], 0
        given = self.prompt_tokens + len(self.tokens)
        if len(self.ids) > given:
            prompt = self.ids[: self.prompt_tokens]
            self._text = self._tokenizer.stream(after=prompt, stop=self.options.stop, skip_special=True)
            for token in self.tokens:
                self._text.push(token.id)
            del self.ids[given:]
        if self.tokens and (reason := self.tokens[-1].finish_reason):
            self.finish(reason)

    def finish(self, reason: FinishReason, error: BaseException | None = None) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, reason
