"""How each family writes its reasoning and its tool calls, as data for templates, the parser and the grammar."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs

Spellings: TypeAlias = tuple[str, ...]  # the ways in which models write one thing; templates use the first

MARKER = re.compile(r"<[^<>=\s]+>|\[/?[A-Z_]+\]")  # such as <tool_call>, which most vocabularies hold as one token
ID, ID_LENGTH = "{id}", 9  # in a spelling, a call's id: so many letters and digits


@attrs.frozen(kw_only=True)
class Reasoning:
    """What surrounds the reasoning at the start of a reply, and the answer after it."""

    sign: str  # a template that has this in its source is of this kind
    open: str
    close: str
    blank_line: bool = False  # after `close` come up to two newlines
    answer: Spellings = ("",)
    answer_end: str = ""  # where the answer has a start of its own
    turn: str = ""  # where a reply is a series of messages, what a prompt that asks for one ends with
    in_content: bool = False  # earlier reasoning goes back to the model within its message's text


@attrs.frozen(kw_only=True)
class Notation:
    """How the arguments of a call are written. Inside them, values are much like JSON's or Python's."""

    open: str = ""
    before_key: str = ""
    after_key: str
    after_value: str = ""
    separator: str = ""
    close: str
    quote: str = ""  # a marker that takes the place of quotation marks and escapes; keys then have none
    raw_strings: bool = False  # an argument that is a string has no quotes at all

    def write(self, arguments: Mapping[str, Any]) -> str:
        """For JSON and Python, which some templates leave to their caller, and for numbers in any notation."""
        if self is JSON:
            return json.dumps(arguments, ensure_ascii=False)
        members = [
            self.before_key + key + self.after_key + _python_literal(value) + self.after_value
            for key, value in arguments.items()
        ]
        return self.open + self.separator.join(members) + self.close


JSON = Notation(open="{", before_key='"', after_key='": ', separator=", ", close="}")
PYTHON = Notation(after_key="=", separator=", ", close=")")
GEMMA = Notation(after_key=":", separator=",", close="}", quote='<|"|>')
XML = Notation(
    before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n", close="</function>", raw_strings=True
)


@attrs.frozen(kw_only=True)
class Calls:
    """A turn's calls are: `open`, a name, `after_name`, arguments, any more calls after `between`, and `close`."""

    open: Spellings  # one that starts with a marker may follow text, and any other starts the answer
    after_name: Spellings
    notation: Notation = JSON
    between: Spellings = ()  # none, where a turn has one call
    close: Spellings = ("",)
    sign: str = ""  # for templates that never write a call: what they have in a prompt with tools
    tool_defaults: Mapping[str, Any] = attrs.field(factory=dict, hash=False)  # fields that the template needs

    @property
    def has_ids(self) -> bool:
        return ID in self.after_name[0] + self.close[0]

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """The text of calls, from the name and the arguments of each."""
        written = [name + self.after_name[0] + self.notation.write(arguments) for name, arguments in calls]
        return self.open[0] + "".join(self.between[:1]).join(written) + self.close[0]


_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = Reasoning(
    sign="<|channel|>analysis",
    open="<|channel|>analysis<|message|>",
    close=_NEXT_MESSAGE,
    answer=tuple(
        f"<|channel|>{header}<|message|>"
        for header in ("final", "final <|constrain|>json", "final <|constrain|>JSON", "commentary")
    ),
    answer_end=_NEXT_MESSAGE,
    turn="<|start|>assistant",
)
REASONINGS = (
    HARMONY,  # gpt-oss
    Reasoning(sign="<|channel>thought", open="<|channel>thought", close="<channel|>"),  # Gemma 4
    Reasoning(sign="[THINK]", open="[THINK]", close="[/THINK]", in_content=True),  # Ministral
    Reasoning(  # Granite 3.3
        sign="<response></response>",
        open="<think>",
        close="</think>",
        answer=("", "<response>"),
        answer_end="</response>",
    ),
    Reasoning(sign="</think>", open="<think>", close="</think>", blank_line=True),  # Qwen3, SmolLM3, LFM2.5
)

