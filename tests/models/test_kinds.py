import json

import numpy as np
import pytest

pytest.importorskip("gguf")

from gpucore.models.kinds import model_kind
from support.gguf_models import write_file


@pytest.mark.parametrize(
    ("architecture", "settings", "tensors", "kind"),
    [
        ("llama", {}, [], "generator"),
        ("unheard-of", {}, [], "generator"),
        ("bert", {}, [], "embedder"),
        ("qwen3", {"pooling_type": 3}, [], "embedder"),
        ("unheard-of", {"attention.causal": False}, [], "embedder"),
        ("qwen3", {"pooling_type": 4}, [], "reranker"),
        ("bert", {}, ["cls.weight"], "reranker"),
    ],
)
def test_a_gguf_file(tmp_path, architecture, settings, tensors, kind):
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": v for key, v in settings.items()}
    path = write_file(tmp_path / "m.gguf", metadata, dict.fromkeys(tensors, (np.zeros(4, np.float32), "F32")))
    assert model_kind(path) == kind


@pytest.mark.parametrize(
    ("model_type", "architecture", "wrapper", "kind"),
    [
        ("llama", "LlamaForCausalLM", None, "generator"),
        ("bert", "BertModel", None, "embedder"),
        ("unheard-of", "UnheardOfForMaskedLM", None, "embedder"),
        ("qwen3", "Qwen3ForCausalLM", {}, "embedder"),
        ("bert", "BertForSequenceClassification", {}, "embedder"),
        ("bert", "BertForSequenceClassification", None, "reranker"),
        ("qwen3", "Qwen3ForCausalLM", {"model_type": "CrossEncoder"}, "reranker"),
    ],
)
def test_a_folder(tmp_path, model_type, architecture, wrapper, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": [architecture]}))
    if wrapper is not None:
        (tmp_path / "modules.json").write_text("[]")
        (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(wrapper))
    assert model_kind(tmp_path) == kind
