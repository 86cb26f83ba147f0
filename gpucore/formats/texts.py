"""Texts from a file, and texts in groups."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpucore.core.errors import FileFormat
from gpucore.core.locking import postponing_forks
from gpucore.formats.files import PathLike


def read_texts(
    path: PathLike,
    field: str | None = None,
    *,
    lines: bool = False,
    format: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
) -> Iterator[str]:
    """The texts in a file, or with "-" on standard input, read as they are needed.

    The arguments are the options of `gpucore embed`, which docs/files.md describes.
    """
    with postponing_forks():
        from gpucore.formats import data  # loading a model imports this module, and needs none of the readers

    options = data.ReadOptions(field=field, format=data.format_given(format, lines), encoding=encoding, header=header)
    with data.open_rows(path, options, data.Wanted.TEXTS) as rows:
        if isinstance(rows, np.ndarray):
            raise FileFormat(f"{path} holds vectors, not texts")
        yield from rows


def grouped(texts: Iterable[str], count: int, characters: int) -> Iterator[list[str]]:
    """The texts in order, in lists that end once they have `count` texts or so many `characters`."""
    group, size = [], 0
    for text in texts:
        group.append(text)
        if (size := size + len(text)) >= characters or len(group) == count:
            yield group
            group, size = [], 0
    if group:
        yield group
