"""The shapes of a completion and of a chat completion, whole or in chunks."""

import time
from typing import Any, ClassVar

from gpucore.llm import Generation, ScoredToken, Token, Tokenizer, ToolCallDelta
from gpucore.serve.bodies import CompletionBody
from gpucore.serve.chat_body import ChatBody
from gpucore.serve.relay import Delta
from gpucore.serve.replies import Asked, Parts, Reply, Usage
from gpucore.serve.wire import event, new_id


class _WithChoices(Reply[Asked]):
    prefix: ClassVar[str]  # of its id
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Asked, model: str, tokenizer: Tokenizer, generations: list[Generation]) -> None:
        super().__init__(body, model, tokenizer, generations)
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {"id": new_id(self.prefix), "object": kind, "created": int(time.time()), "model": model}

    def choice(self, delta: Delta) -> dict[str, Any]:
        """The fields that a whole choice has in this shape only."""
        raise NotImplementedError

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        choices = [{"index": each.choice, **self.choice(each), "finish_reason": each.finish_reason} for each in deltas]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def last_events(self) -> bytes:
        counted = self.body.stream_options and self.body.stream_options.include_usage
        usage = event({**self._head, "choices": [], "usage": self._usage()}) if counted else b""
        return usage + b"data: [DONE]\n\n"

    def _chunk(self, delta: Delta, fields: dict[str, Any], finish_reason: str | None = None) -> bytes:
        return event({**self._head, "choices": [{"index": delta.choice, **fields, "finish_reason": finish_reason}]})

    def _usage(self) -> dict[str, Any]:
        usage = Usage.of(self.generations, self.body.n)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


class TextReply(_WithChoices[CompletionBody]):
    prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: str, tokenizer: Tokenizer, generations: list[Generation]) -> None:
        super().__init__(body, model, tokenizer, generations)
        self._echo, self._prompts = body.echo, body.prompts
        self._starts: dict[int, int] = {}  # for each choice whose prompt has been echoed, its characters

    def cost(self, delta: Delta) -> int:
        if self._echo and delta.first:
            return super().cost(delta) + self.generations[delta.choice].prompt_tokens * (1 + (self.alternatives or 0))
        return super().cost(delta)

    def choice(self, delta: Delta) -> dict[str, Any]:
        text, logprobs = "".join([token.text for token in delta.tokens]), self._no_logprobs()
        if self._echo and delta.first:
            text = self._echo_prompt(delta.choice, logprobs) + text
        if logprobs:
            for token in self.listed(delta.tokens):
                self._add_row(logprobs, token, self._starts.get(delta.choice, 0) + token.offset)
        return {"text": text, "logprobs": logprobs}

    def events(self, delta: Delta) -> bytes:
        choice = self.choice(delta)
        if not delta.finish_reason:
            return self._chunk(delta, choice)
        nothing = {"text": "", "logprobs": self._no_logprobs()}
        rest = b"" if choice == nothing else self._chunk(delta, choice)
        return rest + self._chunk(delta, nothing, delta.finish_reason)

    def _no_logprobs(self) -> dict[str, list[Any]] | None:
        if self.alternatives is None:
            return None
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

    def _add_row(self, logprobs: dict[str, list[Any]], token: Token | ScoredToken, offset: int) -> None:
        row = [(data.decode(errors="replace"), logprob) for data, logprob in self.scored(token)]
        logprobs["tokens"].append(row[0][0])
        logprobs["token_logprobs"].append(row[0][1])
        logprobs["top_logprobs"].append(dict(sorted(row, key=lambda pair: pair[1])))  # the likeliest wins a name
        logprobs["text_offset"].append(offset)

    def _echo_prompt(self, choice: int, logprobs: dict[str, list[Any]] | None) -> str:
        """The text of a choice's prompt. Its tokens go into `logprobs`."""
        prompt, tokenizer = self._prompts[choice // self.body.n], self.tokenizer
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        self._starts[choice] = len(text)
        if logprobs:
            ids = tokenizer.encode(prompt, True, self.body.parse_special) if isinstance(prompt, str) else prompt
            tokens = [ScoredToken(ids[0], 0.0), *self.generations[choice].prompt_logprobs]
            stream = tokenizer.stream()
            added_bos = ids[0] == tokenizer.bos_id and not text.startswith(tokenizer.decode(ids[:1]))
            for at, token in enumerate(tokens):
                self._add_row(logprobs, token, min(stream.decoded, len(text)))
                if at or not added_bos:
                    stream.push(token.id)
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None  # nothing came before it
        return text


class ChatReply(_WithChoices[ChatBody]):
    prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def choice(self, delta: Delta) -> dict[str, Any]:
        reasoning, text, calls = Parts.of(delta.tokens)
        message: dict[str, Any] = {"role": "assistant", "content": None if calls and not text else text}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(map(_call, calls))
        return {"message": message, "logprobs": self._logprobs(delta)}

    def events(self, delta: Delta) -> bytes:
        reasoning, text, calls = Parts.of(delta.tokens)
        logprobs, chunks = self._logprobs(delta), b""
        added: dict[str, Any] = {"content": text} if text else {}
        if reasoning:
            added["reasoning_content"] = reasoning
        if calls:
            added["tool_calls"] = [{"index": call.index, **_call(call)} for call in calls]
        if delta.first:
            chunks += self._chunk(delta, {"delta": {"role": "assistant", "content": None}, "logprobs": None})
        if added or (logprobs and logprobs["content"]):
            chunks += self._chunk(delta, {"delta": added or {"content": ""}, "logprobs": logprobs})
        if delta.finish_reason:
            chunks += self._chunk(delta, {"delta": {}, "logprobs": None}, delta.finish_reason)
        return chunks

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        return None if self.alternatives is None else {"content": self.logprob_entries(self.listed(delta.tokens))}

    def _usage(self) -> dict[str, Any]:
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens()}}


def _call(piece: ToolCallDelta) -> dict[str, Any]:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    return {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}
