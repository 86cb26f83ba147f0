"""What the bytes of the quantised types mean, in NumPy.

They are all one formula, `weight = scale * levels[code] - offset`, with a scale and an offset for each group of
16 or 32 weights. `unpack` gives those parts with no loss, so a backend can repack every type for one kernel.
The types of `codebooks` are smaller than their codes, so a backend should keep their indices instead.
"""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.codebooks import CODEBOOKS as CODEBOOKS
from gpucore.core.codebooks import Codebook as Codebook
from gpucore.core.codebooks import codebook_constants as codebook_constants
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import DtypeMismatch, ShapeMismatch

_SLAB = 1 << 18  # weights dequantised at a time, so that the temporaries stay in cache
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # so a scale is half of what its E8M0 says
_HALF_E8M0 = np.ldexp(np.float32(1), np.arange(256) - 128)


@attrs.frozen
class Scheme:
    """How a quantised type codes its weights."""

    bits: int  # of a code
    group: int  # weights that share a scale and an offset
    zero: int  # `levels[code]` is `code - zero`, unless there is a table
    has_offset: bool
    table: tuple[int, ...] | None = None  # the levels of the IQ types and MXFP4, which are not evenly spaced

    @property
    def levels(self) -> Array:
        """The int8 that each code stands for."""
        return np.array(self.table or range(-self.zero, (1 << self.bits) - self.zero), np.int8)


@attrs.frozen(eq=False)
class Unpacked:
    """Rows of `n` weights, in order, as `scale * values - offset`, which is exact in float32.

    Scales and offsets are also kept as the file factors them, a float16 for each block of `dtype.block` weights
    times a small integer for each group, since that is their most compact form.
    """

    scheme: Scheme
    codes: Array  # uint8 [..., n], below 2**bits
    block_scale: Array  # float16 [..., n / block]; float32 in MXFP4, and with a codebook
    group_scale: Array  # int8 [..., n / group]; ones where a block is one group
    block_offset: Array  # as the two above; zeros in a scheme with no offset
    group_offset: Array

    @property
    def values(self) -> Array:
        """int8 [..., n]: the level of each code."""
        if self.scheme.table:
            return self.scheme.levels.take(self.codes)
        return (self.codes - np.uint8(self.scheme.zero)).view(np.int8)

    @property
    def scale(self) -> Array:
        """float32 [..., n / group]."""
        return _spread(self.block_scale, self.group_scale)

    @property
    def offset(self) -> Array:
        """float32 [..., n / group]."""
        return _spread(self.block_offset, self.group_offset)


def scheme_of(dtype: DType) -> Scheme:
    """How `dtype` codes its weights."""
    _expect_quantized(dtype)
    if book := CODEBOOKS.get(dtype):
        return Scheme(4, book.group, 0, False, book.table)
    return _FORMATS[dtype].scheme


def unpack(dtype: DType, blocks: Array) -> Unpacked:
    """The parts of `blocks`, uint8 [..., bytes of a row]."""
    scheme, flat = scheme_of(dtype), _flat(dtype, blocks)
    rows, per_row = blocks.shape[:-1], blocks.shape[-1] // dtype.itemsize
    groups = dtype.block // scheme.group

    def part(array: Array | int, per_block: int, kind: type) -> Array:
        whole = np.broadcast_to(array, (len(flat), per_block))
        return whole.astype(kind, order="C").reshape(*rows, per_row * per_block)

    block_offset: Array | int
    group_offset: Array | int
    if book := CODEBOOKS.get(dtype):
        indexed = book.split(flat)
        codes, scale, group_scale = book.codes(indexed), indexed.scale * np.float32(book.unit), 2 * indexed.factors + 1
        block_offset, group_offset = 0, 0
    else:
        form, records = _FORMATS[dtype], _records(dtype, flat)
        codes, group_scale, group_offset = form.integers(records)
        block_offset = form.offset_sign * records["offset"] if scheme.has_offset else 0
        scale = _HALF_E8M0[records["exponent"]] if dtype is dtypes.mxfp4 else records["scale"]
    return Unpacked(
        scheme,
        part(codes, dtype.block, np.uint8),
        part(scale, 1, scale.dtype.type),
        part(group_scale, groups, np.int8),
        part(block_offset, 1, np.float16),
        part(group_offset, groups, np.int8),
    )


