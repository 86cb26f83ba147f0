"""The checker's third layer: choosing among overloads, and making the call."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from gpucore.compiler import intrinsics, tree
from gpucore.compiler.language import folding, inlining, syntax
from gpucore.compiler.language.conversions import (
    CONSTRUCTED,
    EXACT,
    NOTHING,
    QUALIFIED,
    Conversions,
    adopted,
    alike,
    is_null,
    is_place,
    standard_fit,
)
from gpucore.compiler.language.declarations import describe
from gpucore.compiler.language.scope import USER, Overload, Qualified, Scope, TemplateArgument
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import VOID, Array, Expression, Line, Pointer, Scalar, Struct


class Candidate(NamedTuple):
    """An overload that can take the arguments. A method's object is the first of them."""

    overload: Overload
    scope: Scope  # with its template's arguments
    template: tuple[TemplateArgument, ...]
    parameters: list[Qualified]
    fits: tuple[int, ...] = ()

    def beats(self, other: "Candidate") -> bool:
        if self.fits != other.fits:
            return all(mine <= theirs for mine, theirs in zip(self.fits, other.fits, strict=True))
        return self._standing() > other._standing()

    def _standing(self) -> tuple[int, bool, bool, int]:
        declaration = self.overload.declaration
        patterns = sum(len(each.type.layers) - each.type.reference for each in declaration.parameters)
        return self.scope.author, not declaration.template, bool(declaration.body), patterns


