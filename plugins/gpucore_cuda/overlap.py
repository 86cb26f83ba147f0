"""Programmatic dependent launch (PDL): which launches may start before the kernels ahead of them have ended.

A kernel's signature declares what it touches. It writes through its pointers that are not `const`, and before
`await_previous_kernel()` it reads only those marked `EARLY`. A kernel may release the next before its own wait, so any
number of earlier ones can still be running. A launch therefore overlaps only if none of them writes what it reads
early. A kernel that releases the next only after its wait may mark an input `AWAITED`: that is complete for all later
kernels. docs/internals/cuda.md has the rest of the contract.
"""

import threading
from collections.abc import Sequence
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

from gpucore.plugin import Device, Entry, Geometry, Launcher, Lease

_MOST_TRACKED = 4096  # buffers; it bounds the set's memory, and is far more than a pass of a model writes


class _InFlight:
    """The buffers, by address, that overlapping kernels have written since a stream's last full wait."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        self.lock = threading.Lock()  # keeps `written` in the stream's order. No forked child can launch.


# By card and stream. A graph is captured on a stream of its own, and its replay waits for all that is ahead of it.
_in_flight: WeakKeyDictionary[Device, WeakKeyDictionary[Any, _InFlight]] = WeakKeyDictionary()


class OverlappingLauncher(Launcher):
    """Chooses at each launch between two launchers of one kernel: with PDL, and without."""

    def __init__(self, device: Device, entry: Entry, overlapping: Launcher, waiting: Launcher) -> None:
        self.device, self.overlapping, self.waiting = device, overlapping, waiting
        self.max_threads, self.max_shared = overlapping.max_threads, overlapping.max_shared
        self._streams = _in_flight.setdefault(device, WeakKeyDictionary())
        qualifiers = [each.declared.partition("*")[0].split() for each in entry.parameters if each.pointer]
        self._reads_early = ["EARLY" in words for words in qualifiers]
        self._awaits = ["AWAITED" in words for words in qualifiers]
        self._writes = ["const" not in words for words in qualifiers]

    def launch(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> None:
        queue = self.device.queue
        stream = self._streams.get(queue) or self._streams.setdefault(queue, _InFlight())
        writes = [lease.block.address for lease in compress(leases, self._writes) if lease]
        with stream.lock:
            must_wait = len(stream.written) > _MOST_TRACKED
            for lease in compress(leases, self._reads_early):
                # Memory that another library shares may also be written under another address.
                if lease and (lease.block.address in stream.written or lease.block.exported):
                    must_wait = True
            stream.written.difference_update(lease.block.address for lease in compress(leases, self._awaits) if lease)
            stream.written.update(writes)
            if must_wait:
                self.waiting.launch(geometry, arguments, leases)
                stream.written = set(writes)
            else:
                self.overlapping.launch(geometry, arguments, leases)
