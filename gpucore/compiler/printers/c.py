"""What OpenCL C and CUDA C++ write alike."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from gpucore.compiler import tree
from gpucore.compiler.symbols import symbol_of
from gpucore.compiler.tree import Array, Expression, Function, Pointer, Scalar, Struct, Variable


def quoted(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'


class Printer(ABC):
    """Every name gets a numbered prefix, so that none can be a word of the language or meet another."""

    scalars: dict[Scalar, str]
    long_suffix: str  # of a 64-bit literal, and in lower case of its conversion in printf
    helper_prefix: str
    constant_prefix: str

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._types: list[str] = []  # definitions, each after those that it needs
        self._labels = itertools.count()

    @abstractmethod
    def pointer(self, kind: Pointer) -> str: ...

    @abstractmethod
    def aligned(self, alignment: int) -> str: ...

    @abstractmethod
    def native_vector(self, kind: Struct) -> str | None:
        """The language's own name for it, if that has CUDA's layout."""

    @abstractmethod
    def compose(self, node: tree.Compose) -> str: ...

    @abstractmethod
    def intrinsic(self, node: tree.Intrinsic, arguments: list[str]) -> str: ...

    @abstractmethod
    def effect(self, node: tree.Effect, arguments: list[str]) -> str: ...

    @abstractmethod
    def kernel(self, function: Function, symbol: str) -> list[str]:
        """Its head, its opening brace, and whatever must come before its body."""

    @abstractmethod
    def header(self, module: tree.Module) -> list[str]: ...

    def module(self, module: tree.Module) -> str:
        lines = self.header(module)
        for table in tree.variables("constant", *module.kernels):
            assert table.value
            lines.append(f"{self.constant_prefix} {self.declaration(table)} = {self.initializer(table.value)};")
        for function in tree.functions(*module.kernels):
            if function.kernel:
                lines += self.kernel(function, symbol_of(function.name))
            else:
                head = f"{self.type(function.result)} {self.name(function)}({', '.join(self.parameters(function))})"
                lines.append(f"{self.helper_prefix} {head} {{")
            lines += [*self.body(function.body, ""), "}"]
        return "\n".join([*self._types, *lines, ""])

    def parameters(self, function: Function) -> list[str]:
        return [*map(self.declaration, function.parameters)]

    def arguments(self, call: tree.Call) -> list[str]:
        return [*map(self.expression, call.arguments)]

    # Names and types.

    def name(self, thing: Variable | Function | Struct) -> str:
        if thing not in self._names:
            written = "_".join(re.findall(r"[A-Za-z0-9]+", thing.name))[:40]
            self._names[thing] = f"v{len(self._names)}_{written}".rstrip("_")
        return self._names[thing]

    def field(self, struct: tree.Type, field: tree.Field) -> str:
        assert isinstance(struct, Struct)
        return field.name if struct.vector else f"f{struct.fields.index(field)}"

    def type(self, kind: tree.Type) -> str:
        if isinstance(kind, Scalar):
            return self.scalars[kind]
        if isinstance(kind, Pointer):
            return self.pointer(kind)
        if isinstance(kind, Array):
            if kind not in self._names:
                element = self.type(kind.element)
                self._names[kind] = f"v{len(self._names)}_array"
                self._types.append(f"typedef {element} {self._names[kind]}[{kind.length or ''}];")
            return self._names[kind]
        if kind.vector and (native := self.native_vector(kind)):
            return native
        if kind not in self._names:
            self._define(kind)
        return self._names[kind]

    def _define(self, struct: Struct) -> None:
        tag, name, fields, end = "union" if struct.union else "struct", self.name(struct), [], 0
        self._types.append(f"typedef {tag} {name} {name};")
        for field in struct.fields:
            moved = field.offset > tree.round_up(end, field.type.alignment)
            alignment = self.aligned(field.offset & -field.offset) + " " if moved else ""
            fields.append(f"{alignment}{self.type(field.type)} {self.field(struct, field)};")
            end = field.offset + field.type.size
        self._types.append(f"{tag} {self.aligned(struct.alignment)} {name} {{ {' '.join(fields) or 'char none;'} }};")

    def declaration(self, variable: Variable) -> str:
        words = [self.type(variable.type), self.name(variable)]
        if variable.restrict and isinstance(variable.type, Pointer):
            words.insert(1, "__restrict__")
        if variable.volatile and variable.space == "private" and isinstance(variable.type, Scalar):
            words.insert(1, "volatile")
        # Arrays are often read as vectors without asking for the alignment, which CUDA's compiler gives them anyway.
        wide = isinstance(variable.type, Array) and variable.type.size % 16 == 0
        if (alignment := max(variable.alignment, 16 * wide)) > variable.type.alignment:
            words.insert(0, self.aligned(alignment))
        return " ".join(words)

    # Expressions.

    def expression(self, node: Expression) -> str:
        text = self.expression
        match node:
            case Variable():
                return self.variable(node)
            case tree.Constant():
                return self.constant(node)
            case tree.Binary():
                return f"({text(node.left)} {node.operator} {text(node.right)})"
            case tree.Deref(pointer=tree.Offset() as offset):
                return f"{text(offset.pointer)}[{text(offset.index)}]"
            case tree.Deref():
                return f"(*{text(node.pointer)})"
            case tree.Member():
                return f"{text(node.base)}.{self.field(node.base.type, node.field)}"
            case tree.Element():
                return f"{text(node.base)}[{text(node.index)}]"
            case tree.AddressOf(place=tree.Member(base=base) as member) if getattr(base.type, "vector", False):
                index = member.field.offset // member.type.size  # OpenCL's components have no address
                return f"(({self.type(node.type)})&{text(base)} + {index})"
            case tree.AddressOf():
                return f"(({self.type(node.type)})&{text(node.place)})"
            case tree.Offset():
                return f"({text(node.pointer)} + {text(node.index)})"
            case tree.Unary():
                return f"({node.operator}{text(node.operand)})"
            case tree.Select():
                return f"({text(node.condition)} ? {text(node.then)} : {text(node.otherwise)})"
            case tree.Convert(type=tree.BOOL):
                return f"({text(node.operand)} != 0)"
            case tree.Convert():
                return f"(({self.type(node.type)}){text(node.operand)})"
            case tree.Compose():
                return self.compose(node)
        return self.intrinsic(node, self.operands(node.arguments))

    def operands(self, arguments: Iterable[Expression]) -> list[str]:
        """Each in exactly its type, where C would have widened it, for overloaded functions and for printf."""
        return [
            f"({self.type(each.type)}){self.expression(each)}"
            if isinstance(each, tree.Select)
            else self.expression(each)
            for each in arguments
        ]

    def variable(self, variable: Variable) -> str:
        return self.name(variable)

    def constant(self, node: tree.Constant) -> str:
        kind, value = node.type, node.value
        if isinstance(kind, Pointer) or kind.size < 4:
            return f"(({self.type(kind)}){int(value)})"
        if kind.kind == "float":
            suffix = "f" * (kind is tree.FLOAT32)
            if math.isfinite(value):
                return f"({value!r}{suffix})" if math.copysign(1, value) < 0 else f"{value!r}{suffix}"
            return f"({0 if math.isnan(value) else 1 if value > 0 else -1}.0{suffix} / 0.0{suffix})"
        suffix = "U" * (kind.kind == "uint") + self.long_suffix * (kind.size == 8)
        if value >= 0:
            return f"{value}{suffix}"
        return f"({value + 1}{suffix} - 1)" if value < -9999 else f"({value}{suffix})"

    def initializer(self, node: Expression) -> str:
        if not isinstance(node, tree.Compose):
            return self.expression(node)
        return f"{{{', '.join(map(self.initializer, node.items))}}}"

    # Statements. `again` is the label that Continue jumps to, where C's own cannot serve.

    def body(self, statements: Iterable[tree.Statement], again: str) -> Iterator[str]:
        return ("    " + line for statement in statements for line in self.statement(statement, again))

    def statement(self, node: tree.Statement, again: str) -> list[str]:
        match node:
            case tree.Declare(value=None):
                return [f"{self.declaration(node.variable)};"]
            case tree.Declare(variable=variable, value=value) if value:
                return [f"{self.declaration(variable)} = {self.initializer(value)};"]
            case tree.Assign():
                return [f"{self._assignment(node)};"]
            case tree.Call() | tree.Effect():
                if isinstance(node, tree.Call):
                    text = f"{self.name(node.function)}({', '.join(self.arguments(node))})"
                else:
                    text = self.effect(node, self.operands(node.arguments))
                return [f"{self.declaration(node.result)} = {text};" if node.result else f"{text};"]
            case tree.If():
                otherwise = ["} else {", *self.body(node.otherwise, again)] if node.otherwise else []
                return [f"if ({self.expression(node.condition)}) {{", *self.body(node.then, again), *otherwise, "}"]
            case tree.Loop():
                return self._loop(node)
            case tree.Switch():
                lines = [f"switch ({self.expression(node.value)}) {{"]
                for case in node.cases:
                    labels = [f"case {self.constant(tree.Constant(node.value.type, each))}:" for each in case.values]  # type: ignore[arg-type]
                    lines += [" ".join([*labels, *["default:"] * case.default, "{"]), *self.body(case.body, again), "}"]
                return [*lines, "}"]
            case tree.Break():
                return ["break;"]
            case tree.Continue():
                return [f"goto {again};" if again else "continue;"]
            case tree.Return():
                return [f"return {self.expression(node.value)};" if node.value else "return;"]
            case tree.Print():
                return [self._print(node)]
            case tree.Assembly():
                return [self.assembly(node)]
        raise AssertionError(f"{node} should have been lowered")

    def _assignment(self, node: tree.Assign) -> str:
        return f"{self.expression(node.place)} = {self.expression(node.value)}"

    def _loop(self, loop: tree.Loop) -> list[str]:
        lines = [] if loop.unroll is None else [f"#pragma unroll {loop.unroll or ''}"]
        condition = self.expression(loop.condition)
        assignments = [self._assignment(each) for each in loop.step if isinstance(each, tree.Assign)]
        if len(assignments) == len(loop.step):
            return [*lines, f"for (; {condition}; {', '.join(assignments)}) {{", *self.body(loop.body, ""), "}"]
        again = f"again{next(self._labels)}"
        body = [*self.body(loop.body, again), f"}} {again}:;", *self.body(loop.step, "")]
        return [*lines, f"while ({condition}) {{{{", *body, "}"]

    def _print(self, node: tree.Print) -> str:
        text = node.texts[0].replace("%", "%%")
        for conversion, value, after in zip(node.conversions, node.arguments, node.texts[1:], strict=True):
            length = self.long_suffix.lower() * (value.type in (tree.INT64, tree.UINT64))
            text += conversion[:-1] + length + conversion[-1] + after.replace("%", "%%")
        return f"printf({', '.join([quoted(text), *self.operands(node.arguments)])});"

    def assembly(self, node: tree.Assembly) -> str:
        texts = self.operands(node.outputs + node.arguments)
        operands = [f"{quoted(constraint)}({text})" for constraint, text in zip(node.constraints, texts, strict=True)]
        sections = [operands[: len(node.outputs)], operands[len(node.outputs) :], [*map(quoted, node.clobbers)]]
        while sections and not sections[-1]:
            sections.pop()
        return f"asm {'volatile' * node.volatile}({' : '.join([quoted(node.template), *map(', '.join, sections)])});"
