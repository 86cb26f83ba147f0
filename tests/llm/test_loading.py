import gc
import re

import numpy as np
import pytest

import gpucore
from gpucore.formats.gguf import GGUF
from gpucore.llm import LLM
from support.copies import use_pieces_of
from support.decoders import plain_device, random_ids
from support.fuzzing import fuzz
from support.gguf_models import write_file, write_random


def test_the_plan_covers_what_is_used_and_closing_returns_every_byte(tiny, device, used):
    seen = []
    llm = LLM.load(tiny(), device, progress=lambda *figures: seen.append(figures))
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]
    assert llm.plan.weights < 1.15 * tiny().stat().st_size
    llm.check_residency()
    kept = [llm.generate_batch([random_ids(90), "hi"], max_tokens=4) for _ in range(3)], llm.generate("unfinished")
    next(kept[1])
    assert llm.plan.weights + llm.plan.cache <= used() <= llm.plan.total
    llm.close()
    assert used() == 0


def test_dropping_a_model_returns_every_byte(tiny, device, used):
    gc.disable()
    try:
        reply = LLM.load(tiny(), device).generate("hi", max_tokens=4).wait()
        assert used() == 0 and reply.completion_tokens
    finally:
        gc.enable()


def test_a_context_that_does_not_fit_says_which_would(tiny, device, used):
    path = tiny(max_position_embeddings=65536)
    device.set_budget(device.memory().used + (12 << 20))
    with pytest.raises(gpucore.BudgetExceeded, match=r"weights .* cache 64 MiB .* would fit") as refusal:
        LLM.load(path, device, context=65536)
    assert used() == 0
    fitting = int(re.search(r"a context of ([\d,]+) would fit", str(refusal.value))[1].replace(",", ""))
    with LLM.load(path, device, context=fitting) as llm:
        assert len(llm.generate_batch([random_ids(200), "hi"], max_tokens=3, ignore_eos=True)[0].tokens) == 3
    with pytest.raises(gpucore.BudgetExceeded):
        LLM.load(path, device, context=fitting + 1024)


def test_the_default_context_shrinks_to_fit(tiny, device, used):
    path = tiny(max_position_embeddings=65536)
    device.set_budget(device.memory().used + (6 << 20))
    with LLM.load(path, device) as llm:
        assert 1024 < llm.context < 8192
    device.set_budget(device.memory().used + (1 << 20))
    with pytest.raises(gpucore.BudgetExceeded, match="no context would fit"):
        LLM.load(path, device)


def test_a_rare_type_is_expanded_and_counted(tiny, monkeypatch):
    use_pieces_of(5000, monkeypatch, plain_device())  # so that pieces end within rows
    path = tiny(types="TQ1_0")
    with LLM.load(path, plain_device()) as llm:
        assert llm.plan.weights > 5 * path.stat().st_size
        table = llm._engine.scheduler.runner.workspace.model.embedding.words.parts[0]
        np.testing.assert_array_equal(table.numpy(), GGUF.open(path).tensors["token_embd.weight"].data())


def test_a_split_model_is_the_whole_one(tiny):
    with LLM.load(tiny(), "cpu") as whole, LLM.load(tiny(split=5), "cpu") as split:
        np.testing.assert_array_equal(whole.logits([1, 2, 3]), split.logits([1, 2, 3]))


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"general.architecture": "mamba"}, gpucore.UnsupportedModel, "architecture 'mamba'"),
        ({"llama.rope.scaling.type": "longrope"}, gpucore.UnsupportedModel, "rope scaling 'longrope'"),
        ({"tokenizer.ggml.pre": "novel"}, gpucore.UnsupportedModel, "pre-tokenizer 'novel'"),
        ({"llama.expert_count": 8}, gpucore.UnsupportedModel, "mixture of experts"),
        ({"llama.rope.dimension_count": 32}, gpucore.UnsupportedModel, "rope.dimension_count is 32"),
        ({"llama.block_count": 1}, gpucore.UnsupportedModel, "has the tensor blk.1."),
        ({"llama.block_count": 3}, gpucore.FileFormat, "blk.2.attn_q.weight is missing"),
        ({"llama.block_count": 2**31 - 1}, gpucore.FileFormat, "block_count .* cannot be 2147483647"),
        ({"llama.block_count": None}, gpucore.FileFormat, "lacks the metadata llama.block_count"),
        ({"llama.attention.head_count": 0}, gpucore.FileFormat, "cannot be 0"),
        ({"llama.attention.head_count_kv": 3}, gpucore.FileFormat, "over 3 KV heads"),
        ({"llama.feed_forward_length": 256}, gpucore.FileFormat, r"ffn_gate.weight .* shape \(512, 256\)"),
        ({"llama.rope.freq_base": float("nan")}, gpucore.FileFormat, "cannot be nan"),
    ],
)
def test_what_cannot_run_is_refused_by_name_and_leaves_nothing(tmp_path, metadata, error, message):
    path, device = write_random(tmp_path / "m.gguf", "llama", "Q4_0", metadata=metadata), plain_device()
    gc.collect()
    before = device.memory().used
    with pytest.raises(error, match=message) as refusal:
        LLM.load(path, device)
    assert refusal.value and device.memory().used == before


def test_a_pointer_a_cut_off_file_and_a_missing_part_are_named(tmp_path, tiny):
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "cut.gguf").write_bytes(tiny().read_bytes()[:-999])
    first = write_random(tmp_path / "m.gguf", "llama", "Q4_0", split=15)
    next(tmp_path.glob("m-00002-*")).unlink()
    write_file(tmp_path / "empty.gguf", {})
    cases = {"pointer.gguf": "git lfs pull", "cut.gguf": "cut off", first.name: "m-00002", "empty.gguf": "lacks"}
    for name, message in cases.items():
        with pytest.raises(gpucore.FileFormat, match=message):
            LLM.load(tmp_path / name, "cpu")


@pytest.mark.parametrize("wishes", [{"context": 0}, {"context": 513}, {"context": 200, "cache_tokens": 100}])
def test_impossible_limits_are_refused(tiny, wishes):
    with pytest.raises(gpucore.InvalidArgument):
        LLM.load(tiny(), "cpu", **wishes)


def test_a_damaged_header_gives_text_or_a_gpucore_error(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 280}
    path = write_random(
        tmp_path / "m.gguf", "qwen2", "Q4_0", rope="yarn", metadata={"transformers.config": None}, **small
    )
    assert 0 < fuzz("support.decoders:use_model", path, 300, header_bytes=700) < 300
