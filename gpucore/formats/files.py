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

PathLike: TypeAlias = str | os.PathLike[str]

_REPO = r"\w[\w.-]*/\w[\w.-]*"
_LFS_POINTER = b"version https://git-lfs"


def require(module: str, extra: str = "models") -> ModuleType:
    """Import a library of one of our extras, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FeatureNotSupported(
            f"this needs the package {error.name}, which comes with gpucore's `{extra}` extra; "
            f"in gpucore's source folder, run: pip install '.[{extra}]'"
        ) from error


@attrs.frozen
class Folder:
    """Where a model's files are: a directory, or a hub repository whose files are fetched one by one.

    Hub files that are in the cache, or known there to be absent, cost no request.
    """

    location: Path | str  # a str is a repository, "owner/name"

    @classmethod
    def of(cls, name: PathLike) -> Self:
        """The directory `name`; failing that, if it is a string like "owner/name", that repository."""
        path = as_path(name)
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on some bad names)
            return cls(path)
        if isinstance(name, str) and re.fullmatch(_REPO, name) and not os.path.lexists(path):
            return cls(name)
        raise FileFormat(f'{name} is neither a folder nor a hub name such as "owner/model"')

    def find(self, name: str) -> Path | None:
        """The file `name`, relative to this folder, or None if there is none."""
        if Path(name).anchor or ".." in Path(name).parts:
            raise FileFormat(f"{self} names the file {name!r}, which lies outside it")
        if isinstance(self.location, str):
            return _hub_file(self.location, name)
        return self.location / name if os.path.lexists(self.location / name) else None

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


def _hub_file(repo: str, name: str) -> Path | None:
    # The cache's layout is documented. Looking there ourselves saves importing an HTTP client at every start.
    cache = Path(require("huggingface_hub.constants").HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    main = cache / "refs" / "main"
    commit = main.read_text().strip() if main.is_file() else ""
    snapshot, absent = cache / "snapshots" / commit, cache / ".no_exist" / commit / name
    if commit and (snapshot / name).is_file():
        return snapshot / name
    if commit and absent.is_file():
        return None

    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(repo, name))
    except Exception as error:  # the HTTP client, and so its errors, differ between versions of the library
        # A mirror's plain 404 comes wrapped as a failure to connect.
        reply = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(reply, "response", None), "status_code", None)
        if status == 404 and not isinstance(reply, errors.RepositoryNotFoundError):
            if commit:  # the library notes this for the hub itself, but not for a mirror
                with contextlib.suppress(OSError):
                    absent.parent.mkdir(parents=True, exist_ok=True)
                    absent.touch()
            return None
        if commit and (snapshot / ".gitattributes").is_file() and isinstance(error, errors.LocalEntryNotFoundError):
            return None  # offline, with the whole repository in the cache: nothing else fetches that file
        raise FileFormat(f"{repo} is not on disk, and fetching its {name} from the hub failed: {error}") from error
