"""`linear`, for one token or thousands."""

import functools
from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore import Tensor, dtypes, ops
from gpucore_cpu.native import (
    Pointer,
    Program,
    Step,
    Tile,
    in_turn,
    inline,
    jit,
    read_streams,
    side_by_side,
    simd,
    task,
    thread_count,
)
from gpucore_cpu.ops.activations import activate
from gpucore_cpu.ops.common import ceil_div, optional
from gpucore_cpu.ops.inputs import Arranged, arrange
from gpucore_cpu.ops.layouts import PANELS, Layout, layout_of
from gpucore_cpu.ops.norm import norm_step

BATCH_BYTES = 256 << 10  # of the tokens that go through one panel after another, and so stay in the L2 cache
INT8_ERROR = 6e-2  # rounding the inputs costs a sum 0.6% of its usual size, and a large gate multiplies that
_CLAIM_BYTES = 16 << 10, 1 << 20  # the least worth sharing, and enough that starting a new run of reads is cheap
# Up to so many tokens, and bytes of weights for each thread, evening out the work costs more than it saves.
_FEW_TOKENS, _SMALL_SHARE = 128, 2 << 20
_SHORT_TILE = 4  # tokens; up to here, a product waits for memory
_NO_ACTIVATION = ops.ACTIVATIONS.index("IDENTITY")
_NEAR, _PAGE = 12 << 10, 4 << 10  # bytes: the least that a lone pass over a panel reads ahead, and those of a page


def _serves(call: ops.Call, quantized: bool) -> bool:
    weights = call.weights
    return all(w.layout == PANELS for w in weights) and any(w.dtype.quantized for w in weights) == quantized


@ops.linear.implement(backend="cpu", when=lambda call: _serves(call, quantized=False))
@ops.linear.implement(backend="cpu", when=lambda call: _serves(call, quantized=True), tolerance=INT8_ERROR)
@ops.fusing(norm=True, branch_norm=True, post_norm=True)
def by_panels(
    x: Tensor, weights: tuple[ops.Weight, ...], norm: ops.Norm | None, epilogue: ops.Epilogue, out: Tensor
) -> None:
    bias, activation, gated, residual, branch_norm, post_norm = epilogue
    device, final = x.device, out
    if x.dtype != dtypes.float32:
        x, out = ops.cast(x, dtypes.float32), device.empty(out.shape)
        residual = None if residual is None else ops.cast(residual, dtypes.float32)
    layouts = [layout_of(weight) for weight in weights]
    inputs = {each.record: each for each in layouts}
    arranged = {record: arrange(x, norm, record, _height(layout.heights, len(x))) for record, layout in inputs.items()}
    steps = [each.step for each in arranged.values()]

    # The residual may be `out`, so whatever comes before it is added needs room of its own.
    early = device.empty(out.shape) if residual is not None and (gated or branch_norm) else out
    target, added = (early, None) if branch_norm else (out, residual)
    products: list[Step] = []
    column, grain = 0, _grain(weights, gated, len(x), list(arranged.values()))
    none = optional(None)
    for weight, layout in zip(weights, layouts, strict=True):
        biases = optional(bias if bias is None or not column else bias[column:])
        if not gated:
            own = _Epilogue(biases, activation, none, optional(added), target, column)
        elif not products:  # the gate
            own = _Epilogue(biases, activation, none, none, early)
        else:
            own = _Epilogue(biases, _NO_ACTIVATION, early, optional(added), target)
        products.append(_product(weight, layout, arranged[layout.record], own, out.shape, grain))
        column += weight.shape[0]
    if not gated:
        steps.append(side_by_side(products))
    else:  # an item can follow its gate at once if the two weights are cut alike
        steps += [in_turn(products)] if len({(each.record, each.width) for each in layouts}) == 1 else products
    if branch_norm:
        steps.append(norm_step(early, branch_norm, residual, out))
    if post_norm:
        steps.append(norm_step(out, post_norm, None, out))
    device.submit(Program(steps))
    if out is not final:
        ops.cast(out, final.dtype, out=final)


@functools.lru_cache(4096)
def _height(heights: tuple[int, ...], tokens: int) -> int:
    """The tile that wastes least. Reading a panel costs about as much as one more token."""
    return min(heights, key=lambda height: ceil_div(tokens, height) * (height + 1))


