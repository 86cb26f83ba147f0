"""nomic-bert: BERT with rope in place of its position table, a gated feed-forward, and no biases in its products."""

import attrs

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope, SummedEmbedding
from gpucore.models.config import Config
from gpucore.models.encoder import EncoderModel
from gpucore.models.family import Family
from gpucore.models.model import Layer
from gpucore.models.names import KEYS

_LONGEST = 8192  # tokens that its makers give it, though it was trained on 2,048
# The repository's own code has these options. transformers, and gpucore, run only these values.
_FIXED = {
    "activation_function": "swiglu", "prenorm": False, "parallel_block": False, "use_rms_norm": False, "causal": False,
    "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None,
    "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False,
}  # fmt: skip


def build(config: Config) -> EncoderModel:
    usual = Architecture.of_encoder(config)
    for key, value in _FIXED.items():
        config.expect(key, value)
    config.expect("attention.key_length", usual.head_size)
    architecture = attrs.evolve(
        usual, qkv_biases="none", output_biases="none", feed_forward_biases="none", fused={"attn_q": "attn_qkv"}
    )
    ropes = config.ropes(architecture.head_size)

    def layer(scope: Scope) -> Layer:
        attention = Attention.declare(scope, ropes, post_norm="attn_output_norm")
        return Layer(attention, FeedForward.declare(scope, post_norm="layer_output_norm"))

    # With this factor its own code stretches rope by each batch's length, once that is past the trained one.
    stretched = config.number("rotary_scaling_factor", 0)
    return EncoderModel(
        architecture,
        SummedEmbedding.without_positions(architecture, token_types="optional" if config.is_gguf else "required"),
        [layer(Scope(architecture, index)) for index in range(architecture.layers)],
        longest=config.count("max_trained_positions", 2048) if stretched else max(_LONGEST, usual.trained_context),
    )


# Its first files have GPT-2's names.
_OLDER_KEYS = {
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "block_count": "n_layer",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_KEYS = {key: (KEYS[key], older) for key, older in _OLDER_KEYS.items()}
_TENSORS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "emb_ln",
    "blk": "encoder.layers",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_gate": "mlp.fc12",
    "ffn_up": "mlp.fc11",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}
NOMIC_BERT = Family(
    build=build,
    causal=False,
    architecture="nomic-bert",
    gguf_defaults={"hidden_act": "silu", "rope.freq_base": 1000.0},
    model_type="nomic_bert",
    harmless=(
        *_OLDER_KEYS.values(), "n_positions", "max_trained_positions", "rotary_emb_base", "*_pdrop", "fused_*",
        "use_flash_attn", "reorder_and_upcast_attn", "parallel_block_tied_norm",
    ),
    keys={**KEYS, **_KEYS, "rope_theta": ("rope_theta", "rotary_emb_base", "default_theta")},
    defaults={"hidden_act": "silu", "max_position_embeddings": 2048, "default_theta": 1000.0},
    own_code=True,
    tensors=_TENSORS,
    prefix=r"(nomic_)?bert\.",
    tokenizer="BertTokenizer",
)  # fmt: skip
