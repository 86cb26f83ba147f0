"""Shares a scheduler between threads. There is no thread of its own: whoever needs a token does the work for all."""

import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator

import attrs

from gpucore.core.errors import NotInitialized
from gpucore.core.streams import on_queue
from gpucore.llm.request import Sequence
from gpucore.llm.scheduler import Scheduler
from gpucore.ops import PAGE


@attrs.frozen
class Activity:
    """What a model is doing now."""

    running: int  # sequences
    waiting: int  # for a place, for pages or for a reader
    cache_tokens: int  # in the pages that the running ones hold


class Engine:
    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._name, self._device = name, scheduler.runner.device
        self._changed = threading.Condition()
        self._worker: int | None = None  # the thread whose turn it is
        self._closing = False
        self._pieces = 0  # of work done so far
        _engines.add(self)

    @property
    def scheduler(self) -> Scheduler:
        if (scheduler := self._scheduler) is None:
            raise self._closed()
        return scheduler

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.queue.note(sequence)

    def cancel(self, sequence: Sequence) -> None:
        sequence.finish("cancelled")
        self._note(sequence)

    def want(self, sequence: Sequence, tokens: float, caller: Hashable | None = None) -> None:
        """Let it run until it has so many tokens."""
        before, sequence.wanted = sequence.wanted, max(sequence.wanted, tokens)
        if sequence.caller is None:
            sequence.caller = sequence.number if caller is None else caller
        if len(sequence.tokens) >= before:  # tested last, since another thread may be pausing it
            self._note(sequence)

    def wait(self, sequence: Sequence, tokens: float) -> None:
        """Return when the sequence has so many tokens, or has finished."""

        def ready() -> bool:
            return bool(len(sequence.tokens) >= tokens or sequence.finish_reason or self._closing)

        try:
            self._work_until(ready, sequence, tokens)
        except BaseException:  # its reader may never come back
            sequence.wanted = 0
            self._note(sequence)
            raise

    def advance(self, sequence: Sequence) -> None:
        """Return when the model has done one more piece of work, for whichever sequence."""
        before = self._pieces
        self._work_until(lambda: self._pieces != before or self._closing, sequence, 0)

    def activity(self) -> Activity:
        scheduler = self.scheduler
        running = [sequence for sequence in scheduler.running if not sequence.finish_reason]
        waiting = max(0, scheduler.queue.unfinished() - len(running))
        return Activity(len(running), waiting, PAGE * len({page for s in running for page in s.pages}))

    def close(self) -> None:
        self._closing = True
        with self._turn(lambda: False):
            self._device.drain()
            self._scheduler = None

    @contextlib.contextmanager
    def _turn(self, unless: Callable[[], bool]) -> Iterator[bool]:
        me = threading.get_ident()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._worker is None or unless())
                if not unless():
                    self._worker = me
            yield self._worker == me
        finally:
            if self._worker == me:
                with self._changed:
                    self._worker = None
                    self._changed.notify_all()

    def _work_until(self, ready: Callable[[], bool], sequence: Sequence, tokens: float) -> None:
        self._device.refuse_recording("generate")
        while not ready():
            if sequence.wanted < tokens:
                self.want(sequence, tokens)
            with self._turn(ready) as taken:
                if taken:
                    self._advance(sequence)
        if self._closing:
            sequence.finish("error", self._closed())

    def _advance(self, awaited: Sequence) -> None:
        scheduler = self.scheduler
        try:
            if not scheduler.running:  # an interrupt may have come between wanting it and saying so
                scheduler.queue.note(awaited)
            with on_queue(self._device, None):  # passes must stay in order, whatever stream a thread is using
                scheduler.advance()
        except Exception as error:  # an interrupt is for this thread alone, and the next turn tidies up after it
            traceback.clear_frames(error.__traceback__)  # or it would keep the pass's memory
            scheduler.fail(error)
        finally:
            self._pieces += 1
            del scheduler

    def _note(self, sequence: Sequence) -> None:
        if scheduler := self._scheduler:
            scheduler.queue.note(sequence)

    def after_fork(self) -> None:
        """The thread whose turn it was did not come along."""
        self._changed = threading.Condition()
        if self._worker != threading.get_ident():
            self._worker = None

    def _closed(self) -> NotInitialized:
        return NotInitialized(f"{self._name} was closed; load it again")


def _after_fork() -> None:
    for engine in _engines:
        engine.after_fork()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
