"""Pairs of texts to token ids, laid out and truncated as transformers does it for a cross-encoder."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.embedding.description import Description
from gpucore.embedding.tokens import Tokenizer, Tokens
from gpucore.formats.tokenizer_files import Json, steps_of

Pair: TypeAlias = tuple[str, str]


class _Layout(NamedTuple):
    """The special tokens round a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_type: int | None  # how many of `between` still have the first type; None if every token has it

    @classmethod
    def read(cls, origin: str, post_processor: Json | None) -> Self:
        steps = steps_of({"post_processor": post_processor}, "post_processor")
        match [step for step in steps if step["type"] != "ByteLevel"]:
            case [{"type": "BertProcessing", "cls": [_, first], "sep": [_, last]}]:
                return cls([first], [last], [last], 1)
            case [{"type": "RobertaProcessing", "cls": [_, first], "sep": [_, last]}]:
                return cls([first], [last, last], [last], None)
            case [{"type": "TemplateProcessing"} as template] if layout := cls._of_template(template):
                return layout
        raise UnsupportedModel(f"the post_processor of {origin} lays out a pair in a way that gpucore does not run")

    @classmethod
    def _of_template(cls, template: Json) -> Self | None:
        slots: list[tuple[int | str, int]] = []  # each a token's id or a text's name, with its type
        for part in template["pair"]:
            ((kind, item),) = part.items()
            names = [item["id"]] if kind == "Sequence" else template["special_tokens"][item["id"]]["ids"]
            slots += [(name, item["type_id"]) for name in names]
        if [name for name, _ in slots if isinstance(name, str)] != ["A", "B"]:
            return None
        names, types = zip(*slots, strict=True)
        a, b = names.index("A"), names.index("B")
        ids = list(names[:a]), list(names[a + 1 : b]), list(names[b + 1 :])
        if not any(types):
            return cls(*ids, None)
        in_order = [kind for kind, _ in groupby(types)] == [0, 1] and a < types.index(1) <= b
        return cls(*ids, types.index(1) - a - 1) if in_order else None


class PairTokenizer(Tokenizer):
    """Cuts pairs to `limit` tokens. A text that is in several pairs, as a query is, is tokenised once for a run."""

    def __init__(self, description: Description) -> None:
        super().__init__(description, description.open_encoder(None))
        self._layout = layout = _Layout.read(description.origin, self.encoder.post_processor)
        self._typed = description.token_types and layout.first_type is not None
        self._leading = self._special - self._closing  # the special tokens before a single text
        self._special = len(layout.before) + len(layout.between) + len(layout.after)
        if self._special >= self.limit:
            raise FileFormat(f"{description.origin} has a limit of {self.limit} tokens, which leaves none for a pair")

    def for_one_call(self, prompt: str) -> Callable[[Sequence[Pair]], Tokens]:
        """What encodes pairs, with `prompt` before the first text of each. It reads a huge query whole only once."""
        count_all = cache(lambda text: len(self.encoder.encode(text)))
        return partial(self._encode_pairs, cache(lambda query: prompt + query), count_all)

    def _encode_pairs(
        self, prompted: Callable[[str], str], count_all: Callable[[str], int], pairs: Sequence[Pair]
    ) -> Tokens:
        numbers: dict[str, int] = {}
        both = [numbers.setdefault(text, len(numbers)) for first, second in pairs for text in (prompted(first), second)]
        texts, which = list(numbers), np.reshape(both, (-1, 2))
        ids, counts = self._encode_openings(texts)
        starts, counts = counts.cumsum() - counts + self._leading, counts - self._leading - self._closing
        room, (before, between, after, first_type) = self.limit - self._special, self._layout

        # Where both texts are too long, the longer gets the odd token. Only then does a whole text's length count.
        lengths = counts.copy()
        for number in np.unique(which[(counts[which] > room).all(1)]).tolist() if room % 2 else ():
            lengths[number] = count_all(texts[number])
        kept = _longest_first(lengths[which], room)

        # A pair is five runs of one array: the special tokens, which go at its end, and its two texts.
        source = np.concatenate([ids, np.array(before + between + after, np.int32)])
        firsts, sizes = np.empty((2, len(pairs), 5), np.int64)
        sizes[:, ::2], sizes[:, 1::2] = (len(before), len(between), len(after)), kept
        firsts[:, ::2], firsts[:, 1::2] = len(ids) + np.cumsum([0, len(before), len(between)]), starts[which]
        seconds = sizes[:, 2:].sum(1) - first_type if self._typed else None
        return Tokens(
            _runs_of(source, firsts.ravel(), sizes.ravel()), sizes.sum(1), counts[which].sum(1) > room, seconds
        )


def _longest_first(counts: Array, room: int) -> Array:
    """What is kept of each pair's two counts. The longer text gives way first, and then both alike."""
    shorter = np.minimum(counts.min(1), room // 2)
    longer = np.minimum(counts.max(1), room - shorter)
    return np.where(counts[:, :1] > counts[:, 1:], np.stack([longer, shorter], 1), np.stack([shorter, longer], 1))


def _runs_of(source: Array, firsts: Array, sizes: Array) -> Array:
    """`source[first : first + size]` for each first and size, end to end."""
    runs: Array = source[np.arange(sizes.sum()) + (firsts - (sizes.cumsum() - sizes)).repeat(sizes)]
    return runs
