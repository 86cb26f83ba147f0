"""Which columns of a table hold its texts or its vectors. Where several could be meant, the user is asked."""

import re
from collections.abc import Iterator, Sequence

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, suggest
from gpucore.formats.data.cells import Kind, counts_up, kind_of, whole_numbers
from gpucore.formats.data.options import ReadOptions, Wanted
from gpucore.formats.data.table import Table, matches

_INDEX_NAME = re.compile(r"|#|id|idx|index|row|key|unnamed: \d+|__index_level_\d+__|.*[_ ]id", re.IGNORECASE)
_MANY_FRACTIONS, _MANY_NUMBERS = 2, 8  # columns, from which on they may be a vector beside a label
_EVIDENCE = 3  # records, below which a pattern may be chance


def read_table(table: Table, options: ReadOptions, wanted: Wanted) -> Iterator[str] | Array:
    """The texts, as they are needed, or all the vectors."""
    if not table.sample:
        return iter(())
    choice = _Choice(table)
    columns = choice.default(wanted) if options.field is None else choice.named(options.field)
    kind, named_text = choice.kinds[columns[0]], columns == matches("text", table.names)
    is_numeric = len(columns) > 1 or kind is Kind.VECTOR or (kind is Kind.NUMBER and wanted is Wanted.VECTORS)
    if named_text or not is_numeric:
        return table.texts(columns[0])
    if wanted is not Wanted.TEXTS:
        return table.vectors(columns)
    if len(columns) == 1 and options.field is not None:
        return table.texts(columns[0])
    raise FileFormat(f"{table.name} holds numbers, not texts; to embed them as texts, give --lines or --field NAME")


class _Choice:
    def __init__(self, table: Table) -> None:
        self.table, self.names = table, table.names
        self.cells = list(zip(*table.sample, strict=True))
        self.kinds = [kind_of(cells) for cells in self.cells]

    def named(self, field: str) -> list[int]:
        """One column, or FIRST:LAST, where either end may be left out."""
        if matches(field, self.names) or ":" not in field:
            return [self._find(field)]
        first, _, last = field.partition(":")
        start, end = self._find(first) if first else 0, self._find(last) if last else len(self.names) - 1
        if start > end:
            raise FileFormat(f"in {self.table.name}, {last!r} comes before {first!r}")
        return list(range(start, end + 1))

    def default(self, wanted: Wanted) -> list[int]:
        texts, lists, numbers = (self._of_kind(kind) for kind in (Kind.TEXT, Kind.VECTOR, Kind.NUMBER))
        texts = [column for column in texts if not self._is_index(column)]
        numbers = [column for column in numbers if not self._is_index(column)]
        many_numbers = sum(map(self._has_fractions, numbers)) >= _MANY_FRACTIONS or len(numbers) >= _MANY_NUMBERS
        if lists and wanted is Wanted.VECTORS:
            return self._only(lists, "vectors")
        if wanted is Wanted.VECTORS and many_numbers:
            return self._dimensions(numbers)
        if matches("text", self.names):
            return [self._find("text")]
        if texts and wanted is Wanted.EITHER and (lists or many_numbers):
            vectors = self.names[lists[0]] if lists else self._span(numbers)
            raise FileFormat(
                f"{self.table.name} holds both texts and vectors; "
                f"give --field {self.names[texts[0]]!r} or --field {vectors!r}"
            )
        if texts:
            return self._only(texts, "texts")
        if lists:
            return self._only(lists, "vectors")
        if len(numbers) > 1 or (numbers and wanted is Wanted.VECTORS):
            return numbers if wanted is Wanted.TEXTS else self._dimensions(numbers)
        raise FileFormat(f"{self.table.name} has no column of texts or vectors; {self._ask(range(len(self.names)))}")

    def _dimensions(self, numbers: list[int]) -> list[int]:
        """Without a column that numbers the rows. One that may be an id or a label is not guessed at."""
        first, last, records = numbers[0], numbers[-1], len(self.table.sample)
        fractions = 2 * sum(map(self._has_fractions, numbers)) >= len(numbers)
        counting = first == 0 and records > 1 and counts_up(self.cells[first])
        if counting and fractions and records >= _EVIDENCE:
            return self._dimensions(numbers[1:]) if len(numbers) > 1 else numbers
        for column, others in ((first, numbers[1:]), (last, numbers[:-1])):
            values = set(whole_numbers(self.cells[column]) or ())
            odd = fractions and len(values) > 1 and records >= _EVIDENCE
            distinct_ids = column == 0 and len(values) == records == _EVIDENCE - 1 and fractions
            if others and (odd or distinct_ids or (counting and column == first)):
                raise FileFormat(
                    f"column {self.names[column]!r} of {self.table.name} may hold ids or labels; give "
                    f"--field {self._span(others)!r} to leave it out, or {self._span(numbers)!r} to keep it"
                )
        inside = [column for column in range(first, last) if not self._is_index(column)]
        return [*inside, last]  # a column of something else among them is an error, with its line

    def _find(self, name: str) -> int:
        found = matches(name, self.names)
        if len(found) == 1:
            return found[0]
        if not found and name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        twice = "; several are called so, but --field also takes a column's number" if found else ""
        raise FileFormat(f"{self.table.name}: {suggest('field', name, self.names[:50])}{twice}")

    def _only(self, columns: list[int], what: str) -> list[int]:
        if len(columns) > 1:
            raise FileFormat(f"several columns of {self.table.name} could hold the {what}; {self._ask(columns)}")
        return columns

    def _ask(self, columns: Sequence[int]) -> str:
        choices = [f"{self.names[column]!r} ({self.cells[column][0]!r:.30})" for column in columns[:20]]
        return f"choose with --field: {', '.join(choices)}"

    def _of_kind(self, kind: Kind) -> list[int]:
        return [column for column, found in enumerate(self.kinds) if found is kind]

    def _is_index(self, column: int) -> bool:
        return len(self.names) > 1 and bool(_INDEX_NAME.fullmatch(self.names[column].strip()))

    def _has_fractions(self, column: int) -> bool:
        return whole_numbers(self.cells[column]) is None

    def _span(self, columns: list[int]) -> str:
        return f"{self.names[columns[0]]}:{self.names[columns[-1]]}"
