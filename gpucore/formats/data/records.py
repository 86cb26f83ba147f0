"""JSON Lines and JSON arrays, of objects, of strings or of lists of numbers."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

from gpucore.core.errors import FileFormat, suggest
from gpucore.formats.data.cells import is_number
from gpucore.formats.data.options import ReadOptions
from gpucore.formats.data.table import SAMPLE, Table, matches

Numbered: TypeAlias = Iterator[tuple[int, Any]]

_OPENING = re.compile(
    r"""\s*(
        [\[{]\s*$                           # a bracket alone
        | \{\s*"([^"\\]|\\.)*+"\s*:          # an object, perhaps too long for the sample
        | \[\s*\{\s*("|$)                   # an array of objects
        | \[\s*"([^"\\]|\\.)*+"\s*[,\]]     # of strings
        | \[\s*\[\s*-?\d                    # of vectors
        | \[\s*-?\d+\.\d+(e[-+]?\d+)?\s*,   # one vector
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(r"\S")
_BARE = "value"  # the one column of records that are not objects


class Records(Table):
    def __init__(self, name: str, lines: Iterator[str], options: ReadOptions) -> None:
        self.name = name
        self.unit, self._rest = _records(name, lines, options)
        self._first = list(islice(self._rest, SAMPLE))
        self._objects = not self._first or isinstance(self._first[0][1], dict)
        objects = [self._as_object(number, record) for number, record in self._first]
        names: dict[str, None] = {}
        for record in objects:
            known = {name.strip().casefold() for name in names}
            names |= {key: None for key in record if key.strip().casefold() not in known}
        self.names = list(names)
        self.sample = [[record.get(name) for name in self.names] for record in objects]

    def cells(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        names = [self.names[column] for column in columns]
        for number, record in chain(self._first, self._rest):
            record = self._as_object(number, record)
            yield number, [record[name] if name in record else self._respelled(number, record, name) for name in names]

    def _as_object(self, number: int, record: Any) -> dict[str, Any]:
        if not self._objects:
            return {_BARE: record}
        if not isinstance(record, dict):
            raise FileFormat(f"{self.place(number)} is not a JSON object, unlike those before it")
        return record

    def _respelled(self, number: int, record: dict[str, Any], name: str) -> Any:
        if len(found := matches(name, list(record))) != 1:
            raise FileFormat(f"{self.place(number)}: {suggest('field', name, record)}")
        return list(record.values())[found[0]]


def starts_json(line: str) -> bool:
    """Whether a file whose name does not say so is JSON, by its first line."""
    return bool(_OPENING.match(line)) or isinstance(_parse_or_none(line), dict)


def _records(name: str, lines: Iterator[str], options: ReadOptions) -> tuple[str, Numbered]:
    """What the records are counted in, and the records. Only JSON Lines is read as it is needed."""
    head: list[str] = []
    filled: list[str] = []
    for line in lines:
        head.append(line)
        filled += [line] * bool(line.strip())
        if len(filled) == 2:
            break
    if not filled or (len(filled) == 2 and _parse_or_none(filled[0]) is not None):
        return "line", _line_by_line(name, chain(head, lines))
    values = list(_values(name, "".join(chain(head, lines))))
    if len(values) == 1 and (items := _items(name, values[0][1], options)) is not None:
        return "item", enumerate(items, 1)
    return "line", iter(values)


def _line_by_line(name: str, lines: Iterable[str]) -> Numbered:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(name, number, error) from error


def _values(name: str, text: str) -> Numbered:
    """One document, or several over many lines each, as jq writes them."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := _VALUE.search(text, end):
        line += text.count("\n", start, start := found.start())
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(name, getattr(error, "lineno", line), error) from error
        yield line, value


def _items(name: str, document: Any, options: ReadOptions) -> list[Any] | None:
    """The records in an array, also in one that an object wraps. None if the document is itself one record."""
    if isinstance(document, list):
        return None if document and is_number(document[0]) and not isinstance(document[0], str) else document
    if not isinstance(document, dict):
        return None
    keys = list(document)
    if len(found := matches(options.field or "text", keys)) == 1:
        value = document[keys[found[0]]]
        items = _items(name, value, options) if isinstance(value, list) else None
        return items and [item if isinstance(item, dict) else {keys[found[0]]: item} for item in items]
    lists = {key: value for key, value in document.items() if value and isinstance(value, list)}
    nested = [key for key, value in lists.items() if isinstance(value[0], dict | list)]
    if len(nested) > 1:
        raise FileFormat(f"{name} holds several lists of records, {', '.join(nested)}; save the one to read by itself")
    if nested or len(lists) == len(document) == 1:
        return _items(name, lists[(nested or keys)[0]], options)
    return None


def _parse_or_none(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _not_json(name: str, line: int, error: Exception) -> FileFormat:
    reason = getattr(error, "msg", error)
    return FileFormat(f"line {line} of {name} is not JSON ({reason}); to take each line as it is, give --lines")
