"""Atomics. One thread runs a whole block, so only those on global memory need a lock, and a gang takes it once."""

from gpucore_cpu.kernels.arithmetic import operate
from gpucore_cpu.kernels.lanes import Lanes
from gpucore_cpu.kernels.memory import Memory
from gpucore_cpu.kernels.ssa import Effect, Name
from gpucore_cpu.kernels.values import BITS, FLOATS, Value, constant


def operation_of(intrinsic: str, kind: str, *, signed: bool) -> str:
    """Its name in atomicrmw, or "cas"."""
    name = intrinsic.removeprefix("atomic_")
    if name in ("min", "max"):
        return name if signed else "u" + name
    return "xchg" if name == "exchange" else "fadd" if kind in FLOATS else name


def combine(lanes: Lanes, operation: str, old: Value, value: Value, *rest: Value) -> Value:
    """What an atomic leaves in memory."""
    if operation == "cas":
        return lanes.select(lanes.compare("eq", old, value), rest[0], old)
    if operation == "xchg":
        return value
    if operation == "fadd":
        return lanes.apply(old.kind, "fadd {R} {0}, {1}", old, value)
    if operation.endswith(("min", "max")):
        less = operate(lanes, "<", old, value, signed=operation[0] != "u")
        return lanes.select(less, old, value) if operation.endswith("min") else lanes.select(less, value, old)
    return lanes.binary(operation, old, value)


def locked(lanes: Lanes, operation: str, pointer: Value, *operands: Value) -> Value:
    """The processor's own atomic, on uniform values."""
    code, kind = lanes.code, operands[0].kind
    arguments = ", ".join([f"ptr {pointer.scalar}", *(f"{kind} {each.scalar}" for each in operands)])
    # Stronger than CUDA promises, for locks that leave out their fences. On x86 it costs nothing.
    if operation != "cas":
        return Value(kind, code.emit(kind, f"atomicrmw {operation} {arguments} acq_rel", Effect.WRITES))
    pair = code.emit(f"{{{kind}, i1}}", f"cmpxchg {arguments} acq_rel acquire", Effect.WRITES)
    return Value(kind, code.emit(kind, f"extractvalue {{{kind}, i1}} {pair}, 0"))


class Atomics:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.flow, self.lanes, self.code = memory, memory.flow, memory.lanes, memory.code

    def update(self, operation: str, pointer: Value, space: str, *operands: Value) -> Value:
        """Gives the old values, as if the lanes had gone in order."""
        lanes, kind = self.lanes, operands[0].kind
        self.flow.require_lanes()

        def alone(address: Name, *scalars: Name) -> Name:
            return self._scalar(
                operation, Value("ptr", address), space, *(Value(kind, each) for each in scalars)
            ).scalar

        def in_turn() -> str:
            return lanes.vector(lanes.one_by_one(self.flow.mask, kind, alone, pointer, *operands))

        def at_once() -> str:
            linear = Value("ptr", pointer.base, pointer.stride)
            if linear.uniform:
                return lanes.vector(self._combined(operation, linear, space, operands[0]))
            old = self.memory.load(linear, kind, space)
            self.memory.store(linear, combine(lanes, operation, old, *operands), space)
            return lanes.vector(old)

        if lanes.width == 1 and all(each.uniform for each in (pointer, *operands)):
            return self._scalar(operation, pointer, space, *operands)
        same = not pointer.stride and operation not in ("cas", "xchg")
        apart = space == "shared" and pointer.stride == operands[0].size
        usual = (pointer.guard or 1) if pointer.base is not None and (same or apart) else 0
        return Value(kind, vector=self.code.either(usual, lanes.type(kind), at_once, in_turn))

    def _scalar(self, operation: str, pointer: Value, space: str, *operands: Value) -> Value:
        if space == "global":
            return locked(self.lanes, operation, pointer, *operands)
        kind = operands[0].kind
        old = Value(kind, self.code.load(kind, pointer.scalar, space))
        self.code.store(kind, combine(self.lanes, operation, old, *operands).scalar, pointer.scalar, space)
        return old

    def _combined(self, operation: str, pointer: Value, space: str, value: Value) -> Value:
        """One update for all the lanes. A scan gives each its old value, and is dropped if none is used."""
        lanes, kind, width = self.lanes, value.kind, self.lanes.width
        blank = neutral(operation, kind)

        def moved(vector: Value, distance: int) -> Value:
            sources = [lane - distance if 0 <= lane - distance < width else width for lane in range(width)]
            return Value(kind, vector=lanes.shuffle(kind, width, lanes.vector(vector), lanes.vector(blank), sources))

        total = lanes.select(self.flow.mask, value, blank)
        earlier = moved(total, 1)
        for power in range(width.bit_length() - 1):
            total = combine(lanes, operation, total, moved(total, -(width // 2 >> power)))
            earlier = combine(lanes, operation, earlier, moved(earlier, 1 << power))
        return combine(lanes, operation, self._scalar(operation, pointer, space, lanes.lane(total, 0)), earlier)


def neutral(operation: str, kind: str) -> Value:
    """The operand that changes nothing."""
    half = 1 << BITS[kind] - 1
    return constant(kind, {"fadd": -0.0, "and": -1, "umin": -1, "min": half - 1, "max": half}.get(operation, 0))
