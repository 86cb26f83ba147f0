"""Granite 3.1 1B-A400M against transformers and llama.cpp. It takes 3 GB to download, and 10 GB of memory."""

import functools
import os
import subprocess
import sys
from unittest import mock

import attrs
import gguf
import numpy as np
import pytest

from gpucore import ops
from gpucore.llm import LLM
from support.decoders import allowed_kl, mean_kl
from support.perplexity import TEXT, perplexity, their_perplexity

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOP_K = 8


@pytest.fixture(scope="module")
def folder():
    return pytest.importorskip("huggingface_hub").snapshot_download(GRANITE)


@pytest.fixture(scope="module")
def q8_0(folder, tmp_path_factory):
    if not (source := os.environ.get("LLAMA_CPP")):
        pytest.skip("needs LLAMA_CPP, the folder of llama.cpp's source")
    path = tmp_path_factory.mktemp("granite") / "q8_0.gguf"
    converter = sys.executable, "-B", f"{source}/convert_hf_to_gguf.py"
    subprocess.run([*converter, folder, "--outtype", "q8_0", "--outfile", path], check=True, capture_output=True)
    yield path
    path.unlink()


@functools.cache
def reference(folder, types, ids):
    """The logits, and those of each layer's router."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for name, tensor in model.named_parameters():
        if types == "Q8_0" and tensor.ndim > 1 and "router" not in name:
            kind = gguf.GGMLQuantizationType.Q8_0
            tensor.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind)))
    routers = []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(lambda _, __, out: routers.append(out[0].numpy()))
    return model(torch.tensor([ids])).logits[0].numpy(), routers


def logits_routed_as(llm, ids, routers):
    """With the reference's experts, scored by our own routers. Also, how far from a tie our choices were."""
    layers, gaps = iter(routers), []

    def forced(x, router, experts, *others, out):
        theirs, device = next(layers), x.device
        ranked, scores = (each.numpy() for each in ops.route(x, attrs.evolve(router, top_k=experts.count)))
        chosen = ranked[:, :TOP_K].copy()
        chosen[: len(ids)] = np.argsort(-theirs)[:, :TOP_K]
        worst = np.take_along_axis(theirs, ranked[: len(ids), :TOP_K], 1).min(axis=1)
        gaps.extend((np.sort(theirs)[:, -TOP_K] - worst) / theirs.std(axis=1))
        scores = np.take_along_axis(np.take_along_axis(scores, np.argsort(ranked), 1), chosen, 1)
        scores /= scores.sum(axis=1, keepdims=True)
        ops.mix_experts(x, experts, device.asarray(chosen), device.asarray(scores), x, out=out)

    with mock.patch("gpucore.models.blocks.experts.moe", forced):
        return llm.logits(ids), np.array(gaps)


@pytest.mark.parametrize("types", ["BF16", "Q8_0"])
def test_it_matches_transformers_but_for_near_ties(request, folder, device, types):
    with LLM.load(folder if types == "BF16" else request.getfixturevalue("q8_0"), device, context=256) as llm:
        ids = tuple(llm.tokenizer.encode(TEXT[:2000])[:128])
        wanted, routers = reference(folder, types, ids)
        forced, gaps = logits_routed_as(llm, ids, routers)
        own, alike = mean_kl(wanted, llm.logits(ids)), mean_kl(wanted, forced)
        reply = llm.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=12).wait()
    print(f"KL of {types} on {device.id}: {own:.2g}, and {alike:.2g} with the same experts")
    print(f"{np.mean(gaps > 0):.2%} of choices differ, by at most {gaps.max():.2g} of the logits' deviation")
    assert alike < allowed_kl(device, types)
    assert gaps.max() < 0.1
    assert "Paris" in reply.text


def test_its_perplexity_is_that_of_llama_cpp(q8_0, device):
    theirs, ours = their_perplexity(q8_0, 8), perplexity(q8_0, device, 8)
    print(f"perplexity on {device.id}: {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)
