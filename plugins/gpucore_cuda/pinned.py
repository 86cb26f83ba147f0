"""Page-locked host memory, as NumPy arrays."""

import contextlib
import mmap
import sys
import weakref
from collections.abc import Callable

import numpy as np

from gpucore import Error
from gpucore.plugin import Array, Device, drain
from gpucore_cuda.runtime import cupy

runtime = cupy.cuda.runtime

_PORTABLE, _MAPPED = 1, 2
_WIPE_ON_FORK = 18  # MADV_WIPEONFORK, which `mmap` does not name


def allocate(device: Device, nbytes: int) -> Array:
    return np.asarray(_Base(device, runtime.hostAlloc(nbytes, _PORTABLE | _MAPPED), nbytes, runtime.freeHost))


def allocate_quickly(device: Device, nbytes: int) -> Array:
    """The driver holds up every copy while it pins, and takes a fifth of the time over huge pages that exist already.

    A forked process sees this memory as zeros.
    """
    if sys.platform != "linux":
        return allocate(device, nbytes)
    try:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(_WIPE_ON_FORK)  # or after a fork, our writes could move to pages that are not pinned
        pages = np.frombuffer(memory, np.uint8)
        pages[:: mmap.PAGESIZE] = 0
        return _registered(device, pages)
    except (OSError, runtime.CUDARuntimeError):  # not every kernel or driver can
        return allocate(device, nbytes)


def lock(device: Device, data: Array) -> Array:
    """Where the system will lock no more, the driver stages copies from `data` as from any memory."""
    try:
        return _registered(device, data)
    except runtime.CUDARuntimeError:
        return data


def _registered(device: Device, data: Array) -> Array:
    runtime.hostRegister(data.ctypes.data, data.size, _PORTABLE)
    return np.asarray(_Base(device, data.ctypes.data, data.size, lambda _: runtime.hostUnregister(data.ctypes.data)))


class _Base:
    """The base of an array. It lets the memory go once no copy can be using it."""

    def __init__(self, device: Device, address: int, nbytes: int, release: Callable[[int], None]) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
        weakref.finalize(self, _Base._release, device, release, address).atexit = False

    @staticmethod
    def _release(device: Device, release: Callable[[int], None], address: int) -> None:
        drain(device)
        with contextlib.suppress(Error):
            device.call(release, address)
