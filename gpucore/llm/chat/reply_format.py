"""The form of one reply: what its parser expects, and what its grammar allows."""

import enum

import attrs

from gpucore.formats.syntax import Reasoning, Spellings
from gpucore.llm.chat.markers import Markers, leading_marker
from gpucore.llm.chat.tools import Toolset


class Start(enum.Enum):
    """Where the prompt leaves off."""

    BEFORE = enum.auto()  # before any reasoning
    IN_REASONING = enum.auto()
    IN_TEXT = enum.auto()


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """A reply is reasoning, text and calls, in that order. Each may be missing."""

    markers: Markers
    start: Start = Start.BEFORE
    reasoning: Reasoning | None = None
    toolset: Toolset | None = None
    json_schema: str | None = None
    regex: str | None = None

    @property
    def free_text(self) -> bool:
        return self.json_schema is None and self.regex is None

    @property
    def constrained(self) -> bool:
        return self.toolset is not None or not self.free_text

    @property
    def openers(self) -> Spellings:
        """What starts a call, with sigils. Bare JSON could not be told from an answer that is JSON too."""
        if not self.toolset:
            return ()
        openers = self.markers.spell_all(self.toolset.syntax.open)
        if self.json_schema is None or self.toolset.required:
            return openers
        return tuple(opener for opener in openers if not opener.startswith("{"))

    @property
    def openers_in_text(self) -> Spellings:
        """Those that may come after some text."""
        return tuple(filter(leading_marker, self.openers)) if self.free_text else ()
