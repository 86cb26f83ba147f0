"""Phi-3 and Phi-4: a Llama with fused matrices, whose rope may be partial, and may be longrope."""

import attrs

from gpucore.models.architecture import Architecture
from gpucore.models.config import Config
from gpucore.models.families import llama
from gpucore.models.family import Family
from gpucore.models.model import Model
from gpucore.models.names import DECODER_TENSORS, WINDOW_KEYS


def build(config: Config) -> Model:
    config.expect("lm_head_bias", False)
    config.expect("full_attn_mod", 1)
    usual = Architecture.of_decoder(config, global_every=0)
    architecture = attrs.evolve(usual, fused={"attn_q": "attn_qkv", "ffn_gate": "ffn_up"})
    return llama.declare(architecture, config.ropes(architecture.head_size, partial=True))


PHI3 = Family(
    build=build,
    architecture="phi3",
    model_type="phi3",
    keys=WINDOW_KEYS,
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    fixed={"attention_bias": False, "mlp_bias": False},
    tensors=DECODER_TENSORS | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    own_code=True,
)
