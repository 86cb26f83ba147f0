"""`encoder_attention` on tensor cores: one launch for BERT's, and two where there is rope or a mask."""

from pathlib import Path
from typing import NamedTuple

from gpucore import Device, Kernel, Tensor, dtypes, ops
from gpucore.ops import rms_arguments
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div, shared_bytes, variant

_TURNED_AT_ONCE = 768  # elements of a token's heads that a warp takes, as in turn.cu

_kernel, _turn, _flash = (
    Kernel.from_file(Path(__file__).with_name(f"{name}.cu"), overlap=True) for name in ("attention", "turn", "flash")
)


def _head_size(call: ops.Call) -> int:
    return int(call.qkv.shape[1] // (call.heads + 2 * (call.kv_heads or call.heads)))


def _aligned(call: ops.Call) -> bool:
    return all(tensor.aligned for tensor in (call.qkv, call.out) if tensor is not None) and not call.spans.address % 8


def _serves(call: ops.Call) -> bool:
    return call.qkv.dtype is dtypes.float16 and _head_size(call) in (32, 64, 96, 128) and _aligned(call)


@ops.encoder_attention.implement(**GATE, when=_serves, tolerance=FLOAT16_ARITHMETIC)
def by_warps(qkv: Tensor, spans: Tensor, heads: int, bias: Tensor | None, out: Tensor) -> None:
    tokens, width = out.shape
    kernel = _kernel.specialize(HEAD=width // heads, BIASED=bias is not None)
    reach = 0 if bias is None else bias.shape[1] // 2
    kernel(qkv, spans, bias, reach, out, tokens, heads, grid=ceil_div(tokens, 64) * heads, block=128)


class FlashPlan(NamedTuple):
    warps: int
    blocks: int  # that share a multiprocessor
    keys: int  # in a step
    stages: int
    turns: bool = False  # whether the loop is flash_turns.cuh's


# The fastest of those that were timed on an H100, over texts of 64 to 8,192 tokens.
_ON_HOPPER = {64: FlashPlan(4, 3, 128, 2), 128: FlashPlan(8, 1, 128, 3, turns=True), 256: FlashPlan(8, 1, 64, 2)}


def plan_flash(device: Device, room: int) -> FlashPlan:
    """For heads that take `room` elements in shared memory."""
    if device.supports("cuda.wgmma"):
        return _ON_HOPPER[room]
    stages = 2 if 2 * _stage_bytes(64, room) <= shared_bytes(device) else 1
    keys = 64 if _stage_bytes(64, room) <= shared_bytes(device) else 32
    return FlashPlan(4, 2, 64, stages) if room == 64 else FlashPlan(8, 1, keys, stages)


def _stage_bytes(keys: int, room: int) -> int:
    """Keys and values, as float16."""
    return 2 * keys * room * 2


def _takes_flash(call: ops.Call) -> bool:
    """BERT's calls in float32 are left to the portable kernel, which is exact."""
    size, extended = _head_size(call), any(uses(call) for uses in ops.encoder_attention.extensions.values())
    return extended and call.bias is None and size in (*range(32, 129, 16), 256) and _aligned(call)


@ops.encoder_attention.implement(
    **GATE, when=_takes_flash, tolerance=FLOAT16_ARITHMETIC, supports=ops.encoder_attention.extensions
)
def turn_then_flash(
    qkv: Tensor,
    spans: Tensor,
    heads: int,
    bias: None,
    *,
    kv_heads: int | None,
    scale: float | None,
    causal: bool,
    window: int,
    rope: ops.Rope | None,
    q_norm: ops.Norm | None,
    k_norm: ops.Norm | None,
    out: Tensor,
) -> None:
    device, tokens, kv_heads, size = out.device, len(out), kv_heads or heads, out.shape[1] // heads
    if not tokens:
        return
    room = max(1 << (size - 1).bit_length(), 64)
    constants = {"T": qkv.dtype, "SIZE": size, "ASYNC": device.supports("async_copy")}
    turned = device.empty((heads + 2 * kv_heads, tokens, size), dtypes.float16, "turned heads")
    turn = _turn.specialize(
        **constants, TURNED=len(rope.frequencies) if rope else 0, INTERLEAVED=bool(rope and rope.interleaved)
    )
    rotation = (rope.frequencies, rope.magnitude) if rope else (None, 1.0)
    norms, scale = rms_arguments(q_norm) + rms_arguments(k_norm), size**-0.5 if scale is None else scale
    grid = ceil_div(tokens, 8), ceil_div(len(turned), _TURNED_AT_ONCE // room)
    turn(qkv, spans, tokens, heads, kv_heads, scale, *rotation, *norms, turned, grid=grid, block=8 * 32)

    before = min(window or tokens, tokens)
    after = 1 if causal else before
    plan = plan_flash(device, room)
    constants |= {name.upper(): value for name, value in plan._asdict().items()}
    flash = variant(_flash, device, **constants, TURNED=0, INTERLEAVED=False, WGMMA=device.supports("cuda.wgmma"))
    flash(
        *(turned, spans, tokens, heads, kv_heads, before, after, out),
        grid=ceil_div(tokens, 16 * plan.warps) * heads,
        block=32 * plan.warps,
        shared=plan.stages * _stage_bytes(plan.keys, room),
    )
