"""Weights go from the host's memory to a device, one after another, for as long as one block needs them."""

import collections
import contextlib
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpucore import ops
from gpucore.core.device import Device
from gpucore.core.driver import Queue
from gpucore.core.dtypes import DType
from gpucore.core.errors import Error
from gpucore.core.queues import on_queue, wait_for_stream
from gpucore.core.streams import Event
from gpucore.core.tensor import Tensor
from gpucore.ops import PLAIN, BitMap, Weight

_AHEAD = 2  # matrices on their way; with one, the bus would rest while the device unpacks it
MATRICES_HELD = _AHEAD + 4  # on the device at once: those, a block's three, and one more while it is prepared


class _Copy(NamedTuple):
    number: int  # of the weight
    target: Tensor
    done: Event


class Streamer:
    """It copies the next weights on a stream of its own, while the device works with those before.

    That is no `Stream`, beside which the pool would reuse no memory until the copies had ended.
    """

    def __init__(self, device: Device, weights: Sequence[Weight]) -> None:
        """`weights` are the host's, in the order in which a pass uses them."""
        self._device, self._weights = device, weights
        self._sources = [
            device.call(device.raw_pin, each.parts[0].view().reshape(-1).view(np.uint8)) for each in weights
        ]
        self._queue = device.call(device.raw_queue)
        self._slots: dict[int, Tensor] = {}
        self._coming: collections.deque[_Copy] = collections.deque()
        self._maps: dict[tuple[DType, int], BitMap] = {}
        weakref.finalize(self, _await_copies, device, self._queue, self._sources, self._slots).atexit = False

    def fetch(self, number: int) -> Weight:
        """One of the weights, on the device and in its layout."""
        if not self._coming or self._coming[0].number != number:  # a pass starts, or has paused for another
            self._coming.clear()
            self._copy_from(number)
        weight, copy = self._weights[number], self._coming.popleft()
        self._device.wait(copy.done)
        stored = copy.target.copy() if weight.layout == PLAIN else ops.move_bits(copy.target, self._map(weight))
        self._copy_from(number + 1)
        prepared: Weight = ops.prepare(stored.reinterpret(weight.dtype, weight.shape))
        return prepared

    def _copy_from(self, first: int) -> None:
        """Start those of the next copies that have not started."""
        device = self._device
        for number in range(first + len(self._coming), min(first + _AHEAD, len(self._weights))):
            if (slot := self._slots.get(number % _AHEAD)) is None:
                largest = max(source.size for source in self._sources)
                slot = self._slots[number % _AHEAD] = device.empty(largest, np.uint8, "streamed weights")
            packed, vacated = self._weights[number].parts[0], device.event()
            with on_queue(device, self._queue):
                device.wait(vacated)
                slot.buffer.write(self._sources[number], wait=False)
                self._coming.append(_Copy(number, slot[: packed.nbytes].reshape(len(packed), -1), device.event()))

    def _map(self, weight: Weight) -> BitMap:
        if (key := (weight.dtype, weight.shape[1])) not in self._maps:
            self._maps[key] = ops.unpacking(weight).on(self._device)
        return self._maps[key]


def _await_copies(device: Device, queue: Queue, *_memory: object) -> None:
    """Their sources and targets live until this returns."""
    with on_queue(device, queue), contextlib.suppress(Error):
        wait_for_stream(device)
