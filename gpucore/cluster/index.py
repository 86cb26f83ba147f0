"""`ShardedIndex`."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from gpucore.cluster.actors import ActorGroup
from gpucore.cluster.connection import device_name, placement
from gpucore.cluster.manifest import FILE, Manifest, new_tag, tags_on_disk
from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument, NotInitialized
from gpucore.core.files import as_path, clear_drafts
from gpucore.core.sealed import Sealed
from gpucore.formats.files import PathLike
from gpucore.ops.search.admit_rows import faults_of
from gpucore.ops.search.scoring import expect_count, expect_metric
from gpucore.search.inputs import as_filter, as_ids, as_mask, on_host, refuse_faults, rows_at_once
from gpucore.search.pieces import best_of_each

_TIMEOUT = 300.0  # seconds, which includes starting an actor and loading its shard
_MAX_CHANGES = 256  # that a restarted shard has to replay


class Change(NamedTuple):
    parts: list[Array]  # for each shard, rows to add or ids to remove
    gain: int  # in rows, for the whole index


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
        shards, options = placement("shards", shards, ray_options)
        manifest = Manifest(shards=shards, width=matrix.shape[1], metric=metric)
        path = _new_folder(folder)
        self._discard = weakref.finalize(self, _discard, path, os.getpid()) if folder is None else None
        with contextlib.ExitStack() as undo:
            manifest.write(path)
            undo.callback((path / FILE).unlink, True)
            self._start(path, manifest, device, options, timeout)
            undo.callback(self._group.close)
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
        manifest = Manifest.read(path)
        _, options = placement("shards", manifest.shards, ray_options)
        index._discard = None
        index._start(path, manifest, device, options, timeout)
        index._sealed = True  # as the constructor would
        return index

    def _start(
        self, folder: Path, manifest: Manifest, device: str | None, options: dict[str, Any], timeout: float
    ) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
            raise InvalidArgument(f"timeout is in seconds, above 0 and up to a million, unlike {timeout!r}")
        self.folder, self.shards, self.width, self.metric = folder, manifest.shards, manifest.width, manifest.metric
        self._manifest, self._lock, self._process = manifest, threading.Lock(), os.getpid()
        self._group = ActorGroup(folder, manifest.shards, device_name(device), options, timeout)
        try:
            self._group.call("place", manifest)
        except BaseException:
            self._group.close()
            raise

    def __len__(self) -> int:
        return self._manifest.count

    @property
    def next_id(self) -> int:
        """The id that the next row will get. Ids of removed rows are never given again."""
        return self._manifest.next_id

    @property
    def ids(self) -> Array:
        """The ids of all rows, ascending."""
        with self._locked():
            return np.sort(self._global_ids(self._group.call("ids", self._manifest)))

    @property
    def devices(self) -> list[str]:
        """Each shard's device, as its own process names it."""
        with self._locked():
            return self._group.call("place", self._manifest)

    def search(self, queries: Any, k: int = 10, *, where: Any = None) -> tuple[Array, Array]:
        """As `Index.search`. Unless every shard answers, it raises."""
        k = expect_count("k", k, 1)
        matrix, lone = on_host(queries, "queries", self.width)
        with self._locked():
            mask = None if where is None else as_mask(as_filter(where, self.next_id), self.next_id)
            masks = [None if mask is None else mask[shard :: self.shards] for shard in range(self.shards)]
            found = self._group.call("search", self._manifest, matrix, k, each=masks)
        shard_scores, shard_ids = zip(*found, strict=True)
        scores, ids = best_of_each(np.hstack(shard_scores), self._global_ids(shard_ids), k, self.metric)
        return (scores[0], ids[0]) if lone else (scores, ids)

    def add(self, vectors: Any) -> Array:
        """Add rows, all of them or none, and return their ids."""

        def changes(first: int, step: int) -> Iterator[Change]:
            for start in range(0, len(matrix), step):
                with np.errstate(all="ignore"):
                    rows = np.asarray(matrix[start : start + step], np.float32)
                    refuse_faults(faults_of(np.abs(rows).max(1), self.metric == "cosine"), "vectors", start)
                offsets = (np.arange(self.shards) - first - start) % self.shards
                yield Change([np.ascontiguousarray(rows[offset :: self.shards]) for offset in offsets], len(rows))

        matrix, _ = on_host(vectors, "vectors", self.width)
        with self._locked():
            first = self.next_id
            self._commit(changes(first, 4 * rows_at_once(self.width)))
        return np.arange(first, first + len(matrix))

    def remove(self, ids: Any) -> None:
        """Remove rows, all of them or none. The others keep their ids."""
        with self._locked():
            ids = np.unique(as_ids(ids, "ids", self.next_id))
            parts = [ids[ids % self.shards == shard] // self.shards for shard in range(self.shards)]
            present = self._group.call("has", self._manifest, each=parts)
            if (missing := self._global_ids(part[~has] for part, has in zip(parts, present, strict=True))).size:
                raise InvalidArgument(f"id {missing.min()} was already removed")
            self._commit([Change(parts, -len(ids))] if ids.size else [])

    def close(self) -> None:
        """End the actors. Dropping it does the same. In a forked child, neither touches the parent's."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._group.close()
            if self._discard:
                self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ShardedIndex of {len(self):,} × {self.width} by {self.metric} in {self.shards} shards>"

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        if os.getpid() != self._process:
            raise NotInitialized("Ray's connection does not survive a fork; use the spawn start method, and load there")
        return self._lock

    def _global_ids(self, ids: Iterable[Array]) -> Array:
        """Id i is row i // shards of shard i % shards. That keeps the order of ids, which settles ties."""
        return np.hstack([own * self.shards + shard for shard, own in enumerate(ids)])

    def _commit(self, changes: Iterable[Change]) -> None:
        """Until the manifest on disk is replaced, the old one stands, and a shard that went ahead will return to it."""
        manifest, tags = self._manifest, self._manifest.tags
        try:
            for parts, gain in changes:
                tags.add(tag := new_tag())
                before, manifest = manifest, manifest.after(tag, gain)
                self._group.call("change", before, manifest, each=parts)
            if len(manifest.changes) > _MAX_CHANGES or 2 * manifest.changed_rows > manifest.count:
                tags.add(tag := new_tag())
                before, manifest = manifest, attrs.evolve(manifest, base=tag, changes=(), changed_rows=0)
                self._group.call("save", before, manifest)
            # Listed before the check, which a writer that is still at work on any of these files will then fail.
            found = tags_on_disk(self.folder)
            if Manifest.read(self.folder) != self._manifest:
                raise FileFormat(f"another index has changed {self.folder} since this one loaded it; load it again")
        except BaseException:
            manifest.delete(self.folder, tags - self._manifest.tags)
            raise
        manifest.write(self.folder)
        self._manifest = manifest
        manifest.delete(self.folder, found - manifest.tags)  # also what a writer that was killed left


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
