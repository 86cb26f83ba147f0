"""`cache_dtype="int8"` with small random models. test_real_model.py has its accuracy on real weights."""

import numpy as np
import pytest
from click.testing import CliRunner

from gpucore import InvalidArgument, dtypes
from gpucore.cli import main
from gpucore.llm import LLM
from gpucore.ops import KVCache
from support.decoders import ids_of, log_softmax, mean_kl, plain_device, random_ids
from support.shapes import write_shape

KL = 5e-3
GREEDY = {"max_tokens": 8, "ignore_eos": True, "repetition_penalty": 2}
PROMPT = random_ids(140)
SMALL = {"types": "F32", "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}


def cache_types(llm):
    runners = filter(None, (llm._engine.scheduler.runner, llm._engine.scheduler.draft))
    stores = [store.tensors for runner in runners for store in runner.workspace.stores]
    return {each.keys.dtype for each in stores if isinstance(each, KVCache)}


def check_against_float16(path, device):
    with LLM.load(path, device) as exact, LLM.load(path, device, cache_dtype="int8") as llm:
        assert cache_types(llm) == {dtypes.int8}
        first = llm.generate(PROMPT, **GREEDY).wait()
        resumed = llm.generate(prompt := PROMPT + ids_of(first.tokens), **GREEDY).wait()
        ids = prompt + ids_of(resumed.tokens)
        wanted = exact.logits(ids)
        assert 0 < mean_kl(wanted, llm.logits(ids)) < KL
    assert resumed.cached_tokens >= 128
    steps = log_softmax(wanted)[np.arange(len(PROMPT), len(ids)) - 1, ids[len(PROMPT) :]]
    np.testing.assert_allclose([token.logprob for token in first.tokens + resumed.tokens], steps, atol=0.1)


def test_prompts_steps_and_a_reused_prefix_stay_close_to_float16(tiny, device):
    check_against_float16(tiny(**SMALL), device)


@pytest.mark.parametrize("shape", ["tiny-qwen3.5-mtp", "tiny-gemma4", "tiny-gpt-oss"])
def test_so_do_they_with_each_kind_of_attention(tmp_path, shape):
    check_against_float16(write_shape(tmp_path / "model.gguf", shape), plain_device())


def test_a_draft_models_cache_is_int8_too_and_changes_no_token(tiny):
    with LLM.load(tiny(**SMALL), plain_device(), draft=tiny(**SMALL), cache_dtype=np.int8) as llm:
        plain, drafted = (llm.generate(PROMPT, speculate=each, **GREEDY).wait() for each in (False, True))
        assert cache_types(llm) == {dtypes.int8}
    assert ids_of(drafted.tokens) == ids_of(plain.tokens)


def test_the_plan_counts_the_codes_and_their_scales(tiny):
    def cache_bytes(dtype):
        with LLM.load(tiny(**SMALL), plain_device(), cache_tokens=512, cache_dtype=dtype) as llm:
            held = [tensor for tensor in llm._engine.scheduler.tensors if tensor.buffer.name == "KV cache"]
            assert sum(tensor.nbytes for tensor in held) == llm.plan.cache
            return llm.plan.cache

    assert cache_bytes("int8") == cache_bytes("float16") * (64 + 4) // 128


@pytest.mark.parametrize("value", ["q8_0", "float32", "int4", 8, ""])
def test_another_type_is_refused_before_any_file_is_read(value):
    with pytest.raises(InvalidArgument, match='cache_dtype is "float16" or "int8"'):
        LLM.load("missing.gguf", cache_dtype=value)


def test_the_command_line_takes_it(tiny, monkeypatch):
    load, loaded = LLM.load, []

    def watched(*args, **options):
        llm = load(*args, **options)
        loaded.append(cache_types(llm))
        return llm

    monkeypatch.setattr(LLM, "load", watched)
    command = ["generate", str(tiny(**SMALL)), "Hi", "-n", "1", "--device", "cpu", "--cache-dtype"]
    assert CliRunner().invoke(main, [*command, "int8"]).exit_code == 0
    assert loaded == [{dtypes.int8}]
    assert "'int4' is not one of" in CliRunner().invoke(main, [*command, "int4"]).output
