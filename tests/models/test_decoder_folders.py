"""Decoders from Hugging Face folders: each key of config.json is honoured as transformers does, or refused."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import gpucore
from gpucore import FileFormat, UnsupportedModel
from gpucore.cli import main
from gpucore.formats import safetensors
from gpucore.llm import LLM
from support.decoders import VARIANTS, defined_logits, mean_kl, plain_device, random_ids
from support.encoder_models import edit_json, edit_tensors, write_json
from support.fuzzing import fuzz
from support.gguf_models import ROPE_SCALINGS, write_random
from support.hf_decoders import write_decoder_folder

IDS = random_ids(40)
SMALL = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
YARN = ROPE_SCALINGS["yarn"]


@pytest.fixture
def write(tmp_path):
    def write(family, *arguments, config=(), without=(), **options):
        """`config` and `without` edit config.json once the weights are written."""
        folder = write_decoder_folder(tmp_path / "model", family, *arguments, **SMALL | options)
        values = json.loads((folder / "config.json").read_text()) | dict(config)
        write_json(folder / "config.json", {key: value for key, value in values.items() if key not in without})
        return folder

    return write


def assert_matches_transformers(folder, original=None):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(original or folder, dtype=torch.float32)
    wanted = model(torch.tensor([IDS])).logits[0].detach().numpy()
    assert mean_kl(wanted, defined_logits(folder, IDS)) < 1e-6


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers(write, variant):
    family, changes = VARIANTS[variant]
    assert_matches_transformers(write(family, "BF16", **changes))


@pytest.mark.parametrize(
    ("family", "config", "without"),
    [
        ("llama", {"rope_theta": 300}, ["rope_parameters"]),
        ("llama", {"rope_scaling": ROPE_SCALINGS["llama3"]}, ["rope_parameters", "rms_norm_eps"]),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, []),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 8, "truncate": False}}, []),
        ("llama", {"hidden_act": "relu", "notes": "free", "rope_interleaved": False, "pretraining_tp": 2}, []),
        ("llama", {"_flash_attn_2_enabled": True}, []),
        ("mistral", {"sliding_window": 8}, []),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}, []),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}, []),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}, ["rope_parameters"]),
        (
            "qwen3",
            {"sliding_window": 8, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
            [],
        ),
        ("gemma3", {"sliding_window_pattern": 3, "query_pre_attn_scalar": 24}, ["tie_word_embeddings"]),
        ("gemma3", {"rope_local_base_freq": 50, "rope_scaling": ROPE_SCALINGS["linear"]}, ["rope_parameters"]),
    ],
)
def test_older_and_rarer_settings_match_transformers(write, family, config, without):
    assert_matches_transformers(write(family, config=config, without=without))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_with_a_vision_tower_is_its_language_model(write, prefix):
    folder = write("gemma3")
    wanted, file = defined_logits(folder, IDS), safetensors.Safetensors.open(folder / "model.safetensors")
    tensors = {prefix + name.removeprefix("model."): file.array(name) for name in file.entries}
    safetensors.write(file.path, tensors | {"vision_tower.head.weight": np.ones((2, 2), np.float32)})
    text = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", {"model_type": "gemma3", "text_config": text, "vision_config": {}})
    np.testing.assert_array_equal(defined_logits(folder, IDS), wanted)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "F32"), ("qwen3", "F16"), ("gemma3", "BF16")])
def test_shards_on_a_device_give_what_the_gguf_does(tmp_path, device, family, dtype):
    folder = write_decoder_folder(tmp_path / "model", family, dtype, shards=3)
    twin = write_random(tmp_path / "twin.gguf", family, dtype)
    with LLM.load(folder, device, context=128) as llm:
        assert mean_kl(defined_logits(folder, IDS), llm.logits(IDS)) < 1e-4
        assert mean_kl(defined_logits(twin, IDS), llm.logits(IDS)) < (1e-3 if dtype == "BF16" else 1e-4)  # its norms
        assert len(llm.chat([{"role": "user", "content": "hi"}], max_tokens=3, ignore_eos=True).wait().tokens) == 3
        llm.check_residency()


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"model_type": "mamba"}, UnsupportedModel, "model_type 'mamba'; gpucore runs .*llama"),
        ({"model_type": "bert"}, UnsupportedModel, "is an encoder; load it with .*Embedder"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedModel, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, UnsupportedModel, "auto_map"),
        ({"rope_scaling": {"rope_type": "longrope"}}, UnsupportedModel, "'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, UnsupportedModel, "'dynamic'"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, UnsupportedModel, "mscale"),
        ({"rope_scaling": {"rope_type": "linear"}}, FileFormat, "factor in rope_scaling"),
        ({"partial_rotary_factor": 0.5}, UnsupportedModel, "partial_rotary_factor"),
        ({"sliding_window": 8}, UnsupportedModel, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, UnsupportedModel, "'linear_attention'"),
        ({"attn_logit_softcapping": 50.0}, UnsupportedModel, "attn_logit_softcapping"),
        ({"final_logit_softcapping": 2.0}, UnsupportedModel, "final_logit_softcapping"),
        ({"model_type": "other", "text_config": {"model_type": "llama"}}, UnsupportedModel, "model_type 'other'"),
        ({"quantization_config": {"skip": ["layer"] * 900}}, UnsupportedModel, "quantization_config .{,200}, which"),
        ({"hidden_size": None}, FileFormat, "hidden_size is missing"),
        ({"residual_multiplier": 0.2}, UnsupportedModel, "residual_multiplier"),
        ({"num_local_experts": 8}, UnsupportedModel, "num_local_experts"),
        ({"is_causal": False}, UnsupportedModel, "is_causal"),
        ({"hidden_act": "mish"}, UnsupportedModel, "hidden_act 'mish'"),
        ({"hidden_size": "96"}, FileFormat, "hidden_size .* must be int"),
        ({"num_key_value_heads": 3}, FileFormat, "over 3 KV heads"),
    ],
)
def test_settings_are_refused_by_name_before_any_weights_are_needed(write, config, error, message):
    folder = write("llama", config=config)
    (folder / "model.safetensors").unlink()
    with pytest.raises(error, match=message):
        LLM.load(folder, plain_device())


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ({"lm_head.weight": None}, FileFormat, "lm_head.weight is missing"),
        ({"model.norm.weight": np.ones(5, np.float32)}, gpucore.ShapeMismatch, r"norm.weight .* \(5,\)"),
        ({"model.norm.weight": np.ones(96, np.int8)}, gpucore.DtypeMismatch, "norm.weight .* is int8"),
        ({"model.embed_tokens.weight": None}, FileFormat, "embed_tokens.weight is missing"),
        ({"norm.weight": np.ones(96, np.float32)}, FileFormat, "norm.weight, which name the same tensor"),
        ({"score.weight": np.ones((1, 96), np.float32)}, UnsupportedModel, "tensor score.weight"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(64, np.float32)}, UnsupportedModel, "up_proj.bias"),
    ],
)
def test_tensors_are_refused_by_name_before_a_device_is_needed(write, tensors, error, message):
    edit_tensors(folder := write("llama"), tensors)
    with pytest.raises(error, match=message):
        LLM.load(folder, "no such device")


def test_a_tokenizer_is_refused_before_any_weights_are_needed(write):
    folder = write("llama")
    (folder / "model.safetensors").unlink()
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(FileFormat, match=r"tokenizer\.json"):
        LLM.load(folder, plain_device())


def test_a_bias_that_the_settings_call_for_is_not_taken_for_zero(write):
    edit_tensors(folder := write("qwen2"), {"model.layers.1.self_attn.k_proj.bias": None})
    with pytest.raises(FileFormat, match=r"k_proj\.bias is missing"):
        LLM.load(folder, plain_device())


@pytest.mark.parametrize(("family", "product"), [("qwen2", "self_attn.o_proj"), ("mistral", "mlp.down_proj")])
def test_a_bias_that_transformers_would_drop_is_refused(write, family, product):
    folder = write(family, config={"attention_bias": family == "qwen2", "mlp_bias": True})
    edit_tensors(folder, {f"model.layers.0.{product}.bias": np.ones(96, np.float32)})
    with pytest.raises(UnsupportedModel, match=f"{product}.bias"):
        LLM.load(folder, plain_device())


def test_a_tied_matrix_may_be_saved_under_either_name(write):
    folder = write("gemma3")
    wanted = defined_logits(folder, IDS)
    words = safetensors.Safetensors.open(folder / "model.safetensors").array("model.embed_tokens.weight").copy()
    edit_tensors(folder, {"model.embed_tokens.weight": None, "lm_head.weight": words})
    np.testing.assert_array_equal(defined_logits(folder, IDS), wanted)


@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_is_refused_with_its_model_or_alone(write, alone):
    write_json((folder := write("llama")) / "adapter_config.json", {"peft_type": "LORA"})
    if alone:
        (folder / "config.json").unlink()
    with pytest.raises(UnsupportedModel, match="PEFT adapter; merge it"):
        LLM.load(folder, plain_device())


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_one_file_of_a_folder_points_to_the_folder(write, name):
    with pytest.raises(FileFormat, match="name its folder"):
        LLM.load(write("llama") / name, plain_device())


def test_a_mutated_config_is_read_or_refused(write):
    folder = write("gemma3", rope="yarn")
    edit_json(folder / "config.json", layer_types=["sliding_attention"] * 7)
    (sample := folder / "sample").write_bytes((folder / "config.json").read_bytes())
    assert 0 < fuzz("support.decoders:read_config", sample, 400) < 400


def test_the_commands_take_a_folder(write):
    folder = write("qwen3")
    with LLM.load(folder, "cpu") as llm:
        wanted = llm.generate("hi", max_tokens=4).wait().text
        reply = llm.chat([{"role": "user", "content": "hi"}], max_tokens=4).wait().text
    options = ["-n", "4", "-t", "0", "--device", "cpu"]
    assert wanted in CliRunner().invoke(main, ["generate", str(folder), "hi", *options]).stdout
    assert reply.strip() in CliRunner().invoke(main, ["chat", str(folder), *options], input="hi\n").stdout
