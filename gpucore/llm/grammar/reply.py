"""The grammar of a whole reply: any reasoning, and then an answer or calls."""

import json

from gpucore.core.errors import InvalidArgument
from gpucore.formats.syntax import Spellings
from gpucore.llm.chat.markers import SIGIL
from gpucore.llm.chat.reply_format import ReplyFormat, Start
from gpucore.llm.chat.tools import Toolset
from gpucore.llm.grammar.arguments import arguments_grammar
from gpucore.llm.grammar.lark import ANYTHING, INDENTED, Lark, either, quoted, regex, trigger, without

_SOME_SPACE = r"/ |\n{1,2}/?"


def reply_grammar(form: ReplyFormat) -> str:
    return _Writer(form).source()


class _Writer:
    def __init__(self, form: ReplyFormat) -> None:
        self._form, self._lark, self._spell = form, Lark(form.markers), form.markers.spell
        self._reasoning, self._toolset = form.reasoning, form.toolset
        self._in_messages = bool(form.reasoning and form.reasoning.turn)
        self._frames = form.markers.spell_all(form.reasoning.answer) if form.reasoning else ("",)

    def source(self) -> str:
        lark, form, syntax = self._lark, self._form, self._reasoning
        calls = lark.rule(self._calls(self._toolset)) if self._toolset and self._toolset.tools else ""
        body = after_reasoning = lark.rule(self._body(calls))
        if not syntax or form.start is Start.IN_TEXT:
            return lark.source(body)
        if syntax.blank_line and form.regex is not None:  # the parser drops two newlines, so the answer's come after
            after_reasoning = f'("\\n\\n" {body} | "\\n"? {lark.rule(self._body(calls, newline_first=False))})'
        elif syntax.blank_line and (form.json_schema is not None or (self._toolset and self._toolset.required)):
            after_reasoning = f"{_SOME_SPACE} {body}"
        reasoned = f"{lark.through(lark.terminal(ANYTHING), self._spell(syntax.close))} {after_reasoning}"
        if form.start is Start.IN_REASONING:
            return lark.source(reasoned)
        return lark.source(f"{lark.literal(self._spell(syntax.open))} {reasoned} | {body}")

    def _body(self, calls: str, newline_first: bool = True) -> str:
        """An answer, or the rule `calls` after its opener, or both."""
        form, required = self._form, self._toolset and self._toolset.required
        frame = "" if form.start is Start.IN_TEXT else self._lark.literal(*self._frames)
        text = self._lark.terminal(quoted("")) if required else self._answer(newline_first)
        ways = [] if required else [f"{frame} {text}"]
        if calls and form.start is not Start.IN_TEXT:
            ways.append(f"{self._literal(form.openers)} {calls}")
        if calls and form.free_text and (form.start is Start.IN_TEXT or not required):
            ways.append(f"{frame} {self._text_before_calls(text)} {calls}")
        return either(ways)

    def _text_before_calls(self, text: str) -> str:
        """With the calls' opener."""
        if self._reasoning and self._in_messages:
            message = self._lark.through(text, self._spell(self._reasoning.answer_end))
            return f"{message} {self._literal(self._form.openers)}"
        return self._lark.through(text, *self._form.openers_in_text)

    def _calls(self, toolset: Toolset) -> str:
        """From the first name on."""
        lark, syntax, ways = self._lark, toolset.syntax, []
        after_name = self._literal(syntax.after_name)
        for tool in toolset.tools.values():
            try:
                ways.append(f"{quoted(tool.name)} {after_name} {arguments_grammar(lark, syntax.notation, tool)}")
            except InvalidArgument as error:
                raise InvalidArgument(f"the tool {tool.name}: {error.message}") from None
        call = lark.rule(either(ways))
        more = f"({self._literal(syntax.between)} {call})*" if toolset.several and syntax.between else ""
        return f"{call} {more} {self._literal(syntax.close)}"

    def _answer(self, newline_first: bool) -> str:
        """It cannot start as anything else does, or the parser would take it for that."""
        form = self._form
        if form.json_schema is not None:
            return f"{_SOME_SPACE} {self._lark.json(json.loads(form.json_schema), INDENTED)}"
        rules = [ANYTHING if form.regex is None else regex(form.regex)]
        if not newline_first:
            rules.append(r"~/\n(?s:.*)/")
        if form.start is not Start.IN_TEXT:
            opener = self._spell(self._reasoning.open) if self._reasoning else ""
            if others := _spelled_out((*form.openers, opener, *self._frames)):
                rules.append(rf"~(/[\s\x1c-\x1f]*/ {either(quoted(other.lstrip()) for other in others)} {ANYTHING})")
        if self._toolset and not self._toolset.tools:
            rules += map(without, _spelled_out(form.openers_in_text))
        return self._lark.terminal(" & ".join(rules))

    def _literal(self, spellings: Spellings) -> str:
        return self._lark.rule(self._lark.literal(*map(self._spell, spellings)))


def _spelled_out(spellings: Spellings) -> list[str]:
    """The triggers that ordinary tokens can make."""
    return [trigger(spelling) for spelling in spellings if spelling and not SIGIL.match(spelling)]
