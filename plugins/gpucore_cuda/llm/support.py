"""What these implementations share: which cards they serve, and how their kernels are found."""

from functools import cache
from pathlib import Path
from typing import Any

from gpucore import Device, Feature, Kernel
from gpucore_cuda.launcher import CudaLauncher
from gpucore_cuda.overlap import OverlappingLauncher

GATE: dict[str, Any] = {"backend": "cuda", "features": [Feature.TENSOR_CORES], "min_level": (7, 5)}
MOST_WARPS = 24  # that `warps_over_half` gives
FLOAT16_ARITHMETIC = 4e-3  # as a tolerance: rounding both factors to float16 in NumPy errs by up to 2.5e-3


def kernel(file: str, name: str | None = None, *, overlap: bool = True) -> Kernel:
    return Kernel.from_file(Path(__file__).with_name(file), name, overlap=overlap)


@cache
def variant(kernel: Kernel, device: Device, **constants: Any) -> Kernel:
    """`kernel` with these constants, and with all the shared memory there is on any multiprocessor where it runs.

    The driver would set aside only what one kernel needs, and the next could not start beside it.
    """
    special = kernel.specialize(**constants)
    launcher = special.load(device)
    if isinstance(launcher, OverlappingLauncher) and isinstance(launcher.overlapping, CudaLauncher):
        device.call(launcher.overlapping.prefer_shared_memory)
    return special


@cache
def warps_over_half(kernel: Kernel, device: Device, planned: int) -> int:
    """The warps with which a block of this `variant` takes over half the registers, as its plan meant it to.

    Plans count on 56 a thread, but some variants need only 48.
    """
    launcher = kernel.load(device)
    if isinstance(launcher, OverlappingLauncher) and isinstance(launcher.overlapping, CudaLauncher):
        return MOST_WARPS if planned > 16 and launcher.overlapping.registers <= 48 else planned
    return planned


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def block_for(items: int) -> int:
    """The threads of a block that has one for each item, as far as it can."""
    return min(1024, 32 * ceil_div(items, 32))


def copy_method(device: Device) -> str:
    """The best way to fill shared memory, as ring.cuh names it."""
    if device.supports("cuda.bulk_copy"):
        return "TMA"
    return "CP_ASYNC" if device.supports("async_copy") else "DIRECT"


def shared_bytes(device: Any, blocks: int = 1) -> int:
    """The dynamic shared memory that each of `blocks` on one multiprocessor can have."""
    reserved, static = 1024, 2048  # the driver's for each block, and room for the kernels' own SHARED arrays
    return int((device.max_shared + reserved) // blocks - reserved - static)
