"""Makes the tree's nodes: arithmetic as constants wherever its operands are, and a few common statements."""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import attrs

from gpucore.compiler import tree
from gpucore.compiler.tree import BOOL, FLOAT32, INT32, Constant, Expression, Pointer, Scalar

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TOTAL: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
TRUE, FALSE = Constant(BOOL, 1), Constant(BOOL, 0)


def constant(kind: Scalar, value: int | float) -> Constant:
    """`value` wrapped or rounded into `kind`."""
    if kind is BOOL:
        return TRUE if value else FALSE
    if kind.integer:
        bits = 8 * kind.size
        lowest = -(1 << bits - 1) if kind.kind == "int" else 0
        return Constant(kind, (int(value) - lowest) % (1 << bits) + lowest)
    if kind is not FLOAT32:
        return Constant(kind, float(value))
    if isinstance(value, int) and abs(value) > 2**53:  # keeps a sticky bit, or it would be rounded twice
        value = math.copysign(abs(value) >> 12 << 12 | bool(abs(value) & 0xFFF) << 12, value)
    try:
        return Constant(kind, struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return Constant(kind, math.copysign(math.inf, value))


def zero(kind: tree.Type) -> Expression:
    if isinstance(kind, Scalar):
        return constant(kind, 0)
    return Constant(kind, 0) if isinstance(kind, Pointer) else tree.Compose(kind, ())


def promoted(kind: Scalar) -> Scalar:
    return INT32 if kind.size < 4 else kind


def common(left: Scalar, right: Scalar) -> Scalar:
    """C's usual arithmetic conversions."""
    return max(promoted(left), promoted(right), key=lambda kind: (kind.kind == "float", kind.size, kind.kind == "uint"))


def convert(operand: Expression, kind: Scalar | Pointer) -> Expression:
    if operand.type == kind:
        return operand
    if isinstance(operand, Constant) and isinstance(kind, Scalar):
        if not kind.integer or isinstance(operand.value, int):
            return constant(kind, operand.value)
        if math.isfinite(operand.value) and (made := constant(kind, operand.value)).value == int(operand.value):
            return made
    if isinstance(operand, Constant) and isinstance(kind, Pointer) and not operand.value:
        return Constant(kind, 0)
    return tree.Convert(kind, operand)


def unary(symbol: Any, operand: Expression) -> Expression:
    kind = operand.type
    assert isinstance(kind, Scalar)
    if not isinstance(operand, Constant):
        return tree.Unary(kind, symbol, operand)
    value = operand.value
    return constant(kind, -value if symbol == "-" else not value if symbol == "!" else ~int(value))


def binary(symbol: str, left: Expression, right: Expression) -> Expression:
    kind = left.type
    assert isinstance(kind, Scalar) and kind is right.type
    if isinstance(left, Constant) and isinstance(right, Constant):
        if symbol in COMPARISONS:
            return constant(BOOL, COMPARISONS[symbol](left.value, right.value))
        if (value := _calculate(symbol, kind, left.value, right.value)) is not None:
            return constant(kind, value)
    return tree.Binary(BOOL if symbol in COMPARISONS else kind, symbol, left, right)


def _calculate(symbol: str, kind: Scalar, left: Any, right: Any) -> Any:
    """None where C leaves the result undefined."""
    if symbol in _TOTAL:
        return _TOTAL[symbol](left, right)
    if symbol in ("<<", ">>"):
        return None if not 0 <= right < 8 * kind.size else left << right if symbol == "<<" else left >> right
    if not kind.integer:
        return left / right if right else left * math.copysign(math.inf, right)
    if not right:
        return None
    quotient = abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)
    return quotient if symbol == "/" else left - quotient * right


def select(condition: Expression, then: Expression, otherwise: Expression) -> Expression:
    if isinstance(condition, Constant):
        return then if condition.value else otherwise
    return tree.Select(then.type, condition, then, otherwise)


def intrinsic(kind: Scalar, name: str, arguments: tuple[Expression, ...]) -> Expression:
    values = [argument.value for argument in arguments if isinstance(argument, Constant)]
    if name in ("min", "max") and len(values) == 2:
        return constant(kind, min(values) if name == "min" else max(values))
    return tree.Intrinsic(kind, name, arguments)


def is_constant(node: Expression) -> bool:
    return all(isinstance(each, Constant | tree.Compose) for each in tree.walk(node))


def is_within(element: tree.Element) -> bool:
    assert isinstance(element.base.type, tree.Array)
    return isinstance(element.index, Constant) and 0 <= element.index.value < element.base.type.length


def is_harmless(node: Expression) -> bool:
    """Whether it may be evaluated where the program would not have: it reads no memory, and cannot trap."""
    for each in tree.walk(node):
        match each:
            case tree.Deref() | tree.Variable(space="shared"):
                return False
            case tree.Element() if not is_within(each):
                return False
            case tree.Binary(operator="/" | "%", right=divisor) if each.type.integer:
                if not (isinstance(divisor, Constant) and divisor.value > 0):
                    return False
    return True


def stores(place: Expression, value: Expression, line: tree.Line) -> list[tree.Statement]:
    """Assign a first value, of an array too."""
    if not isinstance(place.type, tree.Array):
        return [tree.Assign(line, place, value)]
    if isinstance(value, tree.Compose):
        whole = tree.Variable("", place.type)
        return [tree.Declare(line, whole, value), *stores(place, whole, line)]
    kind, index = place.type, tree.Variable("", tree.INT32)
    copy = stores(tree.Element(kind.element, place, index), tree.Element(kind.element, value, index), line)
    more = binary("<", index, Constant(tree.INT32, kind.length))
    step = tree.Assign(line, index, binary("+", index, Constant(tree.INT32, 1)))
    return [tree.Declare(line, index, Constant(tree.INT32, 0)), tree.Loop(line, more, tuple(copy), (step,))]


def hoisted(node: tree.Statement) -> tuple[list[tree.Statement], list[tree.Statement]]:
    """The statement as declarations, and the rest, which can then stand under a condition."""
    if isinstance(node, tree.Declare):
        rest = stores(node.variable, node.value, node.line) if node.value else []
        return [tree.Declare(node.line, node.variable)], rest
    if isinstance(node, tree.Call | tree.Effect) and node.result:
        own = tree.Variable("", node.result.type)
        rest = [attrs.evolve(node, result=own), tree.Assign(node.line, node.result, own)]
        return [tree.Declare(node.line, node.result)], rest
    return [], [node]
