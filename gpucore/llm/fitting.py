"""How a model's weights, cache and scratch share the memory of each device."""

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from gpucore.core.device import Device, pool_of
from gpucore.core.errors import BudgetExceeded, Error, InvalidArgument, OutOfMemory
from gpucore.core.units import format_size
from gpucore.llm.plan import (
    DRAFT_SLOTS,
    PREFILLS_AT_ONCE,
    VERIFIED_TOKENS,
    Holding,
    Limits,
    MemoryPlan,
    Part,
    PartPlan,
    Sizes,
    Weights,
    pages_for,
)
from gpucore.models.blocks import MixtureOfExperts
from gpucore.models.model import Model
from gpucore.models.offload import MATRICES_HELD, tokens_on_host
from gpucore.models.state import KVPages, RecurrentState, State
from gpucore.ops import PAGE

_USUAL_CONTEXT = 8192
_USUAL_SEQUENCES = 64
_OFFLOADED_SEQUENCES = 16  # each costs the host nearly a step of its own, so a larger batch gains little
_CPU_PASS, _GPU_PASS = 256, 2048  # tokens of prompts
_ROUTED_PASS = 4096  # each expert gets only a few of those; on an H100 this is a tenth faster
_STREAMED_PASS = 1024  # even an H100 takes about as long over these as the bus does over the weights
_CONTEXTS_CACHED = 4  # by default, where that takes no more than a quarter of the spare memory
FEW_SEQUENCES = 4  # the batch that gives way last
_SEQUENCES_A_WINDOW = 4  # by default; few of a full batch are as long as a window
_SEQUENCES_A_SNAPSHOT = 4  # slots of recurrent state beyond the sequences' own, of which there are at least:
_FEWEST_SNAPSHOTS = 3  # a prompt's, and the last two of its reply


class Layout(NamedTuple):
    """One size of passes and batches, and the memory that goes with it."""

    pass_tokens: int
    sequences: int
    scratch: int  # on each device
    logits: int  # and on the one with the head
    host_scratch: int  # for offloaded blocks
    recorded: int
    window_pages: int
    state_slots: int


@attrs.frozen
class Room:
    """What is left to plan with. A budget counts the bytes asked for, and the device those that it gives."""

    device: Device
    in_budget: float
    on_device: int

    @classmethod
    def of(cls, device: Device) -> "Room":
        memory = device.memory()
        in_budget = math.inf if memory.budget is None else memory.budget - memory.used - memory.promised
        return cls(device, in_budget, attrs.evolve(memory, budget=None).plannable)

    @property
    def nbytes(self) -> int:
        return int(min(self.in_budget, self.on_device))

    def less(self, buffers: Iterable[int]) -> "Room":
        """What buffers of these sizes would leave."""
        sizes = list(buffers)
        return Room(
            self.device, self.in_budget - sum(sizes), self.on_device - sum(map(pool_of(self.device).footprint, sizes))
        )

    @property
    def budgeted(self) -> bool:
        return self.in_budget < self.on_device


