"""A GGUF file's tokenizer is refused before any weight is loaded."""

import pytest

from gpucore import UnsupportedModel
from gpucore.llm import LLM
from support.decoders import plain_device
from support.gguf_models import write_random


@pytest.mark.parametrize("key", ["ggml.model", "ggml.pre", "novel"])
def test_an_unknown_tokenizer_takes_no_memory(tmp_path, key):
    path, loaded = write_random(tmp_path / "m.gguf", "llama", "Q4_0", metadata={f"tokenizer.{key}": "novel"}), []
    with pytest.raises(UnsupportedModel, match="novel"):
        LLM.load(path, plain_device(), progress=lambda done, total: loaded.append(done))
    assert not loaded
