"""What is known about a device without opening it."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

import attrs

from gpucore.core.features import Feature, feature_set
from gpucore.core.units import parse_size

Kind: TypeAlias = Literal["discrete", "integrated", "cpu"]  # best first
Level: TypeAlias = tuple[int, int]


def _level(pair: Iterable[int]) -> Level:
    major, minor = map(int, pair)
    return major, minor


@attrs.frozen(kw_only=True)
class DeviceInfo:
    """A device as its backend describes it."""

    backend: str
    index: int = 0
    name: str
    kind: Kind = attrs.field(default="cpu", validator=attrs.validators.in_(get_args(Kind)))
    level: Level = attrs.field(default=(1, 0), converter=_level)  # on the backend's own scale
    memory: int = attrs.field(converter=parse_size)  # bytes in all
    features: frozenset[Feature] = attrs.field(default=frozenset(), converter=feature_set)
    driver_version: str = ""
    runtime_version: str = ""
    units: int = 1  # multiprocessors, compute units or cores
    max_allocation: int | None = None  # where one buffer cannot take all the memory
    mock: bool = False  # simulated, so refused for real work
    address: tuple[int, ...] = ()  # how the backend finds it again, where the index is not enough
    problem: str = ""  # why it cannot be used
    fix: str = ""

    @property
    def id(self) -> str:
        """The name that `pick` takes, such as "cuda:0"."""
        return f"{self.backend}:{self.index}"

    @property
    def in_host_memory(self) -> bool:
        """Whether what it allocates comes out of the host's memory."""
        return self.kind != "discrete" and not self.mock
