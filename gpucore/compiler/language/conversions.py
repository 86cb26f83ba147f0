"""The checker's second layer: places, temporaries, conversions between built-in types, and where pointers point."""

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import folding
from gpucore.compiler.language.declarations import Declarations, describe
from gpucore.compiler.language.scope import SpaceLearned
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import BOOL, UINT64, VOID, Array, Constant, Expression, Line, Pointer, Scalar, Struct

# How well an argument fits a parameter, best first.
EXACT, QUALIFIED, PROMOTED, CONVERTED, CONSTRUCTED = range(5)
NOTHING = Constant(VOID, 0)


def is_place(node: Expression) -> bool:
    return isinstance(node, tree.Variable | tree.Deref | tree.Member | tree.Element)


def is_number(kind: tree.Type) -> bool:
    return isinstance(kind, Scalar) and kind is not VOID


def is_null(node: Expression) -> bool:
    return isinstance(node, Constant) and node.value == 0 and (isinstance(node.type, Pointer) or node.type.integer)


def paths_in(kind: tree.Type) -> dict[str, tuple[int, ...]]:
    """The position of each field, through any inner struct or union that has no name."""
    paths: dict[str, tuple[int, ...]] = {}
    for index, field in enumerate(kind.fields if isinstance(kind, Struct) else ()):
        inner = {field.name: ()} if field.name else paths_in(field.type)
        paths |= {name: (index, *path) for name, path in inner.items()}
    return paths


def alike(first: tree.Type, second: tree.Type) -> bool:
    """The same type, but for where its pointers point."""
    if isinstance(first, Pointer) and isinstance(second, Pointer):
        return alike(first.target, second.target)
    if isinstance(first, Array) and isinstance(second, Array):
        return first.length == second.length and alike(first.element, second.element)
    return first is second


def adopted(kind: tree.Type, given: tree.Type) -> tree.Type:
    """`kind`, with pointers into the spaces that those of `given` point into."""
    if isinstance(kind, Pointer) and isinstance(given, Pointer):
        return attrs.evolve(kind, target=adopted(kind.target, given.target), space=given.space, origin=given.origin)
    if isinstance(kind, Array) and isinstance(given, Array):
        return Array(adopted(kind.element, given.element), kind.length)
    return kind


def standard_fit(value: Expression, kind: tree.Type) -> int | None:
    given = value.type
    if isinstance(kind, Pointer):
        if is_null(value):
            return CONVERTED
        if not isinstance(given, Pointer) or given.const > kind.const or given.volatile > kind.volatile:
            return None
        if alike(given.target, kind.target):
            return EXACT if (given.const, given.volatile) == (kind.const, kind.volatile) else QUALIFIED
        return CONVERTED if VOID in (given.target, kind.target) else None
    if given is kind:
        return EXACT
    if isinstance(given, Scalar) and is_number(given) and is_number(kind):
        promotion = tree.FLOAT64 if given is tree.FLOAT32 else folding.promoted(given)
        return PROMOTED if kind is promotion else CONVERTED
    return CONVERTED if kind is BOOL and isinstance(given, Pointer) else None


