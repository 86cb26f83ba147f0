"""Recursive descent over expressions and the names of types, which contain each other."""

import re
from collections import ChainMap
from collections.abc import Callable
from typing import TypeVar

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import folding, syntax
from gpucore.compiler.language.syntax import Expression, Layer, TypeName
from gpucore.compiler.language.tokens import Refusal, Token, number_of, outside, spell, text_of

_T = TypeVar("_T")

# C cannot be parsed without knowing what kind of thing each name is.
VALUE, TYPE, TYPE_TEMPLATE, FUNCTION_TEMPLATE = "value", "type", "type template", "function template"

_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS, 1) for symbol in symbols.split()}
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
_CASTS = {"static_cast", "reinterpret_cast", "const_cast"}
_SCALAR_WORDS = {"void", "bool", "char", "short", "int", "long", "float", "double", "signed", "unsigned"}
_RESTRICT = {"__restrict__", "__restrict", "restrict"}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict"}
_SPECIFIERS = _QUALIFIERS | {
    *("static", "extern", "inline", "constexpr", "typedef", "register", "explicit", "friend", "mutable", "typename"),
    *("__global__", "__device__", "__host__", "__shared__", "__constant__", "__managed__", "__grid_constant__"),
    *("__forceinline__", "__noinline__", "__inline__", "__inline", "__optional__"),
}
_ATTRIBUTES = {"__attribute__", "__align__", "alignas", "__launch_bounds__", "__declspec"}
_TAGS = {"struct", "class", "union", "enum"}
_STARTS_TYPE = _SCALAR_WORDS | _SPECIFIERS | _ATTRIBUTES | _TAGS | {"auto", "decltype"}
_OUTSIDE = {"new", "delete", "throw", "try", "virtual", "dynamic_cast", "typeid", "asm", "__asm", "__asm__"}
_KEYWORDS = {
    *("if", "else", "for", "while", "do", "switch", "case", "default", "break", "continue", "return", "sizeof"),
    *("goto", "template", "namespace", "using", "true", "false", "nullptr"),
    *_STARTS_TYPE,
    *_OUTSIDE,
}
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_VECTOR = re.compile(r"(u?(?:char|short|int|long|longlong)|float|double)([1-4])|opencl_(float)(8|16)")
NULL = tree.Constant(tree.Pointer(tree.VOID, "global"), 0)


def vector_parts(name: str) -> tuple[str, int] | None:
    """("float", 4) for float4."""
    found = _VECTOR.fullmatch(name)
    return (found[1] or found[3], int(found[2] or found[4])) if found else None


