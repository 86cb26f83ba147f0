"""The sizes and options that all of a model's blocks share."""

import math
from typing import Self

import attrs

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.models.config import Config
from gpucore.models.parameters import Presence

_MOST_LAYERS = 1024  # the deepest models have under 200; each is declared before any tensor is looked at
_MOST_HEAD_SIZE = 1 << 16  # and so is rope's table
_ACTIVATIONS = {  # by their names in transformers
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@attrs.frozen(kw_only=True, eq=False)
class Architecture:
    name: str
    causal: bool = False
    layers: int
    width: int
    feed_forward: int
    vocabulary: int
    trained_context: int
    activation: str

    heads: int
    kv_heads: int  # fewer than `heads` with grouped-query attention (GQA)
    head_size: int
    own_attention_scale: float | None = None  # if it is not the usual one for the head size
    windows: tuple[int, ...]  # each layer's sliding window, or 0

    epsilon: float = 1e-12
    layer_norm: bool = True  # or else RMS norms
    norm_offset: float = 0  # added to each norm's stored weight
    qkv_biases: Presence = "required"
    output_biases: Presence = "required"  # of attention's last product
    feed_forward_biases: Presence = "required"

    embedding_scale: float = 1.0
    tied_embeddings: bool = False  # whether the head may share the embedding's matrix
    logit_cap: float = 0  # a soft cap, or 0 for none

    @classmethod
    def of_encoder(cls, config: Config) -> Self:
        """As BERT has it: layer norms, biases throughout, and heads that split the width."""
        plain = cls._read(config, "gelu")
        if plain.width % plain.heads:
            raise FileFormat(f"{config.origin} splits a width of {plain.width} among {plain.heads} heads, unevenly")
        config.expect("attention.head_count_kv", plain.heads)
        return attrs.evolve(plain, epsilon=config.get("attention.layer_norm_epsilon", float, plain.epsilon))

    @classmethod
    def of_decoder(cls, config: Config, *, activation: str = "silu", global_every: int | None = None) -> Self:
        """`activation` is the usual one, by its name in transformers. `global_every` is as for `Config.windows`."""
        plain = cls._read(config, activation)
        kv_heads = config.count("attention.head_count_kv", plain.heads)
        size = config.count("attention.key_length", plain.head_size)
        if plain.heads % kv_heads or size % 2 or not 0 < size < _MOST_HEAD_SIZE:
            raise FileFormat(f"{config.origin} cannot have {plain.heads} heads of {size} over {kv_heads} KV heads")
        qkv_biases = _biases(config, "attention_bias")
        return attrs.evolve(
            plain,
            causal=True,
            kv_heads=kv_heads,
            head_size=size,
            windows=config.windows(plain.layers, global_every),
            epsilon=config.number("attention.layer_norm_rms_epsilon"),
            layer_norm=False,
            qkv_biases=qkv_biases,
            # Models that were made into Llamas often lack this one, which transformers then takes for zero.
            output_biases="optional" if config.get("attention_out_bias", bool, qkv_biases != "none") else "none",
            feed_forward_biases=_biases(config, "mlp_bias"),
            tied_embeddings=config.is_gguf or config.get("tie_word_embeddings", bool, False),
        )

    @classmethod
    def _read(cls, config: Config, activation: str) -> Self:
        width, heads = config.count("embedding_length"), config.count("attention.head_count")
        layers = config.count("block_count", limit=_MOST_LAYERS)
        if (activation := config.get("hidden_act", str, activation)) not in _ACTIVATIONS:
            key = config.spelled("hidden_act")
            raise UnsupportedModel(f"{config.origin} has {key} {activation!r}; gpucore runs {', '.join(_ACTIVATIONS)}")
        return cls(
            name=config.name,
            layers=layers,
            width=width,
            feed_forward=config.count("feed_forward_length"),
            vocabulary=config.vocabulary(),
            trained_context=config.count("context_length"),
            activation=_ACTIVATIONS[activation],
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            windows=(0,) * layers,
        )

    @property
    def attention_scale(self) -> float:
        return self.own_attention_scale or 1 / math.sqrt(self.head_size)

    def window_of(self, layer: int) -> int:
        return self.windows[layer]


def _biases(config: Config, key: str) -> Presence:
    """A GGUF file has no such key, so only its tensors tell."""
    if config.is_gguf:
        return "optional"
    return "required" if config.get(key, bool, False) else "none"
