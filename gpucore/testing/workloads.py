"""A small run of each workload. Each takes a device and a scratch folder, and gives numbers to compare."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpucore import Device
from gpucore.core.dtypes import Array
from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore.search import Collection, Index
from gpucore.testing.tiny_models import write_embedder, write_model

Workload: TypeAlias = Callable[[Device, Path], Array]

_TEXTS = ["A cat sat on the mat.", "Stocks fell."]
_DECODER = {"num_key_value_heads": 1, "head_dim": 64, "bos_token_id": 256, "eos_token_id": 257}


def search(device: Device, folder: Path) -> Array:
    """The index is large enough that the few rows of a filter are copied out, which takes another op."""
    vectors = np.random.default_rng(0).standard_normal((40_000, 64), np.float32)
    found = []
    for metric in ("cosine", "l2"):
        index = Index(vectors, metric=metric, device=device)
        index.add(device.asarray(vectors[:8], np.float16))
        index.remove([0])
        found += [index.search(vectors[:3], k=5, where=where)[0] for where in (None, list(range(10, 20)))]
    return np.stack(found)


def filtered_search(device: Device, folder: Path) -> Array:
    vectors = np.random.default_rng(0).standard_normal((100, 64), np.float32)
    notes = Collection(64, device=device)
    notes.upsert(list(range(100)), vectors, [{"shelf": key % 3} for key in range(100)])
    return np.array([hit.score for hit in notes.search(vectors[0], k=5, where={"shelf": 1})])


def embeddings(device: Device, folder: Path) -> Array:
    with Embedder.load(write_embedder(folder), device) as embedder:
        return embedder.encode(_TEXTS)


def generation(device: Device, folder: Path, settings: dict[str, Any], **options: Any) -> Array:
    """A near tie can change which token is drawn, so it is the logits that are compared."""
    with LLM.load(write_model(folder, _DECODER | settings, causal=True), device, max_sequences=2) as llm:
        for reply in llm.generate_batch(_TEXTS, max_tokens=3, **options):
            reply.wait()
        return llm.logits(llm.tokenizer.encode(_TEXTS[0]))


def _decoder(model_type: str, **settings: Any) -> partial[Array]:
    return partial(generation, settings={"model_type": model_type, **settings})


# Every expert is chosen, so that rounding cannot change the choice.
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}

WORKLOADS: dict[str, Workload] = {
    "search": search,
    "search with filters": filtered_search,
    "embeddings": embeddings,
    "generation": _decoder("llama"),
    "grammars and scores": partial(_decoder("llama"), regex="[a-z]+", prompt_logprobs=1),
    "mixtures of experts": _decoder("granitemoe", **_EXPERTS),
    "Qwen3.5": _decoder("qwen3_5_text", **_DELTA_NET),
    "LFM2": _decoder("lfm2", layer_types=["conv", "full_attention"]),
    "Gemma 4": _decoder(
        "gemma4_text", hidden_size_per_layer_input=64, vocab_size_per_layer_input=258, final_logit_softcapping=30.0
    ),
}
