"""The pages of sliding-window layers. They have a smaller cache, since a sequence holds only its window there."""

from collections import OrderedDict

from gpucore.llm.plan import pages_for
from gpucore.llm.request import Sequence
from gpucore.ops import PAGE


class WindowPages:
    """Each is the twin of a page of the other layers, with the same positions, until its place is needed.

    A prefix can be reused where the pages of its last window still have their twins.
    """

    def __init__(self, count: int, window: int, pass_tokens: int) -> None:
        self._window, self._pass_tokens = window, pass_tokens
        self._users = [0] * count
        self._idle = OrderedDict.fromkeys(range(count))  # in the order in which they are given out
        self._twin_of: dict[int, int] = {}  # by the other layers' page
        self._page_of: dict[int, int] = {}  # and back

    def can_resume(self, pages: list[int], count: int) -> bool:
        """Whether a sequence can go on from the first `count` of these pages."""
        return all(page in self._twin_of for page in pages[self._first(count * PAGE) : count])

    def admit(self, sequence: Sequence, shared: list[int], spare: int) -> bool:
        """Give it the window at the end of `shared`, if that leaves enough for its first pass and `spare` more."""
        first = self._first(cached := len(shared) * PAGE)
        twins = [self._twin_of[page] for page in shared[first:]]
        needed = pages_for(min(len(sequence.ids), cached + self._pass_tokens)) - first
        if needed - sum(self._users[twin] > 0 for twin in twins) + spare > len(self._idle):
            return False
        sequence.window_start, sequence.window_pages = first, [self._hold(twin) for twin in twins]
        return True

    def slide(self, sequence: Sequence, tokens: int) -> bool:
        """Let go of what it can no longer see, and try to hold pages up to `tokens` or its next pass's end."""
        held = sequence.window_pages
        while sequence.window_start < self._first(sequence.cached):
            self._let_go(held.pop(0))
            sequence.window_start += 1
        end = pages_for(min(tokens, sequence.cached + self._pass_tokens))
        for page in sequence.pages[sequence.window_start + len(held) : end]:
            if not self._idle:
                return False
            twin = next(iter(self._idle))
            if twin in self._page_of:
                del self._twin_of[self._page_of[twin]]
            self._twin_of[page], self._page_of[twin] = twin, page
            held.append(self._hold(twin))
        return True

    def release(self, sequence: Sequence) -> None:
        for twin in sequence.window_pages:
            self._let_go(twin)
        sequence.window_start, sequence.window_pages = 0, []

    def hand_over(self, page: int, same: int) -> None:
        """Two pages have the same contents, but only `same` is on offer. If it lost its twin, give it this one."""
        if page in self._twin_of and same not in self._twin_of:
            twin = self._twin_of[same] = self._twin_of.pop(page)
            self._page_of[twin] = same

    def forget(self, page: int) -> None:
        """The page's contents are of no more use, so its twin is the next to be given out."""
        if (twin := self._twin_of.pop(page, None)) is not None:
            del self._page_of[twin]
            if twin in self._idle:
                self._idle.move_to_end(twin, last=False)

    def _first(self, position: int) -> int:
        """The first page that a token at this position sees."""
        return max(0, position - self._window + 1) // PAGE

    def _hold(self, twin: int) -> int:
        self._users[twin] += 1
        self._idle.pop(twin, None)
        return twin

    def _let_go(self, twin: int) -> None:
        self._users[twin] -= 1
        if not self._users[twin]:
            self._idle[twin] = None
