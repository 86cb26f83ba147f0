"""For `gpucore search`: a folder's passages, as a collection."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpucore.cli.common import printable
from gpucore.core.errors import FileFormat
from gpucore.formats.text_folders import TextFile, read_folder
from gpucore.formats.texts import grouped
from gpucore.search import Collection

if TYPE_CHECKING:
    from gpucore.embedding import Embedder, Piece

PIECE_TOKENS = 48  # two or three sentences; a vector of many more drowns the one that answers the query
_AT_ONCE = 4096  # files to split, and passages to embed and upsert
_CHARACTERS = 1 << 22  # of the files that are split together
_NAMED = 10  # of the entries that were skipped for one reason


def read_files(folder: Path, encoding: str | None) -> list[TextFile]:
    """Says on standard error what was skipped."""
    files, skipped = [], defaultdict(list)
    for found in read_folder(folder, encoding):
        if isinstance(found, TextFile):
            files.append(found)
        else:
            skipped[found.reason].append(printable(found.name))
    for reason, names in skipped.items():
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        click.echo(f"Skipped, {reason}: {', '.join(names[:_NAMED])}{more}", err=True)
    if not files:
        raise FileFormat(f"{folder} holds no text files")
    return files


def index_files(
    files: Sequence[TextFile], embedder: "Embedder", prompt: str | None, metric: str, advance: Callable[[int], object]
) -> Collection:
    def passages() -> Iterator[tuple[str, dict[str, Any]]]:
        groups = grouped((file.text for file in files), _AT_ONCE, _CHARACTERS)
        splits = (embedder.split_each(texts, prompt=prompt, max_tokens=PIECE_TOKENS) for texts in groups)
        for file, pieces in zip(files, chain.from_iterable(splits), strict=True):
            yield from _passages(file, pieces)
            advance(1)

    collection, pending = Collection(embedder.dimensions, metric, embedder.device), passages()
    while some := dict(islice(pending, _AT_ONCE)):
        vectors = embedder.encode([fields["text"] for fields in some.values()], prompt=prompt)
        collection.upsert(some.keys(), vectors, some.values())
    click.echo(f"Files indexed: {len(files):,}. Passages: {len(collection):,}.", err=True)
    return collection


def _passages(file: TextFile, pieces: "list[Piece]") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's key and metadata."""
    line = 1
    for piece in pieces:
        if text := piece.text.strip():
            first = line + piece.text.count("\n", 0, piece.text.index(text[0]))
            yield f"{file.name}#{piece.start}", {"file": file.name, "line": first, "text": text}
        line += piece.text.count("\n")
