"""A kernel's launch as C describes it. Buffers and values have no types there, so the kernel's signature gives them."""

import functools
from typing import Any

import numpy as np

from gpucore.capi import handles
from gpucore.capi.values import CData, CType, ffi, refuse_reserved, required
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

    def launch(self, geometry: CData, arguments: list[CData]) -> None:
        parameters = self._kernel.parameters
        values: list[Any] = arguments  # the kernel refuses a wrong number of them
        if len(arguments) == len(parameters):
            values = list(map(self._value, parameters, arguments))
        extents = _extents(ffi.typeof(geometry), ffi.buffer(required(geometry, "geometry"))[:])
        self._kernel(*values, device=self._device, **extents)

    def _value(self, parameter: Parameter, argument: CData) -> Any:
        dtype = parameter.dtype or dtypes.uint8
        if parameter.pointer:
            return self._tensor(parameter, dtype, argument)
        if not argument.value or argument.size != parameter.size:
            raise self._unfit(parameter, f"a value of {parameter.size} bytes")
        stored = np.frombuffer(ffi.buffer(argument.value, parameter.size)[:], dtype.storage)
        return dtype.decode(stored)[0]

    def _tensor(self, parameter: Parameter, dtype: dtypes.DType, argument: CData) -> Tensor | None:
        if not argument.buffer:
            if parameter.optional and not argument.value:
                return None
            raise self._unfit(parameter, "a buffer")
        buffer, offset = handles.find(argument.buffer).value, argument.offset
        return new_tensor(buffer, (max(0, buffer.nbytes - offset) // dtype.itemsize,), dtype, offset)

    def _unfit(self, parameter: Parameter, wanted: str) -> InvalidArgument:
        return InvalidArgument(f"{self._kernel.name}: `{parameter.declared}` takes {wanted}")


@functools.lru_cache(maxsize=256)
def _extents(kind: CType, struct: bytes) -> dict[str, Any]:
    """A `gpucore_geometry` as the keywords of a launch. Reading its fields each time would take as long as that."""
    geometry = ffi.cast(kind, ffi.from_buffer(struct))
    refuse_reserved(geometry.reserved)
    axes = {name: tuple(np.trim_zeros(list(getattr(geometry, name)), "b")) for name in ("threads", "grid", "block")}
    given = {name: sizes for name, sizes in axes.items() if sizes}
    return ({} if "grid" in given else {"threads": 0}) | given | {"shared": geometry.shared}
