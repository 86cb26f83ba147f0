"""For drivers that fail where they cannot write a cache under the user's home."""

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tempfile


@contextlib.contextmanager
def writable_cache(variable: str, default: str) -> Iterator[None]:
    """If the folder that `variable` names, or else `default`, cannot be written, name a temporary one meanwhile."""
    before = os.environ.get(variable)
    if _can_write(before or default):
        yield
        return
    os.environ[variable] = _temporary_cache().name
    try:
        yield
    finally:
        del os.environ[variable]
        os.environ.update({} if before is None else {variable: before})


def remove_temporary_cache() -> None:
    """For a process that will skip the interpreter's own clean-up."""
    if _temporary_cache.cache_info().currsize:
        _temporary_cache().cleanup()


@functools.cache
def _temporary_cache() -> "tempfile.TemporaryDirectory[str]":
    """It lasts as long as the process, since a driver reads its variable once and keeps the place."""
    import tempfile

    folder = tempfile.TemporaryDirectory(prefix="gpucore-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return folder


def _can_write(folder: str) -> bool:
    try:
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # the latter for a user who has no home at all
        return False
    return os.access(path, os.W_OK)
