"""Texts to token ids, cut to the model's limit, and regrouped into batches."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import NamedTuple, Self, TypeVar

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument, ShapeMismatch
from gpucore.embedding.description import Description
from gpucore.embedding.openings import opening
from gpucore.embedding.splitting import Piece, split
from gpucore.formats.encoder import Encoder
from gpucore.formats.texts import grouped

_FIRST_RUN, _LONGEST_RUN = 256, 2048  # texts tokenised at a time: few at first, so that the device starts soon
_FIRST_CHARACTERS = 1 << 17  # in the first run
_SHORTEST_RUN = 8  # texts; the library gives each to one thread
_RUNS_AHEAD = 3
_AMPLE = 16  # characters a token; text beyond that many is nearly always past the limit
_CHARACTERS = 1 << 21  # tokenised at a time; the library keeps over 100 bytes for each, even those it cuts off
_FEW_CHARACTERS = 1 << 16  # that one thread tokenises in some tens of milliseconds

Text = TypeVar("Text")

_unfinished: set[Future["Tokens"]] = set()  # the runs that the library's threads, which all models share, are busy with


class Tokens(NamedTuple):
    ids: Array  # of all the texts, end to end
    counts: Array  # for each text
    truncated: Array  # for each text, whether it was cut
    seconds: Array | None = None  # for each pair of texts, how many tokens at its end have the second type

    @classmethod
    def joined(cls, *parts: "Tokens") -> "Tokens":
        return cls(*(np.concatenate(fields) for fields in zip(*parts, strict=True) if fields[0] is not None))

    def cut(self, texts: int, tokens: int) -> tuple["Tokens", "Tokens"]:
        """The first `texts`, which have so many `tokens`, and the rest."""
        by_text = [field for field in self[1:] if field is not None]
        before = Tokens(self.ids[:tokens], *(field[:texts] for field in by_text))
        return before, Tokens(self.ids[tokens:], *(field[texts:] for field in by_text))


class Tokenizer:
    """Cuts texts to `limit` tokens. Safe across threads."""

    def __init__(self, description: Description, encoder: Encoder) -> None:
        self.limit, self._most = description.max_tokens, description.most_tokens
        self.encoder = encoder
        origin, size, words = description.origin, self.encoder.vocabulary_size, description.architecture.vocabulary
        if size > words:
            raise ShapeMismatch(f"the tokenizer of {origin} has {size} tokens, but there are embeddings for {words}")
        bare, word = self.encoder.encode(""), self.encoder.encode("a")
        self._special = len(bare)
        if self._special >= self.limit:
            raise FileFormat(f"{origin} has a limit of {self.limit} tokens, which leaves none for a text")
        self._closing = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(bare[::-1], word[::-1], strict=False))))

    def with_limit(self, limit: int) -> Self:
        if not (isinstance(limit, int | np.integer) and self._special < limit <= self._most):
            allowed = f"a whole number from {self._special + 1} to {self._most}"
            raise InvalidArgument(f"max_tokens must be {allowed} for this model, not {limit!r}")
        changed = copy.copy(self)
        changed.limit = int(limit)
        return changed

    def prompt_length(self, prompt: str) -> int:
        """How many tokens at the start of a text are not its own."""
        return len(self.encode([prompt], "").ids) - self._closing if prompt else 0

    def encode(self, texts: Sequence[str], prompt: str) -> Tokens:
        if prompt:
            texts = [prompt + text for text in texts]
        ids, counts = self._encode_openings(texts)
        truncated = counts > self.limit
        if len(ids) > self.limit and truncated.any():
            kept = np.ones(len(ids), bool)
            for end, count in zip(counts.cumsum()[truncated] - self._closing, counts[truncated], strict=True):
                kept[end - (count - self.limit) : end] = False
            ids, counts = ids[kept], np.minimum(counts, self.limit)
        return Tokens(ids, counts, truncated)

    def split(self, texts: list[str], prompt: str, most: int | None = None) -> list[list[Piece]]:
        """For each text, pieces that each fit behind `prompt`, and have at most `most` tokens of their own."""

        def count(pieces: list[str]) -> list[int]:
            _, counts = limited._encode_openings([prompt + piece for piece in pieces])
            return [tokens - taken for tokens in counts.tolist()]

        taken = len(self.encoder.encode(self._opening(prompt)))
        limited = self if most is None else self.with_limit(min(self.limit, taken + most))
        room = limited.limit - taken
        fits = [tokens <= room for tokens in count(texts)] if texts else []
        if room <= 0 and not all(fits):
            raise InvalidArgument(f"the prompt leaves none of the model's {self.limit} tokens for a text")
        cut = iter(split([text for text, whole in zip(texts, fits, strict=True) if not whole], count, room))
        return [[Piece(text, 0, len(text))] if whole else next(cut) for text, whole in zip(texts, fits, strict=True)]

    def _encode_openings(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """As `Encoder.encode_packed`, but only a text's first `limit` tokens are sure to be its own."""
        if max(map(len, texts)) <= _AMPLE * self.limit and sum(map(len, texts)) <= _CHARACTERS:
            return self.encoder.encode_packed(texts)
        pieces = map(self.encoder.encode_packed, grouped(map(self._opening, texts), len(texts), _CHARACTERS))
        ids, counts = map(np.concatenate, zip(*pieces, strict=True))
        return ids, counts

    def _opening(self, text: str) -> str:
        return opening(self.encoder, text, self.limit) if len(text) > _AMPLE * self.limit else text


