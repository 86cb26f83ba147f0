"""What a cell of a table holds, and numbers as people write them."""

import enum
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from gpucore.core.dtypes import Array

_NUMBER = re.compile(r"\s*[-+−]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)\s*", re.IGNORECASE)
_WHOLE = re.compile(r"\s*[-+]?\d{1,30}\s*")
_THOUSANDS = re.compile(r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*")


class Kind(enum.Enum):
    TEXT = enum.auto()
    NUMBER = enum.auto()
    VECTOR = enum.auto()
    OTHER = enum.auto()


def is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_NUMBER.fullmatch(cell))
    return isinstance(cell, int | float | Decimal | np.number) and not isinstance(cell, bool)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def whole_numbers(cells: Iterable[Any]) -> list[int] | None:
    """Their values, if all are written with no point or exponent."""
    values = []
    for cell in cells:
        if not (type(cell) is int or (isinstance(cell, str) and _WHOLE.fullmatch(cell))):
            return None
        values.append(int(cell))
    return values


def counts_up(cells: Sequence[Any]) -> bool:
    """Whether they are 0, 1, 2, ... or 1, 2, 3, ..."""
    return whole_numbers(cells) in (list(range(len(cells))), list(range(1, len(cells) + 1)))


def elements(cell: Any) -> Sequence[Any] | None:
    """Of a list, or of one that was written into a cell as Python or NumPy prints it."""
    if isinstance(cell, str) and (cell := cell.strip())[:1] + cell[-1:] == "[]":
        return str(cell[1:-1]).replace(",", " ").split()
    return cell if isinstance(cell, list | tuple) else None


def kind_of(cells: Iterable[Any]) -> Kind:
    """That of most cells in a column, so that a stray "N/A" among numbers is an error and not a text."""
    kinds = Counter(_kind(cell) for cell in cells if not is_blank(cell))
    return max(Kind, key=kinds.__getitem__) if kinds else Kind.OTHER


def has_decimal_commas(cells: Iterable[Any]) -> bool:
    """Whether some number has a comma that cannot part thousands, and none has a point."""
    numbers = [cell for cell in cells if isinstance(cell, str) and is_number(cell)]
    has_point = any("." in cell for cell in numbers)
    return not has_point and any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in numbers)


def as_vector(cells: Sequence[Any], decimal_commas: bool) -> Array:
    """Raises ValueError with the first cell that is no number."""
    if not decimal_commas and None not in cells:
        try:
            if (vector := np.array(cells, np.float64)).ndim == 1:
                return vector
        except (TypeError, ValueError, OverflowError):
            pass  # the slow way knows more spellings, and names the cell
    return np.array([_as_number(cell, decimal_commas) for cell in cells])


def _as_number(cell: Any, decimal_commas: bool) -> float:
    if not is_number(cell):
        raise ValueError("a value is missing" if is_blank(cell) else f"{cell!r:.40} is not a number")
    text = str(cell).replace("−", "-")
    if ("." if decimal_commas else ",") in text:
        raise ValueError(f"in {cell!r} the mark may part decimals or thousands; write all numbers like 1234.5")
    return float(text.replace(",", "."))


def _kind(cell: Any) -> Kind:
    if is_number(cell):
        return Kind.NUMBER
    if (items := elements(cell)) and is_number(items[0]) and is_number(items[-1]):
        return Kind.VECTOR
    return Kind.TEXT if isinstance(cell, str) else Kind.OTHER
