"""Qwen3 MoE: Qwen3, with experts in every layer."""

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import EXPERT_TENSORS, Attention, ExpertSizes, MixtureOfExperts, Scope
from gpucore.models.config import Config
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import DECODER_TENSORS, EXPERT_KEYS, WINDOW_KEYS
from gpucore.ops import Scoring


def build(config: Config) -> Model:
    config.expect("decoder_sparse_step", 1)
    config.expect("mlp_only_layers", [])
    config.expect("expert_shared_feed_forward_length", 0)
    architecture, sizes = Architecture.of_decoder(config, dense=False), ExpertSizes.read(config)
    scoring: Scoring = "softmax_of_chosen" if config.get("expert_weights_norm", bool, True) else "softmax_of_all"
    ropes = config.ropes(architecture.head_size)

    def layer(scope: Scope) -> Layer:
        attention = Attention.declare(scope, ropes, norm="attn_norm", qk_norm=True)
        return Layer(attention, MixtureOfExperts.declare(scope, sizes, norm="ffn_norm", scoring=scoring))

    return Model.decoder(architecture, layer)


_DEFAULTS = {
    "rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "num_key_value_heads": 4, "use_sliding_window": False,
    "sliding_window": 4096, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False,
}  # fmt: skip
QWEN3_MOE = Family(
    build=build,
    harmless=("max_window_layers", "use_qk_norm", "qkv_bias"),  # some files have these, which transformers ignores
    architecture="qwen3moe",
    model_type="qwen3_moe",
    keys={**WINDOW_KEYS, **EXPERT_KEYS, "expert_weights_norm": "norm_topk_prob"},
    defaults=_DEFAULTS,
    tensors=DECODER_TENSORS | EXPERT_TENSORS,
)
