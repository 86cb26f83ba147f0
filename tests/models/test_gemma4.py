"""Gemma 4: dense, with experts, and with per-layer embeddings and shared keys and values."""

import numpy as np
import pytest

from support.checkpoints import Case, Twin, edit_json
from support.decoders import defined_logits, random_ids
from support.families import checks_of
from support.gguf_models import write_random
from support.hf_decoders import write_decoder_folder

_LOCAL = [True, False, True, False]
_SETTINGS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention" if local else "full_attention" for local in _LOCAL],
    "sliding_window": 24,
    "head_dim": 64,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
_KEYS = {
    "attention.sliding_window": 24,
    "attention.sliding_window_pattern": _LOCAL,
    "attention.key_length_swa": 64,
    "attention.value_length_swa": 64,
    "rope.dimension_count": 128,
    "rope.dimension_count_swa": 64,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 1e4,
    "final_logit_softcapping": 4.0,
}


def add_divisors(tensors):
    tensors["rope_freqs.weight"] = np.where(np.arange(64) < 16, 1, 1e30)
    tensors.setdefault("blk.2.attn_k_norm.weight", np.ones(64))  # the first files had it even where keys are shared


def gemma4(settings, keys, *, model_type="gemma4_text", **more):
    normal = {r"[qk]_norm": (0.4, 0.1), r"router\.scale": (30, 8)}  # the scores are not scaled, and the router's are
    twin = Twin("gemma4", _KEYS | keys, change=add_divisors)
    return Case(model_type, _SETTINGS | settings, normal=normal, vocabulary="gemma3", twin=twin, **more)


def as_first_saved(folder):
    """With a key for the global layers' sizes, in place of a list."""
    edit_json(folder / "config.json", per_layer_config=None, global_head_dim=128, num_global_key_value_heads=1)


_K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, {"attention.head_count_kv": [2, 1, 2, 1]}
DENSE = gemma4(*_K_IS_V, model_type="gemma4_unified_text", wrapper=("gemma4_unified", {}))
EXPERTS = gemma4(
    _K_IS_V[0] | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96},
    _K_IS_V[1] | {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 96},
    edit=as_first_saved,
)
SMALL = gemma4(
    {
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": 512,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    {
        "embedding_length_per_layer_input": 64,
        "attention.shared_kv_layers": 2,
        "feed_forward_length": [256, 256, 512, 512],
    },
    wrapper=("gemma4", {}),
)

TestGemma4 = checks_of({"dense": DENSE, "experts": EXPERTS, "per-layer embeddings": SMALL})


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_suppressed_tokens_are_never_generated(tmp_path, family):
    ids, options = random_ids(8), {"final_logit_softcapping": 30.0} if family == "gemma3" else {}
    usual = defined_logits(write_random(tmp_path / "usual.gguf", family, **options), ids)
    likeliest = usual.argmax(1).tolist()
    keys = {"tokenizer.ggml.suppress_tokens": [*likeliest, 9999]}
    logits = defined_logits(write_random(tmp_path / "suppressing.gguf", family, metadata=keys, **options), ids)
    assert logits[:, likeliest].max() <= -30
    np.testing.assert_array_equal(np.delete(logits, likeliest, 1), np.delete(usual, likeliest, 1))


def test_a_folder_lists_them_in_its_generation_config(tmp_path):
    edit_json(write_decoder_folder(tmp_path, "llama") / "generation_config.json", suppress_tokens=[7, 300])
    assert np.flatnonzero(defined_logits(tmp_path, [5])[0] < -30).tolist() == [7, 300]
