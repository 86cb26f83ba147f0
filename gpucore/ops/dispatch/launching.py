"""What the portable implementations share."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpucore.compiler.kernel import Kernel
from gpucore.compiler.source import PORTABLE_KERNELS, Source
from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import DType
from gpucore.core.features import Feature
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Typed
from gpucore.ops.dispatch.implementation import Call
from gpucore.ops.dispatch.operands import leaves

FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)  # those that `load` and `store` take
NUMBERS = tuple(dtype for dtype in dtypes.ALL if not dtype.quantized and dtype is not dtypes.bool_)
WILD = (10**9, 2**31 - 1, -(2**31), -(10**9))  # for examples: int32 values that index nothing
BLOCK, LEAST_BLOCK = 256, 32  # threads: as kernels are tuned, and the fewest that each can make do with


def portable_kernel(file: str, name: str | None = None, **settings: Any) -> Kernel:
    return Kernel(partial(Source.from_file, PORTABLE_KERNELS / file), name, **settings)


def kernel_enum(file: str) -> tuple[str, ...]:
    """The names in a header's enum, by number, so that Python and the kernels cannot disagree."""
    (members,) = re.findall(r"^enum \{(.*?)\}", (PORTABLE_KERNELS / file).read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return tuple(members.replace(",", " ").split())


FORMATS = {dtypes.dtype_of(name.lower()): number for number, name in enumerate(kernel_enum("dequantize.cuh"))}


def ragged(width: int, *tensors: Tensor | None) -> bool:
    """Whether dequantize.cuh must read float rows of this width one element at a time."""
    return bool(width % 32) or not all(tensor is None or tensor.aligned for tensor in tensors)


def arithmetic_type(dtype: DType) -> DType:
    """The type in which kernels compute on elements of `dtype`."""
    return dtypes.float32 if dtype in FLOATS else dtype


def types_fit(call: Call) -> bool:
    """False if the call has float64 in it, and the device does not."""
    types = (getattr(leaf, "dtype", leaf) for leaf in leaves(tuple(vars(call).values())))
    return Feature.FP64 in call.device.features or dtypes.float64 not in types


def is_gpu(device: Device) -> bool:
    """Whether threads should share their work. On a CPU a barrier costs far more than it saves."""
    return device.info.kind != "cpu"


def repays_compiling(x: Tensor) -> bool:
    """Whether x is so large that a faster kernel is worth the wait, where NumPy could start at once."""
    return x.size >= 1 << 16


def slow_in_numpy(call: Call) -> bool:
    """For `beats_numpy`: NumPy converts 16-bit floats one at a time, and a kernel is 4 to 9 times as fast."""
    return call.x.dtype in (dtypes.float16, dtypes.bfloat16) and repays_compiling(call.x)


def block_size(device: Device, *kernels: Kernel, most: int = BLOCK) -> int:
    """For kernels that take any block: `most`, or the largest power of two that they are allowed, if that is less.

    An OpenCL driver gives each kernel a limit of its own, by the registers that it uses.
    """
    for kernel in kernels:
        if (limit := kernel.max_threads(device)) < most:
            most = 1 << limit.bit_length() - 1
    return most


def fitted(device: Device, *kernels: Kernel, most: int = BLOCK, constant: str = "THREADS") -> tuple[list[Kernel], int]:
    """For kernels that were compiled for `most` threads: themselves or variants for fewer, and for how many."""
    if most <= LEAST_BLOCK or (threads := block_size(device, *kernels, most=most)) == most:
        return [*kernels], most
    threads = max(threads, LEAST_BLOCK)
    variants = (kernel.specialize(**{constant: threads}) for kernel in kernels)
    return fitted(device, *variants, most=threads, constant=constant)


def across(kernel: Kernel, device: Device, rows: int, width: int) -> Callable[..., None]:
    """A launch with a thread for each column of each row. The row is `blockIdx.x`."""
    block = block_size(device, kernel)
    return partial(kernel, grid=(rows, -(-width // block)), block=block)


def group_size(device: Device, width: int, each: int) -> int:
    """The fewest threads, a power of two up to a block's 256, that have at most `each` elements of a row apiece."""
    return min(BLOCK, 1 << (max(width - 1, 0) // each).bit_length()) if is_gpu(device) else 1


def row_group(device: Device, width: int) -> int:
    """How many threads should reduce a row together."""
    return 1 if not is_gpu(device) else BLOCK if width > 1024 else 32 if width > 16 else 4


def in_groups(kernel: Kernel, device: Device, count: int, group: int = 1) -> Callable[..., None]:
    """A launch of `count` groups of threads, in small blocks, which spread a small job over the device."""
    return partial(kernel, threads=count * group, block=max(group, block_size(device, kernel, most=64)))


def by_rows(kernel: Kernel, device: Device, rows: int, width: int, **constants: Any) -> Callable[..., None]:
    """A launch of a kernel in which GROUP threads reduce each row."""
    group = row_group(device, width)
    (kernel,), group = fitted(device, kernel.specialize(**constants, GROUP=group), most=group, constant="GROUP")
    return in_groups(kernel, device, rows, group)


def sample(rng: "np.random.Generator", shape: tuple[int, ...], dtype: DType = dtypes.float32) -> Typed:
    """Random values for an example."""
    return Typed(rng.standard_normal(shape) if dtype.floating else rng.integers(0, 100, shape), dtype)
