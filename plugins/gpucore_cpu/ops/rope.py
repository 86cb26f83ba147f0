"""What both kinds of attention do with a query or a key: an RMS norm, and rope."""

from typing import Any, NamedTuple

import attrs

from gpucore import ops
from gpucore_cpu.native import Pointer, Tile, inline, jit, simd
from gpucore_cpu.ops.common import optional
from gpucore_cpu.ops.norm import Scaling, moments


@attrs.frozen(cache_hash=True)
class Pairs:
    """Where the two numbers that turn together lie in a head."""

    size: int
    turned: int  # how many pairs rope turns
    interleaved: bool

    @classmethod
    def of(cls, size: int, rope: ops.Rope | None) -> "Pairs":
        return cls(size, len(rope.frequencies), rope.interleaved) if rope else cls(size, 0, False)

    @property
    def served(self) -> bool:
        """Pairs are taken eight at a time."""
        return self.size % 16 == 0 and self.turned % 8 == 0


class Turns(NamedTuple):
    """A Rope, or the lack of one, as tasks take it."""

    frequencies: Any
    magnitude: float

    @classmethod
    def of(cls, rope: ops.Rope | None) -> "Turns":
        return cls(rope.frequencies, float(rope.magnitude)) if rope else cls(optional(None), 1.0)


@jit
def set_angles(pairs: Pairs, turns: Turns, position: Any, angles: Pointer) -> None:
    """The cosines and sines for a position. `angles` has room for a head."""
    for at in range(0, pairs.turned, 8):
        cos, sin = simd.cos_sin(simd.load(turns.frequencies + at, 8) * position)
        simd.store(angles + 2 * at, cos * turns.magnitude)
        simd.store(angles + 2 * at + 8, sin * turns.magnitude)


@jit
def turn_head(pairs: Pairs, source: Pointer, norm: Scaling, angles: Pointer, factor: Any, target: Pointer) -> None:
    """One head with its norm, if any, and rope, times `factor`."""
    if simd.present(norm.weight):
        factor *= moments(source, pairs.size, norm)[1]
        for at in range(0, pairs.size, 16):
            simd.store(target + at, simd.load(source + at, 16) * simd.load(norm.weight + at, 16))
        source = target
    for at in range(0, pairs.turned, 8):
        _rotate(pairs, source, target, at, simd.load(angles + 2 * at, 8, 2, 8) * factor)
    for at in range(2 * pairs.turned, pairs.size, 16):
        simd.store(target + at, simd.load(source + at, 16) * factor)


@inline
def _rotate(pairs: Pairs, source: Pointer, target: Pointer, at: Any, cos_sin: Tile) -> None:
    """Eight pairs, from the one numbered `at`."""
    if pairs.interleaved:
        a, b = simd.deinterleave(simd.load(source + 2 * at, 16))
    else:
        a, b = simd.load(source + at, 8), simd.load(source + at + pairs.turned, 8)
    a, b = a * cos_sin[0] - b * cos_sin[1], a * cos_sin[1] + b * cos_sin[0]
    if pairs.interleaved:
        simd.store(target + 2 * at, simd.interleave(a, b))
    else:
        simd.store(target + at, simd.stack([a, b]), pairs.turned)
