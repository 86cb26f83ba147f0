"""`Collection`."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, overload

import attrs
import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat
from gpucore.core.locking import ForkSafeLock
from gpucore.core.queues import refuse_recording, wait_for_stream
from gpucore.formats.files import PathLike
from gpucore.ops.search.scoring import expect_count, expect_metric
from gpucore.registry.picking import resolve
from gpucore.search import segments, storage
from gpucore.search.inputs import as_matrix
from gpucore.search.provenance import Provenance
from gpucore.search.records import Key, Metadata, Records, as_keys, as_lines, as_terms, is_lone, numbered
from gpucore.search.searching import Snapshot
from gpucore.search.tables import Table, follow, line_of


@attrs.frozen
class Hit:
    """A row that a search found. The score is as `Index.search` gives it."""

    key: Key
    score: float
    metadata: dict[str, Any]


@attrs.frozen(eq=False)
class Record:
    """A row as it is stored: under "cosine" its vector has length 1."""

    key: Key
    vector: Array
    metadata: dict[str, Any]


class _State(NamedTuple):
    """A collection at one moment. A change builds the next beside it, so one that fails leaves no trace."""

    snapshot: Snapshot
    tables: tuple[Table, ...]


class Collection(Provenance):
    """Exact nearest neighbours among vectors of `width` values, each under your own key and with JSON metadata.

    A key is a str or an int. `metric` is "cosine", "dot" or "l2". Any thread may call any method; a search sees each
    `upsert` or `delete` whole, or not at all.
    """

    def __init__(self, width: int, metric: str = "cosine", device: Device | str | None = None) -> None:
        expect_metric(metric)
        self.width, self.metric, self.device = expect_count("width", width, 1), metric, resolve(device)
        self._state = _State(Snapshot(metric), ())
        self._ids: dict[Key, int] = {}
        self._writing = ForkSafeLock()

    def __len__(self) -> int:
        return self._state.snapshot.count

    def __contains__(self, key: Key) -> bool:
        return as_keys([key])[0] in self._ids

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys())

    def keys(self) -> list[Key]:
        """Every key, from the least recently upserted to the most."""
        with self._writing:
            return sorted(self._ids, key=self._ids.__getitem__)

    def upsert(
        self, keys: Key | Iterable[Key], vectors: Any, metadata: Metadata | Iterable[Metadata | None] | None = None
    ) -> None:
        """Store a vector and a dict under each key, in place of all that the key had. All are stored, or none."""
        matrix, _ = as_matrix(vectors, self.device, "vectors", self.width)
        lines = as_lines(keys, metadata, len(matrix))
        with self._writing:
            first_id = self._state.snapshot.next_id
            given, added = Records.parse(lines, first_id)
            ids = numbered(given, first_id)
            span, kept = range(first_id, first_id + len(matrix)), self._without(given)
            snapshot = kept.with_rows(self.device, matrix, span, span.stop, unit=self.metric == "cosine")
            state = self._state_of(snapshot, added)
            try:
                self._ids.update(ids)
            finally:  # even after Ctrl-C
                self._state = state

    def delete(self, keys: Key | Iterable[Key]) -> int:
        """Remove these keys, and return how many of them there were. One that is absent is no error."""
        keys = as_keys(keys)
        with self._writing:
            present = {key for key in keys if key in self._ids}
            state = self._state_of(self._without(present), Records.parse([], 0)[1])
            try:
                return len(list(map(self._ids.pop, present)))  # runs no Python code, so Ctrl-C cannot stop it halfway
            finally:
                self._state = state

    @overload
    def get(self, keys: Key) -> Record | None: ...  # type: ignore[overload-overlap]
    @overload
    def get(self, keys: Iterable[Key]) -> list[Record | None]: ...
    def get(self, keys: Key | Iterable[Key]) -> Record | list[Record | None] | None:
        """The record of each key, or None where it is absent. For one key, just that."""
        given = as_keys(keys)
        with self._writing:
            state, ids = self._state, [self._ids.get(key) for key in given]
        present = sorted({id for id in ids if id is not None})
        vectors = {}
        if present:
            (rows,) = segments.gathered(state.snapshot.segments, np.array(present))
            vectors = dict(zip(present, rows.vectors.numpy(), strict=True))
        records = [
            None if id is None else Record(key, vectors[id], json.loads(line_of(state.tables, id))[1])
            for key, id in zip(given, ids, strict=True)
        ]
        return records[0] if is_lone(keys) else records

    def search(self, queries: Any, k: int = 10, *, where: Metadata | None = None) -> list[Any]:
        """The k nearest rows to a vector, as a list of hits, nearest first; for [queries, width], a list of those.

        `where` keeps the rows whose metadata has each field with that value, or with any in a list of values:
        `{"lang": "en", "year": [2024, 2025]}`. A field that holds a list counts as having each value in it.
        """
        snapshot, tables = self._state
        chosen = snapshot
        k = min(expect_count("k", k, 1), snapshot.count)
        refuse_recording(self.device, "search a collection")
        matrix, lone = as_matrix(queries, self.device, "queries", self.width)
        if where is not None and (terms := as_terms(where)).size:
            wanted = self.device.asarray(terms, name="filter")
            chosen = snapshot.with_segments([table.matching(wanted) for table in tables])
        scores, ids = snapshot.nearest(matrix, k, chosen)
        hits = [_hits(tables, *found) for found in zip(scores.tolist(), ids.tolist(), strict=True)]
        return hits[0] if lone else hits

    def save(self, path: PathLike) -> None:
        """Write one file that loads on any backend. If this fails, a file that was at `path` stays as it was."""
        snapshot, tables = self._state
        lines = [line for table in tables for line in table.lines[table.segment.live()]]
        storage.save_collection(path, snapshot, self.width, self._model, self._fingerprint, lines)

    @classmethod
    def load(cls, path: PathLike, device: Device | str | None = None) -> Self:
        """Open a file from `save`, on any device. A damaged file raises `FileFormat`."""
        saved = storage.load_collection(path)
        count = len(saved.lines)
        try:
            keys, records = Records.parse(saved.lines, 0)
            ids = numbered(as_keys(keys), 0)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise FileFormat(f"{path} is damaged: each record must be a new key and a dict ({error})") from None
        if not len(ids) == count == len(saved.vectors):
            raise FileFormat(f"{path} is damaged: it has {len(ids):,} records for {len(saved.vectors):,} vectors")
        collection = cls(saved.vectors.shape[1], saved.metric, device)
        snapshot = Snapshot(saved.metric).with_rows(collection.device, saved.vectors, range(count), count, unit=False)
        collection._state, collection._ids = collection._state_of(snapshot, records), ids
        collection._model, collection._fingerprint = saved.model, saved.fingerprint
        return collection

    def _without(self, keys: Iterable[Key]) -> Snapshot:
        refuse_recording(self.device, "change a collection")
        ids = sorted(self._ids[key] for key in keys if key in self._ids)
        return self._state.snapshot.without(np.array(ids)) if ids else self._state.snapshot

    def _state_of(self, snapshot: Snapshot, added: Records) -> _State:
        tables = tuple(follow(self._state.tables, snapshot.segments, added))
        wait_for_stream(self.device)  # other threads search on other streams
        return _State(snapshot, tables)

    def __repr__(self) -> str:
        return f"<Collection of {len(self):,} × {self.width} by {self.metric} on {self.device.id}>"


def _hits(tables: Sequence[Table], scores: list[float], ids: list[int]) -> list[Hit]:
    """Where a filter leaves fewer than k rows, the rest have no id or an infinite score."""
    found = [(score, id) for score, id in zip(scores, ids, strict=True) if id >= 0 and math.isfinite(score)]
    records = json.loads(f"[{','.join(line_of(tables, id) for _, id in found)}]")
    return [Hit(key, score, metadata) for (score, _), (key, metadata) in zip(found, records, strict=True)]
