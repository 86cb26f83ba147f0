"""Reads printf's format, so that each backend gets conversions that match their values."""

import re

from gpucore.compiler import tree
from gpucore.compiler.language import folding
from gpucore.compiler.language.declarations import describe
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import Expression, Line, Scalar

_CONVERSION = re.compile(r"%([-+ #0]{0,5}\d{0,3}(?:\.\d{0,3})?)(hh|h|ll|l|z|t|j|)(.?)", re.DOTALL)
_SIGNED = {1: tree.INT8, 2: tree.INT16, 4: tree.INT32, 8: tree.INT64}
_UNSIGNED = {1: tree.UINT8, 2: tree.UINT16, 4: tree.UINT32, 8: tree.UINT64}


def print_of(text: str, arguments: list[Expression | str], line: Line) -> tree.Print:
    """Strings, which can only be literals, join the plain text."""
    first, *rest = _CONVERSION.split(text)
    texts, conversions, values, pending = [first], [], [], arguments[::-1]
    for flags, length, letter, after in zip(*[iter(rest)] * 4, strict=True):
        if letter == "%":
            texts[-1] += "%" + after
            continue
        if not letter or letter not in "diuoxXcfFeEgGaAsp":
            raise outside(line, f"`%{flags}{length}{letter}` in printf")
        if not pending:
            raise Refusal(line, "printf has fewer values than its format asks for")
        value = pending.pop()
        if isinstance(value, str) != (letter == "s"):
            raise Refusal(line, "printf takes a string literal for each `%s`, and for nothing else")
        if isinstance(value, str):
            texts[-1] += f"%{flags}s" % value + after
            continue
        conversions.append("%#x" if letter == "p" else f"%{flags}{letter}")
        values.append(_converted(value, length, letter, line))
        texts.append(after)
    return tree.Print(line, tuple(texts), tuple(conversions), tuple(values))


def _converted(value: Expression, length: str, letter: str, line: Line) -> Expression:
    kind = value.type
    if letter == "p" and isinstance(kind, tree.Pointer):
        return folding.convert(value, tree.UINT64)
    if not isinstance(kind, Scalar) or kind is tree.VOID or (kind.kind == "float") != (letter in "fFeEgGaA"):
        raise Refusal(line, f"printf cannot write {describe(kind)} with `%{letter}`")
    if kind.kind == "float":
        return value
    types = _SIGNED if letter in "dic" else _UNSIGNED
    size = {"hh": 1, "h": 2}.get(length, 4 if letter == "c" else max(4, kind.size))
    return folding.convert(folding.convert(value, types[size]), types[max(4, size)])
