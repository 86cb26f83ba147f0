"""One request to a model: its body, its reply, and a client that may stall or leave."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Send

from gpucore.core.errors import Timeout
from gpucore.serve.responses import Failure, check_size, event

BODY_SECONDS = 30  # for a whole body to arrive, while its request holds a slot
SEND_SECONDS = 60  # for a client to take any of its reply
_UNWATCHED_SECONDS = 0.02  # watching a client takes a task, which would be a large part of a quick request's cost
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
        self.slots = self.enter_context(contextlib.ExitStack())  # in the queue, which can be given back sooner

    async def read(self, stated: int, limit: int, hold: Callable[[int], None]) -> bytes:
        """`hold` is told of the bytes that have to wait for the rest of the body."""
        check_size("body", stated, limit, "bytes")
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while more:
                    if (message := await self._receive())["type"] == "http.disconnect":
                        raise ClientDisconnect
                    body += (chunk := message.get("body", b""))
                    check_size("body", len(body), limit, "bytes or more")
                    if more := message.get("more_body", False):
                        hold(len(chunk))
        except TimeoutError:
            raise Failure(408, Timeout(f"the body did not arrive within {BODY_SECONDS} s")) from None
        return bytes(body)

    def cancel_when_gone(self) -> None:
        """Cancel the current task if the client disconnects, which is the only message that can follow its body."""
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task

        async def watch() -> None:
            await self._receive()
            self.gone = True
            task.cancel()

        timer = loop.call_later(_UNWATCHED_SECONDS, lambda: self.callback(loop.create_task(watch()).cancel))
        self.callback(timer.cancel)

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
        if self._streaming or self.events:
            self.events.append(event(failure.body()))
            await self.flush(last=True)
        else:
            await self.respond(failure.response())

    async def _write(self, *messages: Message) -> None:
        """A client that stops reading counts as gone, or it could keep its slots for ever."""
        try:
            async with asyncio.timeout(SEND_SECONDS):
                for message in messages:
                    await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None
