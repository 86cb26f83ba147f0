"""Reranking and ModernBERT beside sentence-transformers, with models of real shapes and random weights."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
from harness import Row, best, seconds

from gpucore.embedding import Embedder, Reranker
from support.encoder_models import BERT_BASE, MINILM, cosines, edit_json, make_reranker, paragraphs, write_model
from support.modern_encoders import MODERNBERT_BASE, write_modern

QUERY = "how do I pick a compute backend at run time?"
PEER = "sentence-transformers"


def rows(device, peers):
    """The peer also checks the results, so it always runs."""
    if device.backend in ("cpu", "cuda"):
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
            written = threads.submit(write_modernbert, Path(folder) / "modern")
            import_module("sentence_transformers")  # which takes longer
            yield from modernbert(device, written.result())
            yield from reranking(device, write_reranker(Path(folder) / "small", MINILM), "MiniLM-L6")
            if device.backend == "cuda":
                yield from reranking(device, write_reranker(Path(folder) / "base", BERT_BASE), "BERT-base")


def write_reranker(folder, shape):
    make_reranker(write_model(folder, **shape | {"limit": 512}))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    return folder


def write_modernbert(folder):
    return write_modern(folder, "modernbert", spread=0.7, **MODERNBERT_BASE)


def reranking(device, folder, name):
    ours, theirs = Reranker.load(folder, device), peer("CrossEncoder", folder, device)
    for count in (100,) if device.backend == "cpu" else (100, 2000):
        documents = texts(count, 500)
        pairs = [(QUERY, document) for document in documents]
        result = ours.score_pairs([QUERY] * count, documents)
        np.testing.assert_allclose(result.scores, theirs.predict(pairs), atol=5e-3 if device.backend == "cpu" else 2e-2)
        job = f"Rerank {count:,} documents of {result.tokens.mean():.0f} tokens, {name}"
        sizes = (8, 32) if device.backend == "cpu" else (128, 512)
        calls = [lambda size=size, pairs=pairs: theirs.predict(pairs, batch_size=size) for size in sizes]
        yield compared(device, job, lambda documents=documents: ours.score(QUERY, documents), calls)


def modernbert(device, folder):
    ours, theirs = Embedder.load(folder, device), peer("SentenceTransformer", folder, device)
    on_cpu = device.backend == "cpu"
    for length, count in [(8192, 1 if on_cpu else 8), (512, 4 if on_cpu else 128), (16, 1)]:
        ours.max_tokens = theirs.max_seq_length = length
        some = texts(count, 4 * length)
        result = ours.embed(some)
        assert cosines(result.vectors[:2], theirs.encode(some[:2])).min() >= 0.9999
        sizes = {min(count, tokens // length) for tokens in (1 << 14, 1 << 16)}
        calls = [lambda size=size, some=some: theirs.encode(some, batch_size=size) for size in sizes]
        job = f"Embed {count} of {result.tokens.mean():,.0f} tokens, ModernBERT-base"
        yield compared(device, job, lambda some=some: ours.encode(some), calls)


def texts(count, characters):
    prose = " ".join(paragraphs())
    starts = itertools.islice(itertools.cycle(range(0, len(prose) - characters, 211)), count)
    return [prose[start : start + characters] for start in starts]


def peer(kind, folder, device):
    model = getattr(import_module("sentence_transformers"), kind)(str(folder), device=device.backend)
    return model if device.backend == "cpu" else model.half()


def compared(device, job, ours, theirs):
    """The peer gets the best of its batch sizes."""
    on_cpu = device.backend == "cpu"
    mine, *others = best(ours, *theirs, rounds=1) if on_cpu else seconds(ours, *theirs, rounds=2)
    return Row(job, "ms", 1e3 * mine, None, PEER, 1e3 * min(others), 1.5 if on_cpu else 3)
