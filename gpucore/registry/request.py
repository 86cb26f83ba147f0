"""What a caller asks for: which backends, and what a device must offer."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Self, TypeAlias

import attrs

from gpucore.core.errors import DeviceNotFound, InvalidArgument, suggest
from gpucore.core.features import Feature, feature_set
from gpucore.core.info import DeviceInfo, Level
from gpucore.core.units import format_size, parse_size

VARIABLE = "GPUCORE_BACKEND"
MinLevel: TypeAlias = Level | Mapping[str, Level] | None

_TERM = re.compile(r"(-?)\s*([^\s:]+)\s*(?::\s*([0-9]{1,9}))?")


@attrs.frozen
class Term:
    """One backend, or one of its devices."""

    backend: str
    index: int | None = None

    def covers(self, info: DeviceInfo) -> bool:
        return self.backend == info.backend and self.index in (None, info.index)

    def __str__(self) -> str:
        return self.backend if self.index is None else f"{self.backend}:{self.index}"


@attrs.frozen
class Request:
    origin: str  # how the choice was written, for messages
    named: tuple[Term, ...]  # in order of preference; none means any
    left_out: tuple[Term, ...]
    features: frozenset[Feature]
    levels: Mapping[str, Level]
    memory: int

    @classmethod
    def parse(
        cls,
        known: Collection[str],
        choice: str | None,
        require: Iterable[str] | str | None,
        min_level: MinLevel,
        min_memory: int | str | None,
    ) -> Self:
        if not isinstance(choice, str | None):
            raise InvalidArgument(f'a device is named by text such as "cuda:0", not by {choice!r}')
        origin = repr(choice)
        if choice is None or _is_unset(choice):
            choice = os.environ.get(VARIABLE, "")
            origin = f"{VARIABLE}={choice!r}"
        named, left_out = ((), ()) if _is_unset(choice) else _parse_terms(choice, origin, known)
        features = feature_set(() if require is None else require)
        memory = parse_size(0 if min_memory is None else min_memory)
        return cls(origin, named, left_out, features, _parse_levels(min_level, named, known), memory)

    def considers(self, backend: str) -> bool:
        return Term(backend) not in self.left_out and (not self.named or backend in {t.backend for t in self.named})

    def preference(self, info: DeviceInfo) -> int | None:
        """The place of `info` among the names, or None if it was not asked for."""
        if any(term.covers(info) for term in self.left_out):
            return None
        return next((place for place, term in enumerate(self.named) if term.covers(info)), None) if self.named else 0

    def shortfall(self, info: DeviceInfo) -> str:
        """Every requirement that `info` misses, in words."""
        missed = []
        if lacking := self.features - info.features:
            missed.append(f"lacks {', '.join(sorted(lacking))}")
        if info.level < (level := self.levels.get(info.backend, (0, 0))):
            missed.append("has level {}.{}, below {}.{}".format(*info.level, *level))
        if info.memory < self.memory:
            missed.append(f"has {format_size(info.memory)} of memory, below {format_size(self.memory)}")
        return "; ".join(missed)


def _is_unset(choice: str) -> bool:
    return choice.strip().lower() in ("", "auto")


def _parse_terms(choice: str, origin: str, known: Collection[str]) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
    named: list[Term] = []
    left_out: list[Term] = []
    for word in [*filter(None, map(str.strip, choice.lower().split(",")))] or [""]:
        if not (match := _TERM.fullmatch(word)):
            raise InvalidArgument(f'{origin} names no device; write "cuda", "cuda:1", "cuda,cpu" or "-opencl"')
        minus, name, index = match.groups()
        if name not in known:
            raise DeviceNotFound(f"{origin}: {suggest('backend', name, known)}")
        (left_out if minus else named).append(Term(name, int(index) if index else None))
    return tuple(named), tuple(left_out)


def _parse_levels(min_level: MinLevel, named: tuple[Term, ...], known: Collection[str]) -> dict[str, Level]:
    if min_level is None:
        return {}
    if not isinstance(min_level, Mapping):
        if len({term.backend for term in named}) != 1:
            raise InvalidArgument(
                'each backend has its own scale of levels, so name one backend or write min_level={"cuda": (8, 0)}'
            )
        min_level = {named[0].backend: min_level}
    levels = {}
    for name, level in min_level.items():
        if (backend := str(name).strip().lower()) not in known:
            raise InvalidArgument(f"min_level: {suggest('backend', backend, known)}")
        match level:
            case (int(major), int(minor)):
                levels[backend] = (major, minor)
            case _:
                raise InvalidArgument(f"a level is a pair of whole numbers such as (8, 0), not {level!r}")
    return levels
