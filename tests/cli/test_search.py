import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from gpucore import FileFormat
from gpucore.cli import main
from gpucore.embedding import Embedder
from gpucore.search import Index
from support.encoder_models import edit_tensors, paragraphs, write_model
from support.neighbours import assert_exact, make

VECTORS, QUERIES = make("gaussian", 300, 64, 3)
TEXTS = ["the cat sat", "", "[red]lists[/red] and tuples", "a function returns"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", VECTORS)
    np.save("queries.npy", QUERIES)
    return tmp_path


def run(line, *more, **settings):
    return CliRunner().invoke(main, [*line.split(), *more, "--device", "cpu"], catch_exceptions=False, **settings)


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


def test_tables_of_numbers_are_vectors(files):
    np.savetxt("vectors.csv", VECTORS, delimiter=",")
    assert run("search vectors.csv --save kept").exit_code == 0
    wanted = run("search vectors.npy queries.npy").output
    assert run("search kept -", input=json.dumps(QUERIES.tolist())).output == wanted
    assert run("search - queries.npy", input=(files / "vectors.csv").read_bytes()).output == wanted


def test_queries_may_be_a_file_of_texts(files):
    write_model(files / "model")
    (files / "texts.txt").write_text("\n".join(TEXTS))
    (files / "asked.csv").write_text(f"question,answer\n{TEXTS[3]},x\n{TEXTS[0]},y\n")
    results = json.loads(run("search texts.txt asked.csv --query-field question --model model -k 1 --json").output)
    assert [(each["query"], each["ids"]) for each in results] == [(TEXTS[3], [3]), (TEXTS[0], [0])]


def test_long_texts_and_long_queries_are_searched_whole(files):
    long = " ".join(" ".join(paragraphs()[:12]).split())
    pieces = Embedder.load(write_model(files / "model"), "cpu").split(long)
    assert len(pieces) > 4
    (files / "texts.txt").write_text("\n".join([*TEXTS, long, "last"]))
    for source in ("texts.txt --model model --save kept", "kept"):
        (found,) = json.loads(run(f"search {source} -k 4 --json --query", pieces[-2].text).output)
        assert (found["ids"][0], found["scores"][0], len(set(found["ids"]))) == (4, pytest.approx(1, abs=1e-5), 4)
    assert Index.load("kept", "cpu").ids.tolist() == [0, 2, 3, 4, 5]

    (files / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in [*TEXTS, pieces[-2].text]))
    found = json.loads(run("search texts.jsonl --model model -k 2 --json --query", long, "--query", TEXTS[0]).output)
    assert [(each["ids"][0], len(set(each["ids"]))) for each in found] == [(4, 2), (0, 2)]
    assert found[0]["scores"][0] == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_one_sentence_in_a_long_text_beats_a_short_text_on_a_near_subject(files):
    try:
        Embedder.load("sentence-transformers/all-MiniLM-L6-v2", "cpu").close()
    except FileFormat as error:
        pytest.skip(f"needs to download the default model: {error}")
    cases = {  # the answer, and a distractor
        "what is the wifi password": ("The wireless key for guests is sunflower42.", "Reset your email login here."),
        "When is the rent due?": ("Tenants must pay on the third of each month.", "The apartment has a balcony."),
        "capital of Australia": ("Canberra is the seat of Australia's government.", "Kangaroos have a pouch."),
        "Why was the flight cancelled?": ("The plane was grounded by volcanic ash.", "The train leaves at two."),
    }
    filler = " ".join(" ".join(paragraphs()[:12]).split())
    texts = [text for answer, near in cases.values() for text in (f"{filler} {answer} {filler}", near)]
    (files / "texts.txt").write_text("\n".join(texts))
    found = json.loads(run("search texts.txt -k 1 --json", *(f"--query={query}" for query in cases)).stdout)
    assert [each["ids"] for each in found] == [[0], [2], [4], [6]]


@pytest.mark.parametrize("fingerprinted", [True, False])
def test_a_saved_index_refuses_another_model_but_not_another_path(files, fingerprinted):
    shutil.copytree(write_model(files / "model"), "copy")
    edit_tensors(write_model(files / "other"), {"embeddings.LayerNorm.bias": np.ones(64, np.float32)})
    (files / "texts.txt").write_text("\n".join(TEXTS))
    wanted = json.loads(run("search texts.txt --model model --save kept --json --query cat").output)[0]["ids"]
    if not fingerprinted:
        index = Index.load("kept", "cpu")
        index.fingerprint = None
        index.save("kept")
    assert json.loads(run("search kept --model copy --json --query cat").output)[0]["ids"] == wanted
    for rest in ("--query cat", "queries.npy", "--save relabelled"):
        result = run(f"search kept --model other {rest}")
        assert (result.exit_code, "was made by the model" in result.stderr) == (122, True)
    if fingerprinted:
        shutil.copytree("other", "model", dirs_exist_ok=True)
        assert "has changed since" in run("search kept --query cat").stderr


def test_redirected_output_keeps_any_text_in_any_code_page(files):
    write_model(files / "model")
    (files / "texts.txt").write_text("東京 → Größe", "utf-8")
    command = [sys.executable, "-m", "gpucore", "search", "--model", "model", "--query", "a", "--device", "cpu"]
    settings = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "capture_output": True, "encoding": "utf-8"}
    assert "東京 → Größe" in subprocess.run([*command, "texts.txt"], check=True, **settings).stdout
    assert "東京.txt cannot be read" in subprocess.run([*command, "東京.txt"], **settings).stderr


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
        ("twice.npy queries.npy", 101, "goes on after its first array"),
        ("vectors.npy pair.csv", 101, "--query-field"),
        ("vectors.npy --save kept.parquet", 122, "is a safetensors file"),
        ("kept queries.npy --field text", 122, "is a saved index"),
        ("kept queries.npy --prompt a", 122, "holds vectors"),
        ("- -", 2, "only one"),
        ("kept queries.npy --metric dot", 122, "saved with the metric cosine"),
        ("vectors.npy queries.npy --save queries.npy", 122, "would overwrite"),
        ("vectors.npy queries.npy --save=~/vectors.npy", 122, "would overwrite"),
    ],
)
def test_bad_input_is_named(files, monkeypatch, line, code, text):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(files))
    (files / "cut.npy").write_bytes((files / "vectors.npy").read_bytes()[:1000])
    (files / "notes.txt").write_text("some words")
    (files / "twice.npy").write_bytes((files / "vectors.npy").read_bytes() * 2)
    (files / "pair.csv").write_text("question,answer\na,b\n")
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
