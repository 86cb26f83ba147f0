"""How large a template's values are, and how large one step could make them, worked out before it runs.

Sizes are in characters, and an item of a collection counts as `ITEM` more.
"""

import re
import string
from collections.abc import Callable, Mapping, Sized
from typing import Any

ITEM = 16
UNBOUNDED = 1 << 62

_PERCENT_WIDTHS = re.compile(r"[%)][-#0 +]*([\d*]*)\.?([\d*]*)")
# Filters and methods whose result is about as large as their subject, at most, and is not made item by item.
_PLAIN = frozenset({
    "capitalize", "count", "d", "default", "endswith", "find", "first", "index", "last", "length", "lower",
    "removeprefix", "removesuffix", "rfind", "safe", "startswith", "string", "tojson", "upper",
})  # fmt: skip
_WIDENING = frozenset({"batch", "center", "ljust", "rjust", "slice", "to_bytes", "zfill"})

Measure = Callable[[Any], int]


def most_made(name: str, subject: Any, arguments: list[Any], size: Measure) -> int:
    """A bound on the result of a filter or method, or 0 if checking it afterwards is soon enough.

    Whatever is not known here may still make an item of each character of a text.
    """
    if name in _PLAIN:
        return 0
    if name in _WIDENING:
        itemwise = name in ("batch", "slice")
        return (_length(subject) + _largest_number(arguments)) * (ITEM if itemwise else 1)
    if rule := _RULES.get(name):
        return rule(subject, arguments, size)
    return ITEM * len(subject) if isinstance(subject, str | bytes) else 0


def _percent_format(layout: Any, arguments: list[Any], size: Measure) -> int:
    text = layout.decode("latin-1") if isinstance(layout, bytes) else str(layout)
    widths = (width for field in _PERCENT_WIDTHS.finditer(text) for width in field.groups())
    return text.count("%") * (ITEM + size(arguments)) + sum(UNBOUNDED if "*" in w else _number(w) for w in widths)


def _brace_format(layout: Any, arguments: list[Any], size: Measure) -> int:
    total, longest = 0, max(map(size, arguments), default=0)
    for _, field, spec, _ in string.Formatter().parse(layout):
        if spec and "{" in spec:  # a width that comes from the arguments
            return UNBOUNDED
        total += 0 if field is None else ITEM + longest + sum(map(_number, re.findall(r"\d+", spec or "")))
    return total


def _replace(subject: Any, arguments: list[Any], size: Measure) -> int:
    if isinstance(subject, str) and len(arguments) > 1 and isinstance(arguments[0], str):
        return subject.count(arguments[0]) * size(arguments[1])
    return (ITEM + size(subject)) * size(arguments)


def _sort(items: Any, arguments: list[Any], size: Measure) -> int:
    """It copies each item for each attribute in "a,b"."""
    keys = 1 + sum(argument.count(",") for argument in arguments if isinstance(argument, str))
    return max(size(items), ITEM * _length(items)) * keys


def _join(items: Any, separators: list[Any], size: Measure) -> int:
    return _length(items) * (ITEM + size(separators[0] if len(separators) == 1 else separators))


def _indent(text: Any, arguments: list[Any], size: Measure) -> int:
    lines = 1 + sum(map(str(text).count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
    return lines * (ITEM + _largest_number(arguments) + size(arguments))


def _strip(text: Any, arguments: list[Any], size: Measure) -> int:
    return size(text) * size(arguments) // 4096  # for its time: it looks for each character among the others


def _each_character(text: Any, arguments: list[Any], size: Measure) -> int:
    """Each may become any of the arguments."""
    return size(text) * (ITEM + size(arguments))


def _length(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _largest_number(arguments: list[Any]) -> int:
    return max((abs(argument) for argument in arguments if isinstance(argument, int)), default=0)


def _number(digits: str) -> int:
    return int(digits or 0) if len(digits) < 19 else UNBOUNDED


_RULES: Mapping[str, Callable[[Any, list[Any], Measure], int]] = {
    "%": _percent_format,
    "format": _brace_format,
    "format_map": _brace_format,
    "replace": _replace,
    "join": _join,
    "groupby": _join,  # it copies its default for each item
    "sort": _sort,
    "indent": _indent,
    "expandtabs": lambda text, arguments, size: size(text) * (1 + _largest_number(arguments)),
    "round": lambda number, arguments, size: 4096 * _largest_number(arguments),  # it works out a power of ten
    "pprint": lambda value, arguments, size: size(value) ** 2 // (4 * ITEM),  # a key's length indents each item
    **dict.fromkeys(["strip", "lstrip", "rstrip", "trim"], _strip),
    **dict.fromkeys(["translate", "urlize", "wordwrap"], _each_character),
}
