"""A family is one file."""

import re
import sys
from pathlib import Path

import pytest

import gpucore
from gpucore.models import families
from support.decoders import defined_logits, mean_kl, random_ids
from support.gguf_models import write_vocabulary
from support.hf_decoders import write_tokenizer

MANUAL = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_family_in_the_manual_needs_no_other_change(tmp_path, monkeypatch, request):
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
    (tmp_path / "ernie.py").write_text(source)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{families.__name__}.ernie", None))
    assert mean_kl(model(torch.tensor([ids])).logits[0].detach().numpy(), defined_logits(folder, ids)) < 1e-6
