"""A cluster of two nodes on this machine, joined by its address."""

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

from gpucore import cluster
from gpucore.cluster.connection import private
from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore.search import Index
from support.encoder_models import write_model
from support.gguf_models import write_random
from support.sharding import assert_same, tied_vectors

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes():
    """Each claims a GPU, which only decides where workers go."""
    with private():
        nodes = Cluster()
        try:
            nodes.add_node(num_gpus=1, include_dashboard=False)
            second = nodes.add_node(num_gpus=1)
            cluster.connect(nodes.address)
            yield nodes, second
        finally:
            ray.shutdown()
            nodes.shutdown()


def places(index):
    def place(_):
        return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

    return ray.get([actor.__ray_call__.remote(place) for actor in index._group.actors])


def test_shards_outlive_a_node(nodes):
    nodes, second = nodes
    vectors, queries = tied_vectors(1001), tied_vectors(5, seed=1)
    with cluster.ShardedIndex(vectors, "l2", "cpu") as sharded:
        single, before = Index(vectors, "l2", "cpu"), places(sharded)
        assert len({node for node, _ in before}) == 2 and all(len(gpus) == 1 for _, gpus in before)
        for index in (sharded, single):
            index.remove([0, 1, 500])
        assert_same(sharded, single, queries)

        nodes.remove_node(second)
        nodes.add_node(num_gpus=1)
        assert_same(sharded, single, queries, k=2000)
        assert places(sharded) != before


def test_stages_run_on_both_nodes(nodes, tmp_path):
    encoder, decoder = write_model(tmp_path / "bert"), write_random(tmp_path / "tiny.gguf", "llama")
    texts = [f"text number {number}" for number in range(64)]
    data = ray.data.from_items([{"id": n, "text": text} for n, text in enumerate(texts)], override_num_blocks=8)
    # Each stage wants every GPU, so they take turns.
    data = cluster.embed(data, encoder, device="cpu", batch_size=8).materialize()
    assert "2 nodes used" in data.stats()
    data = cluster.generate(data, decoder, column="text", device="cpu", batch_size=8, max_tokens=5).materialize()
    found = sorted(data.take_all(), key=lambda row: row["id"])
    assert np.allclose([row["embedding"] for row in found], Embedder.load(encoder, "cpu").encode(texts), atol=1e-5)
    wanted = LLM.load(decoder, "cpu").generate_batch(texts, max_tokens=5)
    assert [row["reply"] for row in found] == [reply.text for reply in wanted]
