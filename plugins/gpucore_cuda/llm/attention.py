"""`attention` on tensor cores: split over the cache for single tokens, and flash attention for prompts."""

from typing import Any

from gpucore import Tensor, dtypes, ops
from gpucore.ops import PAGE, Batch, KVCache, Norm, Rope
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div, kernel, rms_arguments, shared_bytes, variant

_SIZES = (64, 128, 256)
_CHUNK, _TEAM = 16, 8  # as in attend_token.cu
_SLICE, _FEW_BLOCKS = 64, 8  # fewer blocks than that each take a slice of the values
_MAX_SPLITS = 64  # one block merges them all

_attend_token = kernel("attend_token.cu")
_place, _attend_prompt = (kernel("attend_prompt.cu", name) for name in ("place", "attend_prompt"))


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
    heads = (
        *(qkv, cache.keys, cache.values, pages, kv_heads, batch.positions, batch.tables, batch.tables.shape[1]),
        *(rope.frequencies, rope.magnitude, scale, *rms_arguments(q_norm), *rms_arguments(k_norm)),
    )
    if out.size:
        (_tokens if batch.starts is None else _prompts)(heads, shape, cache, batch, window, out)


def _tokens(
    heads: tuple[Any, ...], shape: dict[str, int], cache: KVCache, batch: Batch, window: int, out: Tensor
) -> None:
    device, size, team = out.device, shape["SIZE"], min(shape["GROUP"], _TEAM)
    teams = cache.keys.shape[1] * ceil_div(shape["GROUP"], team)
    width = _SLICE if len(out) * teams * size // _SLICE < _FEW_BLOCKS else size
    teams *= size // width
    # A block leaves room for the product before it and for the one after.
    warp_bytes = _CHUNK * (size + width) * 2
    warps = min(8 if width <= 128 else 6, (shared_bytes(device) - 4096) // warp_bytes)
    longest = min(batch.tables.shape[1] * PAGE, window + _CHUNK if window else 1 << 31)
    # Sequences of uneven length share the card better in smaller pieces.
    blocks = device.info.units * (1 if len(out) == 1 else 2)
    splits = max(1, min(blocks // (teams * len(out)), ceil_div(longest, warps * _CHUNK), _MAX_SPLITS))
    scratch = device.empty(len(out) * teams * (splits * team * (width + 4) + 4), name="attention splits")
    rehearse = len(out) == 1 and device.supports("cuda.dependent_launch")
    method = {"ASYNC": device.supports("async_copy"), "REHEARSE": rehearse}
    variant(_attend_token, device, **shape, **method, SLICE=width, WARPS=warps)(
        *(*heads, window, out, scratch),
        grid=(teams, splits, len(out)),
        shared=warps * warp_bytes,
        block=32 * warps,
    )


def _prompts(
    heads: tuple[Any, ...], shape: dict[str, int], cache: KVCache, batch: Batch, window: int, out: Tensor
) -> None:
    device, sequences, page_bytes = out.device, len(batch.tables), 2 * PAGE * shape["SIZE"] * 2
    warps = 12 if shape["SIZE"] <= 128 else 8  # as many as have registers enough
    stages = 2 if 2 * page_bytes <= shared_bytes(device) else 1
    method = {"ASYNC": device.supports("async_copy"), "WGMMA": device.supports("cuda.wgmma")}
    constants = shape | method | {"WARPS": warps, "STAGES": stages}
    queries = device.empty(out.shape, dtypes.float16, "queries")
    variant(_place, device, **constants)(*heads, batch.starts, sequences, queries, out, grid=len(out), block=256)
    variant(_attend_prompt, device, **constants)(
        *(queries, cache.keys, cache.values, len(cache.keys), batch.positions, len(out)),
        *(batch.tables, batch.tables.shape[1], batch.starts, sequences, window, out),
        grid=(cache.keys.shape[1], len(out) * shape["GROUP"] // (16 * warps) + sequences),
        block=32 * warps,
        shared=stages * page_bytes,
    )
