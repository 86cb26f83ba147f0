"""How a model's weights, cache and scratch share a device's memory."""

import bisect
import math
from collections import Counter
from collections.abc import Sequence

import attrs

from gpucore.core.device import Device
from gpucore.core.errors import BudgetExceeded, InvalidArgument, OutOfMemory
from gpucore.core.units import format_size
from gpucore.llm.architecture import Architecture
from gpucore.llm.request import whole_number
from gpucore.ops import PAGE

_USUAL_CONTEXT = 8192
_USUAL_SEQUENCES = 64
_CONTEXTS_CACHED = 4  # by default, where that takes no more than a quarter of the spare memory
PREFILLS_AT_ONCE = 3  # a long prompt, a shorter one that overtook it, and one shorter still


@attrs.frozen(kw_only=True)
class MemoryPlan:
    """The bytes that a model takes on its device, and the limits that they were planned for."""

    weights: int
    cache: int
    scratch: int  # an upper estimate; it is allocated as work needs it
    recorded: int  # the part of the scratch that recorded passes may keep
    context: int  # the most tokens in one sequence
    cache_tokens: int  # shared by all sequences
    max_sequences: int  # that run at once
    pass_tokens: int  # of prompts that run at once

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch

    def __str__(self) -> str:
        sizes = [format_size(size) for size in (self.total, self.weights, self.cache, self.scratch)]
        return "{}: weights {}, cache {} and scratch {}, for a context of {:,}".format(*sizes, self.context)


@attrs.frozen
class Wishes:
    """What the caller asked for. Whatever is None may shrink to fit."""

    context: int | None = attrs.field(validator=whole_number(1, optional=True))
    cache_tokens: int | None = attrs.field(validator=whole_number(1, optional=True))
    max_sequences: int | None = attrs.field(validator=whole_number(1, 4096, optional=True))

    def __attrs_post_init__(self) -> None:
        if self.cache_tokens and self.cache_tokens < (self.context or 0):
            raise InvalidArgument(f"a cache of {self.cache_tokens} tokens cannot hold a context of {self.context}")


@attrs.frozen
class _Room:
    """What is left to plan with. A budget counts the bytes asked for, and the device those that it gives."""

    device: Device
    in_budget: float
    on_device: int

    @classmethod
    def of(cls, device: Device) -> "_Room":
        memory = device.memory()
        in_budget = math.inf if memory.budget is None else memory.budget - memory.used - memory.promised
        return cls(device, in_budget, attrs.evolve(memory, budget=None).plannable)

    @property
    def nbytes(self) -> int:
        return int(min(self.in_budget, self.on_device))

    def less(self, nbytes: int, count: int = 1) -> "_Room":
        """What so many buffers of this size would leave."""
        taken = count * self.device.pool.footprint(nbytes)
        return _Room(self.device, self.in_budget - count * nbytes, self.on_device - taken)

    def pages(self, architecture: Architecture) -> int:
        """How many pages of cache fit."""
        part_bytes, parts = _part_bytes(architecture), 2 * architecture.layers
        most = (self.device.info.max_allocation or self.device.info.memory) // part_bytes
        return bisect.bisect(range(1, most + 1), False, key=lambda n: self.less(n * part_bytes, parts).nbytes < 0)


def plan_memory(
    architecture: Architecture, wishes: Wishes, device: Device, *, loaded: int = 0, to_load: Sequence[int] = ()
) -> MemoryPlan:
    """A plan that fits, or an error that says what would. The weights are `loaded` bytes, and buffers `to_load`."""
    if (wishes.context or 0) > architecture.trained_context:
        raise InvalidArgument(
            f"a context of {wishes.context:,} is more than the {architecture.trained_context:,} that the model has"
        )
    room = whole = _Room.of(device)
    for nbytes, count in Counter(to_load).items():
        room = room.less(nbytes, count)
    usual = min(architecture.trained_context, wishes.cache_tokens or _USUAL_CONTEXT)
    context = wishes.context or usual
    wanted = pages_for(wishes.cache_tokens or context)

    # Smaller passes and batches only cost speed, so they give way before the context does.
    tokens = min(256 if device.info.kind == "cpu" else 2048, _CONTEXTS_CACHED * wanted * PAGE)
    sequences = wishes.max_sequences or _USUAL_SEQUENCES
    while True:
        scratch, recorded = _scratch(architecture, tokens, sequences)
        fitting = room.less(scratch).pages(architecture)
        smaller = PAGE * pages_for(tokens // 2), wishes.max_sequences or max(sequences // 2, 4)
        if fitting >= wanted or smaller == (tokens, sequences):
            break
        tokens, sequences = smaller

    pages = wanted if wishes.cache_tokens or wishes.context else max(min(wanted, fitting), 1)
    if not wishes.cache_tokens:
        pages = max(pages, min(_CONTEXTS_CACHED * pages, fitting // 4))
    plan = MemoryPlan(
        weights=loaded + sum(to_load),
        cache=2 * architecture.layers * pages * _part_bytes(architecture),
        scratch=scratch,
        recorded=recorded,
        context=min(context, pages * PAGE),
        cache_tokens=pages * PAGE,
        max_sequences=sequences,
        pass_tokens=tokens,
    )
    if pages > fitting:
        budgeted = room.in_budget < room.on_device
        # Advice must still hold once the backend has laid out the weights and loaded its kernels.
        margin = sum(to_load) // 64 + (0 if budgeted else device.memory().reserve // 2)
        safe = room.less(scratch + margin).pages(architecture)
        advice = f"a context of {safe * PAGE:,} would fit" if safe else "no context would fit"
        raise (BudgetExceeded if budgeted else OutOfMemory)(
            f"the model needs {plan}; {device.id} has {format_size(max(0, whole.nbytes) + loaded)} for it"
            f"{' within its budget' if budgeted else ''}, so {advice}"
        )
    return plan


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _part_bytes(architecture: Architecture) -> int:
    """A page of one layer's keys, or of its values."""
    return architecture.kv_heads * PAGE * architecture.head_size * 2


def _scratch(architecture: Architecture, tokens: int, sequences: int) -> tuple[int, int]:
    """All of it, and the part for recorded passes."""
    qkv = (architecture.heads + 2 * architecture.kv_heads) * architecture.head_size
    row = 6 * (2 * architecture.width + qkv + architecture.feed_forward)  # float32, and half again for the ops' own use
    recorded = (tokens // 2 + 4 * sequences) * row
    paused = (PREFILLS_AT_ONCE - 1) * tokens * 4 * architecture.width
    logits = 8 * sequences * architecture.vocabulary  # twice over, for the sampler
    return max(tokens, sequences) * row + recorded + paused + logits, recorded
