"""The metadata of a GGUF file that lies under its architecture's name, such as `llama.block_count`."""

import math
from typing import TypeVar

from gpucore.core.errors import FileFormat
from gpucore.formats.gguf import GGUF
from gpucore.formats.metadata import Section

N = TypeVar("N", int, float)


class Settings(Section):
    """Numbers are positive and finite. One that is missing or zero is its default, if it has any."""

    def __init__(self, file: GGUF) -> None:
        self.architecture = file.get("general.architecture", str)
        super().__init__(file, f"{self.architecture}.")

    def count(self, key: str, default: int | None = None) -> int:
        return self._positive(key, int, default, 2**31)

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, float, default, math.inf)

    def _positive(self, key: str, kind: type[N], default: N | None, limit: float) -> N:
        if default is not None and not self.get(key, kind, None):
            return default
        if not 0 < (value := self.get(key, kind)) < limit:
            raise FileFormat(f"{self.prefix}{key} in {self.file.path} cannot be {value}")
        return value
