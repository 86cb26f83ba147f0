"""`gpucore embed`"""

import time
from collections import Counter
from pathlib import Path
from typing import BinaryIO

import click
import numpy as np

from gpucore.cli.common import device_option, dtype_option, json_option, print_json, progress
from gpucore.core.errors import InvalidArgument
from gpucore.core.files import as_path, replacing
from gpucore.embedding import Embedder
from gpucore.formats.texts import grouped, read_texts

_AT_ONCE, _CHARACTERS = 32768, 1 << 26  # the most texts, and characters, that are held in memory


@click.command("embed")
@click.argument("model")
@click.argument("file", type=as_path)
@click.option(
    "-o", "--output", required=True, type=as_path, metavar="OUT.npy", help="Gets a float32 row for each text."
)
@click.option("--field", metavar="NAME", help='The field of each JSON Lines record. Default: "text".')
@click.option("--lines", is_flag=True, help="Take each line as it is, even if it is JSON.")
@click.option("--prompt", metavar="TEXT", help='Goes before each text, such as "passage: ".')
@click.option("--prompt-name", metavar="NAME", help="One of the model's own prompts.")
@device_option
@dtype_option
@json_option
def command(
    model: str,
    file: Path,
    output: Path,
    field: str | None,
    lines: bool,
    prompt: str | None,
    prompt_name: str | None,
    device: str | None,
    dtype: str | None,
    as_json: bool,
) -> None:
    """Embed each line of FILE, or a field of each of its JSON Lines records, with MODEL (a folder or a hub name)."""
    # A first pass finds a bad line before any long work does. A pipe can be read only once.
    total = None if file.exists() and not file.is_file() else sum(1 for _ in read_texts(file, field, lines=lines))
    if output.exists() and output.samefile(file):
        raise InvalidArgument(f"the vectors would overwrite the texts in {file}; give another --output")
    counts = Counter(texts=0, tokens=0, truncated=0, empty=0)
    with replacing(output) as out, Embedder.load(model, device, dtype=dtype) as embedder:
        started, texts = time.perf_counter(), read_texts(file, field, lines=lines)
        _write_header(out, 0, embedder.dimensions)
        with progress(f"Embedding {file.name}", total) as advance:
            for some in grouped(texts, _AT_ONCE, _CHARACTERS):
                result = embedder.embed(some, prompt=prompt, prompt_name=prompt_name, progress=advance)
                out.write(result.vectors.data)
                tokens, truncated = int(result.tokens.sum()), int(result.truncated.sum())
                counts.update(texts=len(some), tokens=tokens, truncated=truncated, empty=some.count(""))
        _write_header(out, counts["texts"], embedder.dimensions)

    seconds, place = time.perf_counter() - started, embedder.device.id
    if as_json:
        print_json(
            {"output": str(output), **counts, "dimensions": embedder.dimensions, "device": place, "seconds": seconds}
        )
        return
    click.echo(f"Wrote {counts['texts']:,} x {embedder.dimensions} to {output} in {seconds:.3g} s on {place}.")
    if counts["truncated"]:
        click.echo(f"Texts cut to the model's limit of {embedder.max_tokens} tokens: {counts['truncated']:,}.")
    if counts["empty"]:
        click.echo(f"Empty texts, which keep their rows so that the rest stay aligned: {counts['empty']:,}.")


def _write_header(out: BinaryIO, rows: int, width: int) -> None:
    """NumPy pads the header so that its length does not depend on `rows`, which lets it be written again."""
    out.seek(0)
    np.lib.format.write_array_header_1_0(out, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
