"""Memory where a stray access ends the process."""

import ctypes
import mmap
import sys

import numpy as np


def guarded_page(dtype):
    """A page of zeros, between two that cannot be touched."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype).reshape(3, -1)
    for guard in pages[0], pages[2]:
        address = ctypes.c_void_p(guard.ctypes.data)
        if sys.platform == "win32":
            no_access, old = 1, ctypes.c_uint32()
            assert ctypes.windll.kernel32.VirtualProtect(address, mmap.PAGESIZE, no_access, ctypes.byref(old))
        else:
            assert not ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0)
    return pages[1]
