"""`linear` over tiled weights: one launch for a token, and staging, products and ending for more."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gpucore import Device, Tensor, dtypes, ops
from gpucore.ops import Norm, Weight
from gpucore_cuda.llm.layout import LAYOUT, SLAB, STRIP, Tiling
from gpucore_cuda.llm.support import (
    FLOAT16_ARITHMETIC,
    GATE,
    ceil_div,
    copy_method,
    kernel,
    rms_arguments,
    shared_bytes,
    variant,
)

_ACTIVATIONS = (None, "silu", "gelu_tanh", "gelu", "relu", "tanh")  # as ending.cuh numbers them
_AT_ONCE = 3  # weights in a launch
_MAX_WARPS = 16
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
_STAGED_BYTES = 320  # of a slab in matvec.cu
TUNE = dict(
    warps=16,
    ahead=6,
    pace=((70, 100), (70, 100)),
    ring=1 << 20,
    plan=None,
    wg=32,
    flip=False,
    small=109,
    big=20,
    total=228,
)

_matvec, _matmul = kernel("matvec.cu"), kernel("matmul.cu")
_stage, _finish, _join_branch = (kernel("around.cu", name) for name in ("stage", "finish", "join_branch"))


class _Ending(NamedTuple):
    """What follows the products, as the kernels take it."""

    bias: Tensor | None = None
    activation: int = 0
    gated: bool = False
    residual: Tensor | None = None


class _Job(NamedTuple):
    """All that the shape of a launch depends on."""

    tilings: tuple[Tiling, ...]
    rows: tuple[int, ...]
    inputs: int
    gated: bool

    @classmethod
    def of(cls, weights: Sequence[Weight], gated: bool) -> "_Job":
        tilings = tuple(Tiling(weight.dtype) for weight in weights)
        return cls(tilings, tuple(weight.shape[0] for weight in weights), weights[0].shape[1], gated)

    @property
    def fuses(self) -> bool:
        """Whether one launch can make all the products and end them."""
        return len(set(self.tilings)) == 1 if self.gated else len(self.rows) <= _AT_ONCE

    @property
    def slabs(self) -> int:
        return ceil_div(self.inputs, SLAB)

    @property
    def tile_bytes(self) -> int:
        return max(tiling.nbytes for tiling in self.tilings)

    def shares(self, strips: int) -> int:
        """The blocks needed if each takes so many strips of one matrix, or of both gate and up."""
        return sum(ceil_div(rows, strips * STRIP) for rows in self.rows[self.gated :])


def _serves(call: ops.Call) -> bool:
    return call.x.dtype is dtypes.float32 and all(weight.layout == LAYOUT for weight in call.weights)


@ops.linear.implement(**GATE, when=_serves, tolerance=FLOAT16_ARITHMETIC)
def over_tiles(
    x: Tensor,
    weights: tuple[Weight, ...],
    *,
    norm: Norm | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    branch_norm: Norm | None,
    residual: Tensor | None,
    post_norm: Norm | None,
    out: Tensor,
) -> None:
    if not out.size:
        return
    if norm and not _is_rms(norm):
        x, norm = ops.norm(x, norm), None
    branch = out.device.empty(out.shape, name="branch") if branch_norm else out
    ending = _Ending(bias, _ACTIVATIONS.index(activation), gated, None if branch_norm else residual)
    job = _Job.of(weights, gated)
    single = len(x) == 1 and job.fuses and _in_vectors(x, norm)
    if single and (plan := _plan_vector(x.device, job, norm is not None)):
        _multiply_vector(x, weights, norm, ending, branch, plan)
    else:
        _multiply_matrix(x, weights, norm, ending, branch)
    if branch_norm:
        _join(branch, branch_norm, residual, out)
    if post_norm:
        ops.norm(out, post_norm, out=out)


def _is_rms(norm: Norm) -> bool:
    return not norm.centered and norm.bias is None


def _in_vectors(x: Tensor, norm: Norm | None) -> bool:
    """Whether its rows, and the norm's weight, can be read as float4."""
    return x.aligned and x.shape[1] % 4 == 0 and (not norm or norm.weight.aligned)


def _join(branch: Tensor, norm: Norm, residual: Tensor | None, out: Tensor) -> None:
    tokens, width = out.shape
    if _is_rms(norm):
        variant(_join_branch, out.device, VECTORS=_in_vectors(branch if residual is None else residual, norm))(
            branch, *rms_arguments(norm), residual, out, width, grid=tokens, block=_block_for(ceil_div(width, 4))
        )
    elif residual is None:
        ops.norm(branch, norm, out=out)
    else:
        ops.add(residual, ops.norm(branch, norm, out=branch), out=out)


