"""`prepare`, `linear` and `norm` for float16 activations. Weights stay plain, so portable kernels serve the rest."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpucore import DType, Feature, Kernel, Tensor, dtypes, ops
from gpucore.ops import ACTIVATIONS, Epilogue, Norm, Weight
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div
from gpucore_cuda.runtime import checked, cu

ROWS, COLUMNS, DEPTH, SLOTS, CLUSTER = 128, 192, 64, 5, 2  # as in many_rows.cu
_WIDEST = 4096  # of the rows that kernels keep in registers

_few, _many, _epilogue, _epilogue_normed = (
    Kernel.from_file(Path(__file__).with_name(f"{file}.cu"), name, overlap=True)
    for file, name in [
        ("few_rows", None),
        ("many_rows", None),
        ("epilogue", "epilogue"),
        ("epilogue", "epilogue_normed"),
    ]
)
_TENSOR_CORES: dict[str, Any] = {"backend": "cuda", "features": [Feature.TENSOR_CORES]}


@ops.prepare.implement(
    **_TENSOR_CORES, when=lambda call: call.activations == dtypes.float16 and call.weight.dtype.floating
)
def as_float16(weight: Tensor, activations: DType) -> Weight:
    matrix = weight if weight.dtype is dtypes.float16 else ops.cast(weight, dtypes.float16)
    weight.device.event().synchronize()  # kernels read it without waiting for the one ahead, which must not be this one
    return Weight(ops.PLAIN, matrix.dtype, matrix.shape, (matrix,))


def _serves(call: ops.Call, multiple: int = 8) -> bool:
    weights, after = call.weights, call.post_norm
    if len(weights) != 1 + call.gated or any(weight.layout != ops.PLAIN for weight in weights) or call.branch_norm:
        return False
    matrices, (outputs, inputs) = [weight.parts[0] for weight in weights], weights[0].shape
    return (
        all(tensor.dtype is dtypes.float16 for tensor in (call.x, *matrices))
        and _in_eights(
            call.x, *matrices, call.bias, call.residual, call.out, after and after.weight, after and after.bias
        )
        and not (outputs % multiple or inputs % multiple)
        and not (after and outputs > _WIDEST)
    )


def _in_eights(*tensors: Tensor | None) -> bool:
    return all(tensor.aligned and tensor.size for tensor in tensors if tensor is not None)


def _tolerance(call: ops.Call) -> float:
    """Gating multiplies two sums, so their errors add."""
    return float(FLOAT16_ARITHMETIC * (1 + call.gated))


def _constants(epilogue: Epilogue) -> dict[str, Any]:
    return {"ACTIVATION": ACTIVATIONS[epilogue.activation], "GATED": epilogue.gated}


@ops.linear.implement(**_TENSOR_CORES, when=_serves, tolerance=_tolerance)
@ops.fusing(post_norm=True)
def by_cublas(x: Tensor, weights: tuple[Weight, ...], _: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    from gpucore_cuda.cublas import plan_gemm  # slow to load, and not needed on Hopper

    sums = out if epilogue.residual is None else x.device.empty(out.shape, out.dtype, "sums")
    ups = x.device.empty(out.shape, out.dtype, "sums") if epilogue.gated else None
    multiply = plan_gemm(x, weights[0].parts[0], transpose_b=True)
    multiply(x, weights[0].parts[0], sums)
    if ups is not None:
        multiply(x, weights[1].parts[0], ups)
    _run_epilogue(sums, epilogue, out, ups)


@ops.linear.implement(
    backend="cuda",
    features=["cuda.wgmma"],
    when=lambda call: _serves(call, 32) and (call.residual is None or not (call.activation or call.gated)),
    tolerance=_tolerance,
)
@ops.fusing(post_norm=True)
def many_rows(x: Tensor, weights: tuple[Weight, ...], _: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    (tokens, inputs), outputs, matrices = x.shape, out.shape[1], (weights[0].parts[0], weights[-1].parts[0])
    x_map = _tensor_map(x, [(tokens, 1, ROWS)])
    # Row 8t + 2j + c of each 32 lands at 8j + 2t + c, which is a column that wgmma gives to lane t of each four.
    axes = [(2, 1, 2), (4, 8, 4), (4, 2, 4), (outputs // 32, 32, COLUMNS // 32 // CLUSTER)]
    maps = [_tensor_map(weight.parts[0], axes) for weight in weights]
    tiles = ceil_div(tokens, ROWS * CLUSTER) * ceil_div(outputs, COLUMNS // len(weights))
    _many.specialize(**_constants(epilogue))(
        *(x_map, maps[0], maps[-1], x, *matrices, epilogue.bias, epilogue.residual, out, tokens, inputs, outputs),
        grid=min(tiles, x.device.info.units // CLUSTER) * CLUSTER,
        block=3 * 128,  # two warpgroups multiply, and the third feeds them
        shared=SLOTS * (ROWS + COLUMNS) * DEPTH * 2,
    )
    if epilogue.post_norm:
        _run_epilogue(out, Epilogue(post_norm=epilogue.post_norm), out)


def _is_few(call: ops.Call) -> bool:
    """Whether latency matters more than reuse. Hopper's tiles are so large that they need more tokens than cuBLAS."""
    tokens, inputs = call.x.shape
    return _serves(call, 32) and inputs <= _WIDEST and tokens <= (256 if call.device.supports("cuda.wgmma") else 64)


