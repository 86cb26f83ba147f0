"""What a backend supplies so that kernel source compiles for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs

from gpucore.core.dtypes import DType
from gpucore.core.lease import Lease

Geometry: TypeAlias = tuple[int, int, int, int, int, int, int]  # grid xyz, block xyz, dynamic shared bytes


class Toolchain(ABC):
    """A compiler for one target."""

    language: str  # "cuda" or "opencl", or for an Emitter any name of its own
    target: str  # such as "sm_90"
    version: str  # of the compiler, with any option that changes its output
    prelude: str = ""  # it may define WARP, the threads that run in step, and HAS_PTX, where inline PTX works
    max_threads: int = 1024  # in a block, on any device of this target
    max_shared: int = 48 << 10  # bytes of shared memory that a kernel may declare
    compatible: tuple[str, ...] = ()  # other targets whose binaries also run here, best first
    forward: str | None = None  # a target whose binaries also run on hardware newer than this

    @abstractmethod
    def compile(self, source: str, options: tuple[str, ...]) -> bytes:
        """A binary for `source`, or raise CompileFailed with the compiler's log."""

    def mend(self, module: Any) -> Any:
        """A last rewrite of the typed tree before it becomes text, to steer round a fault of this compiler."""
        return module

    def serves(self, claim: str) -> bool:
        """Whether this target is among those that a source's `// targets:` line claims, such as "sm_80+"."""
        return claim in (self.language, self.target)


@attrs.frozen
class Parameter:
    """One parameter of a kernel, and where its bytes lie among the packed arguments."""

    name: str
    declared: str  # its type as written
    dtype: DType | None  # of the value, or of the elements pointed at; None for void
    pointer: bool
    offset: int
    size: int
    alignment: int = 1  # that a pointer's target needs
    optional: bool = False  # a pointer that may be None
    lanes: int = 1  # elements in the vector that a pointer points at


@attrs.frozen
class Entry:
    """A kernel within a binary."""

    name: str
    parameters: tuple[Parameter, ...]
    overlap: bool = False  # it may start before the kernel ahead of it ends


class Launcher(ABC):
    """A kernel loaded on a device, with the limits that the core checks for it."""

    max_threads: int  # in a block
    max_block: tuple[int, ...] = (1024, 1024, 64)
    max_grid: tuple[int, ...] = (2**31 - 1, 65535, 65535)
    max_shared: int = 0  # dynamic bytes

    @abstractmethod
    def launch(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> None:
        """Queue one run. A packed pointer is `raw_address` plus an offset; `leases` has each pointer's memory."""

    def warm(self) -> None:  # noqa: B027
        """Do now whatever the first launch would otherwise wait for."""

    def step(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> Callable[[], object]:
        """The same launch for later, as a graph records it."""
        return partial(self.launch, geometry, arguments, leases)
