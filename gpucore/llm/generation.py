"""A reply as its caller sees it."""

import contextlib
import json
import math
from collections.abc import Generator, Hashable
from typing import Any, Self

from gpucore.core.locking import postponing_forks
from gpucore.core.sealed import Sealed
from gpucore.formats.messages import ToolCall
from gpucore.llm.engine import Engine
from gpucore.llm.request import FinishReason, ScoredToken, Sequence, Token

_READ_AHEAD = 8  # tokens; enough that readers on several threads stay in one batch


class Generation(Sealed):
    """An iterator of Tokens, for `for` or `async for`. Closing or dropping it ends the work and frees its place.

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
        while not self._closed:  # another thread may take the token that this one waited for
            if engine := self._engine:
                engine.want(sequence, sequence.given + _READ_AHEAD)
            if (given := sequence.given) == len(sequence.tokens):
                self._wait_for(given + 1)
            finished, made = sequence.finish_reason, len(sequence.tokens)
            if sequence.given < made and not self._closed:
                sequence.given += 1  # with no call from the test to the return, so that no thread comes between
                return sequence.tokens[sequence.given - 1]
            if finished:
                break
        self._raise_failure()
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        if engine := self._engine:
            engine.want(self._sequence, self._sequence.given + _READ_AHEAD)
        await self._await_tokens(self._sequence.given + 1)
        if (token := next(self, None)) is None:
            raise StopAsyncIteration
        return token

    def __await__(self) -> Generator[Any, None, Self]:
        """As `wait`, while the event loop goes on."""
        if engine := self._engine:
            engine.want(self._sequence, math.inf)
        yield from self._await_tokens(math.inf).__await__()
        return self.wait()

    def wait(self) -> Self:
        """Generate the rest of the reply, and return this generation, whose `text` is then whole."""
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
        """The answer so far. If nothing has asked for a token yet, this runs to the end, as do the next three."""
        return "".join(token.text for token in self._started_tokens())

    @property
    def reasoning(self) -> str:
        """What a chat model thought before its answer."""
        return "".join(token.reasoning for token in self._started_tokens())

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that are complete."""
        heads, arguments = [], []
        for token in self._started_tokens():
            for delta in token.tool_calls:
                if delta.id and delta.name:
                    heads.append((delta.id, delta.name))
                    arguments.append(list[str]())
                arguments[delta.index].append(delta.arguments)
        calls = []
        for head, pieces in zip(heads, arguments, strict=True):
            with contextlib.suppress(json.JSONDecodeError):  # the last may have been cut short
                calls.append(ToolCall(*head, json.loads("".join(pieces))))
        return calls

    @property
    def message(self) -> dict[str, Any]:
        """The reply, to append to its conversation."""
        extras = {"reasoning": self.reasoning, "tool_calls": [call.as_dict() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}

    @property
    def prompt_logprobs(self) -> list[ScoredToken]:
        """If the options asked for them: the prompt's tokens, from its second on."""
        self._started_tokens()
        return self._sequence.prompt_logprobs.copy()

    @property
    def finish_reason(self) -> FinishReason | None:
        """None, then "stop" at the end of a turn or a stop string, "tool_calls", "length", "cancelled" or "error"."""
        return self._sequence.finish_reason

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt in tokens, counting any that the prefix cache already held."""
        return self._sequence.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to run."""
        return self._sequence.reused

    @property
    def completion_tokens(self) -> int:
        """How many tokens have been generated so far."""
        return len(self._sequence.tokens)

    @property
    def drafted_tokens(self) -> int:
        """How many tokens were guessed ahead, for the model to check."""
        return self._sequence.drafted

    @property
    def accepted_tokens(self) -> int:
        """How many of those guesses were right."""
        return self._sequence.accepted

    def _started_tokens(self) -> list[Token]:
        """The nothing that an unread generation has so far would pass for an empty answer."""
        if self._sequence.caller is None:
            self.wait()
        return self.tokens

    async def _await_tokens(self, count: float) -> None:
        """A thread does one piece of work at a time, so that many readers share a few threads. Cancelling closes."""
        with postponing_forks():
            import asyncio

        def pending() -> bool:
            return len(self._sequence.tokens) < count and not self.finish_reason

        def work() -> None:
            if pending():  # another reader's thread may have done it
                self.advance()

        try:
            while pending():
                await asyncio.to_thread(work)
        except BaseException:
            self.close()
            raise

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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Generation of {self.completion_tokens} tokens, {self.finish_reason or 'unfinished'}>"
