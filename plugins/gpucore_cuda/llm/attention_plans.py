"""How attention's work is shared out over a card. The limits were found by timing on an H100."""

from typing import NamedTuple

from gpucore import Device
from gpucore.ops import PAGE
from gpucore_cuda.llm.support import ceil_div, shared_bytes

_COLUMNS = 8  # the queries that a decoding warp multiplies at once
_PANEL = 128  # the fewest bytes that a key or a value takes in shared memory
_NARROW, _WIDE = 64, 128  # the slices of the values that a decoding block may mix
_WIDEST = 256  # the most elements of a head whose sums fit in a warp's registers
_MAX_SPLITS = 64  # one block merges them all
_MOST_PAGES_READ = {4: 256, 8: 64}  # for a KV head, by the tokens of a draft; beyond that prefill's kernel is quicker
_MAX_PREFILL_SPLITS = 32
_FEW_TOKENS = 16  # for each sequence, as when drafts are verified
_SHORT = 512  # positions; a longer pass over so few is quicker than joining its splits
_LONG_WINDOW = 2048  # a shorter one has too few steps for taking turns


class Work(NamedTuple):
    """The sizes of a call."""

    tokens: int
    sequences: int
    kv_heads: int
    group: int  # query heads for each KV head
    size: int  # of a head
    positions: int  # that the page tables have room for
    window: int
    int8: bool = False  # whether the cache is

    @property
    def room(self) -> int:
        """The elements of a head in shared memory."""
        return 1 << (self.size - 1).bit_length()

    def steps(self, keys: int) -> int:
        """The most that a query needs, at so many keys a step."""
        return ceil_div(min(self.positions, self.window + keys) if self.window else self.positions, keys)


def record_floats(width: int) -> int:
    """As in partials.cuh."""
    return width + 4


class DecodePlan(NamedTuple):
    tokens: int  # the most that a sequence may have
    team: int  # the query heads of a group that share a block
    width: int  # of the slice of the values that a block mixes
    warps: int
    teams: int  # blocks for a split of a sequence
    splits: int
    shared: int  # bytes


def decode_plan(work: Work, device: Device) -> DecodePlan:
    team = min(work.group, _COLUMNS)
    teams = work.sequences * work.kv_heads * ceil_div(work.group, team)
    narrow = work.size == work.room and teams <= (4 if work.room <= 128 or work.sequences == 1 else 64)
    # A block leaves room for the product before it and for the one after.
    warps = 5 if work.room > _WIDEST and not narrow else 8
    if work.room == 64 and work.sequences == 1:
        warps = max(warps, team + 2)  # one for each query, the key and the value
    return _decode_plan_of(work, device, 1, team, _NARROW if narrow else min(work.room, _WIDE), warps)


