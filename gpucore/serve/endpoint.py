"""The life of a request to a model: its place in the queue, its answer or its failure, and its metrics."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpucore.core.errors import NotInitialized
from gpucore.serve.exchange import Exchange
from gpucore.serve.fields import read_json
from gpucore.serve.service import Service
from gpucore.serve.wire import Failure

Handler: TypeAlias = Callable[[dict[str, Any], Exchange], Awaitable[None]]

_CLIENT_LEFT = 499  # as nginx logs it


class Endpoint:
    """An ASGI application."""

    def __init__(self, route: str, service: Service[Any, Any], handler: Handler) -> None:
        self._route, self._service, self._handler = route, service, handler
        self._seconds = service.metrics.seconds.labels(route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, started, status = self._service, time.perf_counter(), 200
        exchange, stated = Exchange(receive, send), int(Headers(scope=scope).get("content-length", 0))
        try:
            with exchange:
                service.check_room(1)
                with service.receiving() as hold:  # a client that is slow to send takes nobody's place
                    body = await exchange.read(stated, service.settings.max_body, hold)
                service.take_slots(1, exchange.slots)
                exchange.cancel_when_gone()
                await self._handler(read_json(body), exchange)
        except (Exception, asyncio.CancelledError) as error:
            status = await self._failed(exchange, error)
        service.metrics.requests(self._route, status).inc()
        self._seconds.observe(time.perf_counter() - started)

    async def _failed(self, exchange: Exchange, error: BaseException) -> int:
        if exchange.gone or isinstance(error, ClientDisconnect):
            return _CLIENT_LEFT
        if not isinstance(error, Exception):  # uvicorn cancels what outlasts the drain
            error = NotInitialized("the server stopped before the end")
        failure = self._service.metrics.failed(Failure.of(error))
        with contextlib.suppress(ClientDisconnect, asyncio.CancelledError):
            await exchange.fail(failure)
        return failure.status
