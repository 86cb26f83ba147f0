"""A reply as its caller sees it."""

import math
from typing import Self

from gpucore.llm.engine import Engine
from gpucore.llm.request import FinishReason, Sequence, Token


class Generation:
    """An iterator of Tokens. Closing or dropping it ends the work and frees its place in the batch.

    All unfinished generations of a model advance together whenever one of them is asked for a token.
    """

    def __init__(self, engine: Engine, sequence: Sequence) -> None:
        self._engine: Engine | None = engine
        self._sequence, self._given, self._closed = sequence, 0, False
        engine.submit(sequence)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        tokens = self._sequence.tokens
        if self._given == len(tokens):
            self._wait_for(self._given + 1)
        if self._given < len(tokens) and not self._closed:
            self._given += 1
            return tokens[self._given - 1]
        self._raise_failure()
        raise StopIteration

    def wait(self) -> Self:
        """Run to the end."""
        self._wait_for(math.inf)
        self._raise_failure()
        return self

    def close(self) -> None:
        """Stop. Any thread may call this, even while another waits for a token."""
        self._closed, self._engine = True, None
        self._sequence.finish("cancelled")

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
