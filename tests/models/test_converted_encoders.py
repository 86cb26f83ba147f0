"""Encoders as llama.cpp's own converter writes them give the results of the folders that they were made of."""

import json
import re

import numpy as np
import pytest

import gpucore
from gpucore.embedding import Embedder, Reranker
from gpucore.embedding.golden import TEXTS
from support.encoder_models import cosines, edit_json, make_reranker, paragraphs, write_model
from support.llama_cpp import convert, llama_cpp
from support.modern_encoders import FAMILIES, write_modern

pytestmark = pytest.mark.slow
PRE_TOKENIZERS = {"modernbert": "modern-bert", "nomic_bert": "bert-bge", "qwen3": "qwen2", "gemma3_text": ""}
ALL = [*TEXTS, "cafe\u0301  and   more [MASK] <mask>"]


def with_sentencepiece_model(folder):
    """The converter reads Gemma's tokenizer from this file. A piece's score is its merge's rank."""
    proto = pytest.importorskip("sentencepiece.sentencepiece_model_pb2").ModelProto()
    file, kinds = json.loads((folder / "tokenizer.json").read_text()), proto.SentencePiece
    special = {token["content"]: kinds.CONTROL for token in file["added_tokens"]} | {"<unk>": kinds.UNKNOWN}
    for text, index in sorted(file["model"]["vocab"].items(), key=lambda item: item[1]):
        proto.pieces.add(
            piece=text, score=-index, type=special.get(text, kinds.BYTE if "<0x" in text else kinds.NORMAL)
        )
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())


def llama_cpps_vector(path, text):
    """On a busy machine its program loses parts of its log, which holds the 256 values."""
    command = "embedding", "-m", path, "-p", text, "-t", 1, "-c", 512, "--embd-output-format", "array"
    found = (re.search(r"\[\[(-?0\.\d{7},){255}-?0\.\d{7}\]\]", llama_cpp(*command)) for _ in range(10))
    return json.loads(next(filter(None, found))[0])[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_embedders(tmp_path, family):
    folder = write_modern(tmp_path / "model", family, layers=6, width=256, inner=256, heads=4)
    if family == "gemma3_text":
        with_sentencepiece_model(folder)
    options = ["--sentence-transformers-dense-modules"] * (family == "gemma3_text")
    path = convert(folder, tmp_path / "model.gguf", *options, pre=PRE_TOKENIZERS[family])
    wanted = Embedder.load(folder, "cpu").encode(ALL)
    np.testing.assert_allclose(Embedder.load(path, "cpu", max_tokens=300).encode(ALL), wanted, atol=1e-5)

    llama_cpp("quantize", path, quantised := tmp_path / "quantised.gguf", "Q8_0", 1)
    assert cosines(Embedder.load(quantised, "cpu", max_tokens=300).encode(ALL), wanted).min() > 0.99

    text = " ".join(paragraphs())[:400]
    assert cosines(Embedder.load(path, "cpu", max_tokens=300).encode(text), llama_cpps_vector(path, text)) >= 0.9999


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_modernbert_reranker(tmp_path, pooling):
    folder = make_reranker(write_modern(tmp_path / "model", "modernbert"))
    edit_json(
        folder / "config.json", classifier_pooling=pooling, classifier_activation="silu", hidden_activation="silu"
    )
    path = convert(folder, tmp_path / "model.gguf", pre="modern-bert")
    ours, wanted = (Reranker.load(each, "cpu").score(TEXTS[2], ALL) for each in (path, folder))
    np.testing.assert_allclose(ours, wanted, atol=1e-5)


def test_an_xlm_roberta_reranker(tmp_path):
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    folder = make_reranker(write_model(tmp_path / "model", "xlm-roberta", words=250002, places=50))
    for name in ("tokenizer.json", "sentencepiece.bpe.model"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(download("FacebookAI/xlm-roberta-base", name))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    path = convert(folder, tmp_path / "model.gguf")
    ours, wanted = (Reranker.load(each, "cpu").score(TEXTS[2], TEXTS) for each in (path, folder))
    np.testing.assert_allclose(ours, wanted, atol=1e-5)


def test_a_bert_reranker_is_refused_for_its_lost_pooler(tmp_path):
    path = convert(make_reranker(write_model(tmp_path / "model")), tmp_path / "model.gguf", pre="bert-bge")
    with pytest.raises(gpucore.UnsupportedModel, match="drops BERT's pooler"):
        Reranker.load(path, "cpu")
