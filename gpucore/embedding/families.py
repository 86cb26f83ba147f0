"""The encoder families. They compute nearly the same thing, and differ mostly in what they call it."""

from collections.abc import Mapping

import attrs


@attrs.frozen(kw_only=True)
class Family:
    """The defaults are BERT's."""

    prefix: str  # before every tensor's name, if the model was saved with a task's head
    tokenizer: str  # its class in transformers, unless the model's files name another
    token_types: bool = True
    counts_from_padding: bool = False
    relative_bias: str | None = None
    fixed: Mapping[str, float] = attrs.field(
        factory=dict, hash=False
    )  # keys of config.json whose values transformers has built in

    # Keys of config.json.
    width: str = "hidden_size"
    inner_width: str = "intermediate_size"
    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    activation: str = "hidden_act"

    # Tensors of a layer.
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    mix: str = "attention.output.dense"
    mix_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    down_norm: str = "output.LayerNorm"


FAMILIES = {  # by model_type
    "bert": Family(prefix="bert.", tokenizer="BertTokenizer"),
    "roberta": Family(prefix="roberta.", tokenizer="RobertaTokenizer", counts_from_padding=True),
    "xlm-roberta": Family(prefix="roberta.", tokenizer="XLMRobertaTokenizer", counts_from_padding=True),
    "camembert": Family(prefix="roberta.", tokenizer="CamembertTokenizer", counts_from_padding=True),
    "distilbert": Family(
        prefix="distilbert.",
        tokenizer="BertTokenizer",
        fixed={"layer_norm_eps": 1e-12},
        token_types=False,
        width="dim",
        inner_width="hidden_dim",
        layers="n_layers",
        heads="n_heads",
        activation="activation",
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        mix="attention.out_lin",
        mix_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        down_norm="output_layer_norm",
    ),
    "mpnet": Family(
        prefix="mpnet.",
        tokenizer="MPNetTokenizer",
        fixed={"pad_token_id": 1},
        token_types=False,
        counts_from_padding=True,
        relative_bias="encoder.relative_attention_bias",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        mix="attention.attn.o",
        mix_norm="attention.LayerNorm",
    ),
}
