"""Gemma 4's language model: Gemma 3's layers, with larger heads in those that see the whole context.

Some sizes add experts beside the feed-forward. The smallest have per-layer embeddings, and their later layers read the
keys and values of earlier ones.
"""

import functools

import attrs

from gpucore.core.errors import FileFormat
from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, ExpertSizes, FeedForward, LayerEnd, LayerInputs, MixtureOfExperts, Scope
from gpucore.models.config import Config
from gpucore.models.families.gemma3 import GEMMA3
from gpucore.models.family import Family
from gpucore.models.model import Layer, Model
from gpucore.models.names import EXPERT_KEYS
from gpucore.models.parameters import Computed, Stored
from gpucore.ops import Norm, SharedExpert


def build(config: Config) -> Model:
    config.expect("use_bidirectional_attention", "vision")  # which leaves text causal
    usual = Architecture.of_decoder(config, activation="gelu_pytorch_tanh", global_every=6)
    owners = usual.layers - config.count("attention.shared_kv_layers", 0, limit=usual.layers)  # of a cache
    keys_as_values = config.get("attention_k_eq_v", bool, False)
    architecture = _architecture(config, usual, owners, keys_as_values)
    ropes = functools.cache(lambda head_size: config.ropes(head_size, sliding_base=1e4))
    last_owner = {window: index for index, window in enumerate(architecture.windows[:owners])}
    if len(last_owner) != len(set(architecture.windows)):
        raise FileFormat(f"{config.origin} has layers that share the keys and values of no earlier layer of their type")
    has_experts = config.count("expert_count", 0) if config.is_gguf else config.get("enable_moe_block", bool, False)
    experts = ExpertSizes.read(config) if has_experts else None
    input_size = config.count("embedding_length_per_layer_input", 0)

    def layer(scope: Scope) -> Layer:
        lacks_values = not config.has_tensor(scope.name("attn_v")) if config.is_gguf else keys_as_values
        attention = Attention.declare(
            scope,
            ropes(scope.architecture.head_size),
            norm="attn_norm",
            branch_norm="post_attention_norm",
            qk_norm=True,
            v_norm=True,
            keys_as_values=lacks_values and not scope.window,
            shares=None if scope.index < owners else last_owner[scope.window],
        )
        dense = FeedForward.declare(scope, norm="ffn_norm", branch_norm="post_ffw_norm")
        end = LayerEnd.declare(scope, input_size)
        if experts and not input_size:  # only the scale follows the experts, whose op applies it with no more launches
            return Layer(attention, attrs.evolve(_mixture(scope, experts), scale=end.scale))
        return Layer(attention, _mixture(scope, experts) if experts else dense, end)

    inputs = LayerInputs.declare(Scope(architecture), input_size) if input_size else None
    return attrs.evolve(Model.decoder(architecture, layer), layer_inputs=inputs)


def _architecture(config: Config, usual: Architecture, owners: int, keys_as_values: bool) -> Architecture:
    """GGUF and transformers list what differs by layer, but the first config.json files have a key for each rule."""
    if usual.windows[-1] and not config.is_gguf:
        usual = attrs.evolve(usual, windows=(*usual.windows[:-1], 0))  # as transformers has it
    local = config.count("attention.key_length_swa", usual.head_size)
    full = config.count("global_head_dim", usual.head_size)
    full_kv_heads = config.count("num_global_key_value_heads", usual.kv_heads)
    sizes = config.per_layer("attention.key_length", int) or [local if window else full for window in usual.windows]
    by_layer = {"head_size": sizes}
    if keys_as_values and not config.per_layer("attention.head_count_kv", int):
        by_layer["kv_heads"] = [usual.kv_heads if window else full_kv_heads for window in usual.windows]
    if config.get("use_double_wide_mlp", bool, False):
        by_layer["feed_forward"] = [usual.feed_forward * (1 + (index >= owners)) for index in range(usual.layers)]
    sharing = "|".join(map(str, range(owners, usual.layers)))
    return attrs.evolve(
        usual.varying(config, **by_layer),
        own_attention_scale=1.0,
        embedding_scale=usual.width**0.5,
        logit_cap=config.number("final_logit_softcapping", 0),
        spare=rf"^(blk|layers)\.({sharing})\.(attn_|self_attn\.)[kv][._]",  # the first files had these, unused
    )


def _mixture(scope: Scope, sizes: ExpertSizes) -> MixtureOfExperts:
    """The dense feed-forward is their shared expert. The router, the experts and that each have a norm."""
    about = scope.architecture
    block = MixtureOfExperts.declare(scope, sizes, norm="pre_ffw_norm_2")
    dense = FeedForward.declare(scope, norm="ffn_norm", branch_norm="post_ffw_norm_1")
    weight = Computed((Stored(scope.name("ffn_gate_inp", "scale"), (about.width,)),), lambda x: x / about.width**0.5)
    scales = Computed((Stored(scope.name("ffn_down_exps", "scale"), (sizes.count,), optional=True),), lambda x: x)
    return attrs.evolve(
        block,
        router=attrs.evolve(block.router, norm=Norm(weight, epsilon=about.epsilon), scales=scales),
        shared=SharedExpert(dense.up, dense.down),
        shared_inner=dense.inner_width,
        routed_norm=scope.norm("post_ffw_norm_2"),
        branch_norm=scope.norm("post_ffw_norm"),
    )


_KEYS = {
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_theta": 1e4},
}
_DEFAULTS = {
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
    "max_position_embeddings": 131072, "sliding_window": 512, "rope_parameters": _ROPES, "tie_word_embeddings": True,
    "rms_norm_eps": 1e-6, "hidden_size_per_layer_input": 256,
}  # fmt: skip
_TENSORS = {
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}
GEMMA4 = Family(
    build=build,
    architecture="gemma4",
    model_type="gemma4_text",
    wrappers=("gemma4",),
    keys={**EXPERT_KEYS, **GEMMA3.keys, **_KEYS},
    defaults=_DEFAULTS,
    fixed={"mlp_bias": False},
    tensors={**GEMMA3.tensors, **_TENSORS},
)
UNIFIED = attrs.evolve(  # the 12B, which in GGUF is a gemma4
    GEMMA4,
    architecture=None,
    model_type="gemma4_unified_text",
    wrappers=("gemma4_unified",),
    defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    fixed={"mlp_bias": False, "hidden_size_per_layer_input": 0, "enable_moe_block": False},
)
