"""Which sequences are in the batch and hold pages, and which are preempted when the cache runs out."""

from collections.abc import Callable

from gpucore.llm.pages import Pages
from gpucore.llm.queue import Queue
from gpucore.llm.request import Sequence


class Admission:
    """A preempted sequence gives up its pages, and later starts from the tokens it has. Paused ones go first."""

    def __init__(self, queue: Queue, pages: Pages, places: int, on_release: Callable[[], None]) -> None:
        self.running: list[Sequence] = []  # the batch, most deserving first
        self.resident: dict[Sequence, None] = {}  # all that hold pages, in the batch or not
        self._queue, self._pages, self._places, self._on_release = queue, pages, places, on_release

    def choose(self) -> None:
        """Bring the batch up to date with the queue. Nothing may be in flight."""
        chosen = self._queue.first(self._places)
        for sequence in [sequence for sequence in self.resident if sequence.finish_reason]:
            self._release(sequence)
        blocked = None
        for sequence in chosen:
            if sequence in self.resident:
                continue
            # Another caller's sequence may go before one that does not fit, but not for ever.
            if blocked and not (self._queue.leads(sequence) and blocked.overtaken < self._places):
                continue
            if not self._admit(sequence, chosen):
                blocked = blocked or sequence
            elif blocked:
                blocked.overtaken += 1
        self.running = [sequence for sequence in chosen if sequence in self.resident]

    def grow(self) -> bool:
        """Give each of the batch the pages for its next pass, if there are enough idle."""
        return all(self._pages.grow(each, max(each.cached + 1, len(each.ids))) for each in self.running)

    def make_room(self) -> None:
        """`grow`, preempting as needed."""
        while not self.grow():
            victim = (self._outside(self.running) or self.running[-1:])[0]
            self._release(victim)
            self.running = [sequence for sequence in self.running if sequence is not victim]

    def _admit(self, sequence: Sequence, chosen: list[Sequence]) -> bool:
        while not self._pages.admit(
            sequence, spare=sum(each in self.resident for each in chosen), alone=len(chosen) == 1
        ):
            victims = self._outside(chosen)
            if self._queue.leads(sequence):  # one caller's first goes before another's second
                victims += [each for each in chosen[::-1] if each in self.resident and not self._queue.leads(each)]
            if not victims:
                return False
            self._release(victims[0])
        self.resident[sequence] = None
        return True

    def _outside(self, batch: list[Sequence]) -> list[Sequence]:
        members = set(batch)
        return [sequence for sequence in self.resident if sequence not in members]

    def _release(self, sequence: Sequence) -> None:
        self._pages.release(sequence)
        del self.resident[sequence]
        self._on_release()
