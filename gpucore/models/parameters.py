"""Placeholders for a model's tensors. They stand in the records of the ops until a `Loader` replaces them.

They are dataclasses so that `operands.leaves`, which looks inside attrs records, stops at them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from gpucore.core.dtypes import Array

Presence: TypeAlias = Literal["none", "optional", "required"]  # of some tensors in a checkpoint


class Stored(NamedTuple):
    """A tensor in a checkpoint, under the name that GGUF gives it. A `Matrix` takes a stack's matrices in turn."""

    name: str  # a * stands for the index along the first axis, where each of those is a tensor of its own
    shape: tuple[int | None, ...]  # as it is stored, but for axes of size 1; None for any size
    optional: bool = False
    twin: str = ""  # a tensor that is tied to it; a safetensors file may keep either of the two
    transposed: bool = False  # whether each matrix is stored as [inputs, outputs]
    rows: Sequence[int] | None = None  # the ones to take from each matrix, in order, if not all
    otherwise: tuple["Stored", ...] = ()  # where a checkpoint that lacks this name may have the same values


@dataclass(eq=False)
class Matrix:
    """Its parts, one below the other, in the type that they are stored in. It becomes a `Weight`."""

    parts: tuple[Stored, ...]
    tied_to: "Matrix | None" = None  # stands in if an optional part is absent
    plain: bool = False  # it becomes a `Tensor` of floats instead
    scale: float = 1  # a power of two that multiplies it, as it is converted to the activations' type


@dataclass(eq=False)
class Computed:
    """A small tensor that is worked out on the host. It becomes a float32 `Tensor`, or None if `compute` gives that."""

    parts: tuple[Stored, ...]
    compute: Callable[..., Array | None]  # gets each part as float32, or None for one that is absent
    name: str = ""  # by default its first part's


def vector(name: str, size: int) -> Any:
    return Computed((Stored(name, (size,)),), lambda values: values)


def constant(name: str, values: Array) -> Any:
    return Computed((), lambda: values, name)
