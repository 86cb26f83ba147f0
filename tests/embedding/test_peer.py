"""The same vectors as sentence-transformers: on generated models for each option, and on real ones from the hub."""

import json
from functools import cache

import numpy as np
import pytest

import gpucore
from gpucore.embedding import Embedder
from gpucore.embedding.golden import TEXTS
from gpucore.embedding.validation import sine_share
from support.encoder_models import cosines, edit_json, load_real, write_json, write_model

ODD = [" ", " two  spaces \n then more ", "a <pad> b [PAD] c </s> [SEP]", "ΟΔΟΣ\u00a0ﬁne", "🙂", "東京"]
ALL = [*TEXTS, *ODD, "ΟΔΟΣ ΑΘΗΝΑΣ", "İstanbul [MASK] xyzzy "]


def peer(model):
    return pytest.importorskip("sentence_transformers").SentenceTransformer(str(model), device="cpu")


def assert_same(model, **options):
    ours, theirs = Embedder.load(model, "cpu").encode(ALL, **options), peer(model).encode(ALL, **options)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet"])
def test_families(tmp_path, family):
    assert_same(write_model(tmp_path, family, places=200, limit=190))


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_pooling_with_and_without_the_prompt(tmp_path, pooling):
    assert_same(write_model(tmp_path, pooling=pooling, head=()))
    edit_json(tmp_path / "1_Pooling/config.json", include_prompt=False)
    assert_same(tmp_path, prompt="find this: ")


def test_dense_modules(tmp_path):
    write_model(tmp_path, head=(48, "Normalize", 20))
    edit_json(tmp_path / "4_Dense/config.json", activation_function="torch.nn.modules.linear.Identity")
    assert_same(tmp_path)


BERT_CLASS = {"tokenizer_class": "BertTokenizer"}
ADDED = {"content": "xyzzy", "special": False}


@pytest.mark.parametrize(
    "files",
    [
        {"sentence_bert_config": {"do_lower_case": True}},
        {"sentence_bert_config": {"tokenizer_args": {"model_max_length": 12}}},
        {"sentence_bert_config": {"processor_kwargs": {"do_lower_case": True}}, "tokenizer_config": BERT_CLASS},
        {"sentence_bert_config": {"config_args": {"num_hidden_layers": 1, "hidden_act": "relu"}}},
        {"sentence_bert_config": {"config_kwargs": {"layer_norm_eps": 0.1}, "model_args": {"dtype": "float32"}}},
        {"sentence_bert_config": {"max_seq_length": None}, "tokenizer_config": {"max_len": 20}},
        {"tokenizer_config": BERT_CLASS},
        {"tokenizer_config": BERT_CLASS | {"cls_token": "[MASK]", "unk_token": "[PAD]"}},
        {"tokenizer_config": {"additional_special_tokens": ["xyzzy"]}},
        {"tokenizer_config": BERT_CLASS | {"added_tokens_decoder": {"599": ADDED}}},
        {"special_tokens_map": {"mask_token": "xyzzy"}},
        {"added_tokens": {"xyzzy": 599}},
    ],
    ids=str,
)
def test_settings_that_are_honoured(model, files):
    file = json.loads((model / "tokenizer.json").read_text())
    words = list(file["model"]["vocab"])
    words[-5:] = ["\u03bf\u03b4\u03bf", "##\u03c3", "##\u03c2", "hello"]  # one fewer, which leaves an embedding spare
    file["model"]["vocab"] = {word: index for index, word in enumerate(words)}
    write_json(model / "tokenizer.json", file | {"normalizer": file["normalizer"] | {"lowercase": False}})
    before = Embedder.load(model, "cpu").encode(ALL)
    for name, changes in files.items():
        edit_json(model / f"{name}.json", **changes)
    assert_same(model)
    assert abs(Embedder.load(model, "cpu").encode(ALL) - before).max() > 1e-3


def test_no_modules_file(model):
    (model / "modules.json").unlink()
    assert_same(model)


def test_a_model_as_the_library_saves_it_today(tmp_path):
    write_model(tmp_path / "old", pooling="cls", head=(48, "Normalize"))
    settings = {"prompts": {"query": "find: "}, "default_prompt_name": "query", "truncate_dim": 32}
    write_json(tmp_path / "old/config_sentence_transformers.json", settings)
    peer(tmp_path / "old").save(str(tmp_path / "new"), create_model_card=False)
    assert_same(tmp_path / "new")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {"do_lower_case": False}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"strip_accents": False, "tokenize_chinese_chars": False}),
        pytest.param("FacebookAI/roberta-base", {"add_prefix_space": True}, marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", {"add_prefix_space": False}, marks=pytest.mark.slow),
    ],
)
def test_the_tokenizers_config_comes_before_its_file(tmp_path, name, change):
    peer(name).save(str(tmp_path), create_model_card=False)
    edit_json(tmp_path / "tokenizer_config.json", **change)
    assert_same(tmp_path)


def test_a_real_reranker_is_refused():
    with pytest.raises(gpucore.UnsupportedModel, match=r"reranker.*Reranker"):
        load_real(Embedder, "cross-encoder/ms-marco-MiniLM-L6-v2", "cpu")


@cache
def real_vectors(name):
    return peer(name).encode(ALL, batch_size=1)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "distilbert/distilbert-base-uncased",
                "FacebookAI/roberta-base",
                "FacebookAI/xlm-roberta-base",
                "google-bert/bert-base-uncased",
                "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            )
        ),
    ],
)
def test_real_models(device, name):
    embedder = load_real(Embedder, name, device)
    result = embedder.embed(ALL)
    assert cosines(result.vectors, real_vectors(name)).min() >= 0.9999
    assert result.tokens.max() == embedder.max_tokens
    assert sine_share(result.vectors).max() < 0.15
