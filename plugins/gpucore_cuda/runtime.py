"""CuPy and the driver bindings, and what their errors mean."""

import contextlib
import ctypes
from typing import Any

from cuda.bindings import driver as cu

from gpucore import DeviceLost, DriverError, Error, OutOfMemory
from gpucore.plugin import Device, writable_cache

__all__ = ["CudaFailure", "Event", "Owner", "Stream", "checked", "cu", "cupy", "translate"]

_OUT_OF_MEMORY = 2
# Errors that end the context. The driver and the runtime number them alike.
_FATAL = {214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721}


# CuPy insists on making its own cache folder, which we never use.
with writable_cache("CUPY_CACHE_DIR", "~/.cupy/kernel_cache"):
    import cupy


class _QuietEnd:
    """CuPy's destructors print the error of a lost context, which the user has already been told."""

    _quietly = contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError)  # here, as globals may be gone at exit

    def __del__(self) -> None:
        with self._quietly:
            super().__del__()  # type: ignore[misc]


class Stream(_QuietEnd, cupy.cuda.Stream): ...  # type: ignore[misc]


class Event(_QuietEnd, cupy.cuda.Event): ...  # type: ignore[misc]


class Owner:
    """Holds a CuPy module or graph. Its destructor cannot be made quiet, so on a lost device it never runs."""

    def __init__(self, device: Device, native: Any) -> None:
        self.device, self.native = device, native

    def __del__(self) -> None:
        if self.device.problem:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.native))


class CudaFailure(Exception):
    """A failed driver call, with `status` as on CuPy's own errors."""

    def __init__(self, status: Any, kind: type[Error] = DriverError) -> None:
        super().__init__(f"{status.name}: {cu.cuGetErrorString(status)[1].decode()}")
        self.status, self.kind = int(status), kind


def checked(reply: tuple[Any, ...]) -> Any:
    """The result of a call through the bindings, which return a status first."""
    if reply[0]:
        raise CudaFailure(reply[0])
    return reply[-1]


def translate(device_id: str, error: Exception) -> Error:
    status, text = getattr(error, "status", None), f"{device_id}: {error}"
    if status in _FATAL:
        return DeviceLost(text)
    if status == _OUT_OF_MEMORY or isinstance(error, MemoryError):
        return OutOfMemory(text)
    kind = error.kind if isinstance(error, CudaFailure) else DriverError
    return DriverError(text, status) if kind is DriverError else kind(text)
