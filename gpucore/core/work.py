"""Steps of work as graphs record them and profiles name them."""

import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from gpucore.core.lease import Lease

Step: TypeAlias = Callable[[], object]
Kind: TypeAlias = Literal["op", "kernel", "copy", "graph"]
TO_DEVICE, TO_HOST, ON_DEVICE, FILL = "host to device", "device to host", "device to device", "fill"


class Scope:
    """One call of an op, or one replay of a graph. All the work that it queues refers to the same object."""

    __slots__ = ("kind", "name")

    def __init__(self, kind: Kind, name: str) -> None:
        self.kind, self.name = kind, name


class Work(NamedTuple):
    """A step, and what a profile calls it."""

    step: Step
    kind: Kind
    name: str
    nbytes: int = 0  # that a copy moves
    scopes: tuple[Scope, ...] = ()  # outermost first
    on_host: bool = False  # it is never captured, so it may wait, allocate and use other devices


Scratch: TypeAlias = dict[Lease, weakref.ref[Any]]  # allocated while recording, each with its latest Buffer


class Recording:
    """The steps recorded so far, and the memory they use."""

    def __init__(self, scratch: Scratch | None = None) -> None:
        self.work: list[Work] = []
        self.leases: set[Lease | None] = set()
        self.scratch: Scratch = {} if scratch is None else scratch

    def idle_scratch(self, size: int) -> Lease | None:
        """Steps run in order, so a block that an earlier one has dropped can serve a later one."""
        for lease, buffer in self.scratch.items():
            if lease.block.size == size and getattr(buffer(), "lease", None) is None:
                return lease
        return None
