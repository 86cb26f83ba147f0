"""What a backend supplies so that kernel source compiles for it."""

from abc import ABC, abstractmethod
from typing import Literal, TypeAlias

Language: TypeAlias = Literal["cuda", "opencl"]


class Toolchain(ABC):
    """A compiler for one target."""

    language: Language
    target: str  # such as "sm_90"
    version: str  # of the compiler, with any option that changes its output
    prelude: str = ""  # source put before the common header
    warp_width: int = 1
    compatible: tuple[str, ...] = ()  # other targets whose binaries also run here, best first

    @abstractmethod
    def compile(self, source: str, options: tuple[str, ...]) -> bytes:
        """A binary for `source`, or raise CompileFailed with the compiler's log."""
