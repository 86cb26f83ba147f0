"""BERT, and those that differ from it only in their positions and tokenizers. Each branch ends in a layer norm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope, SummedEmbedding
from gpucore.models.config import Config
from gpucore.models.encoder import Classifier, EncoderModel
from gpucore.models.family import Family
from gpucore.models.model import Layer
from gpucore.models.names import ENCODER_TENSORS
from gpucore.models.parameters import Presence

_POOLER = partial(Classifier.declare, hidden="pooler.dense", output="classifier")
ROBERTA_CLASSIFIER = partial(Classifier.declare, hidden="classifier.dense", output="classifier.out_proj")
_GGUF_CLASSIFIER = partial(Classifier.declare, hidden="cls", output="cls.output")


def build(
    config: Config,
    *,
    token_types: Presence = "required",
    from_padding: bool = False,
    relative_bias: Any = None,
    classifier: Callable[[Architecture, int], Classifier] = _POOLER,
) -> EncoderModel:
    """With `from_padding`, positions count on from the padding token's id."""
    architecture = Architecture.of_encoder(config)
    config.expect("position_embedding_type", "absolute")
    config.expect("relative_attention_num_buckets", 32)
    config.expect("is_decoder", False)

    def layer(scope: Scope) -> Layer:
        return Layer(
            Attention.declare(scope, post_norm="attn_output_norm", relative_bias=relative_bias),
            FeedForward.declare(scope, gated=False, post_norm="layer_output_norm"),
        )

    # In GGUF all of these are `bert`: DistilBERT has no token types, and RoBERTa's first positions are cut off.
    embedding = SummedEmbedding.declare(
        architecture,
        token_types="optional" if config.is_gguf else token_types,
        padding_id=config.get("pad_token_id", int, 1) if from_padding else None,
    )
    layers = [layer(Scope(architecture, index)) for index in range(architecture.layers)]
    classifier = _GGUF_CLASSIFIER if config.is_gguf else classifier
    return EncoderModel(architecture, embedding, layers, classifier=partial(classifier, architecture))


BERT = Family(
    build=build,
    causal=False,
    architecture="bert",
    model_type="bert",
    tensors=ENCODER_TENSORS,
    prefix=r"bert\.",
    tokenizer="BertTokenizer",
)
ROBERTA = attrs.evolve(
    BERT,
    build=partial(build, from_padding=True, classifier=ROBERTA_CLASSIFIER),
    architecture=None,
    model_type="roberta",
    prefix=r"roberta\.",
    tokenizer="RobertaTokenizer",
)
XLM_ROBERTA = attrs.evolve(ROBERTA, model_type="xlm-roberta", tokenizer="XLMRobertaTokenizer")
CAMEMBERT = attrs.evolve(ROBERTA, model_type="camembert", tokenizer="CamembertTokenizer")
