"""Jinja's immutable sandbox, with limits on the time that a template takes and on the size of what it builds."""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from gpucore.core.errors import FileFormat

SECONDS, CHARACTERS = 2.0, 1 << 22  # allowed besides what the input's size earns
_SECONDS_A_CHARACTER, _GROWTH = 2e-6, 16
_MAX_BITS = 4096
_WIDE_FIELD = re.compile(r"[%{][^%{}\s]{0,20}\d{7}")

_limits: ContextVar[tuple[float, int]] = ContextVar("limits", default=(float("inf"), CHARACTERS))


class Sandbox(ImmutableSandboxedEnvironment):
    """Checks the limits at each turn of a loop, call, filter and operator that can make a value grow."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **settings: Any) -> None:
        super().__init__(**settings)
        self.filters = {name: _guarded(each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"_paced": _paced, "_checked": _checked}

    def limited(self, source: str) -> Template:
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_widths(getattr(function, "__self__", None), *args, *kwargs.values())
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for sized, count in ((left, right), (right, left)):
                _allow(_size(sized) * count if isinstance(count, int) else 0)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _refuse_if(left.bit_length() * right > _MAX_BITS, "it makes too large a number")
        elif operator == "%" and isinstance(left, str):
            _refuse_if(_WIDE_FIELD.search(left), "it makes too long a text")
        return _checked(super().call_binop(context, operator, left, right))


def render(template: Template, variables: Mapping[str, Any], characters: int) -> str:
    """The text of a template from `Sandbox.limited`, for variables with so many characters in all."""
    seconds = SECONDS + _SECONDS_A_CHARACTER * characters
    outer = _limits.set((time.thread_time() + seconds, CHARACTERS + _GROWTH * characters))
    try:
        pieces, length = [], 0
        for piece in template.generate(variables):
            pieces.append(piece)
            _allow(length := length + len(piece))
        return "".join(pieces)
    finally:
        _limits.reset(outer)


class _AddChecks(NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = _through("_paced", node.iter)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("_checked", node)

    def visit_AssignBlock(self, node: nodes.AssignBlock) -> nodes.Node:
        node.filter = _through("_checked", node.filter)
        return self.generic_visit(node)


def _through(name: str, value: Any) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=1)


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if function.__name__ in ("do_center", "do_indent", "do_batch", "do_slice", "do_format", "_to_json"):
            _check_widths(*args, *kwargs.values())
        return _checked(function(*args, **kwargs))

    return guarded


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    return map(_checked, items)


def _checked(value: Any) -> Any:
    _refuse_if(time.thread_time() > _limits.get()[0], "it runs for too long, and may never end")
    _refuse_if(isinstance(value, int) and value.bit_length() > _MAX_BITS, "it makes too large a number")
    _allow(_size(value))
    return value


def _check_widths(*arguments: Any) -> None:
    """A number given to a function, such as `ljust`, may be the length of its result."""
    for argument in arguments:
        _allow(argument if isinstance(argument, int) else 0)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | list | tuple) else 0


def _allow(size: int) -> None:
    _refuse_if(size > _limits.get()[1], "it makes too long a text")


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise FileFormat(f"the chat template was stopped: {reason}; set the tokenizer's chat_template to another")
