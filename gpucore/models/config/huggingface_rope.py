"""One rope's settings in a config.json: its `rope_parameters`, or in an older file its `rope_scaling`."""

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat
from gpucore.formats.settings import Settings
from gpucore.models.config import Config, rope

_SCALINGS = {name: name for name in ("default", "linear", "llama3", "yarn", "proportional")}
_LONGROPE = dict.fromkeys(("longrope", "su", "yarn"), "longrope")  # with the names that the first Phi-3s had for it


@attrs.frozen
class RopeSettings:
    config: Config  # at the top, where older files have some of the keys
    own: Settings

    @property
    def is_longrope(self) -> bool:
        return "long_factor" in self.own.values

    @property
    def original_context(self) -> int:
        key = "original_max_position_embeddings"
        return self.config.count(key, self.own.count(key, self.config.count("context_length")))

    def table(self, base: float, head_size: int, *, partial: bool) -> tuple[Array, float]:
        """The frequencies and the magnitude. `base` counts where it states none."""
        own, key = self.own, "partial_rotary_factor"
        kind = own.choose("rope_type", _LONGROPE if self.is_longrope else _SCALINGS, own.get("type", str, "default"))
        base, share = own.number("rope_theta", base), min(own.number(key, self.config.number(key, 1.0)), 2)
        if kind == "proportional":  # the pairs are those of the whole head, but the slower ones stand still
            turning = np.arange(head_size // 2) < share * head_size // 2
            table = rope.plain(base, head_size) * turning / own.number("factor", 1.0), 1.0
        else:
            if not partial:
                self.config.expect(key, 1)
                own.only(partial_rotary_factor=1)
            table = self._scaled(kind, base, self.config.turned(int(head_size * share), head_size))
        own.refuse_unread("finetuned | max_position_embeddings | mrope_.*")  # an image's axes are one in text
        return table

    def _scaled(self, kind: str, base: float, size: int) -> tuple[Array, float]:
        own, original, frequencies = self.own, self.original_context, rope.plain(base, size)
        if kind == "default":
            return frequencies, 1.0
        if kind == "linear":
            return frequencies / own.number("factor"), 1.0
        if kind == "llama3":
            low, high = own.number("low_freq_factor"), own.number("high_freq_factor")
            if high <= low:
                raise FileFormat(f"high_freq_factor in {own.origin} must be more than low_freq_factor")
            return rope.llama3(frequencies, own.number("factor"), original, low, high), 1.0
        factor = own.number("factor", self.config.count("context_length") / original)
        if kind == "longrope":
            short, long = (self._divisors(key, size // 2) for key in ("short_factor", "long_factor"))
            frequencies /= long if self.config.context > original else short
            return frequencies, own.number("attention_factor", rope.longrope_magnitude(factor, original))
        fast, slow = own.number("beta_fast", 32.0), own.number("beta_slow", 1.0)
        truncate, usual = own.get("truncate", bool, True), rope.yarn_magnitude(factor)
        if own.values.get("mscale") and own.values.get("mscale_all_dim"):
            above, below = (rope.yarn_magnitude(factor, own.number(key)) for key in ("mscale", "mscale_all_dim"))
            usual = above / below
        frequencies = rope.yarn(base, size, factor, original, fast=fast, slow=slow, truncate=truncate)
        return frequencies, own.number("attention_factor", usual)

    def _divisors(self, key: str, pairs: int) -> Array:
        if len(values := self.own.get(key, list)) != pairs:
            raise FileFormat(f"{key} in {self.own.origin} has {len(values)} entries, but rope turns {pairs} pairs")
        return np.array([Settings(self.own.origin, {key: value}).number(key) for value in values])
