"""A kernel's launch as C describes it. Buffers and values have no types there, so the kernel's signature gives them."""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from gpucore.capi import handles
from gpucore.capi.values import CData, CType, ffi, refuse_reserved, required
from gpucore.compiler.arguments import CODES
from gpucore.compiler.kernel import Kernel
from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor, new_tensor
from gpucore.core.toolchain import Parameter


class LoadedKernel:
    def __init__(self, kernel: Kernel, device: Device) -> None:
        kernel.load(device)
        self._kernel, self._device = kernel, device
        self._readers = [
            (_tensor_reader if each.pointer else _value_reader)(kernel, each) for each in kernel.parameters
        ]

    def launch(self, geometry: CData, arguments: list[CData]) -> None:
        if len(arguments) == len(self._readers):  # or else the kernel refuses them
            arguments = [*map(operator.call, self._readers, arguments)]
        extents = _extents(ffi.typeof(geometry), ffi.buffer(required(geometry, "geometry"))[:])
        self._kernel(*arguments, device=self._device, **extents)


def _tensor_reader(kernel: Kernel, parameter: Parameter) -> Callable[[CData], Tensor | None]:
    dtype = parameter.dtype or dtypes.uint8

    def read(argument: CData) -> Tensor | None:
        if not (handle := argument.buffer):
            if parameter.optional and not argument.value:
                return None
            raise InvalidArgument(f"{kernel.name}: `{parameter.declared}` takes a buffer")
        held, offset = handles.find(handle), argument.offset
        tensor: Tensor | None = held.kept.get(dtype)
        if tensor is None or tensor.offset != offset:
            length = max(0, held.value.nbytes - offset) // dtype.itemsize
            tensor = held.kept[dtype] = new_tensor(held.value, (length,), dtype, offset)
        return tensor

    return read


def _value_reader(kernel: Kernel, parameter: Parameter) -> Callable[[CData], Any]:
    dtype, size = parameter.dtype or dtypes.uint8, parameter.size
    code = CODES.get(dtype.name)

    def read(argument: CData) -> Any:
        if not (address := argument.value) or argument.size != size:
            raise InvalidArgument(f"{kernel.name}: `{parameter.declared}` takes a value of {size} bytes")
        stored = ffi.buffer(address, size)
        return (struct.unpack(code, stored) if code else dtype.decode(np.frombuffer(stored, dtype.storage)))[0]

    return read


@functools.lru_cache(maxsize=256)
def _extents(kind: CType, fields: bytes) -> dict[str, Any]:
    """A `gpucore_geometry` as the keywords of a launch. Reading its fields each time would take as long as that."""
    geometry = ffi.cast(kind, ffi.from_buffer(fields))
    refuse_reserved(geometry.reserved)
    axes = {name: _used_axes(list(getattr(geometry, name))) for name in ("threads", "grid", "block")}
    given = {name: sizes for name, sizes in axes.items() if sizes}
    return ({} if "grid" in given else {"threads": 0}) | given | {"shared": geometry.shared}


def _used_axes(sizes: list[int]) -> tuple[int, ...]:
    while sizes and not sizes[-1]:
        sizes.pop()
    return tuple(sizes)
