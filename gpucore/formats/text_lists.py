"""What counts as a collection of texts, for every call that takes one."""

from collections.abc import Iterable, KeysView, Mapping, Set
from typing import Any

from gpucore.core.errors import InvalidArgument
from gpucore.formats.encoder import check_text


def check_texts(texts: object, what: str = "text") -> list[str]:
    """The strings in a collection, as a list. A single string is a list of one. `what` names an item in errors."""
    items = list_items(texts, what)
    for index, text in enumerate(items):
        if type(text) is str and text.isascii():
            continue
        if isinstance(text, Mapping):
            raise InvalidArgument(
                f'{what} {index} must be a str, not a {type(text).__name__}; pass one field of each, as row["text"]'
            )
        check_text(text, f"{what} {index}")
    return items


def list_items(texts: object, what: str = "text") -> list[Any]:
    """The items of a collection, unchecked, unless iterating over it would give something other than its texts."""
    if isinstance(texts, str):
        return [texts]
    if type(texts) is list:
        return texts.copy()
    if advice := _advice(texts):
        raise InvalidArgument(f"{what}s must be a str or a list of them, not {type(texts).__name__}; {advice}")
    if hasattr(texts, "to_pylist"):  # an Arrow array iterates over scalars of its own
        return list(texts.to_pylist())
    if not isinstance(texts, Iterable):
        raise InvalidArgument(f"{what}s must be a str or a list of them, not {type(texts).__name__}")
    return list(texts)


def _advice(texts: object) -> str | None:
    """What to pass in place of an object that iterates over column names, keys, rows or numbers."""
    if isinstance(texts, bytes | bytearray | memoryview):
        return "decode it first"
    if isinstance(texts, Mapping):
        return "pass its values(), or the one value that holds them"
    if isinstance(texts, Set) and not isinstance(texts, KeysView):
        return "it has no order for the results to follow, so pass sorted() of it"
    shape = getattr(texts, "shape", None)
    if not isinstance(shape, tuple) or len(shape) == 1:
        return None
    if hasattr(texts, "columns") or hasattr(texts, "column_names"):
        return 'pass one column, as table["text"]'
    return f"its shape is {shape}, so pass one column, or ravel() of it"
