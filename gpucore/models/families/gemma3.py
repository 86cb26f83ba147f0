"""Gemma 3's language model: a norm at both ends of each branch, and five layers with a window to each without."""

import math

import attrs

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope
from gpucore.models.config import Config
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import DECODER_TENSORS, WINDOW_KEYS


def build(config: Config) -> Model:
    config.expect("use_bidirectional_attention", False)
    return declare(config, architecture_of(config))


def architecture_of(config: Config) -> Architecture:
    usual = Architecture.of_decoder(config, activation="gelu_pytorch_tanh", global_every=6)
    # GGUF has no key for this. Only in the largest model, with 62 layers, is it not the head size.
    scalar = usual.width / usual.heads if usual.layers == 62 else usual.head_size
    scalar = config.number("query_pre_attn_scalar", scalar)
    return attrs.evolve(
        usual,
        own_attention_scale=1 / math.sqrt(scalar),
        norm_offset=0 if config.is_gguf else 1,  # the converter has already added it
        embedding_scale=usual.width**0.5,
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def declare(config: Config, architecture: Architecture) -> Model:
    ropes = config.ropes(architecture.head_size, sliding_base=1e4)

    def layer(scope: Scope) -> Layer:
        return Layer(
            Attention.declare(scope, ropes, norm="attn_norm", qk_norm=True, branch_norm="post_attention_norm"),
            FeedForward.declare(scope, norm="ffn_norm", branch_norm="post_ffw_norm"),
        )

    return Model.decoder(architecture, layer)


# The models that also take images leave out whatever has these values.
_DEFAULTS = {
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072, "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": True,
    "rms_norm_eps": 1e-6,
}  # fmt: skip
_KEYS = {"hidden_act": "hidden_activation", "attention.sliding_window_pattern": "sliding_window_pattern"}
_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA3 = Family(
    build=build,
    architecture="gemma3",
    model_type="gemma3_text",
    wrappers=("gemma3",),
    keys=WINDOW_KEYS | _KEYS,
    defaults=_DEFAULTS,
    fixed={"mlp_bias": False},
    tensors=DECODER_TENSORS | _NORMS,
)
