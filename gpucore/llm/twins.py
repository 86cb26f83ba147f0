"""A second, smaller store beside the KV cache, whose places each go with one of its pages."""

from collections import OrderedDict


class Twins:
    """A place stays its page's twin after its last user has gone, until it is needed again."""

    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._idle = OrderedDict.fromkeys(range(count))  # in the order in which they are given out
        self._twin_of: dict[int, int] = {}  # by page
        self._page_of: dict[int, int] = {}  # and back

    def hand_over(self, page: int, same: int) -> None:
        """Two pages have the same contents, but only `same` is on offer. If it has no twin, give it this one's."""
        if page in self._twin_of and same not in self._twin_of:
            twin = self._twin_of[same] = self._twin_of.pop(page)
            self._page_of[twin] = same

    def forget(self, page: int) -> None:
        """The page's contents are of no more use, so its twin is the next to be given out."""
        if (twin := self._twin_of.pop(page, None)) is not None:
            del self._page_of[twin]
            if twin in self._idle:
                self._idle.move_to_end(twin, last=False)

    def _take(self, page: int | None = None) -> int:
        """Hold the next idle place, as the twin of `page` or of none."""
        twin = next(iter(self._idle))
        if twin in self._page_of:
            del self._twin_of[self._page_of.pop(twin)]
        if page is not None:
            self._twin_of[page], self._page_of[twin] = twin, page
        return self._hold(twin)

    def _hold(self, twin: int) -> int:
        self._users[twin] += 1
        self._idle.pop(twin, None)
        return twin

    def _let_go(self, twin: int) -> None:
        self._users[twin] -= 1
        if not self._users[twin]:
            self._idle[twin] = None
            self._idle.move_to_end(twin, last=twin in self._page_of)