def dequantize(dtype: DType, blocks: Array) -> Array:
    """The float32 weights [..., n] in `blocks`, uint8 [..., bytes of a row]."""
    flat = _flat(dtype, blocks)
    weights = np.empty((len(flat), dtype.block), np.float32)
    step = _SLAB // dtype.block
    for start in range(0, len(flat), step):
        parts = unpack(dtype, flat[start : start + step].reshape(-1))
        groups = weights[start : start + step].reshape(-1, parts.scheme.group)
        np.multiply(parts.values.reshape(groups.shape), parts.scale[:, None], out=groups)
        if parts.scheme.has_offset:
            groups -= parts.offset[:, None]
    return weights.reshape(*blocks.shape[:-1], blocks.shape[-1] // dtype.itemsize * dtype.block)


def random_blocks(dtype: DType, shape: tuple[int, ...], rng: np.random.Generator, std: float = 0.02) -> Array:
    """Blocks for weights of `shape`, with every code and scale random, a mean near 0 and a deviation near `std`."""
    blocks = rng.integers(0, 256, dtype.storage_shape(shape), np.uint8)
    if not len(flat := _flat(dtype, blocks)):
        return blocks
    size = rng.uniform(0.5, 1.5, (len(flat), 1))
    if book := CODEBOOKS.get(dtype):
        book.set_scale(flat, np.ones_like(size))
        book.set_scale(flat, size * rng.choice([-1, 1], size.shape) * std / _root_mean_square(dtype, flat))
        return blocks
    form, records = _FORMATS[dtype], _records(dtype, flat)
    if dtype is dtypes.mxfp4:
        records["exponent"] = 128 + np.round(np.log2(size * std / form.scheme.levels.std()))
        return blocks
    if form.scheme.has_offset:
        # A group's scale and offset are drawn from one range, so this ratio centres the weights.
        centre = form.offset_sign * form.scheme.levels.mean()
        records["offset"] = centre
    else:
        size *= rng.choice([-1, 1], size.shape)
    records["scale"] = 1
    records["scale"] = size * std / _root_mean_square(dtype, flat)
    if form.scheme.has_offset:
        records["offset"] = records["scale"] * centre
    return blocks


def _root_mean_square(dtype: DType, flat: Array) -> float:
    """Of the weights in the first few blocks."""
    return math.sqrt(np.square(dequantize(dtype, flat[:256])).mean())


def _spread(per_block: Array, per_group: Array) -> Array:
    groups = per_group.shape[-1] // max(per_block.shape[-1], 1)
    return np.asarray(np.repeat(per_block.astype(np.float32), groups, axis=-1) * per_group)


def _flat(dtype: DType, blocks: Array) -> Array:
    """`blocks` with a row for each; a view, if they are contiguous."""
    _expect_quantized(dtype)
    if not blocks.ndim or blocks.shape[-1] % dtype.itemsize:
        raise ShapeMismatch(f"rows of {dtype} hold whole blocks of {dtype.itemsize} bytes, unlike shape {blocks.shape}")
    return dtype.encode(blocks).reshape(-1, dtype.itemsize)


def _records(dtype: DType, flat: Array) -> Array:
    """A view of those rows with named fields."""
    return flat.reshape(-1).view(_FORMATS[dtype].record)


def _bits(packed: Array, width: int, run: int) -> Array:
    """Fields of `width` bits from [blocks, bytes]. Each `run` of bytes gives all its lowest fields, then the next."""
    # NumPy is slow along short axes, so the arithmetic is on flat bytes, and a run moves as one element.
    (blocks, size), whole_run = packed.shape, np.dtype((np.void, run))
    flat = np.ascontiguousarray(packed.view(whole_run)).reshape(-1).view(np.uint8)
    runs = [(flat >> shift & (1 << width) - 1).view(whole_run) for shift in range(0, 8, width)]
    return np.stack(runs, axis=1).view(np.uint8).reshape(blocks, size * len(runs))


# Each of these takes records to (codes, group scales, group offsets).
_Integers = tuple[Array, Array | int, Array | int]


def _four_bit(block: Array) -> _Integers:
    return _bits(block["low"], 4, 16), 1, 1


def _five_bit(block: Array) -> _Integers:
    return _bits(block["low"], 4, 16) | np.unpackbits(block["high"], axis=1, bitorder="little") << 4, 1, 1


def _eight_bit(block: Array) -> _Integers:
    return block["low"] ^ 0x80, 1, 0


def _q2_k(block: Array) -> _Integers:
    return _bits(block["low"], 2, 32), block["groups"] & 15, block["groups"] >> 4


def _q3_k(block: Array) -> _Integers:
    scales = _bits(block["groups"], 4, 8) | _bits(block["groups_high"], 2, 4) << 4
    return _bits(block["low"], 2, 32) | _bits(block["high"], 1, 32) << 2, scales.view(np.int8) - 32, 0


def _q4_k(block: Array) -> _Integers:
    # Six bits each. Groups 0 to 3 have bytes of their own, whose top two bits complete the nibbles of groups 4 to 7.
    scales, offsets, nibbles = np.split(block["groups"], 3, axis=1)
    return (
        _bits(block["low"], 4, 32),
        np.hstack([scales & 63, scales >> 6 << 4 | nibbles & 15]),
        np.hstack([offsets & 63, offsets >> 6 << 4 | nibbles >> 4]),
    )


def _q5_k(block: Array) -> _Integers:
    low, scales, offsets = _q4_k(block)
    return low | _bits(block["high"], 1, 32) << 4, scales, offsets


def _q6_k(block: Array) -> _Integers:
    return _bits(block["low"], 4, 64) | _bits(block["high"], 2, 32) << 4, block["groups"].view(np.int8), 0


def _iq4_xs(block: Array) -> _Integers:
    scales = _bits(block["groups"], 4, 1) | _bits(block["groups_high"], 2, 1) << 4
    return _bits(block["low"], 4, 16), scales.view(np.int8) - 32, 0


@attrs.frozen
class _Format:
    scheme: Scheme
    record: np.dtype[Any]
    integers: Callable[[Array], _Integers]
    offset_sign: int


def _format(
    dtype: DType,
    integers: Callable[[Array], _Integers],
    bits: int,
    group: int,
    fields: dict[str, int],
    table: tuple[int, ...] | None = None,
) -> tuple[DType, _Format]:
    """`fields` gives a block's parts in order, with their bytes."""
    halves = ("scale", "offset")
    record = np.dtype([(name, "<f2", (1,)) if name in halves else (name, "u1", (n,)) for name, n in fields.items()])
    has_offset = "offset" in fields
    scheme = Scheme(bits, group, 0 if has_offset or table else 1 << bits - 1, has_offset, table)
    # Q4_1 and Q5_1 store a minimum to add; the K types store an offset to subtract.
    return dtype, _Format(scheme, record, integers, -1 if dtype.block == group else 1)


_FORMATS = dict(
    [
        _format(dtypes.q4_0, _four_bit, 4, 32, {"scale": 2, "low": 16}),
        _format(dtypes.q4_1, _four_bit, 4, 32, {"scale": 2, "offset": 2, "low": 16}),
        _format(dtypes.q5_0, _five_bit, 5, 32, {"scale": 2, "high": 4, "low": 16}),
        _format(dtypes.q5_1, _five_bit, 5, 32, {"scale": 2, "offset": 2, "high": 4, "low": 16}),
        _format(dtypes.q8_0, _eight_bit, 8, 32, {"scale": 2, "low": 32}),
        _format(dtypes.q2_k, _q2_k, 2, 16, {"groups": 16, "low": 64, "scale": 2, "offset": 2}),
        _format(dtypes.q3_k, _q3_k, 3, 16, {"high": 32, "low": 64, "groups": 8, "groups_high": 4, "scale": 2}),
        _format(dtypes.q4_k, _q4_k, 4, 32, {"scale": 2, "offset": 2, "groups": 12, "low": 128}),
        _format(dtypes.q5_k, _q5_k, 5, 32, {"scale": 2, "offset": 2, "groups": 12, "high": 32, "low": 128}),
        _format(dtypes.q6_k, _q6_k, 6, 16, {"low": 128, "high": 64, "groups": 16, "scale": 2}),
        _format(dtypes.iq4_nl, _four_bit, 4, 32, {"scale": 2, "low": 16}, _NON_LINEAR),
        _format(dtypes.iq4_xs, _iq4_xs, 4, 32, {"scale": 2, "groups_high": 2, "groups": 4, "low": 128}, _NON_LINEAR),
        _format(dtypes.mxfp4, _four_bit, 4, 32, {"exponent": 1, "low": 16}, _DOUBLED_E2M1),
    ]
)
QUANTIZED = (*_FORMATS, *CODEBOOKS)


def _expect_quantized(dtype: DType) -> None:
    if dtype not in QUANTIZED:
        raise DtypeMismatch(f"{dtype} is not a quantised type; those are {', '.join(map(str, QUANTIZED))}")
