"""An encoder's tokenizer from GGUF gives the ids of the tokenizer.json that it was converted from."""

import json

import pytest

pytest.importorskip("gguf")
pytest.importorskip("tokenizers")

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.formats.encoder import Encoder
from gpucore.formats.encoder_vocabulary import encoder_from_gguf
from gpucore.formats.files import Folder
from gpucore.formats.gguf import GGUF
from gpucore.formats.tokenizer_files import metaspace, sequence_of
from support.encoder_models import SPECIAL, paragraphs, word_piece, write_json
from support.gguf_encoders import vocabulary_of
from support.gguf_models import write_file
from support.hf_decoders import BYTE_LEVEL, added_token

TEXTS = ["", "a", "Ab ab  ba\tb", "Áb é, 東京 ﬁ Ａ", " a [MASK] b <mask> a<s>", "##b"]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
ROBERTA = {
    "version": "1.0",
    "added_tokens": [added_token(*token, special=True, lstrip=token[0] == 4) for token in enumerate(ROBERTA_TOKENS)],
    "post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
}


def bert(cased=False):
    file = word_piece([*SPECIAL, "a", "b", "ab", "##a", "##b", "e", "#", *["Ab", "é"] * cased], 16)
    file["normalizer"]["lowercase"] = not cased
    return file


def roberta():
    singles = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    vocabulary = {token: at for at, token in enumerate([*ROBERTA_TOKENS, *singles, "ab", "Ġab", "Ġb"])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": ["a b", "Ġ ab", "Ġ b"]}
    return ROBERTA | {"model": model, "pre_tokenizer": BYTE_LEVEL | {"use_regex": True}}


def xlm_roberta():
    pieces = [[token, 0.0] for token in ROBERTA_TOKENS]
    pieces += [["▁", -1.0], ["a", -2.0], ["b", -2.0], ["▁a", -2.5], ["ab", -1.5], ["▁ba", -9.0]]
    steps = sequence_of("pre_tokenizer", [{"type": "WhitespaceSplit"}, metaspace("always")])
    return ROBERTA | {"model": {"type": "Unigram", "vocab": pieces, "unk_id": 3}, "pre_tokenizer": steps}


def converted(folder, file, max_length=None, **changes):
    metadata = vocabulary_of(file) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return encoder_from_gguf(GGUF.open(write_file(folder / "v.gguf", metadata)), max_length)


@pytest.mark.parametrize("max_length", [None, 4])
@pytest.mark.parametrize(
    "file", [bert(), bert(cased=True), roberta(), xlm_roberta()], ids=["bert", "cased", "bpe", "t5"]
)
def test_the_ids_are_the_originals(tmp_path, file, max_length):
    write_json(tmp_path / "tokenizer.json", file)
    ours, original = converted(tmp_path, file, max_length), Encoder.from_file(tmp_path / "tokenizer.json", max_length)
    assert list(map(ours.encode, TEXTS)) == list(map(original.encode, TEXTS))
    assert ours.vocabulary() == original.vocabulary()


@pytest.mark.parametrize("cased", [False, True])
def test_an_older_file_shows_by_its_words_whether_it_is_cased(tmp_path, cased):
    unsaid = dict.fromkeys(["normalizer.lowercase", "bos_token_id", "eos_token_id", "add_bos_token", "add_eos_token"])
    older, newer = converted(tmp_path, bert(cased), **unsaid), converted(tmp_path, bert(cased))
    assert list(map(older.encode, TEXTS)) == list(map(newer.encode, TEXTS))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": "rwkv"}, UnsupportedModel, "rwkv"),
        ({"add_bos_token": False}, UnsupportedModel, "add_bos_token"),
        ({"add_eos_token": False}, UnsupportedModel, "add_eos_token"),
        ({"normalizer.lowercase": True}, UnsupportedModel, "lowercase"),
        ({"precompiled_charsmap": b"\1\2\3"}, FileFormat, "cannot be loaded"),
        ({"scores": [0.0]}, FileFormat, "1 entries"),
    ],
)
def test_what_is_not_honoured_is_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        converted(tmp_path, xlm_roberta(), **changes)


@pytest.mark.slow
def test_a_real_character_map(tmp_path):
    try:
        path = Folder("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2").file("tokenizer.json")
    except FileFormat as error:
        pytest.skip(f"needs the model: {error}")
    ours = converted(tmp_path, json.loads(path.read_bytes()) | {"post_processor": ROBERTA["post_processor"]})
    original, texts = Encoder.from_file(path), TEXTS + paragraphs()[:300]
    assert list(map(ours.encode, texts)) == list(map(original.encode, texts))
