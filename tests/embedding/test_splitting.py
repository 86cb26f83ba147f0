import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpucore
from gpucore.embedding import Embedder, Piece
from gpucore.formats.encoder import Encoder
from support.encoder_models import paragraphs

PARTS = ["word ", "It ends. ", "\n\n", "\r\n", "東京。", "x" * 150, " " * 900, "a,b", "🙂", "zqzq" * 20]


@pytest.fixture(scope="module")
def embedder(tiny):
    return Embedder.load(tiny, "cpu")


@given(st.lists(st.tuples(st.sampled_from(PARTS), st.integers(1, 30)), max_size=6), st.sampled_from(["", "find: "]))
def test_pieces_fit_and_join_up_to_the_text(embedder, runs, prompt):
    text = "".join(part * count for part, count in runs)
    pieces = embedder.split(text, prompt=prompt)
    assert "".join(piece.text for piece in pieces) == text
    assert all(piece.text == text[piece.start : piece.end] for piece in pieces)
    assert not embedder.embed([piece.text for piece in pieces], prompt=prompt).truncated.any()
    assert (len(pieces) > 1) == embedder.embed(text, prompt=prompt).truncated[0]


@pytest.mark.parametrize("unit", ["a b. c d\n\n", "a b, c d. ", "東京の空。", "a b c, ", "zq "])
def test_pieces_end_at_the_best_break(embedder, unit):
    pieces = embedder.split(unit * 100)
    assert all(piece.text.endswith(unit) for piece in pieces)
    assert np.mean(embedder.embed([piece.text for piece in pieces]).tokens) > 0.7 * embedder.max_tokens


def test_a_text_is_tokenised_only_a_few_times_over(embedder, monkeypatch):
    text, sizes, encode = "\n\n".join(paragraphs()[:300]), [], Encoder.encode_packed
    monkeypatch.setattr(Encoder, "encode_packed", lambda it, parts: sizes.extend(map(len, parts)) or encode(it, parts))
    embedder.split(text)
    assert len(text) <= sum(sizes) < 3 * len(text)


def test_many_texts_are_split_as_each_is_alone(embedder):
    texts = ["", *paragraphs()[:20], "a b. " * 999]
    assert embedder.split_each(texts, max_tokens=9) == [embedder.split(text, max_tokens=9) for text in texts]
    assert embedder.split_each([]) == []


@pytest.mark.parametrize("prompt", ["", "find: "])
def test_smaller_pieces_count_only_their_own_tokens(embedder, prompt):
    pieces = embedder.split("a b c. " * 8, prompt=prompt, max_tokens=4)
    assert [piece.text for piece in pieces] == ["a b c. "] * 8
    with pytest.raises(gpucore.InvalidArgument, match="max_tokens must be"):
        embedder.split("a", max_tokens=0)


def test_edges(embedder):
    assert embedder.split("") == [Piece("", 0, 0)]
    with pytest.raises(gpucore.InvalidArgument, match="the prompt leaves none"):
        embedder.split("a", prompt="a " * 46)
    with pytest.raises(gpucore.InvalidArgument, match="must be a str"):
        embedder.split(["a"])
