"""DistilBERT: BERT under other names, without token types."""

from functools import partial

from gpucore.models.config import Config
from gpucore.models.encoder import Classifier
from gpucore.models.families import bert
from gpucore.models.family import Family
from gpucore.models.model import Model
from gpucore.models.names import ENCODER_TENSORS, KEYS

_KEYS = {
    "embedding_length": "dim",
    "feed_forward_length": "hidden_dim",
    "block_count": "n_layers",
    "attention.head_count": "n_heads",
    "hidden_act": "activation",
}
_TENSORS = {
    "blk": "transformer.layer",
    "attn_q": "attention.q_lin",
    "attn_k": "attention.k_lin",
    "attn_v": "attention.v_lin",
    "attn_output": "attention.out_lin",
    "attn_output_norm": "sa_layer_norm",
    "ffn_up": "ffn.lin1",
    "ffn_down": "ffn.lin2",
    "layer_output_norm": "output_layer_norm",
}


def build(config: Config) -> Model:
    for key in ("embedding_length", "block_count", "attention.head_count"):  # transformers takes BERT's names too
        config.expect(KEYS[key], config.count(key))
    classifier = partial(Classifier.declare, hidden="pre_classifier", output="classifier", activation="relu")
    return bert.build(config, token_types="none", classifier=classifier)


DISTILBERT = Family(
    build=build,
    causal=False,
    model_type="distilbert",
    keys=KEYS | _KEYS,
    fixed={"layer_norm_eps": 1e-12},
    tensors=ENCODER_TENSORS | _TENSORS,
    prefix=r"distilbert\.",
    tokenizer="BertTokenizer",
)
