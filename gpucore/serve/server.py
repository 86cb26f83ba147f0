"""`Server`: a port, and uvicorn on it."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

import uvicorn

from gpucore.core.errors import InvalidArgument, NotInitialized
from gpucore.core.sealed import Sealed
from gpucore.embedding import Embedder, Reranker
from gpucore.llm import LLM
from gpucore.llm.options import from_keywords
from gpucore.serve.access import is_loopback
from gpucore.serve.app import App
from gpucore.serve.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that none reuses one as we close it
_LINGER_SECONDS = 1  # for clients to read the error that ends their reply


class _Uvicorn(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the drain as its limit would. uvicorn's own way skips the application's shutdown."""
        super().handle_exit(sig, frame)
        if self.force_exit and self.started:
            self.force_exit, loop = False, self.servers[0].get_loop()
            for task in self.server_state.tasks:
                loop.call_soon_threadsafe(task.cancel)
            loop.call_soon_threadsafe(loop.call_later, _LINGER_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Server(Sealed):
    """Takes its port at once, so that a bad one fails before any model loads, and listens only when they are warm.

    The keywords are the fields of `Settings`. A server runs once.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = from_keywords(Settings, settings)
        with self._explaining():
            found = socket.getaddrinfo(self.settings.host, self.settings.port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        host = str(address[0])
        self._public = not is_loopback(host)
        if self._public and self.settings.api_key is None:
            raise InvalidArgument(
                f"other machines could reach {self.settings.host}, so it needs an API key; set GPUCORE_API_KEY"
            )
        with self._explaining(), contextlib.ExitStack() as undo:
            self._socket = undo.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
            # Connections inherit this. On Windows asyncio leaves it off, and each small write would wait for an ACK.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if os.name == "posix":  # elsewhere this would let two servers share the port
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
            undo.pop_all()
        self.port: int = self._socket.getsockname()[1]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        self._models: tuple[str, ...] = ()

    @property
    def models(self) -> tuple[str, ...]:
        """As clients name them, once it runs."""
        return self._models

    def run(
        self,
        llm: LLM | None = None,
        embedder: Embedder | None = None,
        ready: Callable[[], object] = lambda: None,
        *,
        reranker: Reranker | None = None,
    ) -> None:
        """Serve until SIGINT or SIGTERM, finish the requests in hand, then pass the signal on to its old handler."""
        with self._socket:
            server = self._listen(llm, embedder, reranker)
            ready()
            server.run([self._socket])

    @contextlib.contextmanager
    def running(
        self, llm: LLM | None = None, embedder: Embedder | None = None, *, reranker: Reranker | None = None
    ) -> Iterator[Self]:
        """Serve from another thread until the block ends, then finish the requests in hand."""
        with self._socket:
            server = self._listen(llm, embedder, reranker)
            thread = threading.Thread(target=server.run, args=([self._socket],), name="gpucore-serve", daemon=True)
            thread.start()
            try:
                yield self
            finally:
                server.should_exit = True
                thread.join()

    def _listen(self, llm: LLM | None, embedder: Embedder | None, reranker: Reranker | None) -> uvicorn.Server:
        if self._socket.fileno() < 0:
            raise NotInitialized("this server has already run; make another")
        app = App(llm, embedder, reranker, self.settings, self._public)
        self._models = tuple(service.name for service in app.services)
        config = uvicorn.Config(
            app.asgi,
            loop="asyncio",  # it lets go of the GIL at every write
            interface="asgi3",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=self.settings.drain_seconds,
        )
        with self._explaining():
            self._socket.listen(config.backlog)
        return _Uvicorn(config)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            where = f"port {self.settings.port} of {self.settings.host!r}"
            raise InvalidArgument(f"cannot listen on {where}: {error}; choose another") from error
