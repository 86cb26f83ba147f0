"""An index is a few segments of rows, in order of id. None ever changes, so a search needs no lock."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Self, TypeAlias

import attrs
import numpy as np

from gpucore import ops
from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.search.scan_sketch import MAX_ROWS
from gpucore.ops.search.scoring import as_bits, from_bits
from gpucore.search.inputs import Matrix, as_mask, fill, refuse_faults, rows_at_once

Ids: TypeAlias = range | Array  # ascending

_ALWAYS_MERGED = 128 << 10  # bytes of vectors that are sooner copied than searched apart
_MAX_MERGED = 1 << 30  # which bounds both the copying for each row, and the memory that a merge borrows
_FEW = 1 / 32  # the share of an index that is sooner copied out and scored than screened in place
_MAX_GATHERED = 64 << 20  # bytes of that copy, which each search makes anew
_QUICK_SCAN = 1 << 21  # values for each of a device's units, which take less time than the launches of a copy


@attrs.frozen(eq=False)
class Segment:
    sketch: ops.Sketch
    ids: Ids
    id_table: Tensor | None  # `ids` on the device, unless they are a range
    count: int  # of rows that a search may return
    bits: Array | None = None  # which those are, unless all
    allowed: Tensor | None = None  # `bits` on the device, where a collection's filter may clear more of them

    @classmethod
    def of(cls, vectors: Tensor, metric: str, ids: Ids) -> Self:
        """From rows that have passed `ops.admit_rows`."""
        if not has_gaps(ids):
            ids = range(ids[0], ids[-1] + 1)
        table = None if isinstance(ids, range) else vectors.device.asarray(ids, name="index ids")
        return cls(ops.sketch_rows(vectors, "l2" if metric == "l2" else "dot"), ids, table, len(ids))

    @property
    def vectors(self) -> Tensor:
        vectors: Tensor = self.sketch.vectors
        return vectors

    def live(self) -> Array:
        return from_bits(self.bits, len(self.ids))

    def live_ids(self) -> Array:
        return as_array(self.ids)[self.live()]

    def live_vectors(self) -> Iterator[Array]:
        """On the host, a piece at a time."""
        live, step = self.live(), rows_at_once(self.vectors.shape[1])
        for start in range(0, len(live), step):
            yield self.vectors[start : start + step].numpy()[live[start : start + step]]

    def find(self, ids: Array) -> tuple[Array, Array]:
        """Those of the ascending `ids` that a search of this segment may return, and their rows."""
        ids = ids[slice(*np.searchsorted(ids, [self.ids[0], self.ids[-1] + 1]))]
        rows = ids - self.ids[0] if isinstance(self.ids, range) else np.searchsorted(self.ids, ids)
        found = np.ones(len(ids), bool) if isinstance(self.ids, range) else self.ids[rows] == ids
        if self.bits is not None:
            found &= self.bits[rows // 8] >> rows % 8 & 1 > 0
        return ids[found], rows[found]

    def keeping(self, keep: Array) -> Self:
        """This segment without the rows that `keep` is false for."""
        mask = keep if self.bits is None else keep & self.live()
        if (count := int(np.count_nonzero(mask))) == self.count:
            return self
        return self._with_bits(as_bits(mask), count)

    def without(self, rows: Array) -> Self:
        """`rows` are different, and live. Nothing is unpacked, so a million rows take microseconds."""
        bits = np.full(-(-len(self.ids) // 8), 0xFF, np.uint8) if self.bits is None else self.bits.copy()
        np.bitwise_xor.at(bits, rows // 8, (1 << rows % 8).astype(np.uint8))
        return self._with_bits(bits, self.count - len(rows))

    def _with_bits(self, bits: Array, count: int) -> Self:
        allowed = self.vectors.device.asarray(bits, name="index mask") if count else None
        return attrs.evolve(self, count=count, bits=bits, allowed=allowed)

    def with_blank_mask(self) -> Self:
        """For a recording. This one mask does change, by `copy_mask` before each replay."""
        return attrs.evolve(self, allowed=self.vectors.device.empty(-(-len(self.ids) // 8), np.uint8, "index mask"))

    def copy_mask(self, source: "Segment") -> None:
        assert self.allowed is not None
        if source.allowed is None:
            self.allowed.fill_bytes(0xFF)
        else:
            self.allowed.copy_from(source.allowed)

    def filtered(self, by_id: Array) -> Self:
        ids = self.ids
        return self.keeping(by_id[ids.start : ids.stop] if isinstance(ids, range) else by_id[ids])

    def compacted(self) -> Self:
        """Without its removed rows, once they are most of it and there is room for the copy."""
        device, width = self.vectors.device, self.vectors.shape[1]
        if 2 * self.count >= len(self.ids) or bytes_for(self.count, width) > device.memory().available:
            return self
        vectors, start = device.empty((self.count, width), name="index vectors"), 0
        for piece in self.live_vectors():
            vectors[start : start + len(piece)].write(piece)
            start += len(piece)
        return self.of(vectors, self.sketch.metric, self.live_ids())


def appended(
    segments: Sequence[Segment], device: Device, metric: str, matrix: Matrix, ids: Ids, unit: bool
) -> list[Segment]:
    """With more rows, which the last segments may be merged with."""
    kept, width = list(segments), matrix.shape[1]
    step = max_rows(device, width)
    needed = bytes_for(*matrix.shape) + (8 * len(ids) if has_gaps(ids) else 0)
    pool_of(device).require(needed, f"an index of {len(matrix):,} × {width} vectors")
    for start in range(0, len(matrix), step):
        rows = matrix[start : start + step]
        older = [kept.pop() for _ in range(count_to_merge(kept, len(rows)))][::-1]
        all_ids = joined([*(segment.ids for segment in older), ids[start : start + step]])
        vectors = rest = device.empty((len(all_ids), width), name="index vectors")
        for segment in older:
            rest[: len(segment.ids)].copy_from(segment.vectors)
            rest = rest[len(segment.ids) :]
        fill(rest, rows)
        _, faults = ops.admit_rows(rest, unit, out=(rest, device.empty(len(rest), np.uint8)))
        refuse_faults(faults.numpy(), "vectors", start)
        kept.append(Segment.of(vectors, metric, all_ids))
        if any(segment.bits is not None for segment in older):
            live = np.concatenate([*(segment.live() for segment in older), np.ones(len(rows), bool)])
            kept[-1] = kept[-1].keeping(live)
    return kept


def removed(segments: Sequence[Segment], ids: Array) -> list[Segment]:
    """Without the ascending `ids`."""
    kept, missing = [], np.ones(len(ids), bool)
    for segment in segments:
        found, rows = segment.find(ids)
        missing[np.searchsorted(ids, found)] = False
        kept.append(segment.without(rows) if rows.size else segment)
    if missing.any():
        raise InvalidArgument(f"id {ids[missing][0]} was already removed")
    return [segment.compacted() for segment in kept if segment.count]


def filtered(segments: Sequence[Segment], where: Array, issued: int) -> list[Segment]:
    """The rows that a mask or a list of ids picks. A few among many are copied out, so that no other row is read."""
    if not segments:
        return []
    device, width = segments[0].vectors.device, segments[0].vectors.shape[1]
    masked = where.dtype == np.bool_
    rows = sum(len(segment.ids) for segment in segments)
    count = np.count_nonzero(where) if masked else len(where)
    few = count <= _FEW * rows and rows * width > _QUICK_SCAN * device.info.units
    if few and 4 * count * width <= min(_MAX_GATHERED, pool_of(device).headroom // 4):
        return gathered(segments, np.flatnonzero(where) if masked else np.unique(where))
    by_id = as_mask(where, issued)
    return [segment.filtered(by_id) for segment in segments]


def gathered(segments: Sequence[Segment], wanted: Array) -> list[Segment]:
    """A copy of the rows with the ascending ids `wanted`, as one segment or none."""
    found = [segment.find(wanted) for segment in segments]
    ids, like = np.concatenate([ids for ids, _ in found]), segments[0].vectors
    if not ids.size:
        return []
    device, start = like.device, 0
    vectors = device.empty((len(ids), like.shape[1]), name="filtered rows")
    for segment, (_, rows) in zip(segments, found, strict=True):
        if rows.size:
            table = ops.Weight(ops.PLAIN, like.dtype, segment.vectors.shape, (segment.vectors,))
            ops.lookup(device.asarray(rows, np.int32), table, out=vectors[start : start + len(rows)])
            start += len(rows)
    return [Segment(ops.Sketch(vectors, segments[0].sketch.metric), ids, device.asarray(ids), len(ids))]


def as_array(ids: Ids) -> Array:
    return np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids


def has_gaps(ids: Ids) -> bool:
    return len(ids) > 0 and bool(ids[-1] - ids[0] >= len(ids))


def joined(parts: Sequence[Ids]) -> Ids:
    if all(isinstance(part, range) for part in parts) and all(a[-1] + 1 == b[0] for a, b in itertools.pairwise(parts)):
        return range(parts[0][0], parts[-1][-1] + 1)
    return np.concatenate([as_array(part) for part in parts])


def bytes_for(rows: int, width: int) -> int:
    """The most that so many rows take on a device."""
    return int(rows * 4 * width * (1 + ops.Sketch.SHARE))


def max_rows(device: Device, width: int) -> int:
    return max(1, min(MAX_ROWS, (device.info.max_allocation or device.info.memory) // (4 * width)))


def count_to_merge(segments: Sequence[Segment], rows: int) -> int:
    """How many of the last segments to copy into one with `rows` new rows.

    Each is copied only into one half as large again, so a row is copied a bounded number of times.
    """
    for count, segment in enumerate(reversed(segments)):
        device, (older, width) = segment.vectors.device, segment.vectors.shape
        small = older <= 2 * rows or segment.vectors.nbytes < _ALWAYS_MERGED
        rows += older
        if not small or rows > min(_MAX_MERGED // (4 * width), max_rows(device, width)):
            return count
        if 2 * bytes_for(rows, width) > device.memory().available:
            return count
    return len(segments)
