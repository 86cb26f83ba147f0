"""Small hybrid models. `write_checkpoint(CASES["qwen35"], folder)` makes one."""

import re

import attrs
import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import Case, Twin, edit_json
from support.gguf_models import TINY, generated_vocabulary, write_file

_KEY_HEADS, _HEADS, _SIZE = 2, 4, 128
_QWEN = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 64,
    "linear_num_key_heads": _KEY_HEADS, "linear_num_value_heads": _HEADS,
    "linear_key_head_dim": _SIZE, "linear_value_head_dim": _SIZE,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2], "mrope_interleaved": True,
    },
}  # fmt: skip
_QWEN_KEYS = {
    "ssm.conv_kernel": 4, "ssm.group_count": _KEY_HEADS, "ssm.time_step_rank": _HEADS, "ssm.state_size": _SIZE,
    "ssm.inner_size": _HEADS * _SIZE, "full_attention_interval": 2, "rope.dimension_count": 16, "rope.freq_base": 1e3,
}  # fmt: skip
_EXPERTS = {
    "intermediate_size": None, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}  # fmt: skip
_EXPERT_KEYS = {
    "expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 256,
    "expert_shared_feed_forward_length": 256,
}  # fmt: skip
_VISION = {"vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 256}}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "intermediate_size": 380}


def _as_converted(tensors):
    """llama.cpp's converter tiles the value heads, adds 1 to most norms, and works out the rate of decay."""
    order = np.arange(_HEADS).reshape(_KEY_HEADS, -1).T.reshape(-1)
    rows, keys = (order[:, None] * _SIZE + np.arange(_SIZE)).reshape(-1), 2 * _KEY_HEADS * _SIZE
    channels = np.concatenate([np.arange(keys), keys + rows])
    changes = {
        "attn_qkv|ssm_conv1d": lambda values: values[channels],
        "attn_gate": lambda values: values[rows],
        "ssm_beta|ssm_alpha|ssm_dt": lambda values: values[order],
        "ssm_a$": lambda values: -np.exp(values[order]),
        "ssm_out": lambda values: values[:, rows],
        "(?<!ssm_)norm": lambda values: values + 1,
    }
    for pattern, change in changes.items():
        tensors |= {name: change(values) for name, values in tensors.items() if re.search(pattern, name)}


def _merged_with_mtp(tensors):
    """As newer converters write it."""
    _as_converted(tensors)
    for layer in "blk.0", "blk.2":
        for merged, parts in (
            ("attn_qkv_gate", ["attn_qkv", "attn_gate"]),
            ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ):
            tensors[f"{layer}.{merged}.weight"] = np.vstack([tensors.pop(f"{layer}.{part}.weight") for part in parts])
    tensors |= {name.replace("blk.1", "blk.3"): values for name, values in tensors.items() if "blk.1" in name}
    tensors["blk.3.nextn.eh_proj.weight"] = np.ones((256, 512))


def _add_mtp(folder):
    """The released checkpoints have a layer for multi-token prediction, which transformers does not write."""
    tensors = load_file(path := folder / "model.safetensors")
    tensors |= {
        "mtp.layers.0." + name.partition(".layers.1.")[2]: values.copy()
        for name, values in tensors.items()
        if ".layers.1." in name
    }
    tensors["mtp.fc.weight"] = np.ones((256, 512), np.float32)
    for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        tensors[f"mtp.{name}.weight"] = np.ones(256, np.float32)
    save_file(tensors, path, {"format": "pt"})


def _as_first_released(folder):
    """LFM2's first config.json files, less what the converter cannot do without."""
    training = {"block_mlp_init_scale": 1.0, "block_norm_eps": 1e-5, "block_use_swiglu": True, "use_pos_enc": True}
    sizes = {"block_ff_dim": 380, "intermediate_size": None, "full_attn_idxs": [1], "conv_dim": 256, "num_heads": 4}
    edit_json(folder / "config.json", **training, **sizes, rope_parameters=None, rope_theta=1e6, layer_types=None)


_QWEN35 = Case("qwen3_5_text", _QWEN, edit=_add_mtp, twin=Twin("qwen35", _QWEN_KEYS, change=_as_converted))
_WITH_MTP = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
_LFM2_KEYS = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2, 0], "rope.freq_base": 1e6}
CASES = {
    "qwen35": _QWEN35,
    "qwen35 with images": attrs.evolve(
        _QWEN35,
        settings=_QWEN | {"tie_word_embeddings": True, "attn_output_gate": True, "mtp_num_hidden_layers": 1},
        wrapper=("qwen3_5", _VISION | {"tie_word_embeddings": True}),
        twin=Twin("qwen35", _QWEN_KEYS | _WITH_MTP, change=_merged_with_mtp),
    ),
    "qwen35moe": attrs.evolve(
        _QWEN35,
        model_type="qwen3_5_moe_text",
        settings=_QWEN | _EXPERTS,
        wrapper=("qwen3_5_moe", _VISION),
        twin=Twin("qwen35moe", _QWEN_KEYS | _EXPERT_KEYS, change=_as_converted),
    ),
    "lfm2": Case("lfm2", _LFM2, twin=Twin("lfm2", _LFM2_KEYS)),
    "lfm2 as first released, with biases": Case("lfm2", _LFM2 | {"conv_bias": True}, edit=_as_first_released),
}


def write_lfm2(path, context=512):
    """A GGUF file with random weights, which needs no torch. Of its three layers, the middle one has attention."""
    rng, width, size = np.random.default_rng(0), 256, 64
    shapes = {"token_embd": (512, width), "token_embd_norm": (width,)}
    for layer, kv_heads in enumerate(_LFM2_KEYS["attention.head_count_kv"]):
        own = dict.fromkeys(["attn_norm", "ffn_norm"], (width,))
        own |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (width, width))
        if kv_heads:
            own |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
            own |= dict.fromkeys(["attn_k", "attn_v"], (kv_heads * size, width))
            own |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (size,))
        else:
            own |= {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
            own["shortconv.conv"] = width, 3
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {
        f"{name}.weight": (rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32), "F32")
        for name, shape in shapes.items()
    }
    keys = {
        "context_length": context, "embedding_length": width, "feed_forward_length": width, "block_count": 3,
        "attention.head_count": width // size, "attention.layer_norm_rms_epsilon": 1e-5,
    }  # fmt: skip
    metadata = {f"lfm2.{key}": value for key, value in (keys | _LFM2_KEYS).items()}
    return write_file(path, metadata | {"general.architecture": "lfm2"} | generated_vocabulary(TINY["llama"]), tensors)
