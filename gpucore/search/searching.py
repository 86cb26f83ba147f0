"""A search from its queries to its results: batches, the second try for unsettled queries, and replays."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.locking import cached_property
from gpucore.core.queues import wait_for_stream
from gpucore.core.tensor import Tensor
from gpucore.search.inputs import Matrix, fill, refuse_faults
from gpucore.search.passes import Pass, Plan
from gpucore.search.segments import Ids, Segment, appended, removed

_REPLAYED_QUERIES = 256  # with more, the host's share of the time is slight
_REPLAYED_RESULTS = 1 << 14  # likewise
_REPLAYS, _QUERIES_IN_ALL = 4, 320  # each graph keeps its scratch: room for the largest, and a few small ones
_RECORD_AFTER, _EVICT_AFTER = 2, 32  # searches of one shape, so that a passing one costs no recording
_COUNTED_SHAPES = 64  # which bounds the table of those counts


class _Shape(NamedTuple):
    queries: int
    k: int
    filtered: bool


def search(
    segments: Sequence[Segment],
    metric: str,
    queries: Matrix,
    scores: Matrix,
    ids: Matrix,
    screened: bool = True,
    progress: Callable[[int], object] | None = None,
) -> None:
    """Fill `scores` and `ids`, which are [queries, k] on the host or on the device."""
    plan = Plan.of(segments, metric, len(queries), scores.shape[1], screened)
    batch = Pass(plan)
    for start in range(0, len(queries), plan.count):
        span = slice(start, start + plan.count)
        if len(given := queries[span]) < plan.count:
            batch = Pass(attrs.evolve(plan, count=len(given)))
        fill(batch.queries, given)
        batch.queue(batch.queries)
        if isinstance(scores, Tensor) and isinstance(ids, Tensor):
            scores[span].copy_from(batch.scores)
            ids[span].copy_from(batch.ids)
            flags = batch.flags.numpy()
        else:
            assert not isinstance(scores, Tensor) and not isinstance(ids, Tensor)
            scores[span], ids[span], flags = batch.unpack(batch.report.numpy())
        _rescan_unsettled(plan, flags, given, scores[span], ids[span], start)
        if progress:
            progress(len(given))


def _rescan_unsettled(plan: Plan, flags: Array, queries: Matrix, scores: Matrix, ids: Matrix, first: int) -> None:
    """Refuse faulty queries, and score every row for those that the bounds did not narrow down."""
    refuse_faults(flags[0], "queries", first)
    unsettled = np.flatnonzero(flags.any(0))
    if isinstance(queries, Tensor) or isinstance(scores, Tensor) or isinstance(ids, Tensor):
        if unsettled.size:  # a tensor has only slices
            span = slice(int(unsettled[0]), int(unsettled[-1]) + 1)
            search(plan.segments, plan.metric, queries[span], scores[span], ids[span], screened=False)
    elif unsettled.size:
        again = scores[unsettled], ids[unsettled]
        search(plan.segments, plan.metric, queries[unsettled], *again, screened=False)
        scores[unsettled], ids[unsettled] = again


class Replay:
    """A search from host to host, recorded whole."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.device, self.busy = plan, plan.device, threading.Lock()
        device, shape = plan.device, (plan.count, plan.width)
        self.queries, source = device.mapped(shape) or (device.pinned(shape), None)
        report, target = device.mapped(plan.report_size, np.uint8) or (device.pinned(plan.report_size, np.uint8), None)
        batch = Pass(plan, target)
        self.scores, self.ids, self.flags = batch.unpack(report)
        with device.record() as self.graph:
            if source is None:
                batch.queries.write(self.queries, wait=False)
            batch.queue(batch.queries if source is None else source)
            if target is None:
                batch.report.numpy(report, wait=False)

    def __call__(self, queries: Array) -> tuple[Array, Array]:
        if queries.dtype == np.float32:
            self.queries[:] = queries
        else:
            with np.errstate(over="ignore"):
                self.queries[:] = queries
        self.graph.replay()
        wait_for_stream(self.device)
        scores, ids = self.scores.copy(), self.ids.copy()
        if np.count_nonzero(self.flags):
            if not self.flags[0].any() and self.flags.any(0).all():
                return self._unscreened(queries)
            _rescan_unsettled(self.plan, self.flags, queries, scores, ids, 0)
        return scores, ids

    @cached_property
    def _unscreened(self) -> "Replay":
        return Replay(attrs.evolve(self.plan, screened=False))


