"""How the products of experts are shared out among blocks and warps."""

import itertools
from functools import lru_cache
from typing import NamedTuple

from gpucore import Device
from gpucore.ops import Weight
from gpucore_cuda.llm.layout import SLAB, STRIP, Tiling, codebook_bytes
from gpucore_cuda.llm.plans import STAGED_BYTES, WORKERS, footprints
from gpucore_cuda.llm.support import ceil_div, copy_method, shared_bytes

# These were tuned on an H100, with the shapes of Qwen3, Qwen3.5, gpt-oss and Gemma 4.
_UP_PACE, _DOWN_PACE = 30, 65  # cycles for each KiB that a multiprocessor fetches early
_DELAY_PACE = 88  # cycles that the down products wait, for each KiB in a block's share of the gate and up
_MOST_AHEAD, _PART_AHEAD = 64 * 1024, 0.4  # of the down projection that a block of the gate and up fetches
# The bytes that such a block keeps in flight. A short share ends sooner with a short queue, since all
# else that it reads waits in that queue too.
_RINGS, _SHORT_RINGS, _SHORT_SHARE = 80 * 1024, 40 * 1024, 128 * 1024
_MAX_DEPTH = 8  # as in ring.cuh
_PARTIAL_BYTES = STRIP * 8  # that a warp leaves for a strip


