"""CuPy and the driver bindings, and what their errors mean."""

import os
import tempfile
from typing import Any

from cuda.bindings import driver as cu

from gpucore import DeviceLost, DriverError, Error, OutOfMemory

__all__ = ["CudaFailure", "checked", "cu", "cupy", "translate"]

_OUT_OF_MEMORY = 2
# Errors that end the context. The driver and the runtime number them alike.
_FATAL = {214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721}


def _import_cupy() -> Any:
    try:
        import cupy
    except OSError:
        # It insists on making its own cache folder, which we never use, and reads the place only while it loads.
        before = os.environ.get("CUPY_CACHE_DIR")
        os.environ["CUPY_CACHE_DIR"] = tempfile.mkdtemp(prefix="cupy-")
        try:
            import cupy
        finally:
            del os.environ["CUPY_CACHE_DIR"]
            os.environ.update({} if before is None else {"CUPY_CACHE_DIR": before})
    return cupy


cupy = _import_cupy()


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
