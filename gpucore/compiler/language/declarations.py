"""The checker's first layer: types, structs, and declarations outside functions."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Self

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import folding, syntax
from gpucore.compiler.language.expression_parser import vector_parts
from gpucore.compiler.language.scope import (
    USER,
    Deferred,
    Meaning,
    Overload,
    Qualified,
    Record,
    Scope,
    StructTemplate,
    TemplateArgument,
    Unit,
)
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import VOID, Array, Constant, Expression, Line, Pointer, Scalar, Struct

MAX_BYTES = 2**31  # of a type
_C_NAMES = {
    "void": VOID,
    "bool": tree.BOOL,
    "float": tree.FLOAT32,
    "double": tree.FLOAT64,
    "char": tree.INT8,
    "short": tree.INT16,
    "int": tree.INT32,
    "long": tree.INT64,
    "uchar": tree.UINT8,
    "ushort": tree.UINT16,
    "uint": tree.UINT32,
    "ulong": tree.UINT64,
}
_SPELLINGS = {scalar: name for name, scalar in _C_NAMES.items()}


def describe(kind: tree.Type) -> str:
    """As a message names it."""
    if isinstance(kind, Pointer):
        return f"{'const ' * kind.const}{describe(kind.target)}*"
    if isinstance(kind, Array):
        return f"{describe(kind.element)}[{kind.length or ''}]"
    if isinstance(kind, Struct):
        return kind.name
    return f"{kind.name}_t" if kind.integer and kind.size != 4 else _SPELLINGS[kind]


class Declarations(ABC):
    """Checks code within one `scope`. Statements that an expression needs are added to `out`."""

    def __init__(self, unit: Unit, scope: Scope, instance: str = "") -> None:
        self.unit, self.scope = unit, scope
        self.instance = instance  # tells the copies of one function apart, the same way in each attempt
        self.out: list[tree.Statement] = []

    def within(self, scope: Scope) -> Self:
        return type(self)(self.unit, scope, self.instance)

    @abstractmethod
    def value(self, node: syntax.Expression) -> Expression:
        """It may be a place, and an array."""

    @abstractmethod
    def initial(self, kind: tree.Type, node: syntax.Expression | None, line: Line) -> Expression | None:
        """The value that a variable starts with, if any. An array of no length gets that of its items."""

    def unevaluated(self, node: syntax.Expression) -> tuple[Expression, list[tree.Statement]]:
        outer, self.out = self.out, []
        value = self.value(node)
        statements, self.out = self.out, outer
        return value, statements

    def integer(self, node: syntax.Expression, what: str) -> int:
        value, statements = self.unevaluated(node)
        if statements or not isinstance(value, Constant) or not isinstance(value.value, int):
            raise Refusal(node.line, f"{what} must be an integer constant")
        return value.value

    # Names.

    def find(self, name: syntax.Name) -> Meaning:
        if name.owner is None:
            meaning = self.scope.find(name.text)
        elif isinstance(owner := self._named_type(name.owner).type, Struct):
            meaning = self.unit.records[owner].scope.own(name.text)
        else:
            meaning = self.scope.find(f"{name.owner.text}::{name.text}")
        if meaning is None and vector_parts(name.text):
            meaning = Qualified(self.vector(name.text))
        if meaning is not None:
            return meaning
        reason = f"`{name.text}` is not defined, here or in the portable language"
        if name.text.startswith("curand"):
            reason += "; its random numbers come from random_bits, random_uniform and random_normal"
        elif unread := self.unit.unread.get(name.text):
            reason += f"; the code that mentions it was passed over, since at {unread}"
        raise Refusal(name.line, reason)

    def vector(self, name: str) -> Struct:
        """CUDA aligns those of 2 and 4 elements to their size, up to 16 bytes."""
        name, made = name.replace("longlong", "long"), self.unit.library.made
        if name not in made:
            element, count = vector_parts(name) or ("", 0)
            scalar = _C_NAMES[element]
            axes, alignment = [*"xyzw"[:count]], 1 if count == 3 else min(16, scalar.size * count)
            if count > 4:  # OpenCL's own, for inline OpenCL C
                axes, alignment = [f"s{index:x}" for index in range(count)], scalar.size * count
            made[name] = tree.lay_out(Struct(name, vector=True), [(axis, scalar, 1) for axis in axes], alignment)
            self.unit.records[made[name]] = Record(self.unit.library.child())
        return made[name]

    # Types. Every pointer is global until `adopted` or `inferred` says otherwise.

    def resolve(self, name: syntax.TypeName, auto: Qualified | None = None) -> Qualified:
        kind, const, volatile, restrict, reference = self._base(name, auto)
        const |= "const" in name.words or "constexpr" in name.words
        volatile |= "volatile" in name.words
        restrict |= "__restrict__" in name.words
        for symbol, qualifiers, length in name.layers:
            if reference and symbol != "&":
                raise Refusal(name.line, "there are no pointers to references, or arrays of them")
            if symbol == "*":
                kind = Pointer(kind, "global", const, volatile)
                const, volatile, restrict = "const" in qualifiers, "volatile" in qualifiers, "restrict" in qualifiers
            elif symbol == "&":
                reference = True
            else:
                count = 0 if length is None else self.integer(length, "the length of an array")
                if length is not None and not 0 < count * self.size_of(kind, name.line) < MAX_BYTES:
                    raise Refusal(name.line, f"an array cannot have {count} elements of {describe(kind)}")
                self.size_of(kind, name.line)
                kind = Array(kind, count)
        if len(name.layers) > 16:
            raise Refusal(name.line, "a declarator takes at most 16 of `*` and `[]`")
        return Qualified(kind, const, volatile, restrict, reference)

    def size_of(self, kind: tree.Type, line: Line) -> int:
        if kind is VOID or not kind.size:
            raise Refusal(line, f"the size of {describe(kind)} is not known")
        return kind.size

    def _base(self, name: syntax.TypeName, auto: Qualified | None) -> Qualified:
        match name.base:
            case Scalar() as scalar:
                return Qualified(scalar)
            case syntax.Name() as named:
                return self._named_type(named)
            case syntax.Decltype(_, operand):
                return Qualified(self.unevaluated(operand)[0].type)
            case syntax.Struct() as struct:
                return Qualified(self._struct(struct))
            case syntax.Enum() as enum:
                return self._enum_type(enum)
        if auto is None:
            raise Refusal(name.line, "`auto` needs a value to take its type from")
        return auto

    def _named_type(self, name: syntax.Name) -> Qualified:
        meaning = self.find(name)
        if isinstance(meaning, Qualified) and isinstance(meaning.type, Struct) and name.arguments is not None:
            record = self.unit.records[meaning.type]  # within a template, its bare name is this copy of it
            meaning = record.scope.parent.find(name.text) if record.scope.parent else None  # type: ignore[assignment]
        if isinstance(meaning, StructTemplate):
            given = [*map(self.template_argument, name.arguments or ())]
            bound = self.bind(meaning.declaration.template or (), given, {}, meaning.scope, name.line)
            if bound is None:
                raise Refusal(name.line, f"these are not the arguments that the template `{name.text}` takes")
            return Qualified(self.within(meaning.scope)._struct(meaning.declaration, *bound))
        if not isinstance(meaning, Qualified):
            raise Refusal(name.line, f"`{name.text}` is not a type")
        return meaning

    def inferred(self, kind: tree.Type, declaration: object) -> tree.Type:
        """`kind`, where a pointer with no first value points wherever its assignments turn out to."""
        if isinstance(kind, Array):
            return Array(self.inferred(kind.element, declaration), kind.length)
        if not isinstance(kind, Pointer):
            return kind
        origin: Hashable = (declaration, self.instance)
        target = self.inferred(kind.target, origin)
        return attrs.evolve(kind, target=target, space=self.unit.spaces.get(origin, "global"), origin=origin)

    def alignment_of(self, node: syntax.Expression | None) -> int:
        alignment = 1 if node is None else self.integer(node, "an alignment")
        if node is not None and (not 0 < alignment <= 4096 or alignment & alignment - 1):
            raise Refusal(node.line, f"an alignment is a power of two up to 4096, not {alignment}")
        return alignment

    # Templates.

    def template_argument(self, node: syntax.TypeName | syntax.Expression) -> TemplateArgument:
        if isinstance(node, syntax.TypeName):
            return self.resolve(node)
        return tree.INT64, self.integer(node, "a template's argument")

    def bind(
        self,
        template: tuple[syntax.TemplateParameter, ...],
        given: list[TemplateArgument],
        deduced: dict[str, TemplateArgument],
        outer: Scope,
        line: Line,
    ) -> tuple[Scope, tuple[TemplateArgument, ...]] | None:
        """A scope in which the template's parameters have their arguments, and those; None if they do not fit."""
        self.unit.spend(line, 1 + len(template))
        inside, arguments = self.within(outer.child()), []
        known = deduced | {parameter.name: argument for parameter, argument in zip(template, given, strict=False)}
        for name, type_name, default in template:
            argument = known.get(name) or (None if default is None else inside.template_argument(default))
            if argument is None or isinstance(argument, Qualified) != (type_name is None):
                return None
            if isinstance(argument, Qualified):
                inside.scope.names[name] = argument
            elif type_name and isinstance(kind := inside.resolve(type_name).type, Scalar) and kind is not VOID:
                value = inside.scope.names[name] = folding.constant(kind, argument[1])
                argument = kind, value.value
            else:
                return None
            arguments.append(argument)
        return (inside.scope, tuple(arguments)) if len(given) <= len(template) else None

    # Structs and enums.

    def _struct(
        self, declaration: syntax.Struct, bound: Scope | None = None, arguments: tuple[TemplateArgument, ...] = ()
    ) -> Struct:
        if struct := self.scope.made.get((declaration, arguments)):
            return struct
        self.unit.spend(declaration.line, 20 + len(declaration.members))
        spelled = [describe(each.type) if isinstance(each, Qualified) else str(each[1]) for each in arguments]
        name = (declaration.name or "struct") + (f"<{', '.join(spelled)}>" if arguments else "")
        struct = self.scope.made[declaration, arguments] = Struct(name[:200], union=declaration.union)
        struct.library = self.scope.author != USER
        scope = Scope(bound or self.scope, self.scope.author, {declaration.name: Qualified(struct)}, struct)
        record = self.unit.records[struct] = Record(scope, declaration, arguments)
        inside, members = type(self)(self.unit, scope, name), list[tuple[str, tree.Type, int]]()
        for member in declaration.members:
            if isinstance(member, syntax.Function) and "friend" in member.result.words:
                self.outermost().names.setdefault(member.name, []).append(Overload(member, scope, 0))  # type: ignore[union-attr]
            elif not isinstance(member, syntax.Variable) or member.type.words & {"static", "typedef"}:
                inside.declare([member])
            else:
                kind = inside.resolve(member.type)
                if kind.reference or kind.volatile:
                    raise outside(member.line, f"a {'reference' if kind.reference else 'volatile field'} in a struct")
                if member.name and any(member.name == earlier for earlier, _, _ in members):
                    raise Refusal(member.line, f"`{member.name}` is defined twice")
                inside.size_of(kind.type, member.line)
                members.append(
                    (member.name, inside.inferred(kind.type, member), inside.alignment_of(member.type.alignment))
                )
                if member.value is not None:
                    record.defaults[member.name] = member.value
        if tree.lay_out(struct, members, inside.alignment_of(declaration.alignment)).size >= MAX_BYTES:
            raise Refusal(declaration.line, f"{name} takes {struct.size} bytes, which is too many")
        return struct

    def outermost(self) -> Scope:
        scope = self.scope
        while scope.parent and scope.parent.author == scope.author:
            scope = scope.parent
        return scope

    def _enum_type(self, enum: syntax.Enum) -> Qualified:
        kind = self.resolve(enum.type).type if enum.type else tree.INT32
        if not (isinstance(kind, Scalar) and kind.integer):
            raise Refusal(enum.line, f"an enum is made of integers, not {describe(kind)}")
        return Qualified(kind)

    def _enumerator(self, enum: syntax.Enum, index: int) -> Constant:
        start = next((at for at in range(index, -1, -1) if enum.members[at][1] is not None), 0)
        first = enum.members[start][1]
        inside = self.within(self.scope.child())
        for name, _ in enum.members[:start] if enum.scoped else ():
            inside.scope.names[name] = Deferred(enum.line, partial(self.scope.own, f"{enum.name}::{name}"))  # type: ignore[arg-type]
        value = (0 if first is None else inside.integer(first, "the value of an enum")) + index - start
        for kind in [self._enum_type(enum).type] if enum.type else [tree.INT32, tree.UINT32, tree.INT64, tree.UINT64]:
            assert isinstance(kind, Scalar)
            if (made := folding.constant(kind, value)).value == value:
                return made
        raise Refusal(enum.line, f"{value} is too large for this enum")

    # Declarations that take no statement.

    def declare(self, declarations: Iterable[syntax.Declaration]) -> None:
        here, names = self.within(self.scope), self.scope.names
        for position, declaration in enumerate(declarations):
            line = declaration.line
            match declaration:
                case syntax.Function(name=name):
                    overloads = names.setdefault(name, [])
                    if not isinstance(overloads, list):
                        raise Refusal(line, f"`{name}` is defined twice")
                    owner = None if "static" in declaration.result.words else self.scope.struct
                    overloads.append(Overload(declaration, self.scope, position, owner))
                case syntax.Struct(name=name) if declaration.template:
                    self.define(name, StructTemplate(declaration, self.scope), line)
                case syntax.Struct(name=name) if name:
                    self.define(name, Deferred(line, partial(here.resolve, syntax.TypeName(line, declaration))), line)
                case syntax.Enum(name=name):
                    if name:
                        self.define(name, Deferred(line, partial(here._enum_type, declaration)), line)
                    for index, (member, _) in enumerate(declaration.members):
                        names[f"{name}::{member}"] = Deferred(line, partial(here._enumerator, declaration, index))
                        if not declaration.scoped:
                            self.define(member, names[f"{name}::{member}"], line)
                case syntax.Variable(name=name, type=kind) if "typedef" in kind.words:
                    if kind.layers or getattr(kind.base, "name", getattr(kind.base, "text", "")) != name:
                        names[name] = Deferred(line, partial(here._typedef, declaration))
                case syntax.Variable(name=name) if "extern" not in declaration.type.words or name not in names:
                    self.define(name, Deferred(line, partial(here.static, declaration)), line)

    def define(self, name: str, meaning: Meaning, line: Line) -> None:
        if name in self.scope.names:
            raise Refusal(line, f"`{name}` is defined twice")
        self.scope.names[name] = meaning

    def _typedef(self, declaration: syntax.Variable) -> Qualified:
        made = self.resolve(declaration.type)
        if self.alignment_of(declaration.type.alignment) > made.type.alignment:
            raise outside(declaration.line, "an alignment on a typedef", "put it after `struct`")
        if isinstance(made.type, Struct) and made.type.name == "struct":
            made.type.name = declaration.name
        return made

    def static(self, declaration: syntax.Variable) -> Expression:
        """A variable that outlasts a call: shared memory, a table, or a named constant."""
        line, name, words = declaration.line, declaration.name, declaration.type.words
        auto = None
        if declaration.type.base is None and declaration.value is not None:
            auto = Qualified(self.unevaluated(declaration.value)[0].type)
        kind, alignment = self.resolve(declaration.type, auto), self.alignment_of(declaration.type.alignment)
        if "__shared__" in words:
            dynamic = isinstance(kind.type, Array) and "extern" in words
            if declaration.value is not None or kind.reference:
                raise Refusal(line, f"`{name}` is shared, so it cannot have a first value")
            if isinstance(kind.type, Array) and dynamic:
                kind = kind._replace(type=Array(kind.type.element, 0))
            else:
                self.size_of(kind.type, line)
            shared = self.inferred(kind.type, declaration)
            return tree.Variable(name, shared, "shared", alignment=alignment, volatile=kind.volatile)
        if not (kind.const or "__constant__" in words) or kind.reference:
            raise outside(line, f"`{name}`, a variable that outlasts a launch,", "pass a tensor, or make it const")
        if declaration.value is None:
            raise outside(line, f"`{name}`, a constant that the host fills,", "pass a tensor, or give it a value")
        outer, self.out = self.out, []
        value = self.initial(kind.type, declaration.value, line)
        statements, self.out = self.out, outer
        if statements or value is None or not folding.is_constant(value):
            raise Refusal(line, f"the value of `{name}` must be made of constants")
        if isinstance(value, Constant):
            return value
        table = tree.Variable(name, value.type, "constant", value, alignment)
        if kind.const:
            self.unit.read_only.add(table)
        return table
