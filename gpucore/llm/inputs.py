"""Small tensors that go to the device together."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.tensor import Tensor

Fields: TypeAlias = dict[str, tuple[tuple[int, ...], DType]]  # each tensor's shape, and its type of four bytes


class Inputs:
    """They share a buffer, so that they go up in one copy."""

    def __init__(self, device: Device, fields: Fields) -> None:
        sizes = (-(-math.prod(shape) // 4) * 16 for shape, _ in fields.values())
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        self._buffer = device.allocate(nbytes, "pass inputs")
        self._tensors = {
            name: Tensor(self._buffer, *field, offset)
            for (name, field), offset in zip(fields.items(), offsets, strict=True)
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    @contextmanager
    def writing(self, *names: str) -> Iterator[Mapping[str, Array]]:
        """Gives zeros to fill in, and then queues their copy. `names` are the first few fields; by default, all."""
        tensors = {name: self._tensors[name] for name in names or self._tensors}
        packed = np.zeros(max(tensor.offset + tensor.nbytes for tensor in tensors.values()), np.uint8)
        yield {name: np.ndarray(t.shape, t.dtype.storage, packed, t.offset) for name, t in tensors.items()}
        self._buffer.write(packed, wait=False)
