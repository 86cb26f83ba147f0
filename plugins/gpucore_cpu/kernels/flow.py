"""Control flow for lanes that may part ways.

All of it is made of labelled regions, loops, and leaving a region. Lanes that leave together take a real branch.
Otherwise those that leave wait at the region's end, with their variables as they were, while the rest go on under a
mask. Variables are kept in SSA form throughout, so a loop's counter stays uniform however many lanes have left.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import attrs

from gpucore_cpu.kernels.lanes import Lanes
from gpucore_cpu.kernels.ssa import Block, Name, Phi
from gpucore_cpu.kernels.values import FALSE, TRUE, UNDEFINED, Shape, Value, constant

Cells: TypeAlias = dict[object, Value]  # each scalar of each variable, and the mask of the lanes that they belong to
_Slot: TypeAlias = tuple[int, object]  # a group of lanes, and one of its cells
Carried: TypeAlias = dict[tuple[object, ...], dict[_Slot, Shape]]  # what each loop changes, as far as is known

_MASK = "mask"
_RUNNING = -1  # the group that is not waiting; any other goes by the depth of its label


@attrs.define
class _State:
    """A waiting group has only the cells that changed since its region began, and is replaced instead of changed."""

    groups: dict[int, Cells]
    occupied: bool  # some lane is sure to be running

    def copy(self) -> "_State":
        return _State(self.groups | {_RUNNING: dict(self.groups[_RUNNING])}, self.occupied)


@attrs.define(eq=False)
class Label:
    """The end of a region."""

    source: object
    depth: int
    entry: _State
    arrivals: list[tuple[Block, _State]] = attrs.Factory(list)


class Flow:
    def __init__(self, lanes: Lanes, mask: Value, carried: Carried) -> None:
        self.lanes, self.code = lanes, lanes.code
        self.reachable = True
        self._state = _State({_RUNNING: {_MASK: mask}}, occupied=True)
        self._labels: list[Label] = []
        self._carried = carried

    @property
    def cells(self) -> Cells:
        return self._state.groups[_RUNNING]

    @property
    def mask(self) -> Value:
        return self.cells[_MASK]

    @contextlib.contextmanager
    def region(self, source: object) -> Iterator[Label]:
        """Cells that are made within it end with it."""
        label = Label(source, len(self._labels), self._state.copy())
        self._labels.append(label)
        yield label
        if self.reachable:
            self._arrive(label)
        self._labels.pop()
        self.reachable = bool(label.arrivals)
        if len(label.arrivals) == 1:
            self.code.block, self._state = label.arrivals[0]
        elif label.arrivals:
            self._merge(label.arrivals)

    def leave(self, label: Label, condition: Value = TRUE) -> None:
        """Send the lanes where the condition holds to the label."""
        lanes = self.lanes
        if not self.reachable or condition.constant == 0:
            return
        if not condition.uniform:
            self._park(label, lanes.binary("and", self.mask, condition))
            self.cells[_MASK] = lanes.binary("and", self.mask, lanes.negation(condition))
            self._state.occupied = False
        elif condition.constant is None:
            self._aside(condition, lambda: self.leave(label))
        elif max(self._state.groups) > label.depth:
            self._park(label, self.mask)
            self._resume()
        else:
            self._arrive(label)

    def require_lanes(self) -> None:
        """Skip what follows if no lane is running. Until this is called, code must be harmless under an empty mask."""
        if not self._state.occupied and len(self._state.groups) > 1:
            self._aside(self.lanes.negation(self.lanes.any(self.mask)), self._resume)
        self._state.occupied = True

    def repeat(self, iteration: Callable[[], None], changing: Iterable[object]) -> None:
        """Loop until all lanes have left.

        The iteration is written on the hope that only the `changing` cells change, and keep their shapes. Then it is
        written again, until all changes are allowed for.
        """
        code = self.code
        self.require_lanes()
        shapes = self._carried.setdefault(tuple(label.source for label in self._labels), {})
        for slot in [slot for slot in shapes if slot[1] not in self.cells]:  # its variable has been demoted
            del shapes[slot]
        for cell in changing:
            if self.cells[cell] is not UNDEFINED:
                shapes.setdefault((_RUNNING, cell), Shape.of(self.cells[cell]))
        block, before, written = code.block, self._state, len(code.blocks)
        arrivals = [len(label.arrivals) for label in self._labels]
        while True:
            code.block = code.new_block()
            code.depth += 1
            header = code.new_block()
            block.jump(code.block)
            code.block.jump(header)
            self._state, phis = before.copy(), {}
            for slot, shape in shapes.items():
                shapes[slot] = shape.join(Shape.of(self._get(before, slot)))
                phis[slot] = self._phis(header, slot, shapes[slot])
                self._feed(phis[slot], shapes[slot], self._get(before, slot))
            code.block, top = header, self._state.copy()
            iteration()
            code.depth -= 1
            if not self.reachable:
                return
            self.require_lanes()
            if not self._widen(shapes, top):
                break
            del code.blocks[written:]
            for label, count in zip(self._labels, arrivals, strict=True):
                del label.arrivals[count:]
        for slot, shape in shapes.items():
            self._feed(phis[slot], shape, self._get(self._state, slot))
        code.block.jump(header)
        self.reachable = False

    def _widen(self, shapes: dict[_Slot, Shape], top: _State) -> bool:
        """Allow for how the state has changed since the top of the loop, and say whether any of that is news."""
        old = dict(shapes)
        for slot in [*shapes, *self._differences([top, self._state])]:
            shape = shapes.get(slot, Shape.of(self._get(top, slot))).join(Shape.of(self._get(self._state, slot)))
            # Lanes that leave in different turns have different values.
            shapes[slot] = shape if slot[0] == _RUNNING else shape._replace(stride=None, guarded=False)
        return shapes != old

    def _aside(self, condition: Value, depart: Callable[[], None]) -> None:
        """Branch off where a uniform condition holds, never to return here."""
        taken, onward, state = self.code.new_block(), self.code.new_block(), self._state
        self.code.block.branch(condition.scalar, taken, onward)
        self.code.block, self._state = taken, state.copy()
        depart()
        self.code.block, self._state, self.reachable = onward, state, True

    def _park(self, label: Label, mask: Value) -> None:
        waiting = self._state.groups.get(label.depth)
        parked: Cells = {}
        for cell, first in label.entry.groups[_RUNNING].items():
            value = self.cells[cell]
            if cell is _MASK:
                parked[cell] = self.lanes.binary("or", waiting[cell], mask) if waiting else mask
            elif (value := self.lanes.select(mask, value, waiting.get(cell, first)) if waiting else value) != first:
                parked[cell] = value
        self._state.groups[label.depth] = parked

    def _resume(self) -> None:
        """With no lane left running, go on with those that wait nearest."""
        groups = self._state.groups
        label = self._labels[max(groups)]
        groups[_RUNNING] = label.entry.groups[_RUNNING] | groups.pop(label.depth)
        self._state.occupied = False
        self._arrive(label)

    def _arrive(self, label: Label) -> None:
        """The running lanes reach the label, and join any that wait there."""
        state, entry = self._state, label.entry
        cells = {cell: self.cells[cell] for cell in entry.groups[_RUNNING]}
        if waiting := state.groups.pop(label.depth, None):
            for cell, first in entry.groups[_RUNNING].items():
                if cell is _MASK:
                    cells[cell] = self.lanes.binary("or", waiting[cell], cells[cell])
                else:
                    cells[cell] = self.lanes.select(waiting[_MASK], waiting.get(cell, first), cells[cell])
        if all(group is entry.groups.get(depth) for depth, group in state.groups.items() if depth != _RUNNING):
            # No lane has left for a label further out, so all that came in are here.
            cells[_MASK] = entry.groups[_RUNNING][_MASK]
            state.occupied |= entry.occupied
        state.groups[_RUNNING] = cells
        label.arrivals.append((self.code.block, state))
        self.reachable = False

    def _merge(self, arrivals: list[tuple[Block, _State]]) -> None:
        states, target = [state for _, state in arrivals], self.code.new_block()
        self._state = states[0].copy()
        self._state.occupied = all(state.occupied for state in states)
        for slot in self._differences(states):
            values = [self._get(state, slot) for state in states]
            shape = Shape.of(UNDEFINED)
            for value in values:
                shape = shape.join(Shape.of(value))
            phis = self._phis(target, slot, shape)
            for (self.code.block, _), value in zip(arrivals, values, strict=True):
                self._feed(phis, shape, value)
        for block, _ in arrivals:
            block.jump(target)
        self.code.block = target

    def _differences(self, states: list[_State]) -> Iterable[_Slot]:
        first, *others = states
        for depth in dict.fromkeys(depth for state in states for depth in state.groups):
            groups = [state.groups.get(depth, {}) for state in states]
            if depth == _RUNNING:
                changed = (cell for group in groups[1:] for cell, value in groups[0].items() if group[cell] != value)
                yield from ((depth, cell) for cell in dict.fromkeys(changed))
                continue
            for cell in dict.fromkeys(cell for group in groups for cell in group):
                if any(self._get(other, (depth, cell)) != self._get(first, (depth, cell)) for other in others):
                    yield depth, cell

    def _get(self, state: _State, slot: _Slot) -> Value:
        depth, cell = slot
        if depth not in state.groups:
            return FALSE if cell is _MASK else UNDEFINED
        return state.groups[depth].get(cell) or self._labels[depth].entry.groups[_RUNNING][cell]

    def _phis(self, block: Block, slot: _Slot, shape: Shape) -> dict[str, Phi]:
        """Make a slot's value one that is chosen on entering `block`, with a phi for each of its parts."""
        types = {}
        if shape.stride is not None:
            types["base"] = shape.kind
        if shape.stride is None or shape.guarded:
            types["vector"] = self.lanes.type(shape.kind)
        if shape.guarded:
            types["guard"] = "i1"
        phis = {part: self.code.phi(block, type) for part, type in types.items()}
        base, vector, guard = (phis[part].result if part in phis else None for part in ("base", "vector", "guard"))
        depth, cell = slot
        groups = self._state.groups
        if depth != _RUNNING:
            groups[depth] = dict(groups.get(depth, {}))
        groups[depth][cell] = Value(shape.kind, base, shape.stride or 0, vector, guard, root=shape.known_root)
        return phis

    def _feed(self, phis: dict[str, Phi], shape: Shape, value: Value) -> None:
        """Give the phis their values for the current block."""
        if value is UNDEFINED:
            value = constant(shape.kind, 0)
        for part, phi in phis.items():
            source: Name = value.scalar if part == "base" else value.guard or 1
            phi.sources[self.code.block] = self.lanes.vector(value) if part == "vector" else source
