"""Small tensors that go to the device together."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.tensor import Tensor

Fields: TypeAlias = dict[str, tuple[tuple[int, ...], DType]]  # each tensor's shape, and its type of four bytes


class Inputs:
    """They share a buffer, so that they go up in one copy. Any `others` of the devices get the same."""

    def __init__(self, device: Device, fields: Fields, others: Iterable[Device] = ()) -> None:
        sizes = (-(-math.prod(shape) // 4) * 16 for shape, _ in fields.values())
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        self._buffers = [each.allocate(nbytes, "pass inputs") for each in (device, *others)]
        places = list(zip(fields.items(), offsets, strict=True))
        self.on = {
            buffer.device: {name: Tensor(buffer, *field, offset) for (name, field), offset in places}
            for buffer in self._buffers
        }
        self._tensors = self.on[device]
        self._packed = np.empty(nbytes, np.uint8)
        self._host = {
            name: np.ndarray(each.shape, each.dtype.storage, self._packed, each.offset)
            for name, each in self._tensors.items()
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def span(self, device: Device, first: str, last: str) -> Tensor:
        """The bytes there of these two fields, and of any between them."""
        start, end = self.on[device][first], self.on[device][last]
        return Tensor(start.buffer, end.offset + end.nbytes - start.offset, np.uint8, start.offset)

    def blank(self) -> Mapping[str, Array]:
        """Zeros on the host, to fill in and `send`."""
        self._packed.fill(0)
        return self._host

    def send(self, last: str | None = None) -> None:
        """Queue their copy, or that of the fields up to `last`."""
        end = self._tensors[last].offset + self._tensors[last].nbytes if last else None
        for buffer in self._buffers:
            buffer.write(self._packed[:end].copy(), wait=False)
