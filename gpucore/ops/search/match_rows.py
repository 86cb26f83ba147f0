"""`match_rows`: the rows that a filter keeps, from an inverted index."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import BLOCK, WILD, block_size, is_gpu, portable_kernel
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.search.scoring import as_bits, expect_count

_mark, _join = (portable_kernel("search/match_rows.cu", name) for name in ("mark_rows", "join_marks"))
_BLOCKS_A_UNIT = 4  # for each clause, so that one common term fills the device


def _definition(terms: Array, owners: Array, rows: int, wanted: Array, allowed: Array | None = None) -> Array:
    """A bit for each of `rows` rows, set if it is `allowed` and has a term from each row of wanted [clauses, choices].

    Row owners[i] has the term terms[i], and `terms` ascends. An owner that is no row is passed over.
    The bits are as `similarity` takes them.
    """
    kept = np.full(-(-rows // 8), 255, np.uint8) if allowed is None else allowed.copy()
    for starts, stops in zip(terms.searchsorted(wanted), terms.searchsorted(wanted, "right"), strict=True):
        found = np.concatenate([owners[start:stop] for start, stop in zip(starts, stops, strict=True)])
        marks = np.zeros(rows + 1, bool)
        marks[np.minimum(found.view(np.uint32), rows, dtype=np.intp)] = True
        kept &= as_bits(marks[:rows])
    return kept


def _result(terms: Tensor, owners: Tensor, rows: int, wanted: Tensor, allowed: Tensor | None) -> Spec:
    expect("owners", owners, expect("terms", terms, (None,), dtypes.int64).shape, dtypes.int32)
    if not expect("wanted", wanted, (None, None), dtypes.int64).size:
        raise ShapeMismatch(f"wanted has shape {list(wanted.shape)}, but needs at least one term")
    bits = Spec((-(-expect_count("rows", rows, 1) // 8),), dtypes.uint8)
    if allowed is not None:
        expect("allowed", allowed, bits.shape, bits.dtype)
    return bits


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    terms, owners = np.sort(rng.integers(-4, 5, 900)) << 40, rng.integers(0, 333, 900, np.int32)
    wanted = np.array([[-4, 0, 7], [4, 1, -9]]) << 40
    yield Example(terms, owners, 333, wanted, as_bits(rng.random(333) < 0.8))
    yield Example(terms[:0], owners[:0], 8, wanted)
    yield Example(np.zeros(6, np.int64), np.array([*WILD, 2, 5], np.int32), 5, np.zeros((1, 1), np.int64))


match_rows = Op("match_rows", _definition, _result, examples=_examples)


@match_rows.portable()
def by_postings(terms: Tensor, owners: Tensor, rows: int, wanted: Tensor, allowed: Tensor | None, out: Tensor) -> None:
    device, (clauses, choices), pitch = out.device, wanted.shape, -(-rows // 32)
    marks = device.zeros((clauses, pitch), dtypes.uint32, "filter marks")
    parts = min(-(-_BLOCKS_A_UNIT * device.info.units // choices), -(-rows // BLOCK))
    grid, block = wanted.size * parts, block_size(device, _mark) if is_gpu(device) else 1
    _mark(terms, owners, len(terms), wanted, choices, parts, rows, pitch, marks, grid=grid, block=block)
    _join(marks, clauses, pitch, allowed, len(out), out, threads=len(out))
