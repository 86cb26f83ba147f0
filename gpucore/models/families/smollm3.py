"""SmolLM3: a Llama in which every fourth layer has no rope (NoPE)."""

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope
from gpucore.models.config import Config, periodic
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import KEYS


def build(config: Config) -> Model:
    config.expect("use_sliding_window", False)
    architecture = Architecture.of_decoder(config)
    ropes = config.ropes(architecture.head_size, interleaved=config.is_gguf)
    usual = periodic(architecture.layers, config.count("no_rope_layer_interval", 4))
    has_rope = config.per_layer("attention.rope_pattern", bool) or usual

    def layer(scope: Scope) -> Layer:
        attention = Attention.declare(scope, ropes if has_rope[scope.index] else None, norm="attn_norm")
        return Layer(attention, FeedForward.declare(scope, norm="ffn_norm"))

    return Model.decoder(architecture, layer)


_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 2e6}
SMOLLM3 = Family(
    build=build,
    harmless=("max_window_layers",),
    architecture="smollm3",
    model_type="smollm3",
    keys=KEYS | {"attention.rope_pattern": "no_rope_layers"},  # which, for all its name, has 1 where there is rope
    defaults=_DEFAULTS | {"tie_word_embeddings": True},
)
