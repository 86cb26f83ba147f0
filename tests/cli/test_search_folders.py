import json
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from gpucore.cli import main
from gpucore.embedding import Reranker
from gpucore.formats.text_folders import read_folder
from gpucore.search import Collection
from support.encoder_models import make_reranker, paragraphs, write_model

TEXT = "\n\nthe café sat\nhere\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model")


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (notes := Path("notes/deep/er")).mkdir(parents=True)
    (notes / "long.md").write_bytes("\r\n\r\n".join(paragraphs()[:8]).encode())
    Path("notes/short").write_bytes(TEXT.encode())
    return Path("notes")


def run(line, *more):
    return CliRunner().invoke(main, ["search", *line.split(), *map(str, more), "--device=cpu"], catch_exceptions=False)


def test_a_saved_folder_gives_the_file_line_and_passage(model, notes):
    assert run("notes --save kept --model", model).stdout == ""
    kept, text = Collection.load("kept", "cpu"), (notes / "deep/er/long.md").read_text("utf-8")
    passages = [record.metadata for record in kept.get(kept.keys())[:-1]]
    assert len(passages) > 4
    assert "".join("".join(each["text"] for each in passages).split()) == "".join(text.split())
    assert all(each["text"].split("\n")[0] in text.split("\n")[each["line"] - 1] for each in passages)

    notes.rename("moved")
    assert run("kept -k 1 --query", TEXT).stdout == "short:3  1.0000  the café sat here\n"
    last, whole = json.loads(run("kept -k 3 --json --query", passages[-1]["text"], "--query", text).stdout)
    assert last["hits"][0]["metadata"] == passages[-1] and passages[-1]["file"] == "deep/er/long.md"
    assert len({hit["key"] for hit in whole["hits"]}) == 3


def test_a_reranker_chooses_among_more_than_k(model):
    reranker = make_reranker(write_model(Path("reranker")))
    run("notes --save kept --model", model)
    kept = Collection.load("kept", "cpu")
    texts = [" ".join(record.metadata["text"].split()) for record in kept.get(kept.keys())]
    best = Reranker.load(reranker, "cpu").rank("cat", texts, 2)
    (found,) = json.loads(run("kept --query cat -k 2 --json --rerank", reranker).stdout)
    assert [hit["key"] for hit in found["hits"]] == [kept.keys()[each.index] for each in best]
    assert [hit["score"] for hit in found["hits"]] == pytest.approx([each.score for each in best], abs=1e-5)

    Path("texts.txt").write_text("\n".join(texts), "utf-8")
    (found,) = json.loads(run("texts.txt --query cat -k 2 --json --rerank", reranker, "--model", model).stdout)
    assert found["ids"] == [each.index for each in best]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_mix(notes, encoding, ending):
    (notes / "twin").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert list(read_folder(notes, "cp1252"))[1:] == [("short", TEXT), ("twin", TEXT)]


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_what_is_skipped_is_said(model, notes):
    (notes / ".git").mkdir()
    files = {".git/HEAD": b"a", ".env": b"b", "a.png": b"\x89PNG\0", "blank": b" \n", "old\x1b[2J": b"caf\xe9"}
    for name, content in files.items():
        (notes / name).write_bytes(content)
    (notes / "loop").symlink_to(".")
    (notes / "broken").symlink_to("absent")
    os.mkfifo(notes / "pipe")
    result = run("notes --query cat -k 3 --model", model)
    assert result.stderr.splitlines()[:-1] == [
        "Skipped, hidden: .env, .git",
        "Skipped, binary: a.png",
        "Skipped, empty: blank",
        "Skipped, link: broken, loop",
        "Skipped, not UTF-8 (give --encoding): old [2J",
        "Skipped, not a regular file: pipe",
    ]
    assert "Files indexed: 2." in result.stderr and len(result.stdout.splitlines()) == 3


def test_what_is_refused(model, notes):
    Path("bare").mkdir()
    np.save("vectors.npy", np.eye(3))
    assert "holds no text files" in run("bare --save kept").stderr
    assert "is a folder" in run("notes --save kept --field text").stderr
    assert "which is an input" in run("notes --save notes/short --model", model).stderr
    assert "--rerank needs" in run("vectors.npy vectors.npy --rerank").stderr
    assert (notes / "short").read_text("utf-8") == TEXT and not Path("kept").exists()


def test_any_collection_is_searched():
    collection = Collection(2, "dot", "cpu")
    collection.upsert(["a", 5], [[1, 0], [0, 2]], [{"x": "é"}, None])
    collection.save("kept")
    np.save("asked.npy", np.eye(2))
    assert run("kept asked.npy -k 1").stdout == 'Query: 0\na  1.0000  {"x": "é"}\nQuery: 1\n5  2.0000  {}\n'
