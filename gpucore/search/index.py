"""`Index`."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.errors import ShapeMismatch
from gpucore.core.locking import ForkSafeLock
from gpucore.core.queues import refuse_recording, wait_for_stream
from gpucore.formats.files import PathLike
from gpucore.ops.search.scoring import expect_count, expect_metric
from gpucore.registry.picking import resolve
from gpucore.search import segments, storage
from gpucore.search.inputs import Matrix, as_filter, as_ids, as_matrix, on_host
from gpucore.search.pieces import LaterPieces
from gpucore.search.provenance import Provenance
from gpucore.search.searching import Snapshot, search
from gpucore.search.segments import Ids


class Index(Provenance):
    """Exact nearest neighbours among `vectors` [rows, width], which are copied to the device as float32.

    `metric` is "cosine", "dot" or "l2". Rows get the ids 0, 1, 2, ... in the order they are added, and an id is never
    given out again. Any thread may call any method; a search sees each `add` or `remove` whole, or not at all.
    """

    def __init__(self, vectors: Any, metric: str = "cosine", device: Device | str | None = None) -> None:
        expect_metric(metric)
        self.metric = metric
        self.device = resolve(device)
        matrix, _ = as_matrix(vectors, self.device, "vectors", None)
        self.width: int = matrix.shape[1]
        self._later: LaterPieces | None = None
        self._snapshot = Snapshot(metric)
        self._writing = ForkSafeLock()
        self.add(matrix)

    @classmethod
    def from_pieces(cls, vectors: Any, counts: Any, metric: str = "cosine", device: Device | str | None = None) -> Self:
        """An index whose row i has the next `counts[i]` of `vectors`, and scores as the nearest of those does."""
        matrix, counts = on_host(vectors, "vectors", None)[0], np.asarray(counts)
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 1).any() or counts.sum() != len(matrix):
            raise ShapeMismatch(f"counts must be a list of whole numbers from 1 that add up to {len(matrix):,}")
        if len(counts) == len(matrix):
            return cls(matrix, metric, device)
        owners = np.repeat(np.arange(len(counts)), counts.astype(np.int64))
        is_first = np.diff(owners, prepend=-1) > 0
        index = cls(matrix[is_first], metric, device)
        index._later = LaterPieces(cls(matrix[~is_first], metric, index.device)._snapshot, owners[~is_first])
        return index

    def __len__(self) -> int:
        return self._snapshot.count

    @property
    def next_id(self) -> int:
        """The id that the next row will get, which is also how many rows were ever added."""
        return self._snapshot.next_id

    @property
    def ids(self) -> Array:
        """The ids of all rows, ascending."""
        return np.concatenate([np.empty(0, np.int64), *(segment.live_ids() for segment in self._snapshot.segments)])

    def search(
        self,
        queries: Any,
        k: int = 10,
        *,
        where: Any = None,
        on_device: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> tuple[Any, Any]:
        """Float32 scores and int64 ids, both [queries, k], nearest first; for one vector, both [k].

        "l2" scores are squared distances. Among equal scores the lowest id is first. With fewer than k rows, all come
        back. `where` limits the search to a list of ids, or to those that are true in a mask of length `next_id`.
        With `on_device`, the results are tensors instead of arrays. `progress` gets the size of each finished batch.
        """
        snapshot = chosen = self._snapshot
        k = expect_count("k", k, 1)
        refuse_recording(self.device, "search an index")
        matrix, lone = as_matrix(queries, self.device, "queries", self.width)
        if where is not None:
            where = as_filter(where, snapshot.next_id)
            chosen = snapshot.with_segments(segments.filtered(snapshot.segments, where, snapshot.next_id))
        shape = len(matrix), min(k, chosen.count)

        found: tuple[Matrix, Matrix]
        if self._later and all(shape):
            scores, ids = np.empty(shape, np.float32), np.empty(shape, np.int64)
            search(chosen.segments, self.metric, matrix, scores, ids, progress=progress)
            self._later.improve(chosen, matrix, scores, ids)
            found = (self.device.asarray(scores), self.device.asarray(ids)) if on_device else (scores, ids)
        elif on_device:
            found = self.device.empty(shape, np.float32), self.device.empty(shape, np.int64)
            if all(shape):
                search(chosen.segments, self.metric, matrix, *found, progress=progress)
        else:
            found = snapshot.nearest(matrix, shape[1], chosen, progress)
        return (found[0][0], found[1][0]) if lone else found

    def add(self, vectors: Any) -> Array:
        """Add rows, all of them or none, and return their ids."""
        matrix, _ = as_matrix(vectors, self.device, "vectors", self.width)
        with self._writing:
            ids = range(self.next_id, self.next_id + len(matrix))
            self._append(matrix, ids, ids.stop, unit=self.metric == "cosine")
        return segments.as_array(ids)

    def remove(self, ids: Any) -> None:
        """Remove rows, all of them or none. The others keep their ids."""
        with self._writing:
            self._publish(self._snapshot.without(np.unique(as_ids(ids, "ids", self.next_id))))

    def save(self, path: PathLike) -> None:
        """Write one file that loads on any backend. If this fails, a file that was at `path` stays as it was."""
        storage.save(path, self._snapshot, self.width, self._model, self._fingerprint, self._later)

    @classmethod
    def load(cls, path: PathLike, device: Device | str | None = None) -> Self:
        """Open a file from `save`, on any device. Its rows keep their ids."""
        saved = storage.load(path)
        index = cls._restored(saved.vectors, np.array(saved.ids), saved.next_id, saved.metric, device)
        index._model, index._fingerprint = saved.model, saved.fingerprint
        if count := len(saved.piece_ids):
            pieces = cls._restored(saved.piece_vectors, range(count), count, saved.metric, index.device)
            index._later = LaterPieces(pieces._snapshot, np.array(saved.piece_ids))
        return index

    @classmethod
    def _restored(cls, vectors: Array, ids: Ids, next_id: int, metric: str, device: Device | str | None) -> Self:
        index = cls(vectors[:0], metric, device)
        index._append(vectors, ids, next_id, unit=False)
        return index

    def _append(self, matrix: Matrix, ids: Ids, next_id: int, unit: bool) -> None:
        refuse_recording(self.device, "change an index")
        self._publish(self._snapshot.with_rows(self.device, matrix, ids, next_id, unit))

    def _publish(self, snapshot: Snapshot) -> None:
        wait_for_stream(self.device)  # other threads search on other streams
        self._snapshot = snapshot

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} × {self.width} by {self.metric} on {self.device.id}>"
