"""Each key of a GGUF file that could change the output is honoured or refused."""

import math

import numpy as np
import pytest

import gpucore
from gpucore.formats.gguf import GGUF
from gpucore.models.checkpoint import Checkpoint
from support.decoders import defined_logits, mean_kl, random_ids
from support.gguf_models import ROPE_SCALINGS, TINY, reference_logits, write_random

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "query_pre_attn_scalar": 16}
YARN = {"rope_theta": 5e5, **ROPE_SCALINGS["yarn"]}


@pytest.fixture
def write(tmp_path):
    def write(family, keys, **changes):
        """A key that starts with a dot lies under the architecture's name."""
        name = "llama" if family == "mistral" else family
        metadata = {name + key if key[0] == "." else key: value for key, value in keys.items()}
        return write_random(tmp_path / "m.gguf", family, metadata=metadata, **SMALL | changes)

    return write


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        (".attention.causal", False),
        (".attention.rope_pattern", [True, False]),
        (".attention.max_alibi_bias", 8.0),
        (".attention.scale", 0.5),
        (".attention.key_length_swa", 8),
        (".attn_logit_softcapping", 50.0),
        (".logit_scale", 0.25),
        (".use_parallel_residual", True),
        (".rope.scaling.yarn_ext_factor", 0.5),
        (".rope.scaling.yarn_log_multiplier", 0.1),
        (".not.yet.invented", 0),
        ("prism.hadamard.version", 1),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(write, family, key, value):
    with pytest.raises(gpucore.UnsupportedModel, match=f"{key} is "):
        Checkpoint.of(GGUF.open(write(family, {key: value}, rope="yarn")), causal=True)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3"])
def test_what_converters_and_quantisers_add_changes_nothing(write, family):
    extras = {
        ".attention.causal": True,
        ".attention.layer_norm_epsilon": 1e-5,
        ".attention.scale": 0.25,
        ".expert_count": 0,
        ".expert_used_count": 0,
        ".pooling_type": 3,
        ".rope.scaling.finetuned": True,
        ".rope.scaling.original_context_length": 128,
        ".rope.scaling.type": "none",
        ".tensor_data_layout": "Meta AI original pth",
        ".vision.block_count": 27,
        ".vocab_size": 512,
        "qwen2.use_parallel_residual": True,
        "general.sampling.temp": 0.6,
        "quantize.imatrix.file": "imatrix.dat",
        "publisher.quantized_at": "noon",
    }
    wanted = defined_logits(write(family, {}), [5, 6, 7])
    np.testing.assert_array_equal(defined_logits(write(family, extras), [5, 6, 7]), wanted)


def layer_types(flags):
    return {"layer_types": ["sliding_attention" if flag else "full_attention" for flag in flags]}


@pytest.mark.parametrize(
    ("family", "keys", "changes"),
    [
        ("mistral", {".attention.sliding_window": 8}, {"sliding_window": 8, "rope": "linear"}),
        (
            "qwen3",
            {".attention.sliding_window": 8, ".attention.sliding_window_pattern": [False, True]},
            {"sliding_window": 8, "use_sliding_window": True, **layer_types([0, 1])},
        ),
        ("qwen2", {".attention.sliding_window": TINY["qwen2"]["max_position_embeddings"]}, {}),
        ("gemma3", {".attention.sliding_window_pattern": 3}, layer_types([1, 1, 0, 1, 1, 0, 1])),
        ("gemma3", {".rope.freq_base": None, ".rope.global.freq_base": 1e6, ".rope.local.freq_base": 1e4}, {}),
        ("llama", {".rope.scaling.yarn_attn_factor": 1.5}, {"rope_parameters": YARN | {"attention_factor": 1.5}}),
        (
            "llama",
            {".rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(4))},
            {"rope_parameters": YARN | {"attention_factor": 1.0}},
        ),
        ("llama", {".rope.scaling.yarn_truncate": False}, {"rope_parameters": YARN | {"truncate": False}}),
    ],
)
def test_what_is_honoured_matches_transformers(write, family, keys, changes):
    pytest.importorskip("transformers")
    path, ids = write(family, keys, **changes), random_ids(40)
    assert mean_kl(reference_logits(path, ids), defined_logits(path, ids)) < 1e-6


def test_a_window_needs_its_layers(write):
    with pytest.raises(gpucore.UnsupportedModel, match="in which layers"):
        Checkpoint.of(GGUF.open(write("qwen3", {".attention.sliding_window": 8})), causal=True)
    with pytest.raises(gpucore.FileFormat, match="7 layers, but 2 entries"):
        Checkpoint.of(GGUF.open(write("gemma3", {".attention.sliding_window_pattern": [True, False]})), causal=True)
