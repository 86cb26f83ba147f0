"""Asks NVIDIA's driver about its cards, in a child process.

Every program waits for this, so it imports neither gpucore nor NumPy. Through ctypes, it answers with no CUDA wheels.
"""

import contextlib
import ctypes
import sys
import threading
from typing import Any

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# CUdevice_attribute, from cuda.h.
_MULTIPROCESSORS, _INTEGRATED, _COMPUTE_MODE, _MAJOR, _MINOR, _MANAGED_MEMORY = 16, 18, 20, 75, 76, 83
_PROHIBITED = 2


class _Failure(Exception):
    """Its arguments are the status, None if the library did not load, and a description."""


def report() -> dict[str, Any]:
    """The fields of a `driver.Driver`, or a "failure"."""
    nvml = _Nvml()
    nvml.start()
    try:
        cuda = _Cuda()
        version = cuda.ask("cuDriverGetVersion")
        cuda.call("cuInit", 0)
        cards = [cuda.card(index) for index in range(cuda.ask("cuDeviceGetCount"))]
    except _Failure as failure:
        return {"failure": failure.args}
    nvml.join()
    cards = [card | {"partitionable": nvml.has_mig(card["bus"])} for card in cards]
    return {"release": nvml.release, "cuda": (version // 1000, version % 1000 // 10), "cards": cards}


class _Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise _Failure(None, str(error)) from error

    def card(self, index: int) -> dict[str, Any]:
        device = self.ask("cuDeviceGet", index)
        name, bus, memory = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32), ctypes.c_size_t()
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDeviceGetPCIBusId", bus, len(bus), device)
        self.call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)

        def attribute(key: int) -> int:
            return self.ask("cuDeviceGetAttribute", key, device)

        return {
            "index": index,
            "name": name.value.decode(),
            "level": (attribute(_MAJOR), attribute(_MINOR)),
            "memory": memory.value,
            "multiprocessors": attribute(_MULTIPROCESSORS),
            "integrated": bool(attribute(_INTEGRATED)),
            "managed_memory": bool(attribute(_MANAGED_MEMORY)),
            "prohibited": attribute(_COMPUTE_MODE) == _PROHIBITED,
            "bus": bus.value.decode(),
        }

    def ask(self, function: str, *arguments: object) -> int:
        answer = ctypes.c_int()
        self.call(function, ctypes.byref(answer), *arguments)
        return answer.value

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            raise _Failure(status, f"{function} with {(name.value or b'error').decode()} ({status})")


class _Nvml(threading.Thread):
    """What only NVML knows. It takes as long to start as CUDA does, so the two start side by side."""

    release = ""

    def run(self) -> None:
        try:
            import pynvml
        except ImportError:
            return
        with contextlib.suppress(pynvml.NVMLError):  # some containers and boards have none
            pynvml.nvmlInit()
            self.release = pynvml.nvmlSystemGetDriverVersion()

    def has_mig(self, bus: str) -> bool:
        if self.release:
            import pynvml

            with contextlib.suppress(pynvml.NVMLError):  # raised for a card without it
                pynvml.nvmlDeviceGetMigMode(pynvml.nvmlDeviceGetHandleByPciBusId(bus))
                return True
        return False
