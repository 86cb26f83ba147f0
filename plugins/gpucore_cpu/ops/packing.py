"""`unpacking`: where a layout puts each bit of a file, found by trying its `pack` on one bit at a time.

That serves every layout which only moves, copies and inverts bits, or takes their parity.
"""

import functools
import math
from typing import NamedTuple

import attrs
import numpy as np

from gpucore import ops
from gpucore.plugin import Array
from gpucore_cpu.ops.layouts import PANELS, Layout, layout_of

_FEWEST_COLUMNS = 32  # of floats in a step, so that neighbouring threads write neighbouring bytes


class _Span(NamedTuple):
    """Some columns of a panel. The file's bits are counted along those columns of each row in turn."""

    file_bits: Array
    span_bits: Array  # one that each of those flips
    zero: Array  # the span of a file of zeros


@functools.cache
def _probe(layout: Layout, columns: int) -> _Span:
    nbytes, width = layout.dtype.nbytes((columns,)), layout.width

    def pack(panels: Array) -> Array:
        return layout.pack(np.ascontiguousarray(panels).view(layout.dtype.storage))

    zero = pack(np.zeros((1, width, nbytes), np.uint8))[0]
    # No byte of a span is shared by two rows, so once their owners are known, all rows can be tried at once.
    with np.errstate(invalid="ignore"):
        owners = (pack(np.repeat(255 * np.eye(width, dtype=np.uint8)[..., None], nbytes, axis=2)) != zero).argmax(0)
    single_bits = np.packbits(np.eye(8 * nbytes, dtype=bool), axis=1, bitorder="little")
    flipped = pack(np.repeat(single_bits[:, None], width, axis=1)) ^ zero
    tried, places = np.nonzero(flipped)
    which, bits = np.nonzero(np.unpackbits(flipped[tried, places, None], axis=1, bitorder="little"))
    return _Span(8 * nbytes * owners[places[which]] + tried[which], 8 * places[which] + bits, zero)


def _columns(layout: Layout, depth: int) -> int:
    return max(layout.dtype.block, math.gcd(depth, _FEWEST_COLUMNS))


def _spread(places: Array, nbytes: int, steps: int) -> None:
    """Turn places among `nbytes` of each row into places among whole rows."""
    places += places // nbytes * (steps - 1) * nbytes


@ops.unpacking.implement(backend="cpu", when=lambda call: call.weight.layout == PANELS)
def from_panels(weight: ops.Weight) -> ops.BitMap:
    layout, depth = layout_of(weight), weight.shape[1]
    columns = _columns(layout, depth)
    span, nbytes, steps = _probe(layout, columns), layout.dtype.nbytes((columns,)), depth // columns
    # Each of the file's bits comes from the first that depends on nothing else.
    alone = np.bincount(span.span_bits)[span.span_bits] == 1
    file_bits, first = np.unique(span.file_bits[alone], return_index=True)
    span_bits = span.span_bits[alone][first]
    assert len(file_bits) == 8 * nbytes * layout.width, f"{layout} loses some bits"
    constants = np.packbits(np.unpackbits(span.zero, bitorder="little")[span_bits], bitorder="little")
    bits = ops.BitMap.of(file_bits, span_bits, constants)
    _spread(bits.targets[:, 0], nbytes, steps)
    return attrs.evolve(bits, steps=steps, source_step=len(span.zero), target_step=nbytes)


def packing(layout: Layout, depth: int) -> ops.BitMap:
    """What `layout.pack` does to the rows of a panel."""
    columns = _columns(layout, depth)
    span, nbytes, steps = _probe(layout, columns), layout.dtype.nbytes((columns,)), depth // columns
    bits = ops.BitMap.of(span.span_bits, span.file_bits, span.zero)
    _spread(bits.terms[..., 0], nbytes, steps)
    return attrs.evolve(bits, steps=steps, source_step=nbytes, target_step=len(span.zero))
