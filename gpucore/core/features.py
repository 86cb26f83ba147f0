"""Things a device can do. The set is open: a plugin adds its own under its name, such as "cuda.wgmma"."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

from gpucore.core.errors import InvalidArgument, suggest


class Feature(str):
    """A capability, by its lower-case name. `Feature("BF16")`, `Feature.BF16` and "bf16" are all equal."""

    __slots__ = ()

    KERNELS: ClassVar["Feature"]  # compiles kernel source
    HOST_VIEW: ClassVar["Feature"]  # its memory can be seen as NumPy arrays
    STREAMS: ClassVar["Feature"]  # work on different streams can overlap
    GRAPHS: ClassVar["Feature"]  # a recording replays as one driver call
    DLPACK: ClassVar["Feature"]  # shares memory with other libraries
    FP16: ClassVar["Feature"]  # arithmetic; storing fp16 and bf16 needs no feature
    BF16: ClassVar["Feature"]
    FP64: ClassVar["Feature"]
    TENSOR_CORES: ClassVar["Feature"]
    ASYNC_COPY: ClassVar["Feature"]  # from global to shared memory, within a kernel
    DYNAMIC_PARALLELISM: ClassVar["Feature"]
    UNIFIED_MEMORY: ClassVar["Feature"]
    GREEN_CONTEXTS: ClassVar["Feature"]
    MIG: ClassVar["Feature"]

    def __new__(cls, name: str) -> Self:
        if not isinstance(name, str):
            raise InvalidArgument(f"a feature is a Feature or its name, not {name!r}")
        name = name.strip().lower()
        if "." not in name and name not in _STANDARD:
            raise InvalidArgument(f'{suggest("feature", name, _STANDARD)}; a plugin\'s own reads "backend.name"')
        return super().__new__(cls, name)


def feature_set(features: Iterable[str] | str) -> frozenset[Feature]:
    """Features from one name or several."""
    if isinstance(features, Mapping):  # its keys alone would count
        raise InvalidArgument(f"features are given as a set or a list of names, not as the mapping {features!r}")
    return frozenset(
        map(Feature, features if isinstance(features, Iterable) and not isinstance(features, str) else [features])
    )


_STANDARD = [name.lower() for name in Feature.__annotations__]
for _name in _STANDARD:
    setattr(Feature, _name.upper(), Feature(_name))
