"""Rope's table of frequencies, with the scalings that stretch a model's context."""

import math

import attrs
import numpy as np

from gpucore.core.errors import UnsupportedModel, suggest
from gpucore.llm.settings import Settings
from gpucore.ops import Rope

DIVISORS = "rope_freqs.weight"  # Llama 3's scaling comes worked out, as a tensor


def plain_rope(base: float, head_size: int, interleaved: bool) -> Rope:
    return Rope(base ** -(np.arange(0, head_size, 2) / head_size), interleaved)


def scaled_rope(settings: Settings, rope: Rope) -> Rope:
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    kind = settings.text("rope.scaling.type", "linear")
    if kind not in _SCALINGS:
        raise UnsupportedModel(f"{settings.file.path}: {suggest('rope scaling', kind, _SCALINGS)}")
    rope = _SCALINGS[kind](rope, factor, settings)
    divisors = settings.file.tensors.get(DIVISORS)
    with np.errstate(all="ignore"):  # a bad divisor shows as output that is not finite
        frequencies = rope.frequencies / (divisors.values() if divisors else 1)
    return Rope(frequencies, rope.interleaved, rope.magnitude * settings.number("rope.scaling.attn_factor", 1.0))


def _none(rope: Rope, factor: float, settings: Settings) -> Rope:
    return rope


def _linear(rope: Rope, factor: float, settings: Settings) -> Rope:
    return attrs.evolve(rope, frequencies=rope.frequencies / factor)


def _yarn(rope: Rope, factor: float, settings: Settings) -> Rope:
    """Pairs that turn often in the original context keep their speed, slow ones are scaled, and a ramp joins them."""
    if settings.number("rope.scaling.yarn_log_multiplier", 0):
        raise UnsupportedModel(f"{settings.file.path} scales rope by yarn_log_multiplier, which gpucore lacks")
    original = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
    pairs, base = len(rope.frequencies), settings.number("rope.freq_base", 1e4)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / max(math.log(base), 1e-9)

    fast = max(math.floor(pair_that_turns(settings.number("rope.scaling.yarn_beta_fast", 32.0))), 0)
    slow = min(math.ceil(pair_that_turns(settings.number("rope.scaling.yarn_beta_slow", 1.0))), 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs, dtype=float) - fast) / max(slow - fast, 1e-3), 0, 1)
    return Rope(rope.frequencies * (1 - ramp + ramp / factor), rope.interleaved, 1 + 0.1 * math.log(max(factor, 1)))


_SCALINGS = {"none": _none, "linear": _linear, "yarn": _yarn}
