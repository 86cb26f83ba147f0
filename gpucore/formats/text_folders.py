"""The text files in a folder, and why each other entry is left out."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from gpucore.core.errors import FileFormat
from gpucore.formats.data.source import checked_lines, decoded, reading

_CHUNK = 1 << 16  # characters, so that a large binary file is given up at its start


class TextFile(NamedTuple):
    name: str  # within the folder, with forward slashes
    text: str  # whose lines end in LF


class Skipped(NamedTuple):
    name: str
    reason: str


def read_folder(root: Path, encoding: str | None = None) -> Iterator[TextFile | Skipped]:
    """In order of name, subfolders included. `encoding` is for the files that are neither marked nor UTF-8.

    Links are not followed: they may loop, repeat a file, or lead to one that was never meant to be indexed.
    """
    with reading(str(root)):
        pending = _entries(root)
    while pending:
        entry = pending.pop()
        path = Path(entry)
        name = path.relative_to(root).as_posix()
        try:
            if entry.name.startswith("."):
                yield Skipped(name, "hidden")
            elif entry.is_symlink():
                yield Skipped(name, "link")
            elif entry.is_dir():
                pending += _entries(path)
            elif not entry.is_file():
                yield Skipped(name, "not a regular file")
            elif isinstance(found := _read(path, name, None), Skipped) and encoding:
                yield _read(path, name, encoding)  # never the first choice, which would garble the UTF-8 files
            else:
                yield found
        except OSError as error:
            yield Skipped(name, f"unreadable ({error.strerror})")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    return sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)


def _read(path: Path, name: str, encoding: str | None) -> TextFile | Skipped:
    with path.open("rb") as file, decoded(file, encoding) as stream:
        try:
            if "\0" in (first := stream.read(_CHUNK)):
                return Skipped(name, "binary")
            chunks = chain([first], iter(partial(stream.read, _CHUNK), ""))
            text = "".join(checked_lines(chunks, name, stream.encoding))
        except (FileFormat, UnicodeError):
            return Skipped(name, f"not {encoding or 'UTF-8'} (give --encoding)")
    if not text.strip():
        return Skipped(name, "empty")
    return TextFile(name, text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n"))
