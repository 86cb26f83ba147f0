"""Rows that have several vectors, such as the pieces of a long text. A row scores as its nearest vector does."""

import functools
from collections.abc import Iterator

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.search import segments
from gpucore.search.inputs import Matrix
from gpucore.search.searching import Snapshot, search

_BATCH = 256  # queries, which are searched again together if one of them needs it
_GROWTH = 4  # of the pieces asked for, each time that more might change a result


@attrs.frozen(eq=False)
class LaterPieces:
    """Each row's vectors but its first, which lies in the index itself. Those of removed rows are passed over."""

    snapshot: Snapshot  # whose ids count the pieces
    owners: Array  # the id of each piece's row, ascending

    def improve(self, rows: Snapshot, queries: Matrix, scores: Array, ids: Array) -> None:
        """Turn the nearest of `rows` by their first vectors, in `scores` and `ids`, into the nearest by any."""
        allowed = self.within(rows)
        for start in range(0, len(queries), _BATCH):
            batch = slice(start, start + _BATCH)
            self._improve(allowed, queries[batch], scores[batch], ids[batch])

    def _improve(self, allowed: Array, queries: Matrix, scores: Array, ids: Array) -> None:
        """Searches ever deeper, until no piece that is left could change a result."""
        metric, k = self.snapshot.metric, scores.shape[1]
        depth = k
        while total := int(np.count_nonzero(allowed)):
            depth = min(_GROWTH * depth, total)
            pieces = segments.filtered(self.snapshot.segments, allowed, len(allowed))
            nearest, places = np.empty((len(ids), depth), np.float32), np.empty((len(ids), depth), np.int64)
            search([segment for segment in pieces if segment.count], metric, queries, nearest, places)
            owners = self.owners[places]
            scores[:], ids[:] = best_of_each(np.hstack([scores, nearest]), np.hstack([ids, owners]), k, metric)

            last, kth = nearest[:, -1], scores[:, -1]
            unsettled = np.where(last == kth, owners[:, -1] < ids[:, -1], last < kth if metric == "l2" else last > kth)
            if depth == total or not unsettled.any():
                return
            # A row's nearest piece comes first, so the rest of a long text need not crowd out the other rows.
            seen_by_all = functools.reduce(np.intersect1d, owners[unsettled])
            allowed = allowed & ~np.isin(self.owners, seen_by_all)

    def within(self, rows: Snapshot) -> Array:
        """A mask of the pieces that belong to `rows`."""
        if rows.count == rows.next_id:
            return np.ones(len(self.owners), bool)
        by_id = np.zeros(rows.next_id, bool)
        for segment in rows.segments:
            by_id[segment.live_ids()] = True
        return by_id[self.owners]

    def vectors(self, mask: Array) -> Iterator[Array]:
        """Those that `mask` picks, on the host, some at a time."""
        start = 0
        for segment in self.snapshot.segments:
            for some in segment.live_vectors():
                yield some[mask[start : start + len(some)]]
                start += len(some)


def best_of_each(scores: Array, ids: Array, k: int, metric: str) -> tuple[Array, Array]:
    """For each query, its k nearest different ids, each with its best score. Among equals the lowest id is first."""
    order = np.lexsort((ids, scores if metric == "l2" else -scores))
    firsts = np.argsort(_repeats(np.take_along_axis(ids, order, 1)), axis=1, stable=True)
    chosen = np.take_along_axis(order, firsts[:, :k], 1)
    return np.take_along_axis(scores, chosen, 1), np.take_along_axis(ids, chosen, 1)


def _repeats(ids: Array) -> Array:
    """Whether each id has come before in its row."""
    order = np.argsort(ids, axis=1, stable=True)
    repeats = np.empty(ids.shape, bool)
    np.put_along_axis(repeats, order, np.diff(np.take_along_axis(ids, order, 1), axis=1, prepend=-1) == 0, 1)
    return repeats
