"""Telling a file's format, and handing it to the reader of that format."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import PurePath

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.formats.data import arrays, layout, records
from gpucore.formats.data.columns import read_table
from gpucore.formats.data.delimited import Delimited
from gpucore.formats.data.options import ReadOptions, Wanted
from gpucore.formats.data.parquet import Parquet
from gpucore.formats.data.source import PACKED_SUFFIXES, ZIP, Source, open_source
from gpucore.formats.files import PathLike

_BY_SUFFIX = {
    ".txt": "text",
    ".md": "text",
    ".csv": "csv",
    ".psv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".npy": "npy",
    ".npz": "npz",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_FIRST_LINES, _FIRST_CHARACTERS = 200, 1 << 19  # that tell the format and the separator


def format_of_name(name: str) -> str | None:
    """What a file's suffix promises, under any that stand for compression."""
    path = PurePath(name.lower())
    while path.suffix in PACKED_SUFFIXES:
        path = path.with_suffix("")
    return _BY_SUFFIX.get(path.suffix)


@contextlib.contextmanager
def open_rows(path: PathLike, options: ReadOptions, wanted: Wanted) -> Iterator[Iterator[str] | Array]:
    """Texts, read as they are needed, or an array. `wanted` only chooses between columns, so check what comes."""
    with open_source(path) as source:
        yield _read(source, options, wanted)


def read_vectors(
    path: PathLike,
    field: str | None = None,
    *,
    format: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
) -> Array:
    """The vectors in a file, or with "-" on standard input. The arguments are the commands' options."""
    options = ReadOptions(field=field, format=format, encoding=encoding, header=header)
    with open_rows(path, options, Wanted.VECTORS) as rows:
        if not isinstance(rows, np.ndarray):
            raise FileFormat(f"{path} holds no vectors")
        return rows


def _read(source: Source, options: ReadOptions, wanted: Wanted) -> Iterator[str] | Array:
    promised = format_of_name(source.file_name)
    if source.head.startswith(b"\x93NUMPY"):
        return arrays.read_npy(source, options)
    if source.head.startswith(ZIP):
        return arrays.read_npz(source, options)
    if source.head.startswith(b"PAR1\x15") or (promised == "parquet" and options.format is None):
        return read_table(Parquet(source), options, wanted)
    if promised in ("npy", "npz") and options.format is None:
        raise FileFormat(f"{source.name} is not a whole .{promised} file: it starts with {source.head[:16]!r}")
    if source.head[4:9] == b"\0\0\0\0{":
        raise FileFormat(
            f"{source.name} is safetensors; a saved index is searched as a plain file, not piped or packed"
        )

    lines = source.lines(options.encoding)
    if options.format == "text":
        return _plain(lines)
    first, lines = _first_lines(lines)
    format = options.format or _format_of_text(source, promised, first, options)
    if format == "text":
        return _plain(lines)
    if format in ("json", "jsonl"):
        if options.header is not None:
            raise InvalidArgument(f"{source.name} is JSON, which has no header")
        return read_table(records.Records(source.name, lines, options), options, wanted)
    separator = layout.find_separator(first, "\t" if format == "tsv" else ",", options.field)
    return read_table(Delimited(source.name, lines, separator, options), options, wanted)


def _first_lines(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """A bounded sample, and all the lines again."""
    taken, size = [], 0
    for line in islice(lines, _FIRST_LINES):
        taken.append(line)
        if (size := size + len(line)) > _FIRST_CHARACTERS:
            break
    return [line[:_FIRST_CHARACTERS] for line in taken], chain(taken, lines)


def _format_of_text(source: Source, promised: str | None, lines: list[str], options: ReadOptions) -> str:
    opening = next((line for line in lines if line.strip()), "")
    if promised in ("json", "jsonl"):
        return promised
    if records.starts_json(opening) and not (promised in ("csv", "tsv") and opening.lstrip().startswith("[")):
        return "json"
    if promised in ("csv", "tsv"):
        return promised
    if options.field is not None or options.header is not None or layout.holds_numbers(lines):
        return "csv"
    if not layout.holds_columns(lines, by_ids=promised != "text"):
        return "text"
    if promised == "text":
        raise FileFormat(
            f"{source.name} is named as text, but starts like a table, with {opening.strip()!r:.60}; "
            f"give --field NAME to read a column, or --lines to take each line as it is"
        )
    return "csv"


def _plain(lines: Iterable[str]) -> Iterator[str]:
    """Text n is line n, so a blank line is an empty text, unless only blank lines follow it."""
    blanks = 0
    for line in lines:
        if line.strip():
            yield from repeat("", blanks)
            yield line.rstrip("\r\n")
            blanks = 0
        else:
            blanks += 1