def _batch(x: Arranged) -> int:
    return max(BATCH_BYTES // (4 * x.words * x.height + 1), 4) * x.height


def _reading_grain(items: int, nbytes: int) -> int:
    """Where reading the weights is all the work. Nothing fetches a run's first panel ahead, so runs should be long."""
    least, most = (size * items // (nbytes + 1) for size in _CLAIM_BYTES)
    return int(max(least, min(ceil_div(items, thread_count()), most)))


def _grain(weights: tuple[ops.Weight, ...], gated: bool, tokens: int, inputs: list[Arranged]) -> int:
    panels = [weight.parts[0] for weight in weights]
    nbytes, items = sum(each.nbytes for each in panels), sum(map(len, panels)) // (1 + gated)
    if all(tokens <= each.height for each in inputs):
        return _reading_grain(items, nbytes)
    share: int = ceil_div(items, thread_count())
    # Past two batches, threads start on claims larger than a share, and what is left would not divide evenly.
    few = min(_FEW_TOKENS, *(2 * _batch(each) for each in inputs))
    return share if tokens <= few and nbytes <= _SMALL_SHARE * thread_count() else 1


class _Matrix(NamedTuple):
    panels: Any
    panel_bytes: int
    outputs: int
    depth: int


class _Tokens(NamedTuple):
    records: Any
    words: int  # for each token
    total: int
    batch: int


class _Epilogue(NamedTuple):
    """One weight's part: `out`, from `column` on, is `activation(product + bias) * factor + residual`."""

    bias: Any
    activation: int
    factor: Any
    residual: Any
    out: Any
    column: int = 0


def _product(
    weight: ops.Weight, layout: Layout, x: Arranged, epilogue: _Epilogue, shape: tuple[int, ...], grain: int
) -> Step:
    panels, batch = weight.parts[0], _batch(x)
    matrix = _Matrix(panels, panels.shape[1], *weight.shape)
    tokens = _Tokens(x.records, x.words, shape[0], batch)
    items = ceil_div(tokens.total, batch) * len(panels)
    return _multiply.bind(items, Tiling(layout, x.height), matrix, tokens, epilogue, shape[1], grain=grain)


@attrs.frozen(cache_hash=True)
class Tiling:
    layout: Layout
    height: int
    activations: tuple[str, ...] = ops.ACTIVATIONS  # their numbers are compiled in, so the cache must know them
    streams: int = attrs.field(init=False)

    @streams.default
    def _streams(self) -> int:
        return read_streams() if self.height <= _SHORT_TILE else 1

    @property
    def page_steps(self) -> int:
        """The first power of two of steps that fill a page."""
        return 1 << int(ceil_div(_PAGE, self.layout.step_bytes) - 1).bit_length()

    @property
    def lead(self) -> int:
        """The bytes that a lone pass reads ahead."""
        return max(_NEAR, self.streams * self.page_steps * self.layout.step_bytes)

    @property
    def lines(self) -> int:
        return int(ceil_div(self.layout.step_bytes, 64))

    @property
    def size(self) -> int:
        return self.layout.width * self.height


@inline
def _accumulate(layout: Layout, sums: Tile, panel: Pointer, step: Any, records: Pointer) -> Tile:
    return layout.accumulate(sums, panel, step, records)


@jit
def _interleaved(tiling: Tiling, step: int) -> int:
    """The step to fetch in place of this one, so that neighbouring pages take turns."""
    within = step % (tiling.streams * tiling.page_steps)
    page, offset = within % tiling.streams, within // tiling.streams
    return step - within + page * tiling.page_steps + offset


@jit
def tile_sums(
    tiling: Tiling, panel: Pointer, depth: int, records: Pointer, ahead: Pointer, pace: int, passes_done: int
) -> Tile:
    """One pass: a panel times a tile of tokens. Meanwhile it fetches from `ahead` on, `pace` bytes a step."""
    sums, steps = simd.full(0, np.float32, tiling.layout.width, tiling.height), depth // tiling.layout.step
    done = passes_done * steps  # the pages' turns go on from one pass to the next
    for step in range(steps):
        simd.prefetch(ahead + (_interleaved(tiling, done + step) - done) * pace, tiling.lines, 2)
        sums = _accumulate(tiling.layout, sums, panel, step, records)
    return sums


@task
def _multiply(
    start: int, stop: int, tiling: Tiling, matrix: _Matrix, x: _Tokens, epilogue: _Epilogue, stride: int
) -> None:
    """An item is one panel times one batch of tokens, in a pass for each tile. The passes fetch the next panel."""
    layout, height, width = tiling.layout, tiling.height, tiling.layout.width
    panels = (matrix.outputs + width - 1) // width
    results = simd.scratch(np.float32, tiling.size)
    for item in range(start, stop):
        panel, column = matrix.panels + item % panels * matrix.panel_bytes, item % panels * width
        first, count = item // panels * x.batch, matrix.outputs - column
        passes = (simd.minimum(x.batch, x.total - first) + height - 1) // height
        ahead, pace = panel + (tiling.lead if passes == 1 else matrix.panel_bytes), layout.step_bytes // passes
        for index in range(passes):
            token = first + index * height
            sums = tile_sums(
                tiling, panel, matrix.depth, x.records + token * x.words, ahead, pace, item * passes + index
            )
            ahead += pace * (matrix.depth // layout.step)
            if simd.present(epilogue.bias):
                sums += simd.load(epilogue.bias + column, width, count=count)
            simd.store(results, sums, width)
            for row in range(simd.minimum(height, x.total - token)):
                values = activate(simd.load(results + row * width, width), epilogue.activation)
                at = (token + row) * stride + epilogue.column + column
                if simd.present(epilogue.factor):
                    values *= simd.load(epilogue.factor + at, width, count=count)
                if simd.present(epilogue.residual):
                    values += simd.load(epilogue.residual + at, width, count=count)
                simd.store(epilogue.out + at, values, count=count)
