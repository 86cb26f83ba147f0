"""Reading part of a GGUF file's metadata so that every key in it is either understood or refused."""

import fnmatch
import reprlib
from collections.abc import Iterable
from typing import Any, TypeVar, overload

import numpy as np

from gpucore.core.errors import UnsupportedModel
from gpucore.formats.gguf import GGUF

T = TypeVar("T")


class Section:
    """The keys that start with `prefix`, named without it. Read those you know, then call `refuse_unread`."""

    def __init__(self, file: GGUF, prefix: str) -> None:
        self.file, self.prefix = file, prefix
        self.unread = {key.removeprefix(prefix) for key in file.metadata if key.startswith(prefix)}

    @overload
    def get(self, key: str, kind: type[T], default: None, /) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T = ..., /) -> T: ...
    def get(self, key: str, kind: type[T], /, *default: Any) -> T | None:
        """As `GGUF.get`."""
        self.unread.discard(key)
        return self.file.get(self.prefix + key, kind, *default)

    def is_array(self, key: str) -> bool:
        return isinstance(self.file.metadata.get(self.prefix + key), np.ndarray)

    def expect(self, key: str, *allowed: object) -> None:
        """Refuse the file if it has `key` with any other value, or with an array that holds any other."""
        self.unread.discard(key)
        value = self.file.metadata.get(self.prefix + key, [])
        if not all(item in allowed for item in (value if isinstance(value, list | np.ndarray) else [value])):
            raise self._refusal(key, f"gpucore needs it to be {allowed[0]!r}")

    def refuse_unread(self, harmless: Iterable[str] = ()) -> None:
        """`harmless` has glob patterns for the keys that cannot change a result."""
        unknown = self.unread.difference(*(fnmatch.filter(self.unread, pattern) for pattern in harmless))
        if unknown:
            raise self._refusal(min(unknown), "that may change the model's output, and gpucore does not implement it")

    def _refusal(self, key: str, reason: str) -> UnsupportedModel:
        key = self.prefix + key
        value = self.file.metadata[key]
        shown = reprlib.repr(value[:9].tolist() if isinstance(value, np.ndarray) else value)
        return UnsupportedModel(f"{key[:100]} is {shown} in {self.file.path}; {reason}")
