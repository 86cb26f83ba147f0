"""Who may ask: the API key, and the Host and Origin checks that keep web pages away from a local port."""

import functools
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from gpucore.core.errors import InvalidArgument
from gpucore.serve.settings import Settings
from gpucore.serve.wire import Failure


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def has_key(headers: Headers, settings: Settings) -> bool:
    if settings.api_key is None:
        return True
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode(), settings.api_key.encode())


class Guard:
    """A `public` server is reached under names that it cannot know, and has a key instead."""

    def __init__(self, settings: Settings, public: bool) -> None:
        self._settings, self._any_host = settings, public and not settings.allow_hosts
        self._hosts = settings.host.lower(), *settings.allow_hosts

    def refusal(self, path: str, headers: Headers) -> Failure | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not (self._any_host or _is_ours(host, self._hosts)):
            return Failure(403, InvalidArgument(f"this server is not {host!r}; to let it be, give it --allow-host"))
        if origin is not None and origin.lower() not in self._settings.allow_origins:
            return Failure(403, InvalidArgument(f"pages of {origin!r} may not call this server; see --allow-origin"))
        if path != "/health" and not has_key(headers, self._settings):
            return Failure(401, InvalidArgument("the API key is missing or wrong; send `Authorization: Bearer KEY`"))
        return None


@functools.lru_cache(16)
def _is_ours(host: str, names: tuple[str, ...]) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return name in names or is_loopback(name)
