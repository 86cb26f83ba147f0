"""Finds every CUDA toolkit on the machine. cuda-pathfinder gives only the one that loads."""

import os
import re
import site
import sys
from collections.abc import Iterator
from pathlib import Path

import attrs

from gpucore_cuda.stack import Version

STANDARD_FOLDERS = {
    "/usr/local": "cuda*",
    "/opt": "cuda*",
    "/opt/nvidia/hpc_sdk": "*/*/cuda/[0-9]*",
    "/usr/lib": "cuda",
}
LIBRARIES = ("nvrtc", "cudart", "cublas")

_LIBRARY_FOLDERS = (
    *("lib64", "lib", "lib/*-linux-gnu", "targets/*/lib"),  # Linux
    *("bin", "bin/x64", "bin/x86_64", "Library/bin", "Library/bin/x64"),  # Windows
    *(f"{wheel}/{folder}" for wheel in ("cuda_nvrtc", "cuda_runtime", "cublas") for folder in ("lib", "bin")),
)


@attrs.frozen
class Toolkit:
    root: Path
    source: str  # how it was found
    version: Version
    libraries: dict[str, Path]

    @property
    def missing(self) -> list[str]:
        return [name for name in LIBRARIES if name not in self.libraries]

    def holds(self, nvrtc: str) -> bool:
        return "nvrtc" in self.libraries and self.libraries["nvrtc"].resolve() == Path(nvrtc).resolve()

    def settings(self) -> dict[str, str | list[str]]:
        folders = [str(path.parent) for path in self.libraries.values()]
        tools = [str(self.root / "bin")] if (self.root / "bin").is_dir() else []
        windows = any(path.suffix == ".dll" for path in self.libraries.values())
        paths = {"PATH": tools + folders} if windows else {"PATH": tools, "LD_LIBRARY_PATH": folders}
        searched = {name: list(dict.fromkeys(entries)) for name, entries in paths.items() if entries}
        return {"CUDA_PATH": str(self.root), "CUDA_HOME": str(self.root), **searched}


def find_toolkits() -> list[Toolkit]:
    found: dict[Path, Toolkit] = {}
    for source, root in _candidates():
        if os.access(root, os.R_OK | os.X_OK) and (toolkit := _inspect(root, source)):
            # Links and nested roots lead to the same files by several ways.
            identity = next(iter(toolkit.libraries.values()), root).resolve()
            found.setdefault(identity, toolkit)
    return list(found.values())


def _candidates() -> Iterator[tuple[str, Path]]:
    for packages in (*site.getsitepackages(), site.getusersitepackages(), *sys.path):
        wheels = Path(packages, "nvidia")
        yield from (("wheels", root) for root in (*sorted(wheels.glob("cu[0-9]*")), wheels))
    if prefix := os.environ.get("CONDA_PREFIX"):
        yield "conda", Path(prefix)
    for name in ("CUDA_PATH", "CUDA_HOME", *sorted(name for name in os.environ if name.startswith("CUDA_PATH_V"))):
        if root := os.environ.get(name, "").strip('"'):
            yield name, Path(root)
    for folder in (Path(entry.strip('"')) for entry in os.get_exec_path()):
        if any(os.access(folder / nvcc, os.F_OK) for nvcc in ("nvcc", "nvcc.exe")):
            yield "PATH", folder.resolve().parent
    for entry in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield "LD_LIBRARY_PATH", Path(entry).parent
    windows = {os.environ.get("PROGRAMFILES", "C:/Program Files"): "NVIDIA GPU Computing Toolkit/CUDA/v*"}
    for parent, pattern in {**STANDARD_FOLDERS, **windows}.items():
        yield from (("standard folder", root) for root in sorted(Path(parent).glob(pattern), reverse=True))


def _inspect(root: Path, source: str) -> Toolkit | None:
    folders = [folder for pattern in _LIBRARY_FOLDERS for folder in sorted(root.glob(pattern))]

    def files(name: str) -> list[Path]:
        patterns = (f"lib{name}.so.*", f"{name}64_*.dll")
        return [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]

    libraries = {name: paths[0] for name in LIBRARIES if (paths := files(name))}
    version = _version(root, files("nvrtc-builtins") + files("cudart") + files("nvrtc"))
    return Toolkit(root, source, version, libraries) if version else None


def _version(root: Path, libraries: list[Path]) -> Version | None:
    """From file names, or failing those from the runtime's header, so that nothing is loaded."""
    for library in libraries:
        if match := re.search(r"\.so\.(\d+)\.(\d+)|builtins64_(\d+)(\d)\.dll", library.name):
            major, minor = map(int, filter(None, match.groups()))
            return major, minor
    for header in root.glob("include/cuda_runtime_api.h"):
        if found := re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", header.read_bytes()):
            return int(found[1]) // 1000, int(found[1]) % 1000 // 10
    return None
