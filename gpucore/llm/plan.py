"""How a model's weights, cache and scratch share the memory of a device, or of several."""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs

from gpucore.core import dtypes
from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import DType, TypeLike
from gpucore.core.errors import BudgetExceeded, DtypeMismatch, InvalidArgument, OutOfMemory
from gpucore.core.features import Feature
from gpucore.core.units import format_size
from gpucore.llm.options import whole_number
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
_CONTEXTS_CACHED = 4  # by default, where that takes no more than a quarter of the spare memory
_SEQUENCES_A_WINDOW = 4  # by default; few of a full batch are as long as a window
_SEQUENCES_A_SNAPSHOT = 4  # slots of recurrent state beyond the sequences' own, of which there are at least:
_FEWEST_SNAPSHOTS = 3  # a prompt's, and the last two of its reply
DRAFT_SLOTS = 4  # and these, for the state after each token of a draft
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

    def __attrs_post_init__(self) -> None:
        if self.cache_tokens and self.cache_tokens < (self.context or 0):
            raise InvalidArgument(f"a cache of {self.cache_tokens} tokens cannot hold a context of {self.context}")


class _Layout(NamedTuple):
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

    @property
    def budgeted(self) -> bool:
        return self.in_budget < self.on_device


@attrs.frozen
class _Share:
    """A part, and the room that its weights leave on its device."""

    part: Part
    states: list[State | None]
    has_head: bool
    heads: int  # of attention
    weights: int
    to_load: Sequence[int]
    offered: int  # the bytes that the device has for the part
    room: _Room
    devices: int = 1  # that share that room, each with scratch of its own
    streamed: int = 0  # bytes of scratch for offloaded weights
    holds: Holding = "layers"

    @classmethod
    def of(cls, model: Model, part: Part, whole: _Room, weights: Weights, loaded: bool = False) -> "_Share":
        states, has_head = model.states_of(part.layers), part.layers.stop == len(model.layers)
        to_load, nbytes = () if loaded else weights.own, sum(weights.own)
        offered, streamed = max(0, whole.nbytes) + loaded * nbytes, MATRICES_HELD * max(weights.offloaded, default=0)
        heads = model.architecture.heads
        return cls(part, states, has_head, heads, nbytes, to_load, offered, whole.less(to_load), streamed=streamed)

    @property
    def margin(self) -> int:
        """What may go once the backend has laid out the weights and loaded its kernels."""
        return sum(self.to_load) // 64 + (0 if self.room.budgeted else self.part.device.memory().reserve // 2)

    def scratch(self, layout: _Layout, pages: int) -> int:
        """A GPU splits attention over the keys, and keeps the partial results of a block of rows for each unit."""
        if self.holds != "layers":
            return layout.host_scratch
        info, head_size = self.part.device.info, max((state.head_size for state in _paged(self.states)), default=0)
        split_rows = 0 if info.kind == "cpu" else min(128 * info.units, PAGE * self.heads * pages // 2)
        return (
            self.devices * layout.scratch + self.has_head * layout.logits + 4 * head_size * split_rows + self.streamed
        )

    def pages(self, layout: _Layout, margin: int = 0) -> int:
        """How many pages of cache fit."""
        room = self.room.less(_state_buffers(self.states, layout))
        states, info = _paged(self.states), self.part.device.info

        def too_many(pages: int) -> bool:
            cache = _cache_buffers(states, pages, layout.window_pages)
            return room.less([self.scratch(layout, pages) + margin, *cache]).nbytes < 0

        page_bytes = max((max(state.nbytes(1)) for state in states), default=1)
        return bisect.bisect(range(1, (info.max_allocation or info.memory) // page_bytes + 1), False, key=too_many)

    def plan(self, layout: _Layout, pages: int) -> PartPlan:
        cache = _cache_buffers(_paged(self.states), pages, layout.window_pages) + _state_buffers(self.states, layout)
        sizes = {"weights": self.weights, "cache": sum(cache), "scratch": self.scratch(layout, pages)}
        return PartPlan(device=self.part.device.id, layers=self.part.layers, holds=self.holds, **sizes)


def place(model: Model, limits: Limits, devices: Sequence[Device], sizes: Sizes) -> list[Part]:
    """Fill the devices in turn, from the last layer back, so that the fastest has the head.

    A CPU that comes last takes as few feed-forward weights as will do, and whole layers only if all are too few.
    Each device keeps room for the context, for full passes and for a small batch. If they cannot, those shrink in turn.
    """
    count = len(model.layers)
    if len(devices) == 1:
        return [Part(devices[0], range(count))]
    rooms, cuts, sizes = list(map(_Room.of, devices)), model.cuts, functools.cache(sizes)
    few = attrs.evolve(limits, max_sequences=limits.max_sequences or _SEQUENCES_A_WINDOW)
    host = devices[-1] if _can_host(devices[-1]) else None

    def fill(rooms: Sequence[_Room], layout: _Layout, pages: int, offloading: int = 0) -> list[Part]:
        """With the feed-forward weights of the first `offloading` layers on the host."""

        def part(room: _Room, start: int, stop: int) -> Part:
            offloaded = range(start, start if room.device is host else min(stop, offloading))
            return Part(room.device, range(start, stop), offloaded, host if offloaded else None)

        def fits(room: _Room, stop: int, start: int) -> bool:
            share = _Share.of(model, each := part(room, start, stop), room, sizes(each))
            # A weight is held twice while the backend lays it out.
            return 2 * max(share.to_load) <= share.offered and share.pages(layout, share.margin) >= pages

        parts, stop = list[Part](), count
        for room in rooms:
            if room.device is host:
                room = room.less(size for each in parts for size in sizes(each).offloaded)
            starts = [cut for cut in cuts if cut < stop]
            if (index := bisect.bisect(starts, False, key=functools.partial(fits, room, stop))) < len(starts):
                parts.insert(0, part(room, starts[index], stop))
                stop = starts[index]
        return parts

    def whole(parts: list[Part]) -> bool:
        offloads = _offload_share(model, parts, {room.device: room for room in rooms}, sizes)
        return _has_all(parts) and all(share.room.nbytes > 0 for share in offloads)

    def choices(pages: int) -> Iterator[list[Part]]:
        """The fastest first."""
        if host:
            faster = rooms[:-1]
            yield from (fill(faster, layout, pages) for layout in _layouts(model, few, faster, pages))
            for layout in _layouts(model, limits, faster, pages, offloading=True):
                with_first = functools.partial(fill, faster, layout, pages)
                if _has_all(with_first(count)):
                    yield with_first(bisect.bisect(range(count), False, 1, key=lambda n: _has_all(with_first(n))))
        for layout in _layouts(model, few, rooms, pages):
            plain = fill(rooms, layout, pages)
            if host and _not_on(host, offloading := fill(rooms, layout, pages, count)) > _not_on(host, plain):
                yield offloading
            yield plain

    wanted = pages_for(limits.cache_tokens or _context(model, limits))
    for pages in (wanted >> shift for shift in range(wanted.bit_length())):
        for parts in choices(pages):
            if whole(parts):
                return parts
    # The last device gets all that is left, and `plan_memory` says what it lacks.
    parts = [part for part in parts if part.device is not devices[-1]]
    return [Part(devices[-1], range(parts[0].layers.start if parts else count)), *parts]


def _can_host(device: Device) -> bool:
    return device.info.kind == "cpu" and {Feature.HOST_VIEW, Feature.DLPACK} <= device.features


def _has_all(parts: list[Part]) -> bool:
    return bool(parts) and parts[0].layers.start == 0


def _not_on(device: Device, parts: list[Part]) -> int:
    """How many layers lie elsewhere."""
    return sum(len(part.layers) for part in parts if part.device is not device)


def plan_memory(model: Model, limits: Limits, parts: Sequence[Part], sizes: Sizes, *, loaded: bool) -> MemoryPlan:
    """A plan that fits, or an error that says what would. `loaded` is whether the weights are there already."""
    rooms = {device: _Room.of(device) for part in parts for device in (part.device, part.host) if device}
    offloads = _offload_share(model, parts, rooms, sizes, loaded)
    rooms |= {share.part.device: share.room for share in offloads}
    shares = [_Share.of(model, part, rooms[part.device], sizes(part), loaded) for part in parts]
    context = _context(model, limits)
    wanted = pages_for(limits.cache_tokens or context)
    limiting = shares + offloads + _joint_share(model, shares, offloads, loaded)

    def pages_beside(layout: _Layout) -> int:
        return min(share.pages(layout) for share in limiting)

    # Smaller passes and batches only cost speed, so they give way before the context does. If it must shrink even
    # so, the last few pages are not worth that speed.
    layouts = list(_layouts(model, limits, [share.room for share in shares], wanted, bool(offloads)))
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
        safe = min(share.pages(layouts[-1], share.margin) for share in limiting)
        advice = f"a context of {safe * PAGE:,} would fit" if safe else "no context would fit"
        largest = short.part.device.info.max_allocation
        in_buffers = f", in buffers of up to {format_size(largest)}" if largest else ""
        raise (BudgetExceeded if short.room.budgeted else OutOfMemory)(
            f"the model needs {plan}; {short.part.device.id} has {format_size(short.offered)} for it"
            f"{' within its budget' if short.room.budgeted else ''}{in_buffers}, so {advice}"
        )
    return plan


def _offload_share(
    model: Model, parts: Sequence[Part], rooms: Mapping[Device, _Room], sizes: Sizes, loaded: bool = False
) -> list[_Share]:
    """What the host holds for all the parts, if anything."""
    offloading = [part for part in parts if part.offloaded]
    if not offloading or not (host := offloading[0].host):
        return []
    part = Part(host, range(offloading[0].offloaded.start, offloading[-1].offloaded.stop))
    weights = Weights([size for each in offloading for size in sizes(each).offloaded])
    holds: Holding = "experts" if _routed(model) else "feed-forward weights"
    return [attrs.evolve(_Share.of(model, part, rooms[host], weights, loaded), states=[], holds=holds)]


def _joint_share(model: Model, shares: list[_Share], offloads: list[_Share], loaded: bool) -> list[_Share]:
    """The parts on a CPU and on an integrated GPU must also fit together, since both have the host's memory."""
    sharing = [share for share in shares if share.part.device.info.in_host_memory]
    if len(sharing + offloads) < 2:
        return []
    room = max((_Room.of(share.part.device) for share in sharing), key=lambda room: room.on_device)
    part = Part(room.device, range(sharing[0].part.layers.start, sharing[-1].part.layers.stop))
    weights = Weights([sum(share.weights for share in sharing + offloads)])
    joint = _Share.of(model, part, attrs.evolve(room, in_budget=math.inf), weights, loaded)
    return [attrs.evolve(joint, devices=len(sharing))]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _context(model: Model, limits: Limits) -> int:
    """The one to aim for."""
    trained = model.architecture.trained_context
    if (limits.context or 0) > trained:
        raise InvalidArgument(f"a context of {limits.context:,} is more than the {trained:,} that the model has")
    return limits.context or min(trained, limits.cache_tokens or _USUAL_CONTEXT)


def _layouts(
    model: Model, limits: Limits, rooms: Sequence[_Room], pages: int, offloading: bool = False
) -> Iterator[_Layout]:
    """From the fastest to the smallest."""
    architecture, window = model.architecture, _window(model)
    on_cpu, spare = any(room.device.info.kind == "cpu" for room in rooms), max(min(room.nbytes for room in rooms), 0)
    inner = max(layer.mixer.inner_width + layer.feed_forward.inner_width for layer in model.layers)
    row = 6 * (2 * model.carried_width + inner)  # float32, and half again for the ops' own use
    tokens = min(
        _CPU_PASS if on_cpu else _ROUTED_PASS if _routed(model) else _GPU_PASS, _CONTEXTS_CACHED * pages * PAGE
    )
    slot_bytes = sum(sum(state.nbytes(1)) for state in model.states if isinstance(state, RecurrentState))
    sequences = limits.max_sequences or _USUAL_SEQUENCES
    while not limits.max_sequences and sequences > 1 and slot_bytes * _slots(sequences) > spare / 4:
        sequences //= 2
    largest = min(room.device.info.max_allocation or math.inf for room in rooms)
    if offloading:  # whatever else the device holds sends more weights to the host
        sequences = limits.max_sequences or (_SEQUENCES_A_WINDOW if slot_bytes else _OFFLOADED_SEQUENCES)
    on_host = max(tokens_on_host(layer.feed_forward) for layer in model.layers)
    while True:
        recorded = (tokens // (8 if offloading else 2) + 4 * sequences) * row
        paused = (PREFILLS_AT_ONCE - 1) * tokens * 4 * model.carried_width
        logits = 8 * max(sequences, VERIFIED_TOKENS) * architecture.vocabulary  # twice over, for the sampler
        scratch = max(tokens, sequences) * row + recorded + paused
        # A window may straddle one more page, and a long prompt and one that overtakes it each write a pass's worth.
        windows = limits.max_sequences or -(-sequences // _SEQUENCES_A_WINDOW)
        window_pages = windows * (pages_for(window) + 1) + 2 * pages_for(tokens)
        slots = _slots(sequences) if slot_bytes else 0
        host_scratch = min(max(tokens, sequences), on_host) * row + recorded
        layout = _Layout(tokens, sequences, scratch, logits, host_scratch, recorded, window_pages, slots)
        fewer = max(sequences // 2, min(sequences, _SEQUENCES_A_WINDOW))
        smaller = PAGE * pages_for(tokens // 2), limits.max_sequences or fewer
        if smaller == (tokens, sequences):
            yield layout
            return
        activations = 4 * max(tokens, sequences) * max(inner, model.carried_width)
        if max(activations, logits // 2, *_state_buffers(model.states, layout)) <= largest:
            yield layout
        tokens, sequences = smaller


def _routed(model: Model) -> bool:
    return any(isinstance(layer.feed_forward, MixtureOfExperts) for layer in model.layers)


def _slots(sequences: int) -> int:
    return sequences + max(sequences // _SEQUENCES_A_SNAPSHOT, _FEWEST_SNAPSHOTS + DRAFT_SLOTS)


def _state_buffers(states: list[State | None], layout: _Layout) -> list[int]:
    recurrent = (state for state in states if isinstance(state, RecurrentState))
    return [nbytes for state in recurrent for nbytes in state.nbytes(layout.state_slots)]


def _paged(states: list[State | None]) -> list[KVPages]:
    return [state for state in states if isinstance(state, KVPages)]


def _window(model: Model) -> int:
    return max((state.window for state in _paged(model.states)), default=0)


def _cache_buffers(states: list[KVPages], pages: int, window_pages: int) -> list[int]:
    """The bytes of each layer's keys, of its values, and of any scales."""
    return [nbytes for state in states for nbytes in state.nbytes(min(pages, window_pages) if state.window else pages)]
