"""`Index`."""

import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpucore import ops
from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch
from gpucore.core.locking import ForkSafeLock
from gpucore.core.queues import refuse_recording, wait_for_stream
from gpucore.core.sealed import Sealed
from gpucore.formats.files import PathLike
from gpucore.ops.search.scoring import expect_count, expect_metric
from gpucore.registry.picking import resolve
from gpucore.search import segments, storage
from gpucore.search.inputs import Matrix, as_filter, as_ids, as_matrix, fill, on_host, refuse_faults
from gpucore.search.pieces import LaterPieces
from gpucore.search.searching import Snapshot, search
from gpucore.search.segments import Ids, Segment


class Index(Sealed):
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
        self._model: str | None = None
        self._fingerprint: str | None = None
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
    def model(self) -> str | None:
        """The name of what made the vectors, if the caller says. It is saved with them."""
        return self._model

    @model.setter
    def model(self, name: PathLike | None) -> None:
        if not isinstance(name, str | os.PathLike | None):
            raise InvalidArgument(f"an index's model is a name or a path, not {type(name).__name__}")
        if (name := None if name is None else os.fspath(name)) != self._model:
            self._model, self._fingerprint = name, None

    @property
    def fingerprint(self) -> str | None:
        """That model's `Embedder.fingerprint`, which is saved too. Naming another model clears it."""
        return self._fingerprint

    @fingerprint.setter
    def fingerprint(self, fingerprint: str | None) -> None:
        if not isinstance(fingerprint, str | None):
            raise InvalidArgument(f"a fingerprint is a str, not {type(fingerprint).__name__}")
        self._fingerprint = fingerprint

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

        found: tuple[Matrix, Matrix] | None = None
        if self._later and all(shape):
            scores, ids = np.empty(shape, np.float32), np.empty(shape, np.int64)
            search(chosen.segments, self.metric, matrix, scores, ids, progress=progress)
            self._later.improve(chosen, matrix, scores, ids)
            found = (self.device.asarray(scores), self.device.asarray(ids)) if on_device else (scores, ids)
        elif all(shape) and isinstance(matrix, np.ndarray) and not (on_device or progress):
            found = snapshot.replay(matrix, shape[1], chosen)
        if found is None:
            empty: Any = self.device.empty if on_device else np.empty
            found = empty(shape, np.float32), empty(shape, np.int64)
            if all(shape):
                search(chosen.segments, self.metric, matrix, *found, progress=progress)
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
            snapshot = self._snapshot
            ids, kept = np.unique(as_ids(ids, "ids", snapshot.next_id)), list(snapshot.segments)
            missing = np.ones(len(ids), bool)
            for number, segment in enumerate(kept):
                found, rows = segment.find(ids)
                if rows.size:
                    missing[np.searchsorted(ids, found)] = False
                    keep = np.ones(len(segment.ids), bool)
                    keep[rows] = False
                    kept[number] = segment.keeping(keep)
            if missing.any():
                raise InvalidArgument(f"id {ids[missing][0]} was already removed")
            self._publish(snapshot.with_segments([segment.compacted() for segment in kept if segment.count]))

    def save(self, path: PathLike) -> None:
        """Write one file that loads on any backend. If this fails, a file that was at `path` stays as it was."""
        storage.save(path, self._snapshot, self.width, self._model, self._fingerprint, self._later)

    @classmethod
    def load(cls, path: PathLike, device: Device | str | None = None) -> Self:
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
        device, kept = self.device, list(self._snapshot.segments)
        step = segments.max_rows(device, self.width)
        refuse_recording(device, "change an index")
        needed = segments.bytes_for(*matrix.shape) + (8 * len(ids) if segments.has_gaps(ids) else 0)
        pool_of(device).require(needed, f"an index of {len(matrix):,} × {self.width} vectors")
        for start in range(0, len(matrix), step):
            rows = matrix[start : start + step]
            older = [kept.pop() for _ in range(segments.count_to_merge(kept, len(rows)))][::-1]
            all_ids = segments.joined([*(segment.ids for segment in older), ids[start : start + step]])
            vectors = rest = device.empty((len(all_ids), self.width), name="index vectors")
            for segment in older:
                rest[: len(segment.ids)].copy_from(segment.vectors)
                rest = rest[len(segment.ids) :]
            fill(rest, rows)
            _, faults = ops.admit_rows(rest, unit, out=(rest, device.empty(len(rest), np.uint8)))
            refuse_faults(faults.numpy(), "vectors", start)
            kept.append(Segment.of(vectors, self.metric, all_ids))
            if any(segment.mask is not None for segment in older):
                live = np.concatenate([*(segment.live() for segment in older), np.ones(len(rows), bool)])
                kept[-1] = kept[-1].keeping(live)
        self._publish(Snapshot(self.metric, tuple(kept), next_id))

    def _publish(self, snapshot: Snapshot) -> None:
        wait_for_stream(self.device)  # other threads search on other streams
        self._snapshot = snapshot

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} × {self.width} by {self.metric} on {self.device.id}>"
