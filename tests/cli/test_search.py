import json

import numpy as np
import pytest
from click.testing import CliRunner

from gpucore.cli import main
from gpucore.search import Index
from support.encoder_models import write_model
from support.neighbours import assert_exact, make

VECTORS, QUERIES = make("gaussian", 300, 64, 3)
TEXTS = ["the cat sat", "", "[red]lists[/red] and tuples", "a function returns"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", VECTORS)
    np.save("queries.npy", QUERIES)
    return tmp_path


def run(line, *more):
    return CliRunner().invoke(main, [*line.split(), *more, "--device", "cpu"], catch_exceptions=False)


def test_it_searches_npy_and_then_the_index_it_saved():
    first = run("search vectors.npy queries.npy -k 4 --metric L2 --save kept --json")
    results = json.loads(first.output)
    found = np.float32([each["scores"] for each in results]), np.array([each["ids"] for each in results])
    assert_exact(found, VECTORS, QUERIES, "l2", 4)
    rows = [line.split("\t") for line in run("search kept queries.npy -k 4").output.splitlines()]
    assert rows[0] == ["query", "id", "score"]
    assert [(int(row[0]), int(row[1])) for row in rows[1:]] == [(i, j) for i in range(3) for j in found[1][i]]


@pytest.mark.parametrize("name", ["texts.txt", "texts.jsonl"])
def test_it_embeds_and_searches_texts(files, name):
    write_model(files / "model")
    (files / name).write_text("\n".join(TEXTS if name.endswith("txt") else [json.dumps({"text": t}) for t in TEXTS]))
    (result,) = json.loads(run(f"search {name} --model model --json --save kept --query", TEXTS[2]).output)
    assert (result["ids"][0], result["texts"][0], sorted(result["ids"])) == (2, TEXTS[2], [0, 2, 3])
    assert f"2   1.0000  {TEXTS[2]}" in run(f"search {name} --model model --query", TEXTS[2]).output
    assert json.loads(run("search kept --model model --json --query", TEXTS[2]).output)[0]["ids"] == result["ids"]


def test_a_text_cannot_drive_the_terminal(files):
    write_model(files / "model")
    (files / "texts.jsonl").write_text(json.dumps({"text": "a\x1b]0;title\nb"}))
    assert "a ]0;title b" in run("search texts.jsonl --model model --query a").output


def test_a_saved_index_is_searched_with_the_model_that_made_it(files, monkeypatch):
    write_model(files / "model")
    (files / "texts.txt").write_text("\n".join(TEXTS))
    assert run("search texts.txt --model model --save kept").output == ""
    monkeypatch.chdir("model")
    (result,) = json.loads(run("search ../kept -k 1 --json --query", TEXTS[3]).output)
    assert (result["ids"], result["scores"]) == ([3], [pytest.approx(1, abs=1e-5)])


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        ("vectors.npy", 2, "QUERIES or --query"),
        ("absent.npy queries.npy", 101, "absent.npy cannot be read"),
        ("cut.npy queries.npy", 101, "cut.npy is not a whole .npy"),
        ("objects.npy queries.npy", 101, "objects.npy is not a whole .npy"),
        ("notes.txt queries.npy", 101, "give --query"),
        ("vectors.npy --query cat", 122, "name that one with --model"),
        ("notes.txt --model absent --save no/kept", 101, "there is no folder no"),
        ("vectors.npy narrow.npy --save kept", 103, "width 5, but the index has width 64"),
        ("kept queries.npy --metric dot", 122, "saved with the metric cosine"),
        ("vectors.npy queries.npy --save queries.npy", 122, "would overwrite"),
        ("vectors.npy queries.npy --save=~/vectors.npy", 122, "would overwrite"),
    ],
)
def test_bad_input_is_named(files, monkeypatch, line, code, text):
    monkeypatch.setenv("HOME", str(files))
    (files / "cut.npy").write_bytes((files / "vectors.npy").read_bytes()[:1000])
    (files / "notes.txt").write_text("some words")
    np.save("objects.npy", np.array([{}]))
    np.save("narrow.npy", np.ones(5))
    Index(VECTORS, device="cpu").save("kept")
    saved, result = (files / "kept").stat().st_ino, run(f"search {line}")
    assert (files / "kept").stat().st_ino == saved
    assert (result.exit_code, text in result.stderr) == (code, True), result.stderr


def test_the_demo_says_what_it_picked_and_checks_its_result(monkeypatch):
    output = run("demo --rows 3000").output
    assert all(part in output for part in ("usable, picked", "match NumPy's", "gpucore ", "NumPy  "))
    search = Index.search
    monkeypatch.setattr(Index, "search", lambda index, query, k: search(index, -query, k))
    assert run("demo --rows 3000").exit_code == 107
