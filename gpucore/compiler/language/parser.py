"""Recursive descent over statements and declarations."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import syntax
from gpucore.compiler.language.expression_parser import (
    FUNCTION_TEMPLATE,
    TYPE,
    TYPE_TEMPLATE,
    VALUE,
    ExpressionParser,
)
from gpucore.compiler.language.syntax import Declaration, Expression, Statement, TemplateParameter, TypeName
from gpucore.compiler.language.tokens import Refusal, Token, outside, spell

GUARDED_ASM = "__guarded_asm"  # what the preprocessor makes of `asm` where only a device that takes it will see it
_Template = tuple[TemplateParameter, ...] | None


class File(NamedTuple):
    declarations: list[Declaration]
    unread: dict[str, Refusal]  # why the host code that mentions each name was passed over


def parse(tokens: list[Token], names: ChainMap[str, str], host_code: bool = False) -> File:
    """With `host_code`, whatever cannot be read and is not marked for the device is passed over."""
    line = tokens[-1].line if tokens else tree.Line("source", 1)
    return Parser([*tokens, Token("end", "the end of the source", line)], names).file(host_code)


class Parser(ExpressionParser):
    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        outer, self.names = self.names, self.names.new_child()
        try:
            yield
        finally:
            self.names = outer

    # The top level.

    def file(self, host_code: bool) -> File:
        file, opened = File([], {}), list[Token]()  # each open brace, or its namespace's name
        homes: dict[str, list[str]] = {}  # the namespace of each function
        while self.token.kind != "end":
            start = self.at
            if self.token.text == "extern" and self.peek().kind == "string":
                self.at += 2
                if self.token.text == "{":
                    opened.append(self.take())
            elif self.token.text == "namespace" and "{" in (self.peek().text, self.peek(2).text):
                opened.append(self.peek())
                self._skip_past("{")
            elif opened and self.accept("}"):
                opened.pop()
            else:
                try:
                    declarations = self._declaration(top=True)
                except Refusal as refusal:
                    if not host_code:
                        raise
                    self._pass_over(start, refusal, file)
                    continue
                file.declarations.extend(declarations)
                home = [token.text for token in opened if token.kind == "name"]
                for each in declarations:
                    if isinstance(each, syntax.Function) and "__device__" in each.result.words:
                        pooled = homes.setdefault(each.name, home) != home  # a call might get the other one
                        if pooled and each.name.isidentifier():
                            raise outside(each.line, f"one name, `{each.name}`, for functions in two namespaces")
        if opened:
            raise Refusal(opened[-1].line, "this `{` is never closed")
        return file

    def _pass_over(self, start: int, refusal: Refusal, file: File) -> None:
        self.at, self._in_angles = start, False
        while not self.accept(";"):
            token = self.token
            if token.text == "__global__" or token.kind == "end":
                raise refusal
            if token.text not in ("(", "[", "{"):
                file.unread.setdefault(self.take().text, refusal)
            elif self.skip_brackets() and token.text == "{" and self.peek().text != ";":
                return

    # Declarations.

    def _declaration(self, top: bool = False, struct: str = "") -> list[Declaration]:
        """At the `top` of a file, within the `struct` of that name, or else in a function."""
        if self.accept(";"):
            return []
        if self.token.text == "static_assert":
            assertion = self.conditional()
            self.expect(";")
            return [assertion] if isinstance(assertion, syntax.Assert) else []
        if self.token.text in ("using", "namespace"):
            return self._using()
        if not self.accept("template"):
            return self._declarators(top, struct, None, self.names)
        if not self.accept("<"):  # an explicit instantiation, which adds nothing
            self._skip_past(";")
            return []
        outer = self.names
        with self._scope():
            line, template = self.token.line, self.listed(self._template_parameter, ">")
            if not template:
                raise outside(line, "a specialization of a template", "overload it, or use `if constexpr`")
            if self.token.text in ("struct", "class"):
                start, self.at = self.at, self.at + 1
                self.attributes(TypeName(line, None))
                if self.peek().text in ("{", ":", "<", ";"):
                    outer[self.token.text] = TYPE_TEMPLATE
                self.at = start
            return self._declarators(top, struct, template, outer)

    def _skip_past(self, text: str) -> None:
        while self.take().text != text:
            pass

    def _using(self) -> list[Declaration]:
        keyword = self.take()
        if keyword.text == "namespace" or self.peek().text != "=":
            self._skip_past(";")
            return []
        name = self.identifier()
        self.take()
        kind = self.type_name()
        self.expect(";")
        self.names[name] = TYPE
        return [syntax.Variable(keyword.line, name, attrs.evolve(kind, words=kind.words | {"typedef"}))]

    def _template_parameter(self) -> TemplateParameter:
        if self.accept("typename") or self.accept("class"):
            if self.token.text == "...":
                raise outside(self.token.line, "a variadic template")
            name, kind = self.identifier(), None
        else:
            name, kind = self.declarator(self.specifiers())
        self.names[name] = VALUE if kind else TYPE
        return TemplateParameter(name, kind, self.type_or_expression() if self.accept("=") else None)

    def _declarators(self, top: bool, struct: str, template: _Template, names: ChainMap[str, str]) -> list[Declaration]:
        """`names` is the scope that they are declared in."""
        base = self.specifiers(constructs=struct)
        found: list[Declaration] = [base.base] if isinstance(base.base, syntax.Struct | syntax.Enum) else []
        if self.token.text == "~":
            raise outside(base.line, "a destructor")
        if self.accept(";"):
            if isinstance(base.base, syntax.Struct):
                if struct and not base.base.name:
                    return [syntax.Variable(base.line, "", base)]
                base.base.template = template
            return found
        while True:
            line = self.token.line
            name, kind = self._member_declarator(base, struct)
            if self.token.text == "::":
                raise outside(line, "a member that is defined outside its struct")
            if not name:
                raise self.unexpected("a name")
            if self.token.text == "(" and (struct or (top and self._at_parameters())):
                if template:
                    names[name] = FUNCTION_TEMPLATE
                elif self.kind_of(name) != FUNCTION_TEMPLATE:
                    names[name] = VALUE
                function = self._function(syntax.Function(line, name, kind, (), template))
                found.append(function)
                if function.body:
                    return found
            else:
                if template:
                    raise outside(line, "a template of a variable or an alias")
                if struct and self.token.text == ":":
                    raise outside(line, "a bit field")
                names[name] = TYPE if "typedef" in kind.words else VALUE
                found.append(syntax.Variable(line, name, kind, self._initializer()))
            if not self.accept(","):
                self.expect(";")
                return found

    def _member_declarator(self, base: TypeName, struct: str) -> tuple[str, TypeName]:
        if struct and base.base is None:
            if self.accept(struct):
                return syntax.CONSTRUCTOR, base
            if self.token.text == "operator" and self.peek().kind == "name":
                self.take()
                kind = self.type_name()
                return syntax.CONVERSION, attrs.evolve(kind, words=kind.words | base.words)
        return self.declarator(base)

    def _at_parameters(self) -> bool:
        """As opposed to the arguments of a constructor."""
        return self.peek().kind == "name" or self.peek().text in (")", "...", "::", "[")

    def _initializer(self) -> Expression | None:
        if self.accept("="):
            return self.assignment()
        return self.braces() if self.token.text in ("{", "(") else None

    def _parameter(self) -> syntax.Variable:
        start, line = self.at, self.token.line
        if self.token.text == "...":
            raise outside(line, "a function that takes `...`")
        name, kind = self.declarator(self.specifiers())
        self.names[name] = VALUE
        written = spell([token for token in self.tokens[start : self.at] if token.text != "__optional__"])
        return syntax.Variable(line, name, kind, self.assignment() if self.accept("=") else None, written)

    def _function(self, function: syntax.Function) -> syntax.Function:
        with self._scope():
            self.expect("(")
            if self.token.text == "void" and self.peek().text == ")":
                self.take()
            function.parameters = self.listed(self._parameter, ")")
            function.const = self.accept("const")
            self.accept("noexcept")
            function.result = self.attributes(function.result)
            if self.accept("->"):
                trailing = self.type_name()
                function.result = attrs.evolve(trailing, words=trailing.words | function.result.words)
            if self.accept(":"):
                while not function.initializers or self.accept(","):
                    name = self.identifier()
                    if self.token.text not in ("(", "{"):
                        raise self.unexpected("`(`")
                    function.initializers += ((name, self.braces()),)
            if self.accept("="):
                if self.take().text == "default" and not function.parameters:
                    function.body = lambda: syntax.Block(function.line, ())
            elif self.token.text == "{":
                tokens, names = self.skip_brackets(), self.names
                function.words = tuple(token.text for token in tokens)
                tokens.append(Token("end", "the end of the function", tokens[-1].line))
                function.body = cache(lambda: Parser(tokens, names).block())
        return function

    def tagged(self) -> syntax.Name | syntax.Struct | syntax.Enum:
        keyword = self.take()
        scoped = keyword.text == "enum" and (self.accept("class") or self.accept("struct"))
        marks = self.attributes(TypeName(keyword.line, None))
        name = self.identifier() if self.at_identifier() else ""
        if name and self.kind_of(name) != TYPE_TEMPLATE:
            self.names[name] = TYPE
        if keyword.text == "enum":
            underlying = self.specifiers() if self.accept(":") else None
            if self.accept("{"):
                return syntax.Enum(keyword.line, name, underlying, self.listed(self._enumerator, "}"), scoped)
        elif self.token.text in (":", "<"):
            raise outside(keyword.line, "inheritance" if self.token.text == ":" else "a specialization of a template")
        elif self.accept("{"):
            return self._members(syntax.Struct(keyword.line, name, keyword.text == "union", marks.alignment))
        if not name:
            raise self.unexpected("a name")
        return syntax.Name(keyword.line, name)

    def _enumerator(self) -> tuple[str, Expression | None]:
        return self.identifier(), self.conditional() if self.accept("=") else None

    def _members(self, struct: syntax.Struct) -> syntax.Struct:
        outer = self.names
        with self._scope():
            while not self.accept("}"):
                if self.token.text in ("public", "private", "protected") and self.peek().text == ":":
                    self.at += 2
                else:
                    struct.members += self._declaration(struct=struct.name or "struct")
            for name, kind in self.names.maps[0].items():  # so that `Struct::name` and `value.name<T>` can be read
                if kind != VALUE and name not in outer:
                    outer[name] = kind
        struct.alignment = self.attributes(TypeName(struct.line, None)).alignment or struct.alignment
        return struct

    # Statements.

    def block(self) -> syntax.Block:
        line, statements = self.token.line, []
        self.expect("{")
        with self._scope():
            while not self.accept("}"):
                statements.append(self._statement())
        return syntax.Block(line, tuple(statements))

    def _statement(self, unroll: Expression | None = None) -> Statement:
        kind, text, line, _, _ = self.token
        if text == "{":
            return self.block()
        if kind == "pragma":
            self.take()
            count = self.braces().items
            return self._statement(count[0] if count else syntax.Literal(line, tree.Constant(tree.INT32, 0)))
        if text in ("for", "while", "do"):
            with self._scope():
                return self._loop(unroll)
        if text == "if":
            return self._if()
        if self.accept("switch"):
            self.expect("(")
            return syntax.Switch(line, self.enclosed(")"), self.block())
        if text in ("case", "default"):
            label = syntax.Label(line, self.conditional() if self.take().text == "case" else None)
            self.expect(":")
            return label
        if text in ("break", "continue", "return"):
            self.take()
            jump = syntax.Jump(line, text, self.expression() if text == "return" and self.token.text != ";" else None)
            self.expect(";")
            return jump
        if self.accept(GUARDED_ASM):
            return self._assembly(line)
        if text == "[" and self.peek().text == "[":
            self.skip_brackets()
            return self._statement()
        if self.at_identifier() and self.peek().text == ":":
            self.at += 2
            place = syntax.Goto(line, text, arrives=True)
            return syntax.Block(line, (place,) if self.token.text == "}" else (place, self._statement()), scoped=False)
        if self.accept("goto"):
            goto = syntax.Goto(line, self.identifier(), arrives=False)
            self.expect(";")
            return goto
        return self._simple_statement()

    def _simple_statement(self) -> Statement:
        line = self.token.line
        if self.token.text in (";", "using", "namespace") or (self.at_type() and not self.at_construction()):
            return syntax.Block(line, tuple(self._declaration()), scoped=False)
        expression = self.expression()
        if isinstance(expression, syntax.Name) and self.token.kind == "name":
            raise Refusal(line, f"the type `{expression.text}` is not defined, here or in the portable language")
        self.expect(";")
        return expression

    def _inner(self) -> Statement:
        with self._scope():
            return self._statement()

    def _if(self) -> syntax.If:
        line, constexpr = self.take().line, self.accept("constexpr")
        self.expect("(")
        if self.at_type() and not self.at_construction():
            raise outside(line, "a declaration within a condition")
        condition, then = self.enclosed(")"), self._inner()
        return syntax.If(line, condition, then, self._inner() if self.accept("else") else None, constexpr)

    def _loop(self, unroll: Expression | None) -> Statement:
        _, keyword, line, _, _ = self.take()
        if keyword == "do":
            body = self._inner()
            self.expect("while")
            self.expect("(")
            loop = syntax.Loop(line, self.enclosed(")"), None, body, False, unroll)
            self.expect(";")
            return loop
        self.expect("(")
        if keyword == "while":
            return syntax.Loop(line, self.enclosed(")"), None, self._inner(), True, unroll)
        try:
            start = self._simple_statement()
        except Refusal:
            if self.token.text == ":":
                raise outside(line, "a `for` over a range") from None
            raise
        condition = None if self.accept(";") else self.enclosed(";")
        step = None if self.accept(")") else self.enclosed(")")
        return syntax.Block(line, (start, syntax.Loop(line, condition, step, self._inner(), True, unroll)))

    def _assembly(self, line: tree.Line) -> syntax.Assembly:
        volatile = self.accept("volatile") or self.accept("__volatile__")
        self.expect("(")
        template, section = self.string(), -1
        operands: tuple[list[tuple[str, Expression]], ...] = ([], [])
        clobbers = []
        while not self.accept(")"):
            if self.token.text in (":", "::"):
                section += len(self.take().text)
            elif section in (0, 1) and not self.accept(","):
                constraint = self.string()
                self.expect("(")
                operands[section].append((constraint, self.enclosed(")")))
            elif section not in (0, 1) and not self.accept(","):
                clobbers.append(self.string())
        self.expect(";")
        return syntax.Assembly(line, template, tuple(operands[0]), tuple(operands[1]), tuple(clobbers), volatile)
