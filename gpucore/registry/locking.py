"""A lock that a forked child can always take."""

import os
import threading


class ForkSafeLock:
    """Re-entrant. A child gets a fresh one, as the thread that held the parent's does not exist there."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
