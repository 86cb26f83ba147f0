"""The checker's fourth layer: first values, from braces and constructors."""

from collections import deque

from gpucore.compiler import tree
from gpucore.compiler.language import folding, syntax
from gpucore.compiler.language.conversions import is_place
from gpucore.compiler.language.declarations import describe
from gpucore.compiler.language.overloads import Overloads
from gpucore.compiler.language.scope import Qualified
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import Array, Expression, Line, Struct

_Items = deque[Expression | syntax.Braces]


def _letters(string: syntax.String, length: int = 0) -> syntax.Braces:
    """As a list, which ends with a zero if there is room."""
    line, codes = string.line, [*map(ord, string.text), 0]
    if max(codes) > 127:
        raise outside(line, "an array made from a string that is not ASCII")
    codes = codes[:-1] if length == len(codes) - 1 else codes
    return syntax.Braces(line, tuple(syntax.Literal(line, tree.Constant(tree.INT8, code)) for code in codes))


class Initializers(Overloads):
    def initial(self, kind: tree.Type, node: syntax.Expression | None, line: Line) -> Expression | None:
        if node is None:
            return self._default(kind, line)
        if isinstance(node, syntax.Braces):
            return self.construct(kind, node)
        if isinstance(kind, Array) and isinstance(node, syntax.String):
            return self.construct(kind, _letters(node, kind.length))
        if isinstance(kind, Array):
            raise Refusal(line, "an array starts from a list in braces")
        return self.coerce(self.value(node), kind, line)

    def construct(self, kind: tree.Type, braces: syntax.Braces) -> Expression:
        line = braces.line
        if braces.labels:
            return self._labelled(kind, braces)
        items = self._evaluate(braces)
        values = [item for item in items if not isinstance(item, syntax.Braces)]
        constructors = self.unit.records[kind].methods(syntax.CONSTRUCTOR) if isinstance(kind, Struct) else []
        if len(values) == len(items) == 1 and not isinstance(kind, Array):
            converts = self.fit(values[0], Qualified(kind), line) is not None
            if converts or not isinstance(kind, Struct) or (braces.round and not constructors):
                return self.coerce(values[0], kind, line, explicit=braces.round)
        if constructors and items:
            if len(values) < len(items) or not (constructor := self.choose(constructors, values, line)):
                raise Refusal(line, f"no constructor of {describe(kind)} takes ({self.types_of(values)})")
            return self.invoke(constructor, values, line)
        if not items and (not isinstance(kind, Array) or kind.length):
            return self._default(kind, line) or folding.zero(kind)
        made = self._fill(kind, items, line) if isinstance(kind, Array | Struct) else None
        if made is None or items or not made.type.size:
            raise Refusal(line, f"these are not the number of values that {describe(kind)} takes")
        return made

    def _evaluate(self, braces: syntax.Braces) -> _Items:
        """From left to right: each item keeps the value that it had before the effects of the next."""
        items, ends = list[Expression | syntax.Braces](), []
        for item in braces.items:
            item = _letters(item) if isinstance(item, syntax.String) else item
            items.append(item if isinstance(item, syntax.Braces) else self.value(item))
            ends.append(len(self.out))
        last = len(self.out)
        for index in reversed(range(0 if braces.round else len(items))):
            if ends[index] < last and not isinstance(value := items[index], syntax.Braces):
                items[index] = self.pinned(value, braces.line, ends[index])
        return deque(items)

    def pinned(self, value: Expression, line: Line, at: int) -> Expression:
        """`value` as it was before statement number `at`."""
        if isinstance(value, tree.Constant) or value in self.unit.temporaries or value.type is tree.VOID:
            return value
        if isinstance(value.type, Array):
            return self.pinned(self.decayed(value, line), line, at) if is_place(value) else value
        return self.hold(value, line, at)

    def _fill(self, kind: Array | Struct, items: _Items, line: Line) -> tree.Compose:
        """Takes as many items as `kind` needs, since inner braces may be left out."""
        values: list[Expression] = []
        if isinstance(kind, Array):
            while items and (len(values) < kind.length or not kind.length):
                values.append(self._next(kind.element, items, line))
            kind = Array(kind.element, kind.length or len(values))
            return self._repeat(kind, values, line) or tree.Compose(kind, tuple(values))
        for field in kind.fields[:1] if kind.union else kind.fields:
            given = self._next(field.type, items, line) if items else self.field_default(kind, field, line)
            values.append(given or folding.zero(field.type))
        return tree.Compose(kind, tuple(values))

    def _next(self, kind: tree.Type, items: _Items, line: Line) -> Expression:
        self.unit.spend(line)
        item = items[0]
        if isinstance(item, syntax.Braces):
            items.popleft()
            return self.construct(kind, item)
        if isinstance(kind, Array) or (
            isinstance(kind, Struct) and kind.fields and self.fit(item, Qualified(kind), line) is None
        ):
            return self._fill(kind, items, line)
        items.popleft()
        return self.coerce(item, kind, line)

    def _labelled(self, kind: tree.Type, braces: syntax.Braces) -> Expression:
        fields = () if not isinstance(kind, Struct) else kind.fields[:1] if kind.union else kind.fields
        given = dict(zip(braces.labels, braces.items, strict=True))
        if not isinstance(kind, Struct) or not given.keys() <= {field.name for field in fields}:
            raise outside(braces.line, f"this mixture of labels, for {describe(kind)},")
        values = []
        for field in fields:
            node = given.get(field.name)
            value = (
                self.initial(field.type, node, braces.line) if node else self.field_default(kind, field, braces.line)
            )
            values.append(value or folding.zero(field.type))
        return tree.Compose(kind, tuple(values))

    def field_default(self, struct: Struct, field: tree.Field, line: Line) -> Expression | None:
        record = self.unit.records[struct]
        inside = self.within(record.scope)
        inside.out = self.out
        return inside.initial(field.type, record.defaults.get(field.name), line)

    def _default(self, kind: tree.Type, line: Line) -> Expression | None:
        self.unit.spend(line)
        if isinstance(kind, Array):
            return self._repeat(kind, [], line)
        if not isinstance(kind, Struct) or kind.vector:
            return None
        constructor = self.choose(self.unit.records[kind].methods(syntax.CONSTRUCTOR), [], line)
        written = constructor and constructor.overload.declaration
        if constructor and written and written.body and (written.initializers or written.body().statements):
            return self.invoke(constructor, [], line)
        fields = kind.fields[:1] if kind.union else kind.fields
        values = [self.field_default(kind, field, line) for field in fields]
        if not any(values):
            return None
        return tree.Compose(kind, tuple(value or folding.zero(f.type) for value, f in zip(values, fields, strict=True)))

    def _repeat(self, kind: Array, values: list[Expression], line: Line) -> tree.Compose | None:
        """The array whose elements after `values` have their default, if they have one."""
        values = list(values)
        while len(values) < kind.length:
            if not (value := self._default(kind.element, line)):
                return None
            values.append(value)
        return tree.Compose(kind, tuple(values)) if values else None
