"""The syntax tree: source as the parser read it, with no name looked up and no type worked out."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import attrs

from gpucore.compiler import tree
from gpucore.compiler.tree import Line

# Types.


class Name(NamedTuple):
    """Of a type, a value or a function. Namespaces have been dropped."""

    line: Line
    text: str
    arguments: "tuple[TypeName | Expression, ...] | None" = None  # of a template
    owner: "Name | None" = None  # the struct or enum before `::`


class Decltype(NamedTuple):
    line: Line
    operand: "Expression"


class Layer(NamedTuple):
    """One `*`, `&` or `[length]` of a declarator."""

    symbol: str
    qualifiers: frozenset[str] = frozenset()
    length: "Expression | None" = None


@attrs.frozen(eq=False)
class TypeName:
    line: Line
    base: "tree.Scalar | Name | Decltype | Struct | Enum | None"  # None is `auto`
    words: frozenset[str] = frozenset()  # such as const, static and __shared__
    layers: tuple[Layer, ...] = ()  # from the base outwards
    alignment: "Expression | None" = None
    max_threads: "Expression | None" = None

    @property
    def reference(self) -> bool:
        return bool(self.layers) and self.layers[-1].symbol == "&"


# Expressions.


class Literal(NamedTuple):
    line: Line
    value: tree.Constant


class String(NamedTuple):
    line: Line
    text: str


class Prefix(NamedTuple):
    line: Line
    operator: str
    operand: "Expression"


class Postfix(NamedTuple):
    line: Line
    operator: str
    operand: "Expression"


class Infix(NamedTuple):
    line: Line
    operator: str
    left: "Expression"
    right: "Expression"


class Assignment(NamedTuple):
    line: Line
    operator: str
    left: "Expression"
    right: "Expression"


class Conditional(NamedTuple):
    line: Line
    condition: "Expression"
    then: "Expression"
    otherwise: "Expression"


class Call(NamedTuple):
    line: Line
    callee: "Expression"
    arguments: "tuple[Expression, ...]"


class Subscript(NamedTuple):
    line: Line
    base: "Expression"
    position: "Expression"


class Dot(NamedTuple):
    """`a->b` is `(*a).b`."""

    line: Line
    base: "Expression"
    member: Name


class Cast(NamedTuple):
    line: Line
    type: TypeName
    operand: "Expression"


class Braces(NamedTuple):
    """`{a, b}`, or with `round` the `(a, b)` after a type or a variable."""

    line: Line
    items: "tuple[Expression, ...]"
    round: bool = False
    labels: tuple[str | None, ...] = ()  # of each item, as in `.x = 1`


class Measure(NamedTuple):
    """sizeof or alignof."""

    line: Line
    size: bool
    operand: "TypeName | Expression"


class Assert(NamedTuple):
    line: Line
    condition: "Expression"
    written: str
    static: bool = False


Expression: TypeAlias = (
    Name | Literal | String | Prefix | Postfix | Infix | Assignment | Conditional | Call | Subscript | Dot | Cast
) | (Braces | Measure | Assert)

# Declarations.


class TemplateParameter(NamedTuple):
    name: str
    type: TypeName | None  # None if it is itself a type
    default: TypeName | Expression | None


@attrs.frozen(eq=False)
class Variable:
    """Also a parameter, a field or a typedef."""

    line: Line
    name: str
    type: TypeName
    value: Expression | None = None
    written: str = ""  # of a parameter


@attrs.define(eq=False)
class Struct:
    line: Line
    name: str
    union: bool
    alignment: Expression | None
    template: tuple[TemplateParameter, ...] | None = None
    members: "list[Declaration]" = attrs.Factory(list)


@attrs.frozen(eq=False)
class Enum:
    line: Line
    name: str
    type: TypeName | None
    members: tuple[tuple[str, Expression | None], ...]
    scoped: bool


CONSTRUCTOR, CONVERSION = "constructor", "operator of conversion"


@attrs.define(eq=False)
class Function:
    line: Line
    name: str  # or "operator+" and so on, CONSTRUCTOR or CONVERSION
    result: TypeName
    parameters: tuple[Variable, ...]
    template: tuple[TemplateParameter, ...] | None
    const: bool = False  # of a method
    initializers: tuple[tuple[str, Braces], ...] = ()  # of a constructor
    words: tuple[str, ...] = ()  # the text of each token of its body
    body: "Callable[[], Block] | None" = None  # parses it when first called, so host code is never read


Declaration: TypeAlias = Variable | Struct | Enum | Function | Assert

# Statements. An expression or a declaration is one too.


class Block(NamedTuple):
    line: Line
    statements: "tuple[Statement, ...]"
    scoped: bool = True  # unlike the declarations of `int a, b;`


class If(NamedTuple):
    line: Line
    condition: Expression
    then: "Statement"
    otherwise: "Statement | None"
    constexpr: bool


class Loop(NamedTuple):
    line: Line
    condition: Expression | None
    step: Expression | None
    body: "Statement"
    tests_first: bool
    unroll: Expression | None  # 0 is wholly


class Label(NamedTuple):
    """`case value:`, or with no value `default:`."""

    line: Line
    value: Expression | None


class Switch(NamedTuple):
    line: Line
    value: Expression
    body: Block


class Jump(NamedTuple):
    line: Line
    keyword: str  # break, continue or return
    value: Expression | None


class Goto(NamedTuple):
    """`goto label;`, or if it `arrives`, the `label:` itself."""

    line: Line
    label: str
    arrives: bool


class Assembly(NamedTuple):
    line: Line
    template: str
    outputs: tuple[tuple[str, Expression], ...]
    inputs: tuple[tuple[str, Expression], ...]
    clobbers: tuple[str, ...]
    volatile: bool


Statement: TypeAlias = Block | If | Loop | Label | Switch | Jump | Goto | Assembly | Declaration | Expression
