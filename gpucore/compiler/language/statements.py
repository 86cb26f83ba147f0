"""The checker's last layer: statements and functions."""

import contextlib
from collections.abc import Iterable, Iterator

from gpucore.compiler import tree
from gpucore.compiler.language import folding, jumps, syntax
from gpucore.compiler.language.conversions import adopted, is_null, paths_in
from gpucore.compiler.language.declarations import describe
from gpucore.compiler.language.expressions import Expressions
from gpucore.compiler.language.overloads import Candidate, takes_object
from gpucore.compiler.language.scope import USER, Qualified
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import VOID, Array, Body, Constant, Expression, Line, Pointer, Scalar

MAX_PRIVATE_BYTES = 512 * 1024  # CUDA's limit for a thread


class Checker(Expressions):
    made: tree.Function  # the function being checked
    _result: Qualified | None = None  # as it was declared; None for `auto` before the first return
    _constructed: tree.Variable | None = None  # in a constructor
    _may: frozenset[str] = frozenset()  # of break and continue
    _statics: object = None  # which copy of the function owns its shared variables: all spaces have the same ones

    # Functions.

    def function(self, candidate: Candidate, types: tuple[tree.Type, ...], line: Line) -> tree.Function:
        declaration, functions = candidate.overload.declaration, self.unit.functions
        key = candidate.overload, candidate.template, types
        if key not in functions:
            if declaration.body is None:
                raise Refusal(line, f"`{declaration.name}` is declared, but has no body")
            functions[key] = None
            self.unit.spend(line, 10)
            inside = Checker(self.unit, candidate.scope.child(), repr((candidate.overload.owner, *key[1:])))
            try:
                functions[key] = inside._define(candidate, types, declaration.body())
            except Refusal as refusal:
                if candidate.scope.author == USER or self.scope.author != USER:
                    raise
                raise Refusal(line, f"in `{declaration.name}`: {refusal.reason}") from None
        if (function := functions[key]) is None:
            raise outside(line, f"recursion, as of `{declaration.name}`,")
        return function

    def _define(self, candidate: Candidate, types: tuple[tree.Type, ...], block: syntax.Block) -> tree.Function:
        overload, declaration = candidate.overload, candidate.overload.declaration
        line, marks = declaration.line, declaration.result
        self.position = None if declaration.template or overload.scope.struct else overload.position
        self._statics = overload, candidate.template
        names = ["this"] * takes_object(overload) + [parameter.name for parameter in declaration.parameters]
        parameters = tuple(
            tree.Variable(name, kind, restrict=written.restrict)
            for name, kind, written in zip(names, types, candidate.parameters, strict=True)
        )
        self.made = made = tree.Function(declaration.name, line, parameters)
        made.kernel, made.library = "__global__" in marks.words, self.scope.author != USER
        if marks.max_threads is not None:
            made.max_threads = self.integer(marks.max_threads, "the most threads in a block")
            if not 0 < made.max_threads < 2**31:
                raise Refusal(line, f"a block cannot be limited to {made.max_threads} threads")

        if overload.owner and declaration.name == syntax.CONSTRUCTOR:
            if any(each.reference and each.type is overload.owner for each in candidate.parameters[:1]):
                raise outside(line, "a copy constructor")
            self._constructed = tree.Variable("self", overload.owner)
            self._enter_object(self._constructed, line)
            self._result, made.result = Qualified(overload.owner), overload.owner
        for variable, written in zip(parameters, candidate.parameters, strict=True):
            if variable.name == "this":
                self._enter_object(self.dereference(variable, line) if written.reference else variable, line)
            elif variable.name:
                self._bind(variable, written, line)
        if self._constructed:
            self._initialize_fields(self._constructed, declaration)
        elif marks.base is not None:
            self._set_result(self.resolve(marks), declaration)

        self._statements(block.statements)
        self.out = jumps.without_gotos(self.out)
        if made.result is not VOID and not (self.out and isinstance(self.out[-1], tree.Return)):
            self.out.append(tree.Return(line, self._constructed or folding.zero(made.result)))
        made.body = tuple(self.out)
        if self._constructed:
            made.body = _as_one_value(made.body, self._constructed)
        return made

    def _enter_object(self, place: Expression, line: Line) -> None:
        assert isinstance(place.type, tree.Struct)
        self.scope.names["this"] = self.address(place, line)
        for name in paths_in(place.type):
            self.scope.names[name] = self.member(place, name, line)
        self.scope = self.scope.child()

    def _initialize_fields(self, made: tree.Variable, constructor: syntax.Function) -> None:
        assert isinstance(made.type, tree.Struct)
        line, given = constructor.line, dict(constructor.initializers)
        self.out.append(tree.Declare(line, made))
        for field in made.type.fields:
            braces = given.pop(field.name, None)
            if value := self.construct(field.type, braces) if braces else self.field_default(made.type, field, line):
                self.out += folding.stores(tree.Member(field.type, made, field), value, line)
        for name in given:
            raise Refusal(line, f"{made.type.name} has no field `{name}`")

    def _set_result(self, result: Qualified, declaration: object) -> None:
        if result.reference and result.const and isinstance(result.type, Scalar):
            result = Qualified(result.type)  # so that `return a < b ? a : b` need have no address
        if isinstance(result.type, Array) and not result.reference:
            raise Refusal(self.made.line, "a function cannot return an array")
        kind = Pointer(result.type, "global", result.const, result.volatile) if result.reference else result.type
        self._result, self.made.result = result, self.inferred(kind, declaration)
        if result.reference:
            self.unit.references.add(self.made)

    def _bind(self, variable: tree.Variable, written: Qualified, line: Line) -> None:
        if written.const and not written.reference:
            self.unit.read_only.add(variable)
        self.define(variable.name, self.dereference(variable, line) if written.reference else variable, line)

    # Statements.

    @contextlib.contextmanager
    def _nested(self, *may: str) -> Iterator[list[tree.Statement]]:
        outer = self.scope, self.out, self._may
        self.scope, self.out, self._may = self.scope.child(), [], self._may.union(may)
        yield self.out
        self.scope, self.out, self._may = outer

    def _body(self, node: syntax.Statement | None, *may: str) -> Body:
        with self._nested(*may) as statements:
            self._statements([] if node is None else [node])
        return tuple(statements)

    def _statements(self, nodes: Iterable[syntax.Statement]) -> None:
        for node in nodes:
            self.unit.spend(node.line)
            match node:
                case syntax.Block(_, statements, scoped):
                    outer, self.scope = self.scope, self.scope.child() if scoped else self.scope
                    self._statements(statements)
                    self.scope = outer
                case syntax.Variable() if "typedef" not in node.type.words:
                    self._variable(node)
                case syntax.Variable() | syntax.Struct() | syntax.Enum() | syntax.Function():
                    self.declare([node])
                    self.scope.own(node.name)  # now, while the names in it mean what they do here
                case syntax.If():
                    self._if(node)
                case syntax.Loop():
                    self._loop(node)
                case syntax.Switch():
                    self._switch(node)
                case syntax.Jump(line, "return", value):
                    self._return(value, line)
                case syntax.Jump(line, keyword):
                    if keyword not in self._may:
                        raise Refusal(line, f"`{keyword}` is not within a loop")
                    self.out.append(tree.Break(line) if keyword == "break" else tree.Continue(line))
                case syntax.Label():
                    raise outside(node.line, "a `case` that is not directly within its switch")
                case syntax.Goto(line, label, arrives):
                    self.out.append((jumps.Label if arrives else jumps.Goto)(line, label))  # type: ignore[arg-type]
                case syntax.Assembly():
                    self._assembly(node)
                case _:
                    self.perform(node)

    def _variable(self, node: syntax.Variable) -> None:
        line, first = node.line, node.value
        if node.type.words & {"__shared__", "__constant__", "static", "extern"}:
            lasting = self.unit.statics.get((node, self._statics)) or self.static(node)
            if isinstance(lasting, tree.Variable):
                self.unit.statics[node, self._statics] = lasting
            self.define(node.name, lasting, line)
            return
        written, value = self._declared(node)
        if written.reference:
            if value is None or self.fit(value, written, line) is None:
                raise Refusal(line, f"the reference `{node.name}` needs a variable or an element of its own type")
            value = self.reference_to(value, written, line)
        elif value is None:
            value = self.initial(self.inferred(written.type, node), first, line)
        else:
            value = self.decayed(value, line)
            kind = self.inferred(written.type, node) if is_null(value) else adopted(written.type, value.type)
            value = self.coerce(value, kind, line)
        if written.const and isinstance(value, Constant) and isinstance(value.type, Scalar):
            self.define(node.name, value, line)
            return
        kind = value.type if value else self.inferred(written.type, node)
        if self.size_of(kind, line) > MAX_PRIVATE_BYTES:
            raise Refusal(line, f"`{node.name}` takes {kind.size} bytes, and a thread has {MAX_PRIVATE_BYTES}")
        variable = tree.Variable(node.name, kind, alignment=self.alignment_of(node.type.alignment))
        variable.volatile = written.volatile and not written.reference
        self.out.append(tree.Declare(line, variable, value))
        self._bind(variable, written, line)

    def _declared(self, node: syntax.Variable) -> tuple[Qualified, Expression | None]:
        """Its type, and its first value where that is a plain expression, which `auto` and pointers depend on."""
        first, auto = node.value, None
        written = None if node.type.base is None else self.resolve(node.type)
        plain = written.type if written and not written.reference else None
        if isinstance(first, syntax.Braces) and len(first.items) == 1 and isinstance(plain, Pointer | None):
            first = first.items[0]
        if first is None or isinstance(first, syntax.Braces) or isinstance(plain, Array):
            return written or self.resolve(node.type), None
        value = self.value(first)
        if written is None:
            if node.type.reference:
                auto = Qualified(value.type, self.is_const(value))
            else:
                auto = Qualified(self.decayed(value, node.line).type)
            for layer in node.type.layers:
                if layer.symbol == "*" and isinstance(auto.type, Pointer):
                    auto = Qualified(auto.type.target, auto.type.const, auto.type.volatile)
        return written or self.resolve(node.type, auto), value

    def _if(self, node: syntax.If) -> None:
        condition = self.truth(node.condition)
        if node.constexpr:
            if not isinstance(condition, Constant):
                raise Refusal(node.line, "the condition of `if constexpr` must be a constant")
            self.out += self._body(node.then if condition.value else node.otherwise)
            return
        then, otherwise = self._body(node.then), self._body(node.otherwise)
        if isinstance(condition, Constant):
            self.out += then if condition.value else otherwise
        else:
            self.out.append(tree.If(node.line, condition, then, otherwise))

    def _loop(self, node: syntax.Loop) -> None:
        line = node.line
        unroll = None if node.unroll is None else self.integer(node.unroll, "the count of `#pragma unroll`")
        condition, before = (folding.TRUE, []) if node.condition is None else self.truth_apart(node.condition)
        body, step = self._body(node.body, "break", "continue"), self._body(node.step)
        test = (*before, tree.If(line, folding.unary("!", condition), (tree.Break(line),)))
        if not node.tests_first:
            once = isinstance(condition, Constant) and not condition.value and not before
            if once and not any(isinstance(each, tree.Break | tree.Continue) for each in tree.walk(*body)):
                self.out += body
                return
            condition, step = folding.TRUE, test
        elif before:
            condition, body = folding.TRUE, (*test, *body)
        self.out.append(
            tree.Loop(line, condition, body, step, unroll if unroll is None or 0 <= unroll < 2**31 else None)
        )

    def _switch(self, node: syntax.Switch) -> None:
        line, value = node.line, self.number(self.value(node.value), node.line)
        if not isinstance(value.type, Scalar) or not (value.type.integer or value.type is tree.BOOL):
            raise Refusal(line, f"a switch takes an integer, not {describe(value.type)}")
        kind, seen = folding.promoted(value.type), set[int | None]()
        labels: list[tuple[int, int | None]] = []  # where each is among the statements, and its value
        with self._nested("break") as statements:
            for each in node.body.statements:
                if not isinstance(each, syntax.Label):
                    self._statements([each])
                    continue
                label = None
                if each.value is not None:
                    label = int(folding.constant(kind, self.integer(each.value, "a case")).value)
                if label in seen:
                    raise Refusal(each.line, "this case comes twice")
                seen.add(label)
                labels.append((len(statements), label))
        starts = [*dict.fromkeys(start for start, _ in labels)]
        parts = [statements[start:end] for start, end in zip([0, *starts], [*starts, len(statements)], strict=True)]
        by_start: dict[int, list[int | None]] = {start: [] for start in starts}
        for start, label in labels:
            by_start[start].append(label)
        cases = [
            tree.Case(tuple(label for label in found if label is not None), None in found, body)
            for found, body in zip(by_start.values(), self._share_variables(parts)[1:], strict=True)
        ]
        if cases:
            self.out.append(tree.Switch(line, folding.convert(value, kind), tuple(cases)))

    def _share_variables(self, parts: list[list[tree.Statement]]) -> list[Body]:
        """Declare before the switch any variable that one case declares and a later one uses."""
        bodies, later = list[Body](), set[tree.Node]()
        for part in reversed(parts):
            body: list[tree.Statement] = []
            for each in part:
                if isinstance(each, tree.Declare) and each.variable in later:
                    self.out.append(tree.Declare(each.line, each.variable))
                    body += folding.stores(each.variable, each.value, each.line) if each.value else []
                else:
                    body.append(each)
            later.update(tree.walk(*part))
            bodies.append(tuple(body))
        return bodies[::-1]

    def _return(self, node: syntax.Expression | None, line: Line) -> None:
        value: Expression | None = self._constructed
        if isinstance(node, syntax.Braces) and self._result and self.made.result is not VOID:
            value = self.construct(self._result.type, node)
        elif node is not None:
            value = self.value(node)
        if self._result is None:
            self._set_result(Qualified(self.decayed(value, line).type if value else VOID), self.made.line)
        assert self._result
        if (value is None or value.type is VOID) != (self.made.result is VOID):
            raise Refusal(line, f"`{self.made.name}` returns {describe(self._result.type)}")
        if value is None or value.type is VOID:
            self.out.append(tree.Return(line))
            return
        if self._result.reference:
            if self.is_temporary(value) or self.fit(value, self._result, line) is None:
                raise outside(line, "a reference to a passing value, such as that of `?:`,", "return it by value")
            value = self.reference_to(value, self._result, line)
        value = self.coerce(value, self.made.result, line)
        self.out.append(tree.Return(line, value))

    def _assembly(self, node: syntax.Assembly) -> None:
        outputs = tuple(self.value(operand) for _, operand in node.outputs)
        inputs = tuple(self.decayed(self.value(operand), node.line) for _, operand in node.inputs)
        for place in outputs:
            self.check_writable(place, node.line)
        constraints = tuple(constraint for constraint, _ in node.outputs + node.inputs)
        self.out.append(
            tree.Assembly(node.line, node.template, outputs, inputs, constraints, node.clobbers, node.volatile)
        )


def _as_one_value(body: Body, made: tree.Variable) -> Body:
    """A constructor that only sets each field in turn is one expression."""
    assert isinstance(made.type, tree.Struct)
    stores = [each for each in body[1:-1] if isinstance(each, tree.Assign) and tree.root_of(each.place) is made]
    fields = [getattr(each.place, "field", None) for each in stores if getattr(each.place, "base", None) is made]
    values = tuple(each.value for each in stores)
    if len(stores) < len(body) - 2 or len(stores) != len(fields) or tuple(fields) != made.type.fields:
        return body
    if made.type.union or made in tree.walk(*values):
        return body
    return (tree.Return(body[-1].line, tree.Compose(made.type, values)),)
