"""How a model's weights, cache and scratch share a device's memory."""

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


@attrs.frozen(kw_only=True)
class MemoryPlan:
    """The bytes that a model takes on its device, and the limits that they were planned for."""

    weights: int
    cache: int
    scratch: int  # an upper estimate; it is allocated as work needs it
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


def plan_memory(architecture: Architecture, wishes: Wishes, device: Device, weights: int, room: int) -> MemoryPlan:
    """A plan within `room` bytes, or an error that says what would fit."""
    if (wishes.context or 0) > architecture.trained_context:
        raise InvalidArgument(
            f"a context of {wishes.context:,} is more than the {architecture.trained_context:,} that the model has"
        )
    usual = min(architecture.trained_context, wishes.cache_tokens or _USUAL_CONTEXT)
    context = wishes.context or usual
    part_bytes = architecture.kv_heads * PAGE * architecture.head_size * 2  # a page of one layer's keys
    page_bytes = 2 * architecture.layers * part_bytes
    wanted = pages_for(wishes.cache_tokens or context)

    # Smaller passes and batches only cost speed, so they give way before the context does.
    tokens = min(256 if device.info.kind == "cpu" else 2048, _CONTEXTS_CACHED * wanted * PAGE)
    sequences = wishes.max_sequences or _USUAL_SEQUENCES
    while True:
        scratch = _scratch(architecture, tokens, sequences)
        fitting = min((room - weights - scratch) // page_bytes, (device.info.max_allocation or room) // part_bytes)
        smaller = PAGE * pages_for(tokens // 2), wishes.max_sequences or max(sequences // 2, 4)
        if fitting >= wanted or smaller == (tokens, sequences):
            break
        tokens, sequences = smaller

    pages = wanted if wishes.cache_tokens or wishes.context else max(min(wanted, fitting), 1)
    if not wishes.cache_tokens:
        pages = max(pages, min(_CONTEXTS_CACHED * pages, fitting // 4))
    plan = MemoryPlan(
        weights=weights,
        cache=pages * page_bytes,
        scratch=scratch,
        context=min(context, pages * PAGE),
        cache_tokens=pages * PAGE,
        max_sequences=sequences,
        pass_tokens=tokens,
    )
    if pages > fitting:
        memory = device.memory()
        budgeted = memory.budget is not None and memory.budget - memory.used < memory.free + memory.cached
        advice = f"a context of {fitting * PAGE:,} would fit" if fitting > 0 else "no context would fit"
        raise (BudgetExceeded if budgeted else OutOfMemory)(
            f"the model needs {plan}; {device.id} has {format_size(room)} for it"
            f"{' within its budget' if budgeted else ''}, so {advice}"
        )
    return plan


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def recorded_tokens(pass_tokens: int, sequences: int) -> int:
    """The most tokens that all recorded passes have between them, since each keeps its scratch."""
    return pass_tokens // 2 + 4 * sequences


def _scratch(architecture: Architecture, tokens: int, sequences: int) -> int:
    """Activations, half as much again for the ops' own use, and logits twice over."""
    qkv = (architecture.heads + 2 * architecture.kv_heads) * architecture.head_size
    row = 6 * (2 * architecture.width + qkv + architecture.feed_forward)
    return (tokens + recorded_tokens(tokens, sequences)) * row + 8 * sequences * architecture.vocabulary
