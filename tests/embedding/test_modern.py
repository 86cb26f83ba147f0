"""Embedders with rope, against sentence-transformers: ModernBERT, nomic-bert, Qwen3-Embedding and EmbeddingGemma."""

import shutil
from functools import cache

import numpy as np
import pytest

import gpucore
from gpucore.embedding import Embedder, Reranker
from gpucore.embedding.golden import TEXTS
from gpucore.formats.safetensors import Safetensors
from support.encoder_models import cosines, edit_json, edit_tensors, load_real, make_reranker, paragraphs
from support.modern_encoders import FAMILIES, write_modern

ALL = [*TEXTS, " two  spaces \n then more ", "a <pad> [PAD] <|endoftext|> b"]


@cache
def peer_vectors(model, texts=tuple(ALL), **options):
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer(str(model), device="cpu")
    return peer.encode(list(texts), batch_size=1, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def write(family):
        return write_modern(tmp_path_factory.mktemp(family), family, layers=6 if "gemma" in family else 4)

    return cache(write)


@pytest.mark.parametrize("family", FAMILIES)
def test_families(saved, family, device):
    with Embedder.load(saved(family), device) as embedder:
        result = embedder.embed(ALL)
        assert cosines(result.vectors, peer_vectors(saved(family))).min() >= 0.9999
        assert cosines(embedder.encode(ALL[2]), result.vectors[2]) >= 0.9999
    assert result.tokens.max() == 300
    if device.backend == "cpu":
        np.testing.assert_allclose(result.vectors, peer_vectors(saved(family)), atol=1e-4)


def test_a_prompt(saved):
    ours = Embedder.load(saved("qwen3"), "cpu").encode(ALL, prompt_name="query")
    np.testing.assert_allclose(ours, peer_vectors(saved("qwen3"), prompt_name="query"), atol=1e-4)


BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True)
BY_TYPE = {"full_attention": {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 900.0}}
TYPES = ["sliding_attention", "full_attention"] * 2


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("modernbert", BIASES | {"hidden_activation": "silu", "num_attention_heads": 4}),
        ("modernbert", {"layer_types": TYPES, "rope_parameters": BY_TYPE, "local_attention": 7, "causal_mask": False}),
        ("gemma3_text", {"use_bidirectional_attention": False, "query_pre_attn_scalar": 100}),
    ],
    ids=["biases", "layer_types", "causal"],
)
def test_settings_that_are_honoured(tmp_path, family, config):
    write_modern(tmp_path, family, config)
    np.testing.assert_allclose(Embedder.load(tmp_path, "cpu").encode(ALL), peer_vectors(tmp_path), atol=1e-4)
    if family == "modernbert":
        halves = Embedder.load(tmp_path, "cpu", dtype="float16").encode(ALL[:5])
        assert cosines(halves, peer_vectors(tmp_path)[:5]).min() >= 0.9999


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("modernbert", {"layer_types": ["linear_attention"] * 4}),
        ("modernbert", {"causal_mask": True}),
        ("nomic_bert", {"prenorm": True}),
        ("nomic_bert", {"moe_every_n_layers": 2}),
        ("nomic_bert", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
)
def test_settings_that_are_refused(saved, tmp_path, family, config):
    edit_json(shutil.copytree(saved(family), tmp_path / "model") / "config.json", **config)
    with pytest.raises(gpucore.UnsupportedModel, match=next(iter(config))):
        Embedder.load(tmp_path / "model", "cpu")


def with_outliers(folder):
    """As in trained models, for some tokens one unit of a feed-forward writes a huge value into the stream."""
    file = Safetensors.open(folder / "model.safetensors")
    tensors = {name: file.array(name).copy() for name in file.entries}

    def ending(*ends):
        return next(values for name, values in tensors.items() if name.endswith(ends))

    words, down = (
        ending("tok_embeddings.weight", "embed_tokens.weight"),
        ending("0.mlp.Wo.weight", "0.mlp.down_proj.weight"),
    )
    words[:, 7] = np.where(np.arange(len(words)) % 16 == 9, 1, -1) * (8 if folder.name == "qwen3" else 1.5)
    gate, up = ending("0.mlp.Wi.weight", "0.mlp.gate_proj.weight"), ending("0.mlp.Wi.weight", "0.mlp.up_proj.weight")
    gate[down.shape[1] - 1] = up[-1] = 60 * (np.arange(up.shape[1]) == 7)  # their product is about 200,000
    down[:, -1] = 3 * (np.arange(len(down)) == 5)
    if folder.name == "gemma3_text":  # whose branches end in a norm
        ending("0.post_feedforward_layernorm.weight")[5] = 20_000
    edit_tensors(folder, tensors)
    return folder


