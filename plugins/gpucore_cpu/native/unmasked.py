"""The first lanes of a row in memory, where no instruction takes a mask.

LLVM would test and move every lane on its own. Here a whole row is one access, and only a short one is copied.
"""

from typing import Any

from llvmlite import ir

from gpucore_cpu.native.tiles import Pointer, Tile, builder, llvm_type


def load(source: Pointer, lanes: int, count: Tile) -> Any:
    """A vector whose lanes from `count` on are zero."""
    code, kind = builder(), llvm_type(source.dtype, lanes)
    before, room = code.block, _room(source, lanes)
    with code.if_then((count < lanes).value, likely=False):
        code.store(kind(None), room.to(kind), align=1)
        _copy(room, source, count)
        copied = code.block
    start = code.phi(source.value.type)
    start.add_incoming(source.value, before)
    start.add_incoming(room.value, copied)
    return code.load(code.bitcast(start, kind.as_pointer()), align=1)


def store(target: Pointer, row: Tile, count: Tile) -> None:
    code, kind, room = builder(), row.value.type, _room(target, row.lanes)
    with code.if_else((count < row.lanes).value, likely=False) as (short, whole):
        with short:
            code.store(row.value, room.to(kind), align=1)
            _copy(target, room, count)
        with whole:
            code.store(row.value, target.to(kind), align=1)


def _room(like: Pointer, lanes: int) -> Pointer:
    with builder().goto_entry_block():
        room = builder().alloca(ir.ArrayType(llvm_type(like.dtype), lanes))
    return Pointer(like.dtype, builder().bitcast(room, like.value.type))


def _copy(target: Pointer, source: Pointer, count: Tile) -> None:
    """The stores are atomic only so that LLVM leaves the loop alone: a call to memcpy would spill every register."""
    code, word = builder(), llvm_type(f"u{source.dtype.itemsize}")
    before, loop, after = code.block, code.append_basic_block(), code.append_basic_block()
    code.cbranch((count > 0).value, loop, after)
    code.position_at_end(loop)
    index = Tile(count.dtype, (code.phi(count.value.type),))
    code.store_atomic(
        code.load((source + index).to(word), align=1), (target + index).to(word), "monotonic", source.dtype.itemsize
    )
    following = index + 1
    index.value.add_incoming(count.value.type(0), before)
    index.value.add_incoming(following.value, loop)
    code.cbranch((following < count).value, loop, after)
    code.position_at_end(after)
