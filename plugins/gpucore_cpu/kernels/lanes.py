"""Arithmetic on values, which keeps them linear wherever it can. No input makes it trap or give LLVM's poison."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpucore_cpu.kernels.ssa import Code, Name, Typed
from gpucore_cpu.kernels.values import BITS, FALSE, FLOATS, TRUE, UNDEFINED, Shape, Value, constant, size_of, wrap

_FOLDS: dict[str, Callable[[int, int], int]] = {
    name: getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "and", "or", "xor")
}
_TYPES = ("T0", "T1", "T2")
_MIRRORED = {"gt": "lt", "le": "ge"}


class Lanes:
    """Writes the instructions for a gang of `width` threads."""

    def __init__(self, code: Code, width: int) -> None:
        self.code, self.width = code, width
        self.divisors: set[int] = set()  # constants that consecutive numbers have been divided by

    def type(self, kind: str) -> str:
        return f"<{self.width} x {kind}>"

    def suffix(self, kind: str, count: int | None = None) -> str:
        """How the name of an LLVM intrinsic spells a vector, or with a count of 0 a scalar."""
        element = "p0" if kind == "ptr" else f"f{BITS[kind]}" if kind in FLOATS else kind
        return element if count == 0 else f"v{count or self.width}{element}"

    @property
    def index(self) -> Value:
        """Each lane's own number."""
        return constant("i32", 0)._replace(stride=int(self.width > 1), limit=self.width - 1)

    def vector(self, value: Value) -> str:
        if value.vector is not None:
            return value.vector
        kind, wide, steps = value.kind, self.type(value.kind), [value.stride * lane for lane in range(self.width)]
        if isinstance(value.base, int):
            return literal(kind, [wrap(value.base + step, kind) for step in steps])
        first = self.code.emit(wide, f"insertelement {wide} poison, {kind} {value.base}, i32 0")
        splat = self.code.emit(wide, f"shufflevector {wide} {first}, {wide} poison, {self.type('i32')} zeroinitializer")
        if not value.stride:
            return splat
        if kind == "ptr":
            offsets = literal("i64", [wrap(step, "i64") for step in steps])
            return self.code.emit(wide, f"getelementptr i8, {wide} {splat}, {self.type('i64')} {offsets}")
        return self.code.emit(wide, f"add {wide} {splat}, {literal(kind, [wrap(step, kind) for step in steps])}")

    def typed(self, value: Value) -> Typed:
        return self.type(value.kind), self.vector(value)

    def apply(self, kind: str, template: str, *operands: Value, stride: int | None = None, guard: Name = 1) -> Value:
        """One instruction, lane by lane. The template has `{R}` for the result's type, and for each operand its name
        as `{0}` and its type as `{T0}`. Give a `stride` if linear operands make a linear result where `guard` holds.
        """

        def write(result: str, types: Sequence[str], names: Sequence[Name | None]) -> str:
            return self.code.emit(result, template.format(*names, R=result, **dict(zip(_TYPES, types, strict=False))))

        kinds = [each.kind for each in operands]
        if stride is None and not any(each.stride for each in operands):
            stride = 0
        guards = [guard, *(each.guard or 1 for each in operands)]
        exact = all(each == 1 for each in guards)
        if any(each.base is None for each in operands) or (not exact and (kind == "i1" or kind in FLOATS)):
            stride = None
        if stride is not None and exact:
            return Value(kind, write(kind, kinds, [each.base for each in operands]), wrap(stride, kind))
        vector = write(self.type(kind), [*map(self.type, kinds)], [*map(self.vector, operands)])
        if stride is None:
            return Value(kind, vector=vector)
        return self.guarded(Value(kind, write(kind, kinds, [each.base for each in operands]), stride), vector, *guards)

    def guarded(self, linear: Value, vector: str, *guards: Name) -> Value:
        """A vector that equals `linear` where all the guards hold."""
        guard = self.both(*guards)
        if isinstance(guard, int):
            return linear if guard else Value(linear.kind, vector=vector)
        return Value(linear.kind, linear.base, wrap(linear.stride, linear.kind), vector, guard, linear.multiple)

    def both(self, *conditions: Name) -> Name:
        values = [Value("i1", each) for each in dict.fromkeys(conditions)]
        return functools.reduce(functools.partial(self.binary, "and"), values).scalar

    def call(self, kind: str, name: str, *operands: Value, flags: Sequence[Typed] = ()) -> Value:
        """A pure function that exists for scalars and for vectors, and is named for its first operand's type."""
        if all(each.uniform for each in operands):
            scalars = [(each.kind, each.scalar) for each in operands]
            return Value(kind, self.code.call(kind, f"{name}.{self.suffix(operands[0].kind, 0)}", *scalars, *flags))
        name = f"{name}.{self.suffix(operands[0].kind)}"
        return Value(kind, vector=self.code.call(self.type(kind), name, *map(self.typed, operands), *flags))

    # Integers.

    def binary(self, name: str, a: Value, other: Value | int) -> Value:
        """add, sub, mul, and, or or xor."""
        kind, b = a.kind, constant(a.kind, other) if isinstance(other, int) else other
        if a.constant is not None and b.constant is not None:
            return constant(kind, _FOLDS[name](a.constant, b.constant))
        if a.constant is not None and name != "sub":
            a, b = b, a
        if b.constant == {"mul": 1, "and": wrap(-1, kind)}.get(name, 0):
            return a
        if b.constant == {"mul": 0, "and": 0, "or": wrap(-1, kind)}.get(name, "nothing"):
            return b
        stride, multiple, limit = None, min(a.multiple, b.multiple), None
        bounded = a.limit is not None and b.limit is not None
        if name in ("add", "sub") or (name == "or" and (_fits_below(a, b) or _fits_below(b, a))):
            stride = a.stride - b.stride if name == "sub" else a.stride + b.stride
        elif name == "mul":
            stride, multiple = None if b.constant is None else a.stride * b.constant, a.multiple * b.multiple
        elif name == "and" and b.constant is not None and self.within(a, self.width):
            stride = {0: 0, self.width - 1: a.stride}.get(b.constant % self.width)
        if name == "and" and a.stride == 1 and b.constant:
            self.divisors.add(b.constant + 1)
        if name == "and":
            multiple = max(a.multiple, b.multiple)
            limit = min((each.limit for each in (a, b) if each.limit is not None), default=None)
        elif bounded and name != "sub":
            limit = _FOLDS["mul" if name == "mul" else "add"](a.limit or 0, b.limit or 0)
        if stride is not None and all(isinstance(each.base, int) and not each.vector for each in (a, b)):
            result = constant(kind, _FOLDS[name](int(a.scalar), int(b.scalar)))._replace(stride=wrap(stride, kind))
        else:
            result = self.apply(kind, name + " {R} {0}, {1}", a, b, stride=stride)
        return known(result, multiple, limit)

    def within(self, value: Value, boundary: int) -> bool:
        """Whether a linear value's lanes, rising, cannot straddle a multiple of `boundary`, a power of two."""
        return value.base is not None and 0 <= value.stride * (self.width - 1) < min(value.multiple, boundary)

    def shift(self, name: str, a: Value, count: Value | int) -> Value:
        """shl, lshr or ashr. As in CUDA, a count beyond the width shifts everything out."""
        kind, bits = a.kind, BITS[a.kind]
        count = constant(kind, count) if isinstance(count, int) else count
        template, places = name + " {R} {0}, {1}", count.constant
        if places is None or not 0 <= places < bits:
            valid = self.compare("ult", count, bits)
            shifted = self.apply(kind, template, a, self.binary("and", count, bits - 1))
            return self.select(valid, shifted, self.shift(name, a, bits - 1) if name == "ashr" else constant(kind, 0))
        if name == "shl" or not places:
            return self.binary("mul", a, 1 << places)
        if a.constant is not None:
            return constant(kind, (a.constant if name == "ashr" else a.constant % (1 << bits)) >> places)
        stride: int | None = None
        guard: Name = 1
        if a.stride == 1:
            self.divisors.add(1 << places)
        if self.within(a, 1 << places):
            stride = 0
        elif a.base is not None and 0 < (span := a.stride * (self.width - 1)) < 1 << places:
            rest = self.binary("and", Value(kind, a.base), (1 << places) - 1)
            stride, guard = 0, self.compare("ult", rest, (1 << places) - span).scalar
        largest = a.limit if a.limit is not None or name == "ashr" else (1 << bits) - 1
        result = self.apply(kind, template, a, count, stride=stride, guard=guard)
        return known(result, max(a.multiple >> places, 1), largest and largest >> places)

    def compare(self, predicate: str, a: Value, other: Value | int) -> Value:
        """With one of icmp's predicates."""
        b = constant(a.kind, other) if isinstance(other, int) else other
        sign, relation = predicate[:-2], predicate[-2:]
        if a.constant is not None and b.constant is not None:
            numbers = (each % (1 << BITS[a.kind]) if sign == "u" else each for each in (a.constant, b.constant))
            return TRUE if getattr(operator, relation)(*numbers) else FALSE
        if relation in _MIRRORED:
            return self.compare(sign + _MIRRORED[relation], b, a)
        if sign and b.uniform and a.vector is None and self.within(a, b.multiple):
            a = Value(a.kind, a.base)  # as in `threadIdx.x < 32`
        return self.apply("i1", "icmp " + predicate + " {T0} {0}, {1}", a, b)

    def negation(self, condition: Value) -> Value:
        return self.binary("xor", condition, TRUE)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        if no is UNDEFINED or yes == no or condition.constant == 1:
            return yes
        if yes is UNDEFINED or condition.constant == 0:
            return no
        kind, template = yes.kind, "select {T0} {0}, {R} {1}, {R} {2}"
        shape = Shape.of(yes).join(Shape.of(no))
        if condition.uniform and shape.stride is not None:
            result = self.apply(kind, template, condition, yes, no, stride=shape.stride)
        else:
            result = self.apply(kind, template, condition, yes, no)
            if result.base is None and kind != "i1" and kind not in FLOATS:
                result = self._guess(self.vector(result), condition, yes, no)
        limit = None if yes.limit is None or no.limit is None else max(yes.limit, no.limit)
        return known(result, min(yes.multiple, no.multiple), limit)._replace(root=shape.known_root)

    def _guess(self, vector: str, condition: Value, yes: Value, no: Value) -> Value:
        """A selection is linear when all lanes choose alike, as they do away from the edges of an array."""
        kind = yes.kind
        if yes.base is not None and no.base is not None and yes.stride == no.stride:
            chosen = self.all(condition)
            agreed = self.binary("or", chosen, self.negation(self.any(condition)))
            base = self.select(chosen, Value(kind, yes.base), Value(kind, no.base)).base
            return self.guarded(Value(kind, base, yes.stride), vector, agreed.scalar, yes.guard or 1, no.guard or 1)
        if yes.stride or no.stride:
            side, taken = (yes, condition) if yes.stride else (no, self.negation(condition))
            return self.guarded(Value(kind, side.base, side.stride), vector, self.all(taken).scalar, side.guard or 1)
        return Value(kind, vector=vector)

    def resize(self, value: Value, kind: str, *, signed: bool = False, unwrapped: bool = False) -> Value:
        """An integer in another width. With `unwrapped`, the caller vouches that linear lanes do not wrap around."""
        old, new = BITS[value.kind], BITS[kind]
        if old == new:
            return value
        if value.constant is not None:
            return constant(kind, value.constant if signed else value.constant % (1 << old))
        if new < old:
            stride = None if kind == "i1" else value.stride
            return known(self.apply(kind, "trunc {T0} {0} to {R}", value, stride=stride), value.multiple, value.limit)
        template = ("sext" if signed else "zext") + " {T0} {0} to {R}"
        guard = 1 if unwrapped else self.unwrapped(value, signed=signed)
        result = self.apply(kind, template, value, stride=value.stride if guard else None, guard=guard or 1)
        return known(result, value.multiple, value.limit if signed or value.limit is not None else (1 << old) - 1)

    def unwrapped(self, value: Value, *, signed: bool) -> Name:
        """The condition that a linear value does not wrap around between its first lane and its last."""
        half, span = 1 << BITS[value.kind] - 1, value.stride * (self.width - 1)
        if value.base is None or abs(span) >= half:
            return 0
        if not span or value.limit is not None or self.within(value, half):
            return 1
        lowest, first = -half if signed else 0, Value(value.kind, value.base)
        relation, bound = ("lt", lowest + 2 * half - span) if span > 0 else ("ge", lowest - span)
        return self.compare("us"[signed] + relation, first, bound).scalar

    def offset(self, pointer: Value, index: Value | int, size: int = 1) -> Value:
        """A pointer moved by so many elements. A private one is an integer."""
        index = constant("i64", index) if isinstance(index, int) else index
        if index.constant == 0:
            return pointer
        if pointer.kind != "ptr":
            moved = self.binary("add", pointer, self.binary("mul", index, size))
        else:
            template = f"getelementptr [{size} x i8], " + "{R} {0}, {T1} {1}"
            moved = self.apply("ptr", template, pointer, index, stride=pointer.stride + size * index.stride)
        return moved._replace(root=pointer.root)

    def reinterpret(self, value: Value, kind: str) -> Value:
        if value.kind == kind:
            return value
        if "ptr" not in (kind, value.kind):
            return self.apply(kind, "bitcast {T0} {0} to {R}", value)
        if "double" in (kind, value.kind):
            return self.reinterpret(self.reinterpret(value, "i64"), kind)
        name = "inttoptr" if kind == "ptr" else "ptrtoint"
        return self.apply(kind, name + " {T0} {0} to {R}", value, stride=value.stride)

    # Across lanes.

    def bits(self, mask: Value) -> Value:
        """A uniform int32 with a bit for each true lane."""
        if mask.uniform:
            return self.select(mask, constant("i32", (1 << self.width) - 1), constant("i32", 0))
        packed = self.code.emit(f"i{self.width}", f"bitcast {self.type('i1')} {mask.vector} to i{self.width}")
        return Value(
            "i32", packed if self.width == 32 else self.code.emit("i32", f"zext i{self.width} {packed} to i32")
        )

    def any(self, mask: Value) -> Value:
        return mask if mask.uniform else self.compare("ne", self.bits(mask), 0)

    def all(self, mask: Value) -> Value:
        return mask if mask.uniform else self.compare("eq", self.bits(mask), (1 << self.width) - 1)

    def lane(self, value: Value, index: Name) -> Value:
        """What one lane holds, as a uniform value. The index is an int32 below the width."""
        if value.uniform:
            return value
        text = f"extractelement {self.type(value.kind)} {self.vector(value)}, i32 {index}"
        return Value(value.kind, self.code.emit(value.kind, text))

    def shuffle(self, kind: str, count: int, first: str, second: str, lanes: Sequence[int]) -> str:
        """The given lanes of two vectors of `count` each."""
        both = f"<{count} x {kind}> {first}, <{count} x {kind}> {second}"
        return self.code.emit(
            f"<{len(lanes)} x {kind}>", f"shufflevector {both}, <{len(lanes)} x i32> {literal('i32', lanes)}"
        )

    def one_by_one(self, mask: Value, kind: str, work: Callable[..., Name | None], *operands: Value) -> Value:
        """Run `work` on the scalar operands of each lane of a mask that is not empty, and collect what it gives."""
        code = self.code

        def slot(key: object, element: str) -> str:
            return code.slot((key, element), self.width * size_of(element))

        for position, each in enumerate(operands):
            if not each.uniform:
                code.store(*self.typed(each), slot(position, each.kind), "context")
        if kind != "void" and mask != TRUE:
            code.store(self.type(kind), "zeroinitializer", slot("results", kind), "context")
        with self._each_lane(mask) as lane:
            scalars = [
                each.scalar
                if each.uniform
                else code.load(each.kind, code.element(each.kind, slot(position, each.kind), lane), "context")
                for position, each in enumerate(operands)
            ]
            if (result := work(*scalars)) is not None and kind != "void":
                code.store(kind, result, code.element(kind, slot("results", kind), lane), "context")
        if kind == "void":
            return UNDEFINED
        return Value(kind, vector=code.load(self.type(kind), slot("results", kind), "context"))

    @contextlib.contextmanager
    def _each_lane(self, mask: Value) -> Iterator[Name]:
        loop = UniformLoop(self.code, self.resize(self.bits(mask), "i64"))
        (left,) = loop.values
        yield self.call("i64", "llvm.cttz", left, flags=[("i1", 1)]).scalar
        rest = self.binary("and", left, self.binary("sub", left, 1))
        loop.repeat(self.compare("ne", rest, 0), rest)


