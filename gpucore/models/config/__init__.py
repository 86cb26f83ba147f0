"""A model's settings, whichever format holds them. Each is read, known to be harmless, or refused by name."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeVar

from gpucore.core.errors import FileFormat
from gpucore.ops import Rope

T = TypeVar("T")
N = TypeVar("N", int, float)


class Ropes(NamedTuple):
    full: Rope  # for the layers that see the whole context
    sliding: Rope  # for those with a window


class Config(ABC):
    """Keys are GGUF's, less the architecture's name: `block_count` is `llama.block_count`, or `num_hidden_layers`."""

    name: str  # of the architecture
    origin: str  # the file, for messages
    is_gguf: bool  # llama.cpp's converter changes some families' tensors
    context: int = 0  # the one that the user asked for, if any

    def count(self, key: str, default: int | None = None, *, limit: int = 2**31) -> int:
        """A positive whole number. One that is missing or zero is its default, if it has any."""
        return self._positive(key, int, default, limit)

    def number(self, key: str, default: float | None = None) -> float:
        """As `count`, for any finite number."""
        return self._positive(key, float, default, math.inf)

    def _positive(self, key: str, kind: type[N], default: N | None, limit: float) -> N:
        if default is not None and not self.get(key, kind, kind(0)):
            return default
        if not 0 < (value := self.get(key, kind)) < limit:
            raise FileFormat(
                f"{self.spelled(key)} in {self.origin} cannot be {value}: it must be positive and less than {limit:,}"
            )
        return value

    def counts(self, key: str, default: int | None = None) -> list[int]:
        """As `count`, for each layer. Where they differ, a layer that lacks the thing has 0."""
        if (values := self.per_layer(key, int)) is None:
            return [self.count(key, default)] * self.count("block_count")
        if min(values) < 0 or not 0 < max(values) < 2**31:
            raise FileFormat(f"{self.spelled(key)} in {self.origin} cannot range from {min(values)} to {max(values)}")
        return values

    def per_layer(self, key: str, kind: type[T]) -> list[T] | None:
        """A list with a `kind` for each layer, or None if the key is missing or holds a single value."""
        if (values := self._list(key)) is None:
            return None
        if len(values) != (layers := self.count("block_count")):
            raise FileFormat(f"{self.origin} has {layers} layers, but {len(values)} entries in {self.spelled(key)}")
        if wrong := [value for value in values if type(value) is not kind and not (kind is bool and value in (0, 1))]:
            raise FileFormat(f"{self.spelled(key)} in {self.origin} must hold {kind.__name__}, but has {wrong[0]!r}")
        return values

    def usable_context(self) -> int:
        """Longrope has one table for the original context and one for any longer, which must be asked for."""
        longest, original = self.count("context_length"), self._longrope_context()
        return min(original, longest) if original and self.context <= original else longest

    def has_tensor(self, name: str) -> bool:
        """Only in GGUF, where some choices have no key."""
        return False

    @abstractmethod
    def _longrope_context(self) -> int:
        """The original context of a model with longrope, or else 0."""

    @abstractmethod
    def _list(self, key: str) -> list[Any] | None:
        """The value, if it is a list."""

    @abstractmethod
    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value, checked to be a `kind`. With no `default`, a missing key raises."""

    @abstractmethod
    def expect(self, key: str, value: object) -> None:
        """Refuse the model if it has any other value for `key`."""

    @abstractmethod
    def spelled(self, key: str) -> str:
        """What the file calls it."""

    @abstractmethod
    def vocabulary(self) -> int:
        """The number of token ids."""

    @abstractmethod
    def suppressed(self) -> list[Any]:
        """The ids that the model is never to generate."""

    @abstractmethod
    def recurrent(self, layer_type: str) -> list[bool]:
        """For each layer of a hybrid, whether it has in place of attention what transformers calls `layer_type`."""

    @abstractmethod
    def windows(self, layers: int, global_every: int | None) -> tuple[int, ...]:
        """Each layer's sliding window, or 0 for none.

        Where the file does not say which layers have it, all do but each `global_every`th. With 0 all do, and with
        None there is no telling.
        """

    @abstractmethod
    def ropes(
        self, head_size: int, *, interleaved: bool = False, sliding_base: float = 0, partial: bool = False
    ) -> Ropes:
        """With a `sliding_base`, layers with a window have a rope of their own, which is by default not scaled.

        With `partial`, the file may say that only the start of each head turns.
        """

    def turned(self, size: int, head_size: int) -> int:
        """How many of a head's elements rope turns, checked."""
        if size % 2 or not 0 < size <= head_size:
            raise FileFormat(f"{self.origin} cannot have a rope that turns {size} of a head's {head_size} elements")
        return size


def periodic(layers: int, global_every: int) -> list[bool]:
    """For each layer, whether it has the window."""
    return [not global_every or (layer + 1) % global_every != 0 for layer in range(layers)]
