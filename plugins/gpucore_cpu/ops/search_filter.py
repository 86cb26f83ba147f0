"""`match_rows`: each clause marks its rows on a core of its own."""

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, jit, simd, task
from gpucore_cpu.ops.common import optional


@ops.match_rows.implement(backend="cpu")
def by_clause(terms: Tensor, owners: Tensor, rows: int, wanted: Tensor, allowed: Tensor | None, out: Tensor) -> None:
    device, (clauses, choices), size = out.device, wanted.shape, len(out)
    marks = device.zeros((clauses, size), np.uint8, "filter marks")
    device.submit(_mark.bind(clauses, terms, owners, len(terms), wanted, choices, int(rows), marks, size))
    device.submit(_join.bind(size, marks, clauses, size, optional(allowed, np.uint8), out, grain=1 << 16))


@task
def _mark(
    start: int, stop: int, terms: Pointer, owners: Pointer, postings: int, wanted: Pointer, choices: int, rows: int,
    marks: Pointer, size: int,
) -> None:  # fmt: skip
    for which in range(start * choices, stop * choices):
        term, bits = wanted[which], marks + which // choices * size
        for posting in range(_bisect(terms, postings, term, 0), _bisect(terms, postings, term, 1)):
            row = owners[posting]
            if 0 <= row < rows:
                bits[row >> 3] |= 1 << (row & 7)


@jit
def _bisect(terms: Pointer, count: int, term: int, right: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if terms[middle] < term or (right and terms[middle] == term):
            low = middle + 1
        else:
            high = middle
    return low


@task
def _join(start: int, stop: int, marks: Pointer, clauses: int, size: int, allowed: Pointer, out: Pointer) -> None:
    for i in range(start, stop):
        out[i] = allowed[i] if simd.present(allowed) else 255
    for clause in range(clauses):
        for i in range(start, stop):
            out[i] &= marks[clause * size + i]
