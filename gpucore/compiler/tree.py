"""The typed tree: what the front end makes of portable source, and what an emitter reads.

Nothing in it is implicit. Names and overloads are resolved, every conversion is a node, every pointer says which
memory it points into, and every struct has CUDA's layout. References, templates, methods and most of the library are
gone, as plain functions, pointers and structs. There is no recursion and no goto.

Expressions have no effects, and every operand is always evaluated: calls, assignments and whatever `&&`, `||` and `?:`
must skip are statements. Overflow, a shift by the width or more, division by zero and a float that its integer type
cannot hold give any value, but should not trap.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import attrs

# Types.

Space: TypeAlias = Literal["global", "shared", "constant", "private"]


@attrs.frozen(eq=False, repr=False)
class Scalar:
    """There is one object for each, so compare with `is`."""

    name: str  # as NumPy has it
    kind: Literal["void", "bool", "int", "uint", "float"]
    size: int  # a bool takes one byte in memory, which holds 0 or 1

    @property
    def alignment(self) -> int:
        """In bytes, and the same as its size."""
        return self.size

    @property
    def integer(self) -> bool:
        """Signed or unsigned, but not bool."""
        return self.kind in ("int", "uint")

    def __repr__(self) -> str:
        return self.name


VOID, BOOL = Scalar("void", "void", 1), Scalar("bool", "bool", 1)
INT8, INT16, INT32, INT64 = (Scalar(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (Scalar(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8))
FLOAT32, FLOAT64 = Scalar("float32", "float", 4), Scalar("float64", "float", 8)


@attrs.frozen
class Pointer:
    """The type of an address in one `space`."""

    target: "Type"
    space: Space
    const: bool = False  # of the target. An emitter may ignore this, and the difference between two such types.
    volatile: bool = False  # of the target
    origin: Any = attrs.field(default=None, eq=False, repr=False)  # the declaration, while its space is inferred

    size = alignment = 8


@attrs.frozen
class Array:
    """The type of `length` elements in a row."""

    element: "Type"
    length: int  # 0 for `extern __shared__`, whose size the launch gives

    @property
    def size(self) -> int:
        """In bytes."""
        return self.element.size * self.length

    @property
    def alignment(self) -> int:
        """That of its element."""
        return self.element.alignment


@attrs.frozen
class Field:
    """A part of a Struct, `offset` bytes from its start."""

    name: str
    type: "Type"
    offset: int


@attrs.define(eq=False, repr=False)
class Struct:
    """Also each vector type, `half`, `bf16` and complex number. Compare with `is`."""

    name: str  # not unique
    fields: tuple[Field, ...] = ()
    size: int = 0
    alignment: int = 1
    union: bool = False  # its fields all start at 0
    vector: bool = False  # float4 and the like: fields x, y, z and w of one scalar type
    library: bool = False  # gpucore's, such as half, and not the user's

    def __repr__(self) -> str:
        return self.name


Type: TypeAlias = Scalar | Pointer | Array | Struct


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"


# Expressions. Each has a `type`. Variable, Deref, and a Member or Element of one of these, are places: they can be
# assigned and have an address. Anywhere else a place stands for the value in it.


@attrs.define(eq=False)
class Variable:
    """A private one belongs to a function. Shared and constant ones belong to the module, and are never declared."""

    name: str  # as written, so neither unique nor safe in another language
    type: Type
    space: Space = "private"
    value: "Expression | None" = None  # of a constant one: Constants, within Composes
    alignment: int = 1  # asked for, beyond its type's
    restrict: bool = False  # a pointer that promises no aliasing
    volatile: bool = False


@attrs.frozen(eq=False)
class Constant:
    """A number, or a null pointer."""

    type: Scalar | Pointer
    value: int | float  # within the type's range, and rounded to it. A bool is 0 or 1, and a pointer 0.


@attrs.frozen(eq=False)
class Deref:
    """`*pointer`"""

    type: Type
    pointer: "Expression"


@attrs.frozen(eq=False)
class Member:
    """`base.field`"""

    type: Type
    base: "Expression"  # always a place
    field: Field


@attrs.frozen(eq=False)
class Element:
    """`base[index]`"""

    type: Type
    base: "Expression"  # a place that is an array
    index: "Expression"  # int32, uint32, int64 or uint64


@attrs.frozen(eq=False)
class AddressOf:
    """`&place`"""

    type: Pointer
    place: "Expression"


@attrs.frozen(eq=False)
class Offset:
    """A pointer, moved by a number of its targets."""

    type: Pointer
    pointer: "Expression"
    index: "Expression"  # int32, uint32, int64 or uint64


@attrs.frozen(eq=False)
class Unary:
    """`-operand`, `~operand` or `!operand`"""

    type: Scalar
    operator: Literal["-", "~", "!"]  # `!` is for bool, and the others for 32 and 64 bits
    operand: "Expression"


@attrs.frozen(eq=False)
class Binary:
    """Both operands have one type, of 32 or 64 bits; `& | ^` also take two bools. Pointers are compared as uint64."""

    type: Scalar
    operator: str  # + - * / % << >> & | ^ give that type, and == != < <= > >= give bool, as in C
    left: "Expression"
    right: "Expression"


@attrs.frozen(eq=False)
class Select:
    """`condition ? then : otherwise`, with both sides evaluated."""

    type: Type
    condition: "Expression"  # bool
    then: "Expression"
    otherwise: "Expression"


@attrs.frozen(eq=False)
class Convert:
    """C's cast: scalar to scalar (to bool is `!= 0`), pointer to pointer in one space, pointer to or from uint64."""

    type: Scalar | Pointer
    operand: "Expression"


