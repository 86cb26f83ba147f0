"""An encoder in GGUF gives the vectors of the folder that it was converted from."""

import numpy as np
import pytest

import gpucore
from gpucore.embedding import Embedder
from gpucore.formats.gguf import GGUF
from gpucore.llm import LLM
from gpucore.registry import resolve
from support.copies import use_pieces_of
from support.encoder_models import cosines, paragraphs, write_model
from support.gguf_encoders import write_gguf_encoder
from support.gguf_models import write_file, write_random

TEXTS = ["", "Hello, world", *(text[:60] for text in paragraphs()[:4])]


@pytest.fixture
def convert(tmp_path):
    def convert(model_type="bert", quant="F32", metadata=None, **options):
        folder = write_model(tmp_path / "model", model_type, limit=78, **options)
        return folder, write_gguf_encoder(folder, tmp_path / "model.gguf", quant, metadata)

    return convert


def with_tensors(path, changes):
    file = GGUF.open(path)
    tensors = {name: (tensor.values(), "F32") for name, tensor in file.tensors.items()} | changes
    metadata = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in file.metadata.items()}
    return write_file(path.with_name("changed.gguf"), metadata, tensors)


@pytest.mark.parametrize(
    ("model_type", "pooling"), [("bert", "mean"), ("xlm-roberta", "cls"), ("distilbert", "lasttoken")]
)
def test_each_family_and_pooling(convert, model_type, pooling):
    folder, path = convert(model_type, pooling=pooling)
    with Embedder.load(folder, "cpu") as original, Embedder.load(path, "cpu") as converted:
        np.testing.assert_allclose(converted.encode(TEXTS), original.encode(TEXTS), atol=1e-6)
        assert converted.normalized and len(converted.fingerprint) == 32
        assert converted.max_tokens == (78 if model_type == "xlm-roberta" else 80)


@pytest.mark.parametrize(("quant", "dtype"), [("F16", "float32"), ("Q8_0", "float32"), ("Q4_0", "float16")])
def test_quantised_weights_on_a_device(convert, device, monkeypatch, quant, dtype):
    use_pieces_of(5000, monkeypatch, device, resolve("cpu"))  # so that pieces end within rows
    monkeypatch.setattr("gpucore.models.views._CONVERTED_AT_ONCE", 1000)
    _, path = convert(quant=quant)
    with Embedder.load(with_tensors(path, {}), "cpu") as expanded, Embedder.load(path, device, dtype=dtype) as ours:
        assert cosines(ours.encode(TEXTS), expanded.encode(TEXTS)).min() > 0.9999


def test_queries_keys_and_values_of_different_types(convert):
    _, path = convert()
    values = GGUF.open(path).tensors["blk.0.attn_v.weight"].values().astype(np.float16)
    with Embedder.load(with_tensors(path, {"blk.0.attn_v.weight": (values, "F16")}), "cpu") as mixed:
        assert cosines(mixed.encode(TEXTS), Embedder.load(path, "cpu").encode(TEXTS)).min() > 0.99999


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"bert.pooling_type": 4}, "pooling_type is 4"),
        ({"bert.attention.causal": True}, "attention.causal is True"),
        ({"bert.attention.head_count_kv": 1}, "head_count_kv is 1"),
        ({"bert.rope.freq_base": 1e3}, "rope.freq_base is"),
        ({"general.architecture": "neo-bert"}, "architecture 'neo-bert'"),
    ],
)
def test_settings_are_refused_by_name(convert, metadata, message):
    with pytest.raises(gpucore.UnsupportedModel, match=message):
        Embedder.load(convert(metadata=metadata)[1], "cpu")


@pytest.mark.parametrize(("name", "message"), [("cls.output.weight", "reranker"), ("dense_2.weight", "dense_2")])
def test_other_tensors_are_refused(convert, name, message):
    with pytest.raises(gpucore.UnsupportedModel, match=message):
        Embedder.load(with_tensors(convert()[1], {name: (np.ones((1, 64), np.float32), "F32")}), "cpu")


def test_a_model_of_the_other_kind_is_named(convert, tmp_path):
    with pytest.raises(gpucore.UnsupportedModel, match=r"is an encoder; load it with .*Embedder"):
        LLM.load(convert()[1], "cpu")
    with pytest.raises(gpucore.UnsupportedModel, match=r"is a decoder; load it with .*LLM"):
        Embedder.load(write_random(tmp_path / "llama.gguf", "llama", "Q4_0"), "cpu")
