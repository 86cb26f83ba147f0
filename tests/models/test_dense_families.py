"""Granite, Ministral 3, SmolLM3 and Phi-3."""

import numpy as np
import pytest

import gpucore
from support.checkpoints import Case, Twin, edit_json, write_checkpoint
from support.decoders import defined_logits
from support.families import IDS, Files, assert_matches, checks_of

GRANITE = Case(
    "granite",
    {
        "attention_multiplier": 0.06,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 0.6,
        "rms_norm_eps": 0.1,  # so large that it matters
        "attention_bias": True,
        "mlp_bias": True,
    },
    twin=Twin(
        "granite",
        {
            "attention.scale": 0.06,
            "embedding_scale": 12.0,
            "residual_scale": 0.22,
            "logit_scale": 0.6,
            "attention.layer_norm_rms_epsilon": 0.1,
        },
        interleaved=True,
    ),
)

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 32}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_MISTRAL3 = "mistral3", {"vision_config": _PIXTRAL | {"num_attention_heads": 2, "patch_size": 2, "image_size": 8}}
MINISTRAL = Case(
    "ministral3",
    {"head_dim": 64, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3}},
    wrapper=_MISTRAL3,
    twin=Twin(
        "mistral3",
        {
            "rope.freq_base": 1e6,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 32,
            "rope.scaling.yarn_log_multiplier": 0.7,
            "attention.temperature_scale": 0.3,
        },
        interleaved=True,
    ),
)

SMOLLM3 = Case("smollm3", {"num_hidden_layers": 4}, twin=Twin("smollm3", {"rope.freq_base": 2e6}, interleaved=True))

_FACTORS = {"short": np.linspace(1, 2, 24), "long": np.linspace(1, 30, 24)}


def longrope(original, context):
    """As Phi-4-mini, whose file has the older keys."""
    scaling = {"type": "longrope"} | {f"{name}_factor": values.tolist() for name, values in _FACTORS.items()}
    older = {"rope_scaling": scaling, "partial_rotary_factor": 0.75, "original_max_position_embeddings": original}

    def edit(folder):
        notes = {"auto_map": {"AutoConfig": "phi3.Phi3Config"}, "full_attn_mod": 1, "lm_head_bias": False}
        edit_json(folder / "config.json", **older, **notes, rope_parameters=None)
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")

    def add_factors(tensors):
        tensors |= {f"rope_factors_{name}.weight": values for name, values in _FACTORS.items()}

    keys = {
        "rope.dimension_count": 48,
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": float(np.sqrt(1 + np.log(512 / original) / np.log(original))),
        "attention.sliding_window": 262144,
    }
    settings = older | {"rope_scaling": dict(scaling), "sliding_window": 262144, "tie_word_embeddings": True}
    return Case("phi3", settings, load={"context": context}, edit=edit, twin=Twin("phi3", keys, change=add_factors))


TestFamilies = checks_of(
    {
        "granite": GRANITE,
        "ministral3": MINISTRAL,
        "smollm3": SMOLLM3,
        "phi3 within the original context": longrope(256, None),
        "phi3 past it": longrope(64, 512),
    }
)


def test_longrope_goes_past_the_original_context_only_if_asked(tmp_path):
    files = Files(longrope(64, None), tmp_path)
    with files.load(files.folder) as llm:
        assert llm.context == 64
        with pytest.raises(gpucore.InvalidArgument, match="context"):
            llm.logits(IDS)


def test_mistral_small_is_a_mistral_within_a_mistral3(tmp_path):
    files = Files(Case("mistral", {"sliding_window": None}, wrapper=_MISTRAL3), tmp_path)
    assert_matches(files.reference, files.logits(files.folder), 1e-6)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (SMOLLM3, {"use_sliding_window": True}, "use_sliding_window"),
        (SMOLLM3, {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps"),
        (longrope(64, None), {"lm_head_bias": True}, "lm_head_bias"),
        (longrope(64, None), {"partial_rotary_factor": 0.5}, "short_factor .* 24 entries, but rope turns 16"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, case, changes, message):
    write_checkpoint(case, folder := tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(gpucore.Error, match=message):
        defined_logits(folder, IDS)
