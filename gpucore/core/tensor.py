"""A shape and an element type on a buffer."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, final

import numpy as np

from gpucore.core import dlpack
from gpucore.core.buffer import Buffer, whole_number
from gpucore.core.conversion import host_array
from gpucore.core.dtypes import Array, DType, TypeLike, dtype_of
from gpucore.core.errors import CopyFailed, DtypeMismatch, FeatureNotSupported, InvalidArgument, ShapeMismatch
from gpucore.core.features import Feature
from gpucore.core.queues import before_reading, wait_for_stream
from gpucore.core.sealed import Fixed

if TYPE_CHECKING:
    from gpucore.core.device import Device

Shape: TypeAlias = tuple[int, ...]


class _NoSuchRow(InvalidArgument, IndexError):
    """An IndexError too, which ends a loop over a tensor."""


def shape_of(shape: int | Sequence[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape)) if isinstance(shape, tuple | list) else (operator.index(shape),)  # type: ignore[arg-type]
    except TypeError:
        raise InvalidArgument(f"a shape is made of whole numbers, unlike {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise InvalidArgument(f"a shape has no negative size, unlike {sizes}")
    return sizes


class _TensorFields:
    __slots__ = ("buffer", "device", "dtype", "nbytes", "offset", "shape", "signature", "size")
    buffer: Buffer
    device: "Device"
    dtype: DType
    nbytes: int
    offset: int
    shape: Shape
    signature: tuple[Shape, DType, int, "Device"]  # all that an op's dispatch may depend on
    size: int


def new_tensor(buffer: Buffer, shape: Shape, dtype: DType, offset: int = 0) -> "Tensor":
    """`Tensor(...)`, for arguments that are known to be of these very types."""
    size = math.prod(shape)
    nbytes = size * dtype.itemsize if dtype.block == 1 else dtype.nbytes(shape)
    if not 0 <= offset <= buffer.nbytes - nbytes:
        raise ShapeMismatch(f"{dtype}{list(shape)} at offset {offset} does not fit in {buffer.nbytes} bytes")
    misalignment = ((buffer.lease or buffer.hold()).block.address + offset) & 15
    if misalignment and misalignment % dtype.storage.alignment:
        raise InvalidArgument(f"{dtype} elements cannot start at offset {offset}")
    tensor: Any = _TensorFields()
    tensor.buffer = buffer
    tensor.device = buffer.device
    tensor.shape = shape
    tensor.dtype = dtype
    tensor.offset = offset
    tensor.size = size
    tensor.nbytes = nbytes
    tensor.signature = shape, dtype, misalignment, buffer.device
    tensor.__class__ = Tensor
    return tensor  # type: ignore[no-any-return]


@final
class Tensor(_TensorFields, Fixed):
    """A contiguous array on a device. It is a typed handle: compute with ops and kernels, or share it by DLPack."""

    __slots__ = ()

    def __new__(cls, buffer: Buffer, shape: int | Sequence[int], dtype: TypeLike, offset: int = 0) -> "Tensor":
        if type(buffer) is not Buffer:
            raise InvalidArgument(f"Tensor takes a Buffer, not {type(buffer).__name__}; for data, use device.asarray")
        return new_tensor(buffer, shape_of(shape), dtype_of(dtype), whole_number(offset, "offset"))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def aligned(self) -> bool:
        """Whether it starts on a multiple of 16 bytes, as vector loads need. A slice may not."""
        return not self.signature[2]

    @property
    def address(self) -> int:
        """The pointer to the first element, on backends that have pointers."""
        return self.buffer.hold().block.address + self.offset

    def free(self) -> None:
        """Free the buffer, and with it every view."""
        self.buffer.free()

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """A view with another shape. One size may be -1."""
        sizes: list[Any] = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and self.size % known == 0:
            sizes[sizes.index(-1)] = self.size // known
        if -1 in sizes or math.prod(shape_of(sizes)) != self.size:
            raise ShapeMismatch(f"cannot reshape {self.shape} to {tuple(sizes)}")
        return new_tensor(self.buffer, shape_of(sizes), self.dtype, self.offset)

    def reinterpret(self, dtype: TypeLike, shape: int | Sequence[int] | None = None) -> "Tensor":
        """A view of the leading bytes as another type; flat, unless given a shape."""
        dtype = dtype_of(dtype)
        shape = shape_of(self.nbytes // dtype.itemsize * dtype.block if shape is None else shape)
        if dtype.nbytes(shape) > self.nbytes:
            raise ShapeMismatch(f"{dtype}{list(shape)} is larger than {self!r}")
        return new_tensor(self.buffer, shape, dtype, self.offset)

    def __getitem__(self, rows: int | slice) -> "Tensor":
        """A view of one row, or of a run of rows."""
        if not self.shape:
            raise InvalidArgument("a tensor with no axes has no rows; read it with .numpy()")
        try:
            chosen, rest = range(self.shape[0])[rows], self.shape[1:]
        except IndexError:
            raise _NoSuchRow(f"{self} has no row {rows}") from None
        except (TypeError, ValueError):
            raise InvalidArgument(f"a tensor takes one row or one slice of its first axis, not {rows!r}") from None
        if isinstance(chosen, int):
            first, shape = chosen, rest
        elif chosen.step == 1:
            first, shape = chosen.start, (len(chosen), *rest)
        else:
            raise InvalidArgument("a tensor is contiguous, so its slices have no step")
        return new_tensor(self.buffer, shape, self.dtype, self.offset + self.dtype.nbytes((first, *rest)))

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidArgument("a tensor with no axes has no length")
        return self.shape[0]

    def write(self, values: Any, *, wait: bool = True) -> None:
        """Copy host values of this shape here. For `wait`, see `Buffer.write`."""
        if wait:
            _, values = host_array(values, self.dtype)
        self.buffer.write(self._matching(values), self.offset, wait=wait)

    def numpy(self, out: Array | None = None, *, wait: bool = True) -> Array:
        """A copy on the host. bfloat16 widens to float32, and quantised types come as their bytes.

        `out` takes the elements as they are stored, and lets the copy be only queued with `wait=False`.
        """
        if out is not None:
            self.buffer.read(offset=self.offset, out=self._matching(out), wait=wait)
            return out
        if not wait:
            raise InvalidArgument("a read that does not wait needs `out`")
        return self.dtype.decode(self.numpy(np.empty(self.dtype.storage_shape(self.shape), self.dtype.storage)))

    def view(self) -> Array:
        """This very memory as a NumPy array of the stored type, for implementations on a HOST_VIEW device."""
        if Feature.HOST_VIEW not in self.device.features:
            raise FeatureNotSupported(f"the host cannot see the memory of {self.device.id}; copy it with .numpy()")
        return dlpack.window(self)

    def copy_from(self, source: "Tensor") -> None:
        """Queue a copy from a tensor of the same shape, type and device."""
        if not isinstance(source, Tensor):
            raise InvalidArgument(f"copy_from takes a Tensor, not {type(source).__name__}; use write for host data")
        if source.shape != self.shape or source.dtype is not self.dtype:
            raise (ShapeMismatch if source.shape != self.shape else DtypeMismatch)(f"cannot copy {source} to {self}")
        self.buffer.copy_from(source.buffer, self.offset, source.offset, self.nbytes)

    def copy(self) -> "Tensor":
        """A copy in new memory on the same device."""
        twin = self.device.empty(self.shape, self.dtype, self.buffer.name)
        twin.copy_from(self)
        return twin

    def to(self, device: "Device") -> "Tensor":
        """This tensor if it is on `device`, else a copy made through the host."""
        if device is self.device:
            return self
        if not hasattr(device, "raw_allocate"):
            raise InvalidArgument(f"`to` takes a Device, as from gpucore.pick, not {device!r}")
        return device.asarray(self.numpy(), self.dtype, self.buffer.name)

    def fill_bytes(self, byte: int = 0) -> Self:
        """Queue setting each of its bytes to `byte`, and return this tensor."""
        self.buffer.fill(byte, self.offset, self.nbytes)
        return self

    def _matching(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray) or not array.flags.c_contiguous:
            raise InvalidArgument("this copy needs a contiguous NumPy array")
        if array.dtype != self.dtype.storage:
            raise DtypeMismatch(f"the host array is {array.dtype}, but {self} is stored as {self.dtype.storage}")
        if array.shape != self.dtype.storage_shape(self.shape):
            raise ShapeMismatch(f"the host array has shape {array.shape}, unlike {self}")
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if Feature.HOST_VIEW in self.device.features and not self.dtype.name.startswith(("bfloat16", "float8")):
            before_reading(self.device)
            wait_for_stream(self.device)
            return np.array(self.view(), dtype, copy=copy)
        if copy is False:
            raise CopyFailed(f"NumPy cannot see {self} without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"{self} cannot be exported to DLPack device {dl_device}")
        return dlpack.export(self.copy() if copy else self, stream, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        dlpack.require_support(self.device)
        return self.device.dlpack_device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dlpack.cuda_interface(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.buffer, self.shape, self.dtype, self.offset)

    def __repr__(self) -> str:
        freed = "" if self.buffer.lease else ", freed"
        return f"<Tensor {self.dtype}{list(self.shape)} on {self.device.id}{freed}>"
