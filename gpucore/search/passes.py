"""One batch of queries over an index's segments."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

import attrs
import numpy as np

from gpucore import ops
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.merge_topk import Ranked
from gpucore.ops.scan_sketch import BUCKET_STEP, MAX_DEPTH
from gpucore.search.segments import Segment

_Part: TypeAlias = tuple[Callable[..., Ranked], int, Tensor | None]  # makes a ranking of rows; their first id; all ids

MAX_QUERIES = 1024
_SCRATCH = 256 << 20
_SMALL = 1 << 17  # values for each compute unit, which are sooner scored than screened
_MIN_DEPTH = 8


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
        room = min(_SCRATCH, device.memory().available // 2)
        worth_it = sum(sizes) * width * max(1, queries // 8) > _SMALL * device.info.units and 32 * k <= sum(sizes)
        screened = screened and worth_it and all(segment.sketch.layout for segment in segments)
        each = (
            5 * width + 64 * k + (9 * _buckets(device, max(sizes), width, k) + 24 * _least_limit(k) if screened else 0)
        )
        return cls(segments, metric, max(1, min(queries, MAX_QUERIES, room // 2 // each)), k, screened, room)

    @property
    def cramped(self) -> bool:
        return self.room < _SCRATCH


class Pass:
    """The memory for one batch, and the work on it. All that the host reads lies in one tensor, for one copy."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.device, width = plan.segments[0].vectors.device, plan.segments[0].vectors.shape[1]
        self.queries = self.device.empty((plan.count, width), name="search queries")
        self._shape, self._flags = (plan.count, plan.k), (1 + len(plan.segments) * plan.screened, plan.count)
        self._cuts = 8 * plan.count * plan.k, 12 * plan.count * plan.k
        self.report = self.device.empty(self._cuts[1] + math.prod(self._flags), np.uint8, "search results")
        self.ids = self.report.reinterpret(np.int64, self._shape)
        self.scores = self.report[self._cuts[0] :].reinterpret(np.float32, self._shape)
        self.flags = self.report[self._cuts[1] :].reshape(self._flags)  # faults, then who each segment left unsettled

    def unpack(self, report: Array) -> tuple[Array, Array, Array]:
        """Scores, ids and flags, as views of `report` on the host."""
        ids, scores, flags = report[: self._cuts[0]], report[self._cuts[0] : self._cuts[1]], report[self._cuts[1] :]
        return (
            scores.view(np.float32).reshape(self._shape),
            ids.view(np.int64).reshape(self._shape),
            flags.reshape(self._flags),
        )

    def queue(self) -> None:
        plan, out = self.plan, (self.scores, self.ids)
        ops.admit_rows(self.queries, plan.metric == "cosine", out=(self.queries, self.flags[0]))
        parts = list(self._screened() if plan.screened else self._scored())
        if len(parts) == 1 and parts[0][1:] == (0, None):  # rows are ids
            parts[0][0](out=out)
        else:
            best = self.scores.reinterpret(np.float32, (plan.count, 0)), self.ids.reinterpret(np.int64, (plan.count, 0))
            for part in parts:
                best = ops.merge_topk(best, part[0](), plan.k, *part[1:], out=out if part is parts[-1] else None)
        if plan.metric == "l2":
            ops.multiply(self.scores, -1, out=self.scores)

    def _screened(self) -> Iterator[_Part]:
        for number, segment in enumerate(self.plan.segments, 1):

            def rank(out: Ranked | None = None, segment: Segment = segment, number: int = number) -> Ranked:
                plan, (rows, width) = self.plan, segment.vectors.shape
                k = min(plan.k, segment.count)
                bounds = ops.scan_sketch(
                    self.queries, segment.sketch, _buckets(self.device, rows, width, k), segment.allowed
                )
                # Beyond this many rows a query, scoring them all at once for the whole batch is quicker.
                limit = max(_least_limit(k), min(rows // min(plan.count + 1, 32), plan.room // 24 // plan.count))
                out = out or (self.device.empty((plan.count, k)), self.device.empty((plan.count, k), np.int64))
                operands = self.queries, segment.vectors, segment.sketch.metric, bounds, k, limit, segment.allowed
                ops.rescore(*operands, out=(*out, self.flags[number]))
                return out

            yield rank, int(segment.ids[0]), segment.id_table

    def _scored(self) -> Iterator[_Part]:
        step = max(8, self.plan.room // 2 // (4 * self.plan.count) & -8)
        for segment in self.plan.segments:
            for start in range(0, len(segment.ids), step):

                def rank(out: Ranked | None = None, segment: Segment = segment, start: int = start) -> Ranked:
                    allowed = _sliced(segment.allowed, start // 8, step // 8)
                    vectors = segment.vectors[start : start + step]
                    scores = ops.similarity(self.queries, vectors, segment.sketch.metric, allowed)
                    ranked: Ranked = ops.topk(scores, self.plan.k, out=out)
                    return ranked

                yield rank, int(segment.ids[start]), _sliced(segment.id_table, start, step)


def _buckets(device: Device, rows: int, width: int, k: int) -> int:
    """Few enough to search quickly, but so many that two doubtful rows seldom share one and all units have work."""
    doubtful = (k + 10) * (4 + width // 128)
    most = min(math.isqrt(rows // doubtful), rows // (96 * device.info.units), MAX_DEPTH)
    depth = max(_MIN_DEPTH, most & -16)  # kernels take up to 16 depths at a time
    return -(-max(-(-rows // depth), k) // BUCKET_STEP) * BUCKET_STEP


def _least_limit(k: int) -> int:
    return 2048 + 16 * k


def _sliced(tensor: Tensor | None, start: int, length: int) -> Tensor | None:
    return None if tensor is None else tensor[start : start + length]
