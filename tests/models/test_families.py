"""A family is one file."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import gpucore
from gpucore.models import families
from support.decoders import defined_logits, mean_kl, random_ids
from support.gguf_models import write_random, write_vocabulary
from support.hf_decoders import write_tokenizer

MANUAL = Path(__file__).parents[2] / "docs" / "architecture.md"
SCALED = """
import attrs

from gpucore.models.families import llama


def build(config):
    model = llama.build(config)
    return attrs.evolve(model, embedding=attrs.evolve(model.embedding, scale=config.number("embedding_scale")))


SCALED = attrs.evolve(llama.LLAMA, build=build, model_type="scaled")
"""


@pytest.fixture
def add_family(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path / "families")])
    (tmp_path / "families").mkdir()

    def add(source):
        (tmp_path / "families" / "added.py").write_text(source)
        importlib.invalidate_caches()

    yield add
    sys.modules.pop(f"{families.__name__}.added", None)


def test_a_family_may_read_a_gguf_key_that_is_otherwise_refused(tmp_path, add_family):
    ids, plain = random_ids(8), write_random(tmp_path / "plain.gguf", "llama")
    scaled = write_random(tmp_path / "scaled.gguf", "llama", metadata={"llama.embedding_scale": 3.0})
    unscaled = defined_logits(plain, ids)
    with pytest.raises(gpucore.UnsupportedModel, match="embedding_scale"):
        defined_logits(scaled, ids)
    add_family(SCALED)
    assert not np.allclose(defined_logits(scaled, ids), unscaled)


def test_the_family_in_the_manual_needs_no_other_change(tmp_path, add_family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    torch.manual_seed(0)
    model = transformers.Ernie4_5ForCausalLM(transformers.Ernie4_5Config(**sizes, **heads, use_bias=True))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean="norm" in name, std=0.15)
    model.save_pretrained(folder := tmp_path / "model")
    write_tokenizer(folder, write_vocabulary(tmp_path / "vocabulary.gguf", "llama"))
    ids = random_ids(40)
    with pytest.raises(gpucore.UnsupportedModel, match="ernie4_5"):
        defined_logits(folder, ids)

    source = re.search(r"## Adding a family.*?```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
    add_family(source)
    assert mean_kl(model(torch.tensor([ids])).logits[0].detach().numpy(), defined_logits(folder, ids)) < 1e-6