_NAME, _ARGUMENTS = '{"name": "', ('", "arguments": ',)
_NEXT_BLOCK = "\n</tool_call>\n<tool_call>\n", "\n</tool_call><tool_call>\n"
_LAST_BLOCK = "\n</tool_call>", "\n</tool_call>\n"  # without the second, a newline would force another call
CALLS = (
    Calls(  # Qwen2, Qwen3, Granite 4, SmolLM3
        open=("<tool_call>\n" + _NAME,),
        after_name=_ARGUMENTS,
        between=tuple(f"}}{text}{_NAME}" for text in _NEXT_BLOCK),
        close=tuple("}" + text for text in _LAST_BLOCK),
        sign="<tool_call>\n" + _NAME[:-1],
    ),
    Calls(  # Qwen3.5, Qwen3-Coder
        open=("<tool_call>\n<function=",),
        after_name=(">\n",),
        notation=XML,
        between=tuple(text + "<function=" for text in _NEXT_BLOCK),
        close=_LAST_BLOCK,
    ),
    Calls(  # Llama 3
        open=(_NAME, "<|python_tag|>" + _NAME, '{"name":"', '{"type": "function", "name": "'),
        after_name=('", "parameters": ', '","parameters":'),
        between=("}; " + _NAME,),
        close=("}",),
    ),
    Calls(  # Gemma 4
        open=("<|tool_call>call:",),
        after_name=("{",),
        notation=GEMMA,
        between=("<tool_call|><|tool_call>call:",),
        close=("<tool_call|>",),
    ),
    Calls(  # gpt-oss
        open=(" to=functions.", "<|channel|>commentary to=functions."),
        after_name=tuple(
            f"{channel}{kind}<|message|>"
            for channel in ("<|channel|>commentary", "")
            for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
        ),
        tool_defaults={"description": ""},
    ),
    Calls(  # LFM2
        open=("<|tool_call_start|>[",),
        after_name=("(",),
        notation=PYTHON,
        between=(", ",),
        close=("]<|tool_call_end|>",),
        sign="List of tools: ",
    ),
    Calls(  # Granite 3
        open=("<|tool_call|>[" + _NAME, "<tool_call>[" + _NAME),
        after_name=_ARGUMENTS,
        between=("}, " + _NAME,),
        close=("}]",),
        sign="tools<|end_of_role|>",
    ),
    Calls(  # Phi-4-mini
        open=("<|tool_call|>[" + _NAME,),
        after_name=_ARGUMENTS,
        between=("}, " + _NAME,),
        close=("}]<|/tool_call|>",),
        sign="<|/tool|>",
    ),
    Calls(open=("[TOOL_CALLS]",), after_name=("[ARGS]",), between=("[TOOL_CALLS]",)),  # Ministral, Devstral
    Calls(open=("[TOOL_CALLS]",), after_name=(f"[CALL_ID]{ID}[ARGS]",), between=("[TOOL_CALLS]",)),  # Mistral Small 3.2
    Calls(  # Mistral 7B and Nemo
        open=("[TOOL_CALLS][" + _NAME, "[TOOL_CALLS] [" + _NAME),
        after_name=_ARGUMENTS,
        between=(f', "id": "{ID}"}}, {_NAME}', "}, " + _NAME),
        close=(f', "id": "{ID}"}}]', "}]"),
    ),
)


def _markers() -> list[str]:
    texts = [GEMMA.quote]
    for reasoning in REASONINGS:
        texts += [reasoning.open, reasoning.close, *reasoning.answer, reasoning.answer_end]
    for calls in CALLS:
        texts += [*calls.open, *calls.after_name, *calls.between, *calls.close]
    return sorted(set(MARKER.findall(" ".join(texts))))


MARKERS = _markers()


def _python_literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
