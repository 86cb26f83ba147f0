"""`ShardedIndex`."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np

from gpucore.cluster.connection import device_name, spread
from gpucore.cluster.crew import Crew
from gpucore.cluster.ledger import FILE, Ledger, new_tag, tags_on_disk
from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument, NotInitialized
from gpucore.core.files import as_path, clear_drafts
from gpucore.core.sealed import Sealed
from gpucore.formats.files import PathLike
from gpucore.ops.admit_rows import faults_of
from gpucore.ops.scoring import expect_count, expect_metric
from gpucore.search.inputs import as_filter, as_ids, as_mask, on_host, refuse_faults, rows_at_once
from gpucore.search.pieces import best_of_each

_TIMEOUT = 300.0
_MAX_CHANGES = 256  # that a restarted shard has to replay

Change = tuple[list[Array], int]  # each shard's part, and how many rows the index gains


class ShardedIndex(Sealed):
    """An `Index` whose rows are dealt out among Ray actors, each on its own device. The results are an `Index`'s.

    By default there is a shard for each GPU, or with none, for each machine. Every change is saved in `folder`, which
    must be new or empty, and visible to every machine; with none, a temporary one lasts as long as the index.
    `ray_options` go to each actor. A shard that gives no answer in `timeout` seconds fails the call.
    """

    def __init__(
        self,
        vectors: Any,
        metric: str = "cosine",
        device: str | None = None,
        *,
        shards: int | None = None,
        folder: PathLike | None = None,
        ray_options: Mapping[str, Any] | None = None,
        timeout: float = _TIMEOUT,
    ) -> None:
        expect_metric(metric)
        matrix, _ = on_host(vectors, "vectors", None)
        shards, options = spread("shards", shards, ray_options)
        ledger, path = Ledger(shards=shards, width=matrix.shape[1], metric=metric), _new_folder(folder)
        self._discard = weakref.finalize(self, _discard, path, os.getpid()) if folder is None else None
        with contextlib.ExitStack() as undo:
            ledger.write(path)
            undo.callback((path / FILE).unlink, True)
            self._start(path, ledger, device, options, timeout)
            undo.callback(self._crew.close)
            self.add(matrix)
            undo.pop_all()

    @classmethod
    def load(
        cls,
        folder: PathLike,
        device: str | None = None,
        *,
        ray_options: Mapping[str, Any] | None = None,
        timeout: float = _TIMEOUT,
    ) -> Self:
        """Start actors for the index in `folder`, where its later changes are saved too."""
        index, path = cls.__new__(cls), as_path(folder).absolute()
        index._discard, ledger = None, Ledger.read(path)
        index._start(path, ledger, device, spread("shards", ledger.shards, ray_options)[1], timeout)
        index._sealed = True  # as the constructor would
        return index

    def _start(self, folder: Path, ledger: Ledger, device: str | None, options: dict[str, Any], timeout: float) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
            raise InvalidArgument(f"timeout is in seconds, above 0 and up to a million, unlike {timeout!r}")
        self.folder, self.shards, self.width, self.metric = folder, ledger.shards, ledger.width, ledger.metric
        self._ledger, self._lock, self._process = ledger, threading.Lock(), os.getpid()
        self._crew = Crew(folder, ledger.shards, device_name(device), options, timeout)
        try:
            self._crew.call("place", ledger)
        except BaseException:
            self._crew.close()
            raise

    def __len__(self) -> int:
        return self._ledger.count

    @property
    def next_id(self) -> int:
        return self._ledger.next_id

    @property
    def ids(self) -> Array:
        """The ids of all rows, ascending."""
        with self._turn():
            return np.sort(self._joined(self._crew.call("ids", self._ledger)))

    @property
    def devices(self) -> list[str]:
        """Each shard's device, as its own process names it."""
        with self._turn():
            return self._crew.call("place", self._ledger)

    def search(self, queries: Any, k: int = 10, *, where: Any = None) -> tuple[Array, Array]:
        """As `Index.search`. Unless every shard answers, it raises."""
        k, (matrix, lone) = expect_count("k", k, 1), on_host(queries, "queries", self.width)
        with self._turn():
            mask = None if where is None else as_mask(as_filter(where, self.next_id), self.next_id)
            masks = [None if mask is None else mask[shard :: self.shards] for shard in range(self.shards)]
            found = self._crew.call("search", self._ledger, matrix, k, each=masks)
        scores, ids = np.hstack([scores for scores, _ in found]), self._joined(ids for _, ids in found)
        scores, ids = best_of_each(scores, ids, k, self.metric)
        return (scores[0], ids[0]) if lone else (scores, ids)

    def add(self, vectors: Any) -> Array:
        """Add rows, all of them or none, and return their ids."""

        def changes(first: int, step: int) -> Iterator[Change]:
            for start in range(0, len(matrix), step):
                with np.errstate(all="ignore"):
                    rows = np.asarray(matrix[start : start + step], np.float32)
                    refuse_faults(faults_of(np.abs(rows).max(1), self.metric == "cosine"), "vectors", start)
                offsets = (np.arange(self.shards) - first - start) % self.shards
                yield [np.ascontiguousarray(rows[offset :: self.shards]) for offset in offsets], len(rows)

        matrix, _ = on_host(vectors, "vectors", self.width)
        with self._turn():
            first = self.next_id
            self._commit(changes(first, 4 * rows_at_once(self.width)))
        return np.arange(first, first + len(matrix))

    def remove(self, ids: Any) -> None:
        """Remove rows, all of them or none. The others keep their ids."""
        with self._turn():
            ids = np.unique(as_ids(ids, "ids", self.next_id))
            parts = [ids[ids % self.shards == shard] // self.shards for shard in range(self.shards)]
            present = self._crew.call("has", self._ledger, each=parts)
            if (missing := self._joined(part[~has] for part, has in zip(parts, present, strict=True))).size:
                raise InvalidArgument(f"id {missing.min()} was already removed")
            self._commit([(parts, -len(ids))] if ids.size else [])

    def close(self) -> None:
        """End the actors. Dropping it does the same. In a forked child, neither touches the parent's."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._crew.close()
            if self._discard:
                self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ShardedIndex of {len(self):,} × {self.width} by {self.metric} in {self.shards} shards>"

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        if os.getpid() != self._process:
            raise NotInitialized("Ray's connection does not survive a fork; use the spawn start method, and load there")
        return self._lock

    def _joined(self, ids: Iterable[Array]) -> Array:
        """Id i is row i // shards of shard i % shards. That keeps the order of ids, which settles ties."""
        return np.hstack([own * self.shards + shard for shard, own in enumerate(ids)])

    def _commit(self, changes: Iterable[Change]) -> None:
        """Until the ledger on disk is replaced, the old one stands, and a shard that went ahead will return to it."""
        ledger, tags = self._ledger, self._ledger.tags
        try:
            for parts, gain in changes:
                tags.add(tag := new_tag())
                before, ledger = ledger, ledger.after(tag, gain)
                self._crew.call("change", before, ledger, each=parts)
            if len(ledger.changes) > _MAX_CHANGES or 2 * ledger.changed_rows > ledger.count:
                tags.add(tag := new_tag())
                before, ledger = ledger, attrs.evolve(ledger, base=tag, changes=(), changed_rows=0)
                self._crew.call("save", before, ledger)
            # Listed before the check, which a writer that is still at work on any of these files will then fail.
            found = tags_on_disk(self.folder)
            if Ledger.read(self.folder) != self._ledger:
                raise FileFormat(f"another index has changed {self.folder} since this one loaded it; load it again")
        except BaseException:
            ledger.delete(self.folder, tags - self._ledger.tags)
            raise
        ledger.write(self.folder)
        self._ledger = ledger
        ledger.delete(self.folder, found - ledger.tags)  # also what a writer that was killed left


def _discard(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _new_folder(folder: PathLike | None) -> Path:
    try:
        path = as_path(tempfile.mkdtemp(prefix="gpucore-shards-") if folder is None else folder).absolute()
        path.mkdir(parents=True, exist_ok=True)
        clear_drafts(path)
        taken = any(path.iterdir())
    except OSError as error:
        raise FileFormat(f"{error.filename} cannot hold an index: {error.strerror}") from error
    if taken:
        raise FileFormat(f"{path} is not empty; give a new folder, or open that one with ShardedIndex.load")
    return path
