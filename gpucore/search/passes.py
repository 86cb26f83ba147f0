"""One batch of queries over an index's segments."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeVar

import attrs
import numpy as np

from gpucore import ops
from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.search.merge_topk import Ranked
from gpucore.ops.search.scan_sketch import BUCKET_STEP, MAX_DEPTH
from gpucore.search.segments import Segment

_Bytes = TypeVar("_Bytes", Array, Tensor)

_MAX_QUERIES = 1024  # a batch; by then the scan is bound by arithmetic, and more only take scratch
_SCRATCH = 256 << 20  # bytes at most, for one search
_SMALL = 1 << 17  # values for each of a GPU's units, which are sooner scored than screened
_MIN_DEPTH = 8  # rows a bucket; with fewer, writing the bounds rivals reading the sketch
_RESCORE_COST = 12  # rows that are scored in order, in the time of one that is fetched to be rescored
_SHARED_READS = 10  # on a CPU, so many queries score every row in about the time of one, but rescore one by one


class _Part(NamedTuple):
    """Some rows of one segment."""

    rank: Callable[[Ranked | None], Ranked]  # queues their top k, into the tensors given or into new ones
    first_id: int
    id_table: Tensor | None  # unless ids count on from the first


@attrs.frozen
class Plan:
    """How to find k rows for `count` queries at a time."""

    segments: Sequence[Segment]
    metric: str
    count: int
    k: int
    screened: bool  # by the sketches, or else every row is scored
    room: int  # bytes of scratch

    @classmethod
    def of(cls, segments: Sequence[Segment], metric: str, queries: int, k: int, screened: bool = True) -> Self:
        device, width = segments[0].vectors.device, segments[0].vectors.shape[1]
        sizes = [len(segment.ids) for segment in segments]
        room = min(_most_scratch(device), pool_of(device).headroom // 2)
        on_cpu = device.info.kind == "cpu"
        small = _SMALL * device.info.units * (8 if on_cpu else 1)
        large = sum(sizes) * width * max(1, queries // 8) > small
        rescoring = _RESCORE_COST * _candidates(width, k) * (min(queries, _SHARED_READS) if on_cpu else 1)
        screened = screened and large and rescoring <= sum(sizes) and all(each.sketch.layout for each in segments)
        query_bytes = 5 * width + 64 * k  # the query as floats and as int8, and rankings to merge
        if screened:
            query_bytes += 9 * _buckets(device, max(sizes), width, queries, k) + 24 * _least_limit(k)
        fitting = 2 ** int(math.log2(max(1, room // 2 // query_bytes)))  # a power of two fills the kernels' tiles
        return cls(segments, metric, min(queries, _MAX_QUERIES, fitting), k, screened, room)

    @property
    def device(self) -> Device:
        return self.segments[0].vectors.device

    @property
    def width(self) -> int:
        return self.segments[0].vectors.shape[1]

    @property
    def report_size(self) -> int:
        flags = 1 + len(self.segments) if self.screened else 1
        return self.count * ((8 + 4) * self.k + flags)  # int64 ids, then float32 scores

    @property
    def short_of_memory(self) -> bool:
        return self.room < _most_scratch(self.device)


class Pass:
    """The work on one batch. Its results lie in one tensor of bytes, so that the host reads them with one copy."""

    def __init__(self, plan: Plan, report: Tensor | None = None) -> None:
        self.plan, device, shape = plan, plan.device, (plan.count, plan.k)
        self.queries = device.empty((plan.count, plan.width), name="search queries")
        self.report = device.empty(plan.report_size, np.uint8, "search results") if report is None else report
        ids, scores, flags = self._cut(self.report)
        self.scores, self.ids = scores.reinterpret(np.float32, shape), ids.reinterpret(np.int64, shape)
        self.flags = flags.reshape(-1, plan.count)  # each query's fault, then whether each segment left it unsettled

    def unpack(self, report: Array) -> tuple[Array, Array, Array]:
        """Scores, ids and flags, as views of `report` on the host."""
        ids, scores, flags = self._cut(report)
        scores, ids = scores.view(np.float32).reshape(self.ids.shape), ids.view(np.int64).reshape(self.ids.shape)
        return scores, ids, flags.reshape(self.flags.shape)

    def _cut(self, report: _Bytes) -> tuple[_Bytes, _Bytes, _Bytes]:
        results = self.plan.count * self.plan.k
        return report[: 8 * results], report[8 * results : 12 * results], report[12 * results :]

    def queue(self, queries: Tensor) -> None:
        """`queries` may be `self.queries`."""
        plan, out = self.plan, (self.scores, self.ids)
        ops.admit_rows(queries, plan.metric == "cosine", out=(self.queries, self.flags[0]))
        parts = list(self._parts())
        if len(parts) == 1 and parts[0].first_id == 0 and parts[0].id_table is None:  # rows are ids
            parts[0].rank(out)
        else:
            best = self._ranking(0)
            for part in parts:
                target = out if part is parts[-1] else None
                best = ops.merge_topk(best, part.rank(None), plan.k, part.first_id, part.id_table, out=target)
        if plan.metric == "l2":
            ops.add(ops.multiply(self.scores, -1), 0, out=self.scores)  # the sum turns -0 into 0

    def _parts(self) -> Iterator[_Part]:
        fitting = self.plan.room // 2 // (4 * self.plan.count)  # rows of float32 scores
        step = max(8, fitting // 8 * 8)  # whole bytes of the mask
        for number, segment in enumerate(self.plan.segments, 1):
            if self.plan.screened:
                yield _Part(partial(self._screen, segment, self.flags[number]), int(segment.ids[0]), segment.id_table)
                continue
            for start in range(0, len(segment.ids), step):
                table = _sliced(segment.id_table, start, step)
                yield _Part(partial(self._score, segment, start, step), int(segment.ids[start]), table)

    def _screen(self, segment: Segment, unsettled: Tensor, out: Ranked | None) -> Ranked:
        plan, sketch = self.plan, segment.sketch
        rows, k = len(segment.ids), min(plan.k, segment.count)
        buckets = _buckets(plan.device, rows, plan.width, plan.count, k)
        bounds = ops.scan_sketch(self.queries, sketch, buckets, segment.allowed)
        # Beyond this many rows a query, scoring them all at once for the whole batch is quicker.
        limit = max(_least_limit(k), min(rows // min(plan.count + 1, 32), plan.room // 24 // plan.count))
        out = out or self._ranking(k)
        ops.rescore(
            self.queries, sketch.vectors, sketch.metric, bounds, k, limit, segment.allowed, out=(*out, unsettled)
        )
        return out

    def _score(self, segment: Segment, start: int, rows: int, out: Ranked | None) -> Ranked:
        allowed = _sliced(segment.allowed, start // 8, rows // 8)
        scores = ops.similarity(self.queries, segment.vectors[start : start + rows], segment.sketch.metric, allowed)
        ranked: Ranked = ops.topk(scores, self.plan.k, out=out)
        return ranked

    def _ranking(self, k: int) -> Ranked:
        device, shape = self.plan.device, (self.plan.count, k)
        return device.empty(shape, np.float32), device.empty(shape, np.int64)


def _most_scratch(device: Device) -> int:
    return min(_SCRATCH, device.info.max_allocation or _SCRATCH)


def _candidates(width: int, k: int) -> int:
    """About how many rows the bounds cannot rule out."""
    return (k + 10) * (4 + width // 128)


def _buckets(device: Device, rows: int, width: int, count: int, k: int) -> int:
    """Few enough to search quickly, but so many that two candidates seldom share one and all units have work."""
    most = min(math.isqrt(rows // _candidates(width, k)), rows // (96 * device.info.units))
    most = min(most, MAX_DEPTH if count > 32 else MAX_DEPTH // 2)  # short work ends more evenly
    depth = max(_MIN_DEPTH, most // 16 * 16)  # kernels take up to 16 depths at a time
    buckets = max(math.ceil(rows / depth), k)
    return math.ceil(buckets / BUCKET_STEP) * BUCKET_STEP


def _least_limit(k: int) -> int:
    """Rows that a query may always rescore, before it falls back to scoring them all."""
    return 2048 + 16 * k


def _sliced(tensor: Tensor | None, start: int, length: int) -> Tensor | None:
    return None if tensor is None else tensor[start : start + length]