def _block_for(items: int) -> int:
    return min(1024, 32 * ceil_div(items, 32))


def _matrices(weights: Sequence[Weight]) -> tuple[dict[str, str], list[Any]]:
    """The constants and arguments of matrices.cuh. Spare places repeat the first weight, and are never reached."""
    three = [*weights, weights[0], weights[0]][:_AT_ONCE]
    constants = {f"FORMAT{index}": Tiling(weight.dtype).format for index, weight in enumerate(three)}
    constants["COPY"] = copy_method(weights[0].parts[0].device)
    return constants, [*(weight.parts[0] for weight in three), *(weight.shape[0] for weight in three)]


# One token.


class _VectorPlan(NamedTuple):
    blocks: int
    warps: int
    shared: int
    strips: int  # of a block
    workers: int  # the warps that multiply
    ring_bytes: int  # of each


def _footprint(device: Device, normed: bool) -> tuple[int, int, int]:
    """A block's warps, and the least and most shared memory that it may take.

    A kernel should share each multiprocessor with the next, which fills its rings meanwhile, but never with another
    of its own blocks, which would double its time. In a decoder, products with a norm alternate with those without.
    So the former take over half of the registers, and the latter over half of the shared memory.
    """
    if not device.supports("cuda.dependent_launch"):
        return _MAX_WARPS, 0, shared_bytes(device)
    half, less = shared_bytes(device, 2), TUNE["small"] * 1024
    return (
        (TUNE["big"], 0, less)
        if normed != TUNE["flip"]
        else (_MAX_WARPS, half + 1280, TUNE["total"] * 1024 - 5 * 1024 - less)
    )


