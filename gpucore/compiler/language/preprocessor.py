"""C's preprocessor, over tokens."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs

from gpucore.compiler.language import folding, syntax
from gpucore.compiler.language.expression_parser import ExpressionParser
from gpucore.compiler.language.parser import GUARDED_ASM
from gpucore.compiler.language.tokens import Refusal, Token, lines_of, outside, spell
from gpucore.compiler.tree import BOOL, INT64, UINT64, Constant, Line

MAX_TOKENS = 1_000_000  # that macros may make; a few lines can ask for more than memory holds
_ASM = ("asm", "__asm", "__asm__")
_GUARDS = ("HAS_PTX", "HAS_OPENCL_C")


class Macro(NamedTuple):
    parameters: tuple[str, ...] | None  # None without brackets
    body: list[Token]
    variadic: bool = False  # the last parameter takes all that is left


@attrs.define
class _Group:
    """An open #if."""

    line: Line
    active: bool
    taken: bool  # one of its branches has been active, or none may be
    guards: bool  # a condition names a macro that says which assembly the device takes


class Preprocessor:
    """`read_header` gives the text of an `#include`, or None for one that holds nothing of use to a kernel."""

    def __init__(
        self,
        macros: dict[str, Macro] | None = None,
        read_header: Callable[[str], str | None] = lambda _: None,
        trusted: bool = False,
    ) -> None:
        self.macros = dict(macros or {})
        self._given = self.macros if trusted else set(self.macros)  # users cannot define a guard for themselves
        self._read_header = read_header
        self._included: set[str] = set()
        self._groups: list[_Group] = []
        self._budget = MAX_TOKENS

    def run(self, lines: Iterable[list[Token]]) -> list[Token]:
        output: list[Token] = []
        pending: list[Token] = []  # a macro's arguments may span lines
        depth = len(self._groups)
        for tokens in lines:
            if tokens[0].text != "#":
                if self._active:
                    pending += tokens
            elif len(tokens) > 1:
                output += self._flush(pending)
                pending = []
                output += self._directive(tokens[1].text, tokens[2:], tokens[0].line)
        if len(self._groups) > depth:
            raise Refusal(self._groups[-1].line, "this #if has no #endif")
        return output + self._flush(pending)

    @property
    def _active(self) -> bool:
        return not self._groups or self._groups[-1].active

    def _flush(self, tokens: list[Token]) -> list[Token]:
        tokens = self._expand(tokens)
        if any(group.guards for group in self._groups):
            return [token._replace(text=GUARDED_ASM) if token.text in _ASM else token for token in tokens]
        return tokens

    # Directives.

    def _directive(self, name: str, rest: list[Token], line: Line) -> list[Token]:
        if name in ("if", "ifdef", "ifndef", "elif", "else", "endif"):
            self._branch(name, rest, line)
        elif not self._active or name == "warning":
            pass
        elif name == "define":
            self._define(rest, line)
        elif name == "undef" and rest:
            self.macros.pop(rest[0].text, None)
        elif name == "pragma":
            return self._pragma(rest, line)
        elif name == "include":
            header = spell(rest)[1:-1]
            if header not in self._included and (text := self._read_header(header)) is not None:
                self._included.add(header)
                return self.run(lines_of(text, header))
        elif name == "error":
            raise Refusal(line, f"#error {spell(rest)}")
        else:
            raise outside(line, f"`#{name}`")
        return []

    def _branch(self, name: str, rest: list[Token], line: Line) -> None:
        if name.startswith("if"):
            self._groups.append(_Group(line, False, not self._active, False))
        elif not self._groups:
            raise Refusal(line, f"#{name} has no #if")
        group = self._groups[-1]
        if name == "endif":
            self._groups.pop()
            return
        group.guards |= any(token.text in _GUARDS and token.text in self._given for token in rest)
        if group.taken or name == "else":
            group.active = not group.taken
        elif name in ("ifdef", "ifndef"):
            group.active = (spell(rest[:1]) in self.macros) == (name == "ifdef")
        else:
            group.active = self._holds(rest, line)
        group.taken |= group.active

    def _holds(self, condition: list[Token], line: Line) -> bool:
        tokens, rest = [], iter(condition)
        for token in rest:
            if token.text == "defined":
                if (name := next(rest, token)).text == "(":
                    name, _ = next(rest, token), next(rest, token)
                token = Token("number", str(int(name.text in self.macros)), line)
            tokens.append(token)
        tokens = [*map(_as_long, self._expand(tokens))]
        parser = ExpressionParser([*tokens, Token("end", "the end of the line", line)])
        expression = parser.expression()
        parser.expect("the end of the line")
        return bool(_evaluate(expression).value)

    def _define(self, tokens: list[Token], line: Line) -> None:
        if not tokens or tokens[0].kind != "name":
            raise Refusal(line, "#define needs a name")
        name, *body = tokens
        if not body or body[0].text != "(" or body[0].spaced:
            self.macros[name.text] = Macro(None, body)
            return
        texts = [token.text for token in body]
        if ")" not in texts:
            raise Refusal(line, f"the parameters of {name.text} have no `)`")
        end = texts.index(")")
        parameters = "".join(texts[1:end]).split(",") if end > 1 else []
        if variadic := texts[end - 1] == "...":
            parameters[-1] = parameters[-1].removesuffix("...") or "__VA_ARGS__"
        self.macros[name.text] = Macro(tuple(parameters), body[end + 1 :], variadic)

    def _pragma(self, tokens: list[Token], line: Line) -> list[Token]:
        """Only `unroll` reaches the parser, as a token with its count in brackets after it."""
        name = tokens[0].text if tokens else ""
        if name == "pack":
            raise outside(line, "`#pragma pack`")
        if name != "unroll":
            return []
        count = self._expand(tokens[1:])
        return [Token("pragma", "#pragma unroll", line), Token("symbol", "(", line), *count, Token("symbol", ")", line)]

    # Macros.

    def _expand(self, tokens: list[Token]) -> list[Token]:
        output, stack, macros = [], tokens[::-1], self.macros
        while stack:
            token = stack.pop()
            name = token.text
            if (macro := macros.get(name)) is None or name in token.hidden:
                if name in ("__LINE__", "__FILE__", "_Pragma"):
                    output += self._special(token, stack)
                else:
                    output.append(token)
                continue
            if macro.parameters is None:
                made, hidden = self._substitute(macro, {}, token), token.hidden | {name}
            elif stack and stack[-1].text == "(":
                arguments, closing = self._arguments(token, macro, stack)
                made, hidden = self._substitute(macro, arguments, token), token.hidden & closing.hidden | {name}
            else:
                output.append(token)
                continue
            self._spend((len(made) + 1) * (1 + len(hidden) // 16), token)
            for index in reversed(range(len(made))):
                kind, text, _, spaced, earlier = made[index]
                spaced = spaced if index else token.spaced
                stack.append(Token(kind, text, token.line, spaced, earlier | hidden if earlier else hidden))
        return output

    def _spend(self, count: int, token: Token) -> None:
        self._budget -= count
        if self._budget < 0:
            raise Refusal(token.line, f"the macros, at {token.text}, make more than {MAX_TOKENS:,} tokens")

    def _special(self, token: Token, stack: list[Token]) -> list[Token]:
        if token.text == "__LINE__":
            return [Token("number", str(token.line.number), token.line, token.spaced)]
        if token.text == "__FILE__":
            return [Token("string", f'"{token.line.file}"', token.line, token.spaced)]
        arguments, _ = self._arguments(token, Macro(("text",), []), stack)
        words = next(lines_of(spell(self._expand(arguments["text"]))[1:-1]), [])
        return self._pragma([word._replace(line=token.line) for word in words], token.line)

    def _arguments(self, name: Token, macro: Macro, stack: list[Token]) -> tuple[dict[str, list[Token]], Token]:
        """Take them off `stack`, and give them by parameter, with the closing bracket."""
        parameters, depth = macro.parameters or (), 0
        arguments: list[list[Token]] = [[]]
        del stack[-1:]
        while True:
            if not stack:
                raise Refusal(name.line, f"the arguments of {name.text} have no `)`")
            token = stack.pop()
            depth += (token.text == "(") - (token.text == ")")
            if depth < 0:
                break
            if token.text == "," and not depth and not (macro.variadic and len(arguments) == len(parameters)):
                arguments.append([])
            else:
                arguments[-1].append(token)
        self._spend(sum(map(len, arguments)), name)
        if macro.variadic and len(arguments) == len(parameters) - 1:
            arguments.append([])
        if len(arguments) != len(parameters) and (parameters or arguments != [[]]):
            raise Refusal(name.line, f"{name.text} takes {len(parameters)} arguments, not {len(arguments)}")
        return dict(zip(parameters, arguments, strict=False)), token

    def _substitute(self, macro: Macro, arguments: dict[str, list[Token]], name: Token) -> list[Token]:
        made: list[Token] = []
        expanded: dict[str, list[Token]] = {}
        texts = ["", *(token.text for token in macro.body), ""]
        joinable = False  # the piece before gave a token
        for token, before, after in zip(macro.body, texts, texts[2:], strict=False):
            if token.text == "##" or (token.text == "#" and after in arguments):
                continue
            if (piece := arguments.get(token.text)) is None:
                piece = [token]
            elif before == "#":
                quoted = spell(piece).replace("\\", "\\\\").replace('"', '\\"')
                self._spend(len(quoted), name)
                piece = [Token("string", f'"{quoted}"', name.line)]
            elif "##" not in (before, after):
                if token.text not in expanded:
                    expanded[token.text] = self._expand(piece)
                piece = expanded[token.text]
            self._spend(len(piece) // 8, name)
            if before != "##" or not joinable:
                made += [piece[0]._replace(spaced=token.spaced), *piece[1:]] if piece else []
                joinable = bool(piece)
            elif macro.variadic and made[-1].text == ",":  # `, ##__VA_ARGS__` drops its comma if there are none
                made[-1:] = [made[-1], *piece] if piece else []
                joinable = bool(piece)
            elif piece:
                self._spend(len(joined := made[-1].text + piece[0].text) // 8, name)
                made[-1:] = [*next(lines_of(joined), made[-1:]), *piece[1:]]
        return made


def _as_long(token: Token) -> Token:
    """In a condition every number has 64 bits, and a name that is no macro is 0."""
    if token.kind == "name":
        return Token("number", "1" if token.text == "true" else "0", token.line)
    return token._replace(text=f"{token.text}l") if token.kind == "number" and "l" not in token.text.lower() else token


def _evaluate(node: syntax.Expression) -> Constant:
    """The value of an #if's condition, where every integer has 64 bits."""
    result = None
    match node:
        case syntax.Literal(value=Constant(type=kind) as value) if isinstance(value.value, int):
            result = folding.convert(value, UINT64 if kind is UINT64 else INT64)
        case syntax.Prefix(_, "+", operand):
            result = _evaluate(operand)
        case syntax.Prefix(_, "!", operand):
            result = Constant(BOOL, not _evaluate(operand).value)
        case syntax.Prefix(_, "-" | "~" as operator, operand):
            result = folding.unary(operator, _evaluate(operand))
        case syntax.Infix(_, "&&", left, right):
            result = Constant(BOOL, bool(_evaluate(left).value and _evaluate(right).value))
        case syntax.Infix(_, "||", left, right):
            result = Constant(BOOL, bool(_evaluate(left).value or _evaluate(right).value))
        case syntax.Infix(_, operator, left, right) if operator != ",":
            first, second = _evaluate(left), _evaluate(right)
            kind = UINT64 if UINT64 in (first.type, second.type) else INT64
            result = folding.binary(operator, folding.convert(first, kind), folding.convert(second, kind))
        case syntax.Conditional(_, condition, then, otherwise):
            result = _evaluate(then if _evaluate(condition).value else otherwise)
    if not isinstance(result, Constant):
        raise Refusal(node.line, "the condition of this #if is not an integer constant")
    return Constant(INT64, int(result.value)) if result.type is BOOL else result
