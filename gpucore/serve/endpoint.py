"""The life of a request to a model: its place in the queue, its body, its answer, and a client that may leave."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from gpucore.core.errors import NotInitialized, Timeout
from gpucore.serve.responses import Failure, check_size, event
from gpucore.serve.service import Service

# What a handler puts on the stack is held until the response has been sent, or the client has left.
Handler: TypeAlias = Callable[[bytes, contextlib.ExitStack], Awaitable[Response]]

BODY_SECONDS = 30
SEND_SECONDS = 60
_CLIENT_LEFT = 499  # as nginx logs it


class Endpoint:
    """An ASGI application."""

    def __init__(self, route: str, service: Service[Any, Any], handler: Handler) -> None:
        self._route, self._service, self._handler = route, service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, started = self._service, time.perf_counter()
        status, streaming, send = _CLIENT_LEFT, False, functools.partial(_send, send)
        try:
            with service.places(1), contextlib.ExitStack() as held:
                body = await _read(Request(scope, receive), service.settings.max_body)
                with _until_gone(receive):
                    response = await self._handler(body, held)
                    if isinstance(response, StreamingResponse):
                        streaming = True
                        await response.stream_response(send)  # calling it would listen for the client's leaving too
                    else:
                        await response(scope, receive, send)
                    status = response.status_code
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as error:  # uvicorn cancels what outlasts the drain
            cause = error if isinstance(error, Exception) else NotInitialized("the server stopped before the end")
            failure = service.metrics.failed(Failure.of(cause))
            status = failure.status
            with contextlib.suppress(ClientDisconnect, asyncio.CancelledError):
                if streaming:  # too late for a status
                    await send({"type": "http.response.body", "body": event(failure.body())})
                else:
                    await failure.response()(scope, receive, send)
        service.metrics.requests.labels(self._route, status).inc()
        service.metrics.seconds.labels(self._route).observe(time.perf_counter() - started)


async def _read(request: Request, limit: int) -> bytes:
    check_size("body", int(request.headers.get("content-length", 0)), limit, "bytes")
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                check_size("body", size := size + len(chunk), limit, "bytes or more")
                chunks.append(chunk)
    except TimeoutError:
        raise Failure(408, Timeout(f"the body did not arrive within {BODY_SECONDS} s")) from None
    return b"".join(chunks)


async def _send(send: Send, message: Message) -> None:
    """A client that stops reading counts as gone, or it could keep its places for ever."""
    try:
        async with asyncio.timeout(SEND_SECONDS):
            await send(message)
    except TimeoutError:
        raise ClientDisconnect from None


@contextlib.contextmanager
def _until_gone(receive: Receive) -> Iterator[None]:
    """Leave the block if the client disconnects, which is the only message that can follow its body."""
    gone = asyncio.ensure_future(receive())
    try:
        with anyio.CancelScope() as scope:
            gone.add_done_callback(lambda _: scope.cancel())
            yield
    finally:
        gone.cancel()