def in_runs(
    encode: Callable[[Sequence[Text]], Tokens], texts: Sequence[Text], length: Callable[[Text], int]
) -> Generator[Tokens, None, None]:
    """`encode` in runs. Threads work a few runs ahead of the caller, until it ends or is closed."""
    if len(texts) <= _FIRST_RUN and (characters := sum(map(length, texts))) <= _FIRST_CHARACTERS:
        if _unfinished and len(texts) > 1 and characters <= _FEW_CHARACTERS:
            # The library's threads would finish those runs first. It tokenises a single text on the caller's.
            yield from (encode([text]) for text in texts)
        elif texts:
            yield encode(texts)
        return
    ahead: deque[Future[Tokens]] = deque()
    with ThreadPoolExecutor(2, "gpucore-tokenize") as threads:  # one can hold the GIL while the other does not
        for some in _runs(texts, length):
            if len(ahead) == _RUNS_AHEAD:
                yield ahead.popleft().result()
            ahead.append(run := threads.submit(encode, some))
            _unfinished.add(run)
            run.add_done_callback(_unfinished.discard)
        while ahead:
            yield ahead.popleft().result()


def _runs(texts: Sequence[Text], length: Callable[[Text], int]) -> Iterator[Sequence[Text]]:
    """Each is twice the one before, up to a limit. A run of long texts has fewer of them."""
    start, scale = 0, 1
    while start < len(texts):
        run = texts[start : start + scale * _FIRST_RUN]
        run = run[: max(len(run) * scale * _FIRST_CHARACTERS // max(sum(map(length, run)), 1), _SHORTEST_RUN)]
        yield run
        start, scale = start + len(run), min(2 * scale, _LONGEST_RUN // _FIRST_RUN)


def batches(runs: Iterable[Tokens], max_tokens: int, max_texts: int) -> Iterator[Tokens]:
    """The same texts in the same order, in batches as full as the limits allow. A longer text is a batch alone."""
    held: Tokens | None = None
    for run in runs:
        held = run if held is None else Tokens.joined(held, run)
        while len(held.ids) > max_tokens or len(held.counts) > max_texts:
            ends = held.counts[:max_texts].cumsum()
            texts = max(int(ends.searchsorted(max_tokens, "right")), 1)
            batch, held = held.cut(texts, ends[texts - 1])
            yield batch
    if held is not None and len(held.counts):
        yield held
