"""How a CSV or TSV file is laid out, told from its first rows: its separator, its title lines and its header."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from gpucore.formats.data.cells import Kind, counts_up, is_blank, is_number, kind_of, whole_numbers
from gpucore.formats.data.separators import SPACES, Row, sample_rows
from gpucore.formats.data.table import matches, numbered

_SEPARATORS = "\t;|,"  # rarest in text first, which settles ties
_MAX_TITLES = 10  # rows that may come before the table itself
_MIN_LABELLED = 5  # cells, from which on a word and then numbers are a word vector
_MIN_COUNTED = 4  # cells, from which on 0, 1, 2, ... over fractions is no chance
_NAME = re.compile(r"(?!\d)[\w.-]{1,40}")
_FAMILIAR = re.compile(
    r"\s*(\w+[_ ])?(id|index|text|body|content|title|sentence|passage|document|question|answer|query|description"
    r"|review|comment|message|summary|abstract|name|label|prompt|word|embedding|vector|tweet|post|note|headline"
    r"|caption|input|chunk|paragraph)s?\s*",
    re.IGNORECASE,
)


def find_separator(lines: Sequence[str], usual: str, field: str | None) -> str:
    """The one that gives the most of these first lines one number of cells. `usual` is the one of the file's suffix."""
    separators = [each + " " if _is_padded(lines, each) else each for each in _SEPARATORS]
    samples = {separator: sample_rows(lines, separator) for separator in separators}
    best = max(samples, key=lambda each: (_has_known_name(samples[each], field), _agreement(samples[each])))
    rows, spaced = samples[best], sample_rows(lines, SPACES)
    if _is_numeric(spaced) and not (best[0] != "," and _is_numeric(rows)):
        return SPACES
    titles = count_titles(rows, field)
    has_columns = _agreement(rows) and len(rows[titles].cells) > 1
    if has_columns and (not titles or _is_numeric(rows) or has_header(rows[titles:], field)):
        return best
    # One column, whose writer quoted only the cells that held its own separator.
    samples = {separator: sample_rows(lines, separator) for separator in usual + ",;"}
    single = [separator for separator, rows in samples.items() if rows and not _agreement(rows[titles:])]
    return max(single, key=lambda separator: len(samples[separator]), default=usual)


def holds_numbers(lines: Sequence[str]) -> bool:
    """Whether a file whose name does not say so is a table of numbers."""
    return _is_numeric(sample_rows(lines, find_separator(lines, ",", None)))


def holds_columns(lines: Sequence[str], by_ids: bool) -> bool:
    """Whether such a file has rows of equal length under column names, or with `by_ids`, each after a number."""
    separator = find_separator(lines, ",", None)
    rows = sample_rows(lines, separator)
    rows = rows[count_titles(rows, None) :]
    if len(rows) < 2 or rows[0].width < 2 or any(len(row.cells) != len(rows[0].cells) for row in rows):
        return False
    names = [cell for cell in rows[0].cells if cell]
    if separator.endswith(" "):  # as in prose
        return all(map(_FAMILIAR.fullmatch, names))
    if whole_numbers(row.cells[0] for row in rows):
        return by_ids and not all(row.cells[1][:3].isdigit() for row in rows)  # as in "1,000 people"
    familiar = any(map(_FAMILIAR.fullmatch, names)) and all(len(name.split()) <= 3 for name in names)
    return familiar or all(map(_NAME.fullmatch, names))


def count_titles(rows: Sequence[Row], field: str | None) -> int:
    """How many rows stand above the table, such as a title, a comment, or Excel's "sep=;"."""
    width, first = usual_width(rows), rows[:_MAX_TITLES]
    named = next((count for count, row in enumerate(first) if matches(field or "text", row.cells)), None)
    if named == 0:
        return 0
    if named and all(row.width < rows[named].width for row in rows[:named]):
        return named
    for count, (above, row) in enumerate(pairwise(first if width == 1 else []), 1):  # a single column
        set_off = row.line > above.line + 1 or not above.width or above.cells[0].startswith(("#", "sep="))
        if set_off and (count == named or (_FAMILIAR.fullmatch(row.cells[0]) and _NAME.fullmatch(row.cells[0]))):
            return count
    return next((count for count, row in enumerate(first) if not _is_title(row, width)), 0)


