"""Sharing memory with other libraries, with no copy.

NumPy makes and frees our DLPack capsules. It never reads the memory, so only a capsule's device and type need setting.
"""

import ctypes
import math
import weakref
from typing import Any, Protocol

import numpy as np

from gpucore.core import dtypes
from gpucore.core.buffer import Buffer
from gpucore.core.conversion import refuse_masked
from gpucore.core.driver import Driver
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import DtypeMismatch, FeatureNotSupported, InvalidArgument, InvalidBuffer
from gpucore.core.features import Feature
from gpucore.core.lease import Lease, foreign_lease
from gpucore.core.queues import before_reading, drain

_CUDA = 2
_BFLOAT = 4
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", _BFLOAT: "bfloat{}", 5: "complex{}", 6: "bool"}
_READ_ONLY = 1


class Shareable(Protocol):
    """A Tensor."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    dtype: DType


def require_support(device: Driver) -> None:
    if Feature.DLPACK not in device.features:
        raise FeatureNotSupported(f"{device.id} lacks dlpack; use gpucore.pick(require={{'dlpack'}})")


class _Description(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Description),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Description, int]:
    """A capsule's description and flags."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Description.from_address(address), 0
    managed = _Versioned.from_address(address)
    return managed.tensor, managed.flags


class _Window:
    """Shows NumPy a tensor's memory, and keeps that alive as the array's base."""

    def __init__(self, tensor: Shareable) -> None:
        self.lease = tensor.buffer.hold()
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (self.lease.block.address + tensor.offset, False),
            "shape": tensor.dtype.storage_shape(tensor.shape),
            "typestr": tensor.dtype.storage.str,
        }


def window(tensor: Shareable) -> Array:
    return np.asarray(_Window(tensor))


def _share(tensor: Shareable) -> None:
    require_support(tensor.buffer.device)
    before_reading(tensor.buffer.device)
    tensor.buffer.hold().block.exported = True


def export(tensor: Shareable, stream: int | None, max_version: tuple[int, int] | None) -> object:
    device = tensor.buffer.device
    _share(tensor)
    device.call(device.raw_hand_over, stream)
    capsule = window(tensor).__dlpack__(max_version=max_version)
    description, _ = _open(capsule)
    description.device[:] = device.dlpack_device
    if tensor.dtype is dtypes.bfloat16:
        description.code = _BFLOAT
    return capsule


def cuda_interface(tensor: Shareable) -> dict[str, Any]:
    device = tensor.buffer.device
    if device.dlpack_device[0] != _CUDA or tensor.dtype is dtypes.bfloat16:
        raise AttributeError(f"{tensor} has no __cuda_array_interface__")
    _share(tensor)
    # Its consumer holds the tensor alone, which must therefore keep the memory even after `free()`.
    tensor.buffer.lend()
    device.call(device.raw_synchronize)  # torch ignores the interface's stream
    return _Window(tensor).__array_interface__ | {"strides": None, "stream": None}


def _capsule_of(source: Any, stream: int | None) -> object:
    try:
        return source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        return source.__dlpack__(stream=stream)


def adopt(device: Driver, source: Any) -> tuple[Lease | None, tuple[int, ...], DType, bool]:
    """A lease on another library's memory unless empty, its shape and type, and whether it is read-only."""
    require_support(device)
    if not hasattr(source, "__dlpack__"):
        raise InvalidArgument(f"{type(source).__name__} does not support DLPack; give asarray a NumPy copy")
    refuse_masked(source)
    where = tuple(map(int, source.__dlpack_device__()))
    if where != device.dlpack_device:
        raise InvalidBuffer(f"the array is on DLPack device {where}, but {device.id} is {device.dlpack_device}")
    try:
        capsule = _capsule_of(source, device.dlpack_stream)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"{type(source).__name__} would not share its memory: {error}") from error

    description, flags = _open(capsule)
    if description.lanes != 1 or description.code not in _TYPE_NAMES:
        raise DtypeMismatch(f"tensors do not hold DLPack's type {description.code} of {description.bits} bits")
    dtype = dtypes.dtype_of(_TYPE_NAMES[description.code].format(description.bits))
    shape = tuple(description.shape[axis] for axis in range(description.ndim))
    nbytes = dtype.nbytes(shape)
    if nbytes and description.strides:
        for axis, size in enumerate(shape):
            if size > 1 and description.strides[axis] != math.prod(shape[axis + 1 :]):
                raise InvalidArgument("only contiguous arrays can be shared; make a contiguous copy first")

    address = description.data + description.byte_offset
    if not nbytes:
        return None, shape, dtype, False
    lease = foreign_lease(device.raw_adopt(address, nbytes), address, nbytes)
    lease.block.exported = True
    # The capsule stays unconsumed, so dropping it returns the memory, which must wait for our queued work.
    weakref.finalize(lease, lambda _: drain(device), capsule).atexit = False
    return lease, shape, dtype, bool(flags & _READ_ONLY)
