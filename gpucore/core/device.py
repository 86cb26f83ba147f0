"""An open device: the checks, accounting and error state that every backend shares."""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from gpucore.core import dlpack, queues, tracing
from gpucore.core.buffer import Buffer, new_buffer
from gpucore.core.conversion import host_array
from gpucore.core.driver import Driver
from gpucore.core.dtypes import Array, TypeLike, dtype_of, float32
from gpucore.core.errors import InvalidArgument, NotInitialized
from gpucore.core.features import Feature
from gpucore.core.graph import Graph
from gpucore.core.info import DeviceInfo
from gpucore.core.lease import foreign_lease
from gpucore.core.locking import postponing_forks, renew_in_children
from gpucore.core.pool import Allocation, Memory, Pool, block_size
from gpucore.core.sealed import refuse_assignment
from gpucore.core.staging import Stager
from gpucore.core.streams import Event, Stream, Timer, follow
from gpucore.core.tensor import Tensor, new_tensor, shape_of
from gpucore.core.units import parse_size
from gpucore.core.work import Step

if TYPE_CHECKING:
    from gpucore.core.health import Health

# Fixed on every device. Any other attribute may be its backend's own, unless that says `sealed = True`.
_FIXED = {"info", "id", "backend", "index", "name", "level", "features", "driver_version", "runtime_version", "local"}


