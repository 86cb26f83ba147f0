"""`mix_experts`: tokens are grouped by expert on the device, and each group is multiplied on tensor cores."""

from collections.abc import Sequence

from gpucore import Tensor, dtypes, ops
from gpucore.ops import Experts, Weight, rms_arguments
from gpucore_cuda.llm.expert_plans import Matrix, group_size, plan_grouped, uses_wgmma
from gpucore_cuda.llm.layout import SLAB, format_constants
from gpucore_cuda.llm.linear import in_vectors, tiled
from gpucore_cuda.llm.support import (
    FLOAT16_ARITHMETIC,
    GATE,
    block_for,
    ceil_div,
    copy_method,
    kernel,
    variant,
)

_matmul = kernel("experts_matmul.cu")
_PASSES = [kernel("experts_passes.cu", name) for name in ("group_pairs", "stage_pairs", "stage_gated", "combine")]

TOLERANCE = 3 * FLOAT16_ARITHMETIC  # the errors of the gate, up and down products add
_TALLY_BYTES = 20  # of shared memory that group_pairs takes for each expert
_MOST_EXPERTS = 48 * 1024 // _TALLY_BYTES


def mixes(x: Tensor, experts: Experts) -> bool:
    """Whether these kernels can."""
    return tiled(x, experts.weights) and experts.count <= _MOST_EXPERTS


class _Groups:
    """Room for the groups of so many pairs, however they fall. groups.cuh says what these are."""

    def __init__(self, ids: Tensor, experts: Experts) -> None:
        count = experts.count
        self.device, self.pairs, self.count = ids.device, ids.size, count
        self.size, touched = group_size(self.device, self.pairs, count), min(count, self.pairs)
        self.most = touched + (self.pairs - touched) // self.size
        self.likely = max(touched, self.pairs // self.size + touched // 2)
        # An expert's last tile is the smallest, or over half full.
        smallest = min(self.size, 32)
        staged_tokens = self.pairs + touched * smallest + (self.pairs // 2 if self.size > 2 * smallest else 0)
        # Both products take the same memory in turn.
        width, inner = experts.gate.shape[1], experts.inner
        staged_bytes = staged_tokens * ceil_div(max(width, inner), SLAB) * SLAB * 2
        self.staged = self.device.empty(staged_bytes, dtypes.uint8, "staged pairs")
        self.products = self.device.empty(self.pairs * max(width, 2 * inner), name="expert products")
        self.table = self.device.empty((self.pairs + self.most, 4), dtypes.int32, "expert groups")

    def multiply(self, weights: Sequence[Weight]) -> None:
        """Makes each staged pair's products with one weight or two, side by side. Its scale is yet to be applied."""
        rows = weights[0].shape[0] // self.count
        together = weights[0].dtype is weights[-1].dtype
        for index, some in enumerate([weights] if together else [[weight] for weight in weights]):
            matrix, tiles = Matrix.of(some[0], self.count), [*(weight.parts[0] for weight in some), None][:2]
            plan = plan_grouped(self.device, matrix, len(some), self.size, self.likely)
            matmul = variant(
                _matmul,
                self.device,
                **format_constants(FORMAT=matrix.tiling.dtype),
                COPY=copy_method(self.device),
                TOKENS=self.size,
                WGMMA=uses_wgmma(self.device, self.size),
            )
            operands = self.staged, matrix.inputs, self.table[self.pairs :], *tiles, self.count, rows
            target = self.products[index * rows :], len(weights) * rows
            grid = plan.blocks, self.most
            matmul(*operands, *target, *plan.schedule, grid=grid, block=32 * plan.warps, shared=plan.shared)


@ops.mix_experts.implement(**GATE, when=lambda call: mixes(call.x, call.experts), tolerance=TOLERANCE)
def in_groups(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    scores: Tensor,
    residual: Tensor | None,
    out: Tensor,
    shared: Tensor | None = None,
    logits: Tensor | None = None,
) -> None:
    """`moe` also has it add what a `shared` expert gave, under the gate in the last column of any `logits`."""
    if not ids.size:
        out.fill_bytes() if residual is None else out.copy_from(residual)
        return
    device, (tokens, width), inner, top_k = x.device, x.shape, experts.inner, ids.shape[1]
    groups = _Groups(ids, experts)
    pairs, table, staged, products = groups.pairs, groups.table, groups.staged, groups.products
    rows = residual, out, experts.gate_bias, experts.up_bias, experts.down_bias
    vectors = in_vectors(x, experts.norm) and inner % 4 == 0 and all(each is None or each.aligned for each in rows)
    constants = {"TOKENS": groups.size, "VECTORS": vectors, "ACTIVATION": experts.activation_number}
    group, stage, gate, combine = (variant(each, device, **constants) for each in _PASSES)
    token_scales, pair_scales = device.empty(tokens, name="token scales"), device.empty(pairs, name="pair scales")

    threads = block_for(max(pairs, experts.count))
    group(ids, pairs, experts.count, table, groups.most, grid=1, block=threads, shared=experts.count * _TALLY_BYTES)
    threads = block_for(8 * ceil_div(width, SLAB))
    stage(x, width, *rms_arguments(experts.norm), table, top_k, staged, token_scales, grid=tokens, block=threads)
    groups.multiply((experts.gate, experts.up))

    threads = block_for(8 * ceil_div(inner, SLAB))
    biases = experts.gate_bias, experts.up_bias
    gate(products, inner, token_scales, *biases, ids, table, top_k, staged, pair_scales, grid=pairs, block=threads)
    groups.multiply((experts.down,))

    routed = products, width, pair_scales, experts.down_bias, ids, scores, table, top_k
    gates = (None, 0) if logits is None else (logits.reshape(-1)[experts.count :], logits.shape[1])
    combine(*routed, shared, *gates, residual, out, grid=(tokens, ceil_div(width, 4 * 128)), block=128)
