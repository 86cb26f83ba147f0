"""Lines into rows of cells. The csv module does the parsing."""

import contextlib
import csv
import io
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, islice
from typing import NamedTuple

from gpucore.core.errors import FileFormat
from gpucore.formats.data.table import SAMPLE

SPACES = " "  # as a separator, it stands for any run of white space
_MAX_CELL = 2**31 - 1  # characters; the module's default is 131,072


class Row(NamedTuple):
    line: int  # where it starts
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return next((count for count in range(len(self.cells), 0, -1) if self.cells[count - 1].strip()), 0)


def split_rows(lines: Iterable[str], separator: str, name: str) -> Iterator[Row]:
    """The rows that are not blank. A lone quoted cell with nothing in it is an empty text, and stays.

    A separator that ends in a space, such as ", ", takes any spaces after it.
    """
    if separator == SPACES:
        rows = (Row(number, line.split()) for number, line in enumerate(lines, 1) if line.strip())
        return dropwhile(lambda row: row.cells[0] == "#", rows)  # np.savetxt's header
    return (row for row, quoted in _parse(_Feed(lines), separator, name) if quoted or any(map(str.strip, row.cells)))


def sample_rows(lines: Sequence[str], separator: str) -> list[Row]:
    """The first rows, up to any error, since the lines may end within a cell."""
    rows: list[Row] = []
    with contextlib.suppress(FileFormat):
        rows.extend(islice(split_rows(lines, separator, ""), SAMPLE))
    return rows


def _parse(feed: "_Feed", separator: str, name: str) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it is just a pair of quotes."""
    csv.field_size_limit(_MAX_CELL)
    reader, start = csv.reader(feed, delimiter=separator[0], skipinitialspace=len(separator) > 1, strict=True), 1
    while True:
        feed.taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if separator != "\t":
                raise FileFormat(
                    f"line {start} of {name} has a quote that is not closed where its cell ends ({error}); "
                    "write a quote within a quoted cell twice, or give --lines to take each line as it is"
                ) from None
            cells = feed.unquoted()
        if cells is None:
            return
        if separator == "\t" and _joins_whole_rows(feed.taken, len(cells)):
            cells = feed.unquoted()
        yield Row(start, cells), feed.taken[0].strip() == '""'
        start += len(feed.taken)


def _joins_whole_rows(lines: list[str], width: int) -> bool:
    """Whether a quote that opens in one row of a TSV happens to close in a later one."""
    return len(lines) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in lines)


class _Feed:
    """Lines for the csv module, which can be taken back."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._waiting: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if not self._waiting:
            line = next(self._lines)
            self._waiting.extend(io.StringIO(line, newline="") if "\r" in line[:-2] else [line])
        self.taken.append(self._waiting.popleft())
        return self.taken[-1]

    def unquoted(self) -> list[str]:
        """The first taken line, split at its tabs. Many programs write TSV with no quoting, so a quote is just text."""
        self._waiting.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0].rstrip("\r\n").split("\t")
