"""Which shape of pass computed each position of a sequence.

A token's result does not depend on the other tokens in its pass, but the pass's shape picks the kernels, and those
round differently. So passes of the same shapes give the same bits, whatever the cache still holds.
"""

import bisect
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple


class PassShape(NamedTuple):
    """All that a pass's launches depend on."""

    tokens: int
    sequences: int
    pages: int  # in a row of the tables
    prompt: bool  # or else a step, with one token of each sequence
    alternatives: int = 0
    samples: bool = False
    verifies: bool = False  # it is laid out as over prompts, but samples after every token
    mtp: bool = False  # a step that drafts, with only the MTP layer
    steered: bool = False  # it samples only once the host knows every token before

    @property
    def rows(self) -> int:
        """Of its logits."""
        return self.tokens if self.verifies else self.sequences

    @property
    def results(self) -> tuple[int, int, int]:
        return 2, self.rows, 1 + self.alternatives

    @property
    def layers(self) -> "PassShape":
        """The part that matters before the head."""
        return PassShape(self.tokens, self.sequences, self.pages, self.prompt)


class Span(NamedTuple):
    """From `start` up to the next span, passes had this shape."""

    start: int
    shape: PassShape


class History:
    __slots__ = ("_spans",)

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._spans: list[Span] = []
        for start, shape in spans:
            self.add(start, shape)

    def add(self, start: int, shape: PassShape) -> None:
        if not self._spans or self._spans[-1].shape != shape:
            self._spans.append(Span(start, shape))

    def within(self, start: int, stop: int) -> tuple[Span, ...]:
        """The spans of these positions, the first cut to begin at `start`."""
        first = bisect.bisect_right(self._spans, start, key=attrgetter("start"))
        last = bisect.bisect_left(self._spans, stop, key=attrgetter("start"))
        return Span(start, self._spans[first - 1].shape), *self._spans[first:last]
