"""The families whose layers mostly keep a recurrent state: Qwen3.5 and LFM2."""

import json
import re

import attrs
import numpy as np
import pytest

import gpucore
from gpucore.llm import LLM
from support.checkpoints import Case, Twin, edit_json, write_twin
from support.decoders import mean_kl, plain_device
from support.families import Files, assert_matches, checks_of
from support.llama_cpp import ids_and_logits

_KEY_HEADS, _HEADS, _SIZE = 2, 4, 128
_QWEN = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 64,
    "full_attention_interval": 2, "linear_num_key_heads": _KEY_HEADS, "linear_num_value_heads": _HEADS,
    "linear_key_head_dim": _SIZE, "linear_value_head_dim": _SIZE,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2], "mrope_interleaved": True,
    },
}  # fmt: skip
_QWEN_KEYS = {
    "ssm.conv_kernel": 4, "ssm.group_count": _KEY_HEADS, "ssm.time_step_rank": _HEADS, "ssm.state_size": _SIZE,
    "ssm.inner_size": _HEADS * _SIZE, "full_attention_interval": 2, "rope.dimension_count": 16, "rope.freq_base": 1e3,
    "rope.dimension_sections": [3, 3, 2, 0],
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
    safetensors = pytest.importorskip("safetensors.numpy")
    tensors = safetensors.load_file(path := folder / "model.safetensors")
    tensors |= {
        "mtp.layers.0." + name.partition(".layers.1.")[2]: values.copy()
        for name, values in tensors.items()
        if ".layers.1." in name
    }
    tensors["mtp.fc.weight"] = np.ones((256, 512), np.float32)
    for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        tensors[f"mtp.{name}.weight"] = np.ones(256, np.float32)
    safetensors.save_file(tensors, path, {"format": "pt"})
    # Or Qwen's tokenizer class, which the converter uses, would add its own token for these.
    eos = json.loads((path := folder / "tokenizer_config.json").read_text())["eos_token"]
    edit_json(path, unk_token=eos, pad_token=eos)


def _as_first_released(folder):
    """LFM2's first config.json files."""
    training = {"block_mlp_init_scale": 1.0, "block_norm_eps": 1e-5, "block_use_swiglu": True, "use_pos_enc": True}
    sizes = {"block_ff_dim": 380, "intermediate_size": None, "full_attn_idxs": [1], "conv_dim": 256, "num_heads": 4}
    edit_json(folder / "config.json", **training, **sizes, rope_parameters=None, rope_theta=1e6, layer_types=None)


_QWEN35 = Case("qwen3_5_text", _QWEN, edit=_add_mtp, twin=Twin("qwen35", _QWEN_KEYS, change=_as_converted))
_WITH_MTP = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
_LFM2_KEYS = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2, 0], "rope.freq_base": 1e6}
_QWEN35_MOE = attrs.evolve(
    _QWEN35,
    model_type="qwen3_5_moe_text",
    settings=_QWEN | _EXPERTS,
    wrapper=("qwen3_5_moe", _VISION),
    twin=Twin("qwen35moe", _QWEN_KEYS | _EXPERT_KEYS, change=_as_converted),
)
TestHybrids = checks_of(
    {
        "qwen35": attrs.evolve(_QWEN35, unlike_llama_cpp="builds older than the converter lack its merged tensors"),
        "qwen35moe": _QWEN35_MOE,
        "lfm2": Case("lfm2", _LFM2, twin=Twin("lfm2", _LFM2_KEYS)),
    }
)


@pytest.mark.slow
def test_llama_cpp_agrees_on_a_dense_qwen_with_its_tensors_apart(tmp_path):
    files = Files(_QWEN35, tmp_path)
    path = write_twin(_QWEN35, files.folder, tmp_path / "twin.gguf")
    ids, theirs = ids_and_logits(path, "the quick brown fox " * 20, 512)
    assert mean_kl(files.logits(path, ids), theirs) < 1e-4


def test_a_multimodal_qwen_with_an_mtp_layer_and_merged_tensors(tmp_path):
    case = attrs.evolve(
        _QWEN35,
        settings=_QWEN | {"tie_word_embeddings": True, "attn_output_gate": True, "mtp_num_hidden_layers": 1},
        wrapper=("qwen3_5", _VISION | {"tie_word_embeddings": True}),
        twin=Twin("qwen35", _QWEN_KEYS | _WITH_MTP, change=_merged_with_mtp),
    )
    files = Files(case, tmp_path)
    for path in files.folder, write_twin(case, files.folder, tmp_path / "twin.gguf"):
        assert_matches(files.reference, files.logits(path), 1e-6)


def test_a_multimodal_lfm2_with_biases(tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    wrapper = "lfm2_vl", {"vision_config": tower, "projector_hidden_size": 32}
    files = Files(Case("lfm2", _LFM2 | {"conv_bias": True}, wrapper), tmp_path)
    assert_matches(files.reference, files.logits(files.folder), 1e-6)


def test_lfm2_as_first_released(tmp_path):
    files = Files(Case("lfm2", _LFM2, edit=_as_first_released), tmp_path)
    assert_matches(files.reference, files.logits(files.folder), 1e-6)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"norm_topk_prob": True, "output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"norm_topk_prob": False, "output_gate_type": "swish"}, "norm_topk_prob"),
        ({"linear_num_value_heads": 24}, "24 heads over 16 key heads"),
        ({"linear_conv_kernel_dim": 1}, "convolution of length 1"),
        ({"num_hidden_layers": 1, "layer_types": ["conv"]}, "'conv' in layer_types"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused_by_name(tmp_path, settings, text):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_text", **settings}))
    with pytest.raises(gpucore.Error, match=text):
        LLM.load(tmp_path, plain_device())