@ops.linear.implement(**GATE, when=_is_few, tolerance=_tolerance)
@ops.fusing(post_norm=True)
def few_rows(x: Tensor, weights: tuple[Weight, ...], _: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    (tokens, inputs), outputs, matrices = x.shape, out.shape[1], (weights[0].parts[0], weights[-1].parts[0])
    warps = min(max(inputs // 96, 4), 16)
    kernel = _few.specialize(INPUTS=inputs, WARPS=warps, **_constants(epilogue))
    grid = outputs * len(weights) // 16, ceil_div(tokens, 16)
    kernel(x, *matrices, epilogue.bias, epilogue.residual, out, tokens, outputs, grid=grid, block=32 * warps)
    if epilogue.post_norm:
        _run_epilogue(out, Epilogue(post_norm=epilogue.post_norm), out)


def _norms(call: ops.Call) -> bool:
    fits = call.x.dtype is dtypes.float16 and call.x.shape[1] % 8 == 0 and call.x.shape[1] <= _WIDEST
    return bool(fits and _in_eights(call.x, call.out, call.norm.weight, call.norm.bias))


@ops.norm.implement(**_TENSOR_CORES, when=_norms)
def in_registers(x: Tensor, norm: Norm, out: Tensor) -> None:
    _run_epilogue(x, Epilogue(post_norm=norm), out)


def _run_epilogue(sums: Tensor, epilogue: Epilogue, out: Tensor, ups: Tensor | None = None) -> None:
    """In a launch of its own."""
    (rows, width), norm = out.shape, epilogue.post_norm
    kernel = (_epilogue_normed if norm else _epilogue).specialize(COLUMNS=width, **_constants(epilogue))
    arguments = sums, ups, epilogue.bias, epilogue.residual, out, rows
    if norm:
        kernel(*arguments, norm.weight, norm.bias, norm.epsilon, norm.centered, threads=32 * rows, block=128)
    else:
        kernel(*arguments, threads=out.size // 8)


def _tensor_map(matrix: Tensor, axes: Sequence[tuple[int, int, int]]) -> bytes:
    """How TMA fetches slabs of `matrix`. An axis over its rows is (size, step in rows, size in a slab)."""
    width = matrix.shape[1]
    sizes, steps, slab = zip(*axes, strict=True)
    described = matrix.device.call(
        cu.cuTensorMapEncodeTiled,
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        1 + len(axes),
        matrix.address,
        [cu.cuuint64_t(size) for size in (width, *sizes)],
        [cu.cuuint64_t(2 * width * step) for step in steps],
        [cu.cuuint32_t(size) for size in (DEPTH, *slab)],
        [cu.cuuint32_t(1)] * (1 + len(axes)),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(described).getPtr(), 128)
