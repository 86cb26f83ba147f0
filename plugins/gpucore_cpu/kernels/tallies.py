"""Atomics on an array that a kernel never looks at, such as a histogram or a total.

No thread can tell when those take effect. So each of the pool's threads applies them to a tally of its own, with no
lock and no contention, and merges that into the array when it has done its blocks.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpucore.plugin import tree
from gpucore_cpu.kernels import atomics
from gpucore_cpu.kernels.atomics import Atomics
from gpucore_cpu.kernels.frame import TALLY_BYTES
from gpucore_cpu.kernels.lanes import UniformLoop
from gpucore_cpu.kernels.schedule import Schedule
from gpucore_cpu.kernels.ssa import Name
from gpucore_cpu.kernels.values import BITS, Value, constant, size_of


class Update(NamedTuple):
    operation: str
    kind: str


class Tallies:
    """For the parameters in `chosen`. With none, it notes what `choose` needs to know."""

    def __init__(self, schedule: Schedule, chosen: Mapping[tree.Variable, Update]) -> None:
        self.lanes, self.code, self.chosen = schedule.lanes, schedule.code, chosen
        self.arrays: dict[tree.Variable, Value] = {}  # the kernel's pointer arguments
        self._size = schedule.word("tally_bytes")  # zero in a launch whose arguments overlap
        first = self.lanes.offset(schedule.shared, schedule.word("tallies_offset"))
        self._starts = {root: self.lanes.offset(first, index * TALLY_BYTES) for index, root in enumerate(chosen)}
        self._sites: list[tuple[tree.Variable | None, Update, str]] = []
        for root in chosen:
            self._sweep(root, self._reset)

    def update(self, real: Atomics, operation: str, pointer: Value, *operands: Value) -> Value:
        """An atomic on global memory."""
        lanes, root = self.lanes, pointer.root
        if root not in self.chosen:
            old = real.update(operation, pointer, "global", *operands)
            marked = lanes.apply(old.kind, "freeze {R} {0}", old)  # it stays in the code only if it is used
            self._sites.append((root, Update(operation, old.kind), str(marked.vector or marked.base)))
            return marked
        real.flow.require_lanes()
        offset = lanes.binary("sub", lanes.reinterpret(pointer, "i64"), lanes.reinterpret(self.arrays[root], "i64"))
        beyond = lanes.any(lanes.binary("and", real.flow.mask, lanes.compare("uge", offset, self._size)))
        self.code.either(
            lanes.negation(beyond).scalar,
            "void",
            lambda: real.update(operation, lanes.offset(self._starts[root], offset), "shared", *operands).vector,
            lambda: real.update(operation, pointer, "global", *operands).vector,
        )
        return constant(operands[0].kind, 0)

    def merge(self) -> None:
        for root in self.chosen:
            self._sweep(root, self._merge)

    def choose(self, accessed: set[tree.Variable | None]) -> dict[tree.Variable, Update]:
        """Given the finished code, and what its loads and stores point into, where None is anything."""
        kept = {each.result for block in self.code.blocks for each in block.body}
        updates: dict[tree.Variable | None, Update] = {}
        seen = set(accessed)
        for root, update, result in self._sites:
            if result in kept or update.operation in ("cas", "xchg") or updates.setdefault(root, update) != update:
                seen.add(root)
        if None in seen or None in updates:
            return {}
        return {root: update for root, update in updates.items() if root and root not in seen}

    def _sweep(self, root: tree.Variable, work: Callable[[tree.Variable, Value], None]) -> None:
        """Over the offsets of a tally, a vector at a time."""
        lanes = self.lanes
        loop = UniformLoop(self.code, constant("i64", 0))
        work(root, loop.values[0])
        following = lanes.binary("add", loop.values[0], lanes.width * size_of(self.chosen[root].kind))
        loop.repeat(lanes.compare("ult", following, self._size), following)

    def _reset(self, root: tree.Variable, offset: Value) -> None:
        place = self.lanes.offset(self._starts[root], offset)
        self.code.store(*self.lanes.typed(atomics.neutral(*self.chosen[root])), place.scalar, "shared")

    def _merge(self, root: tree.Variable, offset: Value) -> None:
        lanes, (operation, kind) = self.lanes, self.chosen[root]
        place = lanes.offset(self._starts[root], offset)
        tally = Value(kind, vector=self.code.load(lanes.type(kind), place.scalar, "shared"))
        bits = (lanes.reinterpret(each, f"i{BITS[kind]}") for each in (tally, atomics.neutral(operation, kind)))
        changed = lanes.compare("ne", *bits)
        targets = lanes.offset(lanes.offset(self.arrays[root], offset), lanes.resize(lanes.index, "i64"), size_of(kind))

        def one(address: Name, value: Name) -> None:
            atomics.locked(lanes, operation, Value("ptr", address), Value(kind, value))

        unchanged = lanes.negation(lanes.any(changed))
        self.code.either(
            unchanged.scalar, "void", lambda: None, lambda: lanes.one_by_one(changed, "void", one, targets, tally).base
        )
