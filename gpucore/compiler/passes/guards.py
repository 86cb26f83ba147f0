"""Makes kernels report their faults: failed asserts, and in checked mode any access out of bounds.

A kernel gains parameters after its own: the report's address and a number for its program, and in checked mode the
bytes of extern shared memory and of each tensor. In checked mode every pointer becomes a struct that carries the bounds
of what it was made from. A thread that fails a check skips that access and all later ones, and leaves each loop that
has no barrier, but otherwise runs on, so that its block is not left waiting. One that fails an assert returns.
"""

from typing import NamedTuple

import attrs

from gpucore.compiler import tree
from gpucore.compiler.faults import MISALIGNED
from gpucore.compiler.language import folding
from gpucore.compiler.language.folding import binary, convert
from gpucore.compiler.passes.divergence import Synchronizing
from gpucore.compiler.tree import (
    BOOL,
    INT32,
    INT64,
    UINT32,
    UINT64,
    Array,
    Body,
    Constant,
    Expression,
    Function,
    Line,
    Pointer,
    Statement,
    Struct,
    Variable,
)

_FAR = 2**40  # bytes each way, for a pointer whose bounds are not known
_REPORT = Pointer(UINT64, "global")
_STATE = tree.lay_out(
    Struct("state"), [("report", _REPORT, 1), ("program", UINT64, 1), ("shared", INT64, 1), ("failed", BOOL, 1)]
)


class Site(NamedTuple):
    line: Line
    failure: str  # of an assert; empty for an access


def _member(base: Expression, index: int) -> Expression:
    assert isinstance(base.type, Struct)
    if isinstance(base, tree.Compose):
        return base.items[index] if base.items else folding.zero(base.type.fields[index].type)
    return tree.Member(base.type.fields[index].type, base, base.type.fields[index])


def _wide(value: int) -> Constant:
    return Constant(INT64, value)


class Guards:
    """`report` is from kernels/library/preludes/faults.cuh. A report's numbers index `sites` and `targets`."""

    def __init__(self, report: Function, checked: bool) -> None:
        self.report, self.checked, self.synchronizing = report, checked, Synchronizing()
        self.sites: dict[Site, int] = {}
        self.targets: dict[str, int] = {"a null pointer": 0}
        self.asserting: set[Function] = set()
        self.functions: dict[Function, Function] = {}  # what each has become
        self._bounded: dict[tree.Space, Struct] = {}
        self._structs: dict[Struct, Struct] = {}
        self._variables: dict[Variable, Variable] = {}

    def module(self, module: tree.Module) -> tree.Module:
        for function in tree.functions(*module.kernels):
            nodes = list(tree.walk(*function.body))
            if any(isinstance(each, tree.Fail) or getattr(each, "function", None) in self.asserting for each in nodes):
                self.asserting.add(function)
            self.functions[function] = _Rewriter(self, function).function()
        return tree.Module(tuple(self.functions[kernel] for kernel in module.kernels), self.checked)

    def site(self, line: Line, failure: str = "") -> Constant:
        return Constant(INT32, self.sites.setdefault(Site(line, failure), len(self.sites)))

    def target(self, name: str) -> Constant:
        return Constant(INT32, self.targets.setdefault(f"`{name}`" if name else "a temporary", len(self.targets)))

    def bounded(self, space: tree.Space) -> Struct:
        """A pointer with its bounds: where its target starts, its offset and the size in bytes, and a name."""
        if space not in self._bounded:
            fields: list[tuple[str, tree.Type, int]] = [("start", Pointer(tree.INT8, space), 1), ("offset", INT64, 1)]
            self._bounded[space] = tree.lay_out(Struct("bounded"), [*fields, ("size", INT64, 1), ("target", INT32, 1)])
        return self._bounded[space]

    def type(self, kind: tree.Type) -> tree.Type:
        if not self.checked or isinstance(kind, tree.Scalar):
            return kind
        if isinstance(kind, Pointer):
            return self.bounded(kind.space)
        if isinstance(kind, Array):
            return Array(self.type(kind.element), kind.length)
        if kind not in self._structs:
            fields = [(field.name, self.type(field.type), 1) for field in kind.fields]
            same = all(new == field.type for (_, new, _), field in zip(fields, kind.fields, strict=True))
            self._structs[kind] = kind if same else tree.lay_out(attrs.evolve(kind), fields, kind.alignment)
        return self._structs[kind]

    def variable(self, variable: Variable) -> Variable:
        if variable not in self._variables:
            kind = self.type(variable.type)
            made = variable if kind == variable.type else Variable(variable.name, kind, variable.space)
            self._variables[variable] = made
        return self._variables[variable]


