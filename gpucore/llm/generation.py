"""A reply as its caller sees it."""

import math
from collections.abc import Hashable
from typing import Self

from gpucore.core.sealed import Sealed
from gpucore.llm.engine import Engine
from gpucore.llm.request import FinishReason, Sequence, Token

_READ_AHEAD = 8  # tokens; enough that readers on several threads stay in one batch


class Generation(Sealed):
    """An iterator of Tokens. Closing or dropping it ends the work and frees its place in the batch.

    A model's generations advance together whenever one is asked for a token. One that is no longer read pauses.
    """

    def __init__(self, engine: Engine, sequence: Sequence) -> None:
        self._engine: Engine | None = engine
        self._sequence, self._closed = sequence, False
        engine.submit(sequence)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        sequence = self._sequence
        if engine := self._engine:
            engine.want(sequence, sequence.given + _READ_AHEAD)
        if sequence.given == len(sequence.tokens):
            self._wait_for(sequence.given + 1)
        if sequence.given < len(sequence.tokens) and not self._closed:
            sequence.given += 1
            return sequence.tokens[sequence.given - 1]
        self._raise_failure()
        raise StopIteration

    def wait(self) -> Self:
        """Run to the end."""
        self._wait_for(math.inf)
        self._raise_failure()
        return self

    def expect(self, caller: Hashable) -> None:
        """Say that it will be read to its end, so that it never pauses. Callers take turns at the batch's places."""
        if engine := self._engine:
            engine.want(self._sequence, math.inf, caller)

    def advance(self) -> None:
        """Do one piece of the model's work, which may be another generation's. For a loop that reads many."""
        if engine := self._engine:
            engine.want(self._sequence, len(self._sequence.tokens) + 1)
            engine.advance(self._sequence)

    def close(self) -> None:
        """Stop. Any thread may call this, even while another waits for a token."""
        engine, self._closed, self._engine = self._engine, True, None
        if engine:
            engine.cancel(self._sequence)

    @property
    def tokens(self) -> list[Token]:
        """All that have been generated so far."""
        return self._sequence.tokens.copy()

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def finish_reason(self) -> FinishReason | None:
        """None until it ends: with "stop" at the end of a turn or a stop string, "length", "cancelled" or "error"."""
        return self._sequence.finish_reason

    @property
    def prompt_tokens(self) -> int:
        return self._sequence.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to run."""
        return self._sequence.reused

    @property
    def completion_tokens(self) -> int:
        return len(self._sequence.tokens)

    def _wait_for(self, tokens: float) -> None:
        if engine := self._engine:
            engine.wait(self._sequence, tokens)
            if self.finish_reason:
                self._engine = None  # a kept reply does not keep the model

    def _raise_failure(self) -> None:
        if self._sequence.error and not self._closed:
            raise self._sequence.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Generation of {self.completion_tokens} tokens, {self.finish_reason or 'unfinished'}>"
