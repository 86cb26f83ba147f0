"""A device whose memory is the host's."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array

_HUGE_PAGE = 2 << 20
ALIGNMENT = 64  # a cache line, and the widest vector
_MAPPED = 64 << 10  # from this size; in malloc's heap, one cached block keeps all the freed ones below it resident
# A forked child must have its own. Windows has no fork, and would count copy-on-write pages twice against its limit.
_PRIVATE = mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE


class HostDevice(Device):
    """A base for backends with Feature.HOST_VIEW that run each piece of work at once. Handles are uint8 arrays."""

    fork_safe = True

    def raw_allocate(self, nbytes: int) -> Array:
        if nbytes >= _MAPPED:
            return _pages(nbytes)
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + nbytes]

    def raw_release(self, handle: Array) -> None:
        pass

    def raw_write(self, handle: Array, offset: int, data: Array) -> None:
        handle[offset : offset + data.size] = data

    def raw_read(self, handle: Array, offset: int, out: Array) -> None:
        out[:] = handle[offset : offset + out.size]

    def raw_copy(self, target: Array, target_offset: int, source: Array, source_offset: int, nbytes: int) -> None:
        target[target_offset : target_offset + nbytes] = source[source_offset : source_offset + nbytes]

    def raw_fill(self, handle: Array, offset: int, nbytes: int, byte: int) -> None:
        """Set the bytes in place, with no pattern to copy."""
        handle[offset : offset + nbytes] = byte

    def raw_free_memory(self) -> int | None:
        return None

    def raw_synchronize(self) -> None:
        pass

    def raw_adopt(self, address: int, nbytes: int) -> Array:
        return np.asarray((ctypes.c_uint8 * nbytes).from_address(address))


def _pages(nbytes: int) -> Array:
    """Memory straight from the system, which gets it back when it is dropped. `malloc` may keep what is freed."""
    try:
        pages = mmap.mmap(-1, nbytes, access=_PRIVATE)
    except OSError as error:
        raise MemoryError(error.strerror) from error
    if nbytes >= 2 * _HUGE_PAGE:  # not at its start: a cache that is barely used would have one to clear in each layer
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            pages.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)
    return np.frombuffer(pages, np.uint8)