def draft_plan(work: Work, device: Device) -> DecodePlan | None:
    """For a prefill of so few tokens that one launch of the decoding kernel is quicker than three of the others."""
    if not 0 < work.sequences <= _COLUMNS or work.tokens > _COLUMNS:
        return None
    tokens = 4 if work.tokens <= 4 else 8
    team = min(work.group, _COLUMNS // tokens)
    if ceil_div(work.group, team) * work.steps(PAGE) > _MOST_PAGES_READ[tokens]:  # each team reads all the keys
        return None
    plan = _decode_plan_of(work, device, tokens, team, _NARROW if work.room > _WIDEST else min(work.room, _WIDE), 8)
    return plan if plan.warps else None


def _decode_plan_of(work: Work, device: Device, tokens: int, team: int, width: int, warps: int) -> DecodePlan:
    """With fewer warps if shared memory is short."""
    teams = work.kv_heads * ceil_div(work.group, team) * (work.room // width)
    chunk, itemsize = (32, 1) if work.int8 else (16, 2)  # a warp takes so many keys at once
    warp_bytes = chunk * sum(max(elements * itemsize, _PANEL) for elements in (work.room, width))
    fresh_bytes, reordering_bytes = (team + 2) * tokens * (work.room + 8) * 2, work.int8 * work.room * 4
    warps = min(warps, (shared_bytes(device) - fresh_bytes) // (warp_bytes + reordering_bytes)) // tokens * tokens
    # Sequences of uneven length share the card better in smaller pieces.
    blocks = device.info.units * (1 if work.sequences == 1 else 2)
    rounds = ceil_div(work.steps(chunk), max(warps, 1))
    splits = 1 if rounds <= 2 else max(1, min(blocks // (teams * work.sequences), rounds, _MAX_SPLITS))
    return DecodePlan(tokens, team, width, warps, teams, splits, warps * warp_bytes)


class Loop(NamedTuple):
    """How a block of prefill goes through its keys."""

    warps: int  # that have queries
    keys: int  # in a step
    stages: int = 2
    by_turns: bool = False  # whether it is flash_turns.cuh's
    producer: bool = False  # whether a further warpgroup copies


class PrefillPlan(NamedTuple):
    loop: Loop
    tiles: int
    splits: int
    shared: int  # bytes


def prefill_plan(work: Work, device: Device) -> PrefillPlan:
    units, hopper = device.info.units, device.supports("cuda.wgmma")
    if work.room > _WIDEST:
        small = large = Loop(8, 32 if hopper else 16)
    else:
        crowded = work.int8 and _stage_bytes(work, PAGE) > shared_bytes(device)  # it would leave no room for scales
        keys = PAGE // 2 if crowded else PAGE
        small, large = Loop(4, keys), Loop(12 if work.room <= 128 else 8, keys)  # as many as have registers enough
    if 2 * _blocks(work, large.warps) > units:
        return prefill_plan_of(work, device, _hoppers_loop(work, small, large) if hopper else large)
    # Too few queries to fill the card: take small tiles, and split their keys.
    wanted = units * (2 if work.room <= 128 else 1)
    worth_joining = work.tokens <= _FEW_TOKENS * work.sequences or work.steps(PAGE) * PAGE > _SHORT
    splits = min(wanted // _blocks(work, small.warps), work.steps(small.keys), _MAX_PREFILL_SPLITS)
    return prefill_plan_of(work, device, small, max(splits, 1) if worth_joining else 1)


def _hoppers_loop(work: Work, small: Loop, large: Loop) -> Loop:
    """Taking turns pays over many steps. Otherwise it is better that several small blocks share a multiprocessor."""
    whole_tiles = work.tokens * work.group >= 128 * work.sequences
    long = whole_tiles and work.steps(PAGE) * PAGE > (_LONG_WINDOW if work.window else _SHORT)
    if work.room == 128 and long:
        return Loop(8, 128, 3, by_turns=True, producer=True)
    if work.room == 256 and long and not work.int8:
        return Loop(8, 32, 3, by_turns=True)
    return small if work.room <= 128 else large


def prefill_plan_of(work: Work, device: Device, loop: Loop, splits: int = 1) -> PrefillPlan:
    """With fewer stages if shared memory is short."""
    stage_bytes = _stage_bytes(work, loop.keys)
    exchange_bytes = 64 * loop.warps * loop.keys if work.room > _WIDEST else 0
    stages = max(1, min(loop.stages, (shared_bytes(device) - exchange_bytes) // stage_bytes))
    tiles = work.tokens * work.group // _rows(work, loop.warps) + work.sequences  # each may end in a partial one
    return PrefillPlan(loop._replace(stages=stages), tiles, splits, stages * stage_bytes + exchange_bytes)


def _stage_bytes(work: Work, keys: int) -> int:
    """Of so many keys and their values, as float16."""
    return 2 * keys * work.room * 2


def _rows(work: Work, warps: int) -> int:
    """The queries of a tile."""
    return 16 * warps // ceil_div(work.room, _WIDEST)


def _blocks(work: Work, warps: int) -> int:
    """About as many as have work, if the sequences are alike."""
    return work.kv_heads * max(ceil_div(work.tokens * work.group, _rows(work, warps)), work.sequences, 1)
