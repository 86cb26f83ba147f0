"""Reading a text that is still arriving. Its readers are generators, which yield whenever they need more of it."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from gpucore.llm.chat.markers import leading_marker

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Sink: TypeAlias = Callable[[str], object]


class Scanner:
    """What comes out does not depend on how the text was divided."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False  # nothing more will come

    def peek(self, count: int = 1) -> Reading[str]:
        while len(self.unread) < count and not self.ended:
            yield
        return self.unread[:count]

    def read(self, count: int = 1) -> Reading[str]:
        text = yield from self.peek(count)
        self.unread = self.unread[count:]
        return text

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.unread = self.unread.lstrip()

    def take(self, options: Sequence[str]) -> Reading[str]:
        """Read the option that comes next, after any white space, and return it. If none does, return ""."""
        while options:
            text = self.unread.lstrip()
            for option in options:
                if text.startswith(option.lstrip()):
                    self.unread = text.removeprefix(option.lstrip())
                    return option
            if not any(option.lstrip().startswith(text) for option in options):
                break
            if self.ended:
                self._drop_cut_marker()
                break
            yield
        return ""

    def until(self, options: Sequence[str], sink: Sink | None = None) -> Reading[str]:
        """Give `sink` all that comes before the first of the options, then read and return that; "" if none comes."""
        while True:
            text = self.unread
            start, option = min(((text.find(each), each) for each in options if each in text), default=(len(text), ""))
            held = min((_begun_at(text, each) for each in options), default=len(text))
            if option and (start <= held or self.ended):
                self._give(start, sink)
                self.unread = self.unread[len(option) :]
                return option
            self._give(held, sink)
            if self.ended:
                self._drop_cut_marker()
                self._give(len(self.unread), sink)
                return ""
            yield

    def _give(self, count: int, sink: Sink | None) -> None:
        text, self.unread = self.unread[:count], self.unread[count:]
        if text and sink:
            sink(text)

    def _drop_cut_marker(self) -> None:
        """An option that was cut short is text, unless it got past its marker."""
        if leading_marker(self.unread.lstrip()):
            self.unread = ""


def _begun_at(text: str, option: str) -> int:
    """Where the text ends with the start of an option, or else its length."""
    at = text.find(option[0], max(0, len(text) - len(option) + 1))
    while at >= 0 and not option.startswith(text[at:]):
        at = text.find(option[0], at + 1)
    return len(text) if at < 0 else at
