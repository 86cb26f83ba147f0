"""Granite MoE, Qwen3 MoE and gpt-oss."""

import gc
import shutil

import attrs
import numpy as np
import pytest

from gpucore import DtypeMismatch, FileFormat, UnsupportedModel, dtypes
from gpucore.formats import safetensors
from gpucore.llm import LLM
from support.checkpoints import Case, Twin, edit_json, reference_of, write_checkpoint
from support.decoders import allowed_kl, plain_device, random_ids
from support.families import IDS, assert_matches, checks_of
from support.llama_cpp import convert

_EXPERTS = {"expert_count": 8, "expert_used_count": 3}
_MULTIPLIERS = {"attention_multiplier": 0.06, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
GRANITE = Case(
    "granitemoe",
    {"num_local_experts": 8, "num_experts_per_tok": 3, "logits_scaling": 0.6, **_MULTIPLIERS},
    twin=Twin(
        "granitemoe",
        {
            "attention.scale": 0.06,
            "embedding_scale": 12.0,
            "residual_scale": 0.22,
            "logit_scale": 0.6,
            "attention.layer_norm_rms_epsilon": 1e-6,
            **_EXPERTS,
        },
        interleaved=True,
    ),
)


def fuse_gate_and_up(tensors):
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        halves = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)


_QWEN3 = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "head_dim": 64}
QWEN3 = Case(
    "qwen3_moe",
    _QWEN3 | {"norm_topk_prob": True},
    edit=lambda folder: edit_json(folder / "config.json", num_local_experts=None, num_experts=8, max_window_layers=2),
    twin=Twin("qwen3moe", _EXPERTS | {"expert_feed_forward_length": 96}, change=fuse_gate_and_up),
)

_YARN = {"factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 150000.0, "truncate": False}
GPT_OSS = Case(
    "gpt_oss",
    {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 160,
        "sliding_window": 20,
        "rope_parameters": {"rope_type": "yarn", **_YARN},
    },
    normal={"gate_up_proj_bias": (0, 4), "down_proj$": (0, 0.01), "sinks": (2, 2)},  # the biases reach the clamp
    twin=Twin(
        "gpt-oss",
        {
            "attention.sliding_window": 20,
            "rope.freq_base": 150000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 32,
            **_EXPERTS,
        },
    ),
    quantisation="MXFP4_MOE",
    unlike_llama_cpp="it rounds the ends of YaRN's ramp to whole pairs, whatever the file says",
)
TRUNCATED = attrs.evolve(
    GPT_OSS,
    settings=GPT_OSS.settings | {"rope_parameters": {"rope_type": "yarn", **_YARN, "truncate": True}},
    twin=None,
    unlike_llama_cpp="",
)

TestFamilies = checks_of({"granitemoe": GRANITE, "qwen3moe": QWEN3, "gpt-oss": GPT_OSS})
TestAsInLlamaCpp = pytest.mark.slow(checks_of({"gpt-oss": TRUNCATED}))


def rewrite(folder, change):
    """`change` edits the checkpoint's arrays, by name."""
    file = safetensors.Safetensors.open(path := folder / "model.safetensors")
    change(arrays := {name: file.array(name).copy() for name in file.entries})
    safetensors.write(path, arrays)


def test_qwen3_with_fused_experts_and_scores_that_are_not_renormalised(tmp_path):
    model = write_checkpoint(Case("qwen3_moe", _QWEN3), folder := tmp_path / "model")
    model.save_pretrained(folder, save_original_format=False)
    assert (
        "model.layers.0.mlp.experts.gate_up_proj" in safetensors.Safetensors.open(folder / "model.safetensors").entries
    )
    with LLM.load(folder, plain_device()) as llm:
        assert_matches(reference_of(model, IDS), llm.logits(IDS), 1e-6)


@pytest.fixture(scope="module")
def microscaled(tmp_path_factory):
    """gpt-oss as it is published, and its logits with the weights that transformers makes of those."""
    model = write_checkpoint(GPT_OSS, folder := tmp_path_factory.mktemp("mxfp4") / "model")
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantise(arrays):
        rng = np.random.default_rng(0)
        for name in [name for name in arrays if name.endswith("_proj")]:
            experts, inputs, outputs = arrays.pop(name).shape
            blocks = arrays[f"{name}_blocks"] = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
            scales = arrays[f"{name}_scales"] = rng.integers(119, 122, blocks.shape[:-1], np.uint8)
            values = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32)
            model.get_parameter(name).copy_(values)

    rewrite(folder, quantise)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"}, experts_per_token=3)
    return folder, reference_of(model, IDS)


