"""The settings in a GGUF file: the metadata under its architecture's name."""

import math
from typing import Any, TypeVar

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import UnsupportedModel, suggest
from gpucore.formats.gguf import GGUF
from gpucore.formats.metadata import Section
from gpucore.models.architecture import Architecture
from gpucore.models.config import Config, Ropes, periodic, rope
from gpucore.models.family import find_family
from gpucore.models.parameters import Computed, Stored, constant
from gpucore.ops import Rope

T = TypeVar("T")

# Keys for what gpucore does not implement unless a family reads them, each with the values that turn it off.
_OFF = {
    "attention.rope_pattern": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attn_logit_softcapping": (0,),
    "logit_scale": (1, 0),
    "embedding_scale": (1, 0),
    "residual_scale": (1, 0),
    "rope.scaling.yarn_log_multiplier": (0,),
    "nextn_predict_layers": (0,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# Those that may go unread. Any other that does is refused.
_HARMLESS = (
    "vocab_size",  # the tensors are checked against the tokens themselves
    "attention.layer_norm_epsilon",  # where every norm is RMS
    "rope.scaling.finetuned", "rope.scaling.original_context_length",  # history, unless the scaling reads it
    "rope.dimension_sections",  # the axes of an image, which have one position in text
    "vision.*", "mm.*",  # an image encoder
    "pooling_type", "classifier.*",  # for outputs other than the next token
)  # fmt: skip
# Other prefixes under which llama.cpp finds changes to the computation. The rest only describe a file.
_EXTENSIONS = "prism.", "adapter.", "xielu."
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
_HEAD_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"
_SCALINGS = "none", "linear", "yarn"


class GGUFConfig(Config):
    is_gguf = True

    def __init__(self, file: GGUF, *, causal: bool) -> None:
        self.name, self.origin = file.get("general.architecture", str), str(file.path)
        self._file, self._keys = file, Section(file, f"{self.name}.")
        self.family = find_family(self.origin, "architecture", self.name, causal=causal)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        default = self.family.gguf_defaults.get(key, default)
        return self._keys.get(key, kind) if default is None else self._keys.get(key, kind, default)

    def has_tensor(self, name: str) -> bool:
        return name in self._file.tensors

    def _longrope_context(self) -> int:
        return self.count("rope.scaling.original_context_length") if self.has_tensor(_LONG) else 0

    def _list(self, key: str) -> list[Any] | None:
        return self._keys.get(key, np.ndarray).reshape(-1).tolist() if self._keys.is_array(key) else None

    def expect(self, key: str, value: object) -> None:
        self._keys.expect(key, value)

    def spelled(self, key: str) -> str:
        return f"{self.name}.{key}"

    def vocabulary(self) -> int:
        return len(self._file.get("tokenizer.ggml.tokens", list))

    def suppressed(self) -> list[Any]:
        return list(self._file.get("tokenizer.ggml.suppress_tokens", np.ndarray, np.empty(0)).tolist())

    def recurrent(self, layer_type: str) -> list[bool]:
        if flags := self.per_layer("attention.recurrent_layers", bool):
            self.count("full_attention_interval", 0)
            return flags
        if kv_heads := self.per_layer("attention.head_count_kv", int):
            return [not count for count in kv_heads]
        return periodic(self.count("block_count"), self.count("full_attention_interval", 4))

    def windows(self, layers: int, global_every: int | None) -> tuple[int, ...]:
        """The pattern is a flag for each layer, or a period that ends in a global layer."""
        window = self.count(_WINDOW, 0)
        if (flags := self.per_layer(_PATTERN, bool)) is None:
            period = self._keys.get(_PATTERN, int, global_every)
            if period is None and 0 < window < self.count("context_length"):
                key = self.spelled(_PATTERN)
                raise UnsupportedModel(f"{self.origin} has a sliding window, but no {key} to say in which layers")
            flags = periodic(layers, 1 if period is None else period)
        return tuple(window if flag else 0 for flag in flags)

    def ropes(
        self, head_size: int, *, interleaved: bool = False, sliding_base: float = 0, partial: bool = False
    ) -> Ropes:
        if partial:
            head_size = self.turned(self.count("rope.dimension_count", head_size), head_size)
        # The keys with `global` and `local` in them are Ollama's.
        base = self.number("rope.freq_base", self.number("rope.global.freq_base", 1e4))
        sliding_base = self.number("rope.freq_base_swa", self.number("rope.local.freq_base", sliding_base))
        frequencies, magnitude = self._scaled(base, head_size)

        def divided(divisors: Array | None, other: Array | None = None) -> Array:
            with np.errstate(all="ignore"):  # a bad divisor shows as output that is not finite
                return frequencies if divisors is None else frequencies / divisors

        names = ["rope_freqs.weight"]  # Llama 3's scaling, worked out
        if original := self._longrope_context():
            names = [_LONG, _SHORT] if self.context > original else [_SHORT, _LONG]
        parts = tuple(Stored(name, frequencies.shape, optional=not original) for name in names)
        table: Any = Computed(parts, divided, "rope frequencies")
        full = Rope(table, interleaved, magnitude * self.number("rope.scaling.attn_factor", 1.0))
        if not sliding_base:
            return Ropes(full, full)
        return Ropes(full, Rope(constant("rope frequencies", rope.plain(sliding_base, head_size)), interleaved))

    def refuse_unread(self, architecture: Architecture) -> None:
        """Refuse each key that the family did not read, unless it agrees with what was built or cannot matter."""
        if "expert_count" in self._keys.unread and self.count("expert_count", 0):
            raise UnsupportedModel(f"{self.origin} is a mixture of experts; gpucore's {self.name} is dense")
        sliding = [architecture.of_layer(index) for index, window in enumerate(architecture.windows) if window]
        for suffix, size in ("", architecture.head_size), ("_swa", (sliding or [architecture])[0].head_size):
            for key in self._keys.unread.intersection(key + suffix for key in _HEAD_SIZES):
                self._keys.expect(key, size, 0)
        self._keys.expect("attention.causal", architecture.causal)
        self._keys.expect("attention.scale", float(np.float32(architecture.attention_scale)), 0)
        for key in sorted(self._keys.unread.intersection(_OFF)):
            self._keys.expect(key, *_OFF[key])
        unused = () if self.count("expert_count", 0) else ("expert_*",)
        self._keys.refuse_unread(_HARMLESS + unused + self.family.harmless)
        for prefix in _EXTENSIONS:
            Section(self._file, prefix).refuse_unread()

    def _scaled(self, base: float, head_size: int) -> tuple[Array, float]:
        """The frequencies and the magnitude."""
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1.0))
        if (kind := self.get("rope.scaling.type", str, "linear")) == "longrope" and self._longrope_context():
            kind = "none"  # its tensors hold it all
        if kind not in _SCALINGS:
            raise UnsupportedModel(f"{self.origin}: {suggest('rope scaling', kind, _SCALINGS)}")
        if kind != "yarn":
            return rope.plain(base, head_size) / (factor if kind == "linear" else 1), 1.0
        self._keys.expect("rope.scaling.yarn_ext_factor", 1, -1)  # -1 stands for the default
        frequencies = rope.yarn(
            base,
            head_size,
            factor,
            self.count("rope.scaling.original_context_length", self.count("context_length")),
            fast=self.number("rope.scaling.yarn_beta_fast", 32.0),
            slow=self.number("rope.scaling.yarn_beta_slow", 1.0),
            truncate=self.get("rope.scaling.yarn_truncate", bool, True),
        )
        # The converter puts either of two options under one key. `attention_factor`, from transformers, replaces the
        # usual magnitude. `attn_factor`, from vLLM, multiplies it, and is known by its one use, which is to cancel it.
        usual = rope.yarn_magnitude(factor)
        stated = self.number("rope.scaling.yarn_attn_factor", usual)
        return frequencies, 1.0 if math.isclose(stated * usual, 1, rel_tol=1e-5) else stated
