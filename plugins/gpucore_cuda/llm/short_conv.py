"""`short_conv` for decode steps, in one launch that fetches its history early."""

from gpucore import Tensor, ops
from gpucore.ops import Batch, Sequences, Slots
from gpucore_cuda.llm.support import GATE, ceil_div, kernel, variant

_MOST_TAPS, _BLOCK = 4, 64

_step = kernel("short_conv.cu")


def _serves(call: ops.Call) -> bool:
    length, channels = call.taps.shape
    aligned = all(each is None or each.aligned for each in (call.x, call.taps, call.history, call.bias, call.out))
    return call.batch.starts is None and length <= _MOST_TAPS and channels % 4 == 0 and aligned


@ops.short_conv.implement(**GATE, when=_serves)
def next_tokens(
    x: Tensor, taps: Tensor, history: Tensor, batch: Batch, slots: Slots, bias: Tensor | None, out: Tensor
) -> None:
    (length, channels), sequences = taps.shape, Sequences.of(batch, slots, len(history))
    step, grid = variant(_step, x.device, TAPS=length), (len(x), ceil_div(channels, 4 * _BLOCK))
    step(x, taps, bias, channels, history, *sequences, out, grid=grid, block=_BLOCK)
