"""What a model needs of each half of a layer."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from gpucore.core.tensor import Tensor
from gpucore.models.state import Context, KVPages
from gpucore.ops.transformer.linear_pair import ResidualStream


class Scratch(NamedTuple):
    """Room for the activations within a block. Where there is none, the ops allocate it."""

    inner: Mapping[int, Tensor]  # [tokens, width] by a block's `inner_width`; they may all share memory
    attended: Tensor | None


NO_SCRATCH = Scratch({}, None)


class Block(Protocol):
    """One branch off the residual stream."""

    @property
    def state(self) -> KVPages | None:
        """What it keeps of each sequence."""

    @property
    def inner_width(self) -> int:
        """How many values a token has within it, which is the scratch that it needs."""

    def __call__(self, x: ResidualStream, context: Context, scratch: Scratch) -> None:
        """Queue its work, which adds to `x`."""