def has_header(rows: Sequence[Row], field: str | None) -> bool | None:
    """None if the first row may be either."""
    first, rest = rows[0].cells[: rows[0].width], rows[1:]
    if field and not is_number(field) and matches(field, first):
        return True
    labels = first[1:] if first and not is_number(first[0]) else first
    if len(labels) > 1 and counts_up(labels) and rest:  # as pandas names the columns of an array
        over_fractions = any(whole_numbers(row.cells[1 : row.width]) is None for row in rest)
        if not first[0] or (over_fractions and len(labels) >= _MIN_COUNTED):
            return True
        return None if over_fractions or int(labels[0]) == 0 else False
    if any(kind_of([cell]) in (Kind.NUMBER, Kind.VECTOR) for cell in first):
        return None if _FAMILIAR.fullmatch(first[0]) and whole_numbers(labels) else False  # as in "name,2024,2025"
    columns = [[row.cells[column] for row in rest if column < len(row.cells)] for column in range(len(first))]
    if any(kind_of(cells) in (Kind.NUMBER, Kind.VECTOR) for cells in columns) or any(map(_FAMILIAR.fullmatch, first)):
        return True
    over_prose = len(first) > 1 and any(
        cells and all(" " in cell or is_blank(cell) for cell in cells) for cells in columns
    )
    return True if over_prose and all(_NAME.fullmatch(cell) for cell in first if cell) else None


def column_names(header: Row | None, rows: Sequence[Row]) -> list[str]:
    if header is None:
        return numbered(max(usual_width(rows), *(row.width for row in rows[:1]), 1))
    names = header.cells[: max(header.width, 1)]
    one_more = len(names) > 1 and {row.width for row in rows} == {len(names) + 1}
    if one_more and counts_up([row.cells[0] for row in rows]) and not any(map(_FAMILIAR.fullmatch, names[:1])):
        return ["", *names]  # R gives the column of row numbers no name
    return names


def usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(row.width for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _is_title(row: Row, width: int) -> bool:
    if not row.cells or is_number(row.cells[0]):  # word2vec's first line gives the rows and the dimensions
        return row.line == 1 and width >= _MIN_LABELLED and (whole_numbers(row.cells) or [])[1:] == [width - 1]
    commented = row.cells[0].startswith("#") and row.width != width
    return commented or (width > 1 and (row.width <= 1 or 2 * row.width < width))


def _is_padded(lines: Sequence[str], separator: str) -> bool:
    """Whether a space follows its first use in a line, in the first such line and in most."""
    padded = [line.partition(separator)[2].startswith(" ") for line in lines if separator in line]
    return separator != "\t" and 2 * sum(padded) > len(padded) and padded[0]


def _has_known_name(rows: Sequence[Row], field: str | None) -> bool:
    """Whether the first row has several cells, with a usual name for a column among them."""
    cells = rows[0].cells if rows else []
    return len(cells) > 1 and (bool(field and matches(field, cells)) or any(map(_FAMILIAR.fullmatch, cells)))


def _agreement(rows: Sequence[Row]) -> int:
    """How many rows have the commonest number of cells above one."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)


def _is_numeric(rows: Sequence[Row]) -> bool:
    def numeric(row: Row) -> bool:
        cells = row.cells[: row.width]
        labelled = len(cells) >= _MIN_LABELLED and whole_numbers(cells[1:]) is None
        return len(cells) > 1 and all(map(is_number, cells[1:] if labelled else cells))

    rows = rows[count_titles(rows, None) :]
    body = rows[1:] if len(rows) > 1 and rows[0].width in (rows[1].width, rows[1].width - 1) else rows
    return 2 * sum(map(numeric, body)) > len(body)
