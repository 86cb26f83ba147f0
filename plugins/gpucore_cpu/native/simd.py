"""Operations on tiles, for tasks and for inline functions.

Shapes (`lanes`, `rows`) and types must be constants: literals, globals, attributes of a constant argument, or what an
inline function computed from those. Strides count elements. No access needs alignment.
"""

import functools
import math
import zlib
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
_MOST_PERMUTED = 1024  # entries of a table. Past this a load for each lane is faster, on Zen 5.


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
    return Tile(np.dtype(np.int64), (builder().ptrtoint(address.value, ir.IntType(64)),)) != 0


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


# Bytes


def _x86(name: str, dtype: DTypeLike, first: Tile, *others: Tile) -> Tile:
    """An intrinsic on whole registers, under its AVX2 or its AVX-512 name."""
    width = current_form().lanes
    name = f"llvm.x86.avx512.{name}.{32 * width}" if width == 16 or name == "vpdpbusd" else f"llvm.x86.avx2.{name}"
    result = llvm_type(dtype, 4 * width // np.dtype(dtype).itemsize)
    return first.map(lambda *rows: call(name, result, *rows), *others, dtype=dtype)


def _neon(name: str, dtype: DTypeLike, first: Tile, *others: Tile) -> Tile:
    result = llvm_type(dtype, 16 // np.dtype(dtype).itemsize)
    return first.map(lambda *rows: call(f"llvm.aarch64.neon.{name}", result, *rows), *others, dtype=dtype)


def _registers(tile: Tile) -> list[Tile]:
    return split(tile, 4 * current_form().lanes // tile.dtype.itemsize)


@inline
def lookup(table: tuple[int, ...], codes: Tile) -> Tile:
    """`table[code]` as uint8, for 16 entries and whole registers of uint8 codes."""
    entries = constant(table * (current_form().lanes // 4), np.uint8).expand(lanes(4), len(codes.rows))
    if current_form().x86:
        return join([_x86("pshuf.b", np.uint8, entries, part) for part in _registers(codes)])
    if current_form().arm:
        return join([_neon("tbl1.v16i8", np.uint8, entries, part) for part in _registers(codes)])
    choices = [tile_of(entry, np.uint8) for entry in table]
    for bit in (1, 2, 4, 8):
        choices = [where(codes & bit != 0, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def take(table: np.ndarray[Any, Any], indices: Tile) -> Tile:
    """`table[index]`, for a row of whole registers. Both are uint16, and the table has 64, 128, 256, ... entries."""
    if lanes() != 16 or len(table) > _MOST_PERMUTED:
        return _gather(table, indices)

    def select(entries: np.ndarray[Any, Any], at: Tile) -> Tile:
        low, high = np.split(entries, 2)
        if len(entries) > 64:
            return where(at & len(low) != 0, select(high, at), select(low, at))
        return _x86(
            "vpermi2var.hi", np.uint16, constant(low.tolist(), np.uint16), at, constant(high.tolist(), np.uint16)
        )

    return join([select(table, part) for part in _registers(indices)])


def _gather(table: np.ndarray[Any, Any], indices: Tile) -> Tile:
    """A load for each lane, which is faster than the instructions that gather."""
    module, name = builder().module, f"table_{zlib.crc32(table.tobytes()):x}"
    if name not in module.globals:
        values = ir.ArrayType(llvm_type(table.dtype), len(table))(table.tolist())
        variable = ir.GlobalVariable(module, values.type, name)
        variable.initializer, variable.global_constant, variable.linkage = values, True, "private"
    start = Pointer(table.dtype, builder().bitcast(module.globals[name], llvm_type(table.dtype).as_pointer()))
    room = scratch(indices.dtype, indices.lanes)
    store(room, indices)
    # Loading an index is faster than extracting it from a register, so LLVM must forget what it stored.
    builder().asm(ir.FunctionType(ir.VoidType(), [room.value.type]), "", "r,~{memory}", [room.value], side_effect=True)

    def eight(first: int) -> Tile:
        row = full(0, table.dtype, 8).value
        for place in range(8):
            row = builder().insert_element(row, start[room[first + place]].value, _I32(place))
        return Tile(table.dtype, (row,))

    return join([eight(first) for first in range(0, indices.lanes, 8)])


def dots(sums: Tile, pairs: Sequence[tuple[Tile, Tile]], bits: int = 8) -> Tile:
    """Add to each int32 lane of `sums` the products of the four bytes at its place in each pair `(a, b)`. Exact.

    `sums` has whole registers. `b` is int8 from -127 to 127; a column of int32 stands for the same four bytes in
    every lane. `a` is uint8 below `2**bits`, or int8. With VNNI, uint8 is one instruction and int8 two. Without, int8
    and up to seven bits are about twice as fast as all of uint8, and fewer bits let several pairs add up in int16.
    """
    height, kind = len(sums.rows), pairs[0][0].dtype

    def quads(tile: Tile) -> list[Tile]:
        return _registers(tile.view(np.int32).expand(sums.lanes, height))

    lefts = zip(*(quads(a) for a, _ in pairs), strict=True)
    rights = zip(*(quads(b) for _, b in pairs), strict=True)
    form = current_form()
    add = _dots_vnni if form.vnni else _dots_int16 if form.x86 else _dots_neon if form.arm else _dots_generic
    return join(
        [
            add(part, [(a.view(kind), b.view(np.int8)) for a, b in zip(left, right, strict=True)], bits)
            for part, left, right in zip(_registers(sums), lefts, rights, strict=True)
        ]
    )


def _dots_vnni(sums: Tile, pairs: list[tuple[Tile, Tile]], bits: int) -> Tile:
    def add(to: Tile, a: Tile, b: Tile) -> Tile:
        return _x86("vpdpbusd", np.int32, to, a.view(np.int32), b.view(np.int32))

    for a, b in pairs:
        if a.dtype == np.int8:
            bias = full(0x80, np.uint8, a.lanes, len(a.rows))
            a, sums = a.view(np.uint8) ^ bias, sums - add(sums * 0, bias, b)
        sums = add(sums, a, b)
    return sums


def _dots_int16(sums: Tile, pairs: list[tuple[Tile, Tile]], bits: int) -> Tile:
    # Two products are summed in int16, where the unsigned byte may reach 128 but no more.
    if pairs[0][0].dtype == np.int8:
        pairs, bits = [(absolute(a), _with_sign(b, a)) for a, b in pairs], 7
    elif bits == 8:
        pairs, bits = [(a & part, b) for a, b in pairs for part in (0x7F, 0x80)], 7
    products = [_x86("pmaddubs.w" if lanes() == 16 else "pmadd.ub.sw", np.int16, a, b) for a, b in pairs]
    ones, run = full(1, np.int16, lanes(2), len(sums.rows)), 1 << 7 - bits
    for start in range(0, len(products), run):
        short = functools.reduce(Tile.__add__, products[start : start + run])
        sums += _x86("pmaddw.d" if lanes() == 16 else "pmadd.wd", np.int32, short, ones)
    return sums


def _with_sign(values: Tile, signs: Tile) -> Tile:
    return where(signs < 0, -values, values) if lanes() == 16 else _x86("psign.b", np.int8, values, signs)


def _dots_neon(sums: Tile, pairs: list[tuple[Tile, Tile]], bits: int) -> Tile:
    # Both bytes have a sign, so a whole unsigned one is taken as (a - 128) + 128.
    if pairs[0][0].dtype == np.uint8 and bits == 8:
        bias = full(-128, np.int8, lanes(4), len(sums.rows))
        sums -= _dots_neon(sums * 0, [(bias, b) for _, b in pairs], bits)
        pairs = [(a.view(np.int8) ^ bias, b) for a, b in pairs]
    if "dotprod" in current_form().features:
        for a, b in pairs:
            sums = _neon("sdot.v4i32.v16i8", np.int32, sums, a, b)
        return sums
    products = [a.view(np.int8).astype(np.int16) * b.astype(np.int16) for a, b in pairs]
    run = 1 if pairs[0][0].dtype == np.int8 else 1 << 7 - bits  # of those that add up in int16
    for start in range(0, len(products), run):
        short = functools.reduce(Tile.__add__, products[start : start + run])
        sums += _neon("saddlp.v4i32.v8i16", np.int32, _neon("addp.v8i16", np.int16, *_registers(short)))
    return sums


def _dots_generic(sums: Tile, pairs: list[tuple[Tile, Tile]], bits: int) -> Tile:
    def halves(tile: Tile, wide: DTypeLike) -> tuple[Tile, Tile]:
        """The even and the odd lanes, widened. Shifts do this cheaply on every CPU."""
        both, width = tile.view(wide), 8 * tile.dtype.itemsize
        return both << width >> width, both >> width

    for a, b in pairs:
        for x, y in zip(halves(a, np.int16 if a.dtype == np.int8 else np.uint16), halves(b, np.int16), strict=True):
            even, odd = halves(y * x, np.int32)
            sums += even + odd
    return sums
