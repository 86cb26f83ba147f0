"""What a user may say about a file."""

import enum

import attrs

from gpucore.core.errors import InvalidArgument, suggest

FORMATS = ("text", "csv", "tsv", "json", "jsonl")  # the binary ones are known by their first bytes


class Wanted(enum.Enum):
    """What the caller can use, which decides between columns."""

    TEXTS = enum.auto()
    VECTORS = enum.auto()
    EITHER = enum.auto()


@attrs.frozen(kw_only=True)
class ReadOptions:
    """Whatever is None is taken from the file, or asked for if the file leaves it open."""

    field: str | None = None
    format: str | None = None
    encoding: str | None = None
    header: bool | None = None

    def __attrs_post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise InvalidArgument(suggest("format", str(self.format), FORMATS))
        if self.format == "text" and (self.field is not None or self.header is not None):
            raise InvalidArgument("plain lines have no fields and no header; give one or the other")

    @property
    def describes_layout(self) -> bool:
        return (self.field, self.format, self.header) != (None, None, None)


def format_given(format: str | None, lines: bool) -> str | None:
    """`lines` is short for the format "text"."""
    if lines and format not in (None, "text"):
        raise InvalidArgument(f"a file is either plain lines or {format}; give one or the other")
    return "text" if lines else format
