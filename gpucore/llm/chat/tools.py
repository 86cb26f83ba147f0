"""The tools that a chat offers to the model, and which of them it may call."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias

import attrs

from gpucore.core.errors import InvalidArgument, suggest
from gpucore.formats.syntax import Calls
from gpucore.llm.options import BadOption, blaming
from gpucore.llm.schemas import close_object, narrowed, read_schema, refuse_unenforceable

ToolChoice: TypeAlias = Literal["none", "auto", "required"] | str | Mapping[str, Any]

_NAME = re.compile(r"[\w.:/-]+")  # nothing that ends a name in any family's syntax
_MODES = "none", "auto", "required"
_OTHERS_PARAMETERS = {"input_schema", "inputSchema", "args_schema", "schema", "properties"}  # as other APIs name them


@attrs.frozen
class Tool:
    name: str
    function: dict[str, Any]  # as the template gets it
    parameters: dict[str, Any]  # as the grammar enforces them
    lenient: bool  # keywords that cannot be enforced are passed over

    @classmethod
    def of(cls, given: object) -> Self:
        """From OpenAI's form, or from the function alone."""
        function = given.get("function", given) if isinstance(given, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
            raise InvalidArgument('a tool is like {"type": "function", "function": {"name": ..., "parameters": ...}}')
        if not _NAME.fullmatch(name):
            raise InvalidArgument(f"a tool's name has only letters, digits and _ . : / -, unlike {name!r}")
        function = {key: value for key, value in function.items() if value is not None and key != "type"}
        lenient = function.pop("strict", None) is False
        try:
            if "parameters" not in function and (misnamed := function.keys() & _OTHERS_PARAMETERS):
                raise InvalidArgument(f'give its {min(misnamed)} as "parameters"')
            function["parameters"] = read_schema(function.get("parameters") or {"type": "object", "properties": {}})
            if function["parameters"].get("type", "object") != "object":
                raise InvalidArgument('its parameters must have the type "object"')
            if not lenient:
                refuse_unenforceable(function["parameters"])
        except InvalidArgument as error:
            raise InvalidArgument(f"the tool {name}: {error.message}") from None
        parameters = narrowed(function["parameters"]) | {"type": "object"}
        close_object(parameters)  # a function that lists none takes none
        return cls(name, function, parameters, lenient)


@attrs.frozen(kw_only=True)
class Toolset:
    """What one reply may call."""

    syntax: Calls
    tools: Mapping[str, Tool]  # by name; empty if it may call none
    required: bool
    several: bool

    @classmethod
    def chosen(cls, syntax: Calls, tools: Mapping[str, Tool], choice: str | Tool, parallel: bool) -> Self:
        if isinstance(choice, Tool):
            return cls(syntax=syntax, tools={choice.name: choice}, required=True, several=False)
        return cls(
            syntax=syntax, tools={} if choice == "none" else tools, required=choice == "required", several=parallel
        )


def read_tools(given: Iterable[Mapping[str, Any]] | None) -> dict[str, Tool]:
    """By name."""
    tools: dict[str, Tool] = {}
    with blaming("tools"):
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable | None):
            raise InvalidArgument(f"tools must be a list, not {type(given).__name__}")
        for tool in map(Tool.of, given or ()):
            if tools.setdefault(tool.name, tool) is not tool:
                raise InvalidArgument(f"two tools are named {tool.name}")
    return tools


def read_choice(given: ToolChoice | None, tools: Mapping[str, Tool]) -> str | Tool:
    """One of the modes, or the tool that is named."""
    if given is None or given in _MODES:
        if given == "required" and not tools:
            raise BadOption.about("tool_choice", 'tool_choice is "required", but there are no tools')
        return str(given or "auto")
    function = given.get("function", given) if isinstance(given, Mapping) else {"name": given}
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        raise BadOption.about("tool_choice", f'tool_choice is "none", "auto", "required" or a name, not {given!r}')
    if name not in tools:
        raise BadOption.about("tool_choice", suggest("tool_choice", name, [*tools, *_MODES]))
    return tools[name]
