"""Shares a scheduler between threads. There is no thread of its own: whoever needs a token does the work for all."""

import threading
from collections.abc import Callable, Hashable

import attrs

from gpucore.core.errors import NotInitialized, clear_frames
from gpucore.core.locking import renew_in_children
from gpucore.core.queues import drain, on_default_queues, refuse_recording
from gpucore.llm.request import Sequence
from gpucore.llm.scheduler import Scheduler
from gpucore.ops import PAGE

_LONGEST_SLEEP = 0.2  # seconds; a thread that is interrupted as its turn ends may wake nobody


@attrs.frozen
class Activity:
    """What a model is doing now."""

    running: int  # sequences
    waiting: int  # for a place, for pages or for a reader
    cache_tokens: int  # in the pages that the running ones hold


class Engine:
    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._name, self._devices = name, scheduler.devices
        self._claiming = threading.Lock()
        self._waiters: list[threading.Lock] | None = None  # for the turn under way to end; None between turns
        self._closing = False
        self._pieces = 0  # of work done so far
        renew_in_children(self, Engine._after_fork)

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
            sequence.claim(caller)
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
        while self._scheduler:
            self._take_turn(self._drop_scheduler)

    def _drop_scheduler(self) -> None:
        for device in self._devices:
            drain(device)
        self._scheduler = None

    def _take_turn(self, work: Callable[[], None]) -> None:
        """Do `work`, or if it is another thread's turn, wait for that to end.

        Only bare locks will do: Ctrl-C can land inside a Condition or a context manager, and leave it held.
        """
        mine: list[threading.Lock] = []
        try:
            with self._claiming:
                if (waiters := self._waiters) is None:
                    waiters = self._waiters = mine
                else:
                    (bell := threading.Lock()).acquire()
                    waiters.append(bell)
            if waiters is mine:
                work()
            else:
                bell.acquire(timeout=_LONGEST_SLEEP)
        finally:
            if self._waiters is mine:
                self._waiters = None
            for bell in mine:
                bell.release()

    def _work_until(self, ready: Callable[[], bool], sequence: Sequence, tokens: float) -> None:
        for device in self._devices:
            refuse_recording(device, "generate")

        def work() -> None:
            if not ready():  # the turn before may have done it
                self._advance(sequence)

        while not ready():
            if sequence.wanted < tokens:
                self.want(sequence, tokens)
            self._take_turn(work)
        if self._closing:
            sequence.finish("error", self._closed())

    def _advance(self, awaited: Sequence) -> None:
        scheduler = self.scheduler
        try:
            if not scheduler.running:  # an interrupt may have come between wanting it and saying so
                scheduler.queue.note(awaited)
            on_default_queues(self._devices, scheduler.advance)  # in order, whatever stream a thread is using
        except BaseException as error:
            clear_frames(error)  # or it would keep the model's memory after `close`, as a notebook's last error does
            if not isinstance(error, Exception):
                raise  # an interrupt is for this thread alone, and the next turn tidies up after it
            scheduler.fail(error)
        finally:
            self._pieces += 1
            del scheduler

    def _note(self, sequence: Sequence) -> None:
        if scheduler := self._scheduler:
            scheduler.queue.note(sequence)

    def _after_fork(self) -> None:
        """The thread whose turn it was did not come along."""
        self._claiming, self._waiters = threading.Lock(), None

    def _closed(self) -> NotInitialized:
        return NotInitialized(f"{self._name} was closed; load it again")
