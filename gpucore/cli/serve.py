"""`gpucore serve`"""

import contextlib
import gc
import signal
from pathlib import Path
from typing import Any

import click

from gpucore.cli.common import device_option, dtype_option
from gpucore.registry import pick


@click.command("serve")
@click.option("--llm", metavar="MODEL", help="A GGUF file, a folder or a hub name, for completions and chat.")
@click.option("--embedder", metavar="MODEL", help="A folder, a GGUF file or a hub name, for embeddings.")
@click.option("--revision", metavar="NAME", help="The hub's branch, tag or commit of --llm, or of a lone --embedder.")
@click.option("--embedder-revision", metavar="NAME", help="The same for --embedder, beside an --llm.")
@click.option("--golden", type=Path, metavar="FILE", help="Validate the embedder against this file before listening.")
@click.option("--host", metavar="ADDRESS", help="Any but loopback needs an API key. Default: 127.0.0.1.")
@click.option("--port", type=int, help="0 takes any free one. Default: 8000.")
@click.option("--api-key", envvar="GPUCORE_API_KEY", metavar="KEY", help="Better set as GPUCORE_API_KEY.")
@click.option("--allow-host", "allow_hosts", multiple=True, metavar="NAME", help="A name for this server. Repeatable.")
@click.option("--allow-origin", "allow_origins", multiple=True, metavar="URL", help="A site that may call. Repeatable.")
@click.option("--max-body", metavar="SIZE", help="Of a request. Default: 8MiB.")
@click.option("--max-inputs", type=int, help="Texts or messages in a request. Default: 2048.")
@click.option("--max-queue", type=int, help="Requests running or waiting, for each model. Default: 256.")
@click.option("--drain-seconds", type=int, help="How long requests get to finish after SIGTERM. Default: 25.")
@click.option("--truncate", is_flag=True, help="Cut texts that are too long to embed, instead of refusing them.")
@click.option("--context", type=int, help="The most tokens in a sequence.")
@click.option("--cache-tokens", type=int, help="The size of the cache that all sequences share.")
@click.option("--max-sequences", type=int, help="How many sequences run at once.")
@device_option
@dtype_option
def command(
    llm: str | None,
    embedder: str | None,
    revision: str | None,
    embedder_revision: str | None,
    golden: Path | None,
    context: int | None,
    cache_tokens: int | None,
    max_sequences: int | None,
    device: str | None,
    dtype: str | None,
    **settings: Any,
) -> None:
    """Serve a language model, an embedding model or both over HTTP, with OpenAI's API."""
    if not (llm or embedder):
        raise click.UsageError("give --llm, --embedder or both")
    sizes: dict[str, Any] = {"context": context, "cache_tokens": cache_tokens, "max_sequences": max_sequences}
    if not embedder and (golden or dtype or embedder_revision or settings["truncate"]):
        raise click.UsageError("--golden, --dtype, --truncate and --embedder-revision need --embedder")
    if not llm:
        embedder_revision = embedder_revision or revision
    if not llm and set(sizes.values()) != {None}:
        raise click.UsageError("--context, --cache-tokens and --max-sequences need --llm")
    from gpucore.embedding import Embedder, validate
    from gpucore.llm import LLM
    from gpucore.serve import Server

    def announce() -> None:
        gc.collect()
        gc.freeze()  # or every full collection would stall all clients, to walk what lasts as long as the process
        click.echo(f"Serving {' and '.join(server.models)} on {place.id} at {server.url}/v1")

    server = Server(**{name: value for name, value in settings.items() if value is not None})
    place = pick(device, strict=True)
    for name in ("SIGTERM", "SIGBREAK"):  # Windows stops a service by the second
        signal.signal(getattr(signal, name, signal.SIGTERM), signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        # The embedder is first, since the language model plans its cache from the memory that is left.
        vectors = Embedder.load(embedder, place, dtype=dtype, revision=embedder_revision) if embedder else None
        if vectors and golden:
            click.echo(str(validate(vectors, golden)), err=True)
        server.run(LLM.load(llm, place, revision=revision, **sizes) if llm else None, vectors, announce)
