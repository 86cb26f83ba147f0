"""An OpenCL device. Handles are `pyopencl.Buffer`s, and queues are in-order command queues."""

import collections
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from gpucore import CompileFailed, DeviceLost, DriverError, Error, LaunchFailed, OutOfMemory
from gpucore.plugin import Array, Device, DeviceInfo, Entry, Geometry, Launcher, Lease, cached_property
from gpucore_opencl.toolchain import LIMIT, OpenclCompiler

_status = cl.status_code
_NO_MEMORY = {_status.MEM_OBJECT_ALLOCATION_FAILURE, _status.OUT_OF_HOST_MEMORY, _status.INVALID_BUFFER_SIZE}
_FATAL = {_status.INVALID_COMMAND_QUEUE, _status.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, -9999}  # the last: NVIDIA's
_COMPLETE = cl.command_execution_status.COMPLETE


class OpenclDevice(Device):
    sealed = True

    def __init__(self, info: DeviceInfo, native: Any) -> None:
        super().__init__(info)
        self.native = native
        self.context = self.call(cl.Context, [native])
        self.default_queue = self.call(self.raw_queue)
        self._allocating = self.call(self.raw_queue)
        self._programs = weakref.WeakValueDictionary[bytes, _Program]()  # each lives as long as its launchers
        self._copies: collections.deque[Any] = collections.deque()  # each event keeps its host array alive
        self._copies_lock = threading.Lock()

    def raw_error(self, error: Exception) -> Error:
        if not isinstance(error, cl.Error):
            return super().raw_error(error)
        text, launching = f"{self.id}: {error}", error.routine == "clEnqueueNDRangeKernel"
        if error.code in _NO_MEMORY:
            return OutOfMemory(text)
        # A kernel's fault shows as a lack of resources in whatever waits for it.
        if error.code in _FATAL or (error.code == _status.OUT_OF_RESOURCES and not launching):
            return DeviceLost(text)
        return LaunchFailed(text) if launching else DriverError(text, error.code)

    # Memory.

    def raw_allocate(self, nbytes: int) -> Any:
        memory = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
        if self.info.kind != "cpu":  # drivers allocate at first use, and a failure belongs here
            # Left on the caller's queue, this byte could land after another stream had written the buffer.
            cl.enqueue_fill_buffer(self._allocating, memory, np.zeros(1, np.uint8), 0, 1).wait()
        return memory

    def raw_release(self, handle: Any) -> None:
        handle.release()

    def raw_free_memory(self) -> None:
        return None

    def raw_pinned(self, nbytes: int) -> Array | None:
        if self.info.kind != "discrete":
            return None
        memory = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        return np.asarray(cl.enqueue_map_buffer(self.queue, memory, access, 0, nbytes, np.uint8)[0])

    def raw_write(self, handle: Any, offset: int, data: Array) -> None:
        cl.enqueue_copy(self.queue, handle, data, dst_offset=offset)

    def raw_read(self, handle: Any, offset: int, out: Array) -> None:
        cl.enqueue_copy(self.queue, out, handle, src_offset=offset)

    def raw_write_later(self, handle: Any, offset: int, data: Array) -> None:
        self._keep(cl.enqueue_copy(self.queue, handle, data, dst_offset=offset, is_blocking=False))

    def raw_read_later(self, handle: Any, offset: int, out: Array) -> None:
        self._keep(cl.enqueue_copy(self.queue, out, handle, src_offset=offset, is_blocking=False))

    def _keep(self, copy: Any) -> None:
        self._forget_copies()
        self._copies.append(copy)

    def _forget_copies(self) -> None:
        """Let go of the host arrays of those that have ended."""
        if self._copies and not self._copies_lock.locked():  # the collector may have stopped this thread inside it
            with self._copies_lock:
                while self._copies and self._copies[0].command_execution_status <= _COMPLETE:
                    self._copies.popleft()

    def raw_copy(self, target: Any, target_offset: int, source: Any, source_offset: int, nbytes: int) -> None:
        cl.enqueue_copy(
            self.queue, target, source, byte_count=nbytes, src_offset=source_offset, dst_offset=target_offset
        )

    def raw_fill(self, handle: Any, offset: int, nbytes: int, byte: int) -> None:
        width = 16 if (offset | nbytes) % 16 == 0 else 1
        cl.enqueue_fill_buffer(self.queue, handle, np.full(width, byte, np.uint8), offset, nbytes)

    # Kernels.

    @cached_property
    def toolchain(self) -> OpenclCompiler:
        return OpenclCompiler(self.context, self.native)

    def raw_load(self, binary: bytes, entry: Entry) -> Launcher:
        if (program := self._programs.get(binary)) is None:
            program = self._programs[binary] = _Program(self.toolchain.load(binary))
        return _Launcher(self, program, entry)

    # Streams.

    def raw_queue(self) -> Any:
        return cl.CommandQueue(self.context)

    def raw_synchronize(self) -> None:
        self.queue.finish()
        self._forget_copies()

    def raw_mark(self, timed: bool) -> Any:
        if timed:  # by the host's clock, since a queue that can be profiled is slower for everything
            return super().raw_mark(timed)
        marker = cl.enqueue_marker(self.queue)
        self.queue.flush()
        return marker

    def raw_passed(self, mark: Any, wait: bool) -> bool:
        if isinstance(mark, cl.Event):
            if not wait and mark.command_execution_status > _COMPLETE:
                return False
            mark.wait()
            self._forget_copies()
        return True

    def raw_follow(self, mark: Any) -> None:
        if isinstance(mark, cl.Event):
            cl.enqueue_barrier(self.queue, [mark])


