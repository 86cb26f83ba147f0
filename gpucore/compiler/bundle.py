"""Binaries built ahead of time: a zip file with one member for each program and target."""

import os
from collections.abc import Mapping
from functools import cache
from typing import BinaryIO

from gpucore.core.errors import FileFormat
from gpucore.core.files import as_path
from gpucore.core.toolchain import Toolchain

_FORMAT = b"gpucore bundle 1"
_binaries: dict[str, bytes] = {}  # by "program key/target"


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Take kernels from a file that `gpucore compile` wrote, instead of compiling them."""
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(as_path(path)) as archive:
            if archive.comment != _FORMAT:
                raise zipfile.BadZipFile("it is of another kind, or from a later gpucore")
            _binaries.update({name: archive.read(name) for name in archive.namelist()})
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise FileFormat(f"cannot read the kernel bundle {path}: {error}; make it with `gpucore compile`") from error


def write_bundle(file: BinaryIO, binaries: Mapping[tuple[str, str], bytes]) -> None:
    import zipfile

    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = _FORMAT
        for (key, target), binary in sorted(binaries.items()):
            archive.writestr(f"{key}/{target}", binary)


def find(key: str, toolchain: Toolchain) -> bytes | None:
    _load_named(os.environ.get("GPUCORE_BUNDLE", ""))
    names = (f"{key}/{target}" for target in (toolchain.target, *toolchain.compatible))
    return next((_binaries[name] for name in names if name in _binaries), None)


@cache
def _load_named(paths: str) -> None:
    for path in filter(None, paths.split(os.pathsep)):
        load_bundle(path)
