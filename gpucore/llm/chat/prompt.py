"""From a conversation to a prompt, and from a prompt to the form of its reply."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import attrs

from gpucore.formats.chat import ChatTemplate
from gpucore.formats.messages import Message
from gpucore.formats.syntax import HARMONY, Calls, Reasoning
from gpucore.formats.tokenizer import Tokenizer
from gpucore.llm.chat.markers import SIGIL, Markers, leading_marker
from gpucore.llm.chat.reply_format import ReplyFormat, Start
from gpucore.llm.chat.tools import ToolChoice, Toolset, read_choice, read_tools
from gpucore.llm.options import BadOption, Keywords, Options, truth

ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh"]

_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high"}
_TAIL = 48  # tokens: enough for the end of any generation prompt, even spelled out byte by byte


@attrs.frozen(kw_only=True)
class ChatOptions:
    """The keywords of `chat` that shape its prompt."""

    tools: Iterable[Mapping[str, Any]] | None = None  # as in OpenAI's API
    tool_choice: ToolChoice | None = None  # "auto" by default
    parallel_tool_calls: bool = attrs.field(default=True, validator=truth)
    continue_final_message: bool = attrs.field(default=False, validator=truth)
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class ChatKeywords(TypedDict, total=False):
    """`ChatOptions`, as the keywords of a call."""

    tools: Iterable[Mapping[str, Any]] | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool
    continue_final_message: bool
    reasoning_effort: ReasoningEffort | None
    chat_template_kwargs: Mapping[str, Any] | None


class ChatAndOptionKeywords(ChatKeywords, Keywords, total=False):
    pass


@attrs.frozen(repr=False)
class ChatPrompt:
    """A conversation that is ready for `generate` or `generate_batch`. Made by `LLM.chat_prompt`."""

    ids: tuple[int, ...]
    _reasoning: Reasoning | None
    _toolset: Toolset | None
    _continued: str | None  # the text that the reply goes on from

    def __repr__(self) -> str:
        return f"<ChatPrompt of {len(self.ids)} tokens>"


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], options: ChatOptions, limit: int) -> ChatPrompt:
    offered = read_tools(options.tools)
    choice = read_choice(options.tool_choice, offered)
    template = tokenizer.template(tools=bool(offered))
    variables = _effort(options.reasoning_effort, template) | {"continue_final_message": options.continue_final_message}
    variables |= _checked_variables(options.chat_template_kwargs, with_tools=bool(offered))
    toolset = None
    if offered and (choice != "none" or template.tool_support.calls):
        toolset = Toolset.chosen(_call_syntax(template), offered, choice, options.parallel_tool_calls)
    if toolset and toolset.tools:  # a model that sees tools but may not call them tries to, in its text
        functions = [{**tool.function, **toolset.syntax.tool_defaults, **tool.function} for tool in offered.values()]
        variables["tools"] = [{"type": "function", "function": function} for function in functions]
    ids = tokenizer.encode_chat(messages, limit=limit, **variables)
    continued = str(messages[-1]["content"]) if variables["continue_final_message"] else None
    return ChatPrompt(tuple(ids), template.reasoning, toolset, continued)


def reply_format(
    tokenizer: Tokenizer, markers: Markers, prompt: ChatPrompt | Sequence[int], options: Options
) -> ReplyFormat | None:
    """None for a reply that is only free text."""
    form = ReplyFormat(markers=markers, json_schema=options.json_schema, regex=options.regex)
    if isinstance(prompt, ChatPrompt):
        ids, syntax, continued = prompt.ids, prompt._reasoning, prompt._continued
        form = attrs.evolve(form, toolset=prompt._toolset)
    elif form.constrained:
        ids, syntax, continued = (
            tuple(prompt),
            tokenizer.template().reasoning if tokenizer.chat_template else None,
            None,
        )
    else:
        return None
    if form.constrained and options.ignore_eos:
        raise BadOption.about(
            "ignore_eos", "ignore_eos cannot go with json_schema, regex or tools, which end the reply"
        )
    if continued is not None and not form.free_text:
        raise BadOption.about(
            "continue_final_message",
            "json_schema and regex hold for whole messages, so they cannot go with continue_final_message",
        )
    if continued is not None:
        unclosed = syntax and syntax.open in continued.rpartition(syntax.close)[2]
        form = attrs.evolve(form, reasoning=syntax, start=Start.IN_REASONING if unclosed else Start.IN_TEXT)
    elif syntax:
        form = _with_reasoning(form, syntax, tokenizer, ids)
    return form if form.constrained or form.reasoning else None


def _with_reasoning(form: ReplyFormat, syntax: Reasoning, tokenizer: Tokenizer, ids: Sequence[int]) -> ReplyFormat:
    """The end of the prompt says whether reasoning has begun, may begin, or is over."""

    def text_of(ids: Sequence[int]) -> str:
        return tokenizer.decode([token for token in ids if token < len(tokenizer)])

    tail = text_of(ids[-_TAIL:]).rstrip()
    if tail.endswith(syntax.open):
        return attrs.evolve(form, reasoning=syntax, start=Start.IN_REASONING)
    forced = not form.free_text or (form.toolset and form.toolset.required)
    if syntax.turn:
        possible = tail.endswith(syntax.turn)
    elif forced:  # with its usual first words barred, a model could fall into reasoning that it was not asked for
        known = SIGIL.match(form.markers.spell(syntax.open)) or leading_marker(syntax.open) in text_of(ids)
        possible = bool(known) and not tail.endswith(syntax.close)
    else:
        possible = True
    return attrs.evolve(form, reasoning=syntax) if possible else form


def _call_syntax(template: ChatTemplate) -> Calls:
    support = template.tool_support
    if support.calls:
        return support.calls
    cause = "writes calls in a syntax that gpucore does not know" if support.place else "has no place for tools"
    raise BadOption.about(
        "tools", f"this model's chat template {cause}; use json_schema, or set tokenizer.chat_template"
    )


def _effort(effort: ReasoningEffort | None, template: ChatTemplate) -> dict[str, Any]:
    """The variables under which templates know it."""
    if effort is None:
        return {}
    if effort not in (known := get_args(ReasoningEffort)):
        raise BadOption.about("reasoning_effort", f"reasoning_effort must be one of {', '.join(known)}, not {effort!r}")
    level = _HARMONY_EFFORTS.get(effort, effort) if template.reasoning is HARMONY else effort
    return {"reasoning_effort": level, "enable_thinking": effort != "none", "thinking": effort != "none"}


def _checked_variables(given: Mapping[str, Any] | None, with_tools: bool) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise BadOption.about(
            "chat_template_kwargs",
            "chat_template_kwargs is a mapping of variables; to change the Jinja, set tokenizer.chat_template",
        )
    if taken := given.keys() & {"self", "messages", "limit", *["tools"] * with_tools}:
        raise BadOption.about(
            "chat_template_kwargs", f"{min(taken)} is an argument of the tokenizer's, not a template variable"
        )
    return given