class _Program:
    """The driver keeps it for any launch that is still queued."""

    def __init__(self, native: Any) -> None:
        self.native = native


class _Launcher(Launcher):
    max_grid = (2**31 - 1,) * 3

    def __init__(self, device: OpenclDevice, program: _Program, entry: Entry) -> None:
        self.device, self.program, self._name = device, program, entry.name
        self.kernel = kernel = cl.Kernel(program.native, entry.name)
        self.max_threads = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.native)
        for name in program.native.get_info(cl.program_info.KERNEL_NAMES).split(";"):
            if name.startswith(entry.name + LIMIT):
                self.max_threads = min(self.max_threads, int(name.removeprefix(entry.name + LIMIT)))
        self.max_block = tuple(device.native.max_work_item_sizes)
        self._lock = threading.Lock()  # a kernel's arguments are state
        # The compiler gave each pointer a second parameter, for its offset.
        self._memories: list[int] = []
        self._values: list[tuple[int, slice]] = []
        for index, parameter in enumerate(entry.parameters):
            if parameter.pointer:
                self._memories.append(index + len(self._memories))
            span = slice(parameter.offset, parameter.offset + parameter.size)
            self._values.append((index + len(self._memories), span))
        # Extern shared memory is one more.
        count = len(self._values) + len(self._memories)
        self._shared = count if kernel.num_args > count else None
        static = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device.native)
        self.max_shared = device.native.local_mem_size - static
        if self.max_shared < 0:
            limit = device.native.local_mem_size
            raise CompileFailed(f"the kernel declares {static} bytes of shared memory, and {device.id} has {limit}")

    def launch(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> None:
        with self._lock:
            sizes = self._bind(self.kernel, geometry, arguments, leases)
            cl.enqueue_nd_range_kernel(self.device.queue, self.kernel, *sizes)

    def step(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> Callable[[], object]:
        """Setting arguments takes longer than queueing, so a recorded launch keeps them in a kernel of its own."""
        device = self.device
        if not device.local.recording:
            return super().step(geometry, arguments, leases)
        kernel = device.call(cl.Kernel, self.program.native, self._name)
        threads, block = device.call(self._bind, kernel, geometry, arguments, leases)
        return lambda: cl.enqueue_nd_range_kernel(device.queue, kernel, threads, block)

    def _bind(
        self, kernel: Any, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Set its arguments. Gives the threads in all, and those of a block."""
        x, y, z, block_x, block_y, block_z, shared = geometry
        for index, lease in zip(self._memories, leases, strict=True):
            kernel.set_arg(index, lease and lease.block.handle)
        for index, span in self._values:
            kernel._set_arg_buf(index, arguments[span])  # set_arg would first try every other kind
        if self._shared is not None:
            kernel.set_arg(self._shared, cl.LocalMemory(shared or 1))
        return (x * block_x, y * block_y, z * block_z), (block_x, block_y, block_z)
