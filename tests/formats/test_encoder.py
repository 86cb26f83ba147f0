import json

import numpy as np
import pytest

pytest.importorskip("tokenizers")

from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.formats.encoder import Encoder
from support.encoder_models import word_piece

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "##b"]
# As in MiniLM's file, the truncation and padding here are not the model's.
SPECIFICATION = word_piece(WORDS, length=4)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(SPECIFICATION))
    return tmp_path / "tokenizer.json"


def test_texts_are_packed_unpadded_and_cut_at_the_callers_limit(path):
    ids, lengths = Encoder.from_file(path, 6).encode_packed(["ab", "", "a b a b a b", "c"])
    assert ids.tolist() == [2, 4, 6, 3, 2, 3, 2, 4, 5, 4, 5, 3, 2, 1, 3]
    assert lengths.tolist() == [4, 2, 6, 3]
    assert ids.dtype == lengths.dtype == np.int32


def test_no_limit_and_no_texts(path):
    encoder = Encoder.from_file(path)
    assert encoder.encode("a " * 9) == [2, *[4] * 9, 3]
    assert [len(part) for part in encoder.encode_packed([])] == [0, 0]
    assert encoder.vocabulary_size == len(WORDS)


@pytest.mark.parametrize("wrong", [None, b"a", ("a", "b"), "\ud800"], ids=ascii)
def test_a_wrong_text_is_named(path, wrong):
    with pytest.raises(InvalidArgument, match="text 1 "):
        Encoder.from_file(path).encode_packed(["a", wrong])


def test_a_damaged_file_is_named(path):
    path.write_text(path.read_text()[:100])
    with pytest.raises(FileFormat, match=r"tokenizer\.json cannot be loaded"):
        Encoder.from_file(path)
