"""Keeps forks, signals and other threads away from LLVM and Numba while they work."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from gpucore.plugin import awaited_by_forks

_lock = awaited_by_forks()
_SIGNALS = tuple(map(int, signal.valid_signals()))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """One thread at a time is inside. A fork waits for it to leave, and so do signal handlers, such as Ctrl-C's.

    llvmlite runs Python in finalizers and in callbacks from C, where what a handler raises would be lost. Anywhere
    else it could leave Numba half imported.
    """
    with _lock, contextlib.ExitStack() as afterwards:
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            _postpone_signals(afterwards)
        yield


def _postpone_signals(afterwards: contextlib.ExitStack) -> None:
    handlers = {each: handler for each in _SIGNALS if callable(handler := signal.getsignal(each))}
    arrived: dict[int, FrameType | None] = {}

    @afterwards.callback
    def deliver() -> None:
        for number, frame in arrived.items():
            handlers[number](number, frame)

    for number, handler in handlers.items():
        afterwards.callback(signal.signal, number, handler)
        signal.signal(number, arrived.__setitem__)
