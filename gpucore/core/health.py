"""Whether a device works, whether its memory is real, and where that memory has gone."""

import contextlib
import copy
import functools
from collections import Counter

import attrs
import numpy as np

from gpucore.core.driver import Driver
from gpucore.core.dtypes import uint32
from gpucore.core.errors import Error, NotResident, ValidationFailed
from gpucore.core.features import Feature
from gpucore.core.lease import foreign_lease
from gpucore.core.pool import Memory, Pool
from gpucore.core.queues import refuse_recording, synchronize
from gpucore.core.toolchain import Entry, Launcher, Parameter
from gpucore.core.units import format_size

_WORDS = 1024
# These go straight to the backend's compiler, so that no cached binary can vouch for it.
_INVERT = {
    "cuda": 'extern "C" __global__ void invert(unsigned* x) { x[blockIdx.x] = ~x[blockIdx.x]; }',
    "opencl": "__kernel void invert(__global uint* x, ulong offset) { x[get_group_id(0)] = ~x[get_group_id(0)]; }",
}


@attrs.frozen
class Health:
    """From `device.health()`. True if nothing is wrong. It is also the snapshot that `since=` takes."""

    device: str
    error: Error | None  # pending, fatal, or met while passing a pattern through the device
    not_resident: tuple[str, ...]  # allocations that the driver places outside the device's own memory
    memory: Memory
    usage: dict[str, int]  # live bytes, by name
    grown: dict[str, int]  # bytes more than in the snapshot, by name

    @property
    def ok(self) -> bool:
        """Whether there is no error, and every allocation is in the device's own memory."""
        return self.error is None and not self.not_resident

    def __bool__(self) -> bool:
        return self.ok

    def check(self) -> None:
        """Raise what is wrong, if anything."""
        if self.error:
            raise copy.copy(self.error)  # raising it would give it a traceback
        if self.not_resident:
            raise NotResident(f"not in the memory of {self.device}: {', '.join(self.not_resident)}")

    def __str__(self) -> str:
        try:
            self.check()
            state = "healthy"
        except Error as error:
            state = str(error)
        used, budget = self.memory.used, self.memory.budget
        limit = format_size(self.memory.total) if budget is None else f"a budget of {format_size(budget)}"
        growth = (f"  {name} grew by {format_size(nbytes)}" for name, nbytes in self.grown.items())
        return "\n".join([f"{self.device}: {state}", f"  {format_size(used)} in use of {limit}", *growth])


def examine(device: Driver, pool: Pool, since: Health | None) -> Health:
    refuse_recording(device, "check a device's health")
    error, strays = None, set()
    try:
        synchronize(device)
        strays = {
            lease.block.name for lease in pool.leases() if not device.call(device.raw_resident, lease.block.handle)
        }
        _pass_pattern(device)
    except Error as failure:
        # Tracebacks would keep this frame's and the callers' buffers for as long as the report.
        error = failure.with_traceback(None)
        error.__cause__ = error.__context__ = None
    usage: Counter[str] = Counter()
    for lease in pool.leases():
        usage[lease.block.name] += lease.block.nbytes
    grown = dict((usage - Counter(since.usage)).most_common()) if since is not None else {}
    return Health(device.id, error, tuple(sorted(strays)), pool.stats(), dict(usage.most_common()), grown)


def _pass_pattern(device: Driver) -> None:
    """Uses memory from outside the pool, so that it works at a full budget and moves no figure."""
    pattern = np.arange(1, _WORDS + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    back = np.zeros_like(pattern)
    handle = device.call(device.raw_allocate, pattern.nbytes)
    try:
        if not device.call(device.raw_resident, handle):
            raise NotResident(f"new memory on {device.id} is not in the device's own memory")
        device.call(device.raw_write, handle, 0, pattern.view(np.uint8))
        if Feature.KERNELS in device.features and device.toolchain.language in _INVERT:
            lease = foreign_lease(handle, device.raw_address(handle), pattern.nbytes)
            pointer = np.uint64(lease.block.address).tobytes()
            device.call(_inverter(device).launch, (_WORDS, 1, 1, 1, 1, 1, 0), pointer, [lease])
            pattern = ~pattern
        device.call(device.raw_read, handle, 0, back.view(np.uint8))
    finally:
        with contextlib.suppress(Error):
            device.call(device.raw_release, handle)
    if wrong := np.count_nonzero(back != pattern):
        raise ValidationFailed(f"a pattern came back from {device.id} wrong in {wrong} of {_WORDS} words")


@functools.cache
def _inverter(device: Driver) -> Launcher:
    binary = device.call(lambda: device.toolchain.compile(_INVERT[device.toolchain.language], ()))
    entry = Entry("invert", (Parameter("x", "unsigned* x", uint32, pointer=True, offset=0, size=8),))
    return device.call(device.raw_load, binary, entry)
