"""The programs in docs/examples run as their readers would run them. The C program has its own test."""

import re
import runpy
import textwrap
import tomllib
from pathlib import Path

import pytest

from gpucore.llm import LLM
from support.chat_templates import SMALL
from support.decoders import smollm_folder
from support.documented import output_of, python
from support.machines import Machine, write

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None, sentence_transformers=None)\n"
QUESTION = "How many bolts are in stock?"


def test_the_library_passes_its_own_tests():
    assert " passed" in python("-m", "pytest", "-p", "no:cacheprovider", cwd=EXAMPLES / "fast_blur")


def test_the_assistant_finds_the_answer_without_torch(tmp_path):
    program = WITHOUT_TORCH + (EXAMPLES / "assistant.py").read_text("utf-8")
    answer, sources = python("-c", program, cwd=tmp_path).split("Sources:")
    assert "sunflower42" in answer
    assert sources.split()[0] == "office.md"


def test_the_agent_calls_its_tool_even_with_a_model_that_was_not_trained_to(capsys):
    agent = runpy.run_path(EXAMPLES / "agent.py")
    with LLM.load(smollm_folder(), context=2048, max_sequences=1) as llm:
        llm.tokenizer.chat_template = SMALL["hermes"]
        assert agent["answer"](llm, QUESTION)
    item, count = re.match(
        r"count_stock\({'item': '(\w+)'}\) gave {\"in_stock\": (\d+)}", capsys.readouterr().out
    ).groups()
    assert agent["STOCK"][item] == int(count)


@pytest.mark.slow
def test_the_agent_answers_from_its_tool():
    printed = python("agent.py", "ibm-granite/granite-3.1-1b-a400m-instruct", QUESTION, cwd=EXAMPLES)
    assert "412" in printed.splitlines()[-1]


@pytest.fixture
def with_torch_backend(tmp_path):
    pytest.importorskip("torch")
    project = tomllib.loads((EXAMPLES / "torch_backend" / "pyproject.toml").read_text("utf-8"))["project"]
    ((name, module),) = project["entry-points"]["gpucore.backends"].items()
    machine = Machine(tmp_path)
    write(machine.packages / "example.pth", str(EXAMPLES / "torch_backend"))
    machine.install(project["name"], entry_points=f"[gpucore.backends]\n{name} = {module}\n")
    return machine


def test_the_torch_backend_passes_the_conformance_suite(with_torch_backend):
    done = with_torch_backend.conformance("torch")
    assert done.returncode == 0, done.stdout
    assert re.findall(r"^(.+?) +runs$", done.stdout, re.MULTILINE) == ["search", "embeddings"]
    assert "generation           cannot run: it lacks attention, sample\n" in done.stdout


def test_the_torch_backend_gives_a_real_models_vectors(with_torch_backend):
    program = textwrap.dedent("""
        import numpy as np
        from gpucore.embedding import Embedder

        model, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat on the mat.", "Stocks fell."]
        got, wanted = (Embedder.load(model, device).encode(texts) for device in ("torch", "cpu"))
        print(np.abs(got - wanted).max())
    """)
    assert float(output_of(with_torch_backend.run("-c", program))) < 1e-4
