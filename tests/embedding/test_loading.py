"""Models that are damaged, or that gpucore does not run, are refused by name."""

import os

import numpy as np
import pytest

import gpucore
from gpucore import FileFormat, UnsupportedModel
from gpucore.embedding import Embedder
from gpucore.embedding.description import describe
from gpucore.formats.files import Folder
from support.encoder_models import edit_json, edit_tensors, write_json
from support.fuzzing import fuzz

LAST = "encoder.layer.1.output.dense.weight"


@pytest.mark.parametrize(
    ("file", "changes", "error", "message"),
    [
        ("config.json", {"model_type": "deberta-v2"}, UnsupportedModel, "model_type 'deberta-v2'"),
        ("config.json", {"position_embedding_type": "alibi"}, UnsupportedModel, "'alibi'"),
        ("config.json", {"hidden_act": "mish"}, UnsupportedModel, "'mish'"),
        ("config.json", {"is_decoder": True}, UnsupportedModel, "is_decoder"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, UnsupportedModel, "auto_map"),
        ("config.json", {"hidden_size": "64"}, FileFormat, "hidden_size .* must be int"),
        ("config.json", {"num_attention_heads": 0}, FileFormat, "num_attention_heads .* positive"),
        ("config.json", {"num_attention_heads": 5}, FileFormat, "5 heads"),
        ("config.json", {"num_hidden_layers": 3}, FileFormat, r"layer\.2\..* is missing"),
        ("config.json", {"num_hidden_layers": 10**12}, FileFormat, "num_hidden_layers .* less than"),
        ("config.json", {"vocab_size": 500}, gpucore.ShapeMismatch, "has 600 tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, UnsupportedModel, "'weightedmean'"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, UnsupportedModel, r"'cls \+ max'"),
        ("1_Pooling/config.json", {"pooling_mode": None, "pooling_mode_new": True}, UnsupportedModel, "'new'"),
        ("sentence_bert_config.json", {"max_seq_length": 2}, FileFormat, "limit of 2 tokens"),
        ("tokenizer_config.json", {"truncation_side": "left"}, UnsupportedModel, "truncation_side"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, UnsupportedModel, "BertJapanese"),
        ("tokenizer_config.json", {"normalize_digits": True}, UnsupportedModel, "normalize_digits"),
        ("tokenizer.json", {"truncation": {"direction": "Left"}}, UnsupportedModel, "truncation Left"),
        ("config.json", {"is_causal": True}, UnsupportedModel, "is_causal"),
        ("config.json", {"rope_theta": 1e4}, UnsupportedModel, "rope_theta"),
        ("config.json", {"transformers_weights": "other.safetensors"}, UnsupportedModel, "transformers_weights"),
        ("1_Pooling/config.json", {"novel": 1}, UnsupportedModel, "novel"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, UnsupportedModel, "token_embeddings"),
        ("adapter_config.json", {"peft_type": "LORA"}, UnsupportedModel, "adapter"),
        ("config_sentence_transformers.json", {"query_prefix": "[Q] "}, UnsupportedModel, "query_prefix"),
        *(
            ("sentence_bert_config.json", changes, UnsupportedModel, message)
            for changes, message in [
                ({"novel": False}, "novel"),
                ({"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
                ({"modality_config": {"text": {"method": "forward", "method_output_name": "x"}}}, "modality_config"),
                ({"tokenizer_args": {"truncation_side": "left"}}, "tokenizer_args in .* has truncation_side"),
                ({"processor_kwargs": {"novel": 1}}, "processor_kwargs in .* has novel"),
                ({"processor_kwargs": {"add_eos_token": False}}, "add_eos_token"),
                ({"config_args": {"is_decoder": True}}, "config_args in .* has is_decoder"),
                ({"config_kwargs": {"novel": 1}}, "novel"),
                ({"model_args": {"variant": "fp16"}}, "model_args in .* has variant"),
            ]
        ),
    ],
)
def test_settings(model, file, changes, error, message):
    edit_json(model / file, **changes)
    with pytest.raises(error, match=message):
        Embedder.load(model, "cpu")


def test_inert_settings_and_free_notes_change_nothing(tiny, model):
    edit_json(model / "config.json", language="english", attention_probs_dropout_prob=0.1, torch_dtype="float32")
    edit_json(model / "tokenizer_config.json", name_or_path="x", padding_side="right", add_bos_token=True)
    edit_json(model / "sentence_bert_config.json", model_args={"torch_dtype": "auto"}, query_length=None)
    assert Embedder.load(model, "cpu").fingerprint == Embedder.load(tiny, "cpu").fingerprint


@pytest.mark.parametrize(
    ("file", "changes", "use"),
    [
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "Reranker"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "token-classification"),
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "AutoModelForQuestionAnswering"),
        ("config.json", {"architectures": ["BertLMHeadModel"]}, "LLM"),
        ("config.json", {"architectures": ["HF_ColBERT"]}, "MultiVectorEncoder"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("model.safetensors", {"classifier.weight": np.ones((1, 64), np.float32)}, "Reranker"),
        ("model.safetensors", {"linear.weight": np.ones((8, 64), np.float32)}, "MultiVectorEncoder"),
    ],
)
def test_a_checkpoint_for_another_job(model, file, changes, use):
    (model / "modules.json").unlink()
    edit_tensors(model, changes) if file == "model.safetensors" else edit_json(model / file, **changes)
    with pytest.raises(UnsupportedModel, match=f"run it with .*{use}.* use an embedding model"):
        Embedder.load(model, "cpu")


def test_a_sparse_encoders_modules(model):
    write_json(model / "modules.json", [{"type": "sentence_transformers.sparse_encoder.models.MLMTransformer"}])
    with pytest.raises(UnsupportedModel, match="SparseEncoder"):
        Embedder.load(model, "cpu")


def test_encoders_with_other_heads_that_still_load(model):
    edit_json(model / "config.json", architectures=["BertForSequenceClassification"])
    assert not describe(Folder(model)).bare
    (model / "modules.json").unlink()
    for name in ("BertModel", "BertForMaskedLM", "BertForPreTraining", "Contriever"):
        edit_json(model / "config.json", architectures=[name])
        assert Embedder.load(model, "cpu").dimensions == 64


@pytest.mark.parametrize("last", ["sentence_transformers.models.LSTM", "elsewhere.Normalize", "Normalize"])
def test_an_unknown_module(model, last):
    names = ["sentence_transformers.models.Transformer", "sentence_transformers.models.Pooling", last]
    write_json(model / "modules.json", [{"type": name, "path": ""} for name in names])
    with pytest.raises(UnsupportedModel, match=last):
        Embedder.load(model, "cpu")


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (None, FileFormat, f"{LAST} is missing"),
        (np.ones((64, 128), np.int8), gpucore.DtypeMismatch, f"{LAST} .* is int8"),
        (np.ones((128, 64), np.float32), gpucore.ShapeMismatch, rf"{LAST} .* \(128, 64\).* \(64, 128\)"),
        (np.full((64, 128), np.nan, np.float32), gpucore.InferenceFailed, "not finite"),
    ],
)
def test_a_bad_tensor_is_named_and_leaves_no_memory(device, model, used, tensor, error, message):
    edit_tensors(model, {LAST: tensor})
    with pytest.raises(error, match=message) as kept:
        Embedder.load(model, device)
    assert used() == 0, kept


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors", "1_Pooling/config.json"])
def test_a_file_that_is_cut_a_pointer_or_missing(model, file):
    os.truncate(model / file, 40)
    with pytest.raises(FileFormat, match=file):
        Embedder.load(model, "cpu")
    (model / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FileFormat, match="git lfs pull"):
        Embedder.load(model, "cpu")
    (model / file).unlink()
    with pytest.raises(FileFormat, match=f"{file} is missing"):
        Embedder.load(model, "cpu")


def test_weights_outside_the_device(tiny, monkeypatch):
    device = gpucore.pick("cpu")
    monkeypatch.setattr(device, "raw_resident", lambda handle: False)
    with pytest.raises(gpucore.NotResident, match="word_embeddings"):
        Embedder.load(tiny, device)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"batch_tokens": 0}, {"batch_tokens": "many"}])
def test_bad_options(tiny, options):
    with pytest.raises((gpucore.DtypeMismatch, gpucore.InvalidArgument)):
        Embedder.load(tiny, "cpu", **options)


def test_the_limit_never_passes_the_position_table(model):
    edit_json(model / "sentence_bert_config.json", max_seq_length=1000)
    assert describe(Folder(model)).max_tokens == 80
    edit_json(model / "config.json", model_type="roberta")
    assert describe(Folder(model)).max_tokens == 78


@pytest.mark.parametrize("file", ["config.json", "modules.json", "tokenizer_config.json"])
def test_mutated_settings_are_read_or_refused(model, file):
    (sample := model / f"sample.{file.removesuffix('.json')}").write_bytes((model / file).read_bytes())
    assert 0 < fuzz("support.encoder_models:describe_with", sample, 400) < 400
