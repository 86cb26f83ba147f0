"""Copies from one device to another."""

import itertools
from collections.abc import Sequence

import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.streams import Event
from gpucore.core.tensor import Tensor


class PeerCopier:
    """Queues copies through pinned host memory, in order with the work of both devices. It is for one thread at a time.

    Between devices that share events the host waits for neither. Otherwise it waits for the source's work.
    """

    def __init__(self, source: Device, target: Device) -> None:
        self._source, self._target = source, target
        self._stage: Array = np.empty(0, np.uint8)
        self._emptied: Event | None = None  # when the target has read what was last in the stage

    def copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Each source to a target of its size."""
        edges = list(itertools.accumulate((tensor.nbytes for tensor in sources), initial=0))
        if edges[-1] > self._stage.size:
            self._stage = self._pinned(1 << (edges[-1] - 1).bit_length())
        elif self._emptied:
            self._source.wait(self._emptied)
        pieces = [self._stage[start:end] for start, end in itertools.pairwise(edges)]
        for tensor, piece in zip(sources, pieces, strict=True):
            tensor.buffer.read(offset=tensor.offset, out=piece, wait=False)
        self._target.wait(self._source.event())
        for tensor, piece in zip(targets, pieces, strict=True):
            tensor.buffer.write(piece, tensor.offset, wait=False)
        self._emptied = self._target.event()

    def _pinned(self, nbytes: int) -> Array:
        """By the target if it can: it uses the memory last, and a device keeps what it pinned until its work ends."""
        pinned = self._target.call(self._target.raw_pinned, nbytes)
        return self._source.pinned(nbytes, np.uint8) if pinned is None else pinned