class Matrix(NamedTuple):
    """One expert's."""

    tiling: Tiling
    rows: int
    inputs: int

    @classmethod
    def of(cls, weight: Weight, count: int = 1) -> "Matrix":
        return cls(Tiling(weight.dtype), weight.shape[0] // count, weight.shape[1])

    @property
    def strips(self) -> int:
        """The most that it touches, since it may start within one."""
        return ceil_div(self.rows, STRIP) + (self.rows % STRIP > 0)

    @property
    def slabs(self) -> int:
        return ceil_div(self.inputs, SLAB)

    @property
    def across(self) -> int:
        return self.slabs // self.tiling.slabs

    @property
    def strip_bytes(self) -> int:
        return self.across * self.tiling.nbytes

    @property
    def nbytes(self) -> int:
        return self.strips * self.strip_bytes


class Expert(NamedTuple):
    up: Matrix  # the gate is like it
    down: Matrix


class UpSchedule(NamedTuple):
    """The last arguments of experts_up.cu."""

    strips: int  # of a routed expert's block
    shared_strips: int
    workers: int
    ring_bytes: int  # of each
    pace: int
    down_ahead: int  # bytes that each warp asks for


class DownSchedule(NamedTuple):
    """The last arguments of experts_down.cu."""

    strips: int  # of a block
    routed_team: int  # warps
    shared_team: int
    routed_ring_bytes: int  # of a warp
    shared_ring_bytes: int
    team_bytes: int
    pace: int
    delay: int


class GroupedSchedule(NamedTuple):
    """The last arguments of experts_matmul.cu."""

    strips: int  # of an expert's matrix
    rounds: int
    slab_bytes: int
    ring_bytes: int  # of a warp


class Plan(NamedTuple):
    blocks: int  # for each token, or for each group
    warps: int
    shared: int
    schedule: UpSchedule | DownSchedule | GroupedSchedule


def _copies(device: Device) -> bool:
    return copy_method(device) != "DIRECT"


def _places(device: Device, tokens: int) -> int:
    """The blocks that each token can have, if all are to run at once."""
    return max(1, device.info.units * (1 if _copies(device) else 2) // tokens)


@lru_cache(1024)
def plan_slots(
    device: Device, tokens: int, top_k: int, routed: Expert, shared: Expert | None
) -> tuple[Plan, Plan] | None:
    """For experts_up.cu and experts_down.cu. None if either has too little shared memory, or too few warps."""
    if not (up := _plan_up(device, tokens, top_k, routed, shared)):
        return None
    up_share = 2 * up.schedule.strips * routed.up.strip_bytes
    down = _plan_down(device, tokens, top_k, routed, shared, _DELAY_PACE * up_share // 1024)
    return (up, down) if down else None


def _plan_up(device: Device, tokens: int, top_k: int, routed: Expert, shared: Expert | None) -> Plan | None:
    for strips in itertools.count(1):
        shared_strips = max(1, strips * routed.up.strip_bytes // shared.up.strip_bytes) if shared else 0
        slot_blocks = ceil_div(routed.up.strips, strips)
        blocks = top_k * slot_blocks + (ceil_div(shared.up.strips, shared_strips) if shared else 0)
        if blocks <= max(_places(device, tokens), top_k + 1):
            break
    overlaps = device.supports("cuda.dependent_launch")
    short = overlaps and 2 * strips * routed.up.strip_bytes <= _SHORT_SHARE
    in_flight = _SHORT_RINGS if short else _RINGS
    tile_bytes = max(each.up.tiling.nbytes for each in (routed, shared or routed))
    ahead = int(min(_MOST_AHEAD, _PART_AHEAD * routed.down.nbytes / slot_blocks))
    codebooks = codebook_bytes(routed.up.tiling, (shared or routed).up.tiling)
    for warps, least, most in footprints(device, True, codebooks):
        for workers in range(WORKERS, 0, -2):
            fixed = (routed.up.slabs + 1) * STAGED_BYTES + (2 * max(strips, shared_strips) + workers) * _PARTIAL_BYTES
            depth = max(1 if short else 2, min(in_flight, most - fixed) // (workers * tile_bytes))
            ring_bytes = _copies(device) * depth * tile_bytes
            if (needed := fixed + workers * ring_bytes) <= most:
                early = _UP_PACE * overlaps, ahead // workers // 16 * 16
                schedule = UpSchedule(strips, shared_strips, workers, ring_bytes, *early)
                return Plan(blocks, warps, max(least, needed), schedule)
    return None


def _plan_down(
    device: Device, tokens: int, top_k: int, routed: Expert, shared: Expert | None, delay: int
) -> Plan | None:
    strips, slots = ceil_div(routed.down.strips, _places(device, tokens)), top_k + (shared is not None)
    shared_slabs = shared.down.slabs if shared else 0
    staged_bytes = (top_k * routed.down.slabs + shared_slabs + 2) * STAGED_BYTES
    early = (_DOWN_PACE, delay) if device.supports("cuda.dependent_launch") else (0, 0)

    def ring_bytes(matrix: Matrix, team: int, depth: int) -> int:
        return _copies(device) * min(depth, ceil_div(strips * matrix.across, team)) * matrix.tiling.nbytes

    teams, depths = range((WORKERS - (shared is not None)) // top_k, 0, -1), range(_MAX_DEPTH, 1, -1)
    codebooks = codebook_bytes(routed.down.tiling, (shared or routed).down.tiling)
    for (warps, least, most), team, depth in itertools.product(footprints(device, False, codebooks), teams, depths):
        shared_team = min(WORKERS - top_k * team, ceil_div(team * shared_slabs, routed.down.slabs))
        rings = ring_bytes(routed.down, team, depth), ring_bytes(shared.down, shared_team, depth) if shared else 0
        team_bytes = min(team * rings[0], strips * routed.down.strip_bytes)  # its last warp may have fewer tiles
        partial_bytes = (slots * strips + top_k * team + shared_team) * _PARTIAL_BYTES
        if (needed := staged_bytes + partial_bytes + top_k * team_bytes + shared_team * rings[1]) <= most:
            schedule = DownSchedule(strips, team, shared_team, *rings, team_bytes, *early)
            return Plan(ceil_div(routed.down.strips, strips), warps, max(least, needed), schedule)
    return None


def uses_wgmma(device: Device, tile: int) -> bool:
    return device.supports("cuda.wgmma") and _copies(device) and tile >= 32


def group_size(device: Device, pairs: int, count: int) -> int:
    """The most pairs in a group: enough that few experts need two, which would read their weights twice."""
    largest = (128 if device.supports("cuda.wgmma") else 64) if _copies(device) else 32
    return next((size for size in (8, 16) if 2 * pairs <= size * count), largest)


@lru_cache(1024)
def plan_grouped(device: Device, matrix: Matrix, matrices: int, tile: int, groups: int) -> Plan:
    """For one or two `matrices` in a launch, and about so many `groups`."""
    size, slab = matrix.tiling.nbytes, tile * SLAB * 2
    # Small groups are bound by memory, which stays busy if blocks start and end beside others.
    # Large ones are bound by the tensor cores, and the more warps share a slab, the less the L2 cache has to send.
    together, most_warps = (4, 8) if tile <= 16 else (1, WORKERS)
    part, whole = (shared_bytes(device, blocks) - codebook_bytes(matrix.tiling) for blocks in (together, 1))
    budget = max(part, min(whole, 2 * (slab + most_warps * size)))
    fitting = [warps for warps in range(8, most_warps + 1, 4) if 2 * (slab + warps * size) <= budget] or [4]

    def blocks(warps: int, rounds: int) -> int:
        return ceil_div(matrices * ceil_div(matrix.strips, rounds), warps)

    def cycles(choice: tuple[int, int]) -> float:
        """As in plans.py, these only rank the ways."""
        warps, rounds = choice
        busy = max(tile if uses_wgmma(device, tile) else 2 * tile, matrix.strip_bytes / matrix.slabs / 13)
        block = rounds * matrix.slabs * max(together * warps * busy, 750 + 8 * tile) + 2000 / together
        return (groups * blocks(warps, rounds) / (together * device.info.units) + 1) * block

    warps, rounds = min(itertools.product(fitting, range(1, min(16, ceil_div(matrix.rows, STRIP)) + 1)), key=cycles)
    slab_bytes = _copies(device) * slab * min(4, (budget - 2 * warps * size) // slab)
    ring_bytes = _copies(device) * size * min(4, (budget - slab_bytes) // (warps * size))
    schedule = GroupedSchedule(matrix.strips, rounds, slab_bytes, ring_bytes)
    return Plan(blocks(warps, rounds), warps, slab_bytes + warps * ring_bytes, schedule)
