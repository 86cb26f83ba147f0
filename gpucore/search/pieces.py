"""Rows that have several vectors, such as the pieces of a long text. A row scores as its nearest vector does."""

from collections.abc import Iterator

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.search import segments
from gpucore.search.inputs import Matrix
from gpucore.search.searching import Snapshot, search

_BATCH = 256  # queries, which are searched again together if one of them needs it
_GROWTH = 4  # of the pieces asked for, each time that they belong to fewer than k rows


@attrs.frozen(eq=False)
class LaterPieces:
    """Each row's vectors but its first, which lies in the index itself. Those of removed rows are passed over."""

    snapshot: Snapshot  # whose ids count the pieces
    owners: Array  # the id of each piece's row, ascending

    def improve(self, rows: Snapshot, queries: Matrix, scores: Array, ids: Array) -> None:
        """Turn the nearest of `rows` by their first vectors, in `scores` and `ids`, into the nearest by any."""
        pieces = segments.filtered(self.snapshot.segments, self.within(rows), len(self.owners))
        pieces = [segment for segment in pieces if segment.count]
        k, total = scores.shape[1], sum(segment.count for segment in pieces)
        for start in range(0, len(queries) if total else 0, _BATCH):
            batch, depth = slice(start, start + _BATCH), k
            while True:
                depth = min(_GROWTH * depth, total)
                shape = len(scores[batch]), depth
                nearest, places = np.empty(shape, np.float32), np.empty(shape, np.int64)
                search(pieces, rows.metric, queries[batch], nearest, places)
                owners = self.owners[places]
                if depth == total or np.count_nonzero(~_repeats(owners), axis=1).min() >= k:
                    break
            both = np.hstack([scores[batch], nearest]), np.hstack([ids[batch], owners])
            scores[batch], ids[batch] = best_of_each(*both, k, rows.metric)

    def within(self, rows: Snapshot) -> Array:
        """A mask of the pieces that belong to `rows`."""
        mask = np.zeros(len(self.owners), bool)
        for segment in rows.segments:
            mask |= np.isin(self.owners, segment.find(self.owners)[0])
        return mask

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
