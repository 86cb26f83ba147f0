"""LFM2 and LFM2.5, in which most layers have a gated short convolution in place of attention."""

import attrs

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope, ShortConvolution
from gpucore.models.config import Config
from gpucore.models.family import Family
from gpucore.models.model import Block, Layer, Model
from gpucore.models.names import DECODER_TENSORS, KEYS


def build(config: Config) -> Model:
    usual = Architecture.of_decoder(config, recurrent="conv")
    architecture = attrs.evolve(usual, feed_forward=_adjusted(config, usual.feed_forward))
    ropes = config.ropes(architecture.head_size)

    def mixer(scope: Scope) -> Block:
        if scope.recurrent:
            return ShortConvolution.declare(scope, config, norm="attn_norm")
        return Attention.declare(scope, ropes, norm="attn_norm", qk_norm=True)

    model = Model.decoder(architecture, lambda scope: Layer(mixer(scope), FeedForward.declare(scope, norm="ffn_norm")))
    assert model.lm_head
    last_norm = Scope(architecture).norm("token_embd_norm")  # as GGUF misnames it
    head = attrs.evolve(model.lm_head, projection=attrs.evolve(model.lm_head.projection, norm=last_norm))
    return attrs.evolve(model, lm_head=head)


def _adjusted(config: Config, size: int) -> int:
    """config.json may give the size of a feed-forward with no gate, from which the real one follows."""
    if not config.get("block_auto_adjust_ff_dim", bool, False):
        return size
    scaled = int(config.number("block_ffn_dim_multiplier", 1.0) * (2 * size // 3))
    multiple = config.count("block_multiple_of")
    return -(-scaled // multiple) * multiple


_KEYS = {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "feed_forward_length": ("block_ff_dim", "intermediate_size"),
    "shortconv.l_cache": "conv_L_cache",
    "tie_word_embeddings": ("tie_embedding", "tie_word_embeddings"),
}
_TENSORS = {
    "attn_norm": "operator_norm",
    "shortconv": "conv",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "token_embd_norm": "embedding_norm",
}
_DEFAULTS = {
    "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5,
    "rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3, "block_auto_adjust_ff_dim": True,
    "block_multiple_of": 256,
}  # fmt: skip
LFM2 = Family(
    build=build,
    harmless=("block_*",),  # for training, or for the size of the feed-forward where that is adjusted
    architecture="lfm2",
    model_type="lfm2",
    wrappers=("lfm2_vl",),
    keys=KEYS | _KEYS,
    defaults=_DEFAULTS,
    fixed={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    tensors=DECODER_TENSORS | _TENSORS,
)
