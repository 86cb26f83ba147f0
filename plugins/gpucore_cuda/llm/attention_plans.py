"""How attention's work is shared out over a card. The limits were found by timing on an H100."""

from typing import NamedTuple

from gpucore import Device
from gpucore.ops import PAGE
from gpucore_cuda.llm.support import ceil_div, shared_bytes

_CHUNK, _TEAM = 16, 8  # as in attend_decode.cu
_NARROW, _WIDE = 64, 128  # the slices of the values that a decoding block may mix
_WIDEST = 256  # the most elements of a head whose sums fit in a warp's registers
_MAX_SPLITS = 64  # one block merges them all
_MAX_PREFILL_SPLITS = 32
_FEW_TOKENS = 16  # for each sequence, as when drafts are verified
_SHORT = 512  # positions; a longer pass over so few is quicker than joining its splits


class Work(NamedTuple):
    """The sizes of a call."""

    tokens: int
    sequences: int
    kv_heads: int
    group: int  # query heads for each KV head
    size: int  # of a head
    positions: int  # that the page tables have room for
    window: int

    @property
    def room(self) -> int:
        """The elements of a head in shared memory."""
        return 1 << (self.size - 1).bit_length()

    @property
    def team(self) -> int:
        """The query heads of a group that share a block when decoding."""
        return min(self.group, _TEAM)

    def steps(self, keys: int) -> int:
        """The most that a query needs, at so many keys a step."""
        return ceil_div(min(self.positions, self.window + keys) if self.window else self.positions, keys)


def record_floats(width: int) -> int:
    """As in partials.cuh."""
    return width + 4


class DecodePlan(NamedTuple):
    width: int  # of the slice of the values that a block mixes
    warps: int
    teams: int  # blocks for a split of a sequence
    splits: int
    shared: int  # bytes


def decode_plan(work: Work, device: Device) -> DecodePlan:
    teams = work.kv_heads * ceil_div(work.group, work.team)
    few_teams = work.sequences * teams <= 4
    width = _NARROW if few_teams and work.size == work.room else min(work.room, _WIDE)
    # A block leaves room for the product before it and for the one after.
    if work.room + width > 512 + _NARROW:
        return decode_plan_of(work, device, width, 5)
    # With a warp for each of the team's queries, the key and the value, the smallest heads are ready sooner.
    return decode_plan_of(work, device, width, max(work.team + 2, 8) if work.room == 64 and work.sequences == 1 else 8)


def decode_plan_of(work: Work, device: Device, width: int, warps: int) -> DecodePlan:
    teams = work.kv_heads * ceil_div(work.group, work.team) * (work.room // width)
    warp_bytes, fresh_bytes = _CHUNK * (work.room + width) * 2, (_TEAM + 2) * (work.room + 8) * 2
    warps = min(warps, (shared_bytes(device) - fresh_bytes) // warp_bytes)
    # Sequences of uneven length share the card better in smaller pieces.
    blocks = device.info.units * (1 if work.sequences == 1 else 2)
    splits = max(1, min(blocks // (teams * work.sequences), ceil_div(work.steps(_CHUNK), warps), _MAX_SPLITS))
    return DecodePlan(width, warps, teams, splits, warps * warp_bytes)


class PrefillPlan(NamedTuple):
    warps: int
    keys: int  # in a step
    stages: int
    by_turns: bool  # whether the loop is flash_turns.cuh's
    tiles: int
    splits: int
    shared: int  # bytes


def prefill_plan(work: Work, device: Device) -> PrefillPlan:
    units, hopper = device.info.units, device.supports("cuda.wgmma")
    warps = 12 if work.room <= 128 else 8  # as many as have registers enough
    keys = PAGE if work.room <= _WIDEST else 32 if hopper else 16
    if 2 * _blocks(work, warps) > units:
        if hopper and work.room <= _WIDEST and work.steps(keys) * keys > _SHORT:
            return prefill_plan_of(work, device, 8, 128 if work.room <= 128 else 32, 3, by_turns=True)
        return prefill_plan_of(work, device, warps, keys, 2)
    # Too few queries to fill the card: take small tiles, and split their keys.
    warps = 4 if work.room <= _WIDEST else 8
    few = work.tokens <= _FEW_TOKENS * work.sequences
    wanted = units if few or work.room > 128 else 2 * units
    most = work.steps(keys) if few or work.steps(keys) * keys > _SHORT else 1
    splits = max(1, min(wanted // _blocks(work, warps), most, _MAX_PREFILL_SPLITS))
    return prefill_plan_of(work, device, warps, keys, 2, splits=splits)


def prefill_plan_of(
    work: Work, device: Device, warps: int, keys: int, stages: int, *, by_turns: bool = False, splits: int = 1
) -> PrefillPlan:
    stage_bytes = 2 * keys * work.room * 2  # keys and values, as float16
    exchange_bytes = 64 * warps * keys if work.room > _WIDEST else 0
    stages = max(1, min(stages, (shared_bytes(device) - exchange_bytes) // stage_bytes))
    tiles = work.tokens * work.group // _rows(work, warps) + work.sequences  # each sequence may end in a partial one
    return PrefillPlan(warps, keys, stages, by_turns, tiles, splits, stages * stage_bytes + exchange_bytes)


def _rows(work: Work, warps: int) -> int:
    """The queries of a tile."""
    return 16 * warps // ceil_div(work.room, _WIDEST)


def _blocks(work: Work, warps: int) -> int:
    """About as many as have work, if the sequences are alike."""
    return work.kv_heads * max(ceil_div(work.tokens * work.group, _rows(work, warps)), work.sequences, 1)
