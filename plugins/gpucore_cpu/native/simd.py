"""Operations on tiles, for tasks and for inline functions.

Shapes (`lanes`, `rows`) and types must be constants: literals, globals, attributes of a constant argument, or what an
inline function computed from those. Strides count elements. No access needs alignment.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from gpucore_cpu.native import unmasked
from gpucore_cpu.native.compiler import inline
from gpucore_cpu.native.forms import current_form
from gpucore_cpu.native.tiles import Operand, Pointer, Tile, broadcast, builder, call, llvm_type, shuffle, tile_of

_I32 = ir.IntType(32)
Index = Tile | int


def _suffix(tile: Tile) -> str:
    """How the name of an LLVM intrinsic spells the type of a row."""
    element = f"{'f' if tile.dtype.kind == 'f' else 'i'}{8 * tile.dtype.itemsize}"
    return element if tile.lanes == 1 else f"v{tile.lanes}{element}"


def lanewise(name: str, *operands: Operand) -> Tile:
    """One of LLVM's intrinsics, whose operands and result have one type."""
    first, *others = broadcast(*operands)
    return first.map(lambda *rows: call(f"llvm.{name}.{_suffix(first)}", rows[0].type, *rows), *others)


# Making tiles


@inline
def lanes(registers: int = 1) -> int:
    """The float32 values in so many of this CPU's vector registers."""
    return current_form().lanes * registers


@inline
def full(value: Operand, dtype: DTypeLike, lanes: int, rows: int = 1) -> Tile:
    return tile_of(value, dtype).expand(lanes, rows)


@inline
def iota(lanes: int) -> Tile:
    """0, 1, 2, ... as int32."""
    return constant(range(lanes), np.int32)


@inline
def within(lanes: int, count: Index) -> Tile:
    """True in the first `count` lanes."""
    limit: Tile = minimum(count, lanes)
    return iota(lanes) < limit


def constant(values: Sequence[float], dtype: DTypeLike) -> Tile:
    return Tile(np.dtype(dtype), (llvm_type(dtype, len(values))(list(values)),))


def stack(tiles: Sequence[Tile]) -> Tile:
    """The rows of all the tiles."""
    return Tile(tiles[0].dtype, tuple(row for tile in tiles for row in tile.rows))


