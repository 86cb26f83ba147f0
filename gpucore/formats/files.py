"""Finding and opening model files, on disk or on the Hugging Face hub, and naming what is wrong with them."""

import contextlib
import importlib
import json
import mmap
import os
import re
import sys
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FeatureNotSupported, FileFormat
from gpucore.core.files import as_path
from gpucore.core.locking import postponing_forks

PathLike: TypeAlias = str | os.PathLike[str]

_REPO = r"\w[\w.-]*/\w[\w.-]*"
_LFS_POINTER = b"version https://git-lfs"


def require(module: str, extra: str = "models") -> ModuleType:
    """Import a library of one of our extras, or say how to get it."""
    try:
        with postponing_forks():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FeatureNotSupported(
            f"this needs the package {error.name}, which comes with gpucore's `{extra}` extra; "
            f"in gpucore's source folder, run: pip install '.[{extra}]'"
        ) from error


@attrs.frozen
class Folder:
    """Where a model's files are: a directory, or a hub repository whose files are fetched one by one.

    Hub files all come from one commit. Those that are in the cache, or known there to be absent, cost no request.
    """

    location: Path | str  # a str is a repository, "owner/name"
    _snapshot: "_Snapshot | None" = attrs.field(init=False, eq=False, repr=False)

    @_snapshot.default
    def _unopened(self) -> "_Snapshot | None":
        return _Snapshot(self.location) if isinstance(self.location, str) else None

    @classmethod
    def of(cls, name: PathLike) -> Self:
        """The directory `name`; failing that, if it is a string like "owner/name", that repository."""
        path = as_path(name)
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on some bad names)
            return cls(path)
        if isinstance(name, str) and re.fullmatch(_REPO, name) and not os.path.lexists(path):
            return cls(name)
        raise FileFormat(f'{name} is neither a folder nor a hub name such as "owner/model"')

    def find(self, name: str, *, rare: bool = False) -> Path | None:
        """The file `name`, relative to this folder, or None if there is none.

        A `rare` file is one that a cached model loads without while the hub is out of reach.
        """
        if Path(name).anchor or ".." in Path(name).parts:
            raise FileFormat(f"{self} names the file {name!r}, which lies outside it")
        if self._snapshot:
            return self._snapshot.find(name, rare)
        path = Path(self.location, name)
        return path if os.path.lexists(path) else None

    def file(self, name: str) -> Path:
        """The file `name`, which must exist."""
        if path := self.find(name):
            return path
        raise FileFormat(f"{name} is missing from {self}")

    def __str__(self) -> str:
        return f"the hub repository {self.location}" if isinstance(self.location, str) else str(self.location)


def locate(name: PathLike) -> tuple[Folder, str]:
    """The folder and file name in a path, or in a hub name, "owner/repository:file". A file on disk wins."""
    path = as_path(name)
    if os.path.lexists(path):
        return Folder(path.parent), path.name
    if isinstance(name, str) and (hub := re.fullmatch(f"({_REPO}):(.+)", name)):
        return Folder(hub[1]), hub[2]
    raise FileFormat(f'{name} does not exist; give the path of a file, or a hub name such as "owner/repository:file"')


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
            while done < out.size and (count := os.preadv(self.descriptor, [out.data[done:]], start + done)):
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


class _Snapshot:
    """One commit of a hub repository: the cached one if that has the first file asked for, else the newest."""

    def __init__(self, repo: str) -> None:
        self._repo, self._commit = repo, ""
        self._witness = ""  # a file that the commit has, until the hub has shown that it still serves that commit
        self._unreachable = False

    @property
    def _cache(self) -> Path:
        # The cache's layout is documented. Looking there ourselves saves importing an HTTP client at every start.
        return Path(require("huggingface_hub.constants").HF_HUB_CACHE, f"models--{self._repo.replace('/', '--')}")

    def find(self, name: str, rare: bool) -> Path | None:
        if commit := self._commit or self._cached_main():
            if (path := self._cache / "snapshots" / commit / name).is_file():
                if not self._commit:
                    self._commit, self._witness = commit, name
                return path
            if (self._cache / ".no_exist" / commit / name).is_file():
                self._commit = commit
                return None
        if rare and self._unreachable:
            return None
        try:
            return self._fetch(name, rare)
        except FileFormat:
            if not (rare and self._witness):
                raise
            self._unreachable = True
            return None

    def _cached_main(self) -> str:
        main = self._cache / "refs" / "main"
        return main.read_text().strip() if main.is_file() else ""

    def _fetch(self, name: str, rare: bool) -> Path | None:
        hub = require("huggingface_hub")
        try:
            if rare:
                self._ask(name)
            path = Path(hub.hf_hub_download(self._repo, name, revision=self._commit or None))
        except Exception as error:  # the HTTP client, and so its errors, differ between versions of the library
            self._check_absent(name, error)
            return None
        commit = path.parents[len(Path(name).parts) - 1].name
        if self._commit not in ("", commit):
            raise self._outdated()
        self._commit, self._witness = commit, ""
        return path

    def _ask(self, name: str) -> None:
        """Raise unless the hub has the file. Unlike a download, this fails at once without a network."""
        hub = require("huggingface_hub")
        hub.get_hf_file_metadata(hub.hf_hub_url(self._repo, name, revision=self._commit or None))

    def _check_absent(self, name: str, error: Exception) -> None:
        """Raise, unless the failure to fetch a file means that there is none."""
        errors = require("huggingface_hub.errors")
        # A mirror's plain 404 comes wrapped as a failure to connect.
        reply = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(reply, "response", None), "status_code", None)
        if isinstance(reply, errors.RevisionNotFoundError) and self._commit:
            raise self._outdated() from error
        if status == 404 and not isinstance(reply, errors.RepositoryNotFoundError):
            self._note_absent(name)
            return
        commit = self._commit or self._cached_main()
        # Nothing but a download of the whole repository fetches .gitattributes.
        whole = commit and (self._cache / "snapshots" / commit / ".gitattributes").is_file()
        if whole and isinstance(error, errors.LocalEntryNotFoundError):
            self._commit, self._unreachable = commit, True
            return
        failed = f"{self._repo} is not on disk, and fetching its {name} from the hub failed"
        raise FileFormat(f"{failed}: {error}") from error

    def _note_absent(self, name: str) -> None:
        """The library does this for the hub itself, but not for a mirror."""
        if self._witness:  # a mirror answers 404 too for a commit that it no longer has
            try:
                self._ask(self._witness)
            except Exception as error:
                raise self._outdated() from error
            self._witness = ""
        if commit := self._commit or self._cached_main():
            with contextlib.suppress(OSError):
                (note := self._cache / ".no_exist" / commit / name).parent.mkdir(parents=True, exist_ok=True)
                note.touch()

    def _outdated(self) -> FileFormat:
        return FileFormat(
            f"only part of {self._repo} is in the cache, from commit {self._commit}, which the hub no longer serves; "
            f"delete {self._cache} to fetch the newest"
        )