@lru_cache(1024)
def _plan_vector(device: Device, job: _Job, normed: bool) -> _VectorPlan | None:
    """None if x does not fit in shared memory."""
    direct = copy_method(device) == "DIRECT"
    places = max(device.info.units * (1 + direct), _AT_ONCE)
    strips = ceil_div(job.shares(1), places)
    while job.shares(strips) > places:
        strips += 1
    warps, least, most = _footprint(device, normed)
    tiles = strips * job.slabs // min(tiling.slabs for tiling in job.tilings) << job.gated
    for workers in range(min(TUNE["warps"], max(4, tiles + tiles % 2)), 2, -2):
        fixed = (job.slabs + 1) * _STAGED_BYTES + ((strips << job.gated) + workers) * STRIP * 8 + normed * warps * 128
        needed = ceil_div(tiles, workers)
        depth = min(needed, min(TUNE["ring"], most - fixed) // (workers * job.tile_bytes))
        if (fixed <= most) if direct else depth >= min(2, needed):
            ring_bytes = 0 if direct else depth * job.tile_bytes
            shared = max(least, fixed + workers * ring_bytes)
            return _VectorPlan(job.shares(strips), warps, shared, strips, workers, ring_bytes)
    return None


def _multiply_vector(
    x: Tensor, weights: Sequence[Weight], norm: Norm | None, ending: _Ending, out: Tensor, plan: _VectorPlan
) -> None:
    constants, matrices = _matrices(weights)
    variant(_matvec, x.device, **constants)(
        *(x, x.size, *rms_arguments(norm), *matrices, *ending, out),
        *(plan.strips, plan.workers, plan.ring_bytes, *TUNE["pace"][norm is None], TUNE["ahead"]),
        grid=plan.blocks,
        block=32 * plan.warps,
        shared=plan.shared,
    )


# Several.


class _MatrixPlan(NamedTuple):
    cycles: float  # an estimate
    warps: int
    shared: int
    strips: int  # of a block
    split_slabs: int
    warp_slabs: int
    ring_bytes: int  # of a warp
    depth: int  # slabs of the tokens that shared memory holds


def _token_tile(device: Device, tokens: int) -> tuple[int, bool]:
    """The tokens that a block takes, and whether wgmma multiplies them."""
    wgmma = device.supports("cuda.wgmma") and copy_method(device) == "BULK"
    tile = min(max(8, 1 << (tokens - 1).bit_length()), 128 if wgmma else 32 if copy_method(device) == "DIRECT" else 64)
    return tile, wgmma and tile >= TUNE["wg"]


def _matrix_plans(device: Device, job: _Job, tokens: int) -> Iterator[_MatrixPlan]:
    """The ways to share out the work that fit: by strips, by splits between blocks, and by parts within one."""
    tile, wgmma = _token_tile(device, tokens)
    budget, staged, copies = shared_bytes(device), tile * SLAB * 2, copy_method(device) != "DIRECT"
    resident, units = tile <= 16 or not copies, device.info.units
    slab_bytes, product = max(tiling.nbytes / tiling.slabs for tiling in job.tilings), tile if wgmma else 2 * tile
    for strips, parts in itertools.product(range(1, _MAX_WARPS + 1), range(1, _MAX_WARPS + 1) if resident else [1]):
        warps, blocks = strips * parts << job.gated, ceil_div(tokens, tile) * job.shares(strips)
        if not 4 <= warps <= _MAX_WARPS or (wgmma and warps % 4):
            continue
        slab_cycles = max(warps * max(product, 50, slab_bytes / 25), (500 if resident else 750) + 2 * product)
        for split_slabs in {2 * ceil_div(job.slabs, 2 * splits) for splits in _SPLITS} | {2}:
            warp_slabs, splits = 2 * ceil_div(split_slabs, 2 * parts), ceil_div(job.slabs, split_slabs)
            fitting = (budget - 2 * warps * job.tile_bytes) // staged
            depth = copies * (split_slabs if resident else min(8 if tile <= 32 else 4, fitting))
            ring_bytes = copies * min(4, (budget - depth * staged) // (warps * job.tile_bytes)) * job.tile_bytes
            shared = max(depth * staged + warps * ring_bytes, tile * (warps * STRIP + 5) * 4)
            if shared > budget or (copies and not 2 <= depth <= fitting):
                continue
            ends = 2500 + 2 * warps * tile + resident * depth * staged / 50
            adding = 3500 + splits * tokens * sum(job.rows) / 250 if splits > 1 else 0
            cycles = ceil_div(blocks * splits, units) * (warp_slabs * slab_cycles + ends) + adding
            yield _MatrixPlan(cycles, warps, shared, strips, split_slabs, warp_slabs, ring_bytes, depth)


@lru_cache(1024)
def _plan_matrix(device: Device, job: _Job, tokens: int) -> _MatrixPlan:
    return TUNE["plan"] or min(_matrix_plans(device, job, tokens))


def _multiply_matrix(x: Tensor, weights: Sequence[Weight], norm: Norm | None, ending: _Ending, out: Tensor) -> None:
    device, (tokens, inputs), job = x.device, x.shape, _Job.of(weights, ending.gated)
    tile, wgmma = _token_tile(device, tokens)
    staged = device.empty(ceil_div(tokens, tile) * tile * job.slabs * SLAB * 2, dtypes.uint8, "staged tokens")
    scales = device.empty(tokens, name="token scales")
    stage = variant(_stage, device, VECTORS=_in_vectors(x, norm))
    stage(x, inputs, *rms_arguments(norm), staged, scales, tile, grid=tokens, block=_block_for(8 * job.slabs))

    def multiply(some: Sequence[Weight], plan: _MatrixPlan, ending: _Ending, target: Tensor, width: int) -> None:
        constants, matrices = _matrices(some)
        strips = plan.strips << (job.gated and not ending.gated)
        variant(_matmul, device, **constants, TOKENS=tile, WGMMA=wgmma)(
            *(staged, scales, tokens, inputs, *matrices, *ending, target, width),
            *(strips, plan.split_slabs, plan.warp_slabs, plan.ring_bytes, plan.depth),
            grid=(
                ceil_div(tokens, tile),
                _Job.of(some, ending.gated).shares(strips),
                ceil_div(job.slabs, plan.split_slabs),
            ),
            block=32 * plan.warps,
            shared=plan.shared,
        )

    plan, width, columns = _plan_matrix(device, job, tokens), out.shape[1], sum(job.rows)
    splits = ceil_div(job.slabs, plan.split_slabs)
    if job.fuses and splits == 1:
        return multiply(weights, plan, ending, out, width)
    products = device.empty(splits * tokens * columns, name="products")
    for first in range(0, len(weights), _AT_ONCE):
        multiply(weights[first : first + _AT_ONCE], plan, _Ending(), products[sum(job.rows[:first]) :], columns)
    return variant(_finish, device, VECTORS=True)(
        products, splits, *ending, out, width, grid=(tokens, ceil_div(width, 256)), block=256
    )
