"""SmolLM2 against transformers, and with -m slow and llama.cpp's tools on the PATH, against those."""

import functools
import shutil

import pytest

from gpucore.llm import LLM
from support.decoders import (
    SMOLLM,
    VARIANTS,
    allowed_kl,
    mean_kl,
    plain_device,
    smollm_folder,
    write_smollm,
)
from support.gguf_models import reference_logits
from support.llama_cpp import llama_cpp
from support.perplexity import TEXT, perplexity, their_perplexity


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")

    @functools.cache
    def write(types):
        path = folder / f"{types}.gguf"
        if types == "F16":
            return write_smollm(path, types)
        llama_cpp("quantize", write("F16"), path, types)
        return path

    yield write
    shutil.rmtree(folder)


@functools.cache
def reference(path, ids):
    return reference_logits(path, ids)


@pytest.mark.parametrize(
    "types", ["F16", *(pytest.param(types, marks=pytest.mark.slow) for types in ("Q8_0", "Q4_0", "Q4_K_M"))]
)
def test_it_matches_transformers_and_answers(smollm, device, types):
    path = smollm(types)
    with LLM.load(path, device, context=256) as llm:
        ids = tuple(llm.tokenizer.encode(TEXT[:2000])[:80])
        divergence = mean_kl(reference(path, ids), llm.logits(ids))
        print(f"KL of {types} on {device.id}: {divergence:.2g}")
        assert divergence < allowed_kl(device, types)
        reply = llm.chat([{"role": "user", "content": "What is the capital of France?"}]).wait()
    assert "Paris" in reply.text and reply.finish_reason == "stop"


def test_an_int8_cache_keeps_it_close_to_float16(smollm, device):
    def logits(cache_dtype):
        with LLM.load(smollm("F16"), device, context=256, cache_dtype=cache_dtype) as llm:
            return llm.logits(llm.tokenizer.encode(TEXT[:2000])[:80])

    assert 0 < mean_kl(logits("float16"), logits("int8")) < 5e-3


@functools.cache
def original_logits(ids):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder(), dtype=torch.float32)
    return model(torch.tensor([ids])).logits[0].detach().numpy()


def test_so_does_it_from_safetensors_by_its_hub_name(device):
    smollm_folder()
    with LLM.load(SMOLLM, device, context=256) as llm:
        ids = tuple(llm.tokenizer.encode(TEXT[:2000])[:80])
        divergence = mean_kl(original_logits(ids), llm.logits(ids))
        print(f"KL of safetensors on {device.id}: {divergence:.2g}")
        assert divergence < 1e-4
        reply = llm.chat([{"role": "user", "content": "What is the capital of France?"}]).wait()
    assert "Paris" in reply.text and reply.finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("types", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_its_perplexity_is_that_of_llama_cpp(smollm, device, types):
    theirs, ours = their_perplexity(smollm(types), 16), perplexity(smollm(types), device, 16)
    print(f"perplexity of {types} on {device.id}: {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_reads_each_family_as_we_do(tiny, variant):
    family, changes = VARIANTS[variant]
    path = tiny(family, "F32", **changes)
    assert perplexity(path, plain_device(), 1) == pytest.approx(their_perplexity(path, 1), rel=1e-3)
