"""Objects on which an assignment either works or raises."""

from abc import ABCMeta
from typing import TYPE_CHECKING, Any


class _SealsWhenBuilt(ABCMeta):
    if not TYPE_CHECKING:  # type checkers should see each class's own constructor

        def __call__(cls, *args: Any, **keywords: Any) -> Any:
            built = super().__call__(*args, **keywords)
            built._sealed = True
            return built


class Sealed(metaclass=_SealsWhenBuilt):
    """Once it is built, its public attributes are fixed and it takes no new ones.

    A setting that can change is a property with a setter. A method can still be replaced, since that takes effect.
    """

    _sealed = False

    if not TYPE_CHECKING:  # or they would accept any attribute

        def __setattr__(self, name: str, value: Any) -> None:
            if self._sealed and not name.startswith("_"):
                refuse_assignment(self, name)
            object.__setattr__(self, name, value)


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


def refuse_assignment(target: object, name: str) -> None:
    """Raise AttributeError, unless `name` is a method or a property with a setter."""
    member = getattr(type(target), name, None)
    if callable(member) or (isinstance(member, property) and member.fset):
        return
    kind = type(target).__name__
    if member is not None or hasattr(target, name):
        raise AttributeError(f"{kind}.{name} cannot be changed once it is made", name=name, obj=target)
    raise AttributeError(f"{kind} has no attribute {name!r}, so setting it would do nothing", name=name, obj=target)
