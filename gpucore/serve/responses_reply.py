"""The shape of a reply to /v1/responses: items of reasoning, text and calls, and the events that build them."""

import time
from typing import Any

from gpucore.llm import Generation, Token, Tokenizer
from gpucore.serve.relay import Delta
from gpucore.serve.replies import Parts, Reply, Usage
from gpucore.serve.responses_body import ResponsesBody
from gpucore.serve.wire import Failure, event, new_id


class _Item:
    """An item of the output, whose text is still growing."""

    events: str  # what the names of its "delta" and "done" events start with
    text_field = "text"  # of the latter

    def __init__(self, prefix: str, **fields: Any) -> None:
        self.fields = {"id": new_id(prefix), **fields}
        self.pieces: list[str] = []
        self.logprobs: list[dict[str, Any]] = []

    def part(self, text: str) -> dict[str, Any] | None:
        """Its one part of content, if it has content."""
        return None

    def json(self, status: str) -> dict[str, Any]:
        content = [] if status == "in_progress" else [self.part("".join(self.pieces))]
        return {**self.fields, "status": status, "content": content}

    def extras(self, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        """What its "delta" and "done" events have besides their text."""
        return {"content_index": 0}


class _Reasoning(_Item):
    events = "response.reasoning_text"

    def __init__(self) -> None:
        super().__init__("rs_", type="reasoning", summary=[])

    def part(self, text: str) -> dict[str, Any]:
        return {"type": "reasoning_text", "text": text}


class _Message(_Item):
    events = "response.output_text"

    def __init__(self) -> None:
        super().__init__("msg_", type="message", role="assistant")

    def part(self, text: str) -> dict[str, Any]:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def extras(self, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        return {"content_index": 0, "logprobs": logprobs}


class _Call(_Item):
    events, text_field = "response.function_call_arguments", "arguments"

    def __init__(self, call_id: str, name: str | None) -> None:
        super().__init__("fc_", type="function_call", call_id=call_id, name=name)

    def json(self, status: str) -> dict[str, Any]:
        return {**self.fields, "status": status, "arguments": "".join(self.pieces)}

    def extras(self, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        return {"name": self.fields["name"]}


class ResponsesReply(Reply[ResponsesBody]):
    """A whole reply is built as a streamed one is, but without its events."""

    def __init__(self, body: ResponsesBody, model: str, tokenizer: Tokenizer, generations: list[Generation]) -> None:
        super().__init__(body, model, tokenizer, generations)
        self._id, self._created, self._status = new_id("resp_"), int(time.time()), "in_progress"
        self._output: list[dict[str, Any]] = []  # the items that are done
        self._item: _Item | None = None
        self._textless: list[Token] = []  # the latest tokens, whose text may be yet to come
        self._events: list[bytes] = []  # not yet taken
        self._sent = 0

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        self._add(deltas[0])
        return self._response()

    def events(self, delta: Delta) -> bytes:
        if delta.first:
            self._emit("response.created", response=self._response())
            self._emit("response.in_progress", response=self._response())
        self._add(delta)
        return self._take_events()

    def last_events(self) -> bytes:
        self._emit(f"response.{self._status}", response=self._response())
        return self._take_events()

    def error_event(self, failure: Failure) -> bytes:
        """OpenAI documents the fields beside the type, but its client raises only if they are under "error"."""
        error = failure.body()["error"]
        self._emit("error", code=error["code"], message=error["message"], param=error["param"], error=error)
        return self._take_events()

    def cost(self, delta: Delta) -> int:
        repeated = len(self._item.logprobs) if self._item and delta.finish_reason else 0
        return super().cost(delta) + repeated * (1 + (self.alternatives or 0))

    def _add(self, delta: Delta) -> None:
        reasoning, text, calls = Parts.of(delta.tokens)
        logprobs = self.logprob_entries(self._of_text(delta))
        if reasoning:
            self._write(self._item if isinstance(self._item, _Reasoning) else self._begin(_Reasoning()), reasoning, [])
        if text:
            message = self._item if isinstance(self._item, _Message) else self._begin(_Message())
            self._write(message, text, logprobs)
        for piece in calls:
            call = self._begin(_Call(piece.id, piece.name)) if piece.id else self._item
            if call and piece.arguments:
                self._write(call, piece.arguments, [])
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            if not self._item:
                self._begin(_Message())
            self._end(self._status)

    def _of_text(self, delta: Delta) -> list[Token]:
        """The tokens that spell the delta's text, since only that has a place for log-probabilities."""
        tokens: list[Token] = []
        for token in self.listed(delta.tokens):
            self._textless.append(token)
            if missing := len(token.text.encode()):
                spelling = []
                while missing > 0 and self._textless:
                    spelling.append(self._textless.pop())
                    missing -= len(self.bytes_of(spelling[-1].id))
                tokens += reversed(spelling)
                self._textless = []
        return tokens

    def _begin(self, item: _Item) -> _Item:
        self._end("completed")
        self._item = item
        self._emit("response.output_item.added", output_index=len(self._output), item=item.json("in_progress"))
        if part := item.part(""):
            self._emit("response.content_part.added", **self._place(item), content_index=0, part=part)
        return item

    def _write(self, item: _Item, text: str, logprobs: list[dict[str, Any]]) -> None:
        item.pieces.append(text)
        item.logprobs += logprobs
        self._emit(f"{item.events}.delta", **self._place(item), delta=text, **item.extras(logprobs))

    def _end(self, status: str) -> None:
        if item := self._item:
            text, place, done = "".join(item.pieces), self._place(item), item.json(status)
            self._emit(f"{item.events}.done", **place, **{item.text_field: text}, **item.extras(item.logprobs))
            if part := item.part(text):
                self._emit("response.content_part.done", **place, content_index=0, part=part)
            self._emit("response.output_item.done", output_index=len(self._output), item=done)
            self._output.append(done)

    def _place(self, item: _Item) -> dict[str, Any]:
        return {"item_id": item.fields["id"], "output_index": len(self._output)}

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.body.stream:
            content = {"type": kind, "sequence_number": self._sent, **fields}
            self._events.append(b"event: %b\n%b" % (kind.encode(), event(content)))
            self._sent += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _response(self) -> dict[str, Any]:
        body, schema = self.body, self.body.json_schema
        form = {"type": "text"} if schema is None else {"type": "json_schema", "name": "response", "schema": schema}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "usage": None if self._status == "in_progress" else self._usage(),
            "instructions": body.instructions,
            "max_output_tokens": body.max_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": body.reasoning_effort, "summary": None},
            "store": False,
            "temperature": body.temperature,
            "text": {"format": form},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": body.top_p,
        }

    def _usage(self) -> dict[str, Any]:
        usage = Usage.of(self.generations, 1)
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens()},
            "total_tokens": usage.prompt + usage.completion,
        }
