"""Paths as people write them, and writing a file whole or not at all."""

import contextlib
import os
import platform
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpucore.core.errors import Error, FileFormat, InvalidArgument

if sys.platform != "win32":
    import fcntl

DRAFT = ".gpucore-{}.part"  # a file that is being written; its writer holds a lock on it
_DRAFT_NAME = re.compile(r"\.gpucore-(?:(?P<host>[0-9a-f]{8})-)?[0-9a-f]+\.part")
_HOST = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_FOREIGN_IDLE = 3600  # seconds; some network file systems do not show one machine's locks to another
_WINDOWS_IDLE = 10  # seconds; there a draft must be closed before it is renamed
_WINDOWS_PATIENCE = 2  # seconds


def as_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which a shell does not do in `--output=~/file`."""
    if not isinstance(name, str | os.PathLike):
        raise InvalidArgument(f"a file is named by a path or a string, not by {type(name).__name__}")
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete. After any failure, `path` is as it was."""
    target = Path(os.path.realpath(as_path(path)))
    try:
        if target.exists() and not target.is_file():
            raise FileFormat(f"{path} cannot be written: it is not a regular file")
        clear_drafts(target.parent)
        with _new_draft(target.parent) as (draft, file):
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()
                _replace_when_closed(draft, target)
            else:
                draft.replace(target)
    except Error:
        raise
    except OSError as error:
        raise FileFormat(f"{path} cannot be written: {error.strerror or error}") from error


def _replace_when_closed(draft: Path, target: Path) -> None:
    """Windows replaces no file that is open, as one may be for a moment in a reader or a virus scanner."""
    deadline = time.monotonic() + _WINDOWS_PATIENCE
    while True:
        try:
            draft.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() > deadline:
                raise OSError("it is read-only, or this or another program has it open") from error
            time.sleep(0.02)


def clear_drafts(folder: Path) -> None:
    """Delete what killed writers left in `folder`, and nothing that is still being written."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):  # noqa: PTH208 (a Path for each entry is slow in a large folder)
            if match := _DRAFT_NAME.fullmatch(name):
                with contextlib.suppress(OSError):
                    _delete_if_abandoned(folder / name, foreign=match["host"] not in (None, _HOST))


def _delete_if_abandoned(draft: Path, foreign: bool) -> None:
    idle = time.time() - draft.stat().st_mtime
    if not draft.is_file() or (foreign and idle < _FOREIGN_IDLE):
        return
    if sys.platform == "win32":
        if idle > _WINDOWS_IDLE:
            draft.unlink()  # which fails while the file is open
    else:
        with draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # which fails while its writer lives
            draft.unlink()


@contextlib.contextmanager
def _new_draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        draft = folder / DRAFT.format(f"{_HOST}-{os.urandom(8).hex()}")
        try:
            with draft.open("xb") as file:
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):  # where there are no locks, nothing is cleared either
                        fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # or another writer cleared it just before it was locked
                    yield draft, file
                    return
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
