"""Bytes on a device."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, final

import numpy as np

from gpucore.core import tracing
from gpucore.core.conversion import refuse_masked
from gpucore.core.dtypes import Array
from gpucore.core.errors import CopyFailed, InvalidArgument, InvalidBuffer, NotResident
from gpucore.core.lease import Handle, Lease
from gpucore.core.queues import before_reading, refuse_recording, wait_for_stream
from gpucore.core.sealed import Fixed
from gpucore.core.staging import STAGED, Fill, Transfer
from gpucore.core.work import FILL, ON_DEVICE, TO_DEVICE, TO_HOST, Step

if TYPE_CHECKING:
    from gpucore.core.device import Device


class _BufferFields:
    __slots__ = ("__weakref__", "device", "lease", "lent", "name", "nbytes")
    device: "Device"
    lease: Lease | None
    lent: Lease
    name: str
    nbytes: int


_set_lease = vars(_BufferFields)["lease"].__set__


def new_buffer(device: "Device", lease: Lease, nbytes: int, name: str) -> "Buffer":
    """`Buffer(...)`, by the shortest way."""
    buffer: Any = _BufferFields()
    buffer.device = device
    buffer.lease = lease
    buffer.nbytes = nbytes
    buffer.name = name
    buffer.__class__ = Buffer
    return buffer  # type: ignore[no-any-return]


@final
class Buffer(_BufferFields, Fixed):
    """Memory from `device.allocate`. It is freed when dropped, by `free()`, or on leaving a `with` block."""

    __slots__ = ()

    def __new__(cls, device: "Device", lease: Lease, nbytes: int, name: str) -> "Buffer":
        return new_buffer(device, lease, nbytes, name)

    @property
    def valid(self) -> bool:
        """Whether it can still be used: it has not been freed, and its device has not been lost."""
        return self.lease is not None and not self.device.problem

    @property
    def handle(self) -> Handle:
        """The backend's own pointer or object."""
        return self.hold().block.handle

    def free(self) -> None:
        """End this buffer. Its memory lives on while a graph or another library uses it."""
        _set_lease(self, None)

    def lend(self) -> None:
        """Make the memory last as long as this object, even after `free()`."""
        object.__setattr__(self, "lent", self.hold())

    def hold(self) -> Lease:
        """The lease, which keeps the memory for as long as the caller keeps it."""
        lease = self.lease
        if lease is None:
            raise InvalidBuffer(f"{self.name} ({self.nbytes} bytes on {self.device.id}) was used after it was freed")
        return lease

    def check_residency(self, owner: str) -> None:
        """Raise NotResident, naming `owner`, unless the driver says that this is the device's own memory."""
        device = self.device
        if not (self.valid and device.call(device.raw_resident, self.handle)):
            device.check()
            raise NotResident(f"{self.name} of {owner} is not in the memory of {device.id}")

    def write(self, data: Any, offset: int = 0, *, wait: bool = True) -> None:
        """Copy the bytes of `data` here.

        With `wait=False` the copy is only queued, so `data` must stay unchanged until the stream reaches it. Such a
        copy overlaps other streams if `data` is pinned, and a graph repeats it from `data` at each replay.
        """
        source, device = _host_bytes(data, in_place=not wait), self.device
        lease = self._span(offset, source.size, "write")
        if not source.size:
            return
        if not wait:
            step = partial(device.raw_write_later, lease.block.handle, offset, source)
            self._queue(TO_DEVICE, source.size, step, lease)
        elif device.local.recording:  # every replay writes the bytes as they are now
            constant = lasting_buffer(device, source.size, "recorded constant")
            device.call(device.raw_write, constant.handle, 0, source)
            wait_for_stream(device)
            self.copy_from(constant, offset)
        elif source.size >= STAGED and device._stager.useful:
            fill_buffers(
                device, [(self, offset, source.size, lambda out, at: np.copyto(out, source[at : at + out.size]))]
            )
        else:
            tracing.copy_now(device, TO_DEVICE, source.size, device.raw_write, lease.block.handle, offset, source)
            if device._side_queues:  # they may use it next
                wait_for_stream(device)

    def read(self, nbytes: int | None = None, offset: int = 0, *, out: Any = None, wait: bool = True) -> Any:
        """Copy to the host: into `out`, which is returned, or else as bytes. `wait=False` only queues the copy."""
        device = self.device
        if out is None:
            if not wait:
                raise InvalidArgument("a read that does not wait needs `out`")
            nbytes = max(0, self.nbytes - whole_number(offset, "offset")) if nbytes is None else nbytes
            self._span(offset, nbytes, "read")
            return self.read(offset=offset, out=np.empty(nbytes, np.uint8)).tobytes()
        target = _host_bytes(out, in_place=True, writable=True)
        if nbytes is not None and not 0 <= whole_number(nbytes, "nbytes") <= target.size:
            raise CopyFailed(f"cannot read {nbytes} bytes into `out`, which holds {target.size}")
        target = target[:nbytes]
        lease = self._span(offset, target.size, "read")
        if not target.size:
            return out
        if not wait:
            self._queue(TO_HOST, target.size, partial(device.raw_read_later, lease.block.handle, offset, target), lease)
            return out
        before_reading(device)
        if target.size >= STAGED and device._stager.useful:
            device._stager.download(lease, offset, target)
        elif tracing.watchers:
            tracing.copy_now(device, TO_HOST, target.size, device.raw_read, lease.block.handle, offset, target)
        else:
            device.call(device.raw_read, lease.block.handle, offset, target)
        return out

    def copy_from(self, source: "Buffer", offset: int = 0, source_offset: int = 0, nbytes: int | None = None) -> None:
        """Queue a copy from a buffer of the same device."""
        device = self.device
        if not isinstance(source, Buffer):
            raise InvalidArgument(f"copy_from takes a Buffer, not {type(source).__name__}; use write for host data")
        if source.device is not device:
            raise InvalidBuffer(f"{source.name} is on {source.device.id}, not {device.id}; move it with Tensor.to")
        nbytes = max(0, source.nbytes - whole_number(source_offset, "offset")) if nbytes is None else nbytes
        origin, target = source._span(source_offset, nbytes, "copy"), self._span(offset, nbytes, "copy")
        if target.overlaps(offset, nbytes, origin, source_offset, nbytes):
            between = device.allocate(nbytes, name="overlapping copy")
            between.copy_from(source, 0, source_offset, nbytes)
            self.copy_from(between, offset)
        elif nbytes:
            step = partial(device.raw_copy, target.block.handle, offset, origin.block.handle, source_offset, nbytes)
            self._queue(ON_DEVICE, nbytes, step, target, origin)

    def fill(self, byte: int = 0, offset: int = 0, nbytes: int | None = None) -> None:
        """Queue setting `nbytes` bytes from `offset` to `byte`. By default it zeroes the whole buffer."""
        if whole_number(byte, "byte") not in range(256):
            raise InvalidArgument(f"a byte is 0 to 255, not {byte}")
        nbytes = max(0, self.nbytes - whole_number(offset, "offset")) if nbytes is None else nbytes
        lease = self._span(offset, nbytes, "fill")
        if nbytes:
            self._queue(FILL, nbytes, partial(self.device.raw_fill, lease.block.handle, offset, nbytes, byte), lease)

    def _queue(self, name: str, nbytes: int, step: Step, *leases: Lease) -> None:
        if tracing.watchers:
            tracing.queue(self.device, step, leases, "copy", name, operator.index(nbytes))
        else:
            self.device.call(step)

    def _span(self, offset: int, nbytes: int, verb: str) -> Lease:
        self.device.check()
        lease = self.hold()
        if not 0 <= whole_number(offset, "offset") <= offset + whole_number(nbytes, "nbytes") <= self.nbytes:
            raise CopyFailed(f"cannot {verb} {nbytes} bytes at offset {offset}: {self.name} holds {self.nbytes}")
        return lease

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument("device memory cannot be pickled or copied this way; use .numpy() or .copy()")

    def __repr__(self) -> str:
        return f"<Buffer {self.name!r}, {self.nbytes} bytes on {self.device.id}{'' if self.lease else ', freed'}>"