@attrs.frozen
class Share:
    """A part, and the room that its weights leave on its device."""

    part: Part
    states: list[State | None]
    has_head: bool
    heads: int  # of attention
    weights: int
    to_load: Sequence[int]
    offered: int  # the bytes that the device has for the part
    room: Room
    devices: int = 1  # that share that room, each with scratch of its own
    streamed: int = 0  # bytes of scratch for offloaded weights
    holds: Holding = "layers"

    @classmethod
    def of(cls, model: Model, part: Part, whole: Room, weights: Weights, loaded: bool = False) -> "Share":
        states, has_head = model.states_of(part.layers), part.layers.stop == len(model.layers)
        to_load, nbytes = () if loaded else weights.own, sum(weights.own)
        offered, streamed = max(0, whole.nbytes) + loaded * nbytes, MATRICES_HELD * weights.streamed
        heads = model.architecture.heads
        return cls(part, states, has_head, heads, nbytes, to_load, offered, whole.less(to_load), streamed=streamed)

    @property
    def margin(self) -> int:
        """What may go once the backend has laid out the weights and loaded its kernels."""
        return sum(self.to_load) // 64 + (0 if self.room.budgeted else self.part.device.memory().reserve // 2)

    @property
    def rounding(self) -> int:
        """What the weights take of the device beyond the bytes that its budget counts. Without one, `room` has it."""
        footprint = pool_of(self.part.device).footprint
        return sum(footprint(size) - size for size in self.to_load) if self.room.budgeted else 0

    def scratch(self, layout: Layout, pages: int) -> int:
        """A GPU splits attention over the keys, and keeps the partial results of a block of rows for each unit."""
        if self.holds != "layers":
            return layout.host_scratch
        info, head_size = self.part.device.info, max((state.head_size for state in _paged(self.states)), default=0)
        split_rows = 0 if info.kind == "cpu" else min(128 * info.units, PAGE * self.heads * pages // 2)
        return (
            self.devices * layout.scratch + self.has_head * layout.logits + 4 * head_size * split_rows + self.streamed
        )

    def pages(self, layout: Layout, margin: int = 0) -> int:
        """How many pages of cache fit."""
        room = self.room.less(_state_buffers(self.states, layout))
        states, info = _paged(self.states), self.part.device.info

        def too_many(pages: int) -> bool:
            cache = _cache_buffers(states, pages, layout.window_pages)
            return room.less([self.scratch(layout, pages) + margin, *cache]).nbytes < 0

        page_bytes = max((max(state.nbytes(1)) for state in states), default=1)
        return bisect.bisect(range(1, (info.max_allocation or info.memory) // page_bytes + 1), False, key=too_many)

    def plan(self, layout: Layout, pages: int) -> PartPlan:
        cache = _cache_buffers(_paged(self.states), pages, layout.window_pages) + _state_buffers(self.states, layout)
        sizes = {"weights": self.weights, "cache": sum(cache), "scratch": self.scratch(layout, pages)}
        return PartPlan(device=self.part.device.id, layers=self.part.layers, holds=self.holds, **sizes)


def plan_memory(model: Model, limits: Limits, parts: Sequence[Part], sizes: Sizes, *, loaded: bool) -> MemoryPlan:
    """A plan that fits, or an error that says what would. `loaded` is whether the weights are there already."""
    rooms = {device: Room.of(device) for part in parts for device in (part.device, part.host) if device}
    offloads = offload_share(model, parts, rooms, sizes, loaded)
    rooms |= {share.part.device: share.room for share in offloads}
    shares = [Share.of(model, part, rooms[part.device], sizes(part), loaded) for part in parts]
    context = context_for(model, limits)
    wanted = pages_for(limits.cache_tokens or context)
    limiting = shares + offloads + _joint_share(model, shares, offloads, loaded)

    def pages_beside(layout: Layout) -> int:
        return min(share.pages(layout) for share in limiting)

    # Smaller passes and batches only cost speed, so they give way before the context does. If it must shrink even
    # so, the last few pages are not worth that speed.
    layouts = list(layouts_for(model, limits, [share.room for share in shares], wanted, offloading=bool(offloads)))
    most = pages_beside(layouts[-1])
    enough = wanted if most >= wanted or limits.context or limits.cache_tokens else max(most - most // 4, 1)
    layout = next((each for each in layouts if pages_beside(each) >= enough), layouts[-1])
    fitting = pages_beside(layout)

    pages = wanted if limits.cache_tokens or limits.context else max(min(wanted, fitting), 1)
    if not limits.cache_tokens:
        pages = max(pages, min(_CONTEXTS_CACHED * pages, fitting // 4))
    plan = MemoryPlan(
        parts=tuple(share.plan(layout, pages) for share in shares + offloads),
        recorded=layout.recorded,
        context=min(context, pages * PAGE),
        cache_tokens=pages * PAGE,
        window=_window(model) if layout.window_pages < pages else 0,
        window_tokens=min(layout.window_pages, pages) * PAGE,
        state_slots=layout.state_slots,
        max_sequences=layout.sequences,
        pass_tokens=layout.pass_tokens,
    )
    if pages > fitting:
        short = min(limiting, key=lambda share: share.pages(layout))
        raise _refusal(plan, short, min(share.pages(layouts[-1], share.margin) for share in limiting))
    return plan


def _refusal(plan: MemoryPlan, short: Share, safe_pages: int) -> Error:
    """`short` is the share that has the least room."""
    advice = f"a context of {safe_pages * PAGE:,} would fit" if safe_pages else "no context would fit"
    device, budgeted = short.part.device, short.room.budgeted
    largest = device.info.max_allocation
    in_buffers = f", in buffers of up to {format_size(largest)}" if largest else ""
    return (BudgetExceeded if budgeted else OutOfMemory)(
        f"the model needs {plan}; {device.id} has {format_size(short.offered)} for it"
        f"{' within its budget' if budgeted else ''}{in_buffers}, so {advice}"
    )


def offload_share(
    model: Model, parts: Sequence[Part], rooms: Mapping[Device, Room], sizes: Sizes, loaded: bool = False
) -> list[Share]:
    """What the host holds for all the parts, if anything."""
    offloading = [part for part in parts if part.offloaded]
    if not offloading or not (host := offloading[0].host):
        return []
    part = Part(host, range(offloading[0].offloaded.start, offloading[-1].offloaded.stop))
    weights = Weights([size for each in offloading for size in sizes(each).offloaded])
    holds: Holding = "experts" if _routed(model) else "feed-forward weights"
    return [attrs.evolve(Share.of(model, part, rooms[host], weights, loaded), states=[], holds=holds)]


def _joint_share(model: Model, shares: list[Share], offloads: list[Share], loaded: bool) -> list[Share]:
    """The parts on a CPU and on an integrated GPU must also fit together, since both have the host's memory."""
    sharing = [share for share in shares if share.part.device.info.in_host_memory]
    if len(sharing + offloads) < 2:
        return []
    room = max((Room.of(share.part.device) for share in sharing), key=lambda room: room.on_device)
    part = Part(room.device, range(sharing[0].part.layers.start, sharing[-1].part.layers.stop))
    weights = Weights([sum(share.weights for share in sharing + offloads)])
    joint = Share.of(model, part, attrs.evolve(room, in_budget=math.inf), weights, loaded)
    return [attrs.evolve(joint, devices=len(sharing))]


def context_for(model: Model, limits: Limits) -> int:
    """The one to aim for."""
    trained = model.architecture.trained_context
    if (limits.context or 0) > trained:
        raise InvalidArgument(f"a context of {limits.context:,} is more than the {trained:,} that the model has")
    return limits.context or min(trained, limits.cache_tokens or _USUAL_CONTEXT)


def layouts_for(
    model: Model,
    limits: Limits,
    rooms: Sequence[Room],
    pages: int,
    *,
    offloading: bool = False,
    largest_batch: int = _USUAL_SEQUENCES,
) -> Iterator[Layout]:
    """From the fastest to the smallest. `largest_batch` counts only if the limits leave the batch open."""
    architecture, window = model.architecture, _window(model)
    inner = max(layer.mixer.inner_width + layer.feed_forward.inner_width for layer in model.layers)
    row = 6 * (2 * model.carried_width + inner)  # float32, and half again for the ops' own use
    tokens = min(_longest_pass(model, rooms, offloading), _CONTEXTS_CACHED * pages * PAGE)
    tokens = min(tokens, limits.pass_tokens or tokens)
    sequences = limits.max_sequences or _default_batch(model, rooms, offloading, largest_batch)
    largest = min(room.device.info.max_allocation or math.inf for room in rooms)
    on_host = max(tokens_on_host(layer.feed_forward) for layer in model.layers)
    while True:
        recorded = (tokens // (8 if offloading else 2) + 4 * sequences) * row
        paused = (PREFILLS_AT_ONCE - 1) * tokens * 4 * model.carried_width
        logits = 8 * max(sequences, VERIFIED_TOKENS) * architecture.vocabulary  # twice over, for the sampler
        scratch = max(tokens, sequences) * row + recorded + paused
        # A window may straddle one more page, and a long prompt and one that overtakes it each write a pass's worth.
        windows = limits.max_sequences or -(-sequences // _SEQUENCES_A_WINDOW)
        window_pages = windows * (pages_for(window) + 1) + 2 * pages_for(tokens)
        slots = _slots(sequences) if _slot_bytes(model) else 0
        host_scratch = min(max(tokens, sequences), on_host) * row + recorded
        layout = Layout(tokens, sequences, scratch, logits, host_scratch, recorded, window_pages, slots)
        fewer = max(sequences // 2, min(sequences, FEW_SEQUENCES))
        smaller = PAGE * pages_for(tokens // 2), limits.max_sequences or fewer
        if smaller == (tokens, sequences):
            yield layout
            return
        activations = 4 * max(tokens, sequences) * max(inner, model.carried_width)
        if max(activations, logits // 2, *_state_buffers(model.states, layout)) <= largest:
            yield layout
        tokens, sequences = smaller


def _longest_pass(model: Model, rooms: Sequence[Room], offloading: bool) -> int:
    if any(room.device.info.kind == "cpu" for room in rooms):
        return _CPU_PASS
    if _routed(model):
        return _ROUTED_PASS
    return _STREAMED_PASS if offloading else _GPU_PASS


def _default_batch(model: Model, rooms: Sequence[Room], offloading: bool, most: int) -> int:
    slot_bytes = _slot_bytes(model)
    if offloading:  # whatever else the device holds sends more weights to the host
        return FEW_SEQUENCES if slot_bytes or _window(model) else _OFFLOADED_SEQUENCES
    fewest = FEW_SEQUENCES if len(rooms) > 1 else 1  # `place` keeps room for those on each device
    sequences, spare = most, max(min(room.nbytes for room in rooms), 0)
    while sequences > fewest and slot_bytes * _slots(sequences) > spare / 4:
        sequences //= 2
    return sequences


def _slot_bytes(model: Model) -> int:
    return sum(sum(state.nbytes(1)) for state in model.states if isinstance(state, RecurrentState))


def _routed(model: Model) -> bool:
    return any(isinstance(layer.feed_forward, MixtureOfExperts) for layer in model.layers)


def _slots(sequences: int) -> int:
    return sequences + max(sequences // _SEQUENCES_A_SNAPSHOT, _FEWEST_SNAPSHOTS + DRAFT_SLOTS)


def _state_buffers(states: list[State | None], layout: Layout) -> list[int]:
    recurrent = (state for state in states if isinstance(state, RecurrentState))
    return [nbytes for state in recurrent for nbytes in state.nbytes(layout.state_slots)]


def _paged(states: list[State | None]) -> list[KVPages]:
    return [state for state in states if isinstance(state, KVPages)]


def _window(model: Model) -> int:
    return max((state.window for state in _paged(model.states)), default=0)


def _cache_buffers(states: list[KVPages], pages: int, window_pages: int) -> list[int]:
    """The bytes of each layer's keys, of its values, and of any scales."""
    return [nbytes for state in states for nbytes in state.nbytes(min(pages, window_pages) if state.window else pages)]
