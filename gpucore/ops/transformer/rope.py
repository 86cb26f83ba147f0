"""Rotary position embeddings, as both attention ops take them."""

from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch
from gpucore.ops.dispatch.operands import expect


@attrs.frozen
class Rope:
    """Turns pair i of a head by `position * frequencies[i]`, and multiplies it by `magnitude`.

    With fewer frequencies than a head has pairs (partial rope), the pairs lie in the head's first
    `2 * len(frequencies)` elements, and the rest stay as they are.
    """

    frequencies: Any  # float32 [head size / 2], or fewer
    interleaved: bool = False  # pair i is elements 2i and 2i + 1, instead of element i of each half
    magnitude: float = 1.0

    def apply(self, x: Array, positions: Array) -> Array:
        """The definition, for x [tokens, heads, head size]."""
        angles = positions.astype(np.float32)[:, None, None] * self.frequencies
        cos, sin = np.cos(angles) * self.magnitude, np.sin(angles) * self.magnitude
        pairs = np.arange(len(self.frequencies))
        a, b = (2 * pairs, 2 * pairs + 1) if self.interleaved else (pairs, pairs + len(pairs))
        turned = x.copy()
        turned[..., a], turned[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
        return turned

    @classmethod
    def sample(cls, turned: int, **options: Any) -> "Rope":
        """For examples: it turns so many of a head's elements."""
        return cls((1e4 ** -np.linspace(0, 1, turned // 2)).astype(np.float32), **options)


def expect_rope(rope: Rope, head_size: int) -> None:
    if not isinstance(rope, Rope):
        raise InvalidArgument(f"rope must be a Rope(frequencies, ...) or None, not {type(rope).__name__}")
    pairs = len(expect("rope.frequencies", rope.frequencies, (None,), dtypes.float32))
    if not 0 < pairs <= head_size // 2:
        raise ShapeMismatch(f"rope.frequencies has {pairs} entries, but a head has 1 to {head_size // 2} pairs to turn")
