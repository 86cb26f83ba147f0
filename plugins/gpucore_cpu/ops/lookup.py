"""`lookup`: rows out of panels."""

import math
from typing import Any

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, inline, task
from gpucore_cpu.ops.common import rows_at_once
from gpucore_cpu.ops.layouts import PANELS, Layout, layout_of


@ops.lookup.implement(backend="cpu", when=lambda call: call.weight.layout == PANELS)
def from_panels(ids: Tensor, weight: ops.Weight, scale: float, out: Tensor) -> None:
    panels = weight.parts[0]
    arguments = layout_of(weight), ids, panels, panels.shape[1], *weight.shape, float(scale), out
    ids.device.submit(_lookup.bind(len(ids), *arguments, grain=rows_at_once(weight.shape[1])))


@task
def _lookup(
    start: int, stop: int, layout: Layout, ids: Pointer, weights: Pointer, panel_bytes: int, rows: int, depth: int,
    scale: float, out: Pointer,
) -> None:  # fmt: skip
    for token in range(start, stop):
        row, target = ids[token], out + token * depth
        if 0 <= row < rows:
            panel = weights + row // layout.width * panel_bytes
            for step in range(depth // layout.step):
                _copy_row(layout, target + step * layout.step, panel, step, row % layout.width, scale)
        else:
            for column in range(depth):
                target[column] = math.nan


@inline
def _copy_row(layout: Layout, target: Pointer, panel: Pointer, step: Any, lane: Any, scale: Any) -> None:
    layout.copy_row(target, panel, step, lane, scale)