def test_gpt_oss_keeps_mxfp4_as_it_is(microscaled, device):
    folder, reference = microscaled
    with LLM.load(folder, plain_device()) as llm:
        assert_matches(reference, llm.logits(IDS), 1e-6)
    with LLM.load(folder, device) as llm:
        assert_matches(reference, llm.logits(IDS), allowed_kl(device, "MXFP4"))
        weights = [each for each in device.allocations() if "experts" in each.name and "bias" not in each.name]
    assert 1 <= sum(each.nbytes for each in weights) / dtypes.mxfp4.nbytes((2 * 8 * 3 * 256, 160)) < 1.3


@pytest.mark.slow
def test_so_does_the_converters_file(microscaled, tmp_path):
    folder, reference = microscaled
    with LLM.load(convert(folder, tmp_path / "model.gguf"), plain_device()) as llm:
        assert_matches(reference, llm.logits(IDS), 1e-6)


@pytest.mark.parametrize(("inner", "top_k"), [(64, 8), (1024, 2)])
def test_the_plan_leaves_experts_enough_scratch(tmp_path, device, inner, top_k):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "num_hidden_layers": 3}
    experts = {"num_experts": 8, "num_experts_per_tok": top_k, "moe_intermediate_size": inner}
    write_checkpoint(Case("qwen3_moe", sizes | experts), folder := tmp_path / "model")
    gc.collect()
    before = device.memory().used
    with LLM.load(folder, device, max_sequences=4) as llm:
        device.set_budget(before + llm.plan.total)
        for seed, length in enumerate(2 * [2, 60, 125, 500]):  # the second run of a shape is recorded
            prompts = [random_ids(length, 10 * seed + index) for index in range(4 if length == 2 else 1)]
            assert all(
                reply.completion_tokens == 3 for reply in llm.generate_batch(prompts, max_tokens=3, ignore_eos=True)
            )


_UP = "model.layers.1.mlp.experts.5.up_proj.weight"
_SCALES = "model.layers.0.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("case", "settings", "error", "message"),
    [
        (QWEN3, {"num_experts_per_tok": 9}, FileFormat, "each token to 9 of 8 experts"),
        (QWEN3, {"mlp_only_layers": [1]}, UnsupportedModel, "mlp_only_layers"),
        (GPT_OSS, {"swiglu_limit": 3.0}, UnsupportedModel, "swiglu_limit"),
        (GPT_OSS, {"quantization_config": {"quant_method": "awq"}}, UnsupportedModel, "quant"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, case, settings, error, message):
    write_checkpoint(case, folder := tmp_path / "model")
    edit_json(folder / "config.json", **settings)
    with pytest.raises(error, match=message):
        LLM.load(folder, plain_device())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda arrays: arrays.pop(_UP), FileFormat, r"experts\.5\.up_proj\.weight is missing"),
        (lambda arrays: arrays.update({_UP: arrays[_UP].astype(np.float16)}), DtypeMismatch, r"5\.up_proj.* float16"),
        (lambda arrays: arrays.update({_UP.replace("5", "8"): arrays[_UP]}), UnsupportedModel, r"experts\.8\.up_proj"),
    ],
)
def test_an_odd_expert_is_refused_by_name(tmp_path, change, error, message):
    write_checkpoint(QWEN3, folder := tmp_path / "model")
    rewrite(folder, change)
    with pytest.raises(error, match=message):
        LLM.load(folder, plain_device())


def test_scales_that_do_not_fit_their_blocks_are_refused(microscaled, tmp_path):
    folder = shutil.copytree(microscaled[0], tmp_path / "model")
    rewrite(folder, lambda arrays: arrays.update({_SCALES: arrays[_SCALES][:, 1:]}))
    with pytest.raises(FileFormat, match=r"down_proj_scales .* MXFP4"):
        LLM.load(folder, plain_device())
