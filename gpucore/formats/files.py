"""Finding and opening model files, on disk or on the Hugging Face hub, and naming what is wrong with them."""

import json
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.core.files import as_path
from gpucore.formats import hub_names
from gpucore.formats.hub import Snapshot

PathLike: TypeAlias = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_MAX_READ = 1 << 30  # bytes; macOS refuses a read of 2 GiB


@attrs.frozen
class Folder:
    """Where a model's files are: a directory, or a hub repository whose files are fetched one by one.

    Hub files all come from one commit. Those that are in the cache, or known there to be absent, cost no request.
    """

    location: Path | str  # a str is a repository, "owner/name"
    revision: str | None = None  # a repository's branch, tag or commit
    snapshot: Snapshot | None = attrs.field(init=False, eq=False, repr=False)

    @snapshot.default
    def _unopened(self) -> Snapshot | None:
        if isinstance(self.location, str):
            return Snapshot(self.location, self.revision)
        if self.revision is not None:
            raise InvalidArgument(f"revision is for hub names, but this model is on disk, in {self.location}")
        return None

    @classmethod
    def of(cls, name: PathLike, revision: str | None = None) -> Self:
        """The directory `name`; failing that, if it is a string like "owner/name", that repository."""
        path = as_path(name)
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on some bad names)
            return cls(path, revision)
        if (hub := hub_names.parse(name, revision)) and not hub.file:
            return cls(hub.repo, hub.revision)
        raise FileFormat(f'{name} is neither a folder nor a hub name such as "owner/model"')

    def find(self, name: str, *, rare: bool = False) -> Path | None:
        """The file `name`, relative to this folder, or None if there is none.

        A `rare` file is one that a cached model loads without while the hub is out of reach.
        """
        if Path(name).anchor or ".." in Path(name).parts:
            raise FileFormat(f"{self} names the file {name!r}, which lies outside it")
        if self.snapshot:
            return self.snapshot.find(name, rare)
        path = Path(self.location, name)
        return path if os.path.lexists(path) else None

    def file(self, name: str) -> Path:
        """The file `name`, which must exist."""
        if path := self.find(name):
            return path
        raise FileFormat(f"{name} is missing from {self}")

    def __str__(self) -> str:
        if not self.snapshot:
            return str(self.location)
        return f"the hub repository {self.location}" + (f" at {self.revision}" if self.revision else "")


def names_folder(name: PathLike) -> bool:
    """Whether `name` is a directory or a whole repository, rather than one file."""
    if os.path.lexists(path := as_path(name)):
        return path.is_dir()
    return (hub := hub_names.parse(name)) is not None and not hub.file


def locate(name: PathLike, revision: str | None = None) -> tuple[Folder, str]:
    """The folder and file name in a path, or in a hub name, "owner/repository:file". A file on disk wins."""
    path = as_path(name)
    if os.path.lexists(path):
        return Folder(path.parent, revision), path.name
    if (hub := hub_names.parse(name, revision)) and hub.file:
        return Folder(hub.repo, hub.revision), hub.file
    raise FileFormat(
        f'{name} does not exist; give a path, or a hub name: "owner/repository" or "owner/repository:file"'
    )


class MappedFile(mmap.mmap):
    """It stays the file that was opened, even if another takes its path."""

    path: Path
    descriptor: int

    def read_into(self, start: int, out: Array) -> None:
        """Fill the uint8 array `out` with the bytes from `start` on. Safe across threads.

        Reading is quicker than faulting the map in, and survives a file that has been cut short meanwhile.
        """
        if sys.platform == "win32":  # which has no such read, and never cuts a mapped file
            return np.copyto(out, np.frombuffer(self, np.uint8, out.size, start))
        done = 0
        try:
            while done < out.size and (
                count := os.preadv(self.descriptor, [out.data[done:][:_MAX_READ]], start + done)
            ):
                done += count
        except OSError as error:
            raise FileFormat(f"{self.path} cannot be read: {error.strerror}") from error
        return check_size(self.path, start + out.size, start + done)


def map_file(path: Path) -> MappedFile:
    """The whole of a file, read-only. It is unmapped when the last view of it is dropped."""
    try:
        if path.exists() and not path.is_file():
            raise FileFormat(f"{path} is not a file; name the model's file itself")
        if not path.stat().st_size:
            raise FileFormat(f"{path} is empty; download it again")
        with path.open("rb") as file:
            data = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
            data.path, data.descriptor = path, os.dup(file.fileno())
            weakref.finalize(data, os.close, data.descriptor).atexit = False
    except OSError as error:
        raise FileFormat(f"{path} cannot be read: {error.strerror}") from error
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise FileFormat(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    return data


def check_size(path: Path, expected: int, actual: int) -> None:
    """Raise if a file of `actual` bytes is too short for the `expected` bytes that its header describes."""
    if actual < expected:
        raise FileFormat(f"{path} is cut off: expected {expected:,} bytes, found {actual:,}; download it again")


def read_json(path: Path) -> Any:
    """The value in a JSON file."""
    try:
        return json.loads(map_file(path)[:])
    except FileFormat:
        raise
    except (ValueError, RecursionError) as error:
        raise FileFormat(f"{path} is not valid JSON: {error}") from error
