"""`prepare`: weights into panels."""

import numpy as np

from gpucore import DType, Tensor, ops
from gpucore_cpu.ops.common import ceil_div, in_threads
from gpucore_cpu.ops.layouts import PANELS, layout_for
from gpucore_cpu.ops.packing import packing

_SLAB = 1 << 19  # weights packed at a time, so that the temporaries stay in cache
_LARGE = (
    32 << 20
)  # bytes that repay compiling a kernel, for the types whose many small arrays keep NumPy to a few cores


@ops.prepare.implement(backend="cpu")
def into_panels(weight: Tensor, activations: DType) -> ops.Weight:
    layout, (outputs, depth) = layout_for(weight.dtype), weight.shape
    panels = weight.device.empty(
        (ceil_div(outputs, layout.width), layout.panel_bytes(depth)), np.uint8, weight.buffer.name
    )
    source, target, count = weight.view(), panels.view(), max(_SLAB // (layout.width * depth + 1), 1)

    def pack(first: int) -> None:
        rows = source[first * layout.width : (first + count) * layout.width]
        if missing := -len(rows) % layout.width:
            rows = np.pad(rows, ((0, missing), (0, 0)))
        target[first : first + count] = layout.pack(rows.reshape(-1, layout.width, rows.shape[1]))

    def pack_all() -> None:
        in_threads(pack, range(0, len(target), count))

    if weight.nbytes >= _LARGE and weight.dtype.block > layout.step and not outputs % layout.width:
        rows = weight.reinterpret(np.uint8).reshape(len(panels), -1)
        ops.move_bits(rows, packing(layout, depth).on(weight.device), out=panels)
    elif weight.size:
        weight.device.submit(pack_all)
    return ops.Weight(PANELS, weight.dtype, weight.shape, (panels, layout.width))
