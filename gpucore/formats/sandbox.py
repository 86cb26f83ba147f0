"""Jinja's immutable sandbox, with limits on a template's time, on the size of each value, and on their total.

Every value that a template makes is checked, so each step starts from values within the limit. The few steps that
could multiply those are also checked beforehand, by `growth`.
"""

import functools
import json
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MethodType
from typing import Any

import psutil
from jinja2 import Template, nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from gpucore.core.errors import FileFormat
from gpucore.formats.growth import ITEM, most_made

SECONDS, CHARACTERS = 2.0, 1 << 22  # allowed besides what the input's size earns
_MAX_SOURCE, _MAX_NODES = 1 << 18, 30_000  # characters and syntax nodes: over any real template, but quick to compile
_SECONDS_A_CHARACTER, _GROWTH = 2e-6, 16  # what each character of input earns: seconds, and characters
_BYTES_A_CHARACTER = 16  # of the size limit, for all values together: four of the largest, in the widest encoding
_MAX_BITS = 4096  # of a whole number, which keeps any one operation on it quick
_COUNTING = "join", "sort", "groupby"  # filters whose bound needs the number of items
_LOOPING = "select", "reject", "selectattr", "rejectattr", "sum"  # and those that may work long with nothing to show


class _Budget:
    """The limits of one rendering."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._given: dict[int, int] = {}  # the sizes of the input's collections, by their ids
        given = self._note(variables)
        self.limit, seconds = CHARACTERS + _GROWTH * given, SECONDS + _SECONDS_A_CHARACTER * given
        self._wall_deadline, self._deadline = time.monotonic() + seconds, time.thread_time() + seconds
        self._made = self._made_when_seen = 0
        self._least_resident: int | None = None

    def size(self, value: Any) -> int:
        """About the length of the value as text. A collection over the limit is refused as soon as that is clear."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            _refuse_if(value.bit_length() > _MAX_BITS, "it makes too large a number")
            return value.bit_length() // 3
        if known := self._given.get(id(value)):
            return known
        if isinstance(value, MethodType):  # its text includes its owner's
            return self.size(value.__self__)
        if isinstance(value, Macro):
            return len(value.name or "")
        if isinstance(value, range):
            return ITEM * len(value)
        total = 0
        if isinstance(value, Collection):
            for item in _items(value):
                self.allow(total := total + ITEM + self.size(item))
        return total

    def allow(self, size: int) -> None:
        _refuse_if(size > self.limit, "it makes too long a text")

    def spend(self, size: int) -> None:
        """Count a value that has just been made."""
        self.allow(size)
        if time.monotonic() > self._wall_deadline:  # the cheaper clock, and never the slower
            _refuse_if(time.thread_time() > self._deadline, "it runs for too long, and may never end")
        self._made += ITEM + size
        if self._made - self._made_when_seen > CHARACTERS // 4:
            self._check_memory()

    def _check_memory(self) -> None:
        """Most of what is made is soon dropped, and other threads allocate too, so both counts must be over."""
        resident, allowed = psutil.Process().memory_info().rss, _BYTES_A_CHARACTER * self.limit
        self._least_resident, self._made_when_seen = min(self._least_resident or resident, resident), self._made
        _refuse_if(min(resident - self._least_resident, 4 * self._made) > allowed, "it takes too much memory")

    def _note(self, value: Any) -> int:
        if not isinstance(value, Mapping | list):
            return len(value) if isinstance(value, str) else 0
        self._given[id(value)] = size = sum(ITEM + self._note(item) for item in _items(value))
        return size


