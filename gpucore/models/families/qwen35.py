"""Qwen3.5 and later, dense or with experts: three layers with a gated delta net to each with gated attention."""

from functools import partial

import attrs

from gpucore.core.errors import UnsupportedModel
from gpucore.models.architecture import Architecture
from gpucore.models.blocks import (
    EXPERT_TENSORS,
    Attention,
    ExpertSizes,
    FeedForward,
    GatedDeltaNet,
    MixtureOfExperts,
    Scope,
)
from gpucore.models.config import Config
from gpucore.models.family import Family
from gpucore.models.model import Block, Layer, Model
from gpucore.models.names import DECODER_TENSORS, EXPERT_KEYS


def build(config: Config, *, dense: bool) -> Model:
    config.expect("hidden_act", "silu")  # which the delta net uses too
    config.expect("attn_output_gate", True)
    config.expect("norm_topk_prob", True)
    if (gate := config.get("output_gate_type", str, "silu")) not in ("silu", "swish"):  # of the delta net
        raise UnsupportedModel(f"{config.origin} has output_gate_type {gate!r}, which gpucore does not run")
    usual = Architecture.of_decoder(config, recurrent="linear_attention", dense=dense, mtp=True)
    architecture = attrs.evolve(usual, norm_offset=0 if config.is_gguf else 1)  # the converter has already added it
    ropes = config.ropes(architecture.head_size, partial=True)

    def mixer(scope: Scope) -> Block:
        if scope.recurrent:
            return GatedDeltaNet.declare(scope, config, norm="attn_norm")
        return Attention.declare(scope, ropes, norm="attn_norm", qk_norm=True, output_gate=True)

    def feed_forward(scope: Scope) -> Block:
        if dense:
            return FeedForward.declare(scope, norm="post_attention_norm")
        shared = config.count("expert_shared_feed_forward_length")
        return MixtureOfExperts.declare(
            scope, ExpertSizes.read(config), norm="post_attention_norm", shared_inner=shared
        )

    return Model.decoder(architecture, lambda scope: Layer(mixer(scope), feed_forward(scope)))


_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_TENSORS = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "post_attention_norm": "post_attention_layernorm",
}
_DEFAULTS = {
    "vocab_size": 248320, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 16,
    "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32, "linear_value_head_dim": 128,
}  # fmt: skip
_WITH_EXPERTS = {
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip
QWEN35 = Family(
    build=partial(build, dense=True),
    architecture="qwen35",
    model_type="qwen3_5_text",
    wrappers=("qwen3_5",),
    keys=EXPERT_KEYS | _KEYS,
    defaults=_DEFAULTS | {"intermediate_size": 12288},
    fixed={"mlp_bias": False},
    tensors=DECODER_TENSORS | _TENSORS | EXPERT_TENSORS,
)
QWEN35_MOE = attrs.evolve(
    QWEN35,
    build=partial(build, dense=False),
    architecture="qwen35moe",
    model_type="qwen3_5_moe_text",
    wrappers=("qwen3_5_moe",),
    defaults=_DEFAULTS | _WITH_EXPERTS,
)
