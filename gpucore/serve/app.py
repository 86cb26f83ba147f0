"""The routes."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from gpucore.core.errors import InvalidArgument, UnsupportedModel, suggest
from gpucore.embedding import Embedder, Reranker
from gpucore.llm import LLM
from gpucore.serve.access import Guard, has_key
from gpucore.serve.completions import CompletionService
from gpucore.serve.embeddings import EmbeddingService
from gpucore.serve.endpoint import Endpoint, Handler
from gpucore.serve.health import HealthCheck
from gpucore.serve.metrics import Metrics
from gpucore.serve.rerank import RerankService
from gpucore.serve.service import Service
from gpucore.serve.settings import Settings
from gpucore.serve.tokens import TokenRoutes
from gpucore.serve.wire import Failure, Json

_RERANK_PATHS = "/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking"  # as different clients have it


class App:
    """Making one warms its models."""

    def __init__(
        self, llm: LLM | None, embedder: Embedder | None, reranker: Reranker | None, settings: Settings, public: bool
    ) -> None:
        if not (llm or embedder or reranker):
            raise InvalidArgument("there is nothing to serve; give a language model, an embedder or a reranker")
        self._llm, self._settings = llm, settings
        self._metrics, self._created = Metrics(), int(time.time())
        self.services: list[Service[Any, Any]] = []
        self._endpoints: dict[str, Endpoint] = {}
        self._routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
        ]
        if llm:
            text = CompletionService(llm, settings.aliases, settings, self._metrics)
            tokens = TokenRoutes(text)
            handlers: dict[str, Handler] = {
                "/v1/completions": text.complete,
                "/v1/chat/completions": text.chat,
                "/v1/responses": text.respond,
                "/tokenize": tokens.tokenize,
                "/detokenize": tokens.detokenize,
            }
            self._add(text, handlers)
        if embedder:
            vectors = EmbeddingService(embedder, self._aliases(settings.embedder_aliases), settings, self._metrics)
            self._add(vectors, {"/v1/embeddings": vectors.answer})
        if reranker:
            scores = RerankService(reranker, self._aliases(settings.reranker_aliases), settings, self._metrics)
            self._add(scores, dict.fromkeys(_RERANK_PATHS, scores.answer))
        self._routes += [Route(path, endpoint, methods=["POST"]) for path, endpoint in self._endpoints.items()]
        self._check, self._guard = HealthCheck(self.services), Guard(settings, public)
        self._starlette = Starlette(
            routes=self._routes, exception_handlers={HTTPException: self._no_route}, lifespan=self._lifespan
        )
        self.asgi: ASGIApp = self._dispatch
        if origins := settings.allow_origins:  # outermost, as a browser's preflight carries no key
            self.asgi = CORSMiddleware(self.asgi, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])

    def _aliases(self, own: tuple[str, ...]) -> tuple[str, ...]:
        """Those that are given for no kind of model belong to the first."""
        return own if self.services else self._settings.aliases + own

    def _add(self, service: Service[Any, Any], handlers: dict[str, Handler]) -> None:
        service.warm()
        service.model.check_residency()
        self.services.append(service)
        self._endpoints |= {path: Endpoint(path, service, handler) for path, handler in handlers.items()}

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._starlette
        if scope["type"] == "http":
            path = scope["path"]
            if failure := self._guard.refusal(path, Headers(scope=scope)):
                self._metrics.requests(path if path in self._endpoints else "other", failure.status).inc()
                app = self._metrics.failed(failure).response()
            elif scope["method"] == "POST":  # an endpoint handles its own errors, so it can skip Starlette's layers
                app = self._endpoints.get(path, app)
        await app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            for service in self.services:
                stack.enter_context(service.running())
            yield

    def _cards(self) -> dict[str, dict[str, Any]]:
        card = {"object": "model", "created": self._created, "owned_by": "gpucore"}
        return {id: {"id": id, **card} for service in self.services for id in service.ids}

    async def _models(self, _: Request) -> Response:
        return Json({"object": "list", "data": list(self._cards().values())})

    async def _model(self, request: Request) -> Response:
        name, cards = request.path_params["name"], self._cards()
        if name not in cards:
            return Failure(404, UnsupportedModel(suggest("model", name, cards)), "model").response()
        return Json(cards[name])

    async def _health(self, request: Request) -> Response:
        """Probes need no key, but without it they learn only the status."""
        report = await self._check.report() | {"errors": dict(self._metrics.errors)}
        status = report["status"]
        shown = report if has_key(request.headers, self._settings) else {"status": status}
        return Json(shown, 200 if status == "ok" else 503)

    async def _scrape(self, _: Request) -> Response:
        return self._metrics.response(self._check.devices, self._llm)

    async def _no_route(self, request: Request, error: Any) -> Response:
        known = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in self._routes)
        missing = InvalidArgument(f"there is no {request.method} {request.scope['path']}; this server has {known}")
        return Json(Failure(error.status_code, missing).body(), error.status_code, error.headers)
