"""An NVIDIA card. Handles are device pointers, and queues are CuPy streams."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from gpucore import Error
from gpucore.plugin import Array, Device, DeviceInfo, Entry, Launcher, Step, cached_property, drain, on_queue
from gpucore_cuda import pinned
from gpucore_cuda.launcher import CudaLauncher, Module
from gpucore_cuda.overlap import OverlappingLauncher
from gpucore_cuda.runtime import Event, Owner, Stream, checked, cu, cupy, translate
from gpucore_cuda.toolchain import Nvrtc

T = TypeVar("T")
runtime = cupy.cuda.runtime

_DLPACK_CUDA = 2
_LEGACY_STREAM, _NO_STREAM = 1, -1  # as DLPack numbers them
_DEVICE_MEMORY = 2
# About 40 µs. An idle host takes 10 to 35 to queue an event, a kernel and another event.
_SPIN = 'extern "C" __global__ void spin() { for (long long start = clock64(); clock64() - start < 80000;) {} }'


class CudaDevice(Device):
    sealed = True
    peer_events = True
    # The legacy stream is also torch's and CuPy's default, so shared memory is in order without the user's help.
    default_queue = cupy.cuda.Stream.null

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self.dlpack_device = (_DLPACK_CUDA, info.index)
        self._modules = weakref.WeakValueDictionary[bytes, Module]()
        self._dropped: list[Owner] = []  # modules that no launcher uses, which the next load unloads
        try:
            checked(cu.cuInit(0))
            card = checked(cu.cuDeviceGet(info.index))
            self.context = checked(cu.cuDevicePrimaryCtxRetain(card))
        except Exception as error:
            raise self.raw_error(error) from error
        self.only_card: bool = checked(cu.cuDeviceGetCount()) == 1
        limit = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.max_shared: int = checked(cu.cuDeviceGetAttribute(limit, card))

    def call(self, raw: Callable[..., T], *args: Any) -> T:
        """Borrow the thread for this card, and leave other libraries' current device as it was."""
        self.check()
        cu.cuCtxPushCurrent(self.context)
        try:
            return super().call(raw, *args)
        finally:
            cu.cuCtxPopCurrent()

    def claim_thread(self) -> None:
        """Make this card current on a thread that has none."""
        if not int(checked(cu.cuCtxGetCurrent())):
            cu.cuCtxSetCurrent(self.context)

    def raw_error(self, error: Exception) -> Error:
        return translate(self.id, error)

    # Memory.

    def raw_allocate(self, nbytes: int) -> int:
        return int(runtime.malloc(nbytes))

    def raw_release(self, handle: int) -> None:
        runtime.free(handle)

    def raw_address(self, handle: int) -> int:
        return handle

    def raw_free_memory(self) -> int:
        return int(runtime.memGetInfo()[0])

    def raw_resident(self, handle: int) -> bool:
        attributes = runtime.pointerGetAttributes(handle)
        return bool(attributes.type == _DEVICE_MEMORY and attributes.device == self.index)

    def raw_pinned(self, nbytes: int) -> Array:
        return pinned.allocate(self, nbytes)

    def raw_staging(self, nbytes: int) -> Array:
        return pinned.allocate_quickly(self, nbytes)

    def raw_pin(self, data: Array) -> Array:
        return pinned.lock(self, data)

    def raw_map(self, pinned: Array) -> int:
        return int(checked(cu.cuMemHostGetDevicePointer(pinned.ctypes.data, 0)))

    # Copies. One that is only queued uses either pinned memory, whose release waits, or the driver's own staging.

    def raw_write_later(self, handle: int, offset: int, data: Array) -> None:
        runtime.memcpyAsync(handle + offset, data.ctypes.data, data.size, runtime.memcpyHostToDevice, self.queue.ptr)

    def raw_read_later(self, handle: int, offset: int, out: Array) -> None:
        runtime.memcpyAsync(out.ctypes.data, handle + offset, out.size, runtime.memcpyDeviceToHost, self.queue.ptr)

    def raw_write(self, handle: int, offset: int, data: Array) -> None:
        self.raw_write_later(handle, offset, data)
        self.raw_synchronize()

    def raw_read(self, handle: int, offset: int, out: Array) -> None:
        self.raw_read_later(handle, offset, out)
        self.raw_synchronize()

    def raw_copy(self, target: int, target_offset: int, source: int, source_offset: int, nbytes: int) -> None:
        kind = runtime.memcpyDeviceToDevice
        runtime.memcpyAsync(target + target_offset, source + source_offset, nbytes, kind, self.queue.ptr)

    def raw_fill(self, handle: int, offset: int, nbytes: int, byte: int) -> None:
        runtime.memsetAsync(handle + offset, byte, nbytes, self.queue.ptr)

    # Kernels and graphs.

    @cached_property
    def toolchain(self) -> Nvrtc:
        return Nvrtc("sm_{}{}".format(*self.level))

    def raw_load(self, binary: bytes, entry: Entry) -> Launcher:
        if self._dropped and not self.local.recording:
            count = len(self._dropped)
            drain(self)  # their last launches may still be queued
            del self._dropped[:count]
        if (module := self._modules.get(binary)) is None:
            native = cupy.cuda.function.Module()
            native.load(binary)
            module = self._modules[binary] = Module(Owner(self, native))
            weakref.finalize(module, self._dropped.append, module.owner).atexit = False
        waiting = CudaLauncher(self, module, attrs.evolve(entry, overlap=False))
        if entry.overlap and self.supports("cuda.dependent_launch"):
            return OverlappingLauncher(self, entry, CudaLauncher(self, module, entry), waiting)
        return waiting

    def raw_capture(self, steps: Sequence[Step]) -> Step:
        stream = self.raw_queue()
        stream.begin_capture(runtime.streamCaptureModeRelaxed)
        try:
            with on_queue(self, stream):
                for step in steps:
                    step()
        except BaseException:
            with contextlib.suppress(runtime.CUDARuntimeError):
                stream.end_capture()
            raise
        graph = Owner(self, stream.end_capture())
        graph.native.upload(self.queue)
        return lambda: graph.native.launch(self.queue)

    # Streams.

    def raw_queue(self) -> Any:
        return Stream(non_blocking=True)

    def raw_synchronize(self) -> None:
        runtime.streamSynchronize(self.queue.ptr)

    def raw_mark(self, timed: bool) -> Any:
        event = Event(disable_timing=not timed)
        event.record(self.queue)
        return event

    def raw_passed(self, mark: Any, wait: bool) -> bool:
        if wait or runtime.eventQuery(mark.ptr) != cu.CUresult.CUDA_ERROR_NOT_READY:
            mark.synchronize()  # raises if the work failed
            return True
        return False

    def raw_follow(self, mark: Any) -> None:
        runtime.streamWaitEvent(self.queue.ptr, mark.ptr)

    def raw_elapsed(self, start: Any, end: Any) -> float:
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def raw_delay(self) -> None:
        if self._spinner:
            self._spinner.launch((1, 1, 1, 1, 1, 1, 0), b"", ())

    @cached_property
    def _spinner(self) -> Launcher | None:
        with contextlib.suppress(Error):  # a machine that runs from a bundle may have no compiler
            return self.raw_load(self.toolchain.compile(_SPIN, ()), Entry("spin", ()))
        return None

    # DLPack.

    @property
    def dlpack_stream(self) -> int:
        return int(self.queue.ptr) or _LEGACY_STREAM

    def raw_adopt(self, address: int, nbytes: int) -> int:
        return address

    def raw_hand_over(self, stream: int | None) -> None:
        if stream != _NO_STREAM and (stream := stream or _LEGACY_STREAM) != self.dlpack_stream:
            mark = self.raw_mark(timed=False)
            runtime.streamWaitEvent(stream, mark.ptr)