class Conversions(Declarations):
    def temporary(self, kind: tree.Type) -> tree.Variable:
        self.unit.temporaries.add(variable := tree.Variable("", kind))
        return variable

    def hold(self, value: Expression, line: Line, at: int | None = None) -> tree.Variable:
        """A temporary with the value as it is now, or as it was before statement number `at`."""
        variable = self.temporary(value.type)
        self.out.insert(len(self.out) if at is None else at, tree.Declare(line, variable, value))
        return variable

    def is_const(self, place: Expression) -> bool:
        root = tree.root_of(place)
        if isinstance(root, tree.Deref):
            return isinstance(root.pointer.type, Pointer) and root.pointer.type.const
        return root in self.unit.read_only

    def is_temporary(self, node: Expression) -> bool:
        return not is_place(node) or tree.root_of(node) in self.unit.temporaries

    def address(self, place: Expression, line: Line) -> Expression:
        if place.type is VOID:
            raise Refusal(line, "there is no value here")
        if isinstance(place, tree.Deref):
            return place.pointer
        if not is_place(place):
            place = self.hold(place, line)
        root = tree.root_of(place)
        origin = getattr(root.pointer.type, "origin", None) if isinstance(root, tree.Deref) else None
        kind = Pointer(place.type, tree.space_of(place), self.is_const(place), tree.is_volatile(place), origin)
        return tree.AddressOf(kind, place)

    def dereference(self, pointer: Expression, line: Line) -> Expression:
        if not isinstance(pointer.type, Pointer) or pointer.type.target is VOID:
            raise Refusal(line, f"{describe(pointer.type)} does not point at a value")
        return tree.Deref(pointer.type.target, pointer)

    def decayed(self, value: Expression, line: Line) -> Expression:
        """An array stands for a pointer to its first element."""
        if not isinstance(value.type, Array):
            return value
        if not is_place(value):
            value = self.hold(value, line)
        assert isinstance(value.type, Array)
        return self.address(tree.Element(value.type.element, value, Constant(tree.INT32, 0)), line)

    def member(self, base: Expression, name: str, line: Line) -> Expression:
        if not (path := paths_in(base.type).get(name)):
            raise Refusal(line, f"{describe(base.type)} has no field `{name}`")
        for index in path:
            base = self.field(base, index, line)
        return base

    def field(self, base: Expression, index: int, line: Line) -> Expression:
        assert isinstance(base.type, Struct)
        field = base.type.fields[index]
        if isinstance(base, tree.Compose) and index < len(base.items) and not isinstance(field.type, Array):
            return base.items[index]
        return tree.Member(field.type, base if is_place(base) else self.hold(base, line), field)

    def standard(self, value: Expression, kind: tree.Type, line: Line) -> Expression:
        """Convert `value`, which fits."""
        if isinstance(kind, Pointer):
            if is_null(value):
                return Constant(kind, 0)
            self.unify(kind, value.type, line)
        elif isinstance(value.type, Pointer):
            return folding.binary("!=", folding.convert(value, UINT64), Constant(UINT64, 0))
        return folding.convert(value, kind) if isinstance(kind, Scalar | Pointer) else value

    def unify(self, first: tree.Type, second: tree.Type, line: Line) -> None:
        """See that both point into the same spaces."""
        if isinstance(first, Array) and isinstance(second, Array):
            self.unify(first.element, second.element, line)
        if not (isinstance(first, Pointer) and isinstance(second, Pointer)):
            return
        if first.space != second.space:
            for guessed, known in (first, second), (second, first):
                if guessed.origin and guessed.origin not in self.unit.spaces:
                    self.unit.spaces[guessed.origin] = known.space
                    raise SpaceLearned
            raise outside(line, f"one pointer into both {first.space} and {second.space} memory", "use one for each")
        self.unify(first.target, second.target, line)

    def reinterpret(self, value: Expression, kind: tree.Type, line: Line) -> Expression | None:
        """The casts that involve a pointer, and that only a cast makes."""
        given = value.type
        if isinstance(kind, Pointer) and isinstance(given, Pointer):
            return folding.convert(value, adopted(kind, given))  # type: ignore[arg-type]
        if isinstance(kind, Scalar) and kind.integer and isinstance(given, Pointer):
            self.unit.numbered_spaces.add(given.space)
            return folding.convert(folding.convert(value, UINT64), kind)
        if isinstance(kind, Pointer) and isinstance(given, Scalar) and given.integer:
            sources = (each.operand.type for each in tree.walk(value) if isinstance(each, tree.Convert))
            source = next((each for each in sources if isinstance(each, Pointer)), None)
            if not source and not is_null(value):
                self.unit.bare_addresses.append(line)
            return folding.convert(folding.convert(value, UINT64), adopted(kind, source or kind))  # type: ignore[arg-type]
        return None
