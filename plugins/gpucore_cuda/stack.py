"""The software between gpucore and the driver, and whether its parts fit each other and each card."""

import contextlib
import ctypes
import re
from importlib import metadata
from typing import Self, TypeAlias

import attrs

from gpucore_cuda.driver import UPDATE

Version: TypeAlias = tuple[int, int]
Problem: TypeAlias = tuple[str, str]  # the reason and the fix

OLDEST_DRIVER = {12: 525, 13: 580}
OLDEST_CARD = {12: (5, 0), 13: (7, 5)}
# The first CUDA to compile for each of the newer compute capabilities.
FIRST_CUDA = {(10, 0): (12, 8), (10, 3): (12, 9), (11, 0): (13, 0), (12, 0): (12, 8), (12, 1): (12, 9)}


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def suitable_major(driver: Version, levels: list[Version]) -> int:
    """The major version of CUDA that serves this driver and the most cards."""
    return 13 if driver >= (13, 0) and all(level >= OLDEST_CARD[13] for level in levels) else 12


def driver_misfit(cuda: Version, driver: Version) -> str:
    if cuda[0] not in OLDEST_DRIVER:
        return f"CUDA {dotted(cuda)} is not supported, only 12 and 13"
    if cuda[0] > driver[0]:
        return f"CUDA {cuda[0]} needs driver {OLDEST_DRIVER[cuda[0]]}, and this one stops at CUDA {dotted(driver)}"
    return ""


def card_misfit(cuda: Version, level: Version) -> str:
    if level < (oldest := OLDEST_CARD.get(cuda[0], (0, 0))):
        return f"compute capability {dotted(level)} is too old for CUDA {cuda[0]}, which starts at {dotted(oldest)}"
    if cuda < (first := FIRST_CUDA.get(level, (0, 0))):
        return f"compute capability {dotted(level)} needs CUDA {dotted(first)}, and this is {dotted(cuda)}"
    return ""


@attrs.frozen
class Stack:
    cupy: dict[str, str]  # the version of each CuPy distribution
    bindings: str  # the version of cuda-bindings
    nvrtc: Version | None
    nvrtc_path: str

    @classmethod
    def find(cls) -> Self:
        """Loads NVRTC as CuPy will, but not CuPy."""
        names = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
        cupy = {name: version for name in names if (version := _installed(name))}
        return cls(cupy, _installed("cuda-bindings"), *_load_nvrtc())

    @property
    def built_for(self) -> int | None:
        """The major version of CUDA that CuPy needs. None for conda's and source builds, whose name does not say."""
        return int(match[1]) if (match := re.search(r"cuda(\d+)x", " ".join(self.cupy))) else None

    def problem(self, driver: Version, level: Version, major: int) -> Problem | None:
        """What stops a card of `level` from working, with a fix that installs CUDA `major`."""
        if driver < (12, 0):
            return f"the NVIDIA driver stops at CUDA {dotted(driver)}, and CUDA 12 needs driver 525", UPDATE
        if level < OLDEST_CARD[12]:
            return card_misfit((12, 0), level), "use the card through OpenCL: GPUCORE_BACKEND=opencl"
        reason = self._misfit(driver, level)
        return (reason, self._repair(major)) if reason else None

    def _misfit(self, driver: Version, level: Version) -> str:
        if not self.cupy:
            return "CuPy is not installed"
        if len(self.cupy) > 1:
            return f"{' and '.join(self.cupy)} are installed together, and overwrite each other"
        [(wheel, version)] = self.cupy.items()
        built_for = self.built_for
        if _major(version) < 13:
            return f"{wheel} {version} is too old"
        if built_for and (misfit := driver_misfit((built_for, 0), driver)):
            return f"{wheel} is installed, but {misfit}"
        if self.nvrtc is None:
            return "NVRTC, the CUDA compiler library, is missing"
        if built_for and built_for != self.nvrtc[0]:
            return f"{wheel} needs CUDA {built_for}, but the NVRTC found is {dotted(self.nvrtc)} ({self.nvrtc_path})"
        if not self.bindings:
            return "cuda-bindings is not installed"
        if misfit := driver_misfit((_major(self.bindings), 0), driver):
            return f"cuda-bindings {self.bindings} is installed, but {misfit}"
        return driver_misfit(self.nvrtc, driver) or card_misfit(self.nvrtc, level)

    def _repair(self, major: int) -> str:
        wheel = f"cupy-cuda{major}x"
        stale = [] if list(self.cupy) == [wheel] else list(self.cupy)
        if self.nvrtc and self.nvrtc[0] > major and _installed("nvidia-cuda-nvrtc"):
            stale.append("nvidia-cuda-nvrtc")  # the newest NVRTC wheel is always the one that loads
        packages = f'"{wheel}>=14" "cuda-bindings=={major}.*" "cuda-toolkit[cublas,cudart,nvrtc]=={major}.*"'
        install = f"pip install -U {packages} nvidia-ml-py nvmath-python"
        return f"pip uninstall -y {' '.join(stale)} && {install}" if stale else install


def _installed(distribution: str) -> str:
    """Its version. A leftover folder of the same name may be empty or unreadable."""
    for found in metadata.distributions(name=distribution):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if version := found.version:
                return version
    return ""


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _load_nvrtc() -> tuple[Version | None, str]:
    try:
        from cuda import pathfinder

        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, RuntimeError):
        return None, ""
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return (major.value, minor.value), path
