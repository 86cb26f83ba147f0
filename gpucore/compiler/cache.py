"""Binaries on disk. Entries are written whole and checked when read, so processes share the folder with no lock."""

import contextlib
import hashlib
import os
import sys
from functools import cache
from pathlib import Path

import gpucore_kernels
from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.core.files import DRAFT, as_path, replacing
from gpucore.core.locking import postponing_forks
from gpucore.core.units import parse_size

DEFAULT_SIZE = "512MiB"
_DIGEST = hashlib.sha256().digest_size
_explained = False


def cache_dir() -> Path:
    """Where gpucore keeps what it can rebuild."""
    if chosen := os.environ.get("GPUCORE_CACHE_DIR"):
        return as_path(chosen)
    with postponing_forks():
        import platformdirs

    return platformdirs.user_cache_path("gpucore")


def fingerprint(*parts: str) -> str:
    """A key for `fetch` and `store`, from all that shapes the entry."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@cache
def own_version() -> str:
    """Changes with the front end, the printers and the library, which shape binaries as much as a compiler does."""
    kernels = Path(gpucore_kernels.__file__).parent
    files = [*Path(__file__).parent.rglob("*.py"), *(kernels / "library").rglob("*.cuh"), kernels / "common.cuh"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def note_miss(what: str, target: str) -> None:
    """Log that `what` is about to be compiled, and on a terminal explain the wait, once."""
    with postponing_forks():
        import logging

    global _explained
    logger = logging.getLogger("gpucore")
    logger.info("compiling %s for %s", what, target)
    if not _explained and logger.level <= logging.INFO and os.isatty(2):
        _explained = True
        print("Compiling kernels for gpucore. They are cached, so later runs start sooner.", file=sys.stderr)


def fetch(key: str) -> bytes | None:
    """What was stored under `key`, or None if that is absent, damaged or another user's."""
    _limit()  # a bad one is refused now, and not at some later miss
    path = cache_dir() / "kernels" / key
    try:
        with path.open("rb") as file:
            if not _trusted(os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    binary = entry[_DIGEST:]
    if entry[:_DIGEST] != _checksum(key, binary):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return binary


def store(key: str, binary: bytes, prune: bool = True) -> None:
    """Keep `binary` if the disk allows: a cache that cannot be written only costs time."""
    folder = cache_dir() / "kernels"
    limit = _limit()
    with contextlib.suppress(OSError, FileFormat):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _trusted(folder.stat()):
            return
        with replacing(folder / key) as file:
            file.write(_checksum(key, binary) + binary)
        if prune:
            _prune(folder, limit)


def _trusted(status: os.stat_result) -> bool:
    """Entries are code that this process runs, and anyone can make a checksum, so another user's do not count."""
    return sys.platform == "win32" or status.st_uid in (0, os.geteuid())


def _limit() -> int:
    try:
        return parse_size(os.environ.get("GPUCORE_CACHE_SIZE") or DEFAULT_SIZE)
    except InvalidArgument as error:
        raise InvalidArgument(f"GPUCORE_CACHE_SIZE: {error.message}") from None


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def _prune(folder: Path, limit: int) -> None:
    # Only names that we made: the user may have pointed the cache at a folder with files of their own.
    patterns = "[0-9a-f]" * 2 * _DIGEST, DRAFT.format("*")
    entries = [(path.stat(), path) for pattern in patterns for path in folder.glob(pattern)]
    excess = sum(status.st_size for status, _ in entries) - limit
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size
