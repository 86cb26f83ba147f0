"""The actor that holds one shard."""

import zipfile
from pathlib import Path

import numpy as np

from gpucore.cluster.manifest import FILE, Manifest, base_file, change_file
from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat
from gpucore.core.files import replacing
from gpucore.registry import pick
from gpucore.search import Index


class Shard:
    """An `Index` with ids of its own. Each call names the manifest that it is for.

    A shard in any other state, such as one that Ray has just restarted, loads that one from the folder first. So no
    answer comes from a wrong state, and a call that is run again has the same effect.
    """

    def __init__(self, folder: Path, number: int, device: str | None) -> None:
        self._folder, self._number, self._device = folder, number, device
        self._held: tuple[Manifest, Index] | None = None

    def place(self, manifest: Manifest) -> str:
        if not (self._folder / FILE).exists():
            raise FileFormat(f"shard {self._number} cannot see {self._folder}; give a folder that every machine shares")
        return self._at(manifest).device.id

    def ids(self, manifest: Manifest) -> Array:
        return self._at(manifest).ids

    def has(self, manifest: Manifest, ids: Array) -> Array:
        return np.isin(ids, self.ids(manifest))

    def search(self, manifest: Manifest, queries: Array, k: int, where: Array | None) -> tuple[Array, Array]:
        return self._at(manifest).search(queries, k, where=where)

    def change(self, manifest: Manifest, after: Manifest, change: Array) -> None:
        index, self._held = self._at(manifest), None
        _apply(index, change)
        with replacing(change_file(self._folder, self._number, after.changes[-1])) as file:
            np.savez(file, change=change)  # which has a checksum
        self._held = after, index

    def save(self, manifest: Manifest, after: Manifest) -> None:
        index = self._at(manifest)
        index.save(base_file(self._folder, self._number, after.base))
        self._held = after, index

    def _at(self, manifest: Manifest) -> Index:
        if self._held is None or self._held[0] != manifest:
            self._held = None  # its memory is needed
            self._held = manifest, self._load(manifest)
        return self._held[1]

    def _load(self, manifest: Manifest) -> Index:
        device = pick(self._device)  # among the GPUs that Ray lets this process see
        if manifest.base:
            index = Index.load(base_file(self._folder, self._number, manifest.base), device)
        else:
            index = Index(np.empty((0, manifest.width), np.float32), manifest.metric, device)
        for tag in manifest.changes:
            _apply(index, _read_change(change_file(self._folder, self._number, tag)))
        found = index.next_id, index.width, index.metric
        if found != (len(range(self._number, manifest.next_id, manifest.shards)), manifest.width, manifest.metric):
            raise FileFormat(f"the files of shard {self._number} do not match {self._folder / FILE}")
        return index


def _apply(index: Index, change: Array) -> None:
    """A change is rows to add, or ids to remove."""
    if change.ndim == 2:
        index.add(change)
    else:
        index.remove(change)


def _read_change(path: Path) -> Array:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return np.asarray(arrays["change"])
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise FileFormat(f"{path} is missing or damaged: {error}") from error
