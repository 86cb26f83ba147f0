"""A toolchain for a language of its own."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from gpucore.core.toolchain import Toolchain

if TYPE_CHECKING:  # a warm cache needs no tree
    from gpucore.compiler.tree import Module


class Emitter(Toolchain):
    """Writes portable kernels in its own `language`, which its `compile` then takes.

    Both run only when the cache has no binary, so `version` must change whenever their output does.
    The `prelude` is portable source, read before the library.
    """

    @abstractmethod
    def emit(self, module: "Module") -> str:
        """The text of every kernel in `module`, or raise CompileFailed."""