class UniformLoop:
    """A do-while loop over uniform values."""

    def __init__(self, code: Code, *initial: Value) -> None:
        self.code, before = code, code.block
        self.top = code.block = code.new_block()
        before.jump(self.top)
        self.phis = [code.phi(self.top, each.kind, {before: each.scalar}) for each in initial]
        self.values = [Value(phi.type, phi.result) for phi in self.phis]

    def repeat(self, condition: Value, *following: Value) -> None:
        last, self.code.block = self.code.block, self.code.new_block()
        for phi, value in zip(self.phis, following, strict=True):
            phi.sources[last] = value.scalar
        last.branch(condition.scalar, self.top, self.code.block)


def literal(kind: str, numbers: Sequence[Any]) -> str:
    return "<" + ", ".join(f"{kind} {number}" for number in numbers) + ">"


def known(value: Value, multiple: int, limit: int | None) -> Value:
    """`value` with these facts, as far as they fit its type."""
    if value.constant is not None:
        return constant(value.kind, value.constant)
    if value.kind in FLOATS or value.kind in ("ptr", "i1"):
        return value
    fits = limit is not None and limit < 1 << BITS[value.kind] - 1
    return value._replace(multiple=min(multiple, 1 << BITS[value.kind]), limit=limit if fits else None)


def _fits_below(low: Value, high: Value) -> bool:
    """Whether they share no bit, so that `|` adds them."""
    return low.limit is not None and high.uniform and low.limit < high.multiple
