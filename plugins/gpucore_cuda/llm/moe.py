"""`moe`: three launches for a few tokens, each through its own experts. More tokens are grouped by expert."""

import attrs

from gpucore import Tensor, dtypes, ops
from gpucore.ops import ACTIVATIONS, Experts, Norm, Router, SharedExpert, rms_arguments
from gpucore_cuda.llm.expert_plans import Expert, Matrix, Plan, plan_slots
from gpucore_cuda.llm.layout import SLAB, STRIP, format_constants
from gpucore_cuda.llm.linear import tiled
from gpucore_cuda.llm.mix_experts import TOLERANCE, in_groups, mixes
from gpucore_cuda.llm.route import choose, per_lane, router_logits, routes, scoring_arguments
from gpucore_cuda.llm.support import (
    GATE,
    block_for,
    ceil_div,
    copy_method,
    kernel,
    variant,
    warps_over_half,
)

_up, _down, _join = kernel("experts_up.cu"), kernel("experts_down.cu"), kernel("experts_join.cu")

_FEW_TOKENS = 8


def _serves(call: ops.Call) -> bool:
    x, shared = call.x, call.shared
    before, after = [call.router.norm, call.experts.norm], [call.routed_norm, call.branch_norm]
    if shared:
        before, after = [*before, shared.up.norm], [*after, shared.down.branch_norm]
    vectors = call.out, shared and shared.gate, *(norm and norm.weight for norm in before + after)
    return (
        routes(x, call.router)
        and mixes(x, call.experts)
        and (not shared or tiled(x, shared.up.weights + shared.down.weights))
        and all(before)
        and all(each is None or each.aligned for each in vectors)
        and not (shared and shared.gate is not None and (any(after) or call.scale is not None))
    )


@ops.moe.implement(**GATE, when=_serves, tolerance=TOLERANCE)
def fused(
    x: Tensor,
    router: Router,
    experts: Experts,
    shared: SharedExpert | None,
    routed_norm: Norm | None,
    branch_norm: Norm | None,
    scale: Tensor | None,
    out: Tensor,
) -> None:
    device, (tokens, width) = x.device, x.shape
    shared_norm = shared.down.branch_norm if shared else None
    # With any of these, the branches stay apart until `experts_join`.
    normed = any(each is not None for each in (routed_norm, shared_norm, branch_norm, scale))
    routed, residual = (device.empty(x.shape, name="routed branch"), None) if normed else (out, x)
    logits = router_logits(x, router, shared)
    if plans := _plan_slots(x, router, experts, shared):
        apart = device.empty(x.shape, name="shared branch") if shared and normed else None
        hidden = _multiply_up(x, logits, router, experts, shared, plans[0])
        _multiply_down(hidden, logits, router, experts, shared, plans[1], residual, routed, apart)
    else:
        ids, scores = device.empty((tokens, router.top_k), dtypes.int32), device.empty((tokens, router.top_k))
        choose(logits, router, ids, scores)
        apart = attrs.evolve(shared.down, branch_norm=None)(shared.up(x)) if shared else None
        gates = logits if shared and shared.gate is not None else None
        in_groups(x, experts, ids, scores, residual, routed, None if normed else apart, gates)
    if normed:
        threads = block_for(width // 4)
        branches = routed, *rms_arguments(routed_norm), apart, *rms_arguments(shared_norm)
        join = variant(_join, device, CHUNKS=ceil_div(width // 4, threads))
        join(*branches, *rms_arguments(branch_norm), x, scale, out, width, grid=tokens, block=threads)


def _plan_slots(x: Tensor, router: Router, experts: Experts, shared: SharedExpert | None) -> tuple[Plan, Plan] | None:
    """None if the tokens are to be grouped. With many pairs an expert, slots would read its weights again and again."""
    tokens, top_k = len(x), router.top_k
    gated = [(experts.gate, experts.up), *([shared.up.weights] if shared else [])]
    if tokens > min(_FEW_TOKENS, max(1, experts.count // (2 * top_k))):
        return None
    if experts.inner % STRIP or any(gate.dtype is not up.dtype or gate.shape[0] % STRIP for gate, up in gated):
        return None
    routed = Expert(Matrix.of(experts.up, experts.count), Matrix.of(experts.down, experts.count))
    other = Expert(Matrix.of(shared.up.weights[0]), Matrix.of(shared.down.weights[0])) if shared else None
    return plan_slots(x.device, tokens, top_k, routed, other)


def _constants(router: Router, routed: ops.Weight, shared: ops.Weight | None) -> dict[str, object]:
    """Those of slots.cuh."""
    formats = format_constants(FORMAT0=routed.dtype, FORMAT1=(shared or routed).dtype)
    return formats | {"COPY": copy_method(router.weight.device), "PER_LANE": per_lane(router)}


def _multiply_up(
    x: Tensor, logits: Tensor, router: Router, experts: Experts, shared: SharedExpert | None, plan: Plan
) -> Tensor:
    tokens, width = x.shape
    choice = logits, logits.shape[1], experts.count, router.top_k
    routed = *rms_arguments(experts.norm), experts.gate.parts[0], experts.up.parts[0], experts.inner
    gating = experts.activation_number, experts.gate_bias, experts.up_bias
    slabs = router.top_k * ceil_div(experts.inner, SLAB)
    gate, others = None, tuple[object, ...]((None, 0.0, None, None, 0, 0))
    if shared:
        gate, up = shared.up.weights
        activation = ACTIVATIONS.index(str(shared.up.activation).upper())
        others = *rms_arguments(shared.up.norm), gate.parts[0], up.parts[0], gate.shape[0], activation
        slabs += ceil_div(gate.shape[0], SLAB)
    hidden = x.device.empty((tokens, slabs * SLAB), name="experts' hidden values")
    down = experts.down.parts[0], Matrix.of(experts.down, experts.count).nbytes
    multiply = variant(_up, x.device, **_constants(router, experts.gate, gate))
    arguments = x, width, *choice, *routed, *gating, *others, hidden, *down, *plan.schedule
    warps = warps_over_half(multiply, x.device, plan.warps)
    multiply(*arguments, grid=(plan.blocks, tokens), block=32 * warps, shared=plan.shared)
    return hidden


def _multiply_down(
    hidden: Tensor,
    logits: Tensor,
    router: Router,
    experts: Experts,
    shared: SharedExpert | None,
    plan: Plan,
    residual: Tensor | None,
    out: Tensor,
    shared_out: Tensor | None,
) -> None:
    (tokens, width), down = out.shape, shared.down.weights[0] if shared else None
    choice = logits, logits.shape[1], experts.count, router.top_k, *scoring_arguments(router)
    routed = experts.down.parts[0], experts.inner, experts.down_bias
    others = (down.parts[0], down.shape[1]) if down else (None, 0)
    multiply = variant(_down, out.device, **_constants(router, experts.down, down))
    arguments = hidden, width, *choice, *routed, *others, residual, out, shared_out, *plan.schedule
    multiply(*arguments, grid=(plan.blocks, tokens), block=32 * plan.warps, shared=plan.shared)