class _Rewriter:
    def __init__(self, guards: Guards, function: Function) -> None:
        self._guards, self._original = guards, function
        self._pointer = Variable("state", Pointer(_STATE, "private"))
        self._state = tree.Deref(_STATE, self._pointer)
        self._failed = _member(self._state, 3)
        self._caller = Variable("site", INT32)  # a fault within the library is the user's call's
        self._line, self._out = function.line, list[Statement]()

    def function(self) -> Function:
        original, guards = self._original, self._guards
        if original.kernel:
            parameters = self._start_kernel()
        else:
            parameters = (*map(guards.variable, original.parameters), self._pointer, self._caller)
        body = (*self._out, *self._body(original.body))
        return attrs.evolve(original, parameters=parameters, result=guards.type(original.result), body=body)

    def _start_kernel(self) -> tuple[Variable, ...]:
        guards, own = self._guards, self._original.parameters
        added = [Variable("report", _REPORT), Variable("program", UINT64)]
        added += [Variable("shared", INT64)] * guards.checked
        state = self._hold(tree.Compose(_STATE, tuple(added)))
        self._out.append(tree.Declare(self._line, self._pointer, tree.AddressOf(Pointer(_STATE, "private"), state)))
        for parameter in own:
            if guards.checked and isinstance(parameter.type, Pointer):
                added.append(size := Variable("size", INT64))
                first = self._bounds(parameter, size, parameter.name)
                self._out.append(tree.Declare(self._line, guards.variable(parameter), first))
        return *own, *added

    def _hold(self, value: Expression) -> Variable:
        self._out.append(tree.Declare(self._line, held := Variable("", value.type), value))
        return held

    def _site(self) -> Expression:
        return self._caller if self._original.library else self._guards.site(self._line)

    def _fail(self, site: Expression, target: Expression, index: Expression, length: Expression) -> Body:
        arguments = _member(self._state, 0), _member(self._state, 1), site, target, index, length
        return tree.Call(self._line, None, self._guards.report, arguments), tree.Assign(
            self._line, self._failed, folding.TRUE
        )

    def _require(self, holds: Expression, target: Expression, index: Expression, length: Expression) -> None:
        fails = folding.unary("!", binary("|", holds, self._failed))
        self._out.append(tree.If(self._line, fails, self._fail(self._site(), target, index, length)))

    def _unless_failed(self, *statements: Statement) -> None:
        self._out.append(tree.If(self._line, folding.unary("!", self._failed), statements))

    # Statements.

    def _body(self, body: Body) -> Body:
        outer, line, self._out = self._out, self._line, []
        for statement in body:
            self._line = statement.line
            self._statement(statement)
        made, self._out, self._line = tuple(self._out), outer, line
        return made

    def _return(self) -> Statement:
        kind = self._guards.type(self._original.result)
        return tree.Return(self._line, None if kind is tree.VOID else folding.zero(kind))

    def _statement(self, node: Statement) -> None:
        guards, line = self._guards, node.line
        match node:
            case tree.Fail():
                self._out += self._fail(guards.site(line, node.message), Constant(INT32, 0), _wide(0), _wide(0))
                self._out.append(self._return())
            case tree.Declare(value=None) if (variable := guards.variable(node.variable)) is not node.variable:
                self._out.append(tree.Declare(line, variable, folding.zero(variable.type)))  # no bounds may be junk
            case tree.Assign() if guards.checked and not _is_plain(node.place):
                value = self._value(node.value)
                self._unless_failed(tree.Assign(line, self._place(node.place, check=True), value))
            case tree.Call():
                arguments = (*map(self._value, node.arguments), self._pointer, self._site())
                result = node.result and guards.variable(node.result)
                self._out.append(tree.Call(line, result, guards.functions[node.function], arguments))
                if node.function in guards.asserting:
                    self._out.append(tree.If(line, self._failed, (self._return(),)))
            case tree.Effect(result=Variable() as result) if guards.checked and node.name.startswith("atomic_"):
                kind = node.arguments[0].type
                assert isinstance(kind, Pointer)
                values = [*map(self._value, node.arguments[1:])]
                address = self._checked_address(self._value(node.arguments[0]), kind)
                self._out.append(tree.Declare(line, result, folding.zero(result.type)))
                old = Variable("", result.type)
                self._unless_failed(
                    tree.Effect(line, old, node.name, (address, *values)), tree.Assign(line, result, old)
                )
            case tree.If():
                condition = self._value(node.condition)
                self._out.append(tree.If(line, condition, self._body(node.then), self._body(node.otherwise)))
            case tree.Loop():
                self._loop(node)
            case tree.Switch():
                value = self._value(node.value)
                cases = (attrs.evolve(case, body=self._body(case.body)) for case in node.cases)
                self._out.append(tree.Switch(line, value, tuple(cases)))
            case _:
                self._out.append(tree.rebuild(node, self._value))

    def _loop(self, loop: tree.Loop) -> None:
        line, body, step = loop.line, loop.body, self._body(loop.step)
        if not self._guards.checked:
            self._out.append(attrs.evolve(loop, body=self._body(body), step=step))
            return
        test = tree.If(line, folding.unary("!", loop.condition), (tree.Break(line),))
        goes_on = folding.TRUE if self._guards.synchronizing(loop) else folding.unary("!", self._failed)
        if not self._original.library and _may_wait_for_lock(loop):
            step = (*step, *self._give_up_after_fault())
        self._out.append(tree.Loop(line, goes_on, self._body((test, *body)), step))

    def _give_up_after_fault(self) -> Body:
        """The thread that failed may hold the lock, and will never release it."""
        flag, reported = convert(_member(self._state, 0), Pointer(UINT32, "global")), Variable("", UINT32)
        return (
            tree.Effect(self._line, reported, "atomic_or", (flag, Constant(UINT32, 0))),
            tree.Assign(self._line, self._failed, binary("|", self._failed, convert(reported, BOOL))),
        )

    # Expressions.

    def _value(self, node: Expression) -> Expression:
        guards, kind = self._guards, node.type
        if not guards.checked:
            return node
        match node:
            case Variable() | tree.Deref() | tree.Member() | tree.Element():
                if _is_plain(node):
                    return self._place(node, check=False)
                place = self._place(node, check=True)
                self._out.append(tree.Declare(self._line, loaded := Variable("", place.type), folding.zero(place.type)))
                self._unless_failed(*folding.stores(loaded, place, self._line))
                return loaded
            case Constant(type=Pointer()):
                return folding.zero(guards.type(kind))
            case tree.AddressOf():
                return self._address(node.place)
            case tree.Offset():
                return self._moved(
                    self._value(node.pointer), self._value(node.index), guards.type(node.type.target).size
                )
            case tree.Convert(operand=operand) if isinstance(operand.type, Pointer):
                pointer = self._value(operand)
                return pointer if isinstance(kind, Pointer) else self._number(self._settled(pointer))
            case tree.Convert(type=Pointer()):
                return self._from_number(node.operand)
            case tree.Compose() | tree.Select():
                return attrs.evolve(tree.rebuild(node, self._value), type=guards.type(kind))  # type: ignore[arg-type]
        return tree.rebuild(node, self._value)

    def _settled(self, pointer: Expression) -> Expression:
        return pointer if isinstance(pointer, Variable) else self._hold(pointer)

    def _bounds(self, start: Expression, size: Expression, name: str) -> Expression:
        assert isinstance(start.type, Pointer)
        kind = self._guards.bounded(start.type.space)
        return tree.Compose(
            kind, (convert(start, Pointer(tree.INT8, start.type.space)), _wide(0), size, self._guards.target(name))
        )

    def _moved(self, pointer: Expression, index: Expression, stride: int) -> Expression:
        pointer = self._settled(pointer)
        assert isinstance(pointer.type, Struct)
        start, offset, size, target = (_member(pointer, at) for at in range(4))
        # An index too large to scale would wrap round, perhaps back into bounds.
        count, limit = convert(index, INT64), 2**61 // stride
        count = folding.intrinsic(INT64, "max", (folding.intrinsic(INT64, "min", (count, _wide(limit))), _wide(-limit)))
        return tree.Compose(pointer.type, (start, binary("+", offset, binary("*", count, _wide(stride))), size, target))

    def _number(self, pointer: Expression) -> Expression:
        return binary("+", convert(_member(pointer, 0), UINT64), convert(_member(pointer, 1), UINT64))

    def _from_number(self, number: Expression) -> Expression:
        """It keeps the bounds of the pointer that the number was made from, if that is in sight."""
        operands = (each.operand for each in tree.walk(number) if isinstance(each, tree.Convert))
        source = next((each for each in operands if isinstance(each.type, Pointer)), None)
        address = self._value(number)
        if source is None:
            start = convert(binary("-", address, Constant(UINT64, _FAR)), Pointer(tree.INT8, "global"))
            return self._moved(self._bounds(start, _wide(2 * _FAR), ""), _wide(_FAR), 1)
        pointer = self._settled(self._value(source))
        return self._moved(pointer, binary("-", address, self._number(pointer)), 1)

    def _size(self, variable: Variable) -> Expression:
        return _wide(variable.type.size) if variable.type.size else _member(self._state, 2)

    def _address(self, place: Expression) -> Expression:
        match place:
            case tree.Deref():
                return self._value(place.pointer)
            case tree.Member():
                return self._moved(self._address(place.base), _wide(self._field(place).offset), 1)
            case tree.Element():
                return self._moved(
                    self._address(place.base), self._value(place.index), self._guards.type(place.type).size
                )
        assert isinstance(place, Variable)
        variable = self._guards.variable(place)
        first: Expression = variable
        if isinstance(variable.type, Array):
            first = tree.Element(variable.type.element, variable, Constant(INT32, 0))
        return self._bounds(
            tree.AddressOf(Pointer(first.type, variable.space), first), self._size(variable), variable.name
        )

    def _field(self, member: tree.Member) -> tree.Field:
        before, after = member.base.type, self._guards.type(member.base.type)
        assert isinstance(before, Struct) and isinstance(after, Struct)
        return after.fields[before.fields.index(member.field)]

    def _place(self, place: Expression, check: bool) -> Expression:
        match place:
            case tree.Deref():
                assert isinstance(place.pointer.type, Pointer)
                kind = attrs.evolve(place.pointer.type, target=self._guards.type(place.type))
                return tree.Deref(kind.target, self._checked_address(self._value(place.pointer), kind))
            case tree.Member():
                field = self._field(place)
                return tree.Member(field.type, self._place(place.base, check), field)
            case tree.Element():
                base, index = self._place(place.base, check), self._value(place.index)
                assert isinstance(base.type, Array)
                if check and not folding.is_within(place):
                    index = self._hold(convert(index, INT64))
                    length: Expression = _wide(base.type.length)
                    if not base.type.length:
                        length = binary("/", _member(self._state, 2), _wide(base.type.element.size))
                    within = binary("<", convert(index, UINT64), convert(length, UINT64))
                    self._require(within, self._guards.target(_name_of(place.base)), index, length)
                return tree.Element(base.type.element, base, index)
        assert isinstance(place, Variable)
        return self._guards.variable(place)

    def _checked_address(self, pointer: Expression, kind: Pointer) -> Expression:
        pointer = self._settled(pointer)
        start, offset, size, target = (_member(pointer, at) for at in range(4))
        width = _wide(max(1, kind.target.size))
        within = binary("&", binary(">=", offset, _wide(0)), binary("<=", offset, binary("-", size, width)))
        self._require(within, target, binary("/", offset, width), binary("/", size, width))
        if kind.target.alignment > 1 and kind.space != "private":  # on CUDA, a misaligned access ends the device
            address = self._number(pointer) if kind.space == "global" else convert(offset, UINT64)
            aligned = binary("==", binary("%", address, Constant(UINT64, kind.target.alignment)), Constant(UINT64, 0))
            self._require(aligned, target, offset, _wide(MISALIGNED * kind.target.alignment))
        assert isinstance(start.type, Pointer)
        return convert(tree.Offset(start.type, start, offset), kind)


def _may_wait_for_lock(loop: tree.Loop) -> bool:
    return any(
        (isinstance(node, tree.Effect) and node.name in ("atomic_cas", "atomic_exchange"))
        or (isinstance(node, tree.Call) and node.function.name.startswith(("atomicCAS", "atomicExch")))
        for node in tree.walk(loop)
    )


def _is_plain(place: Expression) -> bool:
    """A variable, or a part of one that is known to exist."""
    while isinstance(place, tree.Member) or (isinstance(place, tree.Element) and folding.is_within(place)):
        place = place.base
    return isinstance(place, Variable)


def _name_of(array: Expression) -> str:
    match array:
        case tree.Member():
            return array.field.name
        case tree.Element():
            return f"{_name_of(array.base)}[]"
        case tree.Deref(pointer=tree.Offset(pointer=Variable(name=name)) | Variable(name=name)):
            return f"{name}[]"
    return getattr(array, "name", "")
