"""Objects that take no assignment, and yet are as quick to make and to read as any."""

from typing import TYPE_CHECKING, NoReturn


class Fixed:
    """For the hot path, where `Sealed` would put a Python call on each store, and properties one on each load.

    The slots belong to a plain class of fields, and the public class derives from that and from this. A factory fills
    in an object of the first, and then changes its `__class__` to the second.
    """

    __slots__ = ()

    if not TYPE_CHECKING:  # or they would accept any attribute

        def __setattr__(self, name: str, value: object) -> NoReturn:
            kind = type(self).__name__
            if hasattr(type(self), name):
                raise AttributeError(f"{kind}.{name} cannot be changed once it is made", name=name, obj=self)
            raise AttributeError(f"{kind} has no attribute {name!r}, so setting it would do nothing", name=name)

        def __delattr__(self, name: str) -> NoReturn:
            self.__setattr__(name, None)
