"""Actors find the GPU by themselves, and share it."""

import numpy as np
import pytest
import ray

from gpucore import cluster
from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore.search import Index
from support.encoder_models import cosines, write_model
from support.gguf_models import write_random
from support.sharding import assert_same, kill, tied_vectors

pytestmark = pytest.mark.gpu


@pytest.fixture
def instance():
    cluster.connect("local", num_cpus=4, object_store_memory=200 << 20, log_to_driver=False)
    assert ray.cluster_resources()["GPU"] >= 1
    yield
    ray.shutdown()


def test_shards_and_stages_share_one_card(instance, tmp_path):
    vectors, queries = tied_vectors(50_000), tied_vectors(5, seed=1)
    encoder, decoder = write_model(tmp_path / "bert"), write_random(tmp_path / "tiny.gguf", "llama")
    texts = [f"text number {number}" for number in range(5)]
    with cluster.ShardedIndex(vectors, "l2", shards=2) as sharded:
        assert sharded.devices == ["cuda:0"] * 2
        kill(sharded, 1)
        assert_same(sharded, Index(vectors, "l2", "cuda"), queries, k=100)

        data = cluster.embed(ray.data.from_items([{"text": text} for text in texts]), encoder, device="cuda")
        data = cluster.generate(data, decoder, column="text", device="cuda", max_tokens=1)
        found = sorted(data.take_all(), key=lambda row: row["text"])
    wanted = Embedder.load(encoder, "cuda").encode(texts)
    assert cosines(np.array([row["embedding"] for row in found]), wanted).min() > 0.9999
    replies = LLM.load(decoder, "cuda").generate_batch(texts, max_tokens=1)
    assert [row["reply"] for row in found] == [reply.text for reply in replies]
