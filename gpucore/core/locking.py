"""Locks that a forked child can always take."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


class ForkSafeLock:
    """Re-entrant. A child gets a fresh one, as the thread that held the parent's does not exist there."""

    def __init__(self) -> None:
        self._renew()
        renew_in_children(self, ForkSafeLock._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's has one lock for all instances, which a child may inherit held."""

        def __init__(self, function: Callable[..., Any]) -> None:
            super().__init__(function)
            self.lock = ForkSafeLock()


def renew_in_children(owner: T, renew: Callable[[T], object]) -> None:
    """Call `renew(owner)` in each forked child, where no other thread has come along. `owner` is held weakly."""
    _renewed[owner] = renew


def awaited_by_forks() -> "threading.RLock":
    """A lock for work that a child must not inherit half done. A fork waits until no other thread holds one."""
    lock = threading.RLock()
    with _listing:
        _awaited.add(lock)
    return lock


def postponing_forks() -> "threading.RLock":
    """`with postponing_forks():` makes forks wait, and no other thread. Put it round any import inside a function.

    A child that needs a module which another thread was importing would wait for that thread for ever.
    """
    if _thread.own_lock is None:
        _thread.own_lock = awaited_by_forks()
    return _thread.own_lock


class _ThreadState(threading.local):
    own_lock: "threading.RLock | None" = None
    taken_for_fork: contextlib.ExitStack | None = None


def _before_fork() -> None:
    """Take every awaited lock. It holds none while it waits, so threads may nest them in any order."""
    while True:
        with contextlib.ExitStack() as taken:
            taken.enter_context(_listing)
            for lock in list(_awaited):
                if not lock.acquire(blocking=False):
                    break
                taken.callback(lock.release)
            else:
                _thread.taken_for_fork = taken.pop_all()
                return
        with _logging_unlocked(), lock:
            pass


@contextlib.contextmanager
def _logging_unlocked() -> Iterator[None]:
    """`logging` may have taken its own lock for this fork already, and the thread that we wait for may need it."""
    lock: Any = getattr(sys.modules.get("logging"), "_lock", None)
    with contextlib.ExitStack() as afterwards:
        with contextlib.suppress(AttributeError, RuntimeError):  # it is not imported, or this thread does not hold it
            lock.release()
            afterwards.callback(lock.acquire)
        yield


def _after_fork() -> None:
    if _thread.taken_for_fork:
        _thread.taken_for_fork.close()


def _in_child() -> None:
    _after_fork()
    for owner, renew in _renewed.items():
        renew(owner)


_thread = _ThreadState()
_listing = threading.RLock()  # so that no lock is made between a fork's taking them all and the fork itself
_awaited: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_renewed: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
