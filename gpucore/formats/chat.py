"""Chat templates, rendered so that only the template, never a message, can write a control token."""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from gpucore.core.errors import Error, FileFormat, InvalidArgument
from gpucore.core.locking import cached_property, postponing_forks
from gpucore.core.sealed import Sealed
from gpucore.formats.encoder import check_text
from gpucore.formats.extras import require
from gpucore.formats.messages import (
    Message,
    checked_messages,
    with_one_call_each,
    with_preamble_as_reasoning,
    with_short_ids,
)
from gpucore.formats.syntax import HARMONY, MARKER, MARKERS, REASONINGS
from gpucore.formats.tool_support import NO_CONTENT, Context, ToolSupport, forms_with_calls, in_form, offering
from gpucore.formats.vocabulary import Finder, Vocabulary

_FIRST_STAND_IN = 0x20000  # rare ideographs: printable, caseless and not blank, so no filter alters them
_STAND_INS = re.compile("[\U00020000-\U0002a6df]")
_TAG = r"</?\w+>"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
_CONTINUE_HERE = "CONTINUE_FINAL_MESSAGE_TAG "  # as `transformers` spells it, since some templates look for it


class Prompt(NamedTuple):
    """A rendered conversation. Its control tokens are the template's own, as long as `reveal` comes after them."""

    text: str
    stand_ins: Mapping[str, str]  # for each mark, and for ""

    def reveal(self, part: str) -> str:
        for mark, stand_in in self.stand_ins.items():
            part = part.replace(stand_in, mark)
        return part


