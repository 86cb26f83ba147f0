"""How the products of a call to `linear` are shared out among blocks and warps."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpucore import Device
from gpucore.ops import Weight
from gpucore_cuda.llm.layout import SLAB, STRIP, Tiling, codebook_bytes
from gpucore_cuda.llm.support import MOST_WARPS, ceil_div, copy_method, shared_bytes

AT_ONCE = 3  # weights in a launch: enough for Q, K and V
WORKERS = 16  # the most that multiply in a block
MAX_NORM_ADD = WORKERS * 2 * SLAB  # inputs that matvec.cu stages in one round
# Every block of matvec.cu holds all of x. For up to four tokens, or eight, it beats matmul.cu up to so many values.
_MOST_VALUES = {4: 72 * 1024, 8: 20 * 1024}
_CLUSTER = 2  # blocks that share out the staging. Clusters of four did not all fit on an H100 at once.
# Staged tokens leave room for fewer workers. A long share needs so many to keep memory busy, even if it cannot overlap.
_LONG_SHARE, _LONG_SHARE_WORKERS = 400 * 1024, 12
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16)  # the split-K factors to estimate
STAGED_BYTES = 320  # of a slab in one_token.cuh
# Cycles for each KiB that a multiprocessor fetches early, into its rings and into the L2 cache, as tuned on an H100.
# A small share has time to spare, and gains more by keeping out of the way.
_PACES, _SMALL_PACES, _SMALL_SHARE = (90, 110), (105, 150), 104 * 1024
_WIDE = 3584  # from this width on, a model gains if its products with no norm fill their rings half as fast again
_WIDEST = 5120  # and from this one, if each warp at once fetches a tile more than its ring holds
_FEW_TOKENS_PACES = 70, 90  # they have smaller rings, and take longer to stage
_MATRIX_PACE = 50  # of matmul.cu, for up to 32 tokens


class Job(NamedTuple):
    """All that the shape of a launch depends on, but for the tokens."""

    tilings: tuple[Tiling, ...]
    rows: tuple[int, ...]
    inputs: int
    gated: bool

    @classmethod
    def of(cls, weights: Sequence[Weight], gated: bool) -> "Job":
        tilings = tuple([Tiling(weight.dtype) for weight in weights])
        return cls(tilings, tuple([weight.shape[0] for weight in weights]), weights[0].shape[1], gated)

    @property
    def fuses(self) -> bool:
        """Whether one launch can make all the products and apply their epilogue."""
        return len(set(self.tilings)) == 1 if self.gated else len(self.rows) <= AT_ONCE

    @property
    def slabs(self) -> int:
        return ceil_div(self.inputs, SLAB)

    @property
    def tile_bytes(self) -> int:
        return max(tiling.nbytes for tiling in self.tilings)

    def shares(self, strips: int) -> int:
        """The blocks needed if each takes so many strips of one matrix, or of both gate and up."""
        return sum(ceil_div(rows, strips * STRIP) for rows in self.rows[self.gated :])


class VectorSchedule(NamedTuple):
    """The last arguments of matvec.cu."""

    shares: int  # a block each
    strips: int  # of a block
    workers: int  # the warps that multiply
    ring_bytes: int  # of each
    ring_pace: int
    cache_pace: int
    leads: bool


class VectorPlan(NamedTuple):
    blocks: int
    cluster: int
    warps: int
    shared: int
    schedule: VectorSchedule


@lru_cache(1024)
def plan_vector(device: Device, job: Job, normed: bool, tokens: int = 1) -> VectorPlan | None:
    """None if x does not fit in shared memory, or if matmul.cu is faster."""
    cluster = math.gcd(_CLUSTER, tokens) if device.supports("cuda.wgmma") else 1  # so, on Hopper
    if tokens > 4 * cluster or (tokens > 1 and tokens * job.inputs > _MOST_VALUES[4 if tokens <= 4 else 8]):
        return None  # a block has the registers to stage four
    copies = copy_method(device) != "DIRECT"
    places = max(device.info.units * (1 if copies else 2), AT_ONCE)
    strips = next(n for n in itertools.count(ceil_div(job.shares(1), places)) if job.shares(n) <= places)
    shares = job.shares(strips)
    tiles = strips * job.slabs // min(tiling.slabs for tiling in job.tilings) << job.gated
    paces = _SMALL_PACES if tiles * job.tile_bytes <= _SMALL_SHARE else _PACES
    if not normed and job.rows[0] >= _WIDE:
        paces = paces[0] * 2 // 3, paces[1]
    staged, partial, fewest = STAGED_BYTES, 8, 4  # the bytes of a slab, and of a row's sums; and workers
    if tokens > 1:
        paces, staged, partial = _FEW_TOKENS_PACES, tokens * SLAB * 2 + 32, 4 * tokens  # as in few_tokens.cuh
        fewest = _LONG_SHARE_WORKERS if tiles * job.tile_bytes > _LONG_SHARE else fewest
    if not device.supports("cuda.dependent_launch"):
        paces = 0, 0
    leads = any(paces) and tokens == 1 and min(job.inputs, max(job.rows)) >= _WIDEST
    for warps, least, most in footprints(device, normed, codebook_bytes(*job.tilings)):
        for workers in range(min(WORKERS, max(4, tiles + tiles % 2)), fewest - 1, -2):
            partial_sums = ((strips << job.gated) + workers) * STRIP * partial
            squares = (warps if tokens == 1 else MOST_WARPS) * 32 * 4 if normed else 0
            fixed = (job.slabs + 1) * staged + partial_sums + squares
            needed = ceil_div(tiles, workers) if copies else 0  # the depth of ring that holds all of a worker's tiles
            depth = min(needed, (most - fixed) // (workers * job.tile_bytes))
            if fixed <= most and depth >= min(2, needed):
                schedule = VectorSchedule(shares, strips, workers, depth * job.tile_bytes, *paces, leads)
                shared = max(least, fixed + workers * schedule.ring_bytes)
                return VectorPlan(cluster * ceil_div(shares, cluster), cluster, warps, shared, schedule)
    return None


def footprints(device: Device, normed: bool, codebooks: int) -> Iterator[tuple[int, int, int]]:
    """A block's warps, and the least and most shared memory that it may take beside its `codebooks`; best first.

    A kernel should share each multiprocessor with the next, which fills its rings meanwhile, but never with another
    of its own blocks, which would double its time. So products with a norm take over half of the registers, with spare
    warps, and those without take over half of the shared memory. This suits a decoder, where the two kinds alternate.
    In any other order a kernel starts later, which costs only time: overlap.py alone decides what is safe.
    """
    if device.supports("cuda.dependent_launch"):
        # The margins keep two normless blocks from fitting together, and let one of each kind fit.
        half = shared_bytes(device, 2) - codebooks
        yield (WORKERS + 4, 0, half - 2048) if normed else (WORKERS, half + 1280, half + 3072)
    yield WORKERS, 0, shared_bytes(device) - codebooks


class MatrixSchedule(NamedTuple):
    """The last arguments of matmul.cu."""

    strips: int  # of a block
    split_slabs: int  # of each split of K
    warp_slabs: int
    ring_bytes: int  # of a warp
    depth: int  # slabs of the tokens that shared memory holds
    pace: int


class MatrixPlan(NamedTuple):
    cycles: float  # an estimate
    tile: int  # the tokens of a block
    wgmma: bool
    warps: int
    shared: int
    schedule: MatrixSchedule


@lru_cache(1024)
def plan_matrix(device: Device, job: Job, tokens: int) -> MatrixPlan:
    hopper, copies = device.supports("cuda.wgmma"), copy_method(device) != "DIRECT"
    largest = (128 if hopper else 64) if copies else 32
    tile = min(max(8, 1 << (tokens - 1).bit_length()), largest)  # mma takes eight tokens at a time
    return min(_matrix_plans(device, job, tokens, tile, copies, wgmma=hopper and copies and tile >= 32))


def _matrix_plans(device: Device, job: Job, tokens: int, tile: int, copies: bool, wgmma: bool) -> Iterator[MatrixPlan]:
    """The ways that fit: by strips, by split-K between blocks, and by parts of a split within a block.

    The counts of cycles only rank these ways, and predict no time.
    """
    budget, staged = shared_bytes(device) - codebook_bytes(*job.tilings), tile * SLAB * 2
    pace = _MATRIX_PACE if device.supports("cuda.dependent_launch") else 0
    resident = tile <= 16 or not copies  # as RESIDENT in matmul.cu
    # A multiprocessor's cycles for a warp's slab, whether tensor cores, decoding or memory bound it; and its latency.
    product = tile if wgmma else 2 * tile
    busy = max(product, 50, *(tiling.nbytes / tiling.slabs / 25 for tiling in job.tilings))
    latency = (500 if resident else 750) + 2 * product
    for strips, parts in itertools.product(range(1, WORKERS + 1), range(1, WORKERS + 1) if resident else [1]):
        warps, blocks = strips * parts << job.gated, ceil_div(tokens, tile) * job.shares(strips)
        if not 4 <= warps <= WORKERS or (wgmma and warps % 4):
            continue
        for split_slabs in {2 * ceil_div(job.slabs, 2 * splits) for splits in _SPLITS} | {2}:
            warp_slabs, splits = 2 * ceil_div(split_slabs, 2 * parts), ceil_div(job.slabs, split_slabs)
            fitting = (budget - 2 * warps * job.tile_bytes) // staged
            depth = copies * (split_slabs if resident else min(8 if tile <= 32 else 4, fitting))
            ring_bytes = copies * min(4, (budget - depth * staged) // (warps * job.tile_bytes)) * job.tile_bytes
            shared = max(depth * staged + warps * ring_bytes, tile * (warps * STRIP + 5) * 4)
            if shared > budget or (copies and not 2 <= depth <= fitting):
                continue
            main_loop = warp_slabs * max(warps * busy, latency)
            loading = depth * staged / 50 if resident else 0
            block = main_loop + 2500 + 2 * warps * tile + loading  # with its start and its epilogue
            reduction = 3500 + splits * tokens * sum(job.rows) / 250 if splits > 1 else 0
            waves = ceil_div(blocks * splits, device.info.units)
            schedule = MatrixSchedule(strips, split_slabs, warp_slabs, ring_bytes, depth, pace)
            yield MatrixPlan(waves * block + reduction, tile, wgmma, warps, shared, schedule)
