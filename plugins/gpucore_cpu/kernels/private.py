"""Each thread's own variables.

A private pointer is an offset into a frame that holds them all, but most variables never reach memory: while every
access is to a known scalar of one, it is kept in cells, which are SSA values. A variable that proves to need more is
demoted, and the kernel is written again.
"""

import enum
import functools
from typing import TypeAlias

import attrs

from gpucore.plugin import tree
from gpucore_cpu.kernels.arithmetic import convert, kind_of
from gpucore_cpu.kernels.memory import Memory
from gpucore_cpu.kernels.ssa import Block, Effect, Instruction
from gpucore_cpu.kernels.survey import Survey
from gpucore_cpu.kernels.values import BITS, TRUE, UNDEFINED, Value, constant

Layout: TypeAlias = tuple[tuple[int, str], ...]  # the offset and kind of each scalar in a type

_WORD = 4
_MAX_CELLS = 64
_MAX_STACK = 256  # bytes a thread, of one variable


class Storage(enum.IntEnum):
    CELLS = enum.auto()
    UNIFORM = enum.auto()  # in memory, once for the whole gang, as a table of weights is
    LANES = enum.auto()  # in memory, with each word of every lane side by side


@attrs.define
class Demotions:
    """What earlier tries have learnt."""

    storage: dict[tree.Variable, Storage] = attrs.Factory(dict)
    temporaries: dict[tree.Compose, tree.Variable] = attrs.Factory(dict)
    untraced: bool = False  # some pointer may point into any variable whose address is taken
    count: int = 0


@attrs.define
class _Home:
    offset: int  # in the frame
    address: Value
    storage: Storage
    origin: Value  # where it starts in memory, if it is there
    lasting: bool = False  # it is alive at a barrier
    mask: Value = TRUE  # where it was last declared


@functools.lru_cache(256)
def layout_of(type: tree.Type) -> Layout:
    if isinstance(type, tree.Array):
        size = type.element.size
        return tuple((index * size + at, kind) for index in range(type.length) for at, kind in layout_of(type.element))
    if not isinstance(type, tree.Struct):
        return ((0, kind_of(type)),)
    if type.union:
        size = min(type.alignment, _WORD)
        return tuple((at, f"i{8 * size}") for at in range(0, type.size, size))
    return tuple((field.offset + at, kind) for field in type.fields for at, kind in layout_of(field.type))


