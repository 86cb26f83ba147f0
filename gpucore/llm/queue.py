"""Which sequences deserve a place in the batch: those that somebody reads, or is likely to."""

import collections
import itertools
from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeAlias

from gpucore.llm.request import Sequence

_Line: TypeAlias = OrderedDict[Sequence, None]  # unlike a dict's, its start is found at once after many deletions


class Queue:
    """Each call that is being read has a line, and the lines take turns at the places in the batch.

    Programs often start many sequences and then read them in order. So when one is first asked for, those that were
    made since it was fill the places left. Earlier ones are passed over, until the reader comes back for one of them.
    Any thread may call `note` and `unfinished`.
    """

    def __init__(self) -> None:
        self._changed: collections.deque[Sequence] = collections.deque()
        self._known: set[Sequence] = set()
        self._lines: dict[Hashable, _Line] = {}  # by caller
        self._unasked = _Line()
        self._passed_over = _Line()
        self._latest_asked = -1  # the highest number of any that was asked for
        self._asked_at = -1  # the last time that one was first asked for

    def note(self, sequence: Sequence) -> None:
        """It is new, has finished, or is wanted more or less than it was."""
        self._changed.append(sequence)

    @property
    def changed(self) -> bool:
        return bool(self._changed)

    def unfinished(self) -> int:
        return sum(not sequence.finish_reason for sequence in {*self._changed.copy(), *self._known.copy()})

    def first(self, count: int) -> list[Sequence]:
        """The sequences that should run, most deserving first."""
        while self._changed:
            self._file(self._changed[0])
            self._changed.popleft()  # only now, so that an interrupt loses nothing
        turns = itertools.chain.from_iterable(itertools.zip_longest(*itertools.islice(self._lines.values(), count)))
        likely = itertools.takewhile(lambda sequence: sequence.number < self._asked_at, self._unasked)
        return list(itertools.islice(itertools.chain(filter(None, turns), likely), count))

    def leads(self, sequence: Sequence) -> bool:
        """Whether it is the first that its caller is waiting for."""
        return sequence.caller is not None and next(iter(self._lines.get(sequence.caller, ())), None) is sequence

    def _file(self, sequence: Sequence) -> None:
        caller, finished = sequence.caller, sequence.finish_reason
        if caller is None and not finished:
            self._known.add(sequence)
            if sequence not in self._passed_over:
                self._unasked[sequence] = None
            return
        if finished:
            self._known.discard(sequence)
        else:
            self._known.add(sequence)
            self._follow_reader(sequence)
        self._unasked.pop(sequence, None)
        self._passed_over.pop(sequence, None)
        if caller is None:
            return
        line = self._lines.setdefault(caller, _Line())
        if finished or sequence.paused:
            line.pop(sequence, None)
        else:
            line[sequence] = None
        if not line:
            del self._lines[caller]

    def _follow_reader(self, asked: Sequence) -> None:
        self._asked_at = max(self._asked_at, asked.asked_at)
        if asked in self._passed_over:
            self._unasked, self._passed_over = self._passed_over | self._unasked, _Line()
        elif asked.number > self._latest_asked:
            while (oldest := next(iter(self._unasked), None)) and oldest.number < asked.number:
                self._passed_over[oldest] = None
                del self._unasked[oldest]
            self._latest_asked = asked.number
