"""Locks that a forked child can always take."""

import os
import threading
import weakref


class ForkSafeLock:
    """Re-entrant. A child gets a fresh one, as the thread that held the parent's does not exist there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _renewed.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def awaited_by_forks() -> "threading.RLock":
    """For work that a child must not inherit half done, such as an import. A fork takes the newest such lock first."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _renew() -> None:
    for each in _renewed:
        each._lock = threading.RLock()


_renewed: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)

# Both exist from the start, since one made while a fork waits would be released without having been taken.
FIRST_USE, DISCOVERY = awaited_by_forks(), awaited_by_forks()
