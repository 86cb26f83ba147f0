"""Chat templates, rendered so that only the template, never a message, can write a control token."""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from gpucore.core.errors import Error, FileFormat, InvalidArgument
from gpucore.core.locking import postponing_forks
from gpucore.formats.encoder import check_text
from gpucore.formats.extras import require
from gpucore.formats.vocabulary import Finder

Message: TypeAlias = Mapping[str, Any]

_FIRST_STAND_IN = 0x20000  # rare ideographs: printable, caseless and not blank, so no filter alters them
_STAND_INS = re.compile("[\U00020000-\U0002a6df]")
_TAG = r"</?\w+>"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
_TEXT_PARTS = "text", "input_text", "output_text"
_REASONING = "reasoning_content", "thinking", "reasoning"  # one field, as different clients name it
# Templates disagree on how a message that only calls tools says so. `transformers` gives them the first.
_NO_CONTENT: tuple[Message, ...] = {}, {"content": None}, {"content": ""}


class Prompt(NamedTuple):
    """A rendered conversation. Its control tokens are the template's own, as long as `reveal` comes after them."""

    text: str
    stand_ins: Mapping[str, str]  # for each mark

    def reveal(self, part: str) -> str:
        for mark, stand_in in self.stand_ins.items():
            part = part.replace(stand_in, mark)
        return part


class ChatTemplate:
    """A Jinja template with the settings and helpers that `transformers` gives it, in the immutable sandbox."""

    def __init__(self, source: str, controls: Finder, constants: Mapping[str, str]) -> None:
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

        tokens = controls.ids
        self._source, self._controls = source, controls
        self._taken = set(_STAND_INS.findall(source + "".join(tokens)))
        self._marks = sorted({mark[0] for token in tokens if (mark := re.search(r"[^\w\s]", token))})
        # Templates look for tags such as </think> in messages, so those stay visible.
        self._tags = {tag for tag in re.findall(_TAG, source) if not any(tag in token for token in tokens)}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Prompt:
        """The prompt, in disguise.

        Each control token has a mark, such as "<", and the marks in messages and variables are swapped for
        stand-ins. So however the template cuts and joins them, every control token in the result is its own.
        """
        if variables.get("continue_final_message") and "continue_final_message" not in self._source:
            raise InvalidArgument("this template cannot continue_final_message; add that text's ids to the prompt's")
        context = {"tools": None, "documents": None, **variables, "messages": _checked(messages)}
        texts: list[str] = []
        _map_strings(context, lambda text: texts.append(check_text(text, "a message")))
        given = "\n".join(texts)
        taken = self._taken.union(match[0] for match in _STAND_INS.finditer(given))
        free = (character for character in map(chr, itertools.count(_FIRST_STAND_IN)) if character not in taken)
        stand_ins = dict(zip(self._marks, free, strict=False))

        def hide(text: str) -> str:
            for mark, stand_in in stand_ins.items():
                text = text.replace(mark, stand_in)
            return text

        visible = {hide(tag): tag for tag in self._tags}

        def disguise(text: str) -> str:
            text = hide(text)
            for hidden, tag in visible.items():
                text = text.replace(hidden, tag)
            return text

        prompt = Prompt(self._with_calls(_map_strings(context, disguise)), stand_ins)
        return self._undisguised(prompt, context, given) if any(mark in given for mark in self._marks) else prompt

    def _undisguised(self, prompt: Prompt, context: dict[str, Any], given: str) -> Prompt:
        """Some templates act on a mark, such as by escaping "<". They get to, if no control token changes by it."""
        try:
            text = self._with_calls(_map_strings(context, str))
        except InvalidArgument:
            return prompt
        if text == prompt.reveal(prompt.text):
            return prompt
        written = self._controls.find(text)
        unchanged = written == self._controls.find(prompt.text) and set(written).isdisjoint(self._controls.find(given))
        return Prompt(text, {}) if unchanged else prompt

    def _with_calls(self, context: dict[str, Any]) -> str:
        """Give messages that only call tools the first form in which the template writes those calls."""
        messages = context["messages"]
        if all("content" in message for message in messages):
            return self._text(context)
        uncalled = [message if "content" in message else message | {"tool_calls": []} for message in messages]
        outcomes: list[str | InvalidArgument] = []
        for form in _NO_CONTENT:
            outcomes.append(outcome := self._attempt(context, messages, form))
            if isinstance(outcome, str) and outcome != self._attempt(context, uncalled, form):
                return outcome
        if isinstance(outcomes[0], str):  # the template has no use for calls
            return outcomes[0]
        raise [outcome for outcome in outcomes if not isinstance(outcome, str)][-1]

    def _attempt(self, context: dict[str, Any], messages: list[Message], form: Message) -> str | InvalidArgument:
        try:
            return self._text(context | {"messages": [{"role": each["role"], **form, **each} for each in messages]})
        except InvalidArgument as error:
            return error

    def _text(self, context: dict[str, Any]) -> str:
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


def _checked(messages: Sequence[Message]) -> list[Message]:
    """The messages without their fields of None, each with its content as one string unless it only calls tools."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgument('messages must be a list such as [{"role": "user", "content": "Hi"}]')
    checked: list[Message] = []
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or not role.isidentifier():
            raise InvalidArgument(f'message {index} must be a mapping with a "role", one word such as "user"')
        fields = {name: value for name, value in message.items() if value is not None}
        if isinstance(parts := fields.get("content"), list | tuple):
            if not all(map(_is_text, parts)):
                raise InvalidArgument(f"message {index} has a part that is not text")
            fields["content"] = "\n".join(part["text"] for part in parts)
        if "content" in fields or not fields.get("tool_calls"):
            check_text(fields.get("content"), f"the content of message {index}")
        if given := [fields[name] for name in _REASONING if name in fields]:
            fields = {"thinking": given[0], **fields, "reasoning_content": given[0]}
        checked.append(fields)
    return checked


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)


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
