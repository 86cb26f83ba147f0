"""Writing vectors a batch at a time, in the format that the file's name asks for."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.formats.extras import require

Append: TypeAlias = Callable[[Array], object]  # takes contiguous float32 rows
Writer: TypeAlias = Callable[[BinaryIO, int], contextlib.AbstractContextManager[Append]]  # takes the rows' width


def writer_for(path: Path) -> Writer:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        require("pyarrow.parquet", "parquet")
        return _parquet
    if suffix in (".npy", "") and str(path) != "-":
        return _npy
    raise InvalidArgument(f"vectors are written to a .npy or a .parquet file, which {path} is not")


@contextlib.contextmanager
def _npy(file: BinaryIO, width: int) -> Iterator[Append]:
    def write_header(rows: int) -> None:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    write_header(0)
    start = file.tell()
    yield lambda vectors: file.write(vectors.data)
    rows = (file.tell() - start) // (4 * width)
    file.seek(0)
    write_header(rows)  # NumPy pads it so that its length does not depend on `rows`


@contextlib.contextmanager
def _parquet(file: BinaryIO, width: int) -> Iterator[Append]:
    pa, pq = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    schema = pa.schema({"embedding": pa.list_(pa.float32(), width)})
    with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        yield lambda rows: writer.write_table(
            pa.table([pa.FixedSizeListArray.from_arrays(rows.ravel(), width)], schema=schema)
        )