class Device(Driver):
    """A GPU or the CPU, as `gpucore.pick()` gives it. It makes tensors, streams and graphs, and reports on its memory.

    A process has one object for each device, which threads may share. Within `with device:` it is the calling thread's
    current device, which is what `device=None` means everywhere. A backend subclasses this and fills in the methods of
    `Driver`.
    """

    _handed_over = False  # by its backend, which may set anything until then

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self.backend, self.index, self.name, self.level = info.backend, info.index, info.name, info.level
        self.driver_version, self.runtime_version = info.driver_version, info.runtime_version
        # Named so as not to meet a backend's own attributes.
        self._block_pool, self._stager = Pool(self), Stager(self)
        renew_in_children(self, _after_fork)

    def supports(self, feature: str) -> bool:
        """Whether the device has a feature: a `Feature`, or a name such as "fp64" or "cuda.wgmma"."""
        return Feature(feature) in self.features

    # Memory.

    def allocate(self, nbytes: int, name: str = "buffer") -> Buffer:
        """Uninitialised memory. `name` shows in `allocations()` and in errors."""
        if type(nbytes) is not int or nbytes < 0:
            nbytes = parse_size(nbytes)
        if self.problem:
            self.check()
        if tracing.watchers and (recording := self.local.recording):
            lease = recording.idle_scratch(block_size(nbytes)) or self._block_pool.lease(nbytes, name)
            buffer = new_buffer(self, lease, nbytes, name)
            recording.scratch[lease] = weakref.ref(buffer)
            return buffer
        return new_buffer(self, self._block_pool.lease(nbytes, name), nbytes, name)

    def empty(self, shape: int | Sequence[int], dtype: TypeLike = float32, name: str = "tensor") -> Tensor:
        """A new tensor whose contents are undefined. `name` labels its memory in errors and in `allocations`."""
        shape, dtype = shape_of(shape), dtype_of(dtype)
        return new_tensor(self.allocate(dtype.nbytes(shape), name), shape, dtype)

    def zeros(self, shape: int | Sequence[int], dtype: TypeLike = float32, name: str = "tensor") -> Tensor:
        """A new tensor of zeros. `name` labels its memory in errors and in `allocations`."""
        return self.empty(shape, dtype, name).fill_bytes(0)

    def asarray(self, values: Any, dtype: TypeLike | None = None, name: str = "tensor") -> Tensor:
        """`values` as a tensor here. Host data is copied; what is already on this device is used as it is."""
        wanted = None if dtype is None else dtype_of(dtype)
        if not isinstance(values, Tensor) and hasattr(values, "__cuda_array_interface__"):
            values = self.from_dlpack(values)
        if isinstance(values, Tensor):
            if wanted not in (None, values.dtype):
                raise InvalidArgument(f"asarray does not convert {values} to {wanted}; use ops.cast")
            return values.to(self)
        wanted, array = host_array(values, wanted, truncate=True)
        tensor = self.empty(wanted.element_shape(array.shape), wanted, name)
        tensor.buffer.write(tensor._matching(array))
        return tensor

    def from_dlpack(self, source: Any) -> Tensor:
        """A tensor on the memory of another library's array. Read-only memory is copied, since kernels may write."""
        lease, shape, dtype, read_only = dlpack.adopt(self, source)
        buffer = Buffer(self, lease, lease.block.size, "shared memory") if lease else self.allocate(0)
        tensor = Tensor(buffer, shape, dtype)
        return tensor.copy() if read_only else tensor

    def pinned(self, shape: int | Sequence[int], dtype: TypeLike = float32) -> Array:
        """An uninitialised host array that copies at the bus's full speed, and without waiting."""
        shape, dtype = shape_of(shape), dtype_of(dtype)
        nbytes = dtype.nbytes(shape)
        memory = self.call(self.raw_pinned, nbytes) if nbytes else None
        return self.call(np.ndarray, dtype.storage_shape(shape), dtype.storage, memory)

    def mapped(self, shape: int | Sequence[int], dtype: TypeLike = float32) -> tuple[Array, Tensor] | None:
        """Pinned host memory as an array and as a tensor, or None if kernels here cannot reach the host's memory.

        Every access crosses the bus, so it suits a few kilobytes that would otherwise wait for a copy.
        """
        array = self.pinned(shape, dtype)
        handle = self.call(self.raw_map, array) if array.size else None
        if handle is None:
            return None
        lease = foreign_lease(handle, self.raw_address(handle), array.nbytes)
        weakref.finalize(lease, id, array).atexit = False  # keeps the array for as long as the lease
        return array, Tensor(Buffer(self, lease, array.nbytes, "mapped memory"), shape_of(shape), dtype_of(dtype))

    def memory(self) -> Memory:
        """How much memory the device has, and how much of it is used, cached and still available."""
        return self._block_pool.stats()

    def allocations(self) -> list[Allocation]:
        """The name, size and time of every live buffer, for finding out what holds the memory."""
        blocks = [lease.block for lease in self._block_pool.leases()]
        return [Allocation(block.name, block.nbytes, block.time) for block in blocks]

    def set_budget(self, budget: int | str | None) -> None:
        """Refuse any allocation that would take `memory().used` past `budget`. None lifts it."""
        self._block_pool.set_budget(None if budget is None else parse_size(budget))

    def release_cached(self) -> None:
        """Give the pool's free blocks back to the driver."""
        self._block_pool.trim()

    # Work.

    def submit(self, step: Step, *uses: Tensor | Buffer | None) -> None:
        """Run `step`, a backend's own way of queueing work on `uses`, or record it if a graph is being recorded."""
        leases = [(use.buffer if isinstance(use, Tensor) else use).hold() for use in uses if use is not None]
        if tracing.watchers:
            tracing.queue(self, step, leases, "kernel", tracing.name_of(step))
        else:
            self.call(step)

    def record(self) -> Graph:
        """Within `with device.record() as graph:`, this thread's work is recorded instead of run."""
        return Graph(self, self._block_pool)

    def stream(self) -> Stream:
        """A new stream. The work queued in its `with` block may overlap the work of other streams."""
        return Stream(self)

    def event(self) -> Event:
        """The point that this thread's stream has been given work up to."""
        return Event(self)

    def wait(self, event: Event) -> None:
        """Make later work on this thread's stream wait for `event`."""
        follow(self, event)

    def timer(self) -> Timer:
        """A context manager whose `seconds` is how long the device took over the work queued in its block."""
        return Timer(self)

    def synchronize(self) -> None:
        """Wait for the work on every stream."""
        queues.synchronize(self)

    def health(self, since: "Health | None" = None) -> "Health":
        """Wait for all work, then test the device and report. `since` is an earlier report to measure growth from."""
        with postponing_forks():
            from gpucore.core.health import examine

        return examine(self, self._block_pool, since)

    # The current device.

    @property
    def is_current(self) -> bool:
        """Whether `with device:` or `set_current` has made this the current device of the calling thread."""
        return active() is self

    def set_current(self) -> None:
        """Make this the thread's current device, until any enclosing `with device:` ends."""
        _current.stack[-1] = self

    def __enter__(self) -> Self:
        _current.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.stack.pop()

    if not TYPE_CHECKING:  # or they would accept any attribute

        def __setattr__(self, name: str, value: Any) -> None:
            if self._handed_over and not name.startswith("_") and name != "problem":
                if name == "budget" and not hasattr(self, name):
                    raise AttributeError("a device's budget is set with device.set_budget(...)", name=name, obj=self)
                if self.sealed or name in _FIXED:
                    refuse_assignment(self, name)
            super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"a device cannot be pickled; pass {self.id!r}, and pick it in the other process")

    def __repr__(self) -> str:
        return f"<Device {self.id} {self.name}>"


class _Current(threading.local):
    def __init__(self) -> None:
        self.stack: list[Device | None] = [None]


_current = _Current()


def pool_of(device: Device) -> Pool:
    """For the workloads' plans of their memory."""
    return device._block_pool


def hand_over(device: Device) -> Device:
    """From now on, an assignment that would have no effect raises."""
    device._handed_over = True
    return device


def active() -> Device | None:
    """The device that this thread has made current, if any."""
    return _current.stack[-1]


def _after_fork(device: Device) -> None:
    # Their holders did not come along.
    device._block_pool.lock, device._stager.lock = threading.Lock(), threading.Lock()
    if not device.fork_safe:
        device.problem = NotInitialized(
            f"{device.id} was opened before this process forked, and its driver does not survive that; "
            'start workers with multiprocessing.get_context("spawn")'
        )
