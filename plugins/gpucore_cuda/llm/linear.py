"""`linear` over tiled weights: one launch for a few tokens; for more, staging, products and a split-K reduction."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gpucore import Device, DType, Tensor, dtypes, ops
from gpucore.ops import Epilogue, Norm, Weight, rms_arguments
from gpucore_cuda.llm.layout import LAYOUT, SLAB, format_constants
from gpucore_cuda.llm.plans import AT_ONCE, Job, VectorPlan, plan_matrix, plan_vector
from gpucore_cuda.llm.support import (
    FLOAT16_ARITHMETIC,
    GATE,
    block_for,
    ceil_div,
    copy_method,
    kernel,
    variant,
    warps_over_half,
)

_matvec, _matmul = kernel("matvec.cu"), kernel("matmul.cu")
_stage, _reduce, _norm_add = (kernel("linear_passes.cu", name) for name in ("stage", "reduce_splits", "norm_add"))


class NormAdd(NamedTuple):
    """For an input that is still a branch: its RMS norm, what it is added to, the sum's scale and its place."""

    norm: Tensor | None = None
    epsilon: float = 0
    residual: Tensor | None = None
    scale: Tensor | None = None
    out: Tensor | None = None


_NO_NORM_ADD = NormAdd()


def tiled(x: Tensor, weights: Sequence[Weight]) -> bool:
    return x.dtype is dtypes.float32 and all(weight.layout == LAYOUT for weight in weights)


# Gating multiplies two sums, so their errors add.
@ops.linear.implement(
    **GATE, when=lambda call: tiled(call.x, call.weights), tolerance=lambda call: FLOAT16_ARITHMETIC * (1 + call.gated)
)
@ops.fusing(norm=lambda x, norm: norm.is_rms, branch_norm=lambda x, norm: norm.is_rms)
def over_tiles(x: Tensor, weights: tuple[Weight, ...], norm: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    if not epilogue.branch_norm:
        _multiply(x, weights, norm, epilogue, out)
        return
    branch = out.device.empty(out.shape, name="branch")
    _multiply(x, weights, norm, Epilogue(epilogue.bias, epilogue.activation, epilogue.gated), branch)
    (tokens, width), residual = out.shape, epilogue.residual
    vectors = out.aligned and in_vectors(branch if residual is None else residual, epilogue.branch_norm)
    norm_add, block = variant(_norm_add, out.device, VECTORS=vectors), block_for(ceil_div(width, 4))
    norm_add(branch, *rms_arguments(epilogue.branch_norm), residual, out, width, grid=tokens, block=block)


def _multiply(x: Tensor, weights: Sequence[Weight], norm: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    job = Job.of(weights, epilogue.gated)
    if job.fuses and in_vectors(x, norm) and (plan := plan_vector(x.device, job, norm is not None, len(x))):
        multiply_vector(x, weights, norm, epilogue, out, plan, _NO_NORM_ADD)
    else:
        _multiply_matrix(x, weights, norm, epilogue, out)


def in_vectors(x: Tensor, norm: Norm | None) -> bool:
    """Whether its rows, and the norm's weight, can be read as float4."""
    return x.aligned and x.shape[1] % 4 == 0 and (not norm or norm.weight.aligned)


def _matrices(weights: Sequence[Weight]) -> tuple[dict[str, str], list[Any]]:
    """The constants and arguments of matrices.cuh. Spare places repeat the first weight, and are never reached."""
    first, second, third, *_ = *weights, weights[0], weights[0]
    tiles = [first.parts[0], second.parts[0], third.parts[0]]
    rows = [first.shape[0], second.shape[0], third.shape[0]]
    return _constants(tiles[0].device, first.dtype, second.dtype, third.dtype), tiles + rows


@lru_cache(1024)
def _constants(device: Device, *types: DType) -> dict[str, str]:
    formats = format_constants(**{f"FORMAT{index}": dtype for index, dtype in enumerate(types)})
    return formats | {"COPY": copy_method(device)}


def multiply_vector(
    x: Tensor,
    weights: Sequence[Weight],
    norm: Norm | None,
    epilogue: Epilogue,
    out: Tensor,
    plan: VectorPlan,
    norm_add: NormAdd,
) -> None:
    constants, matrices = _matrices(weights)
    matvec = variant(
        _matvec, x.device, **constants, TOKENS=len(x), CLUSTER=plan.cluster, NORM_ADD=norm_add.out is not None
    )
    arguments = x, x.shape[1], *norm_add, *rms_arguments(norm), *matrices, *epilogue.elementwise, out, out.shape[1]
    warps = warps_over_half(matvec, x.device, plan.warps) if len(x) > 1 else plan.warps
    matvec(*arguments, *plan.schedule, grid=plan.blocks, block=32 * warps, shared=plan.shared)


def _multiply_matrix(x: Tensor, weights: Sequence[Weight], norm: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    device, (tokens, inputs), job = x.device, x.shape, Job.of(weights, epilogue.gated)
    plan = plan_matrix(device, job, tokens)
    tiles, splits = ceil_div(tokens, plan.tile), ceil_div(job.slabs, plan.schedule.split_slabs)
    staged = device.empty(tiles * plan.tile * job.slabs * SLAB * 2, dtypes.uint8, "staged tokens")
    scales = device.empty(tokens, name="token scales")
    stage = variant(_stage, device, VECTORS=in_vectors(x, norm))
    stage(x, inputs, *rms_arguments(norm), staged, scales, plan.tile, grid=tokens, block=block_for(8 * job.slabs))

    def multiply(some: Sequence[Weight], epilogue: Epilogue, target: Tensor, width: int) -> None:
        constants, matrices = _matrices(some)
        schedule = plan.schedule
        if job.gated and not epilogue.gated:  # the warps that would have taken `up` take more strips
            schedule = schedule._replace(strips=2 * schedule.strips)
        matmul = variant(_matmul, device, **constants, TOKENS=plan.tile, WGMMA=plan.wgmma)
        arguments = staged, scales, tokens, inputs, *matrices, *epilogue.elementwise, target, width
        grid = tiles, Job.of(some, epilogue.gated).shares(schedule.strips), splits
        matmul(*arguments, *schedule, grid=grid, block=32 * plan.warps, shared=plan.shared)

    width, columns = out.shape[1], sum(job.rows)
    if job.fuses and splits == 1:
        multiply(weights, epilogue, out, width)
        return
    products = device.empty(splits * tokens * columns, name="products")
    for first in range(0, len(weights), AT_ONCE):
        multiply(weights[first : first + AT_ONCE], Epilogue(), products[sum(job.rows[:first]) :], columns)
    reduce = variant(_reduce, device, VECTORS=True)
    reduce(products, splits, *epilogue.elementwise, out, width, grid=(tokens, ceil_div(width, 256)), block=256)
