"""`route` and `mix_experts` on the portable kernels. Their products are those of `linear`."""

from gpucore.core import dtypes
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.launching import portable_kernel
from gpucore.ops.transformer.epilogue import Epilogue
from gpucore.ops.transformer.linear import Projection
from gpucore.ops.transformer.linear_portable import TILE, Groups, Matrices, as_stored, multiply, tokens_at_once
from gpucore.ops.transformer.mix_experts import Experts, mix_experts
from gpucore.ops.transformer.norm import norm as normalize
from gpucore.ops.transformer.prepare import PLAIN, Weight
from gpucore.ops.transformer.route import Router, route

_MAX_EXPERTS = 4096  # as in mix_experts.cu
_BLOCK = 256
_choose = portable_kernel("transformer/route.cu")
_group, _spread, _combine = (
    portable_kernel("transformer/mix_experts.cu", name) for name in ("group_pairs", "spread_tokens", "combine_experts")
)


@route.portable()
def by_rank(x: Tensor, router: Router, out: tuple[Tensor, Tensor]) -> None:
    if not len(x):
        return
    experts, kind = len(router.weight), router.scoring
    logits = x.device.empty((len(x), experts), name="router logits")
    # Not through dispatch, where a tuned `linear` might round to fewer bits.
    weight = Weight(PLAIN, dtypes.float32, router.weight.shape, (router.weight,))
    as_stored(x, **Projection((weight,), router.norm, router.bias).arguments, residual=None, out=logits)
    scoring = kind == "softmax_of_all", kind == "sigmoid", router.scales
    _choose(logits, experts, router.top_k, *scoring, *out, grid=len(x), block=min(32 * -(-experts // 32), _BLOCK))


@mix_experts.portable(
    when=lambda call: call.experts.count <= _MAX_EXPERTS and all(w.layout == PLAIN for w in call.experts.weights)
)
def by_groups(x: Tensor, experts: Experts, ids: Tensor, scores: Tensor, residual: Tensor | None, out: Tensor) -> None:
    if not out.size:
        return
    device, (tokens, width), pairs, top_k = x.device, x.shape, ids.size, ids.shape[1]
    slots = device.empty(pairs, dtypes.int32)
    wide = device.empty((pairs, width), name="experts' results")  # and before that their inputs
    if pairs:
        used = min(experts.count, pairs)
        size = tokens_at_once(device, pairs // used)
        table = device.empty((min(used + pairs // size, pairs), 3), dtypes.int32)
        _group(ids, pairs, experts.count, size, slots, table, len(table), grid=1, block=_BLOCK)
        norm = experts.norm
        if norm and size == TILE:  # tiles fuse no norm
            x, norm = normalize(x, norm), None
        _spread(x, slots, top_k, width, wide, grid=pairs, block=_BLOCK)

        inner = device.empty((pairs, experts.inner), name="experts' inner values")
        gating = Epilogue(experts.gate_bias, experts.activation_number, gated=True)
        gate_up, down = Matrices.of(experts.weights[:2], experts.count), Matrices.of((experts.down,), experts.count)
        multiply(wide, gate_up, norm, gating, inner, experts.inner, Groups(size, table, experts.up_bias))
        multiply(inner, down, None, Epilogue(experts.down_bias), wide, width, Groups(size, table))
    _combine(wide, slots, scores, tokens, top_k, width, residual, out, threads=out.size)
