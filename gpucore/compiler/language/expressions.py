"""The checker's fifth layer: expressions. Whatever has an effect becomes a statement."""

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import folding, syntax
from gpucore.compiler.language.conversions import (
    CONSTRUCTED,
    NOTHING,
    adopted,
    alike,
    is_null,
    is_number,
    is_place,
)
from gpucore.compiler.language.declarations import describe
from gpucore.compiler.language.formats import print_of
from gpucore.compiler.language.initializers import Initializers
from gpucore.compiler.language.overloads import takes_object
from gpucore.compiler.language.scope import USER, Overload, Qualified, StructTemplate
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import (
    BOOL,
    INT32,
    INT64,
    UINT64,
    VOID,
    Array,
    Constant,
    Expression,
    Line,
    Pointer,
    Scalar,
    Struct,
)

_ONE = Constant(INT32, 1)
_DEEPEST = 24  # operators in a row before a temporary, since emitters recurse


class Expressions(Initializers):
    def value(self, node: syntax.Expression) -> Expression:
        line = node.line
        self.unit.spend(line)
        match node:
            case syntax.Name():
                return self._name(node)
            case syntax.Literal():
                return node.value
            case syntax.Infix():
                return self._chain(node)
            case syntax.Subscript():
                return self._subscript(self.value(node.base), self.value(node.position), line)
            case syntax.Call():
                return self._call(node)
            case syntax.Dot():
                return self._dot(self.value(node.base), node.member)
            case syntax.Cast():
                return self._cast(node)
            case syntax.Assignment() | syntax.Postfix() | syntax.Prefix(_, "++" | "--"):
                return self._change(node, wanted=True)
            case syntax.Prefix():
                return self._prefix(node.operator, self.value(node.operand), line)
            case syntax.Conditional():
                return self._conditional(node)
            case syntax.Measure(_, size, operand):
                named = isinstance(operand, syntax.TypeName)
                kind = self.resolve(operand).type if named else self.unevaluated(operand)[0].type  # type: ignore[arg-type]
                return Constant(UINT64, self.size_of(kind, line) if size else kind.alignment)
            case syntax.Assert():
                return self._assert(node)
        if isinstance(node, syntax.String):
            raise outside(line, "a string, anywhere but in printf, assert and an array's first value,")
        raise Refusal(line, "a list in braces needs a type before it here")

    def perform(self, node: syntax.Expression) -> None:
        """For its effects alone."""
        if isinstance(node, syntax.Infix) and node.operator == ",":
            self.perform(node.left)
            self.perform(node.right)
        elif isinstance(node, syntax.Assignment) or (
            isinstance(node, syntax.Postfix | syntax.Prefix) and node.operator in ("++", "--")
        ):
            self._change(node, wanted=False)
        else:
            self.value(node)

    def truth(self, node: syntax.Expression) -> Expression:
        if isinstance(node, syntax.String):  # as in assert(x && "why")
            return folding.TRUE
        return self.coerce(self.value(node), BOOL, node.line, explicit=True)

    def truth_apart(self, node: syntax.Expression) -> tuple[Expression, list[tree.Statement]]:
        outer, self.out = self.out, []
        value = self.truth(node)
        statements, self.out = self.out, outer
        return value, statements

    def _name(self, name: syntax.Name) -> Expression:
        meaning = self.find(name)
        if isinstance(meaning, list):
            raise outside(name.line, f"the function `{name.text}` as a value")
        if not isinstance(meaning, Expression):
            raise Refusal(name.line, f"`{name.text}` is a type, and not a value")
        return meaning

    def _dot(self, base: Expression, name: syntax.Name) -> Expression:
        if isinstance(base.type, Struct) and isinstance(
            static := self.unit.records[base.type].scope.own(name.text), Expression
        ):
            return static
        return self.member(base, name.text, name.line)

    def _assert(self, node: syntax.Assert) -> Expression:
        if node.static:
            if self.integer(syntax.Prefix(node.line, "!", node.condition), "the condition of static_assert"):
                raise Refusal(node.line, f"static_assert({node.written}) fails")
        elif self.unit.asserts:
            fails = folding.unary("!", self.truth(node.condition))
            self.out.append(tree.If(node.line, fails, (tree.Fail(node.line, f"assert({node.written}) failed"),)))
        return NOTHING

    # Operators.

    def _overloaded(self, symbol: str, operands: list[Expression], line: Line) -> Expression | None:
        structs = [operand.type for operand in operands if isinstance(operand.type, Struct)]
        if not structs:
            return None
        name = f"operator{symbol}"
        free = self.outermost().find(name)
        overloads = list(free) if isinstance(free, list) else []
        if isinstance(operands[0].type, Struct):
            overloads += self.unit.records[operands[0].type].methods(name)
        if not (best := self.choose(overloads, operands, line)):
            return None
        numeric = all(self.unit.records[struct].methods(syntax.CONVERSION) for struct in structs)
        if numeric and CONSTRUCTED in best.fits and best.scope.author != USER:
            return None  # half times float is float
        return self.invoke(best, operands, line)

    def _prefix(self, symbol: str, operand: Expression, line: Line) -> Expression:
        if symbol == "&":
            if self.is_temporary(operand) and not isinstance(operand, Constant):
                raise Refusal(line, "`&` needs a variable or an element")
            return self.address(operand, line)
        if result := self._overloaded(symbol, [operand], line):
            return result
        if symbol == "*":
            return self.dereference(self.decayed(operand, line), line)
        if symbol == "!":
            return folding.unary("!", self.coerce(operand, BOOL, line, explicit=True))
        operand = self.number(operand, line)
        kind = operand.type
        if not isinstance(kind, Scalar) or kind is VOID or (symbol == "~" and kind.kind == "float"):
            raise Refusal(line, f"`{symbol}` does not take {describe(kind)}")
        operand = folding.convert(operand, folding.promoted(kind))
        return operand if symbol == "+" else folding.unary(symbol, operand)

    def _chain(self, node: syntax.Infix) -> Expression:
        """`a + b + c + ...`, in a loop, as generated code has sums of thousands of terms."""
        links: list[syntax.Infix] = []
        first: syntax.Expression = node
        while isinstance(first, syntax.Infix):
            links.append(first)
            first = first.left
        left = folding.TRUE if isinstance(first, syntax.String) else self.value(first)
        for count, (line, symbol, _, operand) in enumerate(reversed(links), 1):
            if symbol == ",":
                left = self.value(operand)
            elif symbol in ("&&", "||"):
                left = self._logical(symbol, self.coerce(left, BOOL, line, explicit=True), operand, line)
            else:
                before, right = len(self.out), self.value(operand)
                if len(self.out) > before and not isinstance(left.type, Struct):
                    left = self.pinned(left, line, before)
                left = self.binary(symbol, left, right, line)
            if count % _DEEPEST == 0 and not is_place(left):
                left = self.pinned(left, line, len(self.out))
        return left

    def _logical(self, symbol: str, left: Expression, node: syntax.Expression, line: Line) -> Expression:
        right, statements = self.truth_apart(node)
        if isinstance(left, Constant):
            if bool(left.value) != (symbol == "&&"):
                return left
            self.out += statements
            return right
        if not statements and folding.is_harmless(right):
            return folding.binary(symbol[0], left, right)
        result = self.hold(left, line)
        undecided = result if symbol == "&&" else folding.unary("!", result)
        self.out.append(tree.If(line, undecided, (*statements, tree.Assign(line, result, right))))
        return result

    def binary(self, symbol: str, left: Expression, right: Expression, line: Line) -> Expression:
        if result := self._overloaded(symbol, [left, right], line):
            return result
        left, right = self.number(left, line), self.number(right, line)
        first, second = left.type, right.type
        if isinstance(first, Scalar) and isinstance(second, Scalar) and VOID not in (first, second):
            kind = folding.common(first, second)
            if kind.integer or symbol in "+-*/" or symbol in folding.COMPARISONS:
                kind = folding.promoted(first) if symbol in ("<<", ">>") else kind
                return folding.binary(symbol, folding.convert(left, kind), folding.convert(right, kind))
        elif result := self._pointer_arithmetic(symbol, left, right, line):
            return result
        raise Refusal(line, f"`{symbol}` does not take {describe(first)} and {describe(second)}")

    def _pointer_arithmetic(self, symbol: str, left: Expression, right: Expression, line: Line) -> Expression | None:
        if symbol == "+" and isinstance(right.type, Pointer):
            left, right = right, left
        if symbol in folding.COMPARISONS and all(
            isinstance(each.type, Pointer) or is_null(each) for each in (left, right)
        ):
            return folding.binary(symbol, folding.convert(left, UINT64), folding.convert(right, UINT64))
        if not isinstance(left.type, Pointer) or symbol not in ("+", "-"):
            return None
        size = self.size_of(left.type.target, line)
        if symbol == "-" and isinstance(right.type, Pointer) and alike(left.type, right.type):
            distance = folding.binary("-", folding.convert(left, UINT64), folding.convert(right, UINT64))
            return folding.binary("/", folding.convert(distance, INT64), Constant(INT64, size))
        if not is_number(right.type):
            return None
        index = self._index(right, line)
        return tree.Offset(
            left.type, left, index if symbol == "+" else folding.unary("-", folding.convert(index, INT64))
        )

    def _index(self, index: Expression, line: Line) -> Expression:
        kind = (index := self.number(index, line)).type
        if not isinstance(kind, Scalar) or not (kind.integer or kind is BOOL):
            raise Refusal(line, f"an index is an integer, not {describe(kind)}")
        return folding.convert(index, folding.promoted(kind))

    def _subscript(self, base: Expression, index: Expression, line: Line) -> Expression:
        if isinstance(base.type, Struct) and (result := self._overloaded("[]", [base, index], line)):
            return result
        if is_number(base.type) and isinstance(index.type, Array | Pointer):
            base, index = index, base
        if isinstance(base.type, Array):
            return tree.Element(
                base.type.element, base if is_place(base) else self.hold(base, line), self._index(index, line)
            )
        if not isinstance(base.type, Pointer):
            raise Refusal(line, f"{describe(base.type)} cannot be indexed")
        self.size_of(base.type.target, line)
        return self.dereference(tree.Offset(base.type, base, self._index(index, line)), line)

    def _conditional(self, node: syntax.Conditional) -> Expression:
        line, condition = node.line, self.truth(node.condition)
        arms = [self.unevaluated(node.then), self.unevaluated(node.otherwise)]
        first, second = (self.decayed(value, line) if is_place(value) else value for value, _ in arms)
        kind = self._common(first, second, line)
        outer, values = self.out, []
        for value, self.out in arms:
            values.append(value if kind is VOID else self.coerce(value, kind, line))
        self.out, (then, otherwise) = outer, (statements for _, statements in arms)
        if isinstance(condition, Constant):
            self.out += then if condition.value else otherwise
            return values[not condition.value]
        if not (then or otherwise) and kind is not VOID and all(map(folding.is_harmless, values)):
            return tree.Select(kind, condition, *values)
        result: Expression = NOTHING
        if kind is not VOID:
            self.out.append(tree.Declare(line, result := self.temporary(kind)))
            then.append(tree.Assign(line, result, values[0]))
            otherwise.append(tree.Assign(line, result, values[1]))
        self.out.append(tree.If(line, condition, tuple(then), tuple(otherwise)))
        return result

    def _common(self, first: Expression, second: Expression, line: Line) -> tree.Type:
        one, other = first.type, second.type
        if isinstance(one, Array) or isinstance(other, Array):
            raise Refusal(line, "`?:` cannot choose between lists in braces")
        if one is other:
            return one
        if isinstance(one, Scalar) and isinstance(other, Scalar) and VOID not in (one, other):
            return folding.common(one, other)
        if isinstance(one, Pointer) and isinstance(other, Pointer) and not (is_null(first) or is_null(second)):
            target = VOID if VOID in (one.target, other.target) else one.target
            return attrs.evolve(
                one, target=target, const=one.const | other.const, volatile=one.volatile | other.volatile
            )
        if isinstance(one, Pointer) and is_null(second):
            return one
        if isinstance(other, Pointer) and is_null(first):
            return other
        for value, kind in sorted([(first, other), (second, one)], key=lambda pair: isinstance(pair[1], Struct)):
            if self.fit(value, Qualified(kind), line) == CONSTRUCTED:
                return kind
        raise Refusal(line, f"`?:` cannot choose between {describe(one)} and {describe(other)}")

    def _cast(self, node: syntax.Cast) -> Expression:
        line, target = node.line, self.resolve(node.type)
        kind = target.type
        if isinstance(node.operand, syntax.Braces):
            if kind is VOID or target.reference:
                raise Refusal(line, "there is no value of this type to make")
            return self.construct(kind, node.operand)
        value = self.value(node.operand)
        if kind is VOID:
            return NOTHING
        if target.reference:
            pointer = self.address(value, line)
            wanted = Pointer(kind, "global", target.const, target.volatile)
            return self.dereference(self.coerce(pointer, adopted(wanted, pointer.type), line, explicit=True), line)
        value = self.decayed(value, line)
        return self.coerce(value, adopted(kind, value.type), line, explicit=True)

    # Assignment.

    def _change(self, node: syntax.Assignment | syntax.Postfix | syntax.Prefix, wanted: bool) -> Expression:
        """With `wanted`, the result is a copy, since the change may move its own place, as in `a[a[0]] = 1`."""
        line, symbol = node.line, node.operator
        if not isinstance(node, syntax.Assignment):
            place, right = self.value(node.operand), _ONE
            operands: list[Expression] = [place, _ONE] if isinstance(node, syntax.Postfix) else [place]
            if result := self._overloaded(symbol, operands, line):
                return result
            self.check_writable(place, line)
            old = self.hold(place, line) if wanted else place
            new = self._assign(place, self.binary(symbol[0], old, right, line), line, wanted)
            return old if isinstance(node, syntax.Postfix) else new
        if isinstance(node.right, syntax.Braces):
            place = self.value(node.left)
            value = self.construct(place.type, node.right)
        else:  # since C++17 the right comes first
            value, before = self.value(node.right), len(self.out)
            place = self.value(node.left)
            if len(self.out) > before:
                value = self.pinned(value, line, before)
        if result := self._overloaded(symbol, [place, value], line):
            return result
        return self._assign(
            place, value if symbol == "=" else self.binary(symbol[:-1], place, value, line), line, wanted
        )

    def _assign(self, place: Expression, value: Expression, line: Line, wanted: bool) -> Expression:
        self.check_writable(place, line)
        value = self.coerce(value, place.type, line)
        in_step = tree.is_volatile(place) and tree.space_of(place) == "shared"
        if wanted or in_step:
            value = self.hold(value, line)
        if in_step:
            self.intrinsic("warp_step", [], line)
        self.out.append(tree.Assign(line, place, value))
        if in_step:
            self.intrinsic("warp_step", [], line)
        return value

    def check_writable(self, place: Expression, line: Line) -> None:
        if self.is_temporary(place) or isinstance(place.type, Array):
            raise Refusal(line, "this cannot be assigned: it is a constant, an array or a passing value")
        if self.is_const(place) or tree.space_of(place) == "constant":
            raise Refusal(line, "this cannot be assigned: it is const")

    # Calls.

    def _call(self, node: syntax.Call) -> Expression:
        line, callee = node.line, node.callee
        if isinstance(callee, syntax.Name) and callee.text == "printf" and self.scope.find("printf") is None:
            return self._printf(node)
        target = self.value(callee.base) if isinstance(callee, syntax.Dot) else None
        arguments = [self._argument(node, index, target) for index in range(len(node.arguments))]
        if isinstance(callee, syntax.Dot) and target:
            name = callee.member
            overloads = self.unit.records[target.type].methods(name.text) if isinstance(target.type, Struct) else []
            if not overloads:
                return self._apply(self._dot(target, name), arguments, line)
            return self._choose_and_invoke(name, overloads, target, arguments)
        if not isinstance(callee, syntax.Name):
            return self._apply(self.value(callee), arguments, line)
        built_in = callee.text.startswith("__builtin_") and self.scope.author != USER
        if built_in and (result := self.intrinsic(callee.text.removeprefix("__builtin_"), arguments, line)):
            return result
        meaning = self.find(callee)
        if isinstance(meaning, list):
            this = self.scope.find("this")
            target = self.dereference(this, line) if isinstance(this, Expression) else None
            return self._choose_and_invoke(callee, meaning, target, arguments)
        if isinstance(meaning, Qualified | StructTemplate):
            raise Refusal(line, f"`{callee.text}` is a type that is defined after this use")
        return self._apply(self._name(callee), arguments, line)

    def _argument(self, call: syntax.Call, index: int, target: Expression | None) -> Expression:
        """A list in braces has the parameter's type, if the overloads agree on that."""
        node, callee = call.arguments[index], call.callee
        if isinstance(node, syntax.Braces):
            found = self.find(callee) if isinstance(callee, syntax.Name) else None
            if isinstance(callee, syntax.Dot) and target and isinstance(target.type, Struct):
                found = self.unit.records[target.type].methods(callee.member.text)
            kinds = {
                self.parameters_of(each, each.scope)[index + takes_object(each)].type
                for each in (found if isinstance(found, list) else [])
                if len(each.declaration.parameters) >= len(call.arguments) and not each.declaration.template
            }
            if len(kinds) == 1:
                return self.construct(kinds.pop(), node)
        return self.value(node)

    def _choose_and_invoke(
        self, name: syntax.Name, overloads: list[Overload], target: Expression | None, arguments: list[Expression]
    ) -> Expression:
        methods = [overload for overload in overloads if takes_object(overload)]
        if methods and target is None:
            raise Refusal(name.line, f"the method `{name.text}` needs an object")
        given = [target, *arguments] if methods and target else arguments
        template = [*map(self.template_argument, name.arguments or ())]
        if not (best := self.choose(methods or overloads, given, name.line, template)):
            raise Refusal(name.line, f"no `{name.text}` takes ({self.types_of(arguments)})")
        return self.invoke(best, given, name.line)

    def _apply(self, callee: Expression, arguments: list[Expression], line: Line) -> Expression:
        if not isinstance(callee.type, Struct) or not (result := self._overloaded("()", [callee, *arguments], line)):
            raise Refusal(line, f"{describe(callee.type)} cannot be called with ({self.types_of(arguments)})")
        return result

    def _printf(self, node: syntax.Call) -> Expression:
        text, *rest = [
            each.text if isinstance(each, syntax.String) else self.number(self.value(each), node.line)
            for each in node.arguments
        ] or [NOTHING]
        if not isinstance(text, str):
            raise Refusal(node.line, "printf's format must be a string literal")
        self.out.append(print_of(text, rest, node.line))
        return Constant(INT32, len(rest))