@attrs.frozen(eq=False)
class Snapshot:
    """An index at one moment, with the replays that were recorded for it."""

    metric: str
    segments: tuple[Segment, ...] = ()
    next_id: int = 0
    count: int = attrs.field(init=False)
    _replays: dict[_Shape, Replay] = attrs.field(init=False, factory=dict)
    _seen: dict[_Shape, int] = attrs.field(init=False, factory=dict)

    @count.default
    def _count(self) -> int:
        return sum(segment.count for segment in self.segments)

    def with_segments(self, kept: Sequence[Segment]) -> "Snapshot":
        return attrs.evolve(self, segments=tuple(segment for segment in kept if segment.count))

    def with_rows(self, device: Device, matrix: Matrix, ids: Ids, next_id: int, unit: bool) -> "Snapshot":
        """`unit` scales the new rows to length 1."""
        return Snapshot(self.metric, tuple(appended(self.segments, device, self.metric, matrix, ids, unit)), next_id)

    def without(self, ids: Array) -> "Snapshot":
        return self.with_segments(removed(self.segments, ids))

    def nearest(
        self, queries: Matrix, k: int, chosen: "Snapshot", progress: Callable[[int], object] | None = None
    ) -> tuple[Array, Array]:
        """Scores and ids on the host. `chosen` is this snapshot, or what a filter leaves of it, and has k rows."""
        shape = len(queries), k
        replayable = all(shape) and isinstance(queries, np.ndarray) and not progress
        if replayable and (found := self._replay(np.asarray(queries), k, chosen)):
            return found
        scores, ids = np.empty(shape, np.float32), np.empty(shape, np.int64)
        if all(shape):
            search(chosen.segments, self.metric, queries, scores, ids, progress=progress)
        return scores, ids

    def _replay(self, queries: Array, k: int, chosen: "Snapshot") -> tuple[Array, Array] | None:
        """The results, if searches of this shape keep coming and no other thread is using their recording."""
        filtered = chosen is not self
        if filtered and not self._differs_by_masks(chosen, k):
            return None
        shape = _Shape(len(queries), k, filtered)
        replay = self._replays.get(shape) or self._record(shape)
        if replay is None or not replay.busy.acquire(blocking=False):
            return None
        try:
            if filtered:
                for recorded, given in zip(replay.plan.segments, chosen.segments, strict=True):
                    recorded.copy_mask(given)
            return replay(queries)
        finally:
            replay.busy.release()

    def _differs_by_masks(self, chosen: "Snapshot", k: int) -> bool:
        """Whether each segment is still there, with as many rows as a recording takes from it."""
        return len(chosen.segments) == len(self.segments) and all(
            part.sketch is whole.sketch and part.count >= min(k, whole.count)
            for whole, part in zip(self.segments, chosen.segments, strict=True)
        )

    def _record(self, shape: _Shape) -> Replay | None:
        count, k, filtered = shape
        if count > _REPLAYED_QUERIES or count * k > _REPLAYED_RESULTS:
            return None
        if len(self._seen) >= _COUNTED_SHAPES:
            self._seen.clear()
        seen = self._seen[shape] = self._seen.get(shape, 0) + 1
        counts = [count, *(other.queries for other in list(self._replays))]
        full = len(counts) > _REPLAYS or sum(counts) > _QUERIES_IN_ALL
        if seen < (_EVICT_AFTER if full else _RECORD_AFTER) or (full and filtered):  # or they would evict each other
            return None
        plan = Plan.of(self.segments, self.metric, count, k)
        if plan.count < count or plan.short_of_memory:
            return None
        if full:
            self._replays.clear()
            self._seen.clear()
        if filtered:
            plan = attrs.evolve(plan, segments=[segment.with_blank_mask() for segment in self.segments])
        replay = self._replays[shape] = Replay(plan)
        return replay
