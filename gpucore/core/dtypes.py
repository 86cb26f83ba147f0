"""Element types: NumPy's, structured ones too, bfloat16, and the quantised types of GGUF and safetensors files.

Most are here under their names, such as `float32`, `bfloat16`, `q4_k` and `bool_`. `dtype_of` finds any.
"""

import math
from typing import Any, TypeAlias, Union

import attrs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpucore.core.errors import DtypeMismatch, ShapeMismatch
from gpucore.core.locking import postponing_forks

Array: TypeAlias = NDArray[Any]
TypeLike: TypeAlias = Union["DType", DTypeLike]


@attrs.frozen(eq=False, repr=False)
class DType:
    """An element type. There is one object for each, and it equals its NumPy type and its name."""

    name: str
    storage: np.dtype[Any]  # what NumPy sees in memory: the bits of a bfloat16, the bytes of a block
    itemsize: int  # bytes a block
    block: int = 1  # elements a block

    @property
    def quantized(self) -> bool:
        """Whether elements are stored in blocks that share scales, as in GGUF's "q4_k"."""
        return self.block > 1

    @property
    def floating(self) -> bool:
        """Whether it is a floating-point type with arithmetic, from float16 and bfloat16 to float64."""
        return self.storage.kind == "f" or self is bfloat16

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The size of a tensor of this type and `shape`. A quantised row must be a whole number of blocks."""
        if self.block > 1 and (not shape or shape[-1] % self.block):
            raise ShapeMismatch(f"rows of {self} hold whole blocks of {self.block} elements, unlike shape {shape}")
        return math.prod(shape) // self.block * self.itemsize

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the NumPy array that stores a tensor of `shape`. A quantised row is a row of bytes."""
        return (*shape[:-1], self.nbytes(shape[-1:])) if self.quantized else shape

    def element_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        """Undo `storage_shape`."""
        return (*stored[:-1], stored[-1] // self.itemsize * self.block) if self.quantized else stored

    def encode(self, values: Array) -> Array:
        """`values` as this type stores them, contiguous. Quantised types take their blocks as bytes."""
        if self.quantized and (values.dtype != np.uint8 or not values.ndim):
            raise DtypeMismatch(f"{self} data is given as uint8 blocks, not as {values.dtype}{list(values.shape)}")
        if self is not bfloat16:
            return np.asarray(values, self.storage, order="C")
        floats = np.asarray(values, np.float32, order="C")
        bits = floats.view(np.uint32)
        with np.errstate(over="ignore"):
            nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        return np.where(np.isnan(floats), 0x7FC0, nearest_even).astype(np.uint16)

    def decode(self, stored: Array) -> Array:
        """Undo `encode`. NumPy has no bfloat16, so that widens to float32, exactly."""
        return np.asarray(stored.astype(np.uint32) << 16).view(np.float32) if self is bfloat16 else stored

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | type | np.dtype):
            return self.name == _name_of(other)
        return self is other

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name if self.storage.names is None else self.storage,)

    def __repr__(self) -> str:
        return self.name


class _Float8(DType):
    """Like bfloat16, it is stored as bits and widens to float32. Ops treat it as a quantised type."""

    __slots__ = ()

    @property
    def quantized(self) -> bool:
        return True

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def element_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        return stored

    def encode(self, values: Array) -> Array:
        return np.asarray(values, self._numpy_type(), order="C").view(np.uint8)

    def decode(self, stored: Array) -> Array:
        return np.asarray(stored.view(self._numpy_type()), np.float32)

    def _numpy_type(self) -> Any:
        with postponing_forks():
            import ml_dtypes

        return getattr(ml_dtypes, self.name)


_BY_NAME: dict[str, DType] = {}


def _define(name: str, storage: str | None = None, block: int = 1, itemsize: int = 0) -> DType:
    stored = np.dtype(storage or name)
    return _BY_NAME.setdefault(name, DType(name, stored, itemsize or stored.itemsize, block))


