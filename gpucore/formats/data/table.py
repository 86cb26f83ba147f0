"""Records with named columns, whatever format they come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.formats.data.cells import as_vector, elements, has_decimal_commas
from gpucore.formats.encoder import check_text

SAMPLE = 100  # records that decide what the columns hold


class Table(ABC):
    """It is read once, by `texts` or by `vectors`."""

    name: str  # of the file
    unit: str  # what `cells` numbers, such as "line"
    names: list[str]  # of the columns; "1", "2", ... if they have none
    sample: list[list[Any]]  # the first records, with a cell for each column

    @abstractmethod
    def cells(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        """The number of each record, and its cells in those columns."""

    def texts(self, column: int) -> Iterator[str]:
        for number, (cell,) in self.cells([column]):
            try:
                yield check_text(cell, f"{self.names[column]!r} on {self.place(number)}")
            except InvalidArgument as error:
                raise FileFormat(error.message) from None

    def vectors(self, columns: Sequence[int]) -> Array:
        """float32 rows, from a column for each dimension or from one column of lists."""
        decimal_commas = has_decimal_commas(row[column] for row in self.sample for column in columns)
        data, width = bytearray(), 0
        for number, cells in self.cells(columns):
            values = (elements(cells[0]) or cells) if len(cells) == 1 else cells
            try:
                vector = as_vector(values, decimal_commas)
            except ValueError as error:
                raise FileFormat(f"{self.place(number)}: {error}") from None
            if len(vector) != (width := width or len(vector)):
                raise FileFormat(f"{self.place(number)} has {len(vector)} numbers, but those before it have {width}")
            with np.errstate(over="ignore"):  # an index refuses the infinity, with its row
                data += vector.astype(np.float32).data
        return np.frombuffer(data, np.float32).reshape(-1, width or len(columns))

    def place(self, number: int) -> str:
        return f"{self.unit} {number} of {self.name}"


def numbered(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def matches(name: str, names: Sequence[str]) -> list[int]:
    """The columns of exactly that name, or failing that, of that name in any letter case."""
    exact = [column for column, each in enumerate(names) if each == name]
    return exact or [column for column, each in enumerate(names) if each.strip().casefold() == name.strip().casefold()]
