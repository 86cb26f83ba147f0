"""Copies of a launch's tensors, on which a kernel can run many times from the same start."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpucore.core.buffer import Buffer
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.tensor import Tensor

_GUARD = 16 << 10  # bytes on either side: what a block of 1024 threads past the end would write, at 16 each
_POISON = 0xA5
_ALIGNMENT = 256  # a copy lies as far past such a boundary as its original
# By type: what summing in another order may cost, relative to an element's size plus the tensor's typical size.
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_PIECE = 1 << 20  # elements compared at a time, which bounds the temporaries


class _Span(NamedTuple):
    """The part of one buffer that the tensors cover, and its copy between two guards."""

    original: Buffer
    offset: int
    nbytes: int
    copy: Buffer
    copy_offset: int


class Workbench:
    """`args` are the given ones with copies for tensors. Those that overlap still do, and each keeps its alignment."""

    def __init__(self, device: Device, args: Sequence[Any]) -> None:
        self.device = device
        self.zeroed: list[Tensor] = []  # copies that start as zeros instead
        views = defaultdict(list)
        for arg in args:
            if isinstance(arg, Tensor):
                views[arg.buffer].append(arg)
        self._spans = {buffer: self._span(buffer, tensors) for buffer, tensors in views.items()}
        self.args = [self._twin(arg) if isinstance(arg, Tensor) else arg for arg in args]
        self.tensors = {index: arg for index, arg in enumerate(self.args) if isinstance(arg, Tensor)}

    def _span(self, buffer: Buffer, tensors: Sequence[Tensor]) -> _Span:
        start = min(tensor.offset for tensor in tensors)
        nbytes = max(tensor.offset + tensor.nbytes for tensor in tensors) - start
        lead = _GUARD + (buffer.hold().block.address + start) % _ALIGNMENT
        return _Span(buffer, start, nbytes, self.device.allocate(lead + nbytes + _GUARD, "copy for tuning"), lead)

    def _twin(self, tensor: Tensor) -> Tensor:
        span = self._spans[tensor.buffer]
        return Tensor(span.copy, tensor.shape, tensor.dtype, span.copy_offset + tensor.offset - span.offset)

    def reset(self) -> None:
        for span in self._spans.values():
            span.copy.fill(_POISON, 0, span.copy_offset)
            span.copy.fill(_POISON, span.copy_offset + span.nbytes)
            span.copy.copy_from(span.original, span.copy_offset, span.offset, span.nbytes)
        for tensor in self.zeroed:
            tensor.fill_bytes(0)

    def overrun(self) -> bool:
        """Whether a guard has been written to since the last reset."""
        return any(
            set(span.copy.read(span.copy_offset) + span.copy.read(offset=span.copy_offset + span.nbytes)) != {_POISON}
            for span in self._spans.values()
        )

    def contents(self) -> dict[int, Array]:
        """Each tensor, by its place among the arguments."""
        return {index: tensor.numpy() for index, tensor in self.tensors.items()}

    def differing(self, wanted: dict[int, Array], tolerance: float | None) -> int | None:
        """The place of a tensor that is unlike its earlier `contents`, if any."""
        for index, tensor in self.tensors.items():
            if not _alike(tensor.numpy().ravel(), wanted[index].ravel(), tensor.dtype, tolerance):
                return index
        return None


def _alike(got: Array, wanted: Array, dtype: DType, tolerance: float | None) -> bool:
    if got.dtype.names:
        return all(_alike(got[name].ravel(), wanted[name].ravel(), dtype, tolerance) for name in got.dtype.names)
    if np.array_equal(got, wanted):
        return True
    if got.dtype.kind not in "fc":
        return False
    if tolerance is None:
        tolerance = _TOLERANCES.get(dtype.name) or _TOLERANCES[got.real.dtype.name]
    with np.errstate(all="ignore"):
        return all(
            np.allclose(ours, theirs, tolerance, tolerance * _typical_size(theirs), equal_nan=True)
            for ours, theirs in zip(_pieces(got), _pieces(wanted), strict=True)
        )


def _pieces(values: Array) -> Iterable[Array]:
    wide = np.result_type(values, np.float64)
    return (values[start : start + _PIECE].astype(wide) for start in range(0, values.size, _PIECE))


def _typical_size(wanted: Array) -> float:
    """A median, since memory that the kernel leaves alone may hold anything."""
    sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
    return float(np.median(sizes)) if sizes.size else 0
