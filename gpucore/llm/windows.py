"""The pages of sliding-window layers. They have a smaller cache, since a sequence holds only its window there."""

import itertools
from collections.abc import Iterable

from gpucore.llm.plan import pages_for
from gpucore.llm.request import Sequence
from gpucore.llm.twins import Twins
from gpucore.ops import PAGE


class WindowPages(Twins):
    """Each is the twin of a page of the other layers, with the same positions.

    A prefix can be reused where the pages of its last window still have their twins.
    """

    def __init__(self, count: int, window: int, pass_tokens: int) -> None:
        super().__init__(count)
        self._window, self._pass_tokens = window, pass_tokens

    def can_resume(self, last_first: Iterable[int], count: int) -> bool:
        """Whether a sequence can go on from these `count` pages."""
        return all(page in self._twin_of for page in itertools.islice(last_first, count - self._first(count * PAGE)))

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
            held.append(self._take(page))
        return True

    def release(self, sequence: Sequence) -> None:
        for twin in sequence.window_pages:
            self._let_go(twin)
        sequence.window_start, sequence.window_pages = 0, []

    def _first(self, position: int) -> int:
        """The first page that a token at this position sees."""
        return max(0, position - self._window + 1) // PAGE
