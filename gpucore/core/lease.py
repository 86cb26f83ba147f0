"""A block of a driver's memory, and the right to use it."""

import weakref
from typing import Any, TypeAlias

Handle: TypeAlias = Any  # whatever `raw_allocate` returns


class Block:
    """One allocation from the driver."""

    __slots__ = ("address", "exported", "handle", "name", "nbytes", "on_drop", "on_large_drop", "size", "time")
    name: str
    nbytes: int
    on_drop: "weakref.ref[Lease]"  # tells the pool that the lease has ended
    on_large_drop: "weakref.ref[Lease] | None"  # and has it reclaim the block at once

    def __init__(self, handle: Handle, address: int, size: int) -> None:
        self.handle, self.address, self.size, self.time = handle, address, size, 0.0
        self.exported = False  # streams that we cannot see may use it, so it is never reused


class Lease:
    """The right to use a block. Buffers, graphs and other libraries' arrays each hold it."""

    __slots__ = ("__weakref__", "block")
    block: Block

    def overlaps(self, offset: int, nbytes: int, other: "Lease", other_offset: int, other_nbytes: int) -> bool:
        """Whether two ranges share a byte. Memory from another library can be under two leases."""
        if other is not self and not (self.block.exported and other.block.exported):
            return False
        start, other_start = self.block.address + offset, other.block.address + other_offset
        return max(start, other_start) < min(start + nbytes, other_start + other_nbytes)


def foreign_lease(handle: Handle, address: int, nbytes: int) -> Lease:
    """On memory that no pool owns."""
    lease = Lease()
    lease.block = Block(handle, address, nbytes)
    return lease
