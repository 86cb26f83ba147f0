"""How a model's weights, cache and scratch share a device's memory."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from gpucore.core.device import Device, pool_of
from gpucore.core.errors import BudgetExceeded, InvalidArgument, OutOfMemory
from gpucore.core.units import format_size
from gpucore.llm.options import whole_number
from gpucore.models.model import Model
from gpucore.models.state import KVPages, RecurrentState
from gpucore.ops import PAGE

_USUAL_CONTEXT = 8192
_USUAL_SEQUENCES = 64
_CONTEXTS_CACHED = 4  # by default, where that takes no more than a quarter of the spare memory
_SEQUENCES_A_WINDOW = 4  # by default; few of a full batch are as long as a window
_SEQUENCES_A_SNAPSHOT = 4  # slots of recurrent state beyond the sequences' own, of which there are at least:
_FEWEST_SNAPSHOTS = 3  # a prompt's, and the last two of its reply
DRAFT_SLOTS = 4  # and these, for the state after each token of a draft
VERIFIED_TOKENS = 16  # the most in a pass that verifies drafts; up to here, a GPU's products cost the same
PREFILLS_AT_ONCE = 5  # a long prompt, one of at most half its length that overtook it, and so on


@attrs.frozen(kw_only=True)
class MemoryPlan:
    """The bytes that a model takes on its device, and the limits that they were planned for."""

    weights: int
    cache: int  # with the recurrent state
    scratch: int  # an upper estimate; it is allocated as work needs it
    recorded: int  # the part of the scratch that recorded passes may keep
    draft: int = 0  # all that a draft model takes
    context: int  # the most tokens in one sequence
    cache_tokens: int  # shared by all sequences
    window: int  # of the sliding-window layers if they have a smaller cache, or else 0
    window_tokens: int  # in that cache
    state_slots: int  # of recurrent state, for sequences and snapshots; 0 if the model has none
    max_sequences: int  # that run at once
    pass_tokens: int  # of prompts that run at once

    @property
    def logit_rows(self) -> int:
        """The most tokens that one pass samples."""
        return max(self.max_sequences, VERIFIED_TOKENS)

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch + self.draft

    def __str__(self) -> str:
        sizes = [format_size(size) for size in (self.total, self.weights, self.cache, self.scratch)]
        draft = f", with {format_size(self.draft)} for the draft model" if self.draft else ""
        return "{}: weights {}, cache {} and scratch {}{}, for a context of {:,}".format(*sizes, draft, self.context)


@attrs.frozen
class Limits:
    """What the caller asked for. Whatever is None may shrink to fit."""

    context: int | None = attrs.field(validator=whole_number(1, optional=True))
    cache_tokens: int | None = attrs.field(validator=whole_number(1, optional=True))
    max_sequences: int | None = attrs.field(validator=whole_number(1, 4096, optional=True))

    def __attrs_post_init__(self) -> None:
        if self.cache_tokens and self.cache_tokens < (self.context or 0):
            raise InvalidArgument(f"a cache of {self.cache_tokens} tokens cannot hold a context of {self.context}")


class _Layout(NamedTuple):
    """One size of passes and batches, and the memory that goes with it."""

    pass_tokens: int
    sequences: int
    scratch: int
    recorded: int
    window_pages: int
    state_slots: int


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

    def less(self, buffers: Iterable[int]) -> "_Room":
        """What buffers of these sizes would leave."""
        sizes = list(buffers)
        return _Room(
            self.device, self.in_budget - sum(sizes), self.on_device - sum(map(pool_of(self.device).footprint, sizes))
        )

    def pages(self, states: list[KVPages], window_pages: int) -> int:
        """How many pages of cache fit."""

        def too_many(pages: int) -> bool:
            return self.less(_cache_buffers(states, pages, window_pages)).nbytes < 0

        page_bytes = max((state.page_bytes for state in states), default=PAGE)
        most = (self.device.info.max_allocation or self.device.info.memory) // page_bytes
        return bisect.bisect(range(1, most + 1), False, key=too_many)


def plan_memory(
    model: Model, limits: Limits, device: Device, *, loaded: int = 0, to_load: Sequence[int] = ()
) -> MemoryPlan:
    """A plan that fits, or an error that says what would. The weights are `loaded` bytes, and buffers `to_load`."""
    architecture, states = model.architecture, _paged(model)
    if (limits.context or 0) > architecture.trained_context:
        raise InvalidArgument(
            f"a context of {limits.context:,} is more than the {architecture.trained_context:,} that the model has"
        )
    whole = _Room.of(device)
    room = whole.less(to_load)
    usual = min(architecture.trained_context, limits.cache_tokens or _USUAL_CONTEXT)
    context = limits.context or usual
    wanted = pages_for(limits.cache_tokens or context)

    def pages_beside(layout: _Layout, margin: int = 0) -> int:
        return room.less([layout.scratch + margin, *_state_buffers(model, layout)]).pages(states, layout.window_pages)

    # Smaller passes and batches only cost speed, so they give way before the context does. If it must shrink even
    # so, the last few pages are not worth that speed.
    layouts = list(_layouts(model, limits, room, wanted))
    most = pages_beside(layouts[-1])
    enough = wanted if most >= wanted or limits.context or limits.cache_tokens else max(most - most // 4, 1)
    layout = next((each for each in layouts if pages_beside(each) >= enough), layouts[-1])
    fitting = pages_beside(layout)

    pages = wanted if limits.cache_tokens or limits.context else max(min(wanted, fitting), 1)
    if not limits.cache_tokens:
        pages = max(pages, min(_CONTEXTS_CACHED * pages, fitting // 4))
    plan = MemoryPlan(
        weights=loaded + sum(to_load),
        cache=sum(_cache_buffers(states, pages, layout.window_pages) + _state_buffers(model, layout)),
        scratch=layout.scratch,
        recorded=layout.recorded,
        context=min(context, pages * PAGE),
        cache_tokens=pages * PAGE,
        window=_window(states) if layout.window_pages < pages else 0,
        window_tokens=min(layout.window_pages, pages) * PAGE,
        state_slots=layout.state_slots,
        max_sequences=layout.sequences,
        pass_tokens=layout.pass_tokens,
    )
    if pages > fitting:
        budgeted = room.in_budget < room.on_device
        # Advice must still hold once the backend has laid out the weights and loaded its kernels.
        margin = sum(to_load) // 64 + (0 if budgeted else device.memory().reserve // 2)
        safe = pages_beside(layouts[-1], margin)
        advice = f"a context of {safe * PAGE:,} would fit" if safe else "no context would fit"
        raise (BudgetExceeded if budgeted else OutOfMemory)(
            f"the model needs {plan}; {device.id} has {format_size(max(0, whole.nbytes) + loaded)} for it"
            f"{' within its budget' if budgeted else ''}, so {advice}"
        )
    return plan


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _layouts(model: Model, limits: Limits, room: _Room, pages: int) -> Iterator[_Layout]:
    """From the fastest to the smallest."""
    architecture, window = model.architecture, _window(_paged(model))
    inner = max(layer.mixer.inner_width + layer.feed_forward.inner_width for layer in model.layers)
    row = 6 * (2 * model.carried_width + inner)  # float32, and half again for the ops' own use
    tokens = min(256 if room.device.info.kind == "cpu" else 2048, _CONTEXTS_CACHED * pages * PAGE)
    slot_bytes = sum(sum(state.nbytes(1)) for state in model.states if isinstance(state, RecurrentState))
    sequences = limits.max_sequences or _USUAL_SEQUENCES
    while not limits.max_sequences and sequences > 1 and slot_bytes * _slots(sequences) > max(room.nbytes, 0) / 4:
        sequences //= 2
    while True:
        recorded = (tokens // 2 + 4 * sequences) * row
        paused = (PREFILLS_AT_ONCE - 1) * tokens * 4 * model.carried_width
        logits = 8 * max(sequences, VERIFIED_TOKENS) * architecture.vocabulary  # twice over, for the sampler
        scratch = max(tokens, sequences) * row + recorded + paused + logits
        # A window may straddle one more page, and a long prompt and one that overtakes it each write a pass's worth.
        windows = limits.max_sequences or -(-sequences // _SEQUENCES_A_WINDOW)
        window_pages = windows * (pages_for(window) + 1) + 2 * pages_for(tokens)
        yield _Layout(tokens, sequences, scratch, recorded, window_pages, _slots(sequences) if slot_bytes else 0)
        fewer = max(sequences // 2, min(sequences, _SEQUENCES_A_WINDOW))
        smaller = PAGE * pages_for(tokens // 2), limits.max_sequences or fewer
        if smaller == (tokens, sequences):
            return
        tokens, sequences = smaller


def _slots(sequences: int) -> int:
    return sequences + max(sequences // _SEQUENCES_A_SNAPSHOT, _FEWEST_SNAPSHOTS + DRAFT_SLOTS)


def _state_buffers(model: Model, layout: _Layout) -> list[int]:
    recurrent = (state for state in model.states if isinstance(state, RecurrentState))
    return [nbytes for state in recurrent for nbytes in state.nbytes(layout.state_slots)]


def _paged(model: Model) -> list[KVPages]:
    return [state for state in model.states if isinstance(state, KVPages)]


def _window(states: list[KVPages]) -> int:
    return max((state.window for state in states), default=0)


def _cache_buffers(states: list[KVPages], pages: int, window_pages: int) -> list[int]:
    """The bytes of each layer's keys, and of its values."""
    return [state.page_bytes * (min(pages, window_pages) if state.window else pages) for state in states] * 2
