"""Carries tokens from the thread that runs a language model to the event loop, many at a time."""

import asyncio
import itertools
import time
from queue import SimpleQueue
from typing import NamedTuple

from gpucore.llm import Generation, Token

# Sending a piece holds the GIL, which the model's thread needs. So tokens that come faster than this share a piece.
_PIECES_A_SECOND = 1000


class Piece(NamedTuple):
    """The next tokens of one choice."""

    choice: int
    tokens: list[Token]
    finish_reason: str | None
    error: Exception | None


class Choice:
    """One generation of a request. Only the model's thread takes its tokens; they come out of `pieces`."""

    def __init__(self, index: int, generation: Generation, pieces: asyncio.Queue[Piece], streamed: bool) -> None:
        self.index, self.generation, self.pieces, self.streamed = index, generation, pieces, streamed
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

    def piece(self, due: bool) -> Piece | None:
        """What to send now. The first token and the last never wait until pieces are `due`."""
        if reason := self.generation.finish_reason:
            self.take(None)
        elif self.streamed and (due or not self._sent) and (new := self.generation.completion_tokens - self._sent):
            self.take(new - len(self._held))
        else:
            return None
        tokens, self._held = self._held, []
        self._sent += len(tokens)
        return Piece(self.index, tokens, reason or (tokens[-1].finish_reason if tokens else None), self._error)


def relay(inbox: SimpleQueue[Choice | None]) -> None:
    """Run the choices that arrive, until None does."""
    active: list[Choice] = []
    next_due = 0.0
    while True:
        while not (active and inbox.empty()):
            if (choice := inbox.get()) is None:
                return
            active.append(choice)
        active[0].take(1)  # the oldest is never the one that has to wait for room
        if due := (now := time.monotonic()) >= next_due:
            next_due = now + len(active) / _PIECES_A_SECOND
        if ready := {choice: piece for choice in active if (piece := choice.piece(due))}:
            active[0].loop.call_soon_threadsafe(_deliver, ready)
            active = [choice for choice in active if not (choice in ready and ready[choice].finish_reason)]


def _deliver(ready: dict[Choice, Piece]) -> None:
    for choice, piece in ready.items():
        choice.pieces.put_nowait(piece)
