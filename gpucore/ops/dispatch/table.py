"""Every op by name, as plugins receive it in `gpucore_register_ops`."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpucore import registry
from gpucore.core.errors import InvalidArgument, PluginError, suggest
from gpucore.core.locking import postponing_forks
from gpucore.core.sealed import Sealed
from gpucore.registry.picking import on_change

if TYPE_CHECKING:
    from gpucore.ops.dispatch.op import Op

plans: dict[Any, Any] = {}  # the implementation chosen for each kind of call to an op
on_change.append(plans.clear)


class OpTable(Mapping[str, "Op"], Sealed):
    """Every op by name. A plugin gets it in `gpucore_register_ops`, and adds implementations to its ops."""

    def __init__(self) -> None:
        self._ops: dict[str, Op] = {}
        self._modules: dict[tuple[str, str], list[str]] = {}

    def provide(self, module: str, backend: str, *ops: str) -> None:
        """Import `module`, which registers implementations, when one of `ops` is first used on `backend`."""
        for name in ops:
            self._modules.setdefault((name, backend), []).append(module)
        plans.clear()

    def gather(self, name: str, backend: str) -> None:
        """See that every implementation of an op for a backend is registered."""
        registry.register_ops(self)
        for module in self._modules.get((name, backend), ()):
            try:
                with postponing_forks():
                    import_module(module)
            except Exception as error:
                raise PluginError(f"{module}, which provides {name} on {backend}, does not import: {error}") from error

    def is_built_in(self, module: str) -> bool:
        """Whether the implementations in `module` come with gpucore or with a backend."""
        return module.startswith("gpucore.") or any(module in modules for modules in self._modules.values())

    def add(self, op: "Op") -> None:
        """A module that runs again, as in a notebook, replaces its own op. No other may."""
        if (old := self._ops.get(op.name)) and old.definition.__module__ != op.definition.__module__:
            raise InvalidArgument(f"{old.definition.__module__} already defines an op named {op.name!r}")
        self._ops[op.name] = op

    def __getitem__(self, name: str) -> "Op":
        if name not in self._ops:
            raise KeyError(suggest("op", name, self._ops))
        return self._ops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._ops))

    def __len__(self) -> int:
        return len(self._ops)


table = OpTable()