class ChatTemplate(Sealed):
    """A Jinja template with the settings and helpers that `transformers` gives it, in the immutable sandbox.

    Its control tokens are the vocabulary's special ones, and its `markers`: added words, such as `<tool_call>`, that
    give a conversation its structure.
    """

    def __init__(self, source: str, vocabulary: Vocabulary, constants: Mapping[str, str]) -> None:
        jinja = require("jinja2")
        # {% generation %} only marks text for training.
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endwith" if tag[2] else "with"), source)
        with postponing_forks():  # an import, and Jinja's cache of lexers, hold locks that a fork must not copy
            from gpucore.formats import sandbox

            self._sandbox = sandbox
            settings = {"trim_blocks": True, "lstrip_blocks": True, "extensions": ["jinja2.ext.loopcontrols"]}
            environment = sandbox.Sandbox({"tojson": self._to_json}, **settings)
            environment.globals.update(constants, raise_exception=_refuse, strftime_now=self._now)
            try:
                self._template = environment.limited(source)
            except (jinja.TemplateError, RecursionError, SyntaxError) as error:
                raise FileFormat(f"the chat template is not valid Jinja: {error}") from error

        self.reasoning = next((reasoning for reasoning in REASONINGS if reasoning.sign in source), None)
        words = {*MARKERS, *MARKER.findall(source)}
        self.markers = {word: index for word, index in vocabulary.added.items() if word in words}
        tokens = vocabulary.control | self.markers
        self.controls = Finder(tokens)
        self.other_words = Finder({word: index for word, index in vocabulary.added.items() if word not in words})
        self._taken = set(_STAND_INS.findall(source + "".join(tokens)))
        self._marks = sorted({mark[0] for token in tokens if (mark := re.search(r"[^\w\s]", token))})
        # Templates look for tags such as </think> in messages, so those stay visible.
        self._tags = {tag for tag in re.findall(_TAG, source) if not any(tag in token for token in tokens)}

        # An assistant's text may hold its reasoning, which templates then cut out or keep.
        around_reasoning = self.reasoning.open + self.reasoning.close if self.reasoning else ""
        self._assistant_tags = self.markers.keys() & MARKER.findall(around_reasoning)

    @cached_property
    def tool_support(self) -> ToolSupport:
        return ToolSupport.probe(self._with_calls)

    @cached_property
    def _forms_with_calls(self) -> list[Message]:
        """Knowing these saves rendering a whole conversation again, to see whether its calls were written."""
        return forms_with_calls(self._text)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Prompt:
        """The prompt, in disguise.

        Each control token has a mark, such as "<", and the marks in messages and variables are swapped for
        stand-ins. So however the template cuts and joins them, every control token in the result is its own.
        """
        try:
            return self._render(messages, variables)
        except RecursionError:
            raise InvalidArgument("a message or a template variable is nested too deeply") from None

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Prompt:
        def checked(text: str) -> str:
            texts.append(check_text(text, "a message"))
            return texts[-1]

        texts: list[str] = []
        context = {"tools": None, "documents": None, **variables, "messages": checked_messages(messages)}
        context = _map_strings(context, checked)
        given = "\n".join(texts)
        taken = self._taken.union(match[0] for match in _STAND_INS.finditer(given))
        free = (character for character in map(chr, itertools.count(_FIRST_STAND_IN)) if character not in taken)
        stand_ins = dict(zip([*self._marks, ""], free, strict=False))
        context = self._adapted(context)
        prompt = Prompt(self._conversation(self._disguised(context, stand_ins)), stand_ins)
        return self._undisguised(prompt, context, given) if any(mark in given for mark in self._marks) else prompt

    def _adapted(self, context: Context) -> Context:
        """With the tools and the earlier calls as this template wants them."""
        messages = context["messages"]
        if any("tool_calls" in message for message in messages):
            support = self.tool_support
            if support.writes_calls and not support.writes_several:
                messages = with_one_call_each(messages)
            if support.calls and support.calls.has_ids:
                messages = map(with_short_ids, messages)
            if self.reasoning is HARMONY:
                messages = map(with_preamble_as_reasoning, messages)
            context = context | {"messages": list(messages)}
        if context["tools"] and isinstance(context["tools"], list) and (place := self.tool_support.place):
            return offering(context, place)
        return context

    def _disguised(self, context: Context, stand_ins: Mapping[str, str]) -> Context:
        def hide(text: str) -> str:
            for mark in self._marks:
                text = text.replace(mark, stand_ins[mark])
            return text

        def show(text: str, tags: Mapping[str, str]) -> str:
            for hidden, tag in tags.items():
                text = text.replace(hidden, tag)
            return text

        def unlike_a_tag(text: str) -> str:
            """Some templates make a tag of each key in a tool's schema."""
            return text + stand_ins[""] if self.controls.ids.keys() & {f"<{text}>", f"</{text}>"} else text

        tags, assistant_tags = ({hide(tag): tag for tag in each} for each in (self._tags, self._assistant_tags))
        disguised: Context = _map_strings(context, lambda text: show(hide(text), tags))
        disguised["tools"] = _map_strings(disguised["tools"], unlike_a_tag)
        for message in disguised["messages"]:
            if message["role"] == "assistant" and "content" in message:
                message["content"] = show(message["content"], assistant_tags)
        return disguised

    def _undisguised(self, prompt: Prompt, context: Context, given: str) -> Prompt:
        """Some templates act on a mark, such as by escaping "<". They get to, if no control token changes by it."""
        try:
            text = self._conversation(context)
        except InvalidArgument:
            return prompt
        if text == prompt.reveal(prompt.text):
            return prompt
        written = self.controls.find(text)
        unchanged = written == self.controls.find(prompt.text) and set(written).isdisjoint(self.controls.find(given))
        return Prompt(text, {}) if unchanged else prompt

    def _conversation(self, context: Context) -> str:
        *earlier, last = messages = list(map(self._spelled_out, context["messages"]))
        if not context.get("continue_final_message"):
            return self._with_calls(context | {"messages": messages})
        if last["role"] != "assistant" or "tool_calls" in context["messages"][-1]:
            raise InvalidArgument("continue_final_message needs a last message from the assistant, with no tool calls")
        tagged = [*earlier, {**last, "content": last["content"] + _CONTINUE_HERE}]
        text = self._with_calls(context | {"messages": tagged, "add_generation_prompt": False})
        start, found, rest = text.rpartition(_CONTINUE_HERE.rstrip())
        if not found:
            raise InvalidArgument("this template cannot continue_final_message, since it leaves that message out")
        return start if rest.startswith(" ") else start.rstrip()  # as the template trims the message

    def _spelled_out(self, message: Message) -> Message:
        """Some templates expect a message's reasoning or its calls within its text."""
        if (syntax := self.reasoning) and syntax.in_content and (reasoning := message.get("reasoning_content")):
            message = {**message, "content": syntax.open + reasoning + syntax.close + message.get("content", "")}
        if "tool_calls" in message and (calls := self.tool_support.calls) and not self.tool_support.writes_calls:
            functions = [call["function"] for call in message["tool_calls"]]
            written = calls.write((function["name"], function["arguments"]) for function in functions)
            message = {**message, "content": message.get("content", "") + written}
        return message

    def _with_calls(self, context: Context) -> str:
        """Give messages that only call tools the first form in which the template writes those calls."""
        messages = context["messages"]
        if all("content" in message for message in messages):
            return self._text(context)
        uncalled = [message if "content" in message else message | {"tool_calls": []} for message in messages]
        outcomes: list[str | InvalidArgument] = []
        for form in NO_CONTENT:
            outcomes.append(outcome := self._attempt(context, form))
            if isinstance(outcome, str) and (
                form in self._forms_with_calls or outcome != self._attempt(context | {"messages": uncalled}, form)
            ):
                return outcome
        if isinstance(outcomes[0], str):  # the template has no use for calls
            return outcomes[0]
        raise [outcome for outcome in outcomes if not isinstance(outcome, str)][-1]

    def _attempt(self, context: Context, form: Message) -> str | InvalidArgument:
        try:
            return self._text(in_form(context, form))
        except InvalidArgument as error:
            return error

    def _text(self, context: Context) -> str:
        try:
            return self._sandbox.render(self._template, context)
        except FileFormat:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            reason = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise InvalidArgument(f"the chat template failed on these messages: {reason[:1000]}") from error

    def _to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        """Unlike Jinja's own filter, this leaves HTML alone."""
        text = self._sandbox.to_json(value, indent, ensure_ascii=False, separators=separators, sort_keys=sort_keys)
        # Stand-ins are not escaped, since the marks that they hide would not be.
        return re.sub("[^\0-~\U00020000-\U0002a6df]+", _escaped, text) if ensure_ascii else text

    def _now(self, layout: str) -> str:
        self._sandbox.allow(1024 * len(layout))  # a field can state its width
        return datetime.datetime.now().strftime(layout)


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of JSON-like data with every string changed. Other objects could smuggle text past that."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, int | float | None):
        return value
    raise InvalidArgument(f"messages and template variables hold only JSON values, not {type(value).__name__}")


def _escaped(match: re.Match[str]) -> str:
    return json.dumps(match[0])[1:-1]


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgument(str(reason))