class ExpressionParser:
    """`tokens` end with one of the kind "end". `names` says what each name in scope is."""

    def __init__(self, tokens: list[Token], names: ChainMap[str, str] | None = None) -> None:
        self.tokens, self.at = tokens, 0
        self.names = ChainMap() if names is None else names
        self._in_angles = False  # so `>` ends a template's arguments
        self._half_taken = -1  # the position of a `>>` whose first half has closed a template's arguments

    # Tokens.

    @property
    def token(self) -> Token:
        return self.tokens[self.at]

    def peek(self, ahead: int = 1) -> Token:
        return self.tokens[min(self.at + ahead, len(self.tokens) - 1)]

    def take(self) -> Token:
        token = self.tokens[self.at]
        if token.kind == "end":
            raise Refusal(token.line, f"something is left open at {token.text}")
        self.at += 1
        return token

    def accept(self, text: str) -> bool:
        if found := self.tokens[self.at].text == text:
            self.at += 1
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(f"`{text}`")

    def unexpected(self, wanted: str) -> Refusal:
        token = self.token
        if token.text.strip("_") == "asm":
            return outside(token.line, "`asm`", "put it within `#ifdef HAS_PTX`, with portable code after `#else`")
        if token.text in _OUTSIDE:
            return outside(token.line, f"`{token.text}`")
        found = token.text if token.kind == "end" else f"`{token.text[:40]}`"
        line = self.tokens[self.at - 1].line if wanted == "`;`" else token.line
        return Refusal(line, f"expected {wanted} before {found}")

    def identifier(self) -> str:
        if not self.at_identifier():
            raise self.unexpected("a name")
        return self.take().text

    def at_identifier(self) -> bool:
        return self.token.kind == "name" and self.token.text not in _KEYWORDS

    def skip_brackets(self) -> list[Token]:
        """Pass over a bracket and all up to its partner."""
        start, opening, depth = self.at, self.token, 0
        closing = _CLOSING.get(opening.text)
        if closing is None:
            raise self.unexpected("`(`")
        for at in range(start, len(self.tokens)):
            text = self.tokens[at].text
            depth += (text == opening.text) - (text == closing)
            if not depth:
                self.at = at + 1
                return self.tokens[start : self.at]
        raise Refusal(opening.line, f"this `{opening.text}` is never closed")

    def listed(self, item: Callable[[], _T], closing: str) -> tuple[_T, ...]:
        """Items between commas, up to and past `closing`."""
        items, outer, self._in_angles = list[_T](), self._in_angles, closing == ">"
        while not self._closes(closing):
            if items:
                if not self.accept(","):
                    raise self.unexpected(f"`{closing}`")
                if closing == "}" and self.accept("}"):
                    break
            items.append(item())
        self._in_angles = outer
        return tuple(items)

    def _closes(self, closing: str) -> bool:
        if closing != ">" or self.token.text != ">>":
            return self.accept(closing)
        if self._half_taken == self.at:
            self.at += 1
        else:
            self._half_taken = self.at
        return True

    def enclosed(self, closing: str) -> Expression:
        outer, self._in_angles = self._in_angles, False
        inner = self.expression()
        self.expect(closing)
        self._in_angles = outer
        return inner

    # Names.

    def kind_of(self, name: str) -> str:
        return self.names.get(name) or (TYPE if vector_parts(name) else VALUE)

    def _past_namespaces(self) -> int:
        at, tokens = self.at + (self.token.text == "::"), self.tokens
        while tokens[at].kind == "name" and tokens[at + 1].text == "::" and self.kind_of(tokens[at].text) != TYPE:
            at += 2
        return at

    def name(self, owner: syntax.Name | None = None) -> syntax.Name:
        self.at = self._past_namespaces()
        line, text = self.token.line, self.identifier()
        arguments = None
        kind = self.kind_of(text)
        called = kind == FUNCTION_TEMPLATE and self.tokens[self._past_angles(self.at)].text == "("
        if (called or kind == TYPE_TEMPLATE) and self.accept("<"):
            arguments = self.listed(self.type_or_expression, ">")
        name = syntax.Name(line, text, arguments, owner)
        return self.name(name) if kind in (TYPE, TYPE_TEMPLATE) and self.accept("::") else name

    def _past_angles(self, at: int) -> int:
        """The position after any `<...>` that starts at `at`. A `>>` that closes more than it stays."""
        depth = 0
        while self.tokens[at].kind != "end" and (depth or self.tokens[at].text == "<"):
            depth += {"<": 1, ">": -1, ">>": -2, ";": -depth - 1}.get(self.tokens[at].text, 0)
            if depth < 0:
                break
            at += 1
        return at

    def type_or_expression(self) -> TypeName | Expression:
        return self.type_name() if self.at_type() and not self.at_construction() else self.conditional()

    # Types.

    def at_type(self) -> bool:
        token = self.token
        if token.text in _STARTS_TYPE:
            return True
        if token.kind != "name" and token.text != "::":
            return False
        at = self._past_namespaces()
        if self.kind_of(self.tokens[at].text) not in (TYPE, TYPE_TEMPLATE):
            return False
        at = self._past_angles(at + 1)
        return self.tokens[at].text != "::" or self.kind_of(self.tokens[at + 1].text) == TYPE

    def at_construction(self) -> bool:
        """At a type, whether it begins a value such as `float(x)`, and not a declarator such as `float (*x)[4]`."""
        if self.token.text in _STARTS_TYPE - _SCALAR_WORDS:
            return False
        at = self._past_angles(self._past_namespaces() + 1)
        after = [token.text for token in self.tokens[at : at + 6]]
        if after[0] not in ("(", "{"):
            return False
        declarator = after[1] in ("*", "&") and ")" in after[:-1] and after[after.index(")") + 1] in ("[", "(")
        return not declarator

    def specifiers(self, constructs: str = "") -> TypeName:
        """All before a declarator. In the struct named `constructs`, a constructor or conversion has no type."""
        made, scalar, typed = TypeName(self.token.line, None), list[str](), False
        words: set[str] = set()
        while True:
            text = self.token.text
            if text in _SPECIFIERS:
                words.add(self.take().text)
            elif text in _SCALAR_WORDS and (scalar or not typed):
                scalar.append(self.take().text)
                typed = True
            elif text in _ATTRIBUTES or (text == "[" and self.peek().text == "["):
                made = self.attributes(made)
            elif typed or (constructs and (text == "operator" or (text == constructs and self.peek().text == "("))):
                break
            else:
                made, typed = attrs.evolve(made, base=self._base()), True
        base = _scalar(scalar, made.line) if scalar else made.base
        return TypeName(made.line, base, frozenset(words), (), made.alignment, made.max_threads)

    def _base(self) -> syntax.Name | syntax.Decltype | syntax.Struct | syntax.Enum | None:
        line = self.token.line
        if self.accept("auto"):
            return None
        if self.accept("decltype"):
            self.expect("(")
            return syntax.Decltype(line, self.enclosed(")"))
        if self.token.text in _TAGS:
            return self.tagged()
        if not self.at_identifier() and self.token.text != "::":
            raise self.unexpected("a type")
        name = self.name()
        if self.token.text == "<":
            raise Refusal(line, f"the template `{name.text}` is not defined, here or in the portable language")
        return name

    def tagged(self) -> syntax.Name | syntax.Struct | syntax.Enum:
        """What follows `struct` or `enum`."""
        raise self.unexpected("an expression")

    def attributes(self, made: TypeName) -> TypeName:
        while self.token.text in _ATTRIBUTES or (self.token.text == "[" and self.peek().text == "["):
            if self.token.text == "[":
                self.skip_brackets()
                continue
            keyword = self.take()
            if keyword.text in ("__attribute__", "__declspec"):
                start, words = self.at, [token.text.strip("_") for token in self.skip_brackets()]
                for word in {"packed", "vector_size", "ext_vector_type"}.intersection(words):
                    raise outside(keyword.line, f"the attribute `{word}`")
                if "aligned" in words:
                    end, self.at = self.at, start + words.index("aligned") + 1
                    self.expect("(")
                    made, self.at = attrs.evolve(made, alignment=self.enclosed(")")), end
                continue
            self.expect("(")
            first = next(iter(self.listed(self.type_or_expression, ")")), None)
            value = syntax.Measure(keyword.line, False, first) if isinstance(first, TypeName) else first
            if keyword.text == "__launch_bounds__":
                made = attrs.evolve(made, max_threads=value)
            else:
                made = attrs.evolve(made, alignment=value)
        return made

    def declarator(self, base: TypeName) -> tuple[str, TypeName]:
        """The name, if there is one, and its type. It stops before a function's parameters."""
        name, layers = self._layers()
        made = TypeName(base.line, base.base, base.words, tuple(layers), base.alignment, base.max_threads)
        return name, self.attributes(made)

    def _layers(self) -> tuple[str, list[Layer]]:
        layers = []
        while self.token.text in ("*", "&", "&&"):
            symbol, qualifiers = self.take().text[0], set()
            while self.token.text in _QUALIFIERS or (self.token.text == "restrict" and self.peek().kind == "name"):
                word = self.take().text
                qualifiers.add("restrict" if word in _RESTRICT else word)
            layers.append(Layer(symbol, frozenset(qualifiers)))
        name, inner = "", list[Layer]()
        if self.token.text == "(" and self.peek().text in ("*", "&"):
            line = self.take().line
            name, inner = self._layers()
            self.expect(")")
            if self.token.text == "(":
                raise outside(line, "a pointer to a function")
        elif self.accept("operator"):
            name = "operator" + self.take().text
            name += self.take().text if name[-1] in "([" else ""
        elif self.at_identifier():
            name = self.take().text
        arrays = []
        while self.token.text == "[" and self.peek().text != "[":
            self.take()
            arrays.append(Layer("[", length=None if self.accept("]") else self.enclosed("]")))
        return name, [*layers, *reversed(arrays), *inner]

    def type_name(self) -> TypeName:
        name, made = self.declarator(self.specifiers())
        if name:
            raise Refusal(made.line, f"expected only a type here, without `{name}`")
        return made

    # Expressions, from the loosest binding to the tightest.

    def expression(self) -> Expression:
        left = self.assignment()
        while self.token.text == ",":
            left = syntax.Infix(self.take().line, ",", left, self.assignment())
        return left

    def assignment(self) -> Expression:
        if self.token.text == "{":
            return self.braces()
        left = self.conditional()
        if self.token.text not in _ASSIGNMENTS:
            return left
        token = self.take()
        return syntax.Assignment(token.line, token.text, left, self.assignment())

    def braces(self) -> syntax.Braces:
        def item() -> tuple[str | None, Expression]:
            label = self.identifier() if self.accept(".") else None
            if label:
                self.expect("=")
            return label, self.assignment()

        opening = self.take()
        items = self.listed(item, _CLOSING[opening.text])
        labels, values = tuple(label for label, _ in items), tuple(value for _, value in items)
        return syntax.Braces(opening.line, values, opening.text == "(", labels if any(labels) else ())

    def conditional(self) -> Expression:
        condition = self._binary(1)
        if self.token.text != "?":
            return condition
        return syntax.Conditional(self.take().line, condition, self.enclosed(":"), self.assignment())

    def _binary(self, lowest: int) -> Expression:
        left = self._unary()
        while (level := _PRECEDENCE.get(self.token.text, 0)) >= lowest:
            if self._in_angles and self.token.text in (">", ">>"):
                break
            token = self.take()
            if token.text == "<<" and self.token.text == "<":
                raise outside(token.line, "a launch with `<<<` from a kernel")
            left = syntax.Infix(token.line, token.text, left, self._binary(level + 1))
        return left

    def _unary(self) -> Expression:
        _, text, line, _, _ = self.token
        if text in ("-", "+", "!", "~", "*", "&", "++", "--"):
            self.at += 1
            return syntax.Prefix(line, text, self._unary())
        if text in ("sizeof", "alignof", "__alignof__"):
            self.at += 1
            return syntax.Measure(line, text == "sizeof", self._bracketed_type() or self._unary())
        if text == "(" and (kind := self._bracketed_type()):
            if self.token.text == "{":
                return self._postfix(syntax.Cast(line, kind, self.braces()))
            return syntax.Cast(line, kind, self._unary())
        return self._postfix(self._primary())

    def _bracketed_type(self) -> TypeName | None:
        if not self.accept("("):
            return None
        if not self.at_type() or self.at_construction():
            self.at -= 1
            return None
        kind = self.type_name()
        self.expect(")")
        return kind

    def _postfix(self, node: Expression) -> Expression:
        while True:
            _, text, line, _, _ = self.token
            if text not in ("(", "[", ".", "->", "++", "--"):
                return node
            self.at += 1
            if text == "(":
                node = syntax.Call(node.line, node, self.listed(self.assignment, ")"))
            elif text == "[":
                node = syntax.Subscript(line, node, self.enclosed("]"))
            elif text in ("++", "--"):
                node = syntax.Postfix(line, text, node)
            else:
                self.accept("template")
                node = syntax.Dot(line, node if text == "." else syntax.Prefix(line, "*", node), self.name())

    def _primary(self) -> Expression:
        token = self.token
        kind, text, line, _, _ = token
        if kind == "number":
            return syntax.Literal(line, folding.constant(*number_of(self.take())))
        if kind == "string":
            return syntax.String(line, self.string())
        if kind == "character" and len(letter := text_of(token)) == 1:
            self.at += 1
            return syntax.Literal(line, folding.constant(tree.INT8, ord(letter)))
        if self.accept("("):
            if self.token.text == "{":
                raise outside(line, "a statement within an expression")
            return self.enclosed(")")
        if text in ("true", "false", "nullptr"):
            self.at += 1
            return syntax.Literal(line, {"true": folding.TRUE, "false": folding.FALSE, "nullptr": NULL}[text])
        if text in _CASTS:
            self.at += 1
            self.expect("<")
            target = self.type_name()
            self.expect(">")
            self.expect("(")
            return syntax.Cast(line, target, self.enclosed(")"))
        if text in ("assert", "static_assert") and self.peek().text == "(":
            self.at += 1
            start, arguments = self.at, self.braces().items
            if not arguments:
                raise Refusal(line, f"{text} needs a condition")
            return syntax.Assert(line, arguments[0], spell(self.tokens[start + 1 : self.at - 1]), text != "assert")
        if text == "[":
            raise outside(line, "`[index] =` in a list" if self.peek(3).text == "=" else "a lambda")
        if self.at_type():
            target = self.specifiers()
            if self.token.text not in ("(", "{"):
                raise self.unexpected("`(` after a type")
            return syntax.Cast(line, target, self.braces())
        if self.at_identifier() or text == "::":
            name = self.name()
            if self.token.text == "<" and self.peek().text in _SCALAR_WORDS and self.peek(2).text != "(":
                raise Refusal(line, f"the template `{name.text}` is not defined, here or in the portable language")
            return name
        raise self.unexpected("an expression")

    def string(self) -> str:
        if self.token.kind != "string":
            raise self.unexpected("a string")
        parts = []
        while self.token.kind == "string":
            parts.append(text_of(self.take()))
        return "".join(parts)


def _scalar(words: list[str], line: tree.Line) -> tree.Scalar:
    rest = " ".join(sorted(word for word in words if word not in ("signed", "unsigned")))
    others = {"void": tree.VOID, "bool": tree.BOOL, "float": tree.FLOAT32, "double": tree.FLOAT64}
    if rest in others and len(words) == 1:
        return others[rest]
    signed = tree.INT8, tree.INT16, tree.INT32, tree.INT64
    unsigned = tree.UINT8, tree.UINT16, tree.UINT32, tree.UINT64
    widths = {"char": 0, "short": 1, "": 2, "int": 2, "long": 3, "long long": 3}
    if (width := widths.get(rest.removeprefix("int "))) is None:
        raise outside(line, f"the type `{' '.join(words)}`")
    return (unsigned if "unsigned" in words else signed)[width]
