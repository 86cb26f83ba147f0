"""`gpucore serve`"""

import contextlib
import gc
import signal
from pathlib import Path
from typing import Any

import attrs
import click

from gpucore.cli.common import cache_dtype_option, device_ids, devices_option, dtype_option, example
from gpucore.core.locking import postponing_forks
from gpucore.registry import pick

# The options that need each kind of model. Any one of a tuple's kinds will do.
_NEEDS = {
    ("llm",): ("draft", "context", "cache_tokens", "cache_dtype", "max_sequences"),
    ("embedder",): ("golden", "embedder_revision", "embedder_aliases"),
    ("reranker",): ("reranker_revision", "reranker_aliases"),
    ("embedder", "reranker"): ("dtype", "truncate"),
}


@click.command(
    "serve",
    short_help="Serve models over HTTP, with OpenAI's API.",
    epilog=example("gpucore serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000"),
)
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--llm", metavar="MODEL", help="A language model, for completions and chat, whatever its files say.")
@click.option("--embedder", metavar="MODEL", help="The same for embeddings.")
@click.option("--reranker", metavar="MODEL", help="The same for reranking.")
@click.option("--draft", metavar="MODEL", help="A smaller language model, whose guesses the served one checks.")
@click.option("--revision", metavar="NAME", help="The hub's branch, tag or commit of the first model.")
@click.option("--embedder-revision", metavar="NAME", help="The same for the embedder.")
@click.option("--reranker-revision", metavar="NAME", help="The same for the reranker.")
@click.option("--alias", "aliases", multiple=True, metavar="ID", help="An id for the first model. Repeatable.")
@click.option("--embedder-alias", "embedder_aliases", multiple=True, metavar="ID", help="The same for the embedder.")
@click.option("--reranker-alias", "reranker_aliases", multiple=True, metavar="ID", help="The same for the reranker.")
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
@click.option("--truncate", is_flag=True, help="Cut texts that are too long to embed or rerank. Default: refuse them.")
@click.option("--context", type=int, help="The most tokens in a sequence.")
@click.option("--cache-tokens", type=int, help="The size of the cache that all sequences share.")
@cache_dtype_option
@click.option("--max-sequences", type=int, help="How many sequences run at once.")
@devices_option
@dtype_option
def command(models: tuple[str, ...], revision: str | None, device: str | None, **options: Any) -> None:
    """Serve models over HTTP, with OpenAI's API: a language model, an embedder, a reranker, or one of each.

    MODEL is a GGUF file, a folder or a hub name. The first model is the first MODEL, or else the first of --llm,
    --embedder and --reranker.
    """
    flagged = {kind: name for kind in ("llm", "embedder", "reranker") if (name := options.pop(kind))}
    if not (models or flagged):
        raise click.UsageError("give a MODEL to serve")
    with postponing_forks():
        from gpucore.embedding import Embedder, Reranker, validate
        from gpucore.llm import LLM
        from gpucore.llm.loading import device_names
        from gpucore.serve import Server, Settings

    def announce() -> None:
        gc.collect()
        gc.freeze()  # or every full collection would stall all clients, to walk what lasts as long as the process
        used = [each for each in places if (llm and each in llm.devices) or (each is place and (embedder or reranker))]
        click.echo(f"Serving {' and '.join(server.models)} on {device_ids(used)} at {server.url}/v1")

    names = _by_kind(models, revision, flagged)
    _check_needs(names, options)
    first = next(iter(names))
    revisions = {kind: options.get(f"{kind}_revision") for kind in names}
    revisions[first] = revisions[first] or revision
    if first != "llm":
        options[f"{first}_aliases"] += options.pop("aliases")
    settings = options.keys() & attrs.fields_dict(Settings)
    server = Server(**{name: options[name] for name in settings if options[name] is not None})
    places = [pick(name, strict=True) for name in (device_names(device) if device else [device])]
    place = places[0]
    if len(places) > 1 and "llm" not in names:
        raise click.UsageError("only a language model can be split over devices; give --device one")
    for name in ("SIGTERM", "SIGBREAK"):  # Windows stops a service by the second
        signal.signal(getattr(signal, name, signal.SIGTERM), signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        llm = embedder = reranker = None
        if "embedder" in names:
            embedder = Embedder.load(names["embedder"], place, dtype=options["dtype"], revision=revisions["embedder"])
            if options["golden"]:
                click.echo(str(validate(embedder, options["golden"])), err=True)
        if "reranker" in names:
            reranker = Reranker.load(names["reranker"], place, dtype=options["dtype"], revision=revisions["reranker"])
        if "llm" in names:  # last, since it plans its cache from the memory that is left
            keywords = {name: options[name] for name in _NEEDS["llm",]}
            llm = LLM.load(names["llm"], places, revision=revisions["llm"], **keywords)
        server.run(llm, embedder, announce, reranker=reranker)


def _by_kind(models: tuple[str, ...], revision: str | None, flagged: dict[str, str]) -> dict[str, str]:
    """All the models, the first one first."""
    with postponing_forks():
        from gpucore.models.kinds import model_kind

    names: dict[str, str] = {}
    for index, model in enumerate(models):
        found = model_kind(model, None if index else revision)
        kind = "llm" if found == "generator" else found
        if other := names.get(kind) or flagged.get(kind):
            raise click.UsageError(f"{model} and {other} are both {found}s, and a server takes one of each kind")
        names[kind] = model
    return names | flagged


def _check_needs(names: dict[str, str], options: dict[str, Any]) -> None:
    flags = {option.name: option.opts[0] for option in command.params}
    for kinds, needing in _NEEDS.items():
        given = [name for name in needing if options[name] or type(options[name]) is int]
        if given and names.keys().isdisjoint(kinds):
            raise click.UsageError(f"{flags[given[0]]} needs a model such as --{' or --'.join(kinds)} takes")
