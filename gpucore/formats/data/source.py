"""The bytes of a file or of standard input, unpacked, and the lines of text in them."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import shutil
import stat
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import attrs

from gpucore.core.errors import Error, FileFormat, InvalidArgument
from gpucore.core.files import as_path
from gpucore.formats.extras import require
from gpucore.formats.files import PathLike

STANDARD_INPUT = "-"
PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zip")
ZIP = (b"PK\3\4", b"PK\5\6")

_HEAD = 32  # bytes, enough for any format's signature
_MAX_LAYERS = 3  # of compression
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODED = re.compile("[\ud800-\udfff]")


@attrs.frozen
class Source:
    name: str  # for messages
    file_name: str  # whose suffix may tell the format; empty for standard input
    head: bytes  # the first bytes, which `stream` has yet to give
    stream: io.BufferedReader
    path: Path | None  # of a regular file that holds just these bytes
    _resources: contextlib.ExitStack

    def seekable(self) -> IO[bytes]:
        """The bytes as a file on disk, for formats that are read from their end."""
        if self.path:
            return self._resources.enter_context(self.path.open("rb"))
        try:
            copy = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self.stream, copy)
            copy.seek(0)
        except OSError as error:
            raise FileFormat(f"{self.name} cannot be copied to a temporary file: {error.strerror}") from error
        return copy

    def lines(self, encoding: str | None) -> Iterator[str]:
        """Each line with its ending. A lone CR ends a line only where LF does not, so a stray one shifts no row."""
        text = decoded(self.stream, encoding)
        return checked_lines(_split(text), self.name, text.encoding)

    def unpacked(self) -> "Source | None":
        """What is inside, if this is compressed."""
        file_name = self.file_name
        inner: Any
        if self.head.startswith(b"\x1f\x8b"):
            inner = gzip.GzipFile(fileobj=self.stream)
        elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", self.head):
            inner = bz2.BZ2File(self.stream)
        elif self.head.startswith(b"\xfd7zXZ\0"):
            inner = lzma.LZMAFile(self.stream)  # noqa: SIM115
        elif self.head.startswith(b"\x28\xb5\x2f\xfd"):
            inner = require("pyarrow", "parquet").CompressedInputStream(self.stream, "zstd")
        elif self.head.startswith(ZIP) and file_name.lower().endswith(".zip"):
            inner = self._only_member()
            file_name = inner.name
        else:
            return None
        return _source(self.name, file_name, self._resources.enter_context(inner), None, self._resources)

    def _only_member(self) -> IO[bytes]:
        with reading(self.name):
            archive = zipfile.ZipFile(self.seekable())
            names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
            if len(names) != 1:
                raise FileFormat(f"{self.name} holds {len(names)} files; unpack it, and name the one to read")
            return archive.open(names[0])


@contextlib.contextmanager
def open_source(path: PathLike) -> Iterator[Source]:
    """The string "-" is standard input."""
    with contextlib.ExitStack() as resources:
        if path == STANDARD_INPUT:
            source = _source("standard input", "", sys.stdin.buffer, None, resources)
        else:
            path = as_path(path)
            with reading(str(path)):
                file = resources.enter_context(path.open("rb"))
            source = _source(str(path), path.name, file, path if path.is_file() else None, resources)
        for _ in range(_MAX_LAYERS):
            source = source.unpacked() or source
        yield source


def can_read_twice(path: PathLike) -> bool:
    """Whether it is a regular file, and not a pipe."""
    with reading(str(path)):
        return path != STANDARD_INPUT and stat.S_ISREG(as_path(path).stat().st_mode)


def decoded(stream: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    """Text in the encoding that its byte-order mark names, else in `encoding` or UTF-8. Bad bytes become surrogates."""
    marked = json.detect_encoding(stream.peek(4))
    try:
        return io.TextIOWrapper(stream, marked if marked in _MARKED else encoding or "utf-8", "surrogateescape", "\n")
    except LookupError:
        raise InvalidArgument(f"there is no text encoding {encoding!r}; try cp1252 or utf-16-le") from None


def checked_lines(lines: Iterable[str], name: str, encoding: str) -> Iterator[str]:
    """The lines from `decoded`, up to the first that has a bad byte."""
    problem = f"is not {encoding.upper().removesuffix('-SIG')} text; give its --encoding, such as cp1252 or utf-16-le"
    try:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise FileFormat(f"line {number} of {name} has a NUL, so it {problem}")
            if not line.isascii() and _UNDECODED.search(line):
                raise FileFormat(f"line {number} of {name} {problem}")
            yield line.removeprefix("\ufeff")  # joined files keep their marks
    except UnicodeError as error:
        raise FileFormat(f"{name} {problem} ({error})") from error


@contextlib.contextmanager
def reading(name: str, problem: str = "cannot be read") -> Iterator[None]:
    """Name the file in whatever a format's library raises. Each has errors of its own, and passes on its parsers'."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise FileFormat(f"{name} {problem}: {getattr(error, 'strerror', None) or error}") from error


def buffered(name: str, stream: Any, head: bytes = b"") -> io.BufferedReader:
    """`head` and then the rest of `stream`, which stays open when this is closed."""
    return io.BufferedReader(_Resumed(name, stream, head), 1 << 16)


def _split(text: io.TextIOWrapper) -> Iterator[str]:
    first, second = text.readline(), text.readline()
    yield from chain([first, second], text) if second else io.StringIO(first, newline="")


def _source(name: str, file_name: str, stream: Any, path: Path | None, resources: contextlib.ExitStack) -> Source:
    with reading(name):
        head = stream.read(_HEAD)
    return Source(name, file_name, head, buffered(name, stream, head), path, resources)


class _Resumed(io.RawIOBase):
    """A pipe cannot seek back over the bytes that told its format."""

    def __init__(self, name: str, stream: Any, head: bytes) -> None:
        self._name, self._head = name, io.BytesIO(head)
        self._read = stream.read1 if isinstance(stream, io.BufferedIOBase) else stream.read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with reading(self._name):
            data = self._head.read(len(buffer)) or self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