@attrs.frozen(eq=False)
class Compose:
    """A struct or array from its first fields or elements. The rest is zero. An array is only ever an initial value."""

    type: Struct | Array
    items: tuple["Expression", ...]


@attrs.frozen(eq=False)
class Intrinsic:
    """One of `intrinsics.PURE`."""

    type: Scalar
    name: str
    arguments: tuple["Expression", ...]


Expression: TypeAlias = (
    Variable | Constant | Deref | Member | Element | AddressOf | Offset | Unary | Binary | Select | Convert | Compose
) | Intrinsic

# Statements. Each has the `line` of the user's source that it comes from; the library's own have the library's.

Body: TypeAlias = tuple["Statement", ...]


@attrs.frozen(eq=False)
class Declare:
    """Starts a private variable's life, which lasts to the end of the body that holds this statement."""

    line: Line
    variable: Variable
    value: Expression | None = None


@attrs.frozen(eq=False)
class Assign:
    """`place = value`"""

    line: Line
    place: Expression  # of any type but an array
    value: Expression


@attrs.frozen(eq=False)
class Call:
    """`result = function(arguments)`, where a void function has no result."""

    line: Line
    result: Variable | None  # which this statement declares
    function: "Function"
    arguments: tuple[Expression, ...]


@attrs.frozen(eq=False)
class Effect:
    """One of `intrinsics.EFFECTS`: an atomic, a barrier, or an exchange within a warp."""

    line: Line
    result: Variable | None  # which this statement declares
    name: str
    arguments: tuple[Expression, ...]


@attrs.frozen(eq=False)
class Print:
    """printf. Each conversion is `%[flags][width][.precision]letter`, with no length: its value's type gives that."""

    line: Line
    texts: tuple[str, ...]  # plain text, before, between and after the conversions
    conversions: tuple[str, ...]  # d i c take int32 or int64; u o x X uint32 or uint64; f F e E g G a A either float
    arguments: tuple[Expression, ...]


@attrs.frozen(eq=False)
class Assembly:
    """Inline PTX or OpenCL C. Only a toolchain whose prelude defines HAS_PTX or HAS_OPENCL_C meets one."""

    line: Line
    template: str
    outputs: tuple[Expression, ...]  # places
    arguments: tuple[Expression, ...]
    constraints: tuple[str, ...]  # of the outputs, then of the arguments
    clobbers: tuple[str, ...]
    volatile: bool


@attrs.frozen(eq=False)
class Fail:
    """A failed assert. No emitter meets one: it has become a report in global memory, and a return."""

    line: Line
    message: str


@attrs.frozen(eq=False)
class If:
    """`if (condition) then else otherwise`"""

    line: Line
    condition: Expression  # bool
    then: Body
    otherwise: Body = ()


@attrs.frozen(eq=False)
class Loop:
    """`for (; condition; step) body`. Continue goes to `step`, which sees none of the body's variables.

    A condition that needs statements is `if (!c) break` at the start of `body`, or for do-while at the end of `step`.
    """

    line: Line
    condition: Expression  # bool
    body: Body
    step: Body = ()
    unroll: int | None = None  # from `#pragma unroll`, where 0 is wholly


@attrs.frozen(eq=False)
class Case:
    """A body of a Switch, with its labels."""

    values: tuple[int, ...]
    default: bool
    body: Body  # falls through to the next case


@attrs.frozen(eq=False)
class Switch:
    """`switch (value) { cases }`"""

    line: Line
    value: Expression  # an integer of 32 or 64 bits
    cases: tuple[Case, ...]


@attrs.frozen(eq=False)
class Break:
    """Leaves the innermost Loop or Switch."""

    line: Line


@attrs.frozen(eq=False)
class Continue:
    """Goes to the `step` of the innermost Loop."""

    line: Line


@attrs.frozen(eq=False)
class Return:
    """Leaves the function, and in a kernel ends the thread."""

    line: Line
    value: Expression | None = None


