"""The retrieval assistant of docs/search.md, where importing torch fails."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpucore import FileFormat
from gpucore.formats.sources import open_model
from support.encoder_models import make_reranker, write_model
from support.gguf_models import write_random

PAGE = (Path(__file__).parents[2] / "docs" / "search.md").read_text("utf-8")
PROGRAM = re.search(r"## A retrieval assistant.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
MODELS = re.findall(r'\.load\("(.*?)"', PROGRAM)
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None, sentence_transformers=None)\n"


def run(folder):
    (folder / "assistant.py").write_text(WITHOUT_TORCH + PROGRAM, "utf-8")
    done = subprocess.run([sys.executable, "-Xutf8", "assistant.py"], cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_runs_on_small_models_that_have_those_names_on_disk(tmp_path):
    embedder, reranker, llm = paths = [tmp_path / name for name in MODELS]
    for path in paths:
        path.parent.mkdir()
    write_model(embedder)
    make_reranker(write_model(reranker))
    write_random(llm, "llama", max_position_embeddings=2048)
    assert re.search(r"Sources: \w+\.md \w+\.md$", run(tmp_path))


@pytest.mark.slow
def test_the_real_models_find_the_answer(tmp_path):
    try:
        for name in MODELS:
            open_model(name)
    except FileFormat as error:
        pytest.skip(f"needs to download the models: {error}")
    answer, sources = run(tmp_path).split("Sources:")
    assert "sunflower42" in answer
    assert sources.split()[0] == "office.md"
