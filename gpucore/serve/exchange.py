"""One request to a model: its body, its reply, and a client that may stall or leave."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Send

from gpucore.core.errors import Timeout
from gpucore.serve.wire import Failure, check_size, error_event

T = TypeVar("T")

BODY_SECONDS = 30  # for a whole body to arrive
SEND_SECONDS = 60  # for a client to take any of its reply
_UNWATCHED_SECONDS = 0.02  # deadlines and a task to watch the client would be a large part of a quick request's cost
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class Exchange(contextlib.ExitStack):
    """What is put on this stack is held until the reply has been sent, or the client has left."""

    def __init__(self, receive: Receive, send: Send) -> None:
        super().__init__()
        self._receive, self._send = receive, send
        self._streaming = self.gone = False
        self.events: list[bytes] = []  # of a stream, until `flush`
        self.received = 0  # bytes of the body
        self.error_event: Callable[[Failure], bytes] = error_event  # the last of a stream that fails
        self.slots = self.enter_context(contextlib.ExitStack())  # in the queue, which can be given back sooner
        self._loop, self._watched = asyncio.get_running_loop(), False
        self._when_watched: Callable[[], object] | None = None  # starts the deadline of a wait that is under way
        self._to_cancel: asyncio.Task[object] | None = None  # if the client leaves
        self.callback(self._loop.call_later(_UNWATCHED_SECONDS, self._watch).cancel)

    async def read(self, stated: int, limit: int, hold: Callable[[int], None]) -> bytes:
        """`hold` is told of the bytes that have to wait for the rest of the body."""
        check_size("body", stated, limit, "bytes")
        try:
            return await self._within(BODY_SECONDS, self._read(limit, hold))
        except TimeoutError:
            raise Failure(408, Timeout(f"the body did not arrive within {BODY_SECONDS} s")) from None

    def cancel_when_gone(self) -> None:
        """Cancel the current task if the client disconnects, which is the only message that can follow its body."""
        self._to_cancel = asyncio.current_task()
        if self._watched:
            self._watch()

    async def respond(self, response: Response) -> None:
        head = {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        await self._write(head, {"type": "http.response.body", "body": response.body})

    async def flush(self, *, last: bool = False) -> None:
        """Send the events in one write. The headers wait for the first, so a failure before it still gets a status."""
        if self.events:
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            chunk = {"type": "http.response.body", "body": b"".join(self.events), "more_body": not last}
            messages = (chunk,) if self._streaming else (start, chunk)
            self._streaming, self.events = True, []
            await self._write(*messages)

    async def fail(self, failure: Failure) -> None:
        self._watched = True  # the stack has closed, and its timer with it
        if self._streaming or self.events:
            self.events.append(self.error_event(failure))
            await self.flush(last=True)
        else:
            await self.respond(failure.response())

    async def _read(self, limit: int, hold: Callable[[int], None]) -> bytes:
        body, more = bytearray(), True
        while more:
            if (message := await self._receive())["type"] == "http.disconnect":
                raise ClientDisconnect
            body += (chunk := message.get("body", b""))
            check_size("body", len(body), limit, "bytes or more")
            if more := message.get("more_body", False):
                hold(len(chunk))
        self.received = len(body)
        return bytes(body)

    async def _write(self, *messages: Message) -> None:
        """A client that stops reading counts as gone, or it could keep its slots for ever."""

        async def send_all() -> None:
            for message in messages:
                await self._send(message)

        try:
            await self._within(SEND_SECONDS, send_all())
        except TimeoutError:
            raise ClientDisconnect from None

    async def _within(self, seconds: float, work: Awaitable[T]) -> T:
        async with asyncio.timeout(seconds if self._watched else None) as timeout:
            if not self._watched:
                self._when_watched = lambda: timeout.reschedule(self._loop.time() + seconds)
            try:
                return await work
            finally:
                self._when_watched = None

    def _watch(self) -> None:
        self._watched = True
        if self._when_watched:
            self._when_watched()
        if self._to_cancel:
            self.callback(self._loop.create_task(self._cancel_on_disconnect(self._to_cancel)).cancel)

    async def _cancel_on_disconnect(self, task: asyncio.Task[object]) -> None:
        await self._receive()
        self.gone = True
        task.cancel()