Statement: TypeAlias = (
    Declare | Assign | Call | Effect | Print | Assembly | Fail | If | Loop | Switch | Break | Continue | Return
)


@attrs.define(eq=False, repr=False)
class Function:
    """A kernel, or a helper for one choice of template arguments and of spaces for its pointers."""

    name: str  # as written; only a kernel's is unique
    line: Line
    parameters: tuple[Variable, ...]  # private, and may be assigned. A kernel's pointers are global.
    result: Type = VOID
    body: Body = ()
    kernel: bool = False
    max_threads: int | None = None  # in a block, from MAX_THREADS or __launch_bounds__
    library: bool = False  # gpucore's or the prelude's, and not the user's

    def __repr__(self) -> str:
        return f"<Function {self.name}>"


@attrs.frozen(eq=False)
class Module:
    """A launch packs a kernel's parameters in order, each on a multiple of its alignment, as in a C struct."""

    kernels: tuple[Function, ...]
    checked: bool = False  # indices are checked already; an emitter may look for races and divergent barriers too


# Walking and rewriting.

Node: TypeAlias = Expression | Statement | Case
_N = TypeVar("_N", bound=Node)
_CHILDREN = {
    *("variable", "result", "pointer", "base", "index", "place", "operand", "left", "right", "condition", "then"),
    *("otherwise", "items", "outputs", "arguments", "value", "body", "step", "cases"),
}
_SLOTS: dict[type, tuple[str, ...]] = {Variable: (), Constant: ()}


def _slots(kind: Any) -> tuple[str, ...]:
    if kind not in _SLOTS:
        _SLOTS[kind] = tuple(field.name for field in attrs.fields(kind) if field.name in _CHILDREN)
    return _SLOTS[kind]


def children(node: Node) -> Iterator[Node]:
    """The nodes that lie directly within this one."""
    for name in _slots(type(node)):
        child = getattr(node, name)
        if type(child) is tuple:
            yield from child
        elif child is not None:
            yield child


def walk(*nodes: Node) -> Iterator[Node]:
    """These nodes and all within them, parents first. It does not enter the functions that they call."""
    pending = list(reversed(nodes))
    while pending:
        yield (node := pending.pop())
        pending += reversed([*children(node)])


def rebuild(node: _N, change: Callable[[Any], Any]) -> _N:
    """`node` with `change(child)` for each child. Within a tuple, a child may become a list of any number."""
    changed: dict[str, Any] = {}
    for name in _slots(type(node)):
        child = getattr(node, name)
        if type(child) is tuple:
            changed[name] = tuple(each for new in map(change, child) for each in (new if type(new) is list else [new]))
        elif child is not None:
            changed[name] = change(child)
    return attrs.evolve(node, **changed) if changed else node


def functions(*roots: Function) -> list[Function]:
    """These and all that they call, each once, and callees first."""
    found: dict[Function, None] = {}

    def visit(function: Function) -> None:
        if function not in found:
            for node in walk(*function.body):
                if isinstance(node, Call):
                    visit(node.function)
            found[function] = None

    for root in roots:
        visit(root)
    return list(found)


def variables(space: Space, *roots: Function) -> list[Variable]:
    """The shared or constant variables that these functions reach. All `extern` shared ones start at one address."""
    nodes = (node for function in functions(*roots) for node in walk(*function.body))
    return list(dict.fromkeys(node for node in nodes if isinstance(node, Variable) and node.space == space))


def root_of(place: Expression) -> Expression:
    """The Variable or Deref that it is a part of."""
    while isinstance(place, Member | Element):
        place = place.base
    return place


def space_of(place: Expression) -> Space:
    """Which memory it lies in."""
    place = root_of(place)
    if isinstance(place, Variable):
        return place.space
    assert isinstance(place, Deref) and isinstance(place.pointer.type, Pointer)
    return place.pointer.type.space


def is_volatile(place: Expression) -> bool:
    """Whether each read and write of it must really happen."""
    place = root_of(place)
    if isinstance(place, Deref):
        return isinstance(place.pointer.type, Pointer) and place.pointer.type.volatile
    return isinstance(place, Variable) and place.volatile


def lay_out(struct: Struct, members: list[tuple[str, Type, int]], alignment: int = 1) -> Struct:
    """Give `struct` its fields as C places them, from the name, type and least alignment of each."""
    fields, end = [], 0
    for name, kind, least in members:
        boundary = max(kind.alignment, least)
        offset = 0 if struct.union else round_up(end, boundary)
        fields.append(Field(name, kind, offset))
        end, alignment = max(end, offset + kind.size), max(alignment, boundary)
    struct.fields, struct.size, struct.alignment = tuple(fields), round_up(max(end, 1), alignment), alignment
    return struct


def round_up(count: int, multiple: int) -> int:
    """The least multiple of `multiple` that holds `count`."""
    return -(-count // multiple) * multiple
