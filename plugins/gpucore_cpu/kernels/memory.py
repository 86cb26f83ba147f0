"""Loads and stores through real addresses. A lane that is masked off touches nothing that anyone could notice.

Masked instructions are the second choice even where there are any: prefetchers ignore them, and a load cannot take
its value from a masked store in flight. Shared memory needs none. One thread owns it and it has margins, so idle lanes
just read it, and write back what they found.
"""

from gpucore_cpu.kernels.arithmetic import convert
from gpucore_cpu.kernels.flow import Flow
from gpucore_cpu.kernels.lanes import literal
from gpucore_cpu.kernels.ssa import Effect, Name
from gpucore_cpu.kernels.values import FLOATS, TRUE, Value, constant, size_of
from gpucore_cpu.native import Form

_MAX_STEP = 4  # elements from one lane to the next, up to which reading them all and picking beats a gather
_CACHE_LINE = 64
_PREFETCH_DISTANCE = 256  # bytes; the best of 256 to 2,048 on Zen 5, for stencils and transposes


class Memory:
    def __init__(self, flow: Flow, form: Form, *, prefetches: bool) -> None:
        self.prefetches = prefetches
        self.flow, self.lanes, self.code, self.form = flow, flow.lanes, flow.code, form
        self.has_masks = "avx512f" in form.features  # for every kind of access

    def load(self, pointer: Value, kind: str, space: str) -> Value:
        lanes, code = self.lanes, self.code
        if kind == "i1":
            return convert(lanes, self.load(pointer, "i8", space), kind)
        self.flow.require_lanes()
        if pointer.uniform:
            return Value(kind, code.load(kind, pointer.scalar, space))
        wide, step = lanes.type(kind), self._step(pointer, kind)

        def together() -> str:
            if step == 0:
                return lanes.vector(Value(kind, code.load(kind, pointer.scalar, space)))
            self._prefetch(pointer, space)
            return self._load_every(step or 0, pointer, kind, space)

        def masked() -> str:
            arguments = ("ptr", pointer.scalar), ("i32", 1), lanes.typed(self.flow.mask), (wide, "zeroinitializer")
            name = f"llvm.masked.load.{lanes.suffix(kind)}.p0"
            return code.call(wide, name, *arguments, effect=Effect.READS, memory=space)

        def partial() -> str:
            linear = self._holds(pointer, whole=False) if step == 1 and self._can_mask(kind, space) else 0
            return code.either(linear, wide, masked, lambda: self._gather(pointer, kind, space))

        if step is None:
            code.block.scattered += 1
            return Value(kind, vector=partial())
        whole = step != 0 and space != "shared"
        loaded = Value(kind, vector=code.either(self._holds(pointer, whole=whole), wide, together, partial))
        if step == 0 and kind not in FLOATS:  # as in table[ids[i / width] * width + i % width]
            return lanes.guarded(lanes.lane(loaded, 0), lanes.vector(loaded), pointer.guard or 1)
        return loaded

    def store(self, pointer: Value, value: Value, space: str) -> None:
        lanes, code = self.lanes, self.code
        if value.kind == "i1":
            value = lanes.resize(value, "i8")
        self.flow.require_lanes()
        kind, mask, step = value.kind, self.flow.mask, self._step(pointer, value.kind) or 0
        if pointer.uniform:
            code.store(kind, lanes.lane(value, self.first_lane()).scalar, pointer.scalar, space)
            return

        def together() -> None:
            self._prefetch(pointer, space)
            old = Value(kind, vector=self._load_every(step, pointer, kind, space)) if space == "shared" else value
            self._store_every(step, pointer, lanes.select(mask, value, old), space)

        def masked() -> None:
            self._store_some(pointer, kind, lanes.width, lanes.vector(value), lanes.vector(mask), space)

        def partial() -> None:
            linear = self._holds(pointer, whole=False) if step == 1 and self._can_mask(kind, space) else 0
            code.either(linear, "void", masked, lambda: self._scatter(pointer, value, space))

        if not step:
            code.block.scattered += 1
        served = abs(step) == 1 or (step > 1 and (self.has_masks or space == "shared"))
        code.either(self._holds(pointer, whole=space != "shared") if served else 0, "void", together, partial)

    def store_row(self, pointer: Value, values: list[Value], space: str) -> None:
        """Values of one kind that lie side by side, such as a float4."""
        lanes, kind = self.lanes, values[0].kind
        self.flow.require_lanes()

        def apart() -> None:
            for index, value in enumerate(values):
                self.store(lanes.offset(pointer, index * value.size), value, space)

        def interleaved() -> None:
            width, count = lanes.width, len(values)
            vectors = [lanes.vector(value) for value in values] * 2
            halves = [lanes.shuffle(kind, width, vectors[at], vectors[at + 1], range(2 * width)) for at in (0, 2)]
            order = [field * width + lane for lane in range(width) for field in range(count)]
            row = lanes.shuffle(kind, 2 * width, halves[0], halves[1], order)
            self.code.store(f"<{len(order)} x {kind}>", row, pointer.scalar, space)

        dense = kind != "i1" and self._step(pointer, kind) == len(values) > 1
        self.code.either(self._holds(pointer, whole=True) if dense else 0, "void", interleaved, apart)

    def first_lane(self) -> Name:
        """The number of the first that is running."""
        if self.flow.mask == TRUE:
            return 0
        return self.code.call("i32", "llvm.cttz.i32", ("i32", self.lanes.bits(self.flow.mask).scalar), ("i1", 0))

    def _can_mask(self, kind: str, space: str) -> bool:
        return space != "shared" and (self.has_masks or (self.form.x86 and size_of(kind) >= 4))

    def _step(self, pointer: Value, kind: str) -> int | None:
        """Elements from one lane's address to the next, where that is known and small."""
        step, odd = divmod(pointer.stride, size_of(kind))
        return step if pointer.base is not None and not odd and -1 <= step <= _MAX_STEP else None

    def _holds(self, pointer: Value, *, whole: bool) -> Name:
        """The condition that a pointer is linear, and if asked that every lane is running."""
        return self.lanes.both(pointer.guard or 1, self.lanes.all(self.flow.mask).scalar if whole else 1)

    def _prefetch(self, pointer: Value, space: str) -> None:
        """What a later gang will want. Tiles and grid-stride loops jump about too much for the processor to guess."""
        for offset in (
            range(0, pointer.stride * self.lanes.width, _CACHE_LINE) if self.prefetches and space == "global" else ()
        ):
            address = self.code.element("i8", pointer.scalar, _PREFETCH_DISTANCE + offset)
            self.code.call("void", "llvm.prefetch.p0", ("ptr", address), ("i32", 0), ("i32", 2), ("i32", 1))

    def _load_every(self, step: int, pointer: Value, kind: str, space: str) -> str:
        lanes, code, width = self.lanes, self.code, self.lanes.width
        if step == 1:
            return code.load(lanes.type(kind), pointer.scalar, space)
        if step == -1:
            backwards = code.load(lanes.type(kind), code.element(kind, pointer.scalar, 1 - width), space)
            return lanes.shuffle(kind, width, backwards, backwards, range(width)[::-1])
        # In two halves that overlap, so as to read nothing beyond the last lane's element.
        half, overlap = width * step // 2, step - 1
        low, high = (
            code.load(f"<{half} x {kind}>", code.element(kind, pointer.scalar, start), space)
            for start in (0, half - overlap)
        )
        return lanes.shuffle(kind, half, low, high, [at + overlap * (at >= half) for at in range(0, 2 * half, step)])

    def _store_every(self, step: int, pointer: Value, value: Value, space: str) -> None:
        lanes, code, width, kind = self.lanes, self.code, self.lanes.width, value.kind
        vector, places = lanes.vector(value), range(width * abs(step))
        if step == 1:
            code.store(lanes.type(kind), vector, pointer.scalar, space)
        elif step == -1:
            backwards = lanes.shuffle(kind, width, vector, vector, places[::-1])
            code.store(lanes.type(kind), backwards, code.element(kind, pointer.scalar, 1 - width), space)
        else:
            spread = lanes.shuffle(kind, width, vector, vector, [place // step for place in places])
            own, span = literal("i1", [int(place % step == 0) for place in places]), f"<{len(places)} x {kind}>"
            if space != "shared":
                self._store_some(pointer, kind, len(places), spread, own, space)
                return
            old = code.load(span, pointer.scalar, space)
            mixed = code.emit(span, f"select <{len(places)} x i1> {own}, {span} {spread}, {span} {old}")
            code.store(span, mixed, pointer.scalar, space)

    def _store_some(self, pointer: Value, kind: str, count: int, vector: str, mask: str, space: str) -> None:
        arguments = (f"<{count} x {kind}>", vector), ("ptr", pointer.scalar), ("i32", 1), (f"<{count} x i1>", mask)
        self.code.call("void", f"llvm.masked.store.{self.lanes.suffix(kind, count)}.p0", *arguments, memory=space)

    # Where the processor has no instruction for these, LLVM would write a branch for every lane.

    def _gather(self, pointer: Value, kind: str, space: str) -> str:
        lanes, mask = self.lanes, self.flow.mask
        if not (self.has_masks and size_of(kind) >= 4):
            return lanes.vector(lanes.one_by_one(mask, kind, lambda at: self.code.load(kind, at, space), pointer))
        name = f"llvm.masked.gather.{lanes.suffix(kind)}.{lanes.suffix('ptr')}"
        arguments = lanes.typed(pointer), ("i32", 1), lanes.typed(mask), lanes.typed(constant(kind, 0))
        return self.code.call(lanes.type(kind), name, *arguments, effect=Effect.READS, memory=space)

    def _scatter(self, pointer: Value, value: Value, space: str) -> None:
        lanes, mask, kind = self.lanes, self.flow.mask, value.kind
        if not (self.has_masks and value.size >= 4):
            lanes.one_by_one(mask, "void", lambda at, each: self.code.store(kind, each, at, space), pointer, value)
            return
        name = f"llvm.masked.scatter.{lanes.suffix(kind)}.{lanes.suffix('ptr')}"
        self.code.call(
            "void", name, lanes.typed(value), lanes.typed(pointer), ("i32", 1), lanes.typed(mask), memory=space
        )
