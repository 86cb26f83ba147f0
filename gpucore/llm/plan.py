"""A model's plan: what lies on which device, and the limits that it was made for."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import DType, TypeLike
from gpucore.core.errors import DtypeMismatch, InvalidArgument
from gpucore.core.units import format_size
from gpucore.llm.options import whole_number
from gpucore.ops import PAGE

DRAFT_SLOTS = 4  # of recurrent state, for the state after each token of a draft
VERIFIED_TOKENS = 16  # the most in a pass that verifies drafts; up to here, a GPU's products cost the same
PREFILLS_AT_ONCE = 5  # a long prompt, one of at most half its length that overtook it, and so on


class Part(NamedTuple):
    """A run of layers on one device. The last part also has the head; for the embedding, see `Model.part`."""

    device: Device
    layers: range
    offloaded: range = range(0)  # those of them whose feed-forward weights lie in the host's memory
    host: Device | None = None


class Weights(NamedTuple):
    """The bytes of each buffer of a part's weights."""

    own: Sequence[int]
    offloaded: Sequence[int] = ()
    streamed: int = 0  # the largest of those that the device gets for a prompt


Sizes: TypeAlias = Callable[[Part], Weights]
Holding: TypeAlias = Literal["layers", "experts", "feed-forward weights"]


@attrs.frozen(kw_only=True)
class PartPlan:
    """The layers that lie on one device, and the bytes that they take there."""

    device: str  # its id
    layers: range
    holds: Holding = "layers"  # the host may hold only these weights of layers that another device runs
    weights: int
    cache: int  # with the recurrent state
    scratch: int  # an upper estimate; it is allocated as work needs it

    @property
    def total(self) -> int:
        """The bytes of this part's weights, cache and scratch together."""
        return self.weights + self.cache + self.scratch

    def __str__(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        layers = f"layer {first}" if first == last else f"layers {first} to {last}"
        held = "" if self.holds == "layers" else f"the {self.holds} of "
        return f"{format_size(self.total)} on {self.device} for {held}{layers}"


@attrs.frozen(kw_only=True)
class MemoryPlan:
    """The bytes that a model takes on its devices, and the limits that they were planned for."""

    parts: tuple[PartPlan, ...]  # in the order of their layers, and then any that holds offloaded weights
    recorded: int  # how much of each part's scratch recorded passes may keep
    draft: int = 0  # all that a draft model takes
    context: int  # the most tokens in one sequence
    cache_tokens: int  # shared by all sequences
    window: int  # of the sliding-window layers if they have a smaller cache, or else 0
    window_tokens: int  # in that cache
    state_slots: int  # of recurrent state, for sequences and snapshots; 0 if the model has none
    max_sequences: int  # that run at once
    pass_tokens: int  # of prompts that run at once

    @property
    def weights(self) -> int:
        """The bytes of the weights, on all devices together."""
        return sum(part.weights for part in self.parts)

    @property
    def cache(self) -> int:
        """The bytes of the KV cache and of any recurrent state, on all devices together."""
        return sum(part.cache for part in self.parts)

    @property
    def scratch(self) -> int:
        """The bytes that a forward pass needs for its activations, on all devices together."""
        return sum(part.scratch for part in self.parts)

    @property
    def logit_rows(self) -> int:
        """The most tokens that one pass samples."""
        return max(self.max_sequences, VERIFIED_TOKENS)

    @property
    def total(self) -> int:
        """All the bytes that the model needs, with those of its draft model."""
        return self.weights + self.cache + self.scratch + self.draft

    def __str__(self) -> str:
        sizes = [format_size(size) for size in (self.total, self.weights, self.cache, self.scratch)]
        draft = f", with {format_size(self.draft)} for the draft model" if self.draft else ""
        whole = "{}: weights {}, cache {} and scratch {}{}, for a context of {:,}".format(*sizes, draft, self.context)
        return whole if len(self.parts) == 1 else f"{whole} ({', '.join(map(str, self.parts))})"


def _cache_dtype(given: TypeLike | None) -> DType:
    with contextlib.suppress(DtypeMismatch):
        if (dtype := dtypes.dtype_of("float16" if given is None else given)) in (dtypes.float16, dtypes.int8):
            return dtype
    raise InvalidArgument(f'cache_dtype is "float16" or "int8", not {given!r}')


@attrs.frozen
class Limits:
    """What the caller asked for. Whatever is None may shrink to fit."""

    context: int | None = attrs.field(validator=whole_number(1, optional=True))
    cache_tokens: int | None = attrs.field(validator=whole_number(1, optional=True))
    max_sequences: int | None = attrs.field(validator=whole_number(1, 4096, optional=True))
    cache_dtype: DType = attrs.field(default=None, converter=_cache_dtype)
    pass_tokens: int | None = None  # at most

    def __attrs_post_init__(self) -> None:
        if self.cache_tokens and self.cache_tokens < (self.context or 0):
            raise InvalidArgument(f"a cache of {self.cache_tokens} tokens cannot hold a context of {self.context}")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
