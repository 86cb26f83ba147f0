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
from gpucore_cpu.native import Pointer, Tile, bytewise, current_form, simd
from gpucore_cpu.ops.common import ceil_div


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
# Eight signs in a word: the first four at the bottom of each byte, and the rest four bits up.
_SIGN_PLACES = np.array([sum((n >> i & 1) << i % 4 * 8 + i // 4 * 4 for i in range(8)) for n in range(256)], np.uint32)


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
        height, stride = len(sums.rows), self.record.words
        records += block * (height * stride)
        words = simd.cast(records, np.int32)
        vectors, groups = self._read(panel, block)
        # Without VNNI, whole bytes are faster with a sign. Otherwise the sum of the tokens corrects for the zero.
        signed = not current_form().vnni and self._level_bits == 8
        zero = 0 if signed else self._zero
        if signed:
            vectors = [(codes ^ 0x80).view(np.int8) for codes in vectors]
        pairs = list(zip(vectors, simd.columns(words, len(vectors), height, stride), strict=True))
        halves = []
        for half in range(2):
            start = (simd.load(words + SUMS + half, 1, height, stride).expand(self.width, height)) * zero
            products = bytewise.dots(start, pairs[4 * half : 4 * half + 4], self._level_bits).astype(np.float32)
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

    @property
    def _level_bits(self) -> int:
        """Of a level plus `_zero`."""
        return self._zero.bit_length() if self.scheme.table else self.scheme.bits

    def _locate(self, panel: Pointer, block: Tile) -> tuple[Pointer, Pointer]:
        """Where a block's span starts, and where the block does."""
        per_span, number = self.dtype.block // self.step, block.astype(np.uint64)
        span = panel + number // per_span * self.panel_bytes(self.dtype.block)
        return span, span + self.width * self._head_bytes + number % per_span * (self.width * self._row_bytes)

    def _read(self, panel: Pointer, block: Tile) -> tuple[list[Tile], list[tuple[Tile, Tile | None]]]:
        """A block's eight vectors of levels plus `_zero` as uint8, and the scale and offset of each of its groups."""
        width, count = self.width, self.step // self.scheme.group
        span, at = self._locate(panel, block)
        if self.dtype == "mxfp4":  # its levels are doubled
            halves = (simd.load(span, width).astype(np.uint32) << 23).view(np.float32) * 0.5
        else:
            halves = simd.from_half(simd.load(simd.cast(span, np.uint16), width, self._halves, width))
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
            return _shifted(packed[below + vector % size], below - vector // size * size) & _bytes(
                (1 << size) - 1 << below
            )

        vectors = [functools.reduce(operator.or_, (field(j, *plane) for plane in self._planes)) for j in range(8)]
        vectors = [codes.view(np.uint8) for codes in vectors]
        if table := self.scheme.table:
            vectors = [bytewise.lookup(tuple(level + self._zero for level in table), codes) for codes in vectors]
        return vectors, groups


@attrs.frozen(cache_hash=True)
class Indexed(Quantized):
    """The types with a codebook, whose indices stay as they are and are looked up for each pass.

    A span of 256 columns starts with its float16 scales. Each of its blocks has, for each row, words with the low bytes
    of its indices, a word of signs unless it is IQ1, and bytes of extras: its factors, the high bits of its indices,
    and the signs of IQ1. Where the last sign of every eight is their parity, the first four extras take those places.
    """

    @property
    def book(self) -> quants.Codebook:
        return quants.CODEBOOKS[self.dtype]

    @property
    def _head_bytes(self) -> int:
        return 2

    @property
    def _zero(self) -> int:
        return 1 << max(self.book.table).bit_length()

    @property
    def _words(self) -> int:
        return 8 // self.book.width + self._has_sign_word

    @property
    def _has_sign_word(self) -> bool:
        return self.book.sign_bits >= 28

    @property
    def _spare_bits(self) -> int:
        return 32 - self.book.sign_bits if self._has_sign_word else 0

    @property
    def _extras(self) -> list[tuple[int, int]]:
        """For the factors, the high bits and the signs: how many fields a block has, and the bits of each."""
        book, signs = self.book, 0 if self._has_sign_word else self.book.sign_bits
        return [(self.step // book.group, book.factor_bits), (self.step // book.width, book.index_bits - 8), (signs, 1)]

    @property
    def _row_bytes(self) -> int:
        extra_bytes: int = ceil_div(sum(count * bits for count, bits in self._extras) - self._spare_bits, 8)
        return 4 * self._words + extra_bytes

    def pack(self, panels: Array) -> Array:
        parts = self.book.split(panels.reshape(-1, self.dtype.itemsize))
        factors, indices, signs = (part.reshape(8 * len(part), -1) for part in parts[1:])
        extras, at = np.zeros(len(signs), np.uint32), 0
        for fields, (count, bits) in zip((factors, indices >> 8, signs & 1), self._extras, strict=True):
            for index in range(count):
                extras |= fields[:, index].astype(np.uint32) << at
                at += bits
        planes = [*indices.astype(np.uint8).view(np.uint32).T]
        if self._has_sign_word:
            word = functools.reduce(operator.or_, (_SIGN_PLACES.take(signs[:, i]) << i for i in range(4)))
            planes.append(word & 0x0FFFFFFF | extras << 28 if self._spare_bits else word)
        extras >>= self._spare_bits
        planes += [(extras >> 8 * i).astype(np.uint8) for i in range(self._row_bytes - 4 * self._words)]

        def across(plane: Array) -> Array:
            """With a number for each row and block, or span, to bytes [panels, blocks or spans, n]."""
            return _lanes(plane.reshape(len(panels), self.width, -1)).reshape(
                len(panels), -1, self.width * plane.itemsize
            )

        heads, body = across(parts.scale), np.concatenate([across(plane) for plane in planes], axis=2)
        return np.concatenate([heads, body.reshape(*heads.shape[:2], -1)], axis=2).reshape(len(panels), -1)

    def _read(self, panel: Pointer, block: Tile) -> tuple[list[Tile], list[tuple[Tile, Tile | None]]]:
        book, width = self.book, self.width
        span, at = self._locate(panel, block)
        words = simd.load(simd.cast(at, np.uint32), width, self._words, width)
        signs = words[self._words - 1]
        extras = signs >> 28 if self._spare_bits else simd.full(0, np.uint32, width)
        for index in range(4 * self._words, self._row_bytes):
            byte = simd.load(at + index * width, width).astype(np.uint32)
            extras |= byte << self._spare_bits + 8 * (index - 4 * self._words)
        factor_bits, high_bits, _ = (count * bits for count, bits in self._extras)
        if not self._has_sign_word:
            signs = (extras >> factor_bits + high_bits) * (0xFFFFFFFF // ((1 << book.sign_bits) - 1))
        elif self._spare_bits:
            parity = functools.reduce(lambda bits, shift: bits ^ bits << shift, (16, 8, 4), signs << 4)
            signs = signs & 0x0FFFFFFF | parity & 0xF0000000

        table, vectors = tuple(level + self._zero for level in book.table), []
        for quad, places in enumerate(self._look_up(words, extras >> factor_bits)):
            sign = _shifted(signs, 3 - quad // 2 - quad % 2 * 4) & _bytes(8)
            vectors.append(bytewise.lookup(table, (places | sign).view(np.uint8)))
        scale = simd.from_half(simd.load(simd.cast(span, np.uint16), width)) * book.unit
        factors = [extras >> first & (1 << book.factor_bits) - 1 for first in range(0, factor_bits, book.factor_bits)]
        return vectors, [(scale * (2 * factor + 1).view(np.int32).astype(np.float32), None) for factor in factors]

    def _look_up(self, words: Tile, high: Tile) -> list[Tile]:
        """For each four columns of a block, the places of their weights among the levels, a byte each."""
        book, bits = self.book, self.book.index_bits - 8
        # An entry is 16 bits, with a nibble for each of four columns, or for a column of each half of eight.
        columns = book.entries[:, :4] | book.entries[:, 4:] << 2 if book.width == 8 else book.entries
        table = (columns @ (1 << np.array([0, 8, 4, 12]))).astype(np.uint16)
        high |= high << 16 - 2 * bits
        entries = {}
        for first in (0, 1, 4, 5)[: 16 // book.width]:  # two at once, in the halves of a lane
            low = words[first // 4] >> first % 4 * 8 & 0x00FF00FF
            indices = low | high << 8 - first * bits & ((1 << bits) - 1) * 0x01000100
            both = bytewise.take(table, indices.view(np.uint16)).view(np.uint32)
            swapped = (both ^ both >> 12) & 0xF0F0
            both = both ^ swapped ^ swapped << 12  # one entry in the low nibbles, and one in the high
            entries[first], entries[first + 2] = both, both >> 4
        if book.width == 4:
            return [entries[quad] & _bytes(7) for quad in range(8)]
        return [entries[quad // 2] >> quad % 2 * 2 & _bytes(3) for quad in range(8)]


Layout: TypeAlias = Floats | Quantized
PANELS = "cpu panels"  # a Weight whose parts are uint8 [panels, bytes] and the width of a panel


def layout_for(dtype: DType) -> Layout:
    """The one that suits this CPU."""
    form = current_form()
    if dtype.quantized:  # a tile needs registers for its sums and, twice over, for a block's products
        return _layout(dtype, 8 if form.arm else 16)
    return _layout(dtype, 32 if form.lanes == 16 else 16)


def layout_of(weight: ops.Weight) -> Layout:
    return _layout(weight.dtype, weight.parts[1])


@functools.cache
def _layout(dtype: DType, width: int) -> Layout:
    return (Indexed if dtype in quants.CODEBOOKS else Quantized if dtype.quantized else Floats)(dtype, width)


def widen(stored: Tile, dtype: DType) -> Tile:
    """float32 from numbers as a tensor of `dtype` stores them."""
    return stored if dtype == "float32" else simd.from_half(stored) if dtype == "float16" else simd.from_bfloat(stored)


def _lanes(array: Array) -> Array:
    """[..., width, n] to the bytes of [..., n, width]."""
    return np.ascontiguousarray(array.swapaxes(-1, -2)).reshape(*array.shape[:-2], -1).view(np.uint8)


def _shifted(tile: Tile, left: int) -> Tile:
    return tile << left if left >= 0 else tile >> -left


def _bytes(mask: int) -> int:
    return mask * 0x01010101
