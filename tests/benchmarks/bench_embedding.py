"""Embedding on a GPU, with models of real shapes and random weights."""

import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
from harness import Row, process, seconds

from gpucore.embedding import Embedder
from gpucore.embedding.golden import reference
from support.encoder_models import BERT_BASE, MINILM, cosines, paragraphs, write_model

QUERY = "how do I pick a compute backend at run time?"
PEER = "sentence-transformers"


def rows(device, peers):
    if device.info.kind == "cpu":
        return
    version = import_module("tokenizers").__version__
    many = 40_000 if version.startswith("0.") else 100_000
    jobs = [("MiniLM-L6", MINILM, 0.3, many), ("BERT-base", BERT_BASE, 0.6, 45_000)]
    if device.backend != "cuda":
        jobs, peers = [("MiniLM-L6", MINILM, None, 12_500)], False
    texts = [f"{index} {paragraphs()[index % len(paragraphs())]}" for index in range(20_000)]

    for name, shape, latency_target, rate_target in jobs:
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder), **shape)
            embedder = Embedder.load(folder, device)
            latency, rate = speeds(embedder.encode, texts, rounds=5)
            tokens = check(embedder, folder, texts)
            their_latency, their_rate = speeds(peer(folder), texts, rounds=1) if peers else (None, None)
            yield Row(f"Embed one text, {name}", "ms", latency, latency_target, PEER, their_latency)
            job = f"Embed 20,000 texts of {tokens:.0f} tokens, {name}, tokenizers {version}"
            yield Row(job, "texts/s", rate, rate_target, PEER, their_rate)
            if shape is MINILM and device.backend == "cuda":
                yield start_up(folder, peers)


def speeds(encode, texts, rounds):
    return 1e3 * seconds(lambda: encode(QUERY), repeat=50), len(texts) / seconds(lambda: encode(texts), rounds=rounds)


def check(embedder, folder, texts):
    """Compare texts from all over the run with the NumPy definitions. Returns the mean count of tokens."""
    result, chosen = embedder.embed(texts), [0, 7001, 13002, len(texts) - 1]
    ours = np.vstack([embedder.encode(QUERY), result.vectors[chosen]])
    assert cosines(ours, reference(folder, [QUERY, *(texts[index] for index in chosen)])).min() >= 0.9999
    return result.tokens.mean()


def peer(folder):
    model = import_module("sentence_transformers").SentenceTransformer(folder, device="cuda").half()
    return lambda texts: model.encode(texts, batch_size=512)


def start_up(folder, peers):
    ours = f"from gpucore.embedding import Embedder; assert Embedder.load({folder!r}, 'cuda').encode('hi').any()"
    theirs = f"import sentence_transformers as st; st.SentenceTransformer({folder!r}, device='cuda').encode('hi')"
    their_time = seconds(process(theirs), rounds=1) if peers else None
    return Row("Process start to first vector", "s", seconds(process(ours), rounds=2), 2.5, PEER, their_time)
