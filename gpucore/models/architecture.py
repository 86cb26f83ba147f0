"""The sizes and options that all of a model's blocks share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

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
    recurrent: Sequence[bool] = ()  # in a hybrid, whether each layer has a recurrence in place of attention
    by_layer: Mapping[str, Sequence[Any]] = attrs.Factory(dict)  # for the fields that differ, which hold the largest

    epsilon: float = 1e-12
    layer_norm: bool = True  # or else RMS norms
    norm_offset: float = 0  # added to each norm's stored weight
    norm_biases: Presence = "required"  # of layer norms
    qkv_biases: Presence = "required"
    output_biases: Presence = "required"  # of attention's last product
    feed_forward_biases: Presence = "required"

    embedding_scale: float = 1.0
    tied_embeddings: bool = False  # whether the head may share the embedding's matrix
    logit_divisor: float = 1.0
    logit_cap: float = 0  # a soft cap, or 0 for none
    suppressed: tuple[int, ...] = ()  # ids that get the lowest of logits
    fused: Mapping[str, str] = attrs.Factory(dict)  # the one tensor that holds a product's matrices, by their first
    spare: str = ""  # the pattern found in the names of tensors that are left unloaded, as the files spell them

    @classmethod
    def of_encoder(cls, config: Config) -> Self:
        """As BERT has it: layer norms, biases throughout, and heads that split the width."""
        plain = cls._read(config, "gelu", dense=True)
        if plain.width % plain.heads:
            raise FileFormat(f"{config.origin} splits a width of {plain.width} among {plain.heads} heads, unevenly")
        config.expect("attention.head_count_kv", plain.heads)
        return attrs.evolve(plain, epsilon=config.get("attention.layer_norm_epsilon", float, plain.epsilon))

    @classmethod
    def of_decoder(
        cls,
        config: Config,
        *,
        activation: str = "silu",
        global_every: int | None = None,
        recurrent: str = "",
        dense: bool = True,
        mtp: bool = False,
    ) -> Self:
        """`activation` is the usual one, by its name in transformers, and `recurrent` a hybrid's other type of layer.

        `global_every` is as for `Config.windows`. One that is not `dense` needs no size for its feed-forward. With
        `mtp` the files may end in layers for multi-token prediction, which are left out.
        """
        plain = cls._read(config, activation, dense=dense)
        sizes = [config.count("attention.key_length", plain.head_size)] * plain.layers
        plain = plain.varying(config, kv_heads=config.counts("attention.head_count_kv", plain.heads), head_size=sizes)
        layers = plain.layers - (config.count("nextn_predict_layers", 0, limit=plain.layers) if mtp else 0)
        ahead = [r"^mtp\.", *(rf"^blk\.{layer}\." for layer in range(layers, plain.layers))]
        qkv_biases = _biases(config, "attention_bias")
        return attrs.evolve(
            plain,
            causal=True,
            layers=layers,
            recurrent=config.recurrent(recurrent) if recurrent else (),
            windows=config.windows(plain.layers, global_every)[:layers],
            epsilon=config.number("attention.layer_norm_rms_epsilon"),
            layer_norm=False,
            qkv_biases=qkv_biases,
            # Models that were made into Llamas often lack this one, which transformers then takes for zero.
            output_biases="optional" if config.get("attention_out_bias", bool, qkv_biases != "none") else "none",
            feed_forward_biases=_biases(config, "mlp_bias"),
            tied_embeddings=config.is_gguf or config.get("tie_word_embeddings", bool, False),
            suppressed=tuple(id for id in config.suppressed() if type(id) is int and 0 <= id < plain.vocabulary),
            spare="|".join(ahead) if mtp else "",
        )

    @classmethod
    def _read(cls, config: Config, activation: str, *, dense: bool) -> Self:
        width, heads = config.count("embedding_length"), config.count("attention.head_count")
        layers = config.count("block_count", limit=_MOST_LAYERS)
        if (activation := config.get("hidden_act", str, activation)) not in _ACTIVATIONS:
            key = config.spelled("hidden_act")
            raise UnsupportedModel(f"{config.origin} has {key} {activation!r}; gpucore runs {', '.join(_ACTIVATIONS)}")
        feed_forward = config.counts("feed_forward_length", None if dense else 0)
        return cls(
            name=config.name,
            layers=layers,
            width=width,
            feed_forward=max(feed_forward),
            vocabulary=config.vocabulary(),
            trained_context=config.usable_context(),
            activation=_ACTIVATIONS[activation],
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            windows=(0,) * layers,
            by_layer={"feed_forward": feed_forward} if len(set(feed_forward)) > 1 else {},
        )

    @property
    def attention_scale(self) -> float:
        return self.own_attention_scale or 1 / math.sqrt(self.head_size)

    def varying(self, config: Config, **by_layer: Sequence[int]) -> Self:
        """With a value for each layer in some of its sizes."""
        largest: dict[str, Any] = {field: max(values) for field, values in by_layer.items()}
        differing = {field: values for field, values in {**self.by_layer, **by_layer}.items() if len(set(values)) > 1}
        varied = attrs.evolve(self, by_layer=differing, **largest)
        for layer in map(varied.of_layer, range(self.layers if differing else 1)):
            kv_heads, size = layer.kv_heads, layer.head_size
            if (kv_heads and self.heads % kv_heads) or size % 2 or not 0 < size < _MOST_HEAD_SIZE:
                raise FileFormat(f"{config.origin} cannot have {self.heads} heads of {size} over {kv_heads} KV heads")
        return varied

    def of_layer(self, layer: int) -> Self:
        """With that layer's own sizes."""
        own = {field: values[layer] for field, values in self.by_layer.items()}
        return attrs.evolve(self, **own) if own else self


def _biases(config: Config, key: str) -> Presence:
    """A GGUF file has no such key, so only its tensors tell."""
    if config.is_gguf:
        return "optional"
    return "required" if config.get(key, bool, False) else "none"
