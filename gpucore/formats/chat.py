"""Chat templates, rendered so that only the template, never a message, can write a control token."""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from gpucore.core.errors import Error, FileFormat, InvalidArgument
from gpucore.formats.encoder import check_text
from gpucore.formats.files import require

Message: TypeAlias = Mapping[str, Any]

_FIRST_STAND_IN = 0x20000  # rare ideographs: printable, caseless and not blank, so no filter alters them
_STAND_INS = re.compile("[\U00020000-\U0002a6df]")
_TAG = r"</?\w+>"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")


class ChatTemplate:
    """A Jinja template with the settings and helpers that `transformers` gives it, in the immutable sandbox."""

    def __init__(self, source: str, control_tokens: Iterable[str], constants: Mapping[str, str]) -> None:
        jinja = require("jinja2")
        from gpucore.formats import sandbox

        self._render = sandbox.render
        environment = sandbox.Sandbox(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(constants, raise_exception=_refuse, strftime_now=_now)
        # {% generation %} only marks text for training.
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        try:
            self._template = environment.limited(source)
        except (jinja.TemplateError, RecursionError, SyntaxError) as error:
            raise FileFormat(f"the chat template is not valid Jinja: {error}") from error

        controls = set(control_tokens)
        self._own_text = source + "".join(controls)
        self._marks = sorted({mark[0] for token in controls if (mark := re.search(r"[^\w\s]", token))})
        # Templates look for tags such as </think> in messages, so those stay visible.
        self._tags = {tag for tag in re.findall(_TAG, source) if not any(tag in token for token in controls)}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> tuple[str, dict[int, str]]:
        """The prompt in disguise, and the `str.translate` table that removes the disguise.

        Each control token has a mark, such as "<", and the marks in messages and variables are swapped for
        stand-ins. So however the template cuts and joins them, every control token in the result is its own.
        """
        context = {**variables, "messages": _checked(messages)}
        texts = [self._own_text]
        _map_strings(context, lambda text: texts.append(check_text(text, "a message")))
        taken = set(_STAND_INS.findall("".join(texts)))
        free = (character for character in map(chr, itertools.count(_FIRST_STAND_IN)) if character not in taken)
        stand_ins = dict(zip(self._marks, free, strict=False))
        table = str.maketrans(stand_ins)

        def disguise(text: str) -> str:
            return "".join(
                part if part in self._tags else part.translate(table) for part in re.split(f"({_TAG})", text)
            )

        try:
            prompt = self._render(self._template, _map_strings(context, disguise), sum(len(t) + 16 for t in texts))
        except FileFormat:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            reason = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise InvalidArgument(f"the chat template failed on these messages: {reason}") from error
        return prompt, {ord(stand_in): mark for mark, stand_in in stand_ins.items()}


def _checked(messages: Sequence[Message]) -> list[Message]:
    """The messages, each with its content as one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgument('messages must be a list such as [{"role": "user", "content": "Hi"}]')
    checked: list[Message] = []
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or not role.isidentifier():
            raise InvalidArgument(f'message {index} must be a mapping with a "role", one word such as "user"')
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        elif isinstance(content, list):
            if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
                raise InvalidArgument(f"message {index} has a part that is not text")
            content = "".join(part["text"] for part in content)
        checked.append({**message, "content": check_text(content, f"the content of message {index}")})
    return checked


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


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this leaves HTML alone. It never escapes to ASCII, which would hide stand-ins."""
    return json.dumps(value, ensure_ascii=False, **layout)


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgument(reason)


def _now(layout: str) -> str:
    return datetime.datetime.now().strftime(layout)
