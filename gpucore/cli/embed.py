"""`gpucore embed`"""

import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import click

from gpucore.cli import common
from gpucore.cli.common import example, print_json, progress
from gpucore.cli.data_files import reading_options, refuse_overwriting
from gpucore.core.files import as_path, replacing
from gpucore.embedding import Embedder
from gpucore.formats.data.source import can_read_twice
from gpucore.formats.data.writers import writer_for
from gpucore.formats.texts import grouped, read_texts

_AT_ONCE, _CHARACTERS = 32768, 1 << 26  # the most texts, and characters, that are held in memory


@click.command(
    "embed",
    short_help="Turn the texts in a file into vectors.",
    epilog=example("gpucore embed sentence-transformers/all-MiniLM-L6-v2 notes.txt --output notes.npy"),
)
@click.argument("model")
@click.argument("file")
@click.option(
    "-o", "--output", required=True, type=as_path, metavar="OUT", help="A .npy or .parquet file, for a row a text."
)
@reading_options()
@common.encoding_option
@click.option("--prompt", metavar="TEXT", help='Goes before each text, such as "passage: ".')
@click.option("--prompt-name", metavar="NAME", help="One of the model's own prompts.")
@click.option("--dimensions", type=click.IntRange(1), help="Keep only so many of each vector's first values.")
@click.option("--max-tokens", type=click.IntRange(1), help="Where texts are cut, in place of the model's own limit.")
@common.revision_option
@common.device_option
@common.dtype_option
@common.json_option
def command(
    model: str,
    file: str,
    output: Path,
    prompt: str | None,
    prompt_name: str | None,
    dimensions: int | None,
    max_tokens: int | None,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Embed the texts in FILE with MODEL (a folder, a GGUF file or a hub name).

    FILE is text with one on each line, JSON Lines, JSON, CSV, TSV or Parquet. It may be compressed, or "-" for
    standard input.
    """
    refuse_overwriting(output, "--output", file)
    writer, texts = writer_for(output), partial(read_texts, file, **reading)
    total = sum(1 for _ in texts()) if can_read_twice(file) else None  # finds a bad line before any long work does
    counts = Counter(texts=0, tokens=0, truncated=0, empty=0)
    load = partial(Embedder.load, model, device, dtype=dtype, revision=revision, max_tokens=max_tokens)
    with replacing(output) as out, load() as embedder:
        embed = partial(embedder.embed, prompt=prompt, prompt_name=prompt_name, dimensions=dimensions)
        started, width = time.perf_counter(), embed([]).vectors.shape[1]
        with writer(out, width) as append, progress(f"Embedding {Path(file).name}", total) as advance:
            for some in grouped(texts(), _AT_ONCE, _CHARACTERS):
                result = embed(some, progress=advance)
                append(result.vectors)
                tokens, truncated = int(result.tokens.sum()), int(result.truncated.sum())
                counts.update(texts=len(some), tokens=tokens, truncated=truncated, empty=some.count(""))

    seconds, place = time.perf_counter() - started, embedder.device.id
    if as_json:
        print_json({"output": str(output), **counts, "dimensions": width, "device": place, "seconds": seconds})
        return
    click.echo(f"Wrote {counts['texts']:,} x {width} to {output} in {seconds:.3g} s on {place}.")
    if counts["truncated"]:
        click.echo(f"Texts cut to the model's limit of {embedder.max_tokens} tokens: {counts['truncated']:,}.")
    if counts["empty"]:
        click.echo(f"Empty texts, which keep their rows so that the rest stay aligned: {counts['empty']:,}.")
