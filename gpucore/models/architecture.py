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
    causal: bool
    layers: int
    width: int
    feed_forward: int
    vocabulary: int
    trained_context: int
    activation: str

    heads: int
    kv_heads: int  # fewer than `heads` with grouped-query attention (GQA)
    head_size: int
    attention_scale: float
    windows: tuple[int, ...]  # each layer's sliding window, or 0

    epsilon: float
    layer_norm: bool = False  # or else RMS norms
    norm_offset: float = 0  # added to each norm's stored weight
    attention_biases: Presence
    feed_forward_biases: Presence

    @classmethod
    def of_decoder(cls, config: Config, *, activation: str = "silu", global_every: int | None = None) -> Self:
        """`activation` is the usual one, by its name in transformers. `global_every` is as for `Config.windows`."""
        width, heads = config.count("embedding_length"), config.count("attention.head_count")
        kv_heads = config.count("attention.head_count_kv", heads)
        head_size = config.count("attention.key_length", width // heads)
        if heads % kv_heads or head_size % 2 or not 0 < head_size < _MOST_HEAD_SIZE:
            raise FileFormat(f"{config.origin} cannot have {heads} heads of {head_size} over {kv_heads} KV heads")
        layers = config.count("block_count", limit=_MOST_LAYERS)
        return cls(
            name=config.name,
            causal=True,
            layers=layers,
            width=width,
            feed_forward=config.count("feed_forward_length"),
            vocabulary=config.vocabulary(),
            trained_context=config.count("context_length"),
            activation=_activation(config, activation),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            attention_scale=1 / math.sqrt(head_size),
            windows=config.windows(layers, global_every),
            epsilon=config.number("attention.layer_norm_rms_epsilon"),
            attention_biases="optional" if config.get("attention_bias", bool, True) else "none",
            feed_forward_biases="optional" if config.get("mlp_bias", bool, True) else "none",
        )

    @classmethod
    def of_encoder(cls, config: Config) -> Self:
        width, heads = config.count("embedding_length"), config.count("attention.head_count")
        if width % heads:
            raise FileFormat(f"{config.origin} splits a width of {width} among {heads} heads, which is not even")
        config.expect("attention.head_count_kv", heads)
        layers = config.count("block_count", limit=_MOST_LAYERS)
        return cls(
            name=config.name,
            causal=False,
            layers=layers,
            width=width,
            feed_forward=config.count("feed_forward_length"),
            vocabulary=config.vocabulary(),
            trained_context=config.count("context_length"),
            activation=_activation(config, "gelu"),
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            attention_scale=1 / math.sqrt(width // heads),
            windows=(0,) * layers,
            epsilon=config.get("attention.layer_norm_epsilon", float, 1e-12),
            layer_norm=True,
            attention_biases="required",
            feed_forward_biases="required",
        )

    def window_of(self, layer: int) -> int:
        return self.windows[layer]


def _activation(config: Config, usual: str) -> str:
    if (name := config.get("hidden_act", str, usual)) not in _ACTIVATIONS:
        key = config.spelled("hidden_act")
        raise UnsupportedModel(f"{config.origin} has {key} {name!r}; gpucore runs {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
