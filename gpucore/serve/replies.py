"""The shapes of a completion and of a chat completion, whole or in chunks."""

import secrets
import time
from collections.abc import Callable
from typing import Any, ClassVar

from gpucore.core.locking import cached_property
from gpucore.llm import Token, Tokenizer
from gpucore.serve.bodies import GenerationBody
from gpucore.serve.relay import Delta

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    prefix: ClassVar[str]
    whole: ClassVar[str]  # its "object"
    chunk: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str, tokenizer: Tokenizer) -> None:
        self.body, self._tokenizer = body, tokenizer
        self.head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk if body.stream else self.whole,
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()  # choices

    def choice(self, delta: Delta) -> dict[str, Any]:
        if delta.error:
            raise delta.error
        text, logprobs = "".join([token.text for token in delta.tokens]), None
        if self.body.alternatives is not None:
            ends = () if self.body.ignore_eos else self._tokenizer.end_ids
            logprobs = self.logprobs([token for token in delta.tokens if token.id not in ends])
        content = self.content(text, first=delta.choice not in self._begun)
        self._begun.add(delta.choice)
        return {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def content(self, text: str, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        raise NotImplementedError

    def scored(self, token: Token) -> list[tuple[bytes, float]]:
        """The token and then its alternatives, each as it reads in the middle of a text."""
        pairs = (token.id, token.logprob), *token.alternatives
        return [(self._bytes_of(id), max(logprob, _LEAST_LOGPROB)) for id, logprob in pairs]

    @cached_property
    def _bytes_of(self) -> Callable[[int], bytes]:
        return self._tokenizer.stream().bytes_of


class TextReply(Reply):
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def content(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}

    def logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        rows = [[(data.decode(errors="replace"), logprob) for data, logprob in self.scored(token)] for token in tokens]
        return {
            "tokens": [row[0][0] for row in rows],
            "token_logprobs": [row[0][1] for row in rows],
            "top_logprobs": [dict(sorted(row, key=lambda pair: pair[1])) for row in rows],  # the likeliest wins a name
            "text_offset": [token.offset for token in tokens],
        }


class ChatReply(Reply):
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def content(self, text: str, first: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if self.body.stream else "message": message}

    def logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        rows = ([_entry(*pair) for pair in self.scored(token)] for token in tokens)
        return {"content": [chosen | {"top_logprobs": others} for chosen, *others in rows]}


def _entry(data: bytes, logprob: float) -> dict[str, Any]:
    return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
