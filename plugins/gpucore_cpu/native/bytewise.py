"""Table lookups and dot products on tiles of small integers, for which each instruction set has its own way."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from gpucore_cpu.native.compiler import inline
from gpucore_cpu.native.forms import current_form
from gpucore_cpu.native.simd import absolute, constant, full, join, lanes, scratch, split, store, where
from gpucore_cpu.native.tiles import Pointer, Tile, builder, call, llvm_type, tile_of

_MOST_PERMUTED = 1024  # entries of a table. Past this a load for each lane is faster, on Zen 5.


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
            row = builder().insert_element(row, start[room[first + place]].value, ir.IntType(32)(place))
        return Tile(table.dtype, (row,))

    return join([eight(first) for first in range(0, indices.lanes, 8)])


def dots(sums: Tile, pairs: Sequence[tuple[Tile, Tile]], bits: int = 8) -> Tile:
    """Add to each int32 lane of `sums` the products of the four bytes at its place in each pair `(a, b)`. Exact.

    `sums` has whole registers. `b` is int8 from -127 to 127; a column of int32 stands for the same four bytes in
    every lane. `a` is uint8 below `2**bits`, or int8. With VNNI, uint8 is one instruction and int8 two. Without, int8
    and up to seven bits are about twice as fast as all of uint8, and fewer bits let several pairs add up in int16.
    With NEON's dot products, each of those two is one instruction.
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
