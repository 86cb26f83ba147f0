"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, ExpertSizes, MixtureOfExperts, Scope
from gpucore.models.blocks.experts import Forms
from gpucore.models.config import Config
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import DECODER_TENSORS, EXPERT_KEYS, WINDOW_KEYS
from gpucore.models.parameters import Stored
from gpucore.ops import SWIGLU_LIMIT, SWIGLU_SLOPE


def build(config: Config) -> Model:
    config.expect("swiglu_alpha", SWIGLU_SLOPE)
    config.expect("swiglu_limit", SWIGLU_LIMIT)
    architecture = Architecture.of_decoder(config, global_every=2)
    sizes = ExpertSizes.read(config, architecture.feed_forward)
    ropes, forms = config.ropes(architecture.head_size), _in_safetensors(sizes, architecture.width)

    def layer(scope: Scope) -> Layer:
        attention = Attention.declare(scope, ropes, norm="attn_norm", sinks=True)
        experts = MixtureOfExperts.declare(
            scope, sizes, norm="post_attention_norm", activation="clamped_swiglu", biases=True, forms=forms
        )
        return Layer(attention, experts)

    return Model.decoder(architecture, layer)


def _in_safetensors(sizes: ExpertSizes, width: int) -> Forms:
    """The rows of the gate and the up projection alternate. A matrix is MXFP4, or else it is transposed."""
    count, inner, forms = sizes.count, sizes.inner, {}
    for name, stored, outputs, inputs, rows in [
        ("ffn_gate_exps", "mlp.experts.gate_up_proj", 2 * inner, width, range(0, 2 * inner, 2)),
        ("ffn_up_exps", "mlp.experts.gate_up_proj", 2 * inner, width, range(1, 2 * inner, 2)),
        ("ffn_down_exps", "mlp.experts.down_proj", width, inner, None),
    ]:
        forms[f"{name}.bias"] = [Stored(f"{stored}_bias", (count, outputs, 1), rows=rows)]
        forms[f"{name}.weight"] = [
            Stored(f"{stored}_blocks", (count, outputs, inputs), rows=rows),
            Stored(stored, (count, inputs, outputs), transposed=True, rows=rows),
        ]
    return forms


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "num_local_experts": 128, "num_experts_per_tok": 4, "head_dim": 64, "num_key_value_heads": 8,
    "sliding_window": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "attention_bias": True,
    "rope_theta": 150000.0, "rope_parameters": _YARN,
}  # fmt: skip
_TENSORS = {
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
}
GPT_OSS = Family(
    build=build,
    harmless=("experts_per_token",),  # OpenAI's own name for num_experts_per_tok
    architecture="gpt-oss",
    gguf_defaults={"rope.scaling.yarn_truncate": False},  # the first files have no such key
    model_type="gpt_oss",
    quantizations=("mxfp4",),
    keys={**WINDOW_KEYS, **EXPERT_KEYS},
    defaults=_DEFAULTS,
    tensors=DECODER_TENSORS | _TENSORS,
)