class Private:
    def __init__(self, memory: Memory, context: Value, demotions: Demotions, survey: Survey) -> None:
        self.memory, self.flow, self.lanes, self.code = memory, memory.flow, memory.lanes, memory.code
        self.context, self.demotions, self.survey = context, demotions, survey
        self._homes: dict[tree.Variable, _Home] = {}
        self._anonymous_end, self._traced_end = 16, 1 << 40  # no variable is at null

    def declare(self, variable: tree.Variable, *, initialised: bool) -> None:
        home = self._homes.get(variable) or self._settle(variable, initialised)
        home.mask = self.flow.mask
        if home.storage is Storage.CELLS:
            self.flow.cells.update(((variable, at), UNDEFINED) for at, _ in layout_of(variable.type))
            return
        self.flow.cells[variable] = UNDEFINED  # tells `note_barrier` that it is alive
        if variable.type.size <= _MAX_STACK and home.storage is Storage.LANES:
            self.clear(variable)  # or LLVM would keep the last life's values for the lanes that a store leaves out

    def clear(self, variable: tree.Variable) -> None:
        """Zero a variable that has just been declared."""
        home = self._homes[variable]
        if home.storage is Storage.CELLS:
            self.flow.cells.update(((variable, at), constant(kind, 0)) for at, kind in layout_of(variable.type))
            return
        arguments = ("ptr", home.origin.scalar), ("i8", 0), ("i64", self._bytes(variable)), ("i1", 0)
        self.code.call("void", "llvm.memset.p0.i64", *arguments)

    def address(self, variable: tree.Variable) -> Value:
        return self._homes[variable].address

    def note_barrier(self) -> None:
        for cell in self.flow.cells:
            if isinstance(cell, tree.Variable):
                self._homes[cell].lasting = True

    def allot(self, turn: Block) -> int:
        """Give room to those in memory, now that all is known. Returns the bytes that they take of the context.

        The context outlasts barriers and has room for anything, but LLVM moves only the stack into registers.
        """
        end = self._anonymous_end * self.lanes.width
        for variable, home in self._homes.items():
            if home.storage is Storage.CELLS:
                continue
            origin, offset = str(home.origin.scalar), home.offset * self.lanes.width
            if home.offset >= self._anonymous_end:
                if not home.lasting and variable.type.size <= _MAX_STACK:
                    self.code.allocate(origin, self._bytes(variable))
                    continue
                offset, end = end, end + tree.round_up(self._bytes(variable), 64)
            text = f"getelementptr i8, ptr {self.context.scalar}, i64 {offset}"
            turn.body.append(Instruction(origin, "ptr", text, Effect.NONE))
        return end

    def load(self, pointer: Value, kind: str) -> Value:
        storage = self._storage(pointer)
        if storage is Storage.CELLS:
            if not (found := self._cell(pointer, kind)):
                return constant(kind, 0)
            value = self.flow.cells.get(found[0], UNDEFINED)
            return constant(kind, 0) if value is UNDEFINED else self.lanes.reinterpret(value, kind)
        if storage is Storage.UNIFORM:
            return self.memory.load(self._within(pointer), kind, "private")
        lanes = self.lanes
        if kind == "i1":
            return convert(lanes, self.load(pointer, "i8"), kind)
        if BITS[kind] == 64:
            low, high = (lanes.resize(self.load(lanes.offset(pointer, at), "i32"), "i64") for at in (0, _WORD))
            return lanes.reinterpret(lanes.binary("or", low, lanes.shift("shl", high, 32)), kind)
        if BITS[kind] < 32:
            word, shift = self._word(pointer)
            return lanes.resize(lanes.shift("lshr", self.load(word, "i32"), shift), kind)
        place = self._place(pointer)
        if not pointer.uniform:
            return self.memory.load(place, kind, "private")
        return Value(kind, vector=self.code.load(lanes.type(kind), place.scalar, "private"))

    def store(self, pointer: Value, value: Value) -> None:
        lanes, kind, storage = self.lanes, value.kind, self._storage(pointer)
        if storage is Storage.CELLS:
            if (found := self._cell(pointer, kind)) and found[0] in self.flow.cells:
                self.flow.cells[found[0]] = lanes.reinterpret(value, found[1])
        elif storage is Storage.UNIFORM:
            if not (pointer.uniform and value.uniform and self._alone(pointer)):
                self._demote(pointer.root, Storage.LANES)
            self.memory.store(self._within(pointer), value, "private")
        elif kind == "i1":
            self.store(pointer, lanes.resize(value, "i8"))
        elif BITS[kind] == 64:
            bits = lanes.reinterpret(value, "i64")
            for at in (0, _WORD):
                self.store(lanes.offset(pointer, at), lanes.resize(lanes.shift("lshr", bits, 8 * at), "i32"))
        elif BITS[kind] < 32:
            word, shift = self._word(pointer)
            hole = lanes.shift("shl", constant("i32", (1 << BITS[kind]) - 1), shift)
            kept = lanes.binary("and", self.load(word, "i32"), lanes.binary("xor", hole, -1))
            self.store(word, lanes.binary("or", kept, lanes.shift("shl", lanes.resize(value, "i32"), shift)))
        elif not pointer.uniform:
            self.memory.store(self._place(pointer), value, "private")
        else:  # whole vectors, which LLVM can move into registers
            if not self._alone(pointer):
                value = lanes.select(self.flow.mask, value, self.load(pointer, kind))
            place = self._place(pointer)
            self.code.store(*lanes.typed(value), place.scalar, "private")

    def _settle(self, variable: tree.Variable, initialised: bool) -> _Home:
        type = variable.type
        storage = self.demotions.storage.get(variable, Storage.CELLS)
        if isinstance(type, tree.Array) or type.size > 8 * _MAX_CELLS or len(layout_of(type)) > _MAX_CELLS:
            storage = max(storage, self._likely_storage(variable, initialised))
        size = tree.round_up(type.size, 16)
        if self.demotions.untraced and variable in self.survey.addressed:  # its offset alone must find it
            storage, offset, self._anonymous_end = Storage.LANES, self._anonymous_end, self._anonymous_end + size
        else:
            offset, self._traced_end = self._traced_end, self._traced_end + size
        address = constant("i64", offset)._replace(root=variable)
        self._homes[variable] = _Home(offset, address, storage, Value("ptr", self.code.new_register()))
        return self._homes[variable]

    def _likely_storage(self, variable: tree.Variable, initialised: bool = True) -> Storage:
        is_table = initialised and variable not in self.survey.assigned
        return Storage.UNIFORM if is_table or self.lanes.width == 1 else Storage.LANES

    def _demote(self, variable: tree.Variable, storage: Storage) -> None:
        if storage > self.demotions.storage.get(variable, Storage.CELLS):
            self.demotions.storage[variable] = storage
            self.demotions.count += 1

    def _storage(self, pointer: Value) -> Storage:
        if pointer.root in self._homes:
            return self._homes[pointer.root].storage
        if not self.demotions.untraced:
            self.demotions.untraced = True
            self.demotions.count += 1
        return Storage.LANES

    def _cell(self, pointer: Value, kind: str) -> tuple[object, str] | None:
        """The cell that an access is to, with its kind. If there is none, the variable is demoted."""
        variable = pointer.root
        if pointer.constant is not None:
            at = pointer.constant - self._homes[variable].offset
            for offset, own in layout_of(variable.type):
                if offset == at and BITS[own] == BITS[kind]:
                    return (variable, at), own
        self._demote(variable, self._likely_storage(variable))
        return None

    def _alone(self, pointer: Value) -> bool:
        """Whether all the lanes that have this variable are running."""
        mask = self.flow.mask
        return mask == TRUE or (pointer.root in self._homes and mask == self._homes[pointer.root].mask)

    def _bytes(self, variable: tree.Variable) -> int:
        copies = 1 if self._homes[variable].storage is Storage.UNIFORM else self.lanes.width
        return tree.round_up(variable.type.size, _WORD) * copies

    def _within(self, pointer: Value, scale: int = 1) -> Value:
        """The real address for a private pointer, where each byte of its variable takes `scale`."""
        if pointer.root not in self._homes:
            return self.lanes.offset(self.context, pointer, scale)
        relative = self.lanes.binary("sub", pointer, self._homes[pointer.root].offset)
        return self.lanes.offset(self._homes[pointer.root].origin, relative, scale)

    def _word(self, pointer: Value) -> tuple[Value, Value]:
        """The word around an address, and the bits that come before it there."""
        lanes = self.lanes
        shift = lanes.binary("mul", lanes.binary("and", lanes.resize(pointer, "i32"), _WORD - 1), 8)
        return lanes.binary("and", pointer, -_WORD)._replace(root=pointer.root), shift

    def _place(self, pointer: Value) -> Value:
        """The address of each lane's own copy of a word."""
        lanes, home = self.lanes, self._homes.get(pointer.root)
        if not (home and 0 <= (pointer.constant or 0) - home.offset < pointer.root.type.size):
            self.flow.require_lanes()
        row = self._within(pointer, lanes.width)
        return lanes.offset(row, lanes.resize(lanes.index, "i64"), _WORD)
