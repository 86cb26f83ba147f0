"""A few tokens go from a device to the host, and their results come back.

The host waits for the device, and queues what follows only once its own work is done. The device never waits for the
host, so no error or interrupt on one side can leave the other waiting.
"""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from gpucore.core import dtypes
from gpucore.core.buffer import Buffer
from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import Array, DType
from gpucore.core.graph import Graph, on_host
from gpucore.core.streams import Event
from gpucore.core.tensor import Tensor
from gpucore.core.work import Recording, Scratch


class Mailbox:
    """Pinned rows that both sides use. Kernels that can reach them do so, which is quicker than a copy."""

    def __init__(self, device: Device, host: Device, shape: tuple[int, int], dtype: DType = dtypes.float32) -> None:
        self._device, self._dtype = device, dtype
        self._array: Array
        self._mapped: Tensor | None
        self._array, self._mapped = device.mapped(shape, dtype) or (device.pinned(shape, dtype), None)
        self.on_host = host.from_dlpack(self._array)

    def on_device(self, rows: int) -> Tensor:
        """Room for what will be sent."""
        if self._mapped is not None:
            return self._mapped[:rows]
        return self._device.empty((rows, self._array.shape[1]), self._dtype, "mailbox")

    def send(self, tensor: Tensor) -> None:
        """Queue what brings a tensor from `on_device` to the host."""
        if self._mapped is None:
            self.copy(tensor)

    def copy(self, tensor: Tensor) -> None:
        """As `send`, for any other tensor."""
        tensor.numpy(self._array[: len(tensor)], wait=False)

    def receive(self, rows: int) -> Tensor:
        """What the host has left there."""
        tensor = self.on_device(rows)
        if self._mapped is None:
            tensor.write(self._array[:rows], wait=False)
        return tensor


class Handover:
    """One for all of a device's blocks, which take turns."""

    def __init__(self, device: Device, host: Device, tokens: int, width: int, top_k: int) -> None:
        self._device, self._host, self.most_tokens = device, host, tokens
        self.inputs, self.outputs = (Mailbox(device, host, (tokens, width)) for _ in range(2))
        self.ids, self.scores = (
            Mailbox(device, host, (tokens, top_k), dtype) for dtype in (dtypes.int32, dtypes.float32)
        )
        self.guesses = Mailbox(device, host, (1, top_k), dtypes.int32)
        self.token_ids = Mailbox(device, host, (tokens, 1), dtypes.int32)
        self._sent: Event | None = None
        self._scratch: WeakKeyDictionary[Recording, Scratch] = WeakKeyDictionary()  # the host's, for a whole pass

    def sent(self) -> None:
        """The host needs nothing that the device is given from here on, so the two work at once."""
        on_host(self._device, self._mark)

    def result(self, rows: int, work: Callable[[], object]) -> Tensor:
        """Call `work`, which fills `outputs` with ops on the host, once what was sent has arrived."""
        if recording := self._device.local.recording:
            with Graph(self._host, pool_of(self._host), self._scratch.setdefault(recording, {})) as graph:
                work()
            work = graph.replay
        on_host(self._device, partial(self._once_arrived, work))
        return self.outputs.receive(rows)

    def _once_arrived(self, work: Callable[[], object]) -> None:
        assert self._sent
        self._sent.synchronize()
        work()

    def _mark(self) -> None:
        self._sent = self._device.event()


def alias(x: Tensor) -> Tensor:
    """The same memory. A recording that holds it can still give that to later steps, once `x` is dropped."""
    return Tensor(Buffer(x.device, x.buffer.hold(), x.buffer.nbytes, x.buffer.name), x.shape, x.dtype, x.offset)