def join(tiles: Sequence[Tile]) -> Tile:
    """Tiles side by side; their number is a power of two."""
    if len(tiles) == 1:
        return tiles[0]
    left, right = join(tiles[: len(tiles) // 2]), join(tiles[len(tiles) // 2 :])
    return left.map(lambda a, b: shuffle(a, b, range(2 * left.lanes)), right)


def pick(tile: Tile, lanes: Sequence[int]) -> Tile:
    """The given lanes of each row."""
    return lane(tile, lanes[0]) if len(lanes) == 1 else tile.map(lambda row: shuffle(row, row, lanes))


def split(tile: Tile, lanes: int) -> list[Tile]:
    """Undo `join`."""
    return [tile] if lanes == tile.lanes else [pick(tile, range(i, i + lanes)) for i in range(0, tile.lanes, lanes)]


def interleave(a: Tile, b: Tile) -> Tile:
    """Lanes from each in turn."""
    return a.map(lambda x, y: shuffle(x, y, [i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)]), b)


def deinterleave(tile: Tile) -> tuple[Tile, Tile]:
    """The even lanes and the odd."""
    return pick(tile, range(0, tile.lanes, 2)), pick(tile, range(1, tile.lanes, 2))


@inline
def transpose(square: Tile) -> Tile:
    half = square.lanes // 2
    for _ in range(half.bit_length()):
        square = stack([part for i in range(half) for part in split(interleave(square[i], square[i + half]), 2 * half)])
    return square


@inline
def lane(tile: Tile, index: Index) -> Any:
    """One lane of each row."""
    return tile.map(lambda row: builder().extract_element(row, tile_of(index, np.int32).value))


# Memory


@inline
def load(
    source: Pointer,
    lanes: int,
    rows: int = 1,
    stride: Index = 0,
    count: Index | None = None,
    height: Index | None = None,
) -> Tile:
    """A tile from memory. Lanes from `count` on are zero, rows from `height` on repeat the last: neither is read."""
    blank = full(0, source.dtype, lanes)
    kind, loaded = blank.value.type, []
    for row in range(rows):
        start = source + (row if height is None else minimum(row, height - 1)) * stride
        at = start.to(kind)
        if count is None:
            loaded.append(builder().load(at, align=1))
        elif not current_form().x86:
            loaded.append(unmasked.load(start, lanes, tile_of(count, np.int64)))
        else:
            mask = within(lanes, count).value
            loaded.append(call(f"llvm.masked.load.{_suffix(blank)}.p0", kind, at, _I32(1), mask, blank.value))
    return Tile(source.dtype, tuple(loaded))


def columns(source: Pointer, count: int, rows: int, stride: Index) -> list[Tile]:
    """So many neighbouring columns from memory, for broadcasting. NEON multiplies by a lane, so it loads rows."""
    if not current_form().arm:
        return [load(source + index, 1, rows, stride) for index in range(count)]
    return split(load(source, count, rows, stride), 1)


@inline
def store(
    target: Pointer, tile: Tile, stride: Index = 0, count: Index | None = None, height: Index | None = None
) -> None:
    """Write a tile, converted to the target's type, or only its first `count` lanes and `height` rows."""
    tile = tile.astype(target.dtype)

    def write(row: int) -> None:
        at = (target + row * stride).to(tile.rows[row].type)
        if count is None:
            builder().store(tile.rows[row], at, align=1)
        elif not current_form().x86:
            unmasked.store(target + row * stride, tile[row], tile_of(count, np.int64))
        else:
            mask = within(tile.lanes, count).value
            call(f"llvm.masked.store.{_suffix(tile)}.p0", ir.VoidType(), tile.rows[row], at, _I32(1), mask)

    for row in range(len(tile.rows)):
        if height is None:
            write(row)
        else:
            with builder().if_then((tile_of(height, np.int64) > row).value, likely=True):
                write(row)


@inline
def prefetch(address: Pointer, lines: int = 1, level: int = 1) -> None:
    """Start bringing so many 64-byte lines into a level of the cache. Any address is safe."""
    for line in range(lines):
        at = (cast(address, np.uint8) + 64 * line).value
        call("llvm.prefetch.p0", ir.VoidType(), at, _I32(0), _I32(4 - level), _I32(1))


@inline
def scratch(dtype: DTypeLike, count: int) -> Pointer:
    """Uninitialised room on this thread's stack, until the function returns. Keep it to some tens of KiB."""
    with builder().goto_entry_block():
        room = builder().alloca(ir.ArrayType(llvm_type(dtype), count))
    room.align = 64
    return Pointer(np.dtype(dtype), builder().bitcast(room, llvm_type(dtype).as_pointer()))


@inline
def cast(address: Pointer | Index, dtype: DTypeLike) -> Pointer:
    """A pointer to another type, from a pointer or an integer address."""
    if isinstance(address, Pointer):
        return Pointer(np.dtype(dtype), address.to(llvm_type(dtype)))
    return Pointer(np.dtype(dtype), builder().inttoptr(tile_of(address, np.int64).value, llvm_type(dtype).as_pointer()))


@inline
def present(address: Pointer) -> Any:
    """False for an empty array, which can thus stand for an argument that is left out."""
    return as_integer(address) != 0


@inline
def as_integer(address: Pointer) -> Any:
    return Tile(np.dtype(np.int64), (builder().ptrtoint(address.value, ir.IntType(64)),))


# Types


@inline
def convert(tile: Operand, dtype: DTypeLike) -> Tile:
    """Each value as another type. Floats lose their fraction, and must fit."""
    return tile_of(tile, dtype)


@inline
def bitcast(tile: Tile, dtype: DTypeLike) -> Tile:
    """The bytes of each row as another type."""
    return tile.view(dtype)


@inline
def from_half(bits: Tile) -> Tile:
    """float32 from the bits of float16, which memory holds as uint16."""
    if current_form().halves:
        return bits.view(np.float16).astype(np.float32)
    wide = bits.astype(np.uint32)
    size = (wide & 0x7FFF).view(np.int32)
    normal = ((size << 13) + where(size >= 0x7C00, full(224 << 23, np.int32, 1), 112 << 23)).view(np.float32)
    magnitude = where(size < 0x400, size.astype(np.float32) * 2.0**-24, normal)
    return (magnitude.view(np.uint32) | (wide & 0x8000) << 16).view(np.float32)


@inline
def to_half(values: Tile) -> Tile:
    """The bits of the nearest float16."""
    if current_form().halves:
        return values.astype(np.float16).view(np.uint16)
    size = absolute(values).view(np.int32)
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (absolute(values) + 0.5).view(np.int32) - (126 << 23)  # the sum rounds to units of 2**-24
    magnitude = where(size < 113 << 23, subnormal, where(size > 255 << 23, 0x7E00, minimum(normal, 0x7C00)))
    return (magnitude | values.view(np.int32) >> 16 & 0x8000).astype(np.uint16)


@inline
def from_bfloat(bits: Tile) -> Tile:
    """float32 from the bits of bfloat16."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


@inline
def to_bfloat(values: Tile) -> Tile:
    """The bits of the nearest bfloat16."""
    bits = values.view(np.uint32)
    return where(values == values, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FC0).astype(np.uint16)


# Arithmetic


@inline
def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """`a * b + c`, in one instruction where there is one."""
    return lanewise("fmuladd", a, b, c)


@inline
def where(mask: Tile, yes: Operand, no: Operand) -> Tile:
    first, second = broadcast(yes, no)
    shape = max(mask.lanes, first.lanes), max(len(mask.rows), len(first.rows))
    return mask.expand(*shape).map(builder().select, first.expand(*shape), second.expand(*shape), dtype=first.dtype)


@inline
def maximum(a: Operand, b: Operand) -> Any:
    """The larger, or `b` if either is NaN."""
    first, second = broadcast(a, b)
    return where(first > second, first, second)


@inline
def minimum(a: Operand, b: Operand) -> Any:
    """The smaller, or `b` if either is NaN."""
    first, second = broadcast(a, b)
    return where(first < second, first, second)


@inline
def clamp(x: Operand, low: Operand, high: Operand) -> Any:
    return minimum(maximum(x, low), high)


@inline
def absolute(tile: Tile) -> Tile:
    return lanewise("fabs", tile) if tile.dtype.kind == "f" else where(tile < 0, -tile, tile)


@inline
def sqrt(tile: Tile) -> Tile:
    return lanewise("sqrt", tile)


_ROUNDER = 1.5 * 2**23  # adding this leaves a float32 no bits for a fraction


@inline
def nearest(tile: Tile) -> Tile:
    """The nearest int32 to float32 values below 2**22; ties go to even."""
    return (tile + _ROUNDER).view(np.int32) - int(np.float32(_ROUNDER).view(np.int32))


def polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Highest power first."""
    return functools.reduce(lambda acc, c: fma(acc, x, c), coefficients[1:], tile_of(coefficients[0], x.dtype))


@inline
def exp(x: Tile) -> Tile:
    """e**x for float32, within 3e-7 of itself. It is 0 below -87.7 and infinite above 88.4."""
    x = minimum(89.0, maximum(-88.0, x))
    rounded = fma(x, 1.442695041, _ROUNDER + 127)
    power = rounded - (_ROUNDER + 127)
    rest = fma(power, -1.428606765e-6, fma(power, -0.693145752, x))
    series = polynomial(rest, (0.00829031, 0.04189793, 0.16667636, 0.4999915, 0.9999997, 1.0))
    return series * (rounded.view(np.int32) << 23).view(np.float32)


@inline
def log(x: Tile) -> Tile:
    """The natural logarithm of positive, normal float32."""
    power = (x.view(np.int32) - 0x3F3504F3) >> 23  # leaves a fraction between the roots of 1/2 and 2
    fraction = (x.view(np.int32) - (power << 23)).view(np.float32)
    ratio = (fraction - 1) / (fraction + 1)
    series = polynomial(ratio * ratio, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2))
    return fma(power.astype(np.float32), math.log(2), series * ratio)


