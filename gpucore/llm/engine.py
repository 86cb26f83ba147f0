"""Shares a scheduler between threads. There is no thread of its own: whoever needs a token does the work for all."""

import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator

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
    waiting: int
    cache_tokens: int  # in the pages that the running ones hold


class Engine:
    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._name, self._device = name, scheduler.runner.device
        self._changed = threading.Condition()
        self._worker: int | None = None  # the thread whose turn it is
        self._closing = False
        _engines.add(self)

    @property
    def scheduler(self) -> Scheduler:
        if (scheduler := self._scheduler) is None:
            raise self._closed()
        return scheduler

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def wait(self, sequence: Sequence, tokens: float) -> None:
        """Return when the sequence has so many tokens, or has finished."""

        def ready() -> bool:
            return bool(len(sequence.tokens) >= tokens or sequence.finish_reason or self._closing)

        self._device.refuse_recording("generate")
        while not ready():
            with self._turn(ready) as taken:
                if taken:
                    self._advance()
        if self._closing:
            sequence.finish("error", self._closed())

    def activity(self) -> Activity:
        scheduler = self.scheduler
        running, waiting = (
            [sequence for sequence in group.copy() if not sequence.finish_reason]
            for group in (scheduler.running, scheduler.waiting)
        )
        return Activity(len(running), len(waiting), PAGE * len({page for s in running for page in s.pages}))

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

    def _advance(self) -> None:
        scheduler = self.scheduler
        try:
            with on_queue(self._device, None):  # passes must stay in order, whatever stream a thread is using
                scheduler.advance()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # or it would keep the pass's memory
            for sequence in scheduler.running:
                sequence.finish("error", error)
            scheduler.restart()
        except BaseException:  # an interrupt is for this thread alone
            scheduler.restart()
            raise
        finally:
            del scheduler

    def after_fork(self) -> None:
        """The thread whose turn it was did not come along."""
        self._changed = threading.Condition()
        if self._worker not in (None, threading.get_ident()):
            self._worker = None
            if self._scheduler:
                self._scheduler.restart()

    def _closed(self) -> NotInitialized:
        return NotInitialized(f"{self._name} was closed; load it again")


def _after_fork() -> None:
    for engine in _engines:
        engine.after_fork()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
