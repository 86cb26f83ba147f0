"""The NumPy definitions match transformers, and every device matches the definitions."""

import numpy as np
import pytest

import gpucore
from gpucore.core.quants import CODEBOOKS, QUANTIZED
from gpucore.formats.gguf import GGUF
from gpucore.llm import LLM
from support.decoders import VARIANTS, allowed_kl, defined_logits, ids_of, log_softmax, mean_kl, random_ids
from support.gguf_models import reference_logits, write_random

IDS = random_ids(75)
TYPES = [pytest.param(dtype.name, marks=[pytest.mark.slow] * (dtype in CODEBOOKS)) for dtype in QUANTIZED]
TYPES += ["F32", "F16", "BF16", "Q4_K_M", "IQ2_XS", "TQ2_0"]


def assert_matches_definitions(path, device, types):
    with LLM.load(path, device) as llm:
        steps = list(llm.generate(IDS[:60], max_tokens=9, temperature=2, ignore_eos=True, seed=1))
        ids = IDS[:60] + ids_of(steps)
        wanted = defined_logits(path, ids)
        assert mean_kl(wanted, llm.logits(ids)) < allowed_kl(device, types)
    chosen = log_softmax(wanted)[np.arange(59, 68), ids[60:]]
    assert np.mean((chosen - [token.logprob for token in steps]) ** 2) / 2 < allowed_kl(device, types)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_definitions_match_transformers(tiny, variant):
    pytest.importorskip("transformers")
    family, changes = VARIANTS[variant]
    path = tiny(family, "F16", **changes)
    assert mean_kl(reference_logits(path, IDS), defined_logits(path, IDS)) < 1e-6


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_the_definitions(tiny, device, variant):
    family, changes = VARIANTS[variant]
    assert_matches_definitions(tiny(family, "F16", **changes), device, "F16")


@pytest.mark.parametrize("types", TYPES)
def test_each_type_matches_the_definitions(tiny, device, types):
    assert_matches_definitions(tiny("qwen3", types), device, types)


def test_a_narrow_model_takes_its_types_from_its_tensors(tiny, device):
    path = tiny("smollm", "Q4_K_M")
    assert {"q5_0", "q8_0"} < {tensor.dtype.name for tensor in GGUF.open(path).tensors.values()}
    assert_matches_definitions(path, device, "Q4_K_M")


def scale_tensors(path, factors):
    for name, factor in factors.items():
        tensor = GGUF.open(path).tensors[name]
        np.memmap(path, tensor.dtype.storage, "r+", tensor.offset, tensor.shape)[:] *= factor


@pytest.mark.parametrize("types", ["F16", "Q8_0"])
def test_activations_beyond_the_range_of_float16(tmp_path, device, types):
    path = write_random(tmp_path / "m.gguf", "qwen2", types)
    scale_tensors(path, {"blk.1.ffn_norm.weight": 2000})  # so the gated values are in the millions
    assert_matches_definitions(path, device, types)


def test_attention_scores_beyond_the_range_of_float16(tmp_path, device):
    path = write_random(tmp_path / "m.gguf", "qwen2", "F16")
    # As in Qwen2: large biases, which add much the same to every score. They are on the pair that turns slowest.
    for name in ("blk.0.attn_q.bias", "blk.0.attn_k.bias"):
        tensor = GGUF.open(path).tensors[name]
        np.memmap(path, np.float32, "r+", tensor.offset, tensor.shape)[31::64] = 1e4 if "_q" in name else 64
    with LLM.load(path, device) as llm:
        assert mean_kl(defined_logits(path, IDS), llm.logits(IDS)) < 5e-2  # a key's last bit is worth 78 here


def test_output_that_is_not_finite_raises_and_the_next_call_works(tmp_path, device):
    path = write_random(tmp_path / "m.gguf", "llama", "F16")
    table = GGUF.open(path).tensors["token_embd.weight"]
    np.memmap(path, np.float16, "r+", table.offset, table.shape)[4] = np.nan
    with LLM.load(path, device, context=128, cache_tokens=256) as llm:
        wanted = llm.logits(IDS)
        for _ in range(3):  # which leaves NaN in every page
            with pytest.raises(gpucore.InferenceFailed, match="not finite"):
                next(llm.generate([4, *IDS]))
        with pytest.raises(gpucore.InferenceFailed):
            llm.logits([*IDS, 4])
        bad, good = llm.generate([7, 4]), llm.generate(IDS, max_tokens=3)
        assert next(good).id == wanted[-1].argmax()
        with pytest.raises(gpucore.InferenceFailed):
            bad.wait()
        assert (bad.finish_reason, good.wait().finish_reason) == ("error", "length")
        np.testing.assert_array_equal(llm.logits(IDS), wanted)


def test_a_long_prompt_runs_in_passes_and_steps_cross_into_wider_tables(tiny, device):
    path, ids = tiny("llama", "F16", max_position_embeddings=2048), random_ids(505)
    with LLM.load(path, device) as llm:
        steps = list(llm.generate(ids, max_tokens=12, ignore_eos=True, logprobs=3))
    wanted = log_softmax(defined_logits(path, ids + ids_of(steps)))[504:]
    for token, row in zip(steps, wanted, strict=False):
        assert token.alternatives[0] == (token.id, token.logprob)
        np.testing.assert_allclose([logprob for _, logprob in token.alternatives], np.sort(row)[:-4:-1], atol=0.02)
