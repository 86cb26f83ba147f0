"""Files of texts: one a line, or one in a field of each JSON Lines record."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from gpucore.core.errors import FileFormat, InvalidArgument, suggest
from gpucore.core.files import as_path
from gpucore.formats.encoder import check_text
from gpucore.formats.files import PathLike

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_texts(path: PathLike, field: str | None = None, *, lines: bool = False) -> Iterator[str]:
    """The texts in a UTF-8 file, read as they are needed.

    It is JSON Lines if `field` is given, if its suffix says so, or if it starts with a JSON object; `lines` overrules
    that. Each record then gives its `field`, by default "text", in any letter case. Otherwise text n is line n, so a
    blank line is an empty text, unless only blank lines follow it.
    """
    if lines and field is not None:
        raise InvalidArgument("plain lines have no fields; give one or the other")
    path = as_path(path)
    filled = _filled_lines(path)
    if (first := next(filled, None)) is None:
        return
    rows = chain([first], filled)
    if not lines and (field is not None or path.suffix.lower() in _JSON_SUFFIXES or _is_record(first[1])):
        yield from (_field(line, field or "text", f"line {number} of {path}") for number, line in rows)
    else:
        yield from _with_blanks(rows)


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


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="\n") as file:
            # A lone CR ends a line only where LF does not, so that a stray one shifts no row.
            first, second = file.readline(), file.readline()
            for number, line in enumerate(chain([first, second], file) if second else first.split("\r"), 1):
                if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                    raise FileFormat(f"line {number} of {path} is not UTF-8 text; save the file as UTF-8")
                if (line := line.rstrip("\r\n").removeprefix("\ufeff")).strip():  # joined files keep their marks
                    yield number, line
    except OSError as error:
        raise FileFormat(f"{path} cannot be read: {error.strerror}") from error


def _with_blanks(rows: Iterable[tuple[int, str]]) -> Iterator[str]:
    last = 0
    for number, line in rows:
        yield from repeat("", number - last - 1)
        yield line
        last = number


def _is_record(line: str) -> bool:
    try:
        return isinstance(_parse(line, ""), dict)
    except FileFormat:
        return False


def _parse(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise FileFormat(f"{where} is not JSON ({reason}); JSON Lines has one whole object on each line") from error


def _field(line: str, field: str, where: str) -> str:
    if not isinstance(record := _parse(line, where), dict):
        raise FileFormat(f"{where} is not a JSON object; JSON Lines has one on each line")
    keys = [field] if field in record else [key for key in record if key.strip().lower() == field.lower()]
    if len(keys) != 1:
        raise FileFormat(f"{where}: {suggest('field', field, record)}")
    try:
        return check_text(record[keys[0]], f"{keys[0]!r} on {where}")
    except InvalidArgument as error:
        raise FileFormat(error.message) from None
