"""How weights lie in memory, and how a piece of them is multiplied.

A weight [out, in] is cut into panels of `width` rows, stored so that each row is a lane. A panel is read once from
start to end, a block of columns at a time, against any number of tokens, and no sum ever crosses lanes. The tokens
come as one record for each token and block; see `inputs`.
"""

import functools
import operator
from typing import TypeAlias

import attrs
import numpy as np

from gpucore import DType, ops
from gpucore.plugin import Array, quants
from gpucore_cpu.native import Pointer, Tile, current_form, simd


@attrs.frozen(cache_hash=True)
class Record:
    """A block of one token's activations."""

    columns: int
    words: int  # of four bytes

    def words_for(self, depth: int) -> int:
        """Of a token's records together."""
        return -(-depth // self.columns) * self.words


FLOAT_RECORD = Record(16, 16)
# 32 int8. Then for each half of them: a float32 scale, minus their int32 sum, and that times the scale. Then the last
# for both together. With one scale for all 32, the outliers of real models cost twice the error.
QUANTIZED_RECORD = Record(32, 16)
SCALES, SUMS, SCALED_SUMS, SCALED_TOTAL = 8, 10, 12, 14
_RECORDS_AHEAD = 1024  # words


@attrs.frozen(cache_hash=True)
class Floats:
    """Each column of a panel is `width` numbers in the file's own type."""

    dtype: DType
    width: int

    record = FLOAT_RECORD
    step = 1  # columns that `accumulate` takes

    @property
    def step_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def heights(self) -> tuple[int, ...]:
        """How many tokens may be multiplied at once. The last fills the registers."""
        return (1, 4, 8, 12) if current_form().lanes == 16 else (1, 4, 6)

    def panel_bytes(self, depth: int) -> int:
        return depth * self.step_bytes

    def pack(self, panels: Array) -> Array:
        """[panels, width, in] as stored, to [panels, bytes]."""
        return _lanes(panels)

    def accumulate(self, sums: Tile, panel: Pointer, step: Tile, records: Pointer) -> Tile:
        # One column a step: given more, LLVM loads too early and runs out of registers.
        values = widen(simd.load(simd.cast(panel, self._stored) + step * self.width, self.width), self.dtype)
        at = records + (step & -self.record.columns) * len(sums.rows) + (step & self.record.columns - 1)
        if len(sums.rows) > 1:  # another core wrote some of the records, and a block's lines are all needed at once
            simd.prefetch(records + step * len(sums.rows) + _RECORDS_AHEAD)
        return simd.fma(values, simd.load(at, 1, len(sums.rows), self.record.words), sums)

    def copy_row(self, target: Pointer, panel: Pointer, step: Tile, lane: Tile, scale: Tile) -> None:
        """Write one row's weights in the columns of a step, times `scale`."""
        target[0] = widen(simd.cast(panel, self._stored)[step * self.width + lane], self.dtype) * scale

    @property
    def _stored(self) -> type:
        return np.float32 if self.dtype == "float32" else np.uint16


@attrs.frozen(cache_hash=True)
class Quantized:
    """The codes and scales of the file, moved about with no loss.

    A span of 32 or 256 columns starts with its float16 scales and offsets, or MXFP4's exponents. Each of its blocks has
    the int8 factors of its groups (in spans of 256 only), then its codes. Those are eight vectors with four columns in
    each lane, as dot products want them, packed in planes of 8, 4, 2 and 1 bits.
    """

    dtype: DType
    width: int

    record = QUANTIZED_RECORD
    step = 32

    @property
    def scheme(self) -> quants.Scheme:
        return quants.scheme_of(self.dtype)

    @property
    def heights(self) -> tuple[int, ...]:
        return (1, 4, 12) if current_form().lanes == 16 else (1, 4)

    @property
    def step_bytes(self) -> int:
        """On average, with its share of the span's scales."""
        return self.panel_bytes(self.dtype.block) * self.step // self.dtype.block

    def panel_bytes(self, depth: int) -> int:
        return self.width * (depth // self.dtype.block * self._head_bytes + depth // self.step * self._row_bytes)

    @property
    def _halves(self) -> int:
        return 1 + self.scheme.has_offset

    @property
    def _head_bytes(self) -> int:
        """Of a row, at the start of a span."""
        return 1 if self.dtype == "mxfp4" else 2 * self._halves

    @property
    def _factors(self) -> int:
        """Bytes of a group's factors. Q2_K has only four bits of each, which share a byte."""
        return 0 if self.dtype.block == self.step else 1 if self.scheme.bits == 2 else self._halves

    @property
    def _row_bytes(self) -> int:
        return self.step // self.scheme.group * self._factors + 4 * self.scheme.bits

    @property
    def _planes(self) -> list[tuple[int, int]]:
        """The bits of each plane, and the bits of a code that lie below it."""
        bits = self.scheme.bits
        return [(size, bits & -2 * size) for size in (8, 4, 2, 1) if bits & size]

    def pack(self, panels: Array) -> Array:
        parts = quants.unpack(self.dtype, panels)

        def by(count: int, array: Array) -> Array:
            """[panels, width, n] to [panels, count, width, n / count]."""
            return array.reshape(len(panels), self.width, count, -1).swapaxes(1, 2)

        spans, blocks = parts.block_scale.shape[-1], parts.codes.shape[-1] // self.step
        factors = [parts.group_scale, parts.group_offset][: self._factors]
        if self.scheme.bits == 2:
            factors = [parts.group_scale | parts.group_offset << 4]
        fields = [_lanes(by(blocks, factor)) for factor in factors]
        vectors = np.ascontiguousarray(np.moveaxis(by(blocks, parts.codes.view(np.uint32)), 3, 0))
        for size, below in self._planes:
            bits = (vectors >> below & _bytes((1 << size) - 1)).reshape(8 // size, size, *vectors.shape[1:])
            plane = functools.reduce(operator.or_, (part << size * index for index, part in enumerate(bits)))
            fields += [vector.view(np.uint8) for vector in plane]
        heads = [parts.block_scale, parts.block_offset][: self._halves]
        if self.dtype == "mxfp4":
            heads = [panels[..., :: self.dtype.itemsize]]
        body = np.concatenate(fields, axis=2).reshape(len(panels), spans, -1)
        return np.concatenate([*(_lanes(by(spans, head)) for head in heads), body], axis=2).reshape(len(panels), -1)

    def accumulate(self, sums: Tile, panel: Pointer, block: Tile, records: Pointer) -> Tile:
        scheme, height, stride = self.scheme, len(sums.rows), self.record.words
        records += block * (height * stride)
        words = simd.cast(records, np.int32)
        vectors, groups = self._read(panel, block)
        # Without VNNI, whole bytes are faster with a sign. Otherwise the sum of the tokens corrects for the zero.
        signed = not current_form().vnni and (scheme.bits == 8 or bool(scheme.table))
        zero = 0 if signed else self._zero
        if signed:
            vectors = [(codes ^ 0x80).view(np.int8) for codes in vectors]
        pairs = [(codes, simd.load(words + index, 1, height, stride)) for index, codes in enumerate(vectors)]
        bits, halves = 8 if scheme.table else scheme.bits, []
        for half in range(2):
            start = (simd.load(words + SUMS + half, 1, height, stride).expand(self.width, height)) * zero
            products = simd.dots(start, pairs[4 * half : 4 * half + 4], bits).astype(np.float32)
            halves.append((products, simd.load(records + SCALES + half, 1, height, stride)))
        if len(groups) == 1:
            terms = [(simd.fma(halves[0][0], halves[0][1], halves[1][0] * halves[1][1]), SCALED_TOTAL)]
        else:
            terms = [(products * scale, SCALED_SUMS + half) for half, (products, scale) in enumerate(halves)]
        for (term, negated), (scale, offset) in zip(terms, groups, strict=True):
            sums = simd.fma(term, scale, sums)
            if offset is not None:
                sums = simd.fma(simd.load(records + negated, 1, height, stride), offset, sums)
        return sums

    def copy_row(self, target: Pointer, panel: Pointer, step: Tile, lane: Tile, scale: Tile) -> None:
        vectors, groups = self._read(panel, step)
        row, size = simd.scratch(np.int32, 8), self.scheme.group
        simd.store(row, simd.lane(simd.stack(vectors).view(np.int32), lane), 1)
        for index, (factor, offset) in enumerate(groups):
            levels = simd.load(simd.cast(row, np.uint8) + index * size, size).astype(np.float32) - self._zero
            values = levels * simd.lane(factor, lane) - (0 if offset is None else simd.lane(offset, lane))
            simd.store(target + index * size, values * scale)

    @property
    def _zero(self) -> int:
        return 128 if self.scheme.table else self.scheme.zero

    def _read(self, panel: Pointer, block: Tile) -> tuple[list[Tile], list[tuple[Tile, Tile | None]]]:
        """A block's eight vectors of levels plus `_zero` as uint8, and the scale and offset of each of its groups."""
        width, per_span, count = self.width, self.dtype.block // self.step, self.step // self.scheme.group
        number = block.astype(np.uint64)
        span = panel + number // per_span * self.panel_bytes(self.dtype.block)
        if self.dtype == "mxfp4":  # its levels are doubled
            halves = (simd.load(span, width).astype(np.uint32) << 23).view(np.float32) * 0.5
        else:
            halves = simd.from_half(simd.load(simd.cast(span, np.uint16), width, self._halves, width))
        at = span + width * self._head_bytes + number % per_span * (width * self._row_bytes)
        groups = []
        for group in range(count):
            both = halves
            if self._factors:
                factors = simd.load(simd.cast(at, np.int8) + group * width, width, self._factors, count * width)
                factors = factors.astype(np.int32)
                if self.scheme.bits == 2:
                    factors = simd.stack([factors, factors >> 4]) & 15
                both = halves * factors.astype(np.float32)
            groups.append((both[0], both[1] if self.scheme.has_offset else None))
        packed = simd.load(simd.cast(at + count * width * self._factors, np.uint32), width, self.scheme.bits, width)

        def field(vector: int, size: int, below: int) -> Tile:
            plane, shift = packed[below + vector % size], vector // size * size - below
            return (plane >> shift if shift >= 0 else plane << -shift) & _bytes((1 << size) - 1 << below)

        vectors = [functools.reduce(operator.or_, (field(j, *plane) for plane in self._planes)) for j in range(8)]
        vectors = [codes.view(np.uint8) for codes in vectors]
        if table := self.scheme.table:
            vectors = [simd.lookup(tuple(level + self._zero for level in table), codes) for codes in vectors]
        return vectors, groups


Layout: TypeAlias = Floats | Quantized
PANELS = "cpu panels"  # a Weight whose parts are uint8 [panels, bytes] and the width of a panel


def layout_for(dtype: DType) -> Layout:
    """The one that suits this CPU."""
    return _layout(dtype, 32 if current_form().lanes == 16 and not dtype.quantized else 16)


def layout_of(weight: ops.Weight) -> Layout:
    return _layout(weight.dtype, weight.parts[1])


@functools.cache
def _layout(dtype: DType, width: int) -> Layout:
    return (Quantized if dtype.quantized else Floats)(dtype, width)


def widen(stored: Tile, dtype: DType) -> Tile:
    """float32 from numbers as a tensor of `dtype` stores them."""
    return stored if dtype == "float32" else simd.from_half(stored) if dtype == "float16" else simd.from_bfloat(stored)


def _lanes(array: Array) -> Array:
    """[..., width, n] to the bytes of [..., n, width]."""
    return np.ascontiguousarray(array.swapaxes(-1, -2)).reshape(*array.shape[:-2], -1).view(np.uint8)


def _bytes(mask: int) -> int:
    return mask * 0x01010101