_budget: ContextVar[_Budget] = ContextVar("budget")  # unset while compiling, so nothing is worked out ahead then


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can grow after it was put in a list, so its contents must add nothing to the list's


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "-", "*", "**", "%"])

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **settings: Any) -> None:
        super().__init__(optimized=False, **settings)
        # Jinja's `format` filter, and these tests, are Python's % operator.
        filters = {**self.filters, **filters}
        self.filters = {name: _guarded("%" if name == "format" else name, each) for name, each in filters.items()}
        self.filters |= {"_paced": _paced, "_checked": _checked, "_concatenated": _concatenated}
        tests: dict[str, Any] = self.tests
        tests |= {name: _guarded("%", tests[name]) for name in ("odd", "even", "divisibleby")}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja ends each macro and block with this."""
        return joined(pieces)

    def limited(self, source: str) -> Template:
        _refuse_if(len(source) > _MAX_SOURCE, f"it has over {_MAX_SOURCE:,} characters")
        tree = self.parse(source)
        _refuse_if(sum(1 for _ in tree.find_all(nodes.Node)) > _MAX_NODES, "it has too many expressions")
        return self.from_string(_AddChecks().visit(tree).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget, method = _budget.get(), getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        keywords = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes) and method.__name__ == "join":
            args = tuple(map(_listed, args))
            budget.allow(most_made("join", args[0] if args else (), [subject], budget.size))
        elif isinstance(subject, str | bytes | int):
            budget.allow(most_made(method.__name__, subject, [*args, *keywords], budget.size))
        budget.spend(budget.size([*args, *keywords]))  # a macro can get them as one list
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, Collection) and isinstance(count, int):
                    budget.allow(budget.size(items) * count)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _refuse_if(left.bit_length() * right > _MAX_BITS, "it makes too large a number")
        elif operator == "%" and isinstance(left, str | bytes):
            budget.allow(most_made("%", left, [right], budget.size))
        return _checked(self.binop_table[operator](left, right))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    """The text of a template from `Sandbox.limited`, for variables that are JSON values."""
    outer = _budget.set(_Budget(variables))
    try:
        return joined(template.generate(variables))
    finally:
        _budget.reset(outer)


def joined(pieces: Iterable[str]) -> str:
    """The pieces as one text, refused before it is made if that would be too long."""
    budget, kept, length = _budget.get(), [], 0
    for piece in pieces:
        kept.append(piece)
        budget.allow(length := length + len(piece))
    budget.spend(length)
    return "".join(kept)


def allow(size: int) -> None:
    """For a helper of the template, before it makes a text that may be this long."""
    _budget.get().allow(size)


def to_json(value: Any, indent: int | str | None, **layout: Any) -> str:
    if indent is None and layout.get("separators") is None:
        return json.dumps(value, **layout)
    allow(1000 * (len(indent) if isinstance(indent, str) else indent or 0))  # no value is nested deeper
    return joined(json.JSONEncoder(indent=indent, **layout).iterencode(value))


class _AddChecks(NodeTransformer):
    """Sends through a check whatever Jinja would make without asking the environment."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("_paced", node.iter)
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args:
                node.dyn_args = _through("_paced", node.dyn_args)
            case nodes.Output():
                node.nodes = [_through("_checked", child) for child in node.nodes]
            case nodes.Concat():
                return _through("_concatenated", nodes.List(node.nodes, lineno=node.lineno))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _through("_checked", node)
        return node


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno or 1)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets its context before its subject

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        budget, (subject, *rest) = _budget.get(), args[first:]
        if name in _COUNTING:
            subject = _listed(subject)
        keywords = [kwargs[key] for key in sorted(kwargs, reverse=True)]  # so `old` comes before `new`
        budget.allow(most_made(name, subject, rest + keywords, budget.size))
        if name in _LOOPING and subject:
            subject = _paced(subject)
        return _checked(function(*args[:first], subject, *rest, **kwargs))

    return guarded


def _checked(value: Any) -> Any:
    budget = _budget.get()
    if type(value) is str:
        budget.spend(len(value))
    elif isinstance(value, Iterator) and not isinstance(value, LoopContext):
        return _paced(value)
    else:
        budget.spend(budget.size(value))
    return value


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    """The items, which together must be within the limit, since they may all be kept."""
    budget, total = _budget.get(), 0
    for item in items:
        budget.spend(size := budget.size(item))
        budget.allow(total := total + ITEM + size)
        yield item


def _concatenated(values: list[Any]) -> str:
    _checked(values)
    return joined(map(str, values))


def _listed(items: Any) -> Any:
    return list(_paced(items)) if isinstance(items, Iterator) else items


def _items(collection: Collection[Any]) -> Iterable[Any]:
    return (*collection, *collection.values()) if isinstance(collection, Mapping) else collection


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise FileFormat(f"the chat template was stopped: {reason}; set the tokenizer's chat_template to another")
