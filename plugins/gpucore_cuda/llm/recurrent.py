"""The ops with recurrent state: one launch for a step, and the delta net's prompts in chunks on tensor cores."""

from gpucore import Device, Tensor, dtypes, ops
from gpucore.ops import Batch, DeltaHeads, DeltaNet, Sequences, Slots
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div, kernel, shared_bytes, variant

_SIZE = 128  # of the delta net's keys and values
_MOST_TAPS, _MOST_HEADS, _MOST_GROUP = 4, 128, 8  # what registers, a block and a cluster hold
_MOST_SEQUENCES = 1 << 14  # and what a grid does
_FEW_TOKENS = 8  # of a sequence, on average. Chunks take as long as so many steps.
_ROUND = 4  # the tokens that a step takes at once
_CHUNK, _STAGE_BYTES = 64, 57856  # as in delta_chunks.cu
_KEY_ROW_BYTES, _HEAD_ROW_BYTES = 512, 520
_CHUNKED = 3 * FLOAT16_ARITHMETIC  # as a tolerance: a result has come through three products in a row

_short_conv = kernel("short_conv.cu")
_step, _save_histories = (kernel("delta_step.cu", name) for name in ("delta_step", "save_histories"))
_prepare, _scan, _finish = (kernel("delta_chunks.cu", f"{name}_chunks") for name in ("prepare", "scan", "finish"))


def _aligned(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.aligned for tensor in tensors)


def _serves_short_conv(call: ops.Call) -> bool:
    length, channels = call.taps.shape
    in_vectors = channels % 4 == 0 and _aligned(call.x, call.taps, call.history, call.bias, call.out)
    return call.batch.starts is None and length <= _MOST_TAPS and in_vectors


@ops.short_conv.implement(**GATE, when=_serves_short_conv)
def next_tokens(
    x: Tensor, taps: Tensor, history: Tensor, batch: Batch, slots: Slots, bias: Tensor | None, out: Tensor
) -> None:
    (length, channels), sequences = taps.shape, Sequences.of(batch, slots, len(history))
    step = variant(_short_conv, x.device, TAPS=length)
    step(x, taps, bias, channels, history, *sequences, out, grid=(len(x), ceil_div(channels, 4 * 64)), block=64)


def _serves_delta_net(call: ops.Call) -> bool:
    net, sizes = call.net, DeltaHeads.of(call.net, call.memory)
    fits = len(net.taps) <= _MOST_TAPS and sizes.heads <= min(_MOST_HEADS, _MOST_GROUP * sizes.key_heads)
    in_vectors = sizes.inputs % 4 == 0 and _aligned(
        call.x, net.taps, net.norm.weight, call.history, call.memory, call.out
    )
    in_grid = 0 < len(call.batch.tables) <= _MOST_SEQUENCES and len(call.x) <= _CHUNK * _MOST_SEQUENCES
    return sizes.key_size == sizes.value_size == _SIZE and fits and in_vectors and in_grid


def _few_tokens(call: ops.Call) -> bool:
    return len(call.x) <= _FEW_TOKENS * len(call.batch.tables)


def _plan_steps(device: Device, sizes: DeltaHeads, batch: Batch) -> dict[str, int]:
    """The constants of delta_step.cu."""
    clustered, group = device.supports("cuda.clusters"), sizes.heads // sizes.key_heads
    at_once = 1 if batch.starts is None else _ROUND
    # A head is split while multiprocessors would be idle. Whole rows stream faster, so a large batch keeps them.
    busy = sizes.heads * ceil_div(len(batch.positions), at_once)
    fitting = [count for count in (2, 4) if count * group <= _MOST_GROUP and count * busy <= device.info.units]
    return {"CLUSTERED": clustered, "SPLITS": max(fitting, default=1) if clustered else 1, "ROUND": at_once}


@ops.delta_net.implement(**GATE, when=lambda call: _serves_delta_net(call) and _few_tokens(call))
def in_steps(
    x: Tensor, net: DeltaNet, history: Tensor, memory: Tensor, batch: Batch, slots: Slots, out: Tensor
) -> None:
    device, sizes, sequences = x.device, DeltaHeads.of(net, memory), Sequences.of(batch, slots, len(memory))
    plan = _plan_steps(device, sizes, batch)
    constants = sizes.constants(net.tiled) | {"TAPS": len(net.taps)} | plan
    weights = net.taps, net.rate, net.alpha_bias, net.norm.weight, net.norm.epsilon
    grid, block = (sizes.heads * plan["SPLITS"], sequences.sequences), 128 if plan["SPLITS"] == 4 else 256
    variant(_step, device, **constants)(x, *weights, history, memory, *sequences, out, grid=grid, block=block)
    if not plan["CLUSTERED"]:
        save = variant(_save_histories, device, **constants)
        save(x, history, *sequences, grid=(sizes.channels // _SIZE, sequences.sequences), block=32)


@ops.delta_net.implement(
    **GATE, when=lambda call: _serves_delta_net(call) and not _few_tokens(call), tolerance=_CHUNKED
)
def in_chunks(
    x: Tensor, net: DeltaNet, history: Tensor, memory: Tensor, batch: Batch, slots: Slots, out: Tensor
) -> None:
    device, sizes, sequences = x.device, DeltaHeads.of(net, memory), Sequences.of(batch, slots, len(memory))
    tokens, count = len(x), sequences.sequences
    scanners = _scanners(device, sizes)
    stages = min(shared_bytes(device) // _STAGE_BYTES, 2)
    constants = sizes.constants(net.tiled) | {"TAPS": len(net.taps), "STAGES": stages, "SCANNERS": scanners}
    prepare, scan, finish = (variant(each, device, **constants) for each in (_prepare, _scan, _finish))
    row_bytes = sizes.key_heads * _KEY_ROW_BYTES + sizes.heads * _HEAD_ROW_BYTES
    rows = device.empty((tokens, row_bytes), dtypes.uint8, "delta net chunks")

    chunks = sizes.key_heads, tokens // _CHUNK + 2 * count
    prepare(x, net.taps, net.rate, net.alpha_bias, history, *sequences, rows, grid=chunks, block=128)
    warps = scanners + _CHUNK // 32
    blocks = sizes.heads * _SIZE // (16 * scanners) + ceil_div(sizes.channels, warps * _SIZE)
    scan(x, history, memory, *sequences, rows, grid=(blocks, count), block=32 * warps, shared=stages * _STAGE_BYTES)
    finish(
        x, net.norm.weight, net.norm.epsilon, *sequences, rows, out, grid=tokens, block=32 * ceil_div(sizes.heads, 4)
    )


def _scanners(device: Device, sizes: DeltaHeads) -> int:
    """The warps of a block that scan. Each reads the whole chunk from shared memory, so fewer are faster."""
    return 2 if 4 * sizes.heads <= device.info.units else 4
