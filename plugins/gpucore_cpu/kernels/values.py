"""A value in every lane of a gang, and what is known of how it differs from lane to lane."""

import functools
import struct
from typing import Any, NamedTuple

from gpucore_cpu.kernels.ssa import Name

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "i128": 128, "float": 32, "double": 64, "ptr": 64}
FLOATS = ("float", "double")


class Value(NamedTuple):
    """It has one of three forms.

    - Linear: lane `i` holds `base + i * stride`, wrapping around. With no stride it is uniform. No vector is made
      until one is needed, and an address of this form needs no gather.
    - Varying: all that is known is its `vector`.
    - Guarded: it has a `vector`, and is also linear whenever the scalar `guard` is true. A clamped index is one.
    """

    kind: str  # LLVM's name for the type of one lane
    base: Name | None = None  # an int is a constant, and is kept signed
    stride: int = 0
    vector: str | None = None
    guard: str | None = None
    multiple: int = 1  # a power of two that divides `base`
    limit: int | None = None  # if known, every lane is from 0 to this
    root: Any = None  # the variable or parameter that a pointer points into, if known

    @property
    def uniform(self) -> bool:
        return self.vector is None and not self.stride

    @property
    def constant(self) -> int | None:
        return self.base if isinstance(self.base, int) and self.uniform else None

    @property
    def scalar(self) -> Name:
        assert self.base is not None
        return self.base

    @property
    def size(self) -> int:
        return size_of(self.kind)


def size_of(kind: str) -> int:
    return -(-BITS[kind] // 8)


def wrap(number: int, kind: str) -> int:
    """As a signed integer of that width holds it. True stays 1."""
    half = 1 << BITS[kind] - 1
    return number & 1 if kind == "i1" else (number + half) % (2 * half) - half


def constant(kind: str, number: float) -> Value:
    if kind in FLOATS:
        return Value(kind, "0x" + struct.pack(">d", number).hex())
    if kind == "ptr":
        return Value(kind, "null")
    return _integer(kind, int(number))


@functools.lru_cache(4096)
def _integer(kind: str, number: int) -> Value:
    whole = wrap(number, kind)
    return Value(kind, whole, multiple=whole & -whole or 1 << 64, limit=whole if whole >= 0 else None)


TRUE, FALSE = constant("i1", 1), constant("i1", 0)
UNDEFINED = Value("undefined", 0)  # of a variable that was never set: it gives way to any other where paths meet


class Shape(NamedTuple):
    """What several values have in common, and so the form of a phi that takes any of them."""

    kind: str
    stride: int | None  # None if they are not linear alike
    guarded: bool = False
    root: Any = None

    @classmethod
    def of(cls, value: Value) -> "Shape":
        stride = None if value.base is None else value.stride
        return cls(value.kind, stride, value.guard is not None, _NULL if value.base in (0, "null") else value.root)

    def join(self, other: "Shape") -> "Shape":
        if UNDEFINED.kind in (self.kind, other.kind):
            return other if self.kind == UNDEFINED.kind else self
        alike = self.stride == other.stride is not None
        root = other.root if self.root in (_NULL, other.root) else self.root if other.root is _NULL else None
        return Shape(self.kind, self.stride if alike else None, alike and (self.guarded or other.guarded), root)

    @property
    def known_root(self) -> Any:
        return None if self.root is _NULL else self.root


_NULL = object()  # the root of a null pointer, which agrees with any other
