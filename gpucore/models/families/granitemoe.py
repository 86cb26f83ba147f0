"""Granite MoE: Granite, with experts."""

from gpucore.models.blocks import Attention, ExpertSizes, MixtureOfExperts, Scope
from gpucore.models.config import Config
from gpucore.models.families import granite
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import DECODER_TENSORS


def build(config: Config) -> Model:
    architecture = granite.scaled(config)
    sizes = ExpertSizes.read(config, architecture.feed_forward)
    config.expect("expert_shared_feed_forward_length", 0)
    ropes = config.ropes(architecture.head_size, interleaved=config.is_gguf)

    def layer(scope: Scope) -> Layer:
        attention = Attention.declare(scope, ropes, norm="attn_norm")
        return Layer(attention, MixtureOfExperts.declare(scope, sizes, norm="ffn_norm"))

    return Model.decoder(architecture, layer)


_TENSORS = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}
GRANITE_MOE = Family(
    build=build,
    architecture="granitemoe",
    model_type="granitemoe",
    keys=granite.KEYS,
    defaults={**granite.GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    tensors=DECODER_TENSORS | _TENSORS,
)
