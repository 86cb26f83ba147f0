"""Data that an earlier release stored. tests/cluster opens the sharded index, since that needs Ray."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from gpucore.cli import main
from gpucore.embedding import Embedder, Golden, validate
from gpucore.search import Index

HERE = Path(__file__).parent
NOTES = {0: "the cat sat", 2: "a function returns", 3: "lists and tuples"}


def test_a_saved_index(device, tmp_path):
    index = Index.load(HERE / "rows.index", device)
    assert (index.metric, index.next_id, index.model, index.fingerprint) == ("l2", 8, "owner/model", None)
    assert index.ids.tolist() == [0, 1, 3, 4, 5, 6]
    assert (index.search(np.arange(24).reshape(8, 3)[index.ids], 1)[0] == 0).all()
    index.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (HERE / "rows.index").read_bytes()


def test_an_index_of_texts_whose_model_has_moved(tmp_path):
    def search(model, text):
        line = ["search", str(HERE / "notes.index"), "--model", str(model), "--query", text, "--json"]
        return CliRunner().invoke(main, [*line, "--device", "cpu"])

    for row, text in NOTES.items():
        (found,) = json.loads(search(HERE / "tiny-model", text).stdout)
        assert (found["ids"][0], found["scores"][0], sorted(found["ids"])) == (row, pytest.approx(1), list(NOTES))
    result = search(shutil.copytree(HERE / "tiny-model", tmp_path / "unknown"), "a")
    assert (result.exit_code, "the name tiny-model" in result.stderr) == (122, True)


def test_a_golden_file():
    golden = Golden.read(HERE / "golden.json")
    assert (golden.texts[:2], golden.vectors.shape) == (("", "Hello"), (8, 16))
    assert validate(Embedder.load(HERE / "tiny-model", "cpu"), golden).cosine > 0.99999
