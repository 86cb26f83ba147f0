"""`linear`, for one token or thousands."""

import itertools
from typing import Any

import attrs
import numpy as np

from gpucore import Tensor, dtypes, ops
from gpucore_cpu.native import Pointer, Program, Step, Tile, in_turn, inline, side_by_side, simd, task
from gpucore_cpu.ops import activations
from gpucore_cpu.ops.activations import activate
from gpucore_cpu.ops.common import ceil_div, optional
from gpucore_cpu.ops.inputs import Arranged, arrange
from gpucore_cpu.ops.layouts import Layout
from gpucore_cpu.ops.norm import norm_step
from gpucore_cpu.ops.prepare import PANELS, layout_of

_BATCH_BYTES = 256 << 10  # of the tokens that go through one panel after another, and so stay in the L2 cache
_INT8_ERROR = 6e-2  # rounding the inputs costs a sum 0.6% of its usual size, and a large gate multiplies that
_NEAR = 2048  # bytes that a lone pass over a panel reads ahead


def _serves(call: ops.Call, quantized: bool) -> bool:
    weights = call.weights
    return all(w.layout == PANELS for w in weights) and any(w.dtype.quantized for w in weights) == quantized


@ops.linear.implement(backend="cpu", when=lambda call: _serves(call, quantized=False))
@ops.linear.implement(backend="cpu", when=lambda call: _serves(call, quantized=True), tolerance=_INT8_ERROR)
def by_panels(
    x: Tensor,
    weights: tuple[ops.Weight, ...],
    *,
    norm: ops.Norm | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    branch_norm: ops.Norm | None,
    residual: Tensor | None,
    post_norm: ops.Norm | None,
    out: Tensor,
) -> None:
    device, final = x.device, out
    if x.dtype != dtypes.float32:
        x, out = ops.cast(x, dtypes.float32), device.empty(out.shape)
        residual = None if residual is None else ops.cast(residual, dtypes.float32)
    layouts = [layout_of(weight) for weight in weights]
    inputs = {each.record: each for each in layouts}
    arranged = {record: arrange(x, norm, record, _height(layout, len(x))) for record, layout in inputs.items()}
    steps = [each.step for each in arranged.values()]

    # The residual may be `out`, so whatever comes before it is added needs room of its own.
    early = device.empty(out.shape) if residual is not None and (gated or branch_norm) else out
    target, added = (early, None) if branch_norm else (out, residual)
    firsts = itertools.accumulate((weight.shape[0] for weight in weights), initial=0)
    products = [
        _Product(weight, arranged[layout.record], None if bias is None else bias[first:])
        for weight, layout, first in zip(weights, layouts, firsts, strict=False)
    ]
    if gated:
        pair = [products[0].step(early, activation), products[1].step(target, factor=early, residual=added)]
        steps += [in_turn(pair)] if len({(each.record, each.width) for each in layouts}) == 1 else pair
    else:
        columns = itertools.accumulate((weight.shape[0] for weight in weights), initial=0)
        each_step = zip(products, columns, strict=False)
        steps.append(side_by_side([each.step(target, activation, residual=added, column=at) for each, at in each_step]))
    if branch_norm:
        steps.append(norm_step(early, branch_norm, residual, out))
    if post_norm:
        steps.append(norm_step(out, post_norm, None, out))
    device.submit(Program(steps))
    if out is not final:
        ops.cast(out, final.dtype, out=final)


def _height(layout: Layout, tokens: int) -> int:
    """The tile that wastes least. Reading a panel costs about as much as one more token."""
    return min(layout.heights, key=lambda height: ceil_div(tokens, height) * (height + 1))


@attrs.frozen
class _Product:
    weight: ops.Weight
    x: Arranged
    bias: Tensor | None

    def step(
        self,
        out: Tensor,
        activation: str | None = None,
        factor: Tensor | None = None,
        residual: Tensor | None = None,
        column: int = 0,
    ) -> Step:
        """Sets `out` from `column` on to `activation(x @ weight.T + bias) * factor + residual`."""
        panels, (tokens, stride), (_, words) = self.weight.parts[0], out.shape, self.x.records.shape
        batch = max(_BATCH_BYTES // (4 * words * self.x.height + 1), 4) * self.x.height
        return _multiply.bind(
            ceil_div(tokens, batch) * len(panels),
            _Tiling(layout_of(self.weight), self.x.height),
            *(panels.view(), panels.shape[1], *self.weight.shape),
            *(self.x.records.view(), words, tokens, batch),
            *(optional(self.bias), activations.NAMES.index(activation), optional(factor), optional(residual)),
            *(out.view(), column, stride),
        )


@attrs.frozen(cache_hash=True)
class _Tiling:
    layout: Layout
    height: int

    @property
    def lines(self) -> int:
        return int(ceil_div(self.layout.step_bytes, 64))

    @property
    def size(self) -> int:
        return self.layout.width * self.height


@inline
def _accumulate(layout: Layout, sums: Tile, panel: Pointer, step: Any, records: Pointer) -> Tile:
    return layout.accumulate(sums, panel, step, records)


@task
def _multiply(
    start: int, stop: int, tiling: _Tiling,
    weights: Pointer, panel_bytes: int, outputs: int, depth: int,
    records: Pointer, words: int, tokens: int, batch: int,
    bias: Pointer, activation: int, factor: Pointer, residual: Pointer,
    out: Pointer, first_column: int, stride: int,
) -> None:  # fmt: skip
    """An item is one panel times one batch of tokens, in a pass for each tile. The passes fetch the next panel."""
    layout, height, width = tiling.layout, tiling.height, tiling.layout.width
    panels = (outputs + width - 1) // width
    results = simd.scratch(np.float32, tiling.size)
    for item in range(start, stop):
        panel, column = weights + item % panels * panel_bytes, item % panels * width
        first, count = item // panels * batch, outputs - column
        passes = (simd.minimum(batch, tokens - first) + height - 1) // height
        ahead, pace = panel + (_NEAR if passes == 1 else panel_bytes), layout.step_bytes // passes
        for index in range(passes):
            token = first + index * height
            sums = simd.full(0, np.float32, width, height)
            for step in range(depth // layout.step):
                simd.prefetch(ahead, tiling.lines, 2)
                sums = _accumulate(layout, sums, panel, step, records + token * words)
                ahead += pace
            if simd.present(bias):
                sums += simd.load(bias + column, width, count=count)
            simd.store(results, sums, width)
            for row in range(simd.minimum(height, tokens - token)):
                values = activate(simd.load(results + row * width, width), activation)
                at = (token + row) * stride + first_column + column
                if simd.present(factor):
                    values *= simd.load(factor + at, width, count=count)
                if simd.present(residual):
                    values += simd.load(residual + at, width, count=count)
                simd.store(out + at, values, count=count)
