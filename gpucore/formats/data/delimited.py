"""CSV, TSV and their kin."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from gpucore.core.errors import FileFormat
from gpucore.formats.data import layout
from gpucore.formats.data.cells import Kind, is_blank, is_number, kind_of
from gpucore.formats.data.options import ReadOptions
from gpucore.formats.data.separators import split_rows
from gpucore.formats.data.table import SAMPLE, Table

_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|mean|average)\W*", re.IGNORECASE)
_RAGGED = "put a cell that holds the separator in quotes, or give --lines to take each line as it is"


class Delimited(Table):
    unit = "line"

    def __init__(self, name: str, lines: Iterable[str], separator: str, options: ReadOptions) -> None:
        self.name, self._rest = name, split_rows(lines, separator, name)
        rows = list(islice(self._rest, SAMPLE))
        titles = layout.count_titles(rows, options.field)
        rows, headed = rows[titles:], options.header
        if rows and headed is None and (headed := layout.has_header(rows, options.field)) is None:
            raise FileFormat(
                f"{self.place(rows[0].line)}, {separator.join(rows[0].cells)!r:.60}, "
                "may name the columns or be a record; give --header or --no-header"
            )
        if titles and not headed and not all(map(is_number, rows[0].cells[1 : rows[0].width])):
            raise FileFormat(f"{self.place(rows[0].line)} has more cells than the lines before it; {_RAGGED}")
        header = rows.pop(0) if headed and rows else None
        self._header, self._first = header and header.cells, rows
        self.names = layout.column_names(header, rows)
        self.sample = [(row.cells + [""] * len(self.names))[: len(self.names)] for row in rows]

    def cells(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        width = len(self.names)
        has_ids = columns[0] > 0 and kind_of(row[0] for row in self.sample) is Kind.NUMBER
        for row in chain(self._first, self._rest):
            if width > 1 and row.cells == self._header and not is_number(row.cells[-1]):
                continue  # joined files repeat their header
            if len(row.cells) <= columns[-1] or (len(row.cells) > width and row.width > width):
                raise FileFormat(f"{self.place(row.line)} has {len(row.cells)} cells, not {width}; {_RAGGED}")
            first, cells = row.cells[0], [row.cells[column] for column in columns]
            lacks_id = has_ids and not is_blank(first) and not is_number(first)
            if lacks_id and (_SUMMARY.fullmatch(first) or all(map(is_blank, cells))):
                raise FileFormat(f"{self.place(row.line)}, {first!r:.40}, is a row of totals or units; delete it")
            yield row.line, cells
