"""`attention` in portable kernels: one places the heads, and another attends."""

from typing import NamedTuple

from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.implementation import Call
from gpucore.ops.dispatch.launching import fitted, in_groups, is_gpu, portable_kernel, ragged, row_group
from gpucore.ops.transformer.attention import AttentionExtras, Batch, Temperature, attention
from gpucore.ops.transformer.kv_cache import KVCache
from gpucore.ops.transformer.norm import Norm, rms_arguments
from gpucore.ops.transformer.rope import Rope

_LARGEST_HEAD = 512  # for the portable kernels
_UNSPLIT_PAGES = 8  # a cache this short is not split between blocks, which would take a second launch to merge

_place, _quantize, _alone, _join, _gate = (
    portable_kernel("transformer/attention.cu", name)
    for name in ("place_heads", "quantize_heads", "attend_alone", "join_splits", "apply_gates")
)
_together = portable_kernel("transformer/attention_blocks.cu")


class _Paged(NamedTuple):
    """The cache and its page tables, as the portable kernels take them."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None
    cache_pages: int
    positions: Tensor
    tables: Tensor
    sequences: int
    table_width: int
    starts: Tensor | None


def _serves(call: Call) -> bool:
    return bool(call.cache.keys.shape[3] <= _LARGEST_HEAD)


def _tolerance(call: Call) -> float:
    """A key may round the other way into float16. So may a value with a norm, whose last bit is worth up to 2e-3."""
    return 4e-3 if call.extras and call.extras.v_norm_epsilon is not None else 1e-3


@attention.portable(when=_serves, supports=["partial_rope", "extras", "int8_cache"], tolerance=_tolerance)
def place_then_attend(
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    rope: Rope | None,
    *,
    scale: float,
    window: int,
    q_norm: Norm | None,
    k_norm: Norm | None,
    extras: AttentionExtras | None,
    out: Tensor,
) -> None:
    device, tokens, pages = qkv.device, len(qkv), batch.tables.shape[1]
    cache_pages, kv_heads, _, size = cache.keys.shape
    heads = out.shape[1] // size
    places = cache_pages, batch.positions, batch.tables, len(batch.tables), pages, batch.starts
    paged = _Paged(cache.keys, cache.values, cache.scales, *places)
    extras = extras or AttentionExtras()
    kv_parts, temperature = len(extras.parts) - 1, extras.temperature or Temperature(0.0, 1)
    row = heads, kv_heads, size, 1 + extras.gated, kv_parts
    rotation = (
        (rope.frequencies, len(rope.frequencies), rope.interleaved, rope.magnitude) if rope else (None, 0, 0, 1.0)
    )
    scaling = scale, temperature.growth, temperature.period
    norms = (
        *rms_arguments(q_norm),
        *rms_arguments(k_norm),
        extras.v_norm_epsilon is not None,
        extras.v_norm_epsilon or 0,
    )
    queries = device.empty(out.shape, name="queries")
    group, placed = row_group(device, size), tokens * (heads + 2 * kv_heads if kv_parts else heads)
    place = in_groups(_place, device, placed, group)
    placing = *places, tokens, *row, *rotation, *scaling, *norms, queries, group
    if cache.scales is None:
        place(qkv, cache.keys, cache.values, None, *placing)
    else:
        fresh = device.empty((tokens, 2 * kv_heads, size), name="keys and values") if kv_parts else None
        place(qkv, None, None, fresh, *placing)
        in_groups(_quantize, device, placed, group)(queries, fresh, *paged, tokens, heads, kv_heads, size, group)
    _attend(queries, paged, window, extras.sinks, out)
    if extras.gated:
        _gate(qkv, qkv.shape[1], out.shape[1], size, out.size, out, threads=out.size)


def _attend(queries: Tensor, paged: _Paged, window: int, sinks: Tensor | None, out: Tensor) -> None:
    device, tokens, pages = out.device, len(out), paged.table_width
    _, kv_heads, _, size = paged.keys.shape
    heads = out.shape[1] // size
    uneven = ragged(size, paged.keys, paged.values)
    if not is_gpu(device):
        shape = tokens, heads, kv_heads, size
        _alone(queries, *paged, *shape, window, sinks, uneven, out, threads=tokens * heads, block=8)
        return
    # Heads share their reading of keys where there are blocks enough, or splits will make more.
    wanted = 4 * device.info.units
    few = pages <= _UNSPLIT_PAGES and tokens * heads < wanted
    together = 1 if few else max(count for count in range(1, 5) if heads // kv_heads % count == 0)
    to_fill = wanted * together // max(tokens * heads, 1)
    splits = 1 if pages <= _UNSPLIT_PAGES else max(min(pages // 2, to_fill), 1)
    parts = device.empty((tokens * heads, splits, size + 2), name="attention splits") if splits > 1 else out
    kernel = _together.specialize(SIZE=size, HEADS=together, RAGGED=uneven, INT8=paged.scales is not None)
    (kernel,), block = fitted(device, kernel, most=128, constant="TILE")
    kernel(queries, *paged, kv_heads, window, sinks, parts, grid=(tokens, heads // together, splits), block=block)
    if splits > 1:
        in_groups(_join, device, out.size)(parts, splits, size, out.size, out)
