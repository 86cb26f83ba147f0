"""Llama, with Mistral and SmolLM: the plainest decoder."""

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope
from gpucore.models.config import Config, Ropes
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import WINDOW_KEYS


def build(config: Config) -> Model:
    architecture = Architecture.of_decoder(config, global_every=0)
    # The converter reorders the rows of the queries and keys, so that rope pairs neighbours.
    return declare(architecture, config.ropes(architecture.head_size, interleaved=config.is_gguf))


def declare(architecture: Architecture, ropes: Ropes) -> Model:
    def layer(scope: Scope) -> Layer:
        return Layer(Attention.declare(scope, ropes, norm="attn_norm"), FeedForward.declare(scope, norm="ffn_norm"))

    return Model.decoder(architecture, layer)


_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
LLAMA = Family(build=build, architecture="llama", model_type="llama", defaults=_DEFAULTS)
MISTRAL = Family(  # in GGUF it is a llama
    build=build,
    model_type="mistral",
    keys=WINDOW_KEYS,
    defaults=_DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    fixed={"attention_bias": False, "mlp_bias": False},
)
