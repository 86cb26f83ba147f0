"""NVIDIA's driver and its cards, or in plain words why there are none. The driver is never loaded here."""

import os
import sys
from pathlib import Path
from typing import Self

import attrs

from gpucore.plugin import Unavailable, ask_driver
from gpucore_cuda import list_cards
from gpucore_cuda.list_cards import LIBRARY

UPDATE = "install the current driver from https://www.nvidia.com/drivers"
_STUB_LIBRARY, _NO_DEVICE, _DRIVER_MISMATCH = 34, 100, 803  # CUresult, from cuda.h


@attrs.frozen
class Card:
    index: int
    name: str
    level: tuple[int, int]
    memory: int
    multiprocessors: int
    integrated: bool
    managed_memory: bool
    prohibited: bool
    partitionable: bool  # with MIG
    bus: str


@attrs.frozen
class Driver:
    release: str  # such as "580.65.06", or empty without NVML
    cuda: tuple[int, int]  # the newest CUDA that it runs
    cards: list[Card]

    @classmethod
    def ask(cls) -> Self:
        """Raises Unavailable if there is no card to list."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
        if not visible or visible.startswith("-"):
            raise Unavailable("hidden by CUDA_VISIBLE_DEVICES", "unset CUDA_VISIBLE_DEVICES")
        if not _may_be_installed():
            raise _no_driver()
        report = ask_driver("cuda", Path(list_cards.__file__))
        if "failure" in report:
            raise _in_plain_words(*report["failure"])
        return cls(report["release"], report["cuda"], [Card(**card) for card in report["cards"]])

    def __str__(self) -> str:
        cuda = "up to CUDA {}.{}".format(*self.cuda)
        return f"{self.release} ({cuda})" if self.release else cuda


def _in_plain_words(status: int | None, text: str) -> Unavailable:
    if status is None and text.startswith(LIBRARY) and "No such file" in text:
        return _no_driver()
    if status is None:
        return Unavailable(f"the NVIDIA driver does not load: {text}", UPDATE, faulty=True)
    if status == _NO_DEVICE and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return Unavailable(f"CUDA_VISIBLE_DEVICES={visible!r} matches no card", "unset CUDA_VISIBLE_DEVICES")
    if status == _NO_DEVICE:
        return Unavailable("the NVIDIA driver finds no card")
    if status == _STUB_LIBRARY:
        fix = "take the toolkit's stubs folder off LD_LIBRARY_PATH"
        return Unavailable("no NVIDIA driver, only a toolkit's stub of one", fix, faulty=_has_nvidia_card())
    if status == _DRIVER_MISMATCH:
        return Unavailable("the NVIDIA driver's library and kernel module differ in version", "reboot", faulty=True)
    fix = f"check that nvidia-smi works; reboot, or {UPDATE}"
    return Unavailable(f"the NVIDIA driver failed in {text}", fix, faulty=True)


def _no_driver() -> Unavailable:
    if _has_nvidia_card():
        fix = f"{UPDATE}; start a container with --gpus all"
        return Unavailable("no NVIDIA driver, though there is an NVIDIA card", fix, faulty=True)
    return Unavailable("no NVIDIA driver")


def _may_be_installed() -> bool:
    """False if there is surely no driver."""
    if sys.platform != "linux":
        return sys.platform == "win32" and Path(os.environ.get("SYSTEMROOT", ""), "System32", LIBRARY).exists()
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    signs = ["/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg", *(f"{folder}/{LIBRARY}" for folder in folders)]
    index = Path("/etc/ld.so.cache")
    return any(map(os.path.exists, signs)) or (index.exists() and LIBRARY.encode() in index.read_bytes())


def _has_nvidia_card() -> bool:
    return any(
        (slot / "vendor").read_text().strip() == "0x10de" and (slot / "class").read_text().startswith("0x03")
        for slot in Path("/sys/bus/pci/devices").glob("*")
    )
