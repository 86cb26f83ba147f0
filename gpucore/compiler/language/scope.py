"""What names stand for, and what the checker remembers across a whole source."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import syntax
from gpucore.compiler.language.tokens import Refusal
from gpucore.compiler.tree import Line

MAX_WORK = 400_000  # expressions to check; templates and spaces can multiply a short source without end
LIBRARY, PRELUDE, USER = range(3)  # whose code it is; of two overloads that fit equally well, the later wins


class Qualified(NamedTuple):
    """A type with what the tree's types leave out."""

    type: tree.Type
    const: bool = False
    volatile: bool = False
    restrict: bool = False
    reference: bool = False


TemplateArgument: TypeAlias = Qualified | tuple[tree.Scalar, int | float]


@attrs.define(eq=False)
class Overload:
    declaration: syntax.Function
    scope: "Scope"
    position: int  # among the declarations of its file, since a call sees only those before it
    owner: tree.Struct | None = None  # of a method
    parameters: list[Qualified] | None = None  # once worked out, if it is no template


class StructTemplate(NamedTuple):
    declaration: syntax.Struct
    scope: "Scope"


class Deferred(NamedTuple):
    """A declaration that is looked into only if something uses it, so that host code does no harm."""

    line: Line
    resolve: Callable[[], "Meaning"] | None  # None while that is under way


Meaning: TypeAlias = Qualified | tree.Expression | list[Overload] | StructTemplate | Deferred


@attrs.define(eq=False)
class Scope:
    parent: "Scope | None"
    author: int = USER
    names: dict[str, Meaning] = attrs.Factory(dict)
    struct: tree.Struct | None = None  # whose members these are
    load: Callable[[str], None] | None = None  # declares a name here, on demand
    made: dict[Hashable, tree.Struct] = attrs.Factory(dict)  # the structs defined here

    def child(self) -> "Scope":
        return Scope(self, self.author)

    def own(self, name: str) -> Meaning | None:
        if self.load:
            self.load(name)
        meaning = self.names.get(name)
        if isinstance(meaning, Deferred):
            if meaning.resolve is None:
                raise Refusal(meaning.line, f"`{name}` is defined by way of itself")
            self.names[name] = Deferred(meaning.line, None)
            meaning = self.names[name] = meaning.resolve()
        return meaning

    def find(self, name: str) -> Meaning | None:
        """The innermost meaning. Functions gather the overloads of outer scopes, unless they are methods."""
        scope: Scope | None = self
        while scope and (meaning := scope.own(name)) is None:
            scope = scope.parent
        if scope is None:
            return None
        if isinstance(meaning, list) and scope.parent and not scope.struct:
            outer = scope.parent.find(name)
            return meaning + outer if isinstance(outer, list) else meaning
        return meaning


@attrs.define(eq=False)
class Record:
    """What the checker knows of a struct beyond its layout."""

    scope: Scope
    declaration: syntax.Struct | None = None
    arguments: tuple[TemplateArgument, ...] = ()
    defaults: dict[str, syntax.Expression] = attrs.Factory(dict)  # of its fields

    def methods(self, name: str) -> list[Overload]:
        found = self.scope.names.get(name)
        return found if isinstance(found, list) else []


class SpaceLearned(Exception):
    """A pointer was taken to be global and is not, so checking starts again."""


@attrs.define(eq=False)
class Unit:
    """One attempt at a source."""

    spaces: dict[Hashable, tree.Space]  # of the pointers that earlier attempts found not to be global
    unread: dict[str, Refusal]
    work: int = 0
    asserts: bool = True
    library: Scope = attrs.Factory(lambda: Scope(None, LIBRARY))
    prelude: Scope = attrs.Factory(lambda: Scope(None, PRELUDE))  # users cannot reach its names
    records: dict[tree.Struct, Record] = attrs.Factory(dict)
    functions: dict[Hashable, tree.Function | None] = attrs.Factory(dict)  # None while it is being checked
    references: set[tree.Function] = attrs.Factory(set)  # those whose result stands for what it points at
    statics: dict[Hashable, tree.Variable] = attrs.Factory(dict)
    numbered_spaces: set[tree.Space] = attrs.Factory(set)  # of the pointers that are cast to integers
    bare_addresses: list[Line] = attrs.Factory(list)  # casts back from an integer whose pointer is not in sight
    read_only: set[tree.Variable] = attrs.Factory(set)
    temporaries: set[tree.Variable] = attrs.Factory(set)

    def spend(self, line: Line, count: int = 1) -> None:
        self.work += count
        if self.work > MAX_WORK:
            raise Refusal(line, f"the source is too large: with each use of a helper, over {MAX_WORK:,} expressions")
