"""Rope's table of frequencies, with the scalings that stretch a model's context."""

import math

import attrs
import numpy as np

from gpucore.core.errors import UnsupportedModel, suggest
from gpucore.llm.settings import Settings
from gpucore.ops import Rope

DIVISORS = "rope_freqs.weight"  # Llama 3's scaling comes worked out, as a tensor


def base_of(settings: Settings) -> float:
    return settings.number("rope.freq_base", settings.number("rope.global.freq_base", 1e4))  # the second is Ollama's


def plain_rope(base: float, head_size: int, interleaved: bool) -> Rope:
    return Rope(base ** -(np.arange(0, head_size, 2) / head_size), interleaved)


def scaled_rope(settings: Settings, rope: Rope) -> Rope:
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    kind = settings.get("rope.scaling.type", str, "linear")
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
    settings.expect("rope.scaling.yarn_log_multiplier", 0)
    settings.expect("rope.scaling.yarn_ext_factor", 1, -1)  # -1 stands for the default
    original = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
    pairs, base = len(rope.frequencies), base_of(settings)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / max(math.log(base), 1e-9)

    fast = pair_that_turns(settings.number("rope.scaling.yarn_beta_fast", 32.0))
    slow = pair_that_turns(settings.number("rope.scaling.yarn_beta_slow", 1.0))
    if settings.get("rope.scaling.yarn_truncate", bool, True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs, dtype=float) - fast) / max(slow - fast, 1e-3), 0, 1)
    return Rope(rope.frequencies * (1 - ramp + ramp / factor), rope.interleaved, _yarn_magnitude(factor, settings))


def _yarn_magnitude(factor: float, settings: Settings) -> float:
    """The converter puts either of two options under one key.

    `attention_factor`, from `transformers`, replaces the usual magnitude. `attn_factor`, from vLLM, multiplies it,
    and is known by its one use, which is to cancel it.
    """
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = settings.number("rope.scaling.yarn_attn_factor", usual)
    return 1.0 if math.isclose(stated * usual, 1, rel_tol=1e-5) else stated


_SCALINGS = {"none": _none, "linear": _linear, "yarn": _yarn}
