"""A huge text costs what the model reads of it, and gives the tokens that the whole would."""

import json
import random
import string
from functools import cache

import pytest

from gpucore.embedding.openings import opening
from gpucore.formats.encoder import Encoder
from support.encoder_models import SPECIAL, word_piece

LIMIT = 40
LETTERS = [*string.ascii_lowercase, "東", "京", "."]
RUNS = ["a", "ab", "東京", ".", " ", "\0", "🙂", "b" + " " * 700, "".join(random.Random(0).choices(LETTERS, k=997))]


@cache
def tokenizer_file(kind):
    file = word_piece([*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS)], 8)
    if kind == "WordPiece":
        return file
    words = [*SPECIAL, *LETTERS, "▁", "aa", "aaaa", "ab", "abab", "aaaaaaa", "..", "....."]
    if kind == "BPE":
        merges = [["a", "a"], ["aa", "aa"], ["a", "b"], ["ab", "ab"]]
        model = {"vocab": {word: at for at, word in enumerate(words)}, "merges": merges, "unk_token": "[UNK]"}
    else:
        model = {"vocab": [[word, -1.0] for word in words], "unk_id": 0}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return file | {"normalizer": None, "pre_tokenizer": spaces, "model": {"type": kind, **model}}


@pytest.fixture(params=["WordPiece", "BPE", "Unigram"])
def encoder(request, tmp_path):
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_file(request.param)))
    return Encoder.from_file(path, LIMIT + 1)


def test_the_tokens_are_the_whole_texts(encoder):
    for run in RUNS:
        for extra in range(0, 7, 2):
            for other in ("", "c" * 600, "\0" * 600 + " " * 600):
                text = "be " + other + run * (5000 // len(run) + extra) + other + "cd e"
                assert encoder.encode(opening(encoder, text, LIMIT)) == encoder.encode(text), (run[:9], extra)


def test_a_longer_text_is_no_more_work(encoder, monkeypatch):
    sizes, encode = [], encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda text: sizes.append(len(text)) or encode(text))
    for run in RUNS:
        work = []
        for size in (200_000, 4_000_000):
            sizes.clear()
            assert len(opening(encoder, run * (size // len(run)), LIMIT)) < 70_000
            work.append(sum(sizes))
        assert work[1] < 1.2 * work[0], run[:9]
