"""Prefill: which prompts run next. A long pass runs a few layers at a time, so that other work can go in between."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from gpucore.llm.pages import Pages
from gpucore.llm.plan import PREFILLS_AT_ONCE
from gpucore.llm.queue import Queue
from gpucore.llm.request import Sequence
from gpucore.llm.runner import QueuedPass, Runner
from gpucore.ops import PAGE


class _Prefill(NamedTuple):
    """A pass over prompts that is under way."""

    pages: dict[Sequence, list[int]]  # the very lists that its sequences had when it began
    pieces: Iterator[QueuedPass | None]  # each does a piece of the work, and the last gives the result

    @property
    def pending(self) -> int:
        return sum(sequence.pending for sequence in self.pages)


class Prefills:
    """Prompts run in order, but that a short one overtakes a long one. Passes under way take turns."""

    def __init__(self, runner: Runner, queue: Queue, pages: Pages) -> None:
        self._runner, self._queue, self._pages = runner, queue, pages
        self._under_way: collections.deque[_Prefill] = collections.deque()
        self._overtook = False

    def keep_only(self, batch: list[Sequence]) -> bool:
        """Abandon each pass that has lost a sequence, or whose later layers would write to pages that it gave up.

        Returns whether all were kept.
        """
        before = list(self._under_way)
        for prefill in before:
            intact = [sequence for sequence, pages in prefill.pages.items() if sequence.pages is pages]
            if len(intact) < len(prefill.pages) or not set(intact).issubset(batch):
                self._under_way.remove(prefill)
                for sequence in intact:
                    self._pages.abandon_pass(sequence)
        return len(before) == len(self._under_way)

    def run_piece(self, prompts: list[Sequence], pass_tokens: int) -> tuple[Sequence, QueuedPass | None]:
        """Returns the first sequence of the pass that ran, and its result if it has ended."""
        if group := self._due(prompts):
            prefill = self._start(group, pass_tokens)
            for sequence in prefill.pages:
                self._pages.begin_pass(sequence)
            self._under_way.insert(0 if self._overtook else len(self._under_way), prefill)
        prefill = self._under_way.popleft()
        if (queued := next(prefill.pieces)) is None:
            self._under_way.append(prefill)
        return next(iter(prefill.pages)), queued

    def _due(self, prompts: list[Sequence]) -> list[Sequence]:
        """The prompts that should start a pass now. None overtakes twice in a row, so a long one always advances."""
        started = {sequence for prefill in self._under_way for sequence in prefill.pages}
        waiting = [sequence for sequence in prompts if sequence not in started]
        if len(self._under_way) >= PREFILLS_AT_ONCE:
            return []
        ahead = min((prefill.pending for prefill in self._under_way), default=prompts[0].pending)
        short = [sequence for sequence in waiting if 2 * sequence.pending <= ahead and self._queue.leads(sequence)]
        self._overtook = bool(short) and not self._overtook
        if self._overtook:
            longest = 2 * max(min(sequence.pending for sequence in short), PAGE)
            return [sequence for sequence in short if sequence.pending <= longest]
        return [] if prompts[0] in started else waiting

    def _start(self, prompts: list[Sequence], room: int) -> _Prefill:
        """A pass for the first of these, and for as many more as may share its `room` for tokens."""
        first = prompts[0]
        if first.script:
            return _Prefill({first: first.pages}, self._runner.repeat(first, first.script))
        if first.to_score:
            return _Prefill({first: first.pages}, self._runner.score(first, min(first.to_score - first.cached, room)))
        if first.options.seed is not None:
            counts = {first: min(first.pending, self._runner.seeded_tokens)}
        else:
            counts = {}
            for sequence in prompts:
                if room and sequence.options.seed is None and not sequence.to_score:
                    counts[sequence] = min(sequence.pending, room)
                    room -= counts[sequence]
        pieces = self._runner.prompt(list(counts), list(counts.values()))
        return _Prefill({sequence: sequence.pages for sequence in counts}, pieces)
