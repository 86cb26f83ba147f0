"""Whose piece of work runs next."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from gpucore.core.locking import renew_in_children

T = TypeVar("T")


class Turns:
    """A lock that is granted in rounds: to every call that has yet to start, then to one that is under way.

    So a new call waits for at most one piece of long work, and long work gets a piece of every round.
    """

    def __init__(self) -> None:
        self._reset()
        renew_in_children(self, Turns._reset)  # the callers' threads do not exist there

    def _reset(self) -> None:
        self._lock = threading.Lock()
        # Each caller is a lock of its own, which is released when its turn comes.
        self._round: deque[threading.Lock] = deque()  # the first has the turn
        self._new: deque[threading.Lock] = deque()
        self._under_way: deque[threading.Lock] = deque()

    @property
    def waiting(self) -> int:
        return len(self._new) + len(self._under_way) + max(len(self._round) - 1, 0)

    def run(self, piece: Callable[[], T], *, new: bool) -> T:
        """Call `piece` in its turn."""
        caller = threading.Lock()
        caller.acquire()
        try:
            with self._lock:
                (self._new if new else self._under_way).append(caller)
                if not self._round:
                    self._advance()
            caller.acquire()
            return piece()
        finally:
            try:
                self._leave(caller)
            except BaseException:  # an interrupt must not leave the turn with a caller that has gone
                self._leave(caller)
                raise

    def _leave(self, caller: threading.Lock) -> None:
        with self._lock:
            for queue in (self._round, self._new, self._under_way):
                if caller in queue:
                    queue.remove(caller)
            self._advance()

    def _advance(self) -> None:
        if not self._round:
            self._round, self._new = self._new, self._round
            if self._under_way:
                self._round.append(self._under_way.popleft())
        if self._round and self._round[0].locked():
            self._round[0].release()
