"""Ministral 3: a Llama with YaRN, whose queries grow with their position once it is past the original context."""

import attrs

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope
from gpucore.models.config import Config, Ropes, rope
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import WINDOW_KEYS
from gpucore.ops import Temperature


def build(config: Config) -> Model:
    architecture = Architecture.of_decoder(config, global_every=0)
    beta = config.number("attention.temperature_scale", 0)  # in GGUF, Mistral Small 3.1 is of this family, with none
    temperature = Temperature(beta, config.count("rope.scaling.original_context_length")) if beta else None
    turning = config.ropes(architecture.head_size, interleaved=config.is_gguf).full
    # This is GGUF's key for `mscale_all_dim`, and it takes `mscale` for 1.
    if multiplier := config.number("rope.scaling.yarn_log_multiplier", 0):
        divisor = rope.yarn_magnitude(config.number("rope.scaling.factor", 1.0), multiplier)
        turning = attrs.evolve(turning, magnitude=turning.magnitude / divisor)

    def layer(scope: Scope) -> Layer:
        attention = Attention.declare(scope, Ropes(turning, turning), norm="attn_norm", temperature=temperature)
        return Layer(attention, FeedForward.declare(scope, norm="ffn_norm"))

    return Model.decoder(architecture, layer)


_KEYS = {
    "attention.temperature_scale": "rope_parameters.llama_4_scaling_beta",
    "rope.scaling.original_context_length": "rope_parameters.original_max_position_embeddings",
}
_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384,
    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_DEFAULTS = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
MISTRAL3 = Family(
    build=build,
    architecture="mistral3",
    model_type="ministral3",
    wrappers=("mistral3",),  # which may hold a `mistral` too
    keys=WINDOW_KEYS | _KEYS,
    defaults=_DEFAULTS | {"rope_parameters": _ROPE},
    fixed={"attention_bias": False, "mlp_bias": False},
)
