import json

import numpy as np
import pytest
from click.testing import CliRunner

from gpucore.cli import embed, main
from gpucore.embedding import Embedder
from support.encoder_models import edit_json, make_reranker


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda verb, *args, **more: CliRunner().invoke(main, [verb, str(model), "--device", "cpu", *args], **more)


def test_embed_keeps_a_row_for_each_line(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(embed, "_AT_ONCE", 2)
    texts = ["first", "", "a " * 100, "é", "last"]
    (tmp_path / "in.txt").write_bytes("\r\n".join(texts).encode("utf-8-sig"))
    report = json.loads(run("embed", "in.txt", "-o", "out.npy", "--prompt", "q: ", "--json").stdout)
    assert (report["texts"], report["truncated"], report["empty"]) == (5, 1, 1)
    wanted = Embedder.load(model, "cpu").encode(texts, prompt="q: ")
    np.testing.assert_allclose(np.load("out.npy"), wanted, atol=1e-6, strict=True)
    assert "limit of 48 tokens: 1." in run("embed", "in.txt", "-o", "out.npy").stdout


def test_embed_with_fewer_dimensions_and_tokens(run, model, tmp_path):
    (tmp_path / "in.txt").write_text(text := "a b c d e f")
    assert "1 x 16" in run("embed", "in.txt", "-o", "out.npy", "--dimensions", "16", "--max-tokens", "5").stdout
    np.testing.assert_allclose(
        np.load("out.npy")[0], Embedder.load(model, "cpu").encode(text[:5], dimensions=16), atol=1e-6
    )
    assert "from 1 to 64" in run("embed", "in.txt", "-o", "out.npy", "--dimensions", "65").stderr


def test_embed_takes_a_field_or_an_empty_file(run, tmp_path):
    for content, rows in [('{"body": "a"}\n{"body": "b"}\n', 2), ("", 0)]:
        (tmp_path / "in.jsonl").write_text(content)
        assert run("embed", "in.jsonl", "--field", "body", "-o", "out.npy").exit_code == 0
        assert np.load("out.npy").shape == (rows, 64)


def test_embed_gives_a_row_for_each_record_in_the_format_asked_for(run, model, tmp_path):
    table = pytest.importorskip("pyarrow.parquet")
    (tmp_path / "in.csv").write_text(content := 'title,body\na,one\nb,"two\nlines"\nc,three\n')
    assert "choose with --field" in run("embed", "in.csv", "-o", "out.npy").stderr
    wanted = Embedder.load(model, "cpu").encode(["one", "two\nlines", "three"])
    assert run("embed", "-", "--field", "body", "-o", "out.npy", input=content).exit_code == 0
    np.testing.assert_allclose(np.load("out.npy"), wanted, atol=1e-6, strict=True)
    assert run("embed", "in.csv", "--field", "body", "-o", "out.Parquet").exit_code == 0
    np.testing.assert_allclose(table.read_table("out.Parquet")["embedding"].to_pylist(), wanted, atol=1e-6)


@pytest.mark.parametrize("name", ["out.csv", "out.npz", "out.npy.gz", "out.safetensors", "-"])
def test_a_name_that_promises_another_format_is_refused(run, tmp_path, name):
    (tmp_path / "in.txt").write_text("a")
    assert run("embed", "in.txt", "-o", name).exit_code == 122
    assert run("validate", "--write-golden", name).exit_code == 122
    assert not (tmp_path / name).exists()


def test_a_failed_embed_loses_nothing(run, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text(content := '{"text": "a"}\n{"text": 1}\n')
    (tmp_path / "out.npy").write_text("old")
    result = run("embed", "in.jsonl", "-o", "out.npy")
    assert (result.exit_code, "line 2" in result.stderr) == (101, True)
    assert run("embed", "in.jsonl", "--lines", "-o", "out.npy", "--prompt-name", "none").exit_code == 122
    assert run("embed", "in.jsonl", "--lines", "-o", "in.jsonl").exit_code == 122
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run("embed", "in.jsonl", "--lines", "--output=~/in.jsonl").exit_code == 122
    assert {path.read_text() for path in tmp_path.iterdir() if path.is_file()} == {"old", content}


@pytest.mark.parametrize("write", [["--write-golden", "g.json"], ["--golden", "g.json", "--write-golden"]])
def test_validate_writes_and_checks_golden_vectors(run, model, write):
    assert "passes on cpu" in run("validate", *write).stdout
    assert json.loads(run("validate", "--golden", "g.json", "--json").stdout)["cosine"] >= 0.9999
    edit_json(model / "1_Pooling/config.json", pooling_mode="cls")
    assert run("validate", "--golden", "g.json").exit_code == 107


def test_validate_takes_a_reranker(run, model, tmp_path):
    assert run("validate", "--write-golden", "vectors.json").exit_code == 0
    make_reranker(model)
    assert run("validate", "--golden", "vectors.json").exit_code == 103
    assert json.loads(run("validate", "--write-golden", "g.json", "--json").stdout)["error"] < 1e-5
    scores = json.loads((tmp_path / "g.json").read_text())["scores"]
    edit_json(tmp_path / "g.json", scores=[score + 0.01 for (score,) in scores])
    assert run("validate", "--golden", "g.json").exit_code == 107
    assert "largest error 0.01" in run("validate", "--golden", "g.json", "--max-error", "0.02").stdout


@pytest.mark.parametrize(
    ("args", "code"),
    [
        (["--dimensions", "3"], 103),
        (["--max-latency-ms", "1e-6"], 108),
        (["--golden", "no"], 101),
        (["--write-golden"], 2),
    ],
)
def test_validate_exits_with_the_errors_code(run, args, code):
    assert run("validate", *args).exit_code == code
