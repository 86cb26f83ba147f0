"""The lexer: text to lines of tokens, and what literals mean."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpucore.compiler.tree import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, Line, Scalar


class Refusal(Exception):
    """Source that is wrong, or outside the portable language."""

    def __init__(self, line: Line, reason: str) -> None:
        super().__init__(f"{line}: {reason}")
        self.line, self.reason = line, reason


def outside(line: Line, what: str, advice: str = "") -> Refusal:
    return Refusal(line, f"{what} is outside the portable language" + (f"; {advice}" if advice else ""))


class Token(NamedTuple):
    kind: str  # name, number, string, character, symbol, unclosed, pragma or end
    text: str
    line: Line
    spaced: bool = False  # white space comes before it
    hidden: frozenset[str] = frozenset()  # the macros that it came out of, which must not expand again


_TOKEN = re.compile(
    r"""(?P<space>(?:[^\S\n]+|//[^\n]*|/\*.*?(?:\*/|\Z))*+)
    (?:(?P<name>[^\W\d]\w*)
    |(?P<number>\.?\d(?:[eEpP][-+]|'\w|[\w.])*+)
    |(?P<newline>\n|\Z)
    |(?P<string>"(?:\\.|[^"\\\n])*+")
    |(?P<character>'(?:\\.|[^'\\\n])++')
    |(?P<unclosed>["'][^\n]*)
    |(?P<symbol>\.\.\.|<<=|>>=|->|\+\+|--|<<|>>|&&|\|\||::|\#\#|[-+*/%&|^<>=!]=|.))""",
    re.VERBOSE | re.DOTALL,
)
_CONTINUED = re.compile(r"^(?:[^\n]*\\\n)+[^\n]*", re.MULTILINE)
_INTEGER = re.compile(r"(0x[0-9a-f]+|0b[01]+|0[0-7]*|[1-9][0-9]{0,20})(u?l{0,2}|l{1,2}u)")
_FLOAT = re.compile(
    r"((?:\d+\.\d*|\.\d+|\d+(?=e))(?:e[-+]?\d+)?|0x(?:[0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)p[-+]?\d+)([fl]?)"
)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{1,2})|([0-7]{1,3})|(.))")
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "a": "\a", "b": "\b", "f": "\f", "v": "\v"}


def lines_of(text: str, file: str = "source") -> Iterator[list[Token]]:
    """The tokens of each logical line that has any. `#line` is obeyed here, even within a false `#if`."""
    text = _CONTINUED.sub(lambda found: found[0].replace("\\\n", "") + "\n" * found[0].count("\n"), text)
    line, tokens = Line(file, 1), list[Token]()
    for found in _TOKEN.finditer(text):
        kind, space = found.lastgroup, found["space"]
        assert kind
        if "\n" in space:
            line = Line(line.file, line.number + space.count("\n"))
        if kind != "newline":
            tokens.append(Token(kind, found[kind], line, bool(space) or not tokens))
            continue
        line = Line(line.file, line.number + 1)
        if len(tokens) > 2 and (tokens[0].text, tokens[1].text) == ("#", "line") and _is_count(tokens[2].text):
            line = Line(tokens[3].text[1:-1] if len(tokens) > 3 else line.file, int(tokens[2].text))
        elif tokens:
            yield tokens
        tokens = []


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def spell(tokens: list[Token]) -> str:
    return "".join(" " * token.spaced + token.text for token in tokens).strip()


def number_of(token: Token) -> tuple[Scalar, int | float]:
    """The type that C gives a literal, and its value before any rounding."""
    text = token.text.lower().replace("'", "")
    if found := _INTEGER.fullmatch(text):
        digits, suffix = found.groups()
        value = int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
        may_be_unsigned = "u" in suffix or digits[0] == "0"
        if "l" not in suffix:
            if "u" not in suffix and value < 2**31:
                return INT32, value
            if may_be_unsigned and value < 2**32:
                return UINT32, value
        if value < 2**64:
            return INT64 if "u" not in suffix and value < 2**63 else UINT64, value
    elif found := _FLOAT.fullmatch(text):
        try:
            real = float.fromhex(found[1]) if text.startswith("0x") else float(found[1])
        except OverflowError:
            real = float("inf")
        return FLOAT32 if found[2] == "f" else FLOAT64, real
    raise Refusal(token.line, f"`{token.text[:40]}` is not a number that any type holds")


def text_of(token: Token) -> str:
    """What a string or character literal holds."""

    def unescape(found: re.Match[str]) -> str:
        hexadecimal, octal, letter = found.groups()
        return _CONTROLS.get(letter, letter) if letter else chr(int(hexadecimal, 16) if hexadecimal else int(octal, 8))

    return _ESCAPE.sub(unescape, token.text[1:-1])
