import functools
import os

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


@pytest.fixture(scope="module")
def shared_llm(tiny):
    """For tests that leave it as they found it."""
    with LLM.load(tiny(), "cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def granite():
    """A real model that calls tools. The variable GRANITE may name a quantised file of it."""
    with LLM.load(os.environ.get("GRANITE", "ibm-granite/granite-3.1-1b-a400m-instruct"), context=2048) as llm:
        yield llm
