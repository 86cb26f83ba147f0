"""Parquet, a batch of the chosen columns at a time. It needs the `parquet` extra."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.formats.data.source import Source, reading
from gpucore.formats.data.table import SAMPLE, Table
from gpucore.formats.extras import require

_BATCH = 4096  # rows
_BUFFER = 1 << 20  # bytes of a column that are read at a time, in place of a whole row group's


class Parquet(Table):
    unit = "row"

    def __init__(self, source: Source) -> None:
        self.name, self._types = source.name, require("pyarrow", "parquet").types
        with reading(self.name, "is not a whole Parquet file"):
            library = require("pyarrow.parquet", "parquet")
            self._file = library.ParquetFile(source.seekable(), buffer_size=_BUFFER, pre_buffer=False)
            schema = self._file.schema_arrow
            index = (schema.pandas_metadata or {}).get("index_columns", [])
            self.names = [name for name in schema.names if not (name in index and name.startswith("__"))]
            first = next(self._file.iter_batches(SAMPLE, columns=self.names), None)
            self.sample = [] if first is None else _as_rows(first)

    def cells(self, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        return enumerate((row for batch in self._batches(columns) for row in _as_rows(batch)), 1)

    def vectors(self, columns: Sequence[int]) -> Array:
        vectors, done = None, 0
        for batch in self._batches(columns):
            parts = [self._as_matrix(column) for column in batch.columns]
            if any(part is None for part in parts):
                return super().vectors(columns)  # which names the row
            rows = np.hstack(parts)  # type: ignore[arg-type]
            if vectors is None:
                vectors = np.empty((self._file.metadata.num_rows, rows.shape[1]), np.float32)
            if rows.shape[1] != vectors.shape[1]:
                return super().vectors(columns)
            with np.errstate(over="ignore"):
                vectors[done : done + len(rows)] = rows
                done += len(rows)
        assert vectors is not None
        return vectors

    def _batches(self, columns: Sequence[int]) -> Iterator[Any]:
        with reading(self.name, "is damaged"):
            yield from self._file.iter_batches(_BATCH, columns=[self.names[column] for column in columns])

    def _as_matrix(self, column: Any) -> Array | None:
        """None, unless it is numbers or lists of them of one length, with none missing."""
        values, types = column, self._types
        if types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type):
            if column.null_count or np.ptp(column.value_lengths().to_numpy()):
                return None
            values = column.flatten()
        if values.null_count or not (types.is_floating(values.type) or types.is_integer(values.type)):
            return None
        return np.asarray(values).reshape(len(column), -1)


def _as_rows(batch: Any) -> list[list[Any]]:
    return [list(row) for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)]