@inline
def cos_sin(angle: Tile) -> tuple[Tile, Tile]:
    """Of float32 angles up to 2**22. Whole half turns are taken off in float64."""
    turns = nearest(angle * (1 / math.pi))
    rest = (angle.astype(np.float64) - turns.astype(np.float64) * math.pi).astype(np.float32)
    sign = (1 - (turns & 1) * 2).astype(np.float32)
    even, odd = ([(-1) ** n / math.factorial(2 * n + first) for n in range(7, -1, -1)] for first in (0, 1))
    return polynomial(rest * rest, even) * sign, polynomial(rest * rest, odd) * rest * sign


def _fold(tile: Tile, combine: Any) -> Tile:
    return tile if tile.lanes == 1 else _fold(combine(*split(tile, tile.lanes // 2)), combine)


@inline
def total(tile: Tile) -> Any:
    """The sum of each row."""
    return _fold(tile, lambda a, b: a + b)


@inline
def totals(tile: Tile) -> Tile:
    """The sum of each row, as one row, for at least as many lanes as rows. It takes a third of `total`'s work."""
    square = functools.reduce(Tile.__add__, split(tile, len(tile.rows)))
    rows = [square[i] for i in range(square.lanes)]
    while len(rows) > 1:
        halves = [deinterleave(join(rows[i : i + 2])) for i in range(0, len(rows), 2)]
        rows = [even + odd for even, odd in halves]
    return rows[0]


@inline
def largest(tile: Tile) -> Any:
    """The maximum of each row."""
    return _fold(tile, maximum)


@inline
def bitmask(mask: Tile) -> Any:
    """Up to 64 comparisons a row as the bits of an int64, lane 0 lowest. It is zero if none holds."""
    packed = ir.IntType(mask.lanes)
    return mask.map(lambda row: builder().zext(builder().bitcast(row, packed), ir.IntType(64)), dtype=np.int64)