def lasting_buffer(device: "Device", nbytes: int, name: str) -> Buffer:
    """`device.allocate`, but never the scratch of a graph being recorded, which its other steps would share."""
    return new_buffer(device, device._block_pool.lease(nbytes, name), nbytes, name)


def fill_buffers(device: "Device", uploads: Iterable[tuple[Buffer, int, int, Fill]]) -> None:
    """Fill buffers from a source such as a file, on several threads and in bounded host memory.

    Each item is (buffer, offset, nbytes, fill), where `fill(out, position)` puts the next piece in a uint8 array.
    """
    refuse_recording(device, "upload")
    device._stager.upload(
        [Transfer(buffer._span(at, nbytes, "write"), at, nbytes, fill) for buffer, at, nbytes, fill in uploads]
    )


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be a whole number, not {value!r}") from None


def _host_bytes(data: Any, in_place: bool, writable: bool = False) -> Array:
    try:
        array: Array = data
        if type(data) is not np.ndarray:
            refuse_masked(data)
            array = np.asarray(data if isinstance(data, np.ndarray) else memoryview(data))
        if writable and not (array.flags.c_contiguous and array.flags.writeable):
            raise InvalidArgument("`out` must be writable and contiguous")
        if in_place and not array.flags.c_contiguous:  # a graph would repeat a stale copy of it
            raise InvalidArgument("a write that does not wait needs contiguous data")
        return array.ravel().view(np.uint8)
    except InvalidArgument:
        raise
    except TypeError:
        raise InvalidArgument(f"host data is bytes or an array of numbers, not {type(data).__name__}") from None
