"""Rope's table of frequencies, with the scalings that stretch a model's context."""

import math

import numpy as np

from gpucore.core.dtypes import Array


def plain(base: float, head_size: int) -> Array:
    return base ** -(np.arange(0, head_size, 2) / head_size)


def llama3(frequencies: Array, factor: float, original_context: int, low: float, high: float) -> Array:
    """Pairs that turn `high` times or more in the original context keep their speed; those under `low` are scaled."""
    turns = frequencies * original_context / (2 * math.pi)
    scaled: Array = frequencies * np.interp(turns, [low, high], [1 / factor, 1])
    return scaled


def yarn(
    base: float, head_size: int, factor: float, original_context: int, *, fast: float, slow: float, truncate: bool
) -> Array:
    """As `llama3` with `fast` and `slow` turns, but the ramp between them is even in the pairs' numbers."""
    pairs = head_size // 2

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original_context / (2 * math.pi * times)) / max(math.log(base), 1e-9)

    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    ramp = np.clip((np.arange(pairs, dtype=float) - first) / max(last - first, 1e-3), 0, 1)
    scaled: Array = plain(base, head_size) * (1 - ramp + ramp / factor)
    return scaled


def yarn_magnitude(factor: float, multiplier: float = 1) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def longrope_magnitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_context, 2)))
