"""The settings in a Hugging Face folder: config.json, as transformers 5.27 reads it."""

import fnmatch
from typing import Any, TypeVar, cast

import attrs

from gpucore.core.errors import UnsupportedModel
from gpucore.formats.settings import COMPUTING, LOADING, Settings
from gpucore.models.architecture import Architecture
from gpucore.models.config import Config, Ropes, periodic
from gpucore.models.config.huggingface_rope import RopeSettings
from gpucore.models.family import all_families, find_family
from gpucore.models.parameters import constant
from gpucore.ops import Rope

T = TypeVar("T")

# Keys for what gpucore does not implement, each with the value that turns it off.
_OFF: dict[str, Any] = {
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "configuration_files": [],
    "transformers_weights": "model.safetensors",
}
# Training, heads that are never run, what else a pass returns, and sizes that the tensors give.
_HARMLESS = """
    .*dropout.* | layerdrop | initializer_range | gradient_checkpointing | chunk_size_feed_forward
    | pooler_.* | summary_.* | classifier_.* | tie_.* | output_.* | return_dict | use_cache | sbert_ce_.*
    | .*_token_ids? | type_vocab_size | embedding_size | sinusoidal_pos_embds | intermediate_size | hidden_act
    | _sliding_window_pattern | router_aux_loss_coef | mtp_.*
"""
_BY_LAYER = "head_dim", "num_key_value_heads"  # what per_layer_config may change
_FULL, _SLIDING = "full_attention", "sliding_attention"


class HuggingFaceConfig(Config):
    is_gguf = False

    def __init__(self, settings: Settings, *, causal: bool, generation: Settings | None = None) -> None:
        """`generation` is a decoder's generation_config.json."""
        outer, self._generation = settings, generation
        if causal and any(settings.get("model_type", str) in family.wrappers for family in all_families()):
            settings = _text_part(settings)
        self.name, self.origin = settings.get("model_type", str), settings.origin
        self.family = find_family(self.origin, "model_type", self.name, causal=causal)
        self._settings = attrs.evolve(settings, values={**self.family.defaults, **settings.values, **self.family.fixed})
        for level in (outer, self._settings):
            level.only(**_OFF)
            if not self.family.own_code:
                level.only(auto_map={})
            if level.part("quantization_config").take("quant_method") not in self.family.quantizations:
                level.only(quantization_config={})
        older, newer = self._settings.part("rope_scaling"), self._settings.part("rope_parameters")
        self._rope = older if older.values else newer
        self._layer_types = {_FULL, _SLIDING}

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        _, within_rope, key = self.spelled(key).rpartition("rope_parameters.")
        settings = self._rope if within_rope else self._settings
        if kind is float and type(settings.take(key)) is int:
            return cast(T, settings.number(key) if settings.take(key) else 0.0)
        return settings.get(key, kind, default)

    def _longrope_context(self) -> int:
        settings = RopeSettings(self, self._rope)
        return settings.original_context if settings.is_longrope else 0

    def _list(self, key: str) -> list[Any] | None:
        key = self.spelled(key)
        if key in _BY_LAYER and self._settings.take("per_layer_config") is not None:
            usual = self._settings.take(key)
            return [layer.get(key, int, usual) for layer in self._overrides()]
        return self._settings.get(key, list) if isinstance(self._settings.values.get(key), list) else None

    def _overrides(self) -> list[Settings]:
        """The settings that each layer has for itself."""
        listed = self._settings.part("per_layer_config")
        keys = {key.lstrip("0") or "0": key for key in listed.values}
        layers = [listed.part(keys.get(str(index), "")) for index in range(self.count("block_count"))]
        for layer in layers:
            layer.refuse_unread(*_BY_LAYER)
        return layers

    def expect(self, key: str, value: object) -> None:
        self._settings.only(**{self.spelled(key): value})

    def spelled(self, key: str) -> str:
        known = self.family.keys.get(key, key)
        if isinstance(known, str):
            return known
        return next((each for each in known if self._settings.values.get(each) is not None), known[0])

    def vocabulary(self) -> int:
        return self.count("vocab_size")

    def suppressed(self) -> list[Any]:
        return self._generation.get("suppress_tokens", list, []) if self._generation else []

    def recurrent(self, layer_type: str) -> list[bool]:
        """Older files have a period, or the numbers of the layers with attention."""
        self._layer_types.add(layer_type)
        layers, period = self.count("block_count"), self.count("full_attention_interval", 1)
        attending = self.get("full_attn_idxs", list, list(range(period - 1, layers, period)))
        if types := self.per_layer("layer_types", str):
            return [kind == layer_type for kind in types]
        return [layer not in attending for layer in range(layers)]

    def windows(self, layers: int, global_every: int | None) -> tuple[int, ...]:
        """`layer_types` says which layers have the window. Older files have a period, or the first layer that does."""
        window = self.count("attention.sliding_window", 0)
        # These two keys are Qwen's, and count only in a family that has defaults for them.
        first = self.get("max_window_layers", int, 0) if "max_window_layers" in self.family.defaults else 0
        if "use_sliding_window" in self.family.defaults and not self.get("use_sliding_window", bool, False):
            window = 0
        flags = periodic(layers, self.get("attention.sliding_window_pattern", int, global_every or 0))
        usual = [_SLIDING if flag and layer >= first else _FULL for layer, flag in enumerate(flags)]
        types = self.per_layer("layer_types", str) or self.get("layer_types", list, usual)
        if unknown := [kind for kind in types if kind not in self._layer_types]:
            raise UnsupportedModel(f"{self.origin} has {unknown[0]!r} in layer_types, which gpucore does not run")
        return tuple(window if kind == _SLIDING else 0 for kind in types)

    def ropes(
        self, head_size: int, *, interleaved: bool = False, sliding_base: float = 0, partial: bool = False
    ) -> Ropes:
        """Older files have `rope_theta` and `rope_scaling`, and newer ones `rope_parameters`, perhaps by layer type."""
        self._settings.only(rope_interleaved=interleaved)

        def read(parameters: Settings, base: float) -> Rope:
            frequencies, magnitude = RopeSettings(self, parameters).table(base, head_size, partial=partial)
            return Rope(constant("rope frequencies", frequencies), interleaved, magnitude)

        base = self.number("rope_theta", 1e4)
        if not sliding_base:
            both = read(self._rope, base)
            return Ropes(both, both)
        older, newer = self._settings.part("rope_scaling"), self._settings.part("rope_parameters")
        full, sliding = newer.part(_FULL).overruled_by(older), newer.part(_SLIDING)
        newer.refuse_unread()
        for parameters in (full, sliding):
            parameters.only(long_factor=None)  # `usable_context` knows only of one rope
        return Ropes(read(full, base), read(sliding, self.number("rope_local_base_freq", sliding_base)))

    def refuse_unread(self, architecture: Architecture) -> None:
        self._settings.only(is_causal=architecture.causal)
        self._settings.refuse_unread(_HARMLESS, LOADING, *map(fnmatch.translate, self.family.harmless), only=COMPUTING)


def _text_part(settings: Settings) -> Settings:
    """The language model of one that also takes images or sound. Either level may tie the embeddings."""
    text = settings.part("text_config")
    tied = settings.get("tie_word_embeddings", bool, True) or text.get("tie_word_embeddings", bool, False)
    return attrs.evolve(text, values={**text.values, "tie_word_embeddings": tied})
