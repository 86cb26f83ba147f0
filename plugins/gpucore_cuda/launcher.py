"""Launches a CuPy function through the driver, which takes packed arguments and launch attributes."""

import ctypes
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpucore import LaunchFailed
from gpucore.plugin import Entry, Geometry, Launcher, Lease
from gpucore_cuda.runtime import CudaFailure, Owner, checked, cu

if TYPE_CHECKING:
    from gpucore_cuda.device import CudaDevice

_Function = cu.CUfunction_attribute
_WRONG_CONTEXT = (cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, cu.CUresult.CUDA_ERROR_INVALID_HANDLE)
_launch = cu.cuLaunchKernelEx


class _Call(threading.local):
    """A thread's own argument memory and configuration, so that a launch sets only what changed."""

    def __init__(self, entry: Entry, overlap: bool) -> None:
        self.memory = (ctypes.c_char * max((p.offset + p.size for p in entry.parameters), default=0))()
        start = ctypes.addressof(self.memory)
        self.pointers = (ctypes.c_void_p * len(entry.parameters))(*(start + p.offset for p in entry.parameters))
        config = cu.CUlaunchConfig()
        if overlap:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        self.state: list[Any] = [self.memory, ctypes.addressof(self.pointers), config, None, None]


class Module:
    """A loaded binary, which lives as long as its launchers."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner


class CudaLauncher(Launcher):
    def __init__(self, device: "CudaDevice", module: Module, entry: Entry) -> None:
        self.device, self.module = device, module
        self.function = cu.CUfunction(module.owner.native.get_function(entry.name).ptr)
        self.max_threads = self._attribute(_Function.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        self.max_shared = device.max_shared - self._attribute(_Function.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        dynamic = _Function.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(self.function, dynamic, self.max_shared))
        self._call = _Call(entry, entry.overlap and device.supports("cuda.dependent_launch"))

    @property
    def registers(self) -> int:
        """Of a thread."""
        return self._attribute(_Function.CU_FUNC_ATTRIBUTE_NUM_REGS)

    def prefer_shared_memory(self) -> None:
        """Give shared memory all that it can take from the L1 cache."""
        checked(cu.cuFuncSetAttribute(self.function, _Function.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))

    def _attribute(self, which: Any) -> int:
        return int(checked(cu.cuFuncGetAttribute(which, self.function)))

    def launch(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> None:
        state = self._call.state
        memory, pointers, config, last_geometry, last_queue = state
        queue = self.device.local.queue
        if geometry is not last_geometry or queue is not last_queue:
            state[3] = None  # an interrupt must not leave it half set
            config.gridDimX, config.gridDimY, config.gridDimZ = geometry[:3]
            config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = geometry[3:]
            config.hStream = self.device.queue.ptr
            if self.device.only_card and (last_geometry is None or queue is not last_queue):
                self.device.claim_thread()
            state[3:] = geometry, queue
        memory.raw = arguments
        if self.device.only_card:
            # Its context is nearly always current already, and asking would cost a tenth of the launch.
            (status,) = _launch(config, self.function, pointers, 0)
            if not status:
                return
            if status not in _WRONG_CONTEXT:
                raise CudaFailure(status, LaunchFailed)
        (status,) = self.device.call(_launch, config, self.function, pointers, 0)
        if status:
            raise CudaFailure(status, LaunchFailed)
