"""Binaries built ahead of time: a zip file with one member for each program and target."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import BinaryIO

from gpucore.core.errors import FileFormat
from gpucore.core.files import as_path
from gpucore.core.locking import postponing_forks
from gpucore.core.toolchain import Toolchain

_FORMAT_1, _FORMAT = b"gpucore bundle 1", b"gpucore bundle 2"
INTERFACE = "interface"  # stands for the target in the name of a program's interface
_binaries: dict[str, bytes] = {}  # by "program key/target"
_formats: set[bytes] = set()  # of those loaded


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Take kernels from a file that `gpucore compile` wrote, instead of compiling them."""
    with postponing_forks():
        import zipfile
        import zlib

    try:
        with zipfile.ZipFile(as_path(path)) as archive:
            if archive.comment not in (_FORMAT_1, _FORMAT):
                raise zipfile.BadZipFile("it is of another kind, or from a later gpucore")
            _binaries.update({name: archive.read(name) for name in archive.namelist()})
            _formats.add(archive.comment)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise FileFormat(f"cannot read the kernel bundle {path}: {error}; make it with `gpucore compile`") from error


def write_bundle(file: BinaryIO, binaries: Mapping[tuple[str, str], bytes]) -> None:
    with postponing_forks():
        import zipfile

    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = _FORMAT
        for (key, target), binary in sorted(binaries.items()):
            archive.writestr(f"{key}/{target}", binary)


def find(key: str, toolchain: Toolchain) -> bytes | None:
    _load_named(os.environ.get("GPUCORE_BUNDLE", ""))
    names = (f"{key}/{target}" for target in (toolchain.target, *toolchain.compatible))
    return next((_binaries[name] for name in names if name in _binaries), None)


def find_interface(key: str) -> bytes | None:
    _load_named(os.environ.get("GPUCORE_BUNDLE", ""))
    return _binaries.get(f"{key}/{INTERFACE}")


def has_format_1() -> bool:
    return _FORMAT_1 in _formats


def header_of_format_1() -> str:
    """The header that portable source was compiled with then, which is part of its key. It must never change."""
    return Path(__file__).with_name("bundle1.template").read_text("utf-8")


@cache
def _load_named(paths: str) -> None:
    for path in filter(None, paths.split(os.pathsep)):
        load_bundle(path)
