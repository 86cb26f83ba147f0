"""Qwen2 (with 2.5), whose queries, keys and values have biases, and Qwen3, which has QK norms instead."""

from functools import partial

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, FeedForward, Scope
from gpucore.models.config import Config
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import WINDOW_KEYS


def build(config: Config, *, qk_norm: bool) -> Model:
    architecture = Architecture.of_decoder(config)
    ropes = config.ropes(architecture.head_size)

    def layer(scope: Scope) -> Layer:
        attention = Attention.declare(scope, ropes, norm="attn_norm", qk_norm=qk_norm)
        return Layer(attention, FeedForward.declare(scope, norm="ffn_norm"))

    return Model.decoder(architecture, layer)


_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
QWEN2 = Family(
    build=partial(build, qk_norm=False),
    architecture="qwen2",
    harmless=("use_parallel_residual",),  # early converters wrote that, untruly
    model_type="qwen2",
    keys=WINDOW_KEYS,
    defaults=_DEFAULTS,
    fixed={"attention_bias": True, "attention_out_bias": False, "mlp_bias": False},
)
QWEN3 = Family(
    build=partial(build, qk_norm=True),
    architecture="qwen3",
    model_type="qwen3",
    keys=WINDOW_KEYS,
    defaults=_DEFAULTS | {"head_dim": 128},
    fixed={"mlp_bias": False},
)
