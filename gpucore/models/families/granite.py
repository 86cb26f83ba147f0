"""Granite: a Llama with a multiplier on its embedding, its attention scores, its branches and its logits."""

import attrs

from gpucore.models import names
from gpucore.models.architecture import Architecture
from gpucore.models.config import Config
from gpucore.models.families import llama
from gpucore.models.family import Family
from gpucore.models.model import Model


def scaled(config: Config) -> Architecture:
    """The stream is kept divided by the branches' multiplier, which only the norms' epsilon would notice."""
    config.expect("rope.scaling.finetuned", True)  # in this family, false turns rope off
    usual, residual = Architecture.of_decoder(config), config.number("residual_scale", 1.0)
    return attrs.evolve(
        usual,
        own_attention_scale=config.number("attention.scale", usual.attention_scale),
        embedding_scale=config.number("embedding_scale", 1.0) / residual,
        epsilon=usual.epsilon / residual / residual,
        logit_divisor=config.number("logit_scale", 1.0),
    )


def build(config: Config) -> Model:
    architecture = scaled(config)
    return llama.declare(architecture, config.ropes(architecture.head_size, interleaved=config.is_gguf))


KEYS = names.EXPERT_KEYS | {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GRANITE = Family(
    build=build,
    harmless=("ssm.*",),  # which Granite 4 has even where no layer is Mamba's
    architecture="granite",
    model_type="granite",
    keys=KEYS,
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1.0},
)
