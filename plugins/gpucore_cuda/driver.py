"""Asks NVIDIA's driver about its cards. Through ctypes, so that it answers whichever wheels are installed."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

import attrs

from gpucore.plugin import Unavailable

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
UPDATE = "install the current driver from https://www.nvidia.com/drivers"

# CUdevice_attribute and CUresult, from cuda.h.
_MULTIPROCESSORS, _INTEGRATED, _COMPUTE_MODE, _MAJOR, _MINOR, _MANAGED_MEMORY = 16, 18, 20, 75, 76, 83
_PROHIBITED = 2
_STUB_LIBRARY, _NO_DEVICE, _DRIVER_MISMATCH = 34, 100, 803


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
    bus: str


def precheck() -> None:
    """Raise Unavailable if there is plainly no card to list. Loads nothing."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if not visible or visible.startswith("-"):
        raise Unavailable("hidden by CUDA_VISIBLE_DEVICES", "unset CUDA_VISIBLE_DEVICES")
    if not _may_be_installed():
        raise _no_driver()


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


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            if LIBRARY in str(error) and "No such file" in str(error):
                raise _no_driver() from error
            raise Unavailable(f"the NVIDIA driver does not load: {error}", UPDATE, faulty=True) from error
        number = self._ask("cuDriverGetVersion")
        self.cuda = (number // 1000, number % 1000 // 10)  # the newest CUDA that it runs

    def cards(self) -> list[Card]:
        self._call("cuInit", 0)
        return [self._card(index) for index in range(self._ask("cuDeviceGetCount"))]

    def _card(self, index: int) -> Card:
        device = self._ask("cuDeviceGet", index)
        name, bus, memory = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32), ctypes.c_size_t()
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDeviceGetPCIBusId", bus, len(bus), device)
        self._call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)

        def attribute(key: int) -> int:
            return self._ask("cuDeviceGetAttribute", key, device)

        return Card(
            index=index,
            name=name.value.decode(),
            level=(attribute(_MAJOR), attribute(_MINOR)),
            memory=memory.value,
            multiprocessors=attribute(_MULTIPROCESSORS),
            integrated=bool(attribute(_INTEGRATED)),
            managed_memory=bool(attribute(_MANAGED_MEMORY)),
            prohibited=attribute(_COMPUTE_MODE) == _PROHIBITED,
            bus=bus.value.decode(),
        )

    def _ask(self, function: str, *arguments: object) -> int:
        answer = ctypes.c_int()
        self._call(function, ctypes.byref(answer), *arguments)
        return answer.value

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status == _NO_DEVICE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            if visible is not None:
                raise Unavailable(f"CUDA_VISIBLE_DEVICES={visible!r} matches no card", "unset CUDA_VISIBLE_DEVICES")
            raise Unavailable("the NVIDIA driver finds no card")
        if status == _STUB_LIBRARY:
            fix = "take the toolkit's stubs folder off LD_LIBRARY_PATH"
            raise Unavailable("no NVIDIA driver, only a toolkit's stub of one", fix, faulty=_has_nvidia_card())
        if status == _DRIVER_MISMATCH:
            raise Unavailable("the NVIDIA driver's library and kernel module differ in version", "reboot", faulty=True)
        if status:
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            reason = f"the NVIDIA driver failed in {function} with {(name.value or b'error').decode()} ({status})"
            raise Unavailable(reason, f"check that nvidia-smi works; reboot, or {UPDATE}", faulty=True)


def management_facts(cards: list[Card]) -> tuple[str, set[int]]:
    """What only NVML knows: the driver's release, and which cards can be partitioned with MIG."""
    try:
        import pynvml
    except ImportError:
        return "", set()
    release, partitionable = "", set()
    with contextlib.suppress(pynvml.NVMLError):  # containers and Jetson boards often have no NVML
        pynvml.nvmlInit()
        release = pynvml.nvmlSystemGetDriverVersion()
    for card in cards:
        with contextlib.suppress(pynvml.NVMLError):  # raised for a card without MIG
            pynvml.nvmlDeviceGetMigMode(pynvml.nvmlDeviceGetHandleByPciBusId(card.bus))
            partitionable.add(card.index)
    return release, partitionable


def _has_nvidia_card() -> bool:
    return any(
        (slot / "vendor").read_text().strip() == "0x10de" and (slot / "class").read_text().startswith("0x03")
        for slot in Path("/sys/bus/pci/devices").glob("*")
    )
