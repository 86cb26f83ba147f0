"""Llama, with Mistral and SmolLM: the plainest decoder."""

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope
from gpucore.models.config import Config
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import DECODER_DEFAULTS, DECODER_KEYS, DECODER_TENSORS, WINDOW_KEYS


def build(config: Config) -> Model:
    architecture = Architecture.of_decoder(config, global_every=0)
    # The converter reorders the rows of the queries and keys, so that rope pairs neighbours.
    ropes = config.ropes(architecture.head_size, interleaved=config.is_gguf)

    def layer(scope: Scope) -> Layer:
        return Layer(Attention.declare(scope, ropes, norm="attn_norm"), FeedForward.declare(scope, norm="ffn_norm"))

    return Model.decoder(architecture, config, layer)


LLAMA = Family(
    build=build,
    architecture="llama",
    model_type="llama",
    keys=DECODER_KEYS,
    defaults=DECODER_DEFAULTS | {"max_position_embeddings": 2048},
    tensors=DECODER_TENSORS,
)
MISTRAL = Family(  # in GGUF it is a llama
    build=build,
    model_type="mistral",
    keys=DECODER_KEYS | WINDOW_KEYS,
    defaults=DECODER_DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    tensors=DECODER_TENSORS,
)