bool_ = _define("bool")
int8, int16, int32, int64 = (_define(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_define(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (_define(f"float{bits}") for bits in (16, 32, 64))
bfloat16 = _define("bfloat16", "uint16")

q4_0 = _define("q4_0", "uint8", 32, 18)
q4_1 = _define("q4_1", "uint8", 32, 20)
q5_0 = _define("q5_0", "uint8", 32, 22)
q5_1 = _define("q5_1", "uint8", 32, 24)
q8_0 = _define("q8_0", "uint8", 32, 34)
q2_k = _define("q2_k", "uint8", 256, 84)
q3_k = _define("q3_k", "uint8", 256, 110)
q4_k = _define("q4_k", "uint8", 256, 144)
q5_k = _define("q5_k", "uint8", 256, 176)
q6_k = _define("q6_k", "uint8", 256, 210)
iq1_s = _define("iq1_s", "uint8", 256, 50)
iq1_m = _define("iq1_m", "uint8", 256, 56)
iq2_xxs = _define("iq2_xxs", "uint8", 256, 66)
iq2_xs = _define("iq2_xs", "uint8", 256, 74)
iq2_s = _define("iq2_s", "uint8", 256, 82)
iq3_xxs = _define("iq3_xxs", "uint8", 256, 98)
iq3_s = _define("iq3_s", "uint8", 256, 110)
iq4_nl = _define("iq4_nl", "uint8", 32, 18)
iq4_xs = _define("iq4_xs", "uint8", 256, 136)
mxfp4 = _define("mxfp4", "uint8", 32, 17)

float4_e2m1fn = _define("float4_e2m1fn", "uint8", 2, 1)
float6_e2m3fn = _define("float6_e2m3fn", "uint8", 4, 3)
float6_e3m2fn = _define("float6_e3m2fn", "uint8", 4, 3)
for _kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"):
    _BY_NAME[f"float8_{_kind}"] = _Float8(f"float8_{_kind}", np.dtype(np.uint8), 1)

ALL = tuple(_BY_NAME.values())
complex64, complex128 = _define("complex64"), _define("complex128")  # like structured types, for kernels and not ops
_PLAIN = [each for each in _BY_NAME.values() if each.storage.name == each.name]
_BY_NUMPY = {key: each for each in _PLAIN for key in (each.storage, each.storage.type)}
_STRUCTURED: dict[str, DType] = {}


def dtype_of(like: TypeLike) -> DType:
    """The element type for a name, a NumPy type or a Python type."""
    if isinstance(like, DType):
        return like
    found = (isinstance(like, np.dtype | type) and _BY_NUMPY.get(like)) or _BY_NAME.get(_name_of(like))
    if found is None and (name := _name_of(like)).startswith(("[", "{")):
        storage = np.dtype(layout_of(np.dtype(like)))
        found = _STRUCTURED.setdefault(name, DType(name, storage, storage.itemsize))
    if found is None:
        raise DtypeMismatch(f"{like!r} is not an element type that tensors hold; use one of {', '.join(_BY_NAME)}")
    return found


def layout_of(kind: np.dtype[Any]) -> Any:
    """A structured type in plain values that `np.dtype` takes. TypeError if a kernel could not read it."""
    if kind.fields and kind.names:
        formats, offsets = [layout_of(kind[name]) for name in kind.names], [kind.fields[name][1] for name in kind.names]
        return {"names": list(kind.names), "formats": formats, "offsets": offsets, "itemsize": kind.itemsize}
    if kind.subdtype:
        return layout_of(kind.subdtype[0]), kind.subdtype[1]
    if kind not in _BY_NUMPY and not (kind.kind in "SV" and kind.itemsize):
        raise TypeError(f"{kind} is not a number in this machine's byte order")
    return kind.str


def _name_of(like: Any) -> str:
    if isinstance(like, str) and like.lower() in _BY_NAME:
        return like.lower()
    try:
        kind = np.dtype(like)
        return str(np.dtype(layout_of(kind)) if kind.names else kind.name)
    except (TypeError, ValueError):
        return ""
