"""`lookup`: rows out of panels, or out of plain float32."""

import math
from typing import Any

import numpy as np

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, inline, simd, task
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


@ops.lookup.implement(
    backend="cpu", when=lambda call: (call.weight.layout, call.weight.dtype) == (ops.PLAIN, "float32")
)
def from_rows(ids: Tensor, weight: ops.Weight, scale: float, out: Tensor) -> None:
    arguments = ids, weight.parts[0], *weight.shape, float(scale), out
    ids.device.submit(_gather.bind(len(ids), *arguments, grain=rows_at_once(weight.shape[1])))


@task
def _gather(start: int, stop: int, ids: Pointer, x: Pointer, rows: int, width: int, scale: float, out: Pointer) -> None:
    for token in range(start, stop):
        row, later = ids[token], ids[simd.minimum(token + 4, stop - 1)]
        for i in range(0, width, 16):
            simd.prefetch(x + later * width + i)
            values = simd.full(math.nan, np.float32, 16)
            if 0 <= row < rows:
                values = simd.load(x + row * width + i, 16, count=width - i) * scale
            simd.store(out + token * width + i, values, count=width - i)
