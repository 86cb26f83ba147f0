"""Paths as people write them, and writing a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpucore.core.errors import Error, FileFormat, InvalidArgument

DRAFT = ".gpucore-{}.part"  # what a process that is killed while it writes leaves behind


def as_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which a shell does not do in `--output=~/file`."""
    if not isinstance(name, str | os.PathLike):
        raise InvalidArgument(f"a file is named by a path or a string, not by {type(name).__name__}")
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete. After any failure, `path` is as it was."""
    target = Path(os.path.realpath(as_path(path)))
    draft = target.parent / DRAFT.format(os.urandom(8).hex())
    try:
        if target.exists() and not target.is_file():
            raise FileFormat(f"{path} cannot be written: it is not a regular file")
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except Error:
        raise
    except OSError as error:
        raise FileFormat(f"{path} cannot be written: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
