"""`attention` on tensor cores: flash-decoding for decode, and flash attention for prefill."""

from typing import Any, NamedTuple

from gpucore import Tensor, dtypes, ops
from gpucore.ops import PAGE, AttentionExtras, Batch, KVCache, Norm, Rope, Temperature, rms_arguments
from gpucore_cuda.llm.attention_plans import DecodePlan, Work, decode_plan, draft_plan, prefill_plan, record_floats
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div, kernel, variant

_SIZES = (64, 80, 96, 112, 128, 256, 512)  # of a head
_PLACED_AT_ONCE = 24  # heads, by a block of `place`

_attend_decode, _attend_prefill = kernel("attend_decode.cu"), kernel("attend_prefill.cu")
_place, _join = (kernel("place.cu", name) for name in ("place", "join"))


class _Heads(NamedTuple):
    """The first arguments of the kernels that norm the heads, apply rope and write the cache."""

    qkv: Tensor
    new_keys: Tensor | None  # the cache, if it is written
    new_values: Tensor | None
    new_scales: Tensor | None
    cache_pages: int
    kv_heads: int
    positions: Tensor
    tables: Tensor
    table_width: int
    frequencies: Tensor | None
    magnitude: float
    scale: float
    growth: float
    period: int
    q_norm: Tensor | None
    q_epsilon: float
    k_norm: Tensor | None
    k_epsilon: float
    v_epsilon: float


def _tensors(cache: KVCache) -> tuple[Tensor, Tensor, Tensor | None]:
    return cache.keys, cache.values, cache.scales


def _serves(call: ops.Call) -> bool:
    tensors = *_tensors(call.cache), call.out, call.qkv if call.extras and call.extras.gated else None
    return call.cache.keys.shape[3] in _SIZES and all(tensor is None or tensor.aligned for tensor in tensors)


@ops.attention.implement(
    **GATE, when=_serves, supports=["partial_rope", "extras", "int8_cache"], tolerance=FLOAT16_ARITHMETIC
)
def on_tensor_cores(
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
    if not out.size:
        return
    extras = extras or AttentionExtras()
    pages, kv_heads, _, size = cache.keys.shape
    sequences, table_width = batch.tables.shape
    group, int8 = out.shape[1] // (kv_heads * size), cache.scales is not None
    work = Work(len(out), sequences, kv_heads, group, size, table_width * PAGE, window, int8)

    written = (None, None, None) if extras.parts == "q" else _tensors(cache)
    paged = pages, kv_heads, batch.positions, batch.tables, table_width
    rotation = (rope.frequencies, rope.magnitude) if rope else (None, 1.0)
    temperature = extras.temperature or Temperature(0.0, 1)
    scaling = scale, temperature.growth, temperature.period
    norms = *rms_arguments(q_norm), *rms_arguments(k_norm), extras.v_norm_epsilon or 0.0
    heads = _Heads._make((qkv, *written, *paged, *rotation, *scaling, *norms))
    constants = _constants(work, rope, extras)
    if batch.starts is None:
        _decode(decode_plan(work, out.device), work, heads, constants, cache, None, extras.sinks, out)
    elif plan := draft_plan(work, out.device):
        _decode(plan, work, heads, constants, cache, batch.starts, extras.sinks, out)
    else:
        _prefill(work, heads, constants, cache, batch.starts, extras.sinks, out)


def _constants(work: Work, rope: Rope | None, extras: AttentionExtras) -> dict[str, Any]:
    """Those of heads.cuh and extras.cuh."""
    return {
        "SIZE": work.size,
        "CACHED": "int8_t" if work.int8 else "half",
        "GROUP": work.group,
        "TURNED": len(rope.frequencies) if rope else 0,
        "INTERLEAVED": bool(rope and rope.interleaved),
        "KV_PARTS": len(extras.parts) - 1,
        "GATED": extras.gated,
        "SINKS": extras.sinks is not None,
        "V_NORM": extras.v_norm_epsilon is not None,
        "TEMPERATURE": extras.temperature is not None,
    }


def _decode(
    plan: DecodePlan,
    work: Work,
    heads: _Heads,
    constants: dict[str, Any],
    cache: KVCache,
    starts: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    device, records = out.device, plan.splits * plan.team * plan.tokens * record_floats(plan.width)
    scratch = device.empty(work.sequences * plan.teams * (records + 4), name="attention splits")
    dry_run = work.sequences == 1 and device.supports("cuda.dependent_launch")
    block = {"TOKENS": plan.tokens, "TEAM": plan.team, "SLICE": plan.width, "WARPS": plan.warps}
    attend = variant(_attend_decode, device, **constants, **block, ASYNC=device.supports("async_copy"), DRY_RUN=dry_run)
    attend(
        *(*heads, *_tensors(cache), starts, work.tokens, work.window, sinks, out, scratch),
        grid=(plan.teams, plan.splits, work.sequences),
        block=32 * plan.warps,
        shared=plan.shared,
    )


def _prefill(
    work: Work,
    heads: _Heads,
    constants: dict[str, Any],
    cache: KVCache,
    starts: Tensor,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    device, plan, query_heads = out.device, prefill_plan(work, out.device), work.kv_heads * work.group
    queries = device.empty(out.shape, dtypes.float16, "queries")
    sharing = ceil_div(query_heads + 2 * work.kv_heads, _PLACED_AT_ONCE) if work.tokens < device.info.units else 1
    place = variant(_place, device, **constants)
    place(*heads, starts, work.sequences, queries, out, grid=(work.tokens, sharing), block=256)

    split = plan.splits > 1
    records = work.tokens, query_heads, plan.splits, record_floats(work.size)
    results = device.empty(records, name="attention splits") if split else out
    method = {"ASYNC": device.supports("async_copy"), "WGMMA": device.supports("cuda.wgmma"), "SPLIT": split}
    warps, keys, stages, by_turns, producer = plan.loop
    loop = {"WARPS": warps, "KEYS": keys, "STAGES": stages, "TURNS": by_turns, "PRODUCER": producer}
    stored = *_tensors(cache), heads.cache_pages
    batch = heads.positions, work.tokens, heads.tables, heads.table_width, starts, work.sequences
    variant(_attend_prefill, device, **constants, **method, **loop)(
        *(queries, *stored, *batch, work.window, heads.qkv, sinks, results),
        grid=(work.kv_heads, plan.tiles, plan.splits),
        block=32 * warps + 128 * producer,
        shared=plan.shared,
    )
    if split:
        placed = heads.positions, heads.table_width, starts, work.sequences
        variant(_join, device, **constants)(
            *(results, plan.splits, keys, heads.qkv, *placed, work.window, sinks, out),
            grid=(work.tokens, query_heads),
            block=max(work.room // 4, 32),
        )
