"""JSON, ids, events and errors as OpenAI's clients expect them."""

import logging
import secrets
from typing import Any

import orjson
from starlette.responses import Response

from gpucore.core import errors

_STATUSES: dict[type[errors.Error], int] = {
    errors.InvalidArgument: 400,
    errors.FeatureNotSupported: 400,
    errors.UnsupportedModel: 400,
    errors.OutOfMemory: 503,
    errors.BudgetExceeded: 503,
    errors.DeviceLost: 503,
    errors.NotInitialized: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def code_of(error: errors.Error) -> str:
    return f"GPU-E{error.code:03}"


class Failure(Exception):
    """A gpucore error, with its HTTP status and the field of the request that caused it."""

    def __init__(self, status: int, error: errors.Error, field: str | None = None) -> None:
        self.status, self.error, self.field = status, error, field

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Whatever is not the client's fault is logged."""
        if isinstance(error, Failure):
            return error
        if not isinstance(error, errors.Error):
            logging.getLogger("gpucore").error("a request failed", exc_info=error)
            return cls(500, errors.Error("the server failed; its log has the cause"))
        if (status := _STATUSES.get(type(error), 500)) >= 500:
            logging.getLogger("gpucore").error("a request failed: %s", error)
        return cls(status, error)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self.error), "type": kind, "param": self.field, "code": code_of(self.error)}}

    def response(self) -> Response:
        return Json(self.body(), self.status, _HEADERS.get(self.status))


def error_event(failure: Failure) -> bytes:
    return event(failure.body())


def check_size(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise Failure(413, errors.InvalidArgument(f"{field} has {count:,} {unit}, over the limit of {limit:,}"), field)