class Overloads(Conversions):
    position: int | None = None  # of the function being checked, which sees no overload after it

    @abstractmethod
    def function(self, candidate: Candidate, types: tuple[tree.Type, ...], line: Line) -> tree.Function:
        """Its copy for parameters of exactly these types, in which references are pointers."""

    # Conversions that may call a constructor or an operator.

    def fit(self, value: Expression, parameter: Qualified, line: Line, constructing: bool = True) -> int | None:
        kind = parameter.type
        if parameter.reference and alike(value.type, kind):
            passing = self.is_temporary(value) and not isinstance(kind, Struct)  # a method may change a passing struct
            if (self.is_const(value) or passing) and not parameter.const:
                return None
            return EXACT if parameter.const == (self.is_const(value) or self.is_temporary(value)) else QUALIFIED
        if parameter.reference and not parameter.const:
            return None
        if isinstance(value.type, Array) and not is_place(value):
            return None
        if (fit := standard_fit(self.decayed(value, line), kind)) is not None:
            return fit
        return CONSTRUCTED if constructing and self._converter(value, kind, line, explicit=False) else None

    def _converter(self, value: Expression, kind: tree.Type, line: Line, explicit: bool) -> Candidate | None:
        def allowed(struct: Struct, name: str) -> list[Overload]:
            methods = self.unit.records[struct].methods(name)
            return [each for each in methods if explicit or "explicit" not in each.declaration.result.words]

        if isinstance(kind, Struct):
            found = self.choose(allowed(kind, syntax.CONSTRUCTOR), [value], line, constructing=False)
            if found:
                return found
        if not isinstance(value.type, Struct):
            return None
        ranked: list[tuple[int, int, Candidate]] = []
        for overload in allowed(value.type, syntax.CONVERSION):
            result = self.within(overload.scope).resolve(overload.declaration.result).type
            fit = standard_fit(tree.Variable("", result), kind)
            if fit is not None and (candidate := self._candidate(overload, [value], [], line, False)):
                ranked.append((fit, len(ranked), candidate))
        return min(ranked)[2] if ranked else None

    def coerce(self, value: Expression, kind: tree.Type, line: Line, explicit: bool = False) -> Expression:
        value = self.decayed(value, line)
        if standard_fit(value, kind) is None:
            if explicit and (cast := self.reinterpret(value, kind, line)):
                return cast
            if not (converter := self._converter(value, kind, line, explicit)):
                raise Refusal(line, f"{describe(value.type)} does not convert to {describe(kind)}")
            value = self.invoke(converter, [value], line)
        return self.standard(value, kind, line)

    def number(self, value: Expression, line: Line) -> Expression:
        """A struct that converts to a number, such as half, as that number."""
        if isinstance(value.type, Struct) and (converter := self._converter(value, tree.FLOAT32, line, False)):
            return self.invoke(converter, [value], line)
        return self.decayed(value, line)

    def reference_to(self, value: Expression, parameter: Qualified, line: Line) -> Expression:
        """The pointer that a reference is made of."""
        if not alike(value.type, parameter.type):
            value = self.hold(self.coerce(value, adopted(parameter.type, self.decayed(value, line).type), line), line)
        pointer = self.address(value, line)
        wanted = Pointer(parameter.type, "global", parameter.const, parameter.volatile)
        return folding.convert(pointer, adopted(wanted, pointer.type))  # type: ignore[arg-type]

    # Choosing.

    def choose(
        self,
        overloads: Sequence[Overload],
        arguments: list[Expression],
        line: Line,
        template: Sequence[TemplateArgument] = (),
        constructing: bool = True,
    ) -> Candidate | None:
        self.unit.spend(line, len(overloads) // 4)
        found = [
            candidate
            for overload in overloads
            if (candidate := self._candidate(overload, arguments, [*template], line, constructing))
        ]
        found = [each for each in found if self._visible(each, found)] or found
        if not found:
            return None
        best = reduce(lambda best, other: other if other.beats(best) else best, found)
        rivals = [each for each in found if each is not best and not best.beats(each)]
        if not rivals or not best.overload.declaration.body:
            return best
        numbers = [each.type for each in arguments if isinstance(each.type, Scalar)]
        if numbers and len(numbers) == len(arguments) and best.scope.author != USER:
            kind = reduce(folding.common, numbers)  # as <cmath> does with a mixture
            for wider in kind, tree.FLOAT64:
                for each in found:
                    if all(parameter.type is wider for parameter in each.parameters):
                        return each
        name = best.overload.declaration.name
        raise Refusal(line, f"more than one `{name}` fits ({self.types_of(arguments)}) equally well")

    def _visible(self, candidate: Candidate, among: list[Candidate]) -> bool:
        """Whether it, or a prototype of it, comes before the function being checked."""
        if self.position is None or candidate.scope.author != USER or candidate.overload.scope.struct:
            return True
        twins = (each for each in among if each.parameters == candidate.parameters and each.scope.author == USER)
        return any(twin.overload.position <= self.position for twin in twins)

    def types_of(self, arguments: Sequence[Expression]) -> str:
        return ", ".join(describe(argument.type) for argument in arguments)

    def _candidate(
        self,
        overload: Overload,
        arguments: list[Expression],
        given: list[TemplateArgument],
        line: Line,
        constructing: bool,
    ) -> Candidate | None:
        declaration, scope, template = overload.declaration, overload.scope, tuple[TemplateArgument, ...]()
        written = arguments[1:] if takes_object(overload) else arguments
        if len(written) > len(declaration.parameters) or any(
            each.value is None for each in declaration.parameters[len(written) :]
        ):
            return None
        if declaration.template:
            deduced: dict[str, TemplateArgument] = {}
            unknown = {parameter.name for parameter in declaration.template[len(given) :]}
            for parameter, value in zip(declaration.parameters, written, strict=False):
                if not self._deduce(parameter.type, value, unknown, deduced, line):
                    return None
            if not (bound := self.bind(declaration.template, given, deduced, scope, line)):
                return None
            scope, template = bound
        elif given:
            return None
        parameters = self.parameters_of(overload, scope)
        fits = []
        for value, kind in zip(arguments, parameters, strict=False):
            if (fit := self.fit(value, kind, line, constructing)) is None:
                return None
            fits.append(fit)
        return Candidate(overload, scope, template, parameters, tuple(fits))

    def parameters_of(self, overload: Overload, scope: Scope) -> list[Qualified]:
        if overload.parameters is not None:
            return overload.parameters
        declaration, inside, parameters = overload.declaration, self.within(scope), []
        if overload.owner and takes_object(overload):
            by_value = declaration.const and scope.author != USER  # so that a number need not have an address
            parameters.append(Qualified(overload.owner, declaration.const, reference=not by_value))
        for parameter in declaration.parameters:
            kind = inside.resolve(parameter.type)
            if isinstance(kind.type, Array) and not kind.reference:
                kind = Qualified(Pointer(kind.type.element, "global", kind.const, kind.volatile))
            inside.size_of(kind.type, parameter.line)
            parameters.append(kind)
        if not declaration.template:
            overload.parameters = parameters
        return parameters

    def _deduce(
        self,
        pattern: syntax.TypeName,
        value: Expression,
        unknown: set[str],
        deduced: dict[str, TemplateArgument],
        line: Line,
    ) -> bool:
        """Add what `value` says of a template's `unknown` parameters. False if that contradicts an earlier argument."""
        layers, found = list(pattern.layers), list[tuple[object, TemplateArgument]]()
        kind, const = value.type, False
        if pattern.reference:
            layers, const = layers[:-1], self.is_const(value)
        elif is_place(value):
            kind = self.decayed(value, line).type
        for layer in reversed(layers):
            if isinstance(kind, Pointer):
                const, kind = kind.const, kind.target
            elif isinstance(kind, Array) and layer.symbol == "[":
                found.append((layer.length, (tree.INT64, kind.length)))
                kind = kind.element
            else:
                return True
        found.append((pattern.base, Qualified(kind, const and "const" not in pattern.words)))
        if isinstance(pattern.base, syntax.Name) and isinstance(kind, Struct):
            record = self.unit.records[kind]
            if record.declaration and record.declaration.name == pattern.base.text:
                inner = [getattr(each, "base", each) for each in pattern.base.arguments or ()]
                found += zip(inner, record.arguments, strict=False)
        for name, argument in found:
            if isinstance(name, syntax.Name) and name.text in unknown:
                earlier = deduced.setdefault(name.text, argument)
                if isinstance(earlier, Qualified) and isinstance(argument, Qualified):
                    if not alike(earlier.type, argument.type):
                        return False
                elif earlier[1] != argument[1]:
                    return False
        return True

    # Calling.

    def invoke(self, candidate: Candidate, arguments: list[Expression], line: Line) -> Expression:
        declaration = candidate.overload.declaration
        if "__global__" in declaration.result.words:
            raise outside(line, f"a call to the kernel `{declaration.name}`", "move its work into a helper")
        arguments = list(arguments)
        for parameter in declaration.parameters[len(arguments) - takes_object(candidate.overload) :]:
            assert parameter.value is not None
            default = self.within(candidate.scope)
            default.out = self.out
            arguments.append(default.value(parameter.value))
        passed = [self._pass(value, kind, line) for value, kind in zip(arguments, candidate.parameters, strict=True)]
        for index, value in enumerate(passed):  # a null pointer goes with the others, as `p ? p : q` needs
            if isinstance(value.type, Pointer) and is_null(value):
                passed[index] = tree.Constant(self.inferred(value.type, (line, index)), 0)  # type: ignore[arg-type]
        function = self.function(candidate, tuple(value.type for value in passed), line)
        if (function.library or "constexpr" in declaration.result.words) and inlining.is_small(function):
            result = inlining.inline(function, passed, line, self)
        else:
            variable = None if function.result is VOID else self.temporary(function.result)
            self.out.append(tree.Call(line, variable, function, tuple(passed)))
            result = variable or NOTHING
        return self.dereference(result, line) if function in self.unit.references else result

    def _pass(self, value: Expression, parameter: Qualified, line: Line) -> Expression:
        if parameter.reference:
            return self.reference_to(value, parameter, line)
        value = self.decayed(value, line)
        return self.coerce(value, adopted(parameter.type, value.type), line)

    def intrinsic(self, name: str, arguments: list[Expression], line: Line) -> Expression | None:
        """The library's `__builtin_name(...)`, whose arguments have their exact types."""
        given = [argument.type for argument in arguments]
        own = self.unit.prelude.own(f"__builtin_{name}")
        for overload in own if isinstance(own, list) else []:
            candidate = self._candidate(overload, arguments, [], line, False)
            if candidate and all(fit <= QUALIFIED for fit in candidate.fits):
                return self.invoke(candidate, arguments, line)
        for result, parameters, atomic in intrinsics.PURE.get(name) or intrinsics.EFFECTS.get(name, []):
            if tuple(given[atomic:]) != parameters:
                continue
            if atomic and not (isinstance(given[0], Pointer) and given[0].target is result):
                continue
            if atomic and isinstance(given[0], Pointer) and given[0].space not in ("global", "shared"):
                raise Refusal(line, f"atomics are for global and shared memory, not {given[0].space}")
            if name in intrinsics.PURE:
                return folding.intrinsic(result, name, tuple(arguments))
            variable = None if result is VOID else self.temporary(result)
            self.out.append(tree.Effect(line, variable, name, tuple(arguments)))
            return variable or NOTHING
        return None


def takes_object(overload: Overload) -> bool:
    return overload.owner is not None and overload.declaration.name != syntax.CONSTRUCTOR
