"""Where a server listens, whom it answers, and its limits."""

import re
from collections.abc import Iterable

import attrs

from gpucore.core.errors import InvalidArgument
from gpucore.core.units import parse_size
from gpucore.llm.options import whole_number


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(name.strip().rstrip("/").lower() for name in ([names] if isinstance(names, str) else names))


def _aliases(names: str | Iterable[str]) -> tuple[str, ...]:
    aliases = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) and name.strip() and name.isprintable() for name in aliases):
        raise InvalidArgument(f"an alias is a name such as 'gpt-4o', unlike {names!r}")
    return aliases


@attrs.frozen(kw_only=True)
class Settings:
    """The keywords of `Server`."""

    host: str = "127.0.0.1"
    port: int = attrs.field(default=8000, validator=whole_number(0, 65535))  # 0 takes any free one
    api_key: str | None = attrs.field(default=None, repr=False)
    allow_hosts: tuple[str, ...] = attrs.field(default=(), converter=_names)
    allow_origins: tuple[str, ...] = attrs.field(default=(), converter=_names)
    max_body: int = attrs.field(default=8 << 20, converter=parse_size, validator=whole_number(1))
    max_inputs: int = attrs.field(default=2048, validator=whole_number(1))  # texts or messages in a request
    max_queue: int = attrs.field(default=256, validator=whole_number(1))  # for each model, running or waiting
    drain_seconds: int = attrs.field(default=25, validator=whole_number(0))
    truncate: bool = False  # cut a text that is too long to embed or rerank, instead of refusing it
    # Ids in place of a model's own. The first are for the language model, or else the embedder, or else the reranker.
    aliases: tuple[str, ...] = attrs.field(default=(), converter=_aliases)
    embedder_aliases: tuple[str, ...] = attrs.field(default=(), converter=_aliases)
    reranker_aliases: tuple[str, ...] = attrs.field(default=(), converter=_aliases)

    def __attrs_post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InvalidArgument("an API key is one or more printable ASCII characters, with no spaces")
        for origin in self.allow_origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise InvalidArgument(f"an origin reads like https://example.com:8443, unlike {origin!r}")
        for name in self.allow_hosts:
            if not re.fullmatch(r"[\w.-]+|[0-9a-f]*(:[0-9a-f]*){2,}", name):
                raise InvalidArgument(f"an allowed host is a name or an address with no port, unlike {name!r}")
