"""`route` and `mix_experts` on the portable kernels. Their products are those of `linear`."""

from collections.abc import Iterator

from gpucore.core import dtypes
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.implementation import Call
from gpucore.ops.dispatch.launching import BLOCK, across, block_size, portable_kernel
from gpucore.ops.transformer.epilogue import Epilogue
from gpucore.ops.transformer.linear import Projection
from gpucore.ops.transformer.linear_portable import Groups, Matrices, as_stored, is_tile, multiply, tokens_at_once
from gpucore.ops.transformer.mix_experts import Experts, mix_experts
from gpucore.ops.transformer.norm import Norm
from gpucore.ops.transformer.norm import norm as normalize
from gpucore.ops.transformer.pieces import are_stored, pieces_of
from gpucore.ops.transformer.prepare import PLAIN, Weight
from gpucore.ops.transformer.route import Router, route

_MAX_EXPERTS = 4096  # as in mix_experts.cu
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
    block = block_size(x.device, _choose, most=min(32 * -(-experts // 32), BLOCK))
    _choose(logits, experts, router.top_k, *scoring, *out, grid=len(x), block=block)


def _serves(call: Call) -> bool:
    """Each piece of a stack must have whole experts."""
    count, weights = call.experts.count, call.experts.weights
    if count > _MAX_EXPERTS or not are_stored(*weights):
        return False
    return not any(first and first % (each.shape[0] // count) for each in weights for first, _ in pieces_of(each))


@mix_experts.portable(when=_serves)
def by_groups(x: Tensor, experts: Experts, ids: Tensor, scores: Tensor, residual: Tensor | None, out: Tensor) -> None:
    if not out.size:
        return
    (tokens, width), pairs = x.shape, ids.size
    results, slots = x.device.empty((pairs, width), name="experts' results"), None
    if pairs and (size := tokens_at_once(x.device, pairs // min(experts.count, pairs))) > 1:
        slots = _multiply_sorted(x, experts, ids, size, results)
    elif pairs:  # few pairs share an expert, so sorting them would only add launches
        each_alone = Groups(1, ids, top_k=ids.shape[1])
        _multiply(x, experts, experts.norm, each_alone, results)
    combine = across(_combine, x.device, tokens, width)
    combine(results, ids, experts.count, slots, scores, ids.shape[1], width, residual, out)


def _multiply_sorted(x: Tensor, experts: Experts, ids: Tensor, size: int, results: Tensor) -> Tensor:
    """In groups of up to `size` pairs that share an expert. Gives each pair's row of `results`."""
    device, pairs, norm = x.device, ids.size, experts.norm
    slots = device.empty(pairs, dtypes.int32)
    table = device.empty((min(experts.count + pairs // size, pairs), 3), dtypes.int32)
    _group(ids, pairs, experts.count, size, slots, table, len(table), grid=1)
    if norm and is_tile(size):
        x, norm = normalize(x, norm), None
    _spread(x, slots, ids.shape[1], x.shape[1], results, grid=pairs)
    _multiply(results, experts, norm, Groups(size, table), results)
    return slots


def _multiply(x: Tensor, experts: Experts, norm: Norm | None, groups: Groups, results: Tensor) -> None:
    inner = x.device.empty((len(results), experts.inner), name="experts' inner values")
    for piece, matrices in _stacks(experts.weights[:2], experts.count, groups):
        gating = Epilogue(_biases(experts.gate_bias, piece), experts.activation_number, gated=True)
        piece = piece._replace(up_bias=_biases(experts.up_bias, piece))
        multiply(x, matrices, norm, gating, inner, experts.inner, piece)
    own_rows = groups._replace(top_k=min(groups.top_k, 1))
    for piece, matrices in _stacks((experts.down,), experts.count, own_rows):
        multiply(inner, matrices, None, Epilogue(_biases(experts.down_bias, piece)), results, results.shape[1], piece)


def _stacks(weights: tuple[Weight, ...], count: int, groups: Groups) -> Iterator[tuple[Groups, Matrices]]:
    """A launch for each piece of these stacks, which skips the groups of the experts in other pieces."""
    rows = weights[0].shape[0] // count or 1
    for first, some in pieces_of(*weights):
        experts = some[0].shape[0] // rows or count
        yield groups._replace(first_expert=first // rows, experts=experts), Matrices.of(some, experts)


def _biases(bias: Tensor | None, piece: Groups) -> Tensor | None:
    return None if bias is None else bias[piece.first_expert :]
