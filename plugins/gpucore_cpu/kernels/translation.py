"""From a kernel's tree to LLVM IR for one variant. Helpers are inlined, and every value is split into its scalars."""

import contextlib
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from gpucore import CompileFailed
from gpucore.plugin import tree
from gpucore_cpu.kernels.arithmetic import convert, is_signed, kind_of, operate
from gpucore_cpu.kernels.atomics import Atomics, operation_of
from gpucore_cpu.kernels.builtins import Builtins
from gpucore_cpu.kernels.flow import Carried, Flow, Label
from gpucore_cpu.kernels.lanes import Lanes
from gpucore_cpu.kernels.memory import Memory
from gpucore_cpu.kernels.monitor import Event
from gpucore_cpu.kernels.private import Demotions, Private, layout_of
from gpucore_cpu.kernels.reporting import Reporter
from gpucore_cpu.kernels.schedule import Schedule
from gpucore_cpu.kernels.ssa import Code
from gpucore_cpu.kernels.survey import Survey
from gpucore_cpu.kernels.tallies import Tallies, Update
from gpucore_cpu.kernels.values import FLOATS, Value, constant
from gpucore_cpu.kernels.variants import Traits, Variant
from gpucore_cpu.native import Form

_CODES = {"i1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "float": "f", "double": "d", "ptr": "q"}
_MAX_STATEMENTS = 100_000  # counting each time that a loop is written again


class _Place(NamedTuple):
    pointer: Value
    space: str
    volatile: bool = False


@attrs.frozen
class _Scope:
    """Where return, break and continue go."""

    function: tree.Function
    result: tree.Variable | None
    returned: Label
    broken: Label | None = None
    continued: Label | None = None


@attrs.frozen
class Job:
    """A kernel to translate, and what earlier tries have learnt of it."""

    kernel: tree.Function
    traits: Traits
    survey: Survey
    variant: Variant
    form: Form
    demotions: Demotions = attrs.Factory(Demotions)
    carried: Carried = attrs.Factory(dict)
    tallied: Mapping[tree.Variable, Update] = attrs.Factory(dict)


class Translation:
    """One try at a kernel. It stands if it has added nothing to the job's demotions."""

    def __init__(self, job: Job) -> None:
        self.job, kernel, traits, variant, form = job, job.kernel, job.traits, job.variant, job.form
        self.code = Code()
        self.lanes = Lanes(self.code, variant.width)
        self.schedule = Schedule(self.lanes, variant, traits)
        self.tallies = Tallies(self.schedule, job.tallied)
        self.flow = Flow(self.lanes, self.schedule.begin(), job.carried)
        self.memory = Memory(self.flow, form, prefetches=not traits.streams)
        self.private = Private(self.memory, self.schedule.context, job.demotions, job.survey)
        self.atomics, self.builtins = Atomics(self.memory), Builtins(self.lanes, form)
        self.reporter = Reporter(self.flow, self.schedule, monitored=traits.monitored)
        self._statements = 0
        self.accessed: set[tree.Variable | None] = set()  # what global loads and stores point into
        self._tables: dict[tree.Variable, str] = {}
        self._line = kernel.line  # the latest of the user's own
        with self.flow.region(kernel) as returned:
            self._take_arguments(kernel)
            self._run(kernel.body, _Scope(kernel, None, returned))
        if not self.flow.reachable:
            self.code.block = self.code.new_block()
        self.context_bytes = self.schedule.finish(
            self.private.allot(self.schedule.dispatch), lambda: self.reporter.tell(Event.END_ROUND), self.tallies.merge
        )

    def _take_arguments(self, kernel: tree.Function) -> None:
        offset = 0
        for parameter in kernel.parameters:
            offset = tree.round_up(offset, parameter.type.alignment)
            values = [self.schedule.argument(offset + at, kind) for at, kind in layout_of(parameter.type)]
            if isinstance(parameter.type, tree.Pointer):
                self.tallies.arrays[parameter] = values[0]
                values = [values[0]._replace(root=parameter)]
            self._declare(parameter, values)
            offset += parameter.type.size

    # Statements.

    def _run(self, body: tree.Body, scope: _Scope) -> None:
        for statement in body:
            if not self.flow.reachable:
                return
            if not scope.function.library:
                self._line = statement.line
            self._statements += 1
            if self._statements > _MAX_STATEMENTS:
                raise CompileFailed(f"{self._line}: with its helpers inlined, the kernel is too long for the CPU")
            self._statement(statement, scope)

    def _statement(self, node: tree.Statement, scope: _Scope) -> None:
        flow = self.flow
        match node:
            case tree.Declare(value=None):
                self.private.declare(node.variable, initialised=False)
            case tree.Declare(value=tree.Compose() as value):
                self._initialise(node.variable, value)
            case tree.Declare() if node.value:
                self._declare(node.variable, self._values(node.value))
            case tree.Assign():
                values = self._values(node.value)
                self._write(self._place(node.place), node.place.type, values)
            case tree.Call():
                self._call(node)
            case tree.Effect():
                result = self._effect(node.name, node.arguments)
                if node.result and result:
                    self._declare(node.result, [result])
            case tree.Print():
                self.reporter.print(node, [self._value(each) for each in node.arguments])
            case tree.If():
                self._branch(node, scope)
            case tree.Loop():
                self._loop(node, scope)
            case tree.Switch():
                self._switch(node, scope)
            case tree.Break() if scope.broken:
                flow.leave(scope.broken)
            case tree.Continue() if scope.continued:
                flow.leave(scope.continued)
            case tree.Return():
                if node.value and scope.result:
                    self._write(self._place(scope.result), scope.result.type, self._values(node.value))
                if scope.function.kernel:
                    self.reporter.tell(Event.RETURN)
                flow.leave(scope.returned)
            case _:
                raise NotImplementedError(f"{node.line}: the CPU cannot run {type(node).__name__}")

    def _declare(self, variable: tree.Variable, values: list[Value]) -> None:
        self.private.declare(variable, initialised=True)
        self._write(self._place(variable), variable.type, values)

    def _initialise(self, variable: tree.Variable, value: tree.Compose) -> None:
        parts = [(at, item.type, self._values(item)) for at, item in _parts(value)]
        self.private.declare(variable, initialised=True)
        self.private.clear(variable)
        for at, type, values in parts:
            self._write(self._moved(self._place(variable), at), type, values)

    def _call(self, node: tree.Call) -> None:
        arguments = [self._values(each) for each in node.arguments]
        if node.result:
            self.private.declare(node.result, initialised=False)
        with self.flow.region(node) as returned:
            for parameter, values in zip(node.function.parameters, arguments, strict=True):
                self._declare(parameter, values)
            self._run(node.function.body, _Scope(node.function, node.result, returned))

    def _branch(self, node: tree.If, scope: _Scope) -> None:
        flow, condition = self.flow, self._value(node.condition)
        match node.then, node.otherwise:
            case [tree.Break()], [] if scope.broken:
                return flow.leave(scope.broken, condition)
        with flow.region(node) as end:
            with flow.region(node) if node.otherwise else contextlib.nullcontext(end) as otherwise:
                flow.leave(otherwise, self.lanes.negation(condition))
                self._run(node.then, scope)
                flow.leave(end)
            return self._run(node.otherwise, scope)

    def _loop(self, node: tree.Loop, scope: _Scope) -> None:
        flow = self.flow

        def iteration() -> None:
            flow.leave(broken, self.lanes.negation(self._value(node.condition)))
            if flow.reachable:
                with flow.region(node) as continued:
                    self._run(node.body, attrs.evolve(scope, broken=broken, continued=continued))
                self._run(node.step, attrs.evolve(scope, broken=broken))

        assigned = self.job.survey.assigned_in[node]
        with flow.region(node) as broken:
            flow.repeat(iteration, [cell for cell in flow.cells if isinstance(cell, tuple) and cell[0] in assigned])

    def _switch(self, node: tree.Switch, scope: _Scope) -> None:
        """Each case's body follows the end of a region, and the first case's region is the innermost."""
        flow, value = self.flow, self._value(node.value)
        with flow.region(node) as broken:
            regions = [flow.region(case) for case in node.cases]
            labels = [region.__enter__() for region in reversed(regions)][::-1]
            otherwise = broken
            for case, label in zip(node.cases, labels, strict=True):
                otherwise = label if case.default else otherwise
                for number in case.values:
                    if flow.reachable:
                        flow.leave(label, self.lanes.compare("eq", value, number))
            flow.leave(otherwise)
            for case, region in zip(node.cases, regions, strict=True):
                region.__exit__(None, None, None)
                self._run(case.body, attrs.evolve(scope, broken=broken))

    def _effect(self, name: str, expressions: tuple[tree.Expression, ...]) -> Value | None:
        lanes, flow, arguments = self.lanes, self.flow, [self._value(each) for each in expressions]
        match name:
            case "barrier":
                flow.require_lanes()
                self.reporter.tell(Event.BARRIER, self._line)
                self.private.note_barrier()
                self.schedule.barrier()
            case "fence":
                self.code.do("fence seq_cst")
            case "sync_warp" | "warp_step":  # its lanes are in step already
                self.reporter.tell(Event.WARP_SYNC)
            case "active_lanes":
                return lanes.bits(flow.mask)
            case "ballot":
                self.reporter.tell(Event.WARP_SYNC)
                return lanes.binary("and", lanes.bits(lanes.binary("and", flow.mask, arguments[1])), arguments[0])
            case "shuffle":
                self.reporter.tell(Event.WARP_SYNC)
                return self.builtins.shuffle(arguments[1], arguments[2])
            case _:
                pointer, *operands = arguments
                assert isinstance(expressions[0].type, tree.Pointer)
                space, signed = expressions[0].type.space, is_signed(expressions[1].type)
                operation = operation_of(name, operands[0].kind, signed=signed)
                if space == "global":
                    return self.tallies.update(self.atomics, operation, pointer, *operands)
                self.reporter.access(Event.ATOMIC, self._line, pointer, operands[0])
                return self.atomics.update(operation, pointer, space, *operands)
        return None

    # Places.

    def _place(self, node: tree.Expression) -> _Place:
        match node:
            case tree.Variable(space="private"):
                return _Place(self.private.address(node), "private")
            case tree.Variable(space="shared"):
                return _Place(
                    self.lanes.offset(self.schedule.shared, self.job.survey.shared[node]), "shared", node.volatile
                )
            case tree.Variable():
                return _Place(Value("ptr", self._table(node)), "constant")
            case tree.Deref(pointer=pointer) if isinstance(pointer.type, tree.Pointer):
                return _Place(self._value(pointer), pointer.type.space, pointer.type.volatile)
            case tree.Member():
                return self._moved(self._place(node.base), node.field.offset)
            case tree.Element():
                base = self._place(node.base)
                return base._replace(pointer=self._indexed(base.pointer, base.space, node.index, node.type.size))
        raise NotImplementedError(f"{self._line}: {type(node).__name__} has no address")

    def _moved(self, place: _Place, offset: int) -> _Place:
        return place._replace(pointer=self.lanes.offset(place.pointer, offset))

    def _indexed(self, pointer: Value, space: str, expression: tree.Expression, size: int) -> Value:
        index = self._value(expression)
        signed = is_signed(expression.type)
        # Lanes of a rising int wrap around only within a few places of 2**31 elements before the pointer.
        rising = 0 < index.stride <= 1024 and (signed or space != "global")
        wide = self.lanes.resize(index, "i64", signed=signed or rising, unwrapped=rising)
        return self.lanes.offset(pointer, wide, size)

    def _table(self, variable: tree.Variable) -> str:
        """A constant variable, as a global of the module."""
        if variable not in self._tables:
            data = bytearray(variable.type.size)
            for at, item in _parts(variable.value) if variable.value else ():
                assert isinstance(item, tree.Constant)
                kind = kind_of(item.type)
                number = item.value if kind in (*FLOATS, "ptr") else constant(kind, item.value).constant
                struct.pack_into(f"={_CODES[kind]}", data, at, number)
            name = self._tables[variable] = f"@table{len(self._tables)}"
            text = "".join(f"\\{byte:02x}" for byte in data)
            self.code.globals[name] = f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'
        return self._tables[variable]

    def _read(self, place: _Place, type: tree.Type) -> list[Value]:
        parts = [(self.lanes.offset(place.pointer, at), kind) for at, kind in layout_of(type)]
        if place.space == "private":
            return [self.private.load(pointer, kind) for pointer, kind in parts]
        self._watch(place, Event.READ, [(pointer, constant(kind, 0)) for pointer, kind in parts])
        values = [self.memory.load(pointer, kind, place.space) for pointer, kind in parts]
        if place.volatile and place.space == "global":
            self.code.do("fence acquire")  # or Arm may read data before the flag that a thread waits for; free on x86
        return values

    def _write(self, place: _Place, type: tree.Type, values: list[Value]) -> None:
        layout = layout_of(type)
        parts = [(self.lanes.offset(place.pointer, at), value) for (at, _), value in zip(layout, values, strict=True)]
        if place.space == "private":
            for pointer, value in parts:
                self.private.store(pointer, value)
            return
        self._watch(place, Event.WRITE, parts)
        if 1 < len(values) <= 4 and layout == tuple((i * values[0].size, values[0].kind) for i in range(len(values))):
            self.memory.store_row(place.pointer, values, place.space)
            return
        for pointer, value in parts:
            self.memory.store(pointer, value, place.space)

    def _watch(self, place: _Place, event: Event, parts: list[tuple[Value, Value]]) -> None:
        if place.volatile:
            self.code.do('fence syncscope("singlethread") seq_cst')  # LLVM moves no access across this
        if place.space == "global":
            self.accessed.add(place.pointer.root)
        if place.space == "shared":
            for pointer, value in parts:
                self.reporter.access(event.volatile if place.volatile else event, self._line, pointer, value)

    # Expressions.

    def _values(self, node: tree.Expression) -> list[Value]:
        """The scalars of a value of any type, in the order of its layout."""
        match node:
            case tree.Variable() | tree.Deref() | tree.Member() | tree.Element():
                return self._read(self._place(node), node.type)
            case tree.Select():
                condition = self._value(node.condition)
                pairs = zip(self._values(node.then), self._values(node.otherwise), strict=True)
                return [self.lanes.select(condition, *pair) for pair in pairs]
            case tree.Compose():  # through a variable, which knows how to fit a field into a union
                variable = self.private.demotions.temporaries.setdefault(node, tree.Variable("", node.type))
                self._initialise(variable, node)
                return self._values(variable)
        return [self._value(node)]

    def _value(self, node: tree.Expression) -> Value:
        lanes = self.lanes
        match node:
            case tree.Constant():
                return constant(kind_of(node.type), node.value)
            case tree.Binary():
                left, right = self._value(node.left), self._value(node.right)
                return operate(lanes, node.operator, left, right, signed=is_signed(node.left.type))
            case tree.Convert():
                signs = {"from_signed": is_signed(node.operand.type), "to_signed": is_signed(node.type)}
                return convert(lanes, self._value(node.operand), kind_of(node.type), **signs)
            case tree.AddressOf():
                return self._place(node.place).pointer
            case tree.Offset():
                return self._indexed(self._value(node.pointer), node.type.space, node.index, node.type.target.size)
            case tree.Unary():
                operand = self._value(node.operand)
                if operand.kind in FLOATS:
                    return lanes.apply(operand.kind, "fneg {R} {0}", operand)
                if node.operator == "-":
                    return lanes.binary("sub", constant(operand.kind, 0), operand)
                return lanes.binary("xor", operand, -1)
            case tree.Intrinsic(arguments=()):
                return self.schedule.positions[node.name]
            case tree.Intrinsic():
                arguments = [self._value(each) for each in node.arguments]
                return self.builtins.pure(node.name, kind_of(node.type), arguments, signed=is_signed(node.type))
        (value,) = self._values(node)
        return value


def _parts(value: tree.Expression, offset: int = 0) -> Iterator[tuple[int, tree.Expression]]:
    """What a Compose is made of in the end, with offsets."""
    if not isinstance(value, tree.Compose):
        yield offset, value
        return
    for index, item in enumerate(value.items):
        at = value.type.fields[index].offset if isinstance(value.type, tree.Struct) else index * item.type.size
        yield from _parts(item, offset + at)
