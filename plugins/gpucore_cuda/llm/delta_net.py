"""`delta_net`: one launch for a step or a draft, and chunks on tensor cores for prompts."""

from gpucore import Device, Tensor, dtypes, ops
from gpucore.ops import Batch, DeltaHeads, DeltaNet, Sequences, Slots
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div, kernel, shared_bytes, variant

_SIZE = 128  # of keys and values
_MOST_TAPS, _MOST_HEADS = 4, 128  # what a thread's registers hold, and a block of finish_chunks
_CLUSTER, _MOST_SEQUENCES = 8, 1 << 14  # what a cluster holds, and a grid
_FEW_TOKENS = 8  # of a sequence, on average. On an H100, chunks take about as long as a step of so many.
_ROUND = 4  # the tokens of a draft that a step takes at once
_CHUNK, _STAGE_BYTES, _KEY_ROW_BYTES, _HEAD_ROW_BYTES = 64, 57856, 512, 520  # as in delta_chunks.cu

_step, _save_histories = (kernel("delta_step.cu", name) for name in ("delta_step", "save_histories"))
_prepare, _scan, _finish = (kernel("delta_chunks.cu", f"{name}_chunks") for name in ("prepare", "scan", "finish"))


def _serves(call: ops.Call) -> bool:
    net, sizes = call.net, DeltaHeads.of(call.net, call.memory)
    tensors = call.x, net.taps, net.norm.weight, call.history, call.memory, call.out
    in_vectors = sizes.inputs % 4 == 0 and all(tensor is None or tensor.aligned for tensor in tensors)
    fits = len(net.taps) <= _MOST_TAPS and sizes.heads <= min(_MOST_HEADS, _CLUSTER * sizes.key_heads)
    in_grid = 0 < len(call.batch.tables) <= _MOST_SEQUENCES and len(call.x) <= _CHUNK * _MOST_SEQUENCES
    return sizes.key_size == sizes.value_size == _SIZE and in_vectors and fits and in_grid


def _has_prompts(call: ops.Call) -> bool:
    return len(call.x) > _FEW_TOKENS * len(call.batch.tables)


@ops.delta_net.implement(**GATE, when=lambda call: _serves(call) and not _has_prompts(call))
def in_steps(
    x: Tensor, net: DeltaNet, history: Tensor, memory: Tensor, batch: Batch, slots: Slots, out: Tensor
) -> None:
    device, sizes, sequences = x.device, DeltaHeads.of(net, memory), Sequences.of(batch, slots, len(memory))
    clustered, at_once = device.supports("cuda.clusters"), 1 if batch.starts is None else _ROUND
    splits = _splits(device, sizes, ceil_div(len(x), at_once)) if clustered else 1
    constants = sizes.constants(net) | {"CLUSTERED": clustered, "SPLITS": splits, "ROUND": at_once}
    weights = net.taps, net.rate, net.alpha_bias, net.norm.weight, net.norm.epsilon
    grid, block = (sizes.heads * splits, sequences.sequences), 128 if splits == 4 else 256
    variant(_step, device, **constants)(x, *weights, history, memory, *sequences, out, grid=grid, block=block)
    if not clustered:
        save = variant(_save_histories, device, **constants)
        save(x, history, *sequences, grid=(sizes.channels // _SIZE, sequences.sequences), block=32)


def _splits(device: Device, sizes: DeltaHeads, rounds: int) -> int:
    """The blocks of a head. Whole rows stream faster, so it is split only while multiprocessors would be idle."""
    most = min(_CLUSTER * sizes.key_heads // sizes.heads, device.info.units // max(sizes.heads * rounds, 1))
    return 4 if most >= 4 else 2 if most >= 2 else 1


# A result has come through three products in a row.
@ops.delta_net.implement(
    **GATE, when=lambda call: _serves(call) and _has_prompts(call), tolerance=3 * FLOAT16_ARITHMETIC
)
def in_chunks(
    x: Tensor, net: DeltaNet, history: Tensor, memory: Tensor, batch: Batch, slots: Slots, out: Tensor
) -> None:
    device, sizes, sequences = x.device, DeltaHeads.of(net, memory), Sequences.of(batch, slots, len(memory))
    tokens, count = len(x), sequences.sequences
    # Each scanning warp reads the whole chunk from shared memory, so a block has fewer where the card has room.
    scanners = 2 if 4 * sizes.heads <= device.info.units else 4
    stages = min(shared_bytes(device) // _STAGE_BYTES, 2)
    constants = sizes.constants(net) | {"STAGES": stages, "SCANNERS": scanners}
    prepare, scan, finish = (variant(each, device, **constants) for each in (_prepare, _scan, _finish))
    row_bytes = sizes.key_heads * _KEY_ROW_BYTES + sizes.heads * _HEAD_ROW_BYTES
    rows = device.empty((tokens, row_bytes), dtypes.uint8, "delta net chunks")

    chunks = sizes.key_heads, tokens // _CHUNK + 2 * count
    prepare(x, net.taps, net.rate, net.alpha_bias, history, *sequences, rows, grid=chunks, block=128)
    warps = scanners + _CHUNK // 32
    blocks = sizes.values // (16 * scanners) + ceil_div(sizes.channels, warps * _SIZE)
    scan(x, history, memory, *sequences, rows, grid=(blocks, count), block=32 * warps, shared=stages * _STAGE_BYTES)
    block = 32 * ceil_div(sizes.heads, 4)
    finish(x, net.norm.weight, net.norm.epsilon, *sequences, rows, out, grid=tokens, block=block)