@pytest.fixture(scope="module")
def overflowing(saved, tmp_path_factory):
    return cache(lambda name: with_outliers(shutil.copytree(saved(name), tmp_path_factory.mktemp("huge") / name)))


@pytest.mark.parametrize("family", ["modernbert", "qwen3", "gemma3_text"])
def test_activations_beyond_float16(overflowing, family, device):
    folder, halves = overflowing(family), {"dtype": "float16"} if family == "modernbert" else {}
    with Embedder.load(folder, device, **halves) as embedder:
        assert cosines(embedder.encode(ALL[:7]), peer_vectors(folder)[:7]).min() >= 0.9999


def test_those_activations_do_overflow_without_headroom(overflowing, monkeypatch):
    monkeypatch.setattr("gpucore.models.headroom._SCALE", 1)
    with pytest.raises(gpucore.InferenceFailed, match="float16"):
        Embedder.load(overflowing("modernbert"), "cpu", dtype="float16").encode(ALL)


def test_float16_is_refused_where_it_is_not_safe(saved):
    with pytest.raises(gpucore.DtypeMismatch, match="too large for float16"):
        Embedder.load(saved("gemma3_text"), "cpu", dtype="float16")


def test_the_fingerprint_has_the_window_and_rope(saved, tmp_path):
    folder, seen = shutil.copytree(saved("modernbert"), tmp_path / "model"), set()
    for change in [{}, {"local_attention": 20}, {"local_rope_theta": 200.0}]:
        edit_json(folder / "config.json", **change)
        seen.add(Embedder.load(folder, "cpu").fingerprint)
    assert len(seen) == 3


def test_memory_is_linear_in_the_length(tmp_path):
    write_modern(tmp_path, "qwen3", places=32768, layers=1)
    device, used = gpucore.pick("cpu"), []
    for limit in (4096, 32768):
        before = device.memory().used
        with Embedder.load(tmp_path, device, max_tokens=limit):
            used.append(device.memory().used - before)
    assert 4 * used[0] < used[1] < 8.1 * used[0]


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_modernbert_reranker(saved, tmp_path, pooling):
    folder = make_reranker(shutil.copytree(saved("modernbert"), tmp_path / "model"))
    edit_json(folder / "config.json", classifier_pooling=pooling)
    peer = pytest.importorskip("sentence_transformers").CrossEncoder(str(folder), device="cpu")
    theirs = peer.predict([(ALL[2], text) for text in ALL])
    np.testing.assert_allclose(Reranker.load(folder, "cpu").score(ALL[2], ALL), theirs, atol=5e-5)
    assert theirs.std() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "length"), [("modernbert", 8192), ("nomic_bert", 8192), ("qwen3", 32768), ("gemma3_text", 2048)]
)
def test_full_lengths(tmp_path, device, family, length):
    if device.backend == "opencl" and length > 8192:
        pytest.skip("takes minutes on a processor")
    write_modern(tmp_path, family, places=length, layers=2, window=512)
    text = " ".join(paragraphs())
    result = Embedder.load(tmp_path, device).embed(text)
    assert result.tokens[0] == length
    assert cosines(result.vectors, peer_vectors(tmp_path, (text,))) >= 0.9999


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_real_modernbert(device, dtype):
    with load_real(Embedder, name := "answerdotai/ModernBERT-base", device, dtype=dtype, max_tokens=2048) as embedder:
        assert cosines(embedder.encode(ALL), peer_vectors(name)).min() >= 0.9999
