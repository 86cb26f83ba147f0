import functools

import pytest

pytest.importorskip("gguf")
pytest.importorskip("tokenizers")

from gpucore.llm import LLM
from support.gguf_models import write_random


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the path of a small model with random weights, for the arguments of `write_random`."""

    @functools.cache
    def write(family="llama", types="Q8_0", **changes):
        return write_random(tmp_path_factory.mktemp(family) / "model.gguf", family, types, **changes)

    return write


@pytest.fixture
def llm(tiny, device):
    with LLM.load(tiny(), device) as llm:
        yield llm


@pytest.fixture
def host_llm(tiny):
    with LLM.load(tiny(), "cpu") as llm:
        yield llm
