"""How the products of experts are shared out among blocks and warps."""

import itertools
from functools import lru_cache
from typing import NamedTuple

from gpucore import Device
from gpucore.ops import Weight
from gpucore_cuda.llm.layout import SLAB, STRIP, Tiling
from gpucore_cuda.llm.plans import STAGED_BYTES, WORKERS, footprints
from gpucore_cuda.llm.support import ceil_div, copy_method, shared_bytes

_UP_PACE, _DOWN_PACE = 30, 40  # cycles for each KiB that a multiprocessor fetches early
_LEAD_BYTES = 200 * 1024  # a multiprocessor reads so much while the next kernel starts and finds its experts
_DOWN_AHEAD = 32 * 1024
_DRY = 0
_DELAY = 2000
_TEAM, _DEPTH = 4, 2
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


class UpSchedule(NamedTuple):
    """The last arguments of experts_up.cu."""

    routed_strips: int  # of a block
    shared_strips: int
    workers: int
    ring_bytes: int  # of each
    pace: int
    lead: int
    down_ahead: int  # bytes that each warp asks for
    dry_run: int


class DownSchedule(NamedTuple):
    """The last arguments of experts_down.cu."""

    strips: int  # of a block
    routed_team: int  # warps
    shared_team: int
    ring_bytes: int  # of a warp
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


def _ring_bytes(device: Device, room: int, stretches: list[tuple[Matrix, int]]) -> int | None:
    """For a warp that may get any of these numbers of tiles of a matrix. None if `room` is too little."""
    if not _copies(device):
        return 0 if room >= 0 else None
    sizes = [(matrix.tiling.nbytes, tiles) for matrix, tiles in stretches]
    if any(room < min(2, tiles) * size for size, tiles in sizes):
        return None
    return max(min(tiles, room // size) * size for size, tiles in sizes)


@lru_cache(1024)
def plan_up(
    device: Device, tokens: int, top_k: int, routed: Matrix, shared: Matrix | None, down: Matrix
) -> Plan | None:
    """None if x does not fit in shared memory."""
    for strips in itertools.count(1):
        shared_strips = max(1, strips * routed.strip_bytes // shared.strip_bytes) if shared else 0
        blocks = top_k * ceil_div(routed.strips, strips) + (ceil_div(shared.strips, shared_strips) if shared else 0)
        if blocks <= max(_places(device, tokens), top_k + 1):
            break
    shares = [(routed, strips)] + ([(shared, shared_strips)] if shared else [])
    overlaps = device.supports("cuda.dependent_launch")
    for warps, least, most in footprints(device, normed=True):
        for team in range(_TEAM * 2 // routed.tiling.slabs if _TEAM <= 4 else _TEAM, 0, -1):
            fixed = (routed.slabs + 1) * STAGED_BYTES + 2 * (max(strips, shared_strips) + team) * _PARTIAL_BYTES
            stretches = [(matrix, ceil_div(count * matrix.across, team)) for matrix, count in shares]
            if (ring_bytes := _ring_bytes(device, (most - fixed) // (2 * team), stretches)) is not None:
                ring_bytes = min(ring_bytes, _DEPTH * max(each.tiling.nbytes for each, _ in shares))
                lead = ceil_div(_LEAD_BYTES, 2 * team * routed.tiling.nbytes)
                down_share = down.nbytes // ceil_div(routed.strips, strips)
                ahead = min(_DOWN_AHEAD, down_share) // (2 * team) // 16 * 16
                schedule = UpSchedule(
                    strips, shared_strips, 2 * team, ring_bytes, _UP_PACE * overlaps, lead, ahead, _DRY
                )
                return Plan(blocks, warps, max(least, fixed + 2 * team * ring_bytes), schedule)
    return None


@lru_cache(1024)
def plan_down(device: Device, tokens: int, top_k: int, routed: Matrix, shared: Matrix | None) -> Plan | None:
    """None if there are too few warps for the slots, or if their inputs do not fit in shared memory."""
    strips = ceil_div(routed.strips, _places(device, tokens))
    slabs, slots = top_k * routed.slabs + (shared.slabs if shared else 0), top_k + (shared is not None)
    overlaps = device.supports("cuda.dependent_launch")
    for warps, least, most in footprints(device, normed=False):
        for team in range((WORKERS - (shared is not None)) // top_k, 0, -1):
            shared_team = min(WORKERS - top_k * team, ceil_div(team * shared.slabs, routed.slabs)) if shared else 0
            workers = top_k * team + shared_team
            fixed = (slabs + 2) * STAGED_BYTES + (slots * strips + workers) * _PARTIAL_BYTES
            teams = [(routed, team)] + ([(shared, shared_team)] if shared else [])
            stretches = [(matrix, ceil_div(strips * matrix.across, members)) for matrix, members in teams]
            if (ring_bytes := _ring_bytes(device, (most - fixed) // workers, stretches)) is not None:
                schedule = DownSchedule(strips, team, shared_team, ring_bytes, _DOWN_PACE * overlaps, _DELAY * overlaps)
                return Plan(ceil_div(routed.strips, strips), warps, max(least, fixed + workers * ring_bytes), schedule)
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
    budget = max(shared_bytes(device, together), min(shared_bytes(device), 2 * (slab + most_warps * size)))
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
