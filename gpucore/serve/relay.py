"""Carries tokens from the thread that runs a language model to the event loop, many at a time."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from gpucore.llm import Generation, Token

# Sending a delta holds the GIL, which the model's thread needs. So tokens that come faster than this share a delta.
_DELTAS_A_SECOND = 1000
_COALESCE_SECONDS = 0.025  # the longest that an idle model waits for the rest of a burst of requests
_LOOP_TURNS = 8  # in which a connection that is waiting to be accepted becomes a choice


class Delta(NamedTuple):
    """The next tokens of one choice."""

    choice: int
    tokens: list[Token]
    first: bool
    finish_reason: str | None
    error: Exception | None


class Choice:
    """One generation of a request. Only the model's thread takes its tokens; they come out of `deltas`."""

    def __init__(self, index: int, generation: Generation, deltas: asyncio.Queue[Delta], streamed: bool) -> None:
        self.index, self.generation, self.deltas, self.streamed = index, generation, deltas, streamed
        generation.expect(deltas)  # the choices of a request share its queue
        self.loop = asyncio.get_running_loop()
        self._held: list[Token] = []
        self._sent = 0
        self._error: Exception | None = None

    def take(self, count: int | None) -> None:
        """Wait for so many more tokens, or for all. Every other generation advances meanwhile."""
        try:
            for token in itertools.islice(self.generation, count):
                self._held.append(token)
        except Exception as error:
            self._error = error
            self.generation.close()

    def delta(self, due: bool) -> Delta | None:
        """What to send now. The first token and the last never wait until deltas are `due`."""
        if reason := self.generation.finish_reason:
            self.take(None)
        elif self.streamed and (due or not self._sent) and (new := self.generation.completion_tokens - self._sent):
            self.take(new - len(self._held))
        else:
            return None
        tokens, self._held = self._held, []
        first, self._sent = not self._sent, self._sent + len(tokens)
        return Delta(self.index, tokens, first, reason or (tokens[-1].finish_reason if tokens else None), self._error)


def relay(inbox: SimpleQueue[Choice | None], expected: Callable[[], int]) -> None:
    """Run the choices that arrive, until None does. `expected` counts the requests that are about to bring some."""
    active: list[Choice] = []
    next_due = 0.0
    while True:
        while not (active and inbox.empty()):
            if (choice := inbox.get()) is None:
                return
            if not active:
                _coalesce(inbox, expected, choice.loop)
            active.append(choice)
        active[0].generation.advance()
        if due := (now := time.monotonic()) >= next_due:
            next_due = now + len(active) / _DELTAS_A_SECOND
        if ready := {choice: delta for choice in active if (delta := choice.delta(due))}:
            active[0].loop.call_soon_threadsafe(_deliver, ready)
            active = [choice for choice in active if not (choice in ready and ready[choice].finish_reason)]


def _coalesce(inbox: SimpleQueue[Choice | None], expected: Callable[[], int], loop: asyncio.AbstractEventLoop) -> None:
    """Let requests that came together start together. One by one, each would cost a pass of a new shape."""
    quiet = asyncio.run_coroutine_threadsafe(_until_quiet(inbox, expected), loop)
    with contextlib.suppress(TimeoutError):
        quiet.result(_COALESCE_SECONDS)
    quiet.cancel()


async def _until_quiet(inbox: SimpleQueue[Choice | None], expected: Callable[[], int]) -> None:
    """Return when choices stop arriving. A lone request waits for no timer."""
    seen = 0
    while True:
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        if seen == inbox.qsize() and not expected():
            return
        seen = inbox.qsize()
        await asyncio.sleep(0.001)


def _deliver(ready: dict[Choice, Delta]) -> None:
    for choice, delta in ready.items():
        choice.deltas.put_nowait(delta)
