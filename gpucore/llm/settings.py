"""The metadata of a GGUF file that lies under its architecture's name, such as `llama.block_count`."""

import math
from typing import TypeVar

from gpucore.core.errors import FileFormat
from gpucore.formats.gguf import GGUF

N = TypeVar("N", int, float)


class Settings:
    """Numbers are positive and finite. One that is missing or zero is its default, if it has any."""

    def __init__(self, file: GGUF) -> None:
        self.file = file
        self.architecture = file.get("general.architecture", str)

    def count(self, key: str, default: int | None = None) -> int:
        return self._positive(key, int, default, 2**31)

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, float, default, math.inf)

    def text(self, key: str, default: str) -> str:
        return self.file.get(f"{self.architecture}.{key}", str, default)

    def _positive(self, key: str, kind: type[N], default: N | None, limit: float) -> N:
        key = f"{self.architecture}.{key}"
        if default is not None and not self.file.get(key, kind, None):
            return default
        if not 0 < (value := self.file.get(key, kind)) < limit:
            raise FileFormat(f"{key} in {self.file.path} cannot be {value}")
        return value
