"""Objects that take no assignment, and yet are as quick to make and to read as any."""

from typing import TYPE_CHECKING

from gpucore.core.sealed import refuse_assignment


class Fixed:
    """For the hot path, where `Sealed` would put a Python call on each store, and properties one on each load.

    The slots belong to a plain class of fields, and the public class derives from that and from this. A factory fills
    in an object of the first, and then changes its `__class__` to the second.
    """

    __slots__ = ()

    if not TYPE_CHECKING:  # or they would accept any attribute

        def __setattr__(self, name: str, value: object) -> None:
            refuse_assignment(self, name)
            object.__setattr__(self, name, value)  # a method, which cannot be replaced where there is no __dict__

        def __delattr__(self, name: str) -> None:
            refuse_assignment(self, name)
            object.__delattr__(self, name)
