"""`attention` on tensor cores: flash-decoding for decode, and flash attention for prefill."""

from typing import Any, NamedTuple

from gpucore import Tensor, dtypes, ops
from gpucore.ops import PAGE, Batch, KVCache, Norm, Rope
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div, kernel, rms_arguments, shared_bytes, variant

_SIZES = (64, 128, 256)  # of a head
_CHUNK, _TEAM = 16, 8  # as in attend_decode.cu
_SLICE, _FEW_BLOCKS = 64, 8  # fewer blocks than that each take a slice of the values
_MAX_SPLITS = 64  # one block merges them all

_attend_decode = kernel("attend_decode.cu")
_place, _attend_prefill = (kernel("attend_prefill.cu", name) for name in ("place", "attend_prefill"))


class _Heads(NamedTuple):
    """The first arguments of the kernels that norm the heads, apply rope and write the cache."""

    qkv: Tensor
    keys: Tensor
    values: Tensor
    cache_pages: int
    kv_heads: int
    positions: Tensor
    tables: Tensor
    table_width: int
    frequencies: Tensor
    magnitude: float
    scale: float
    q_norm: Tensor | None
    q_epsilon: float
    k_norm: Tensor | None
    k_epsilon: float


def _serves(call: ops.Call) -> bool:
    tensors = call.cache.keys, call.cache.values, call.out
    return call.cache.keys.shape[3] in _SIZES and all(tensor is None or tensor.aligned for tensor in tensors)


@ops.attention.implement(**GATE, when=_serves, tolerance=FLOAT16_ARITHMETIC)
def on_tensor_cores(
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    rope: Rope,
    *,
    scale: float,
    window: int,
    q_norm: Norm | None,
    k_norm: Norm | None,
    out: Tensor,
) -> None:
    pages, kv_heads, _, size = cache.keys.shape
    shape = {"SIZE": size, "GROUP": out.shape[1] // (kv_heads * size), "INTERLEAVED": rope.interleaved}
    paged = cache.keys, cache.values, pages, kv_heads, batch.positions, batch.tables, batch.tables.shape[1]
    heads = _Heads(qkv, *paged, rope.frequencies, rope.magnitude, scale, *rms_arguments(q_norm), *rms_arguments(k_norm))
    if not out.size:
        return
    if batch.starts is None:
        _decode(heads, shape, window, out)
    else:
        _prefill(heads, shape, batch.starts, window, out)


def _decode(heads: _Heads, shape: dict[str, Any], window: int, out: Tensor) -> None:
    device, sequences, size = out.device, len(out), shape["SIZE"]
    team = min(shape["GROUP"], _TEAM)  # the query heads of a GQA group that share a block
    teams = heads.kv_heads * ceil_div(shape["GROUP"], team)
    width = _SLICE if sequences * teams * size // _SLICE < _FEW_BLOCKS else size
    teams *= size // width
    # A block leaves room for the product before it and for the one after.
    warp_bytes = _CHUNK * (size + width) * 2
    warps = min(8 if width <= 128 else 6, (shared_bytes(device) - 4096) // warp_bytes)
    longest = min(heads.table_width * PAGE, window + _CHUNK if window else 1 << 31)
    # Sequences of uneven length share the card better in smaller pieces.
    blocks = device.info.units * (1 if sequences == 1 else 2)
    splits = max(1, min(blocks // (teams * sequences), ceil_div(longest, warps * _CHUNK), _MAX_SPLITS))
    scratch = device.empty(sequences * teams * (splits * team * (width + 4) + 4), name="attention splits")
    dry_run = sequences == 1 and device.supports("cuda.dependent_launch")
    method = {"ASYNC": device.supports("async_copy"), "DRY_RUN": dry_run}
    attend = variant(_attend_decode, device, **shape, **method, SLICE=width, WARPS=warps)
    attend(*heads, window, out, scratch, grid=(teams, splits, sequences), block=32 * warps, shared=warps * warp_bytes)


def _prefill(heads: _Heads, shape: dict[str, Any], starts: Tensor, window: int, out: Tensor) -> None:
    device, tokens, sequences = out.device, len(out), len(heads.tables)
    page_bytes = 2 * PAGE * shape["SIZE"] * 2  # keys and values, as float16
    warps = 12 if shape["SIZE"] <= 128 else 8  # as many as have registers enough
    stages = 2 if 2 * page_bytes <= shared_bytes(device) else 1
    method = {"ASYNC": device.supports("async_copy"), "WGMMA": device.supports("cuda.wgmma")}
    constants = shape | method | {"WARPS": warps, "STAGES": stages}
    queries = device.empty(out.shape, dtypes.float16, "queries")
    variant(_place, device, **constants)(*heads, starts, sequences, queries, out, grid=tokens, block=256)

    cache = heads.keys, heads.values, heads.cache_pages
    batch = heads.positions, tokens, heads.tables, heads.table_width, starts, sequences
    tiles = tokens * shape["GROUP"] // (16 * warps) + sequences  # each sequence may end in a partial one
    attend = variant(_attend_prefill, device, **constants)
    attend(
        queries, *cache, *batch, window, out, grid=(heads.kv_heads, tiles), block=32 * warps, shared=stages * page_bytes
    )
