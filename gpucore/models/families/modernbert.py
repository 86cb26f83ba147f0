"""ModernBERT: rope, a norm before each branch, a gated feed-forward, and two layers with a window to each without."""

from collections.abc import Callable
from typing import TypeVar

import attrs

from gpucore.core.errors import UnsupportedModel
from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope, SummedEmbedding
from gpucore.models.config import Config
from gpucore.models.encoder import Classifier, EncoderModel, Step, two_sided
from gpucore.models.family import Family
from gpucore.models.model import Layer
from gpucore.models.names import KEYS
from gpucore.models.parameters import Presence

Key = TypeVar("Key", int, str)

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu", "relu": "relu", "tanh": "tanh"}
_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


def build(config: Config) -> EncoderModel:
    usual = Architecture.of_encoder(config)
    architecture = attrs.evolve(
        usual,
        activation=_choose(config, "hidden_activation", _ACTIVATIONS, "gelu"),
        epsilon=config.number("attention.layer_norm_rms_epsilon", usual.epsilon),  # the converter puts it there
        windows=_windows(config, usual.layers),
        norm_biases=_biases(config, "norm_bias"),
        qkv_biases=_biases(config, "attention_bias"),
        output_biases=_biases(config, "attention_bias"),
        feed_forward_biases=_biases(config, "mlp_bias"),
        fused={"attn_q": "attn_qkv", "ffn_gate": "ffn_up"},
    )
    config.expect("rope_scaling", {})
    config.expect("causal_mask", False)  # Ettin's files have it
    ropes = config.ropes(architecture.head_size, sliding_base=1e4)

    def layer(scope: Scope) -> Layer:
        # The first has its input from the embedding's norm.
        attention = Attention.declare(scope, ropes, norm="attn_norm" if scope.layer else None)
        return Layer(attention, FeedForward.declare(scope, norm="ffn_norm"))

    return EncoderModel(
        architecture,
        SummedEmbedding.without_positions(architecture, token_types="none"),
        [layer(Scope(architecture, index)) for index in range(architecture.layers)],
        final_norm=Scope(architecture).norm("output_norm"),
        classifier=_classifier(config, architecture),
    )


def _windows(config: Config, layers: int) -> tuple[int, ...]:
    """Each period starts with its global layer."""
    period = config.count("attention.sliding_window_pattern", 3)
    types = config.per_layer("layer_types", str) or []
    if unknown := set(types).difference(_LAYER_TYPES):
        raise UnsupportedModel(f"{config.origin} has {min(unknown)!r} in layer_types, which gpucore does not run")
    sliding = [_LAYER_TYPES[kind] for kind in types] or [layer % period > 0 for layer in range(layers)]
    window = two_sided(config.count("attention.sliding_window", 128))
    return tuple(window if flag else 0 for flag in sliding)


def _classifier(config: Config, architecture: Architecture) -> Callable[[int], Classifier]:
    if config.is_gguf:  # files from before the key for pooling are of a model that takes the mean
        pooling = _choose(config, "classifier.pooling_type", {1: "mean", 2: "first"}, 1)
        hidden, norm, output, key = "cls", "cls.norm", "cls.output", "classifier.activation"
    else:
        pooling = _choose(config, "classifier_pooling", {"cls": "first", "mean": "mean"}, "cls")
        hidden, norm, output, key = "head.dense", "head.norm", "classifier", "classifier_activation"
    scope, width, activation = Scope(architecture), architecture.width, _choose(config, key, _ACTIVATIONS, "gelu")
    first = scope.projection(
        {hidden: width}, width, _biases(config, "classifier_bias"), activation=activation, post_norm=norm
    )

    def declare(labels: int) -> Classifier:
        last = scope.projection({output: labels}, width, "required")
        return Classifier(pooling, (Step(first, width), Step(last, labels)))

    return declare


def _biases(config: Config, key: str) -> Presence:
    return "optional" if config.is_gguf else "required" if config.get(key, bool, False) else "none"


def _choose(config: Config, key: str, known: dict[Key, str], default: Key) -> str:
    if (value := config.get(key, type(default), default)) not in known:
        raise UnsupportedModel(f"{config.origin} has {config.spelled(key)} {value!r}, which gpucore does not run")
    return known[value]


_KEYS = {
    "hidden_act": "hidden_activation",
    "attention.layer_norm_epsilon": "norm_eps",
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "attention.sliding_window": "local_attention",
    "attention.sliding_window_pattern": "global_attn_every_n_layers",
    "rope_theta": "global_rope_theta",
    "rope_local_base_freq": "local_rope_theta",
}
_DEFAULTS = {
    "vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
    "num_attention_heads": 12, "max_position_embeddings": 8192, "norm_eps": 1e-5, "global_rope_theta": 160000.0,
}  # fmt: skip
_TENSORS = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "blk": "layers",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
    "output_norm": "final_norm",
}
MODERNBERT = Family(
    build=build,
    causal=False,
    architecture="modern-bert",
    model_type="modernbert",
    # Its published files have these, which transformers never reads.
    harmless=("layer_norm_eps", "position_embedding_type", "decoder_bias", "deterministic_flash_attn"),
    keys={**KEYS, **_KEYS},
    defaults=_DEFAULTS,
    tensors=_TENSORS,
    prefix=r"model\.",
    tokenizer="PreTrainedTokenizerFast",
)
