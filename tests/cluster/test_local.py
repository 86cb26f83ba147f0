"""The sharded index and the stages, on a private Ray instance."""

import gc
import json
import os
import re
import select
import shutil
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import gpucore
from gpucore import cluster
from gpucore.cluster import ShardedIndex
from gpucore.cluster import index as sharding
from gpucore.cluster.connection import placement
from gpucore.core.files import DRAFT
from gpucore.embedding import Embedder, Reranker
from gpucore.llm import LLM
from gpucore.search import Index
from gpucore.serve.access import is_loopback
from support.encoder_models import make_reranker, write_model
from support.hf_decoders import write_decoder_folder
from support.sharding import assert_same, kill, process_of, tied_vectors

QUERIES = tied_vectors(5, seed=1)


@pytest.fixture(scope="module", autouse=True)
def instance():
    cluster.connect("local", num_cpus=2, object_store_memory=200 << 20, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def pair():
    """A sharded index and a single one. Tests change both alike."""
    vectors = tied_vectors(500)
    with ShardedIndex(vectors, "l2", "cpu", shards=3) as sharded:
        yield sharded, Index(vectors, "l2", "cpu")


def test_it_listens_on_loopback_and_gathers_no_statistics(pair):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    hosts = set()
    for process in processes:
        facts = process.as_dict(["net_connections", "cmdline"], ad_value=[])
        hosts |= {each.laddr.ip.removeprefix("::ffff:") for each in facts["net_connections"]}
        assert not any(word.endswith("dashboard.py") for word in facts["cmdline"])
    assert hosts and all(map(is_loopback, hosts))
    assert process_of(pair[0], 0).environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    with pytest.raises(gpucore.InvalidArgument, match="already connected"):
        cluster.connect("local")


def test_a_stored_folder_opens_whole_and_a_change_clears_what_a_killed_writer_left(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released" / "shards", tmp_path / "shards")
    left = [folder / "change-1-0123456789abcdef.npz", folder / DRAFT.format("0123456789abcdef")]
    for path in (*left, notes := folder / "shard-0-notes.txt"):
        path.touch()
    with ShardedIndex.load(folder, "cpu") as index:
        assert (index.shards, index.metric, index.next_id) == (2, "l2", 9)
        scores, ids = index.search([0, 0, 0])
        assert (ids.tolist(), scores.tolist()) == ([8, 0, 1, 3, 4, 5, 6, 7], [3, 5, 50, 302, 509, 770, 1085, 1454])
        index.remove([0])
        assert notes.exists() and not any(path.exists() for path in left)
        with pytest.raises(AttributeError):
            index.metric = "dot"


def test_assignments_and_what_is_no_dataset_are_refused(pair):
    for name in ("metric", "shards", "folder", "timeout"):
        with pytest.raises(AttributeError):
            setattr(pair[0], name, 1)
    with pytest.raises(gpucore.InvalidArgument, match="Ray Dataset, not a list"):
        cluster.embed(["a"], "model")


def test_a_forked_child_gets_an_error_and_leaves_the_parents_index_alone(pair):
    with pair[0]._lock:
        if not (child := os.fork()):
            try:
                pair[0].close()
                pair[0]._discard()
                pair[0].search(QUERIES)
            except gpucore.NotInitialized:
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (pair[0].folder / "index.json").exists()
    assert_same(*pair, QUERIES)


def test_a_dataset_asks_nothing_of_prometheus(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as prometheus:
        monkeypatch.setenv("RAY_PROMETHEUS_HOST", f"http://127.0.0.1:{prometheus.getsockname()[1]}")
        assert len(ray.data.range(2, override_num_blocks=1).take_all()) == 2
        assert select.select([prometheus], [], [], 0) == ([], [], [])


def test_an_index_grows_from_nothing_with_a_single_ones_results(monkeypatch):
    monkeypatch.setattr(sharding, "rows_at_once", lambda width: 331)  # so that one `add` is several changes
    vectors = np.random.default_rng(0).standard_normal((3001, QUERIES.shape[1]))
    with ShardedIndex(vectors[:0], "cosine", "cpu", shards=2) as sharded:
        single = Index(vectors[:0], "cosine", "cpu")
        for rows in (vectors[:0], vectors[0], vectors[1:]):
            assert np.array_equal(sharded.add(rows), single.add(rows))
            assert_same(sharded, single, QUERIES)
        assert sharded.devices == ["cpu:0"] * 2
    assert not sharded.folder.exists()
    with pytest.raises(gpucore.NotInitialized):
        sharded.search(QUERIES)


def test_ties_filters_and_removals_match_a_single_index(pair):
    for index in pair:
        index.remove(index.ids[::7])
        index.add(tied_vectors(11, seed=2).tolist())
    mask = np.arange(pair[0].next_id) % 5 == 0
    for options in ({}, {"k": 1}, {"k": 9999}, {"where": mask}, {"where": [3, 6, 0]}, {"where": []}):
        assert_same(*pair, QUERIES, **options)
    assert_same(*pair, QUERIES[0])
    assert_same(*pair, QUERIES[:0])


def test_bad_input_gets_a_single_indexs_errors_and_changes_nothing(pair):
    poisoned, gone = tied_vectors(9), pair[0].ids[4]
    poisoned[7, 1] = np.nan
    for index in pair:
        index.remove([gone])
    for call in (
        lambda index: index.add(poisoned),
        lambda index: index.search(poisoned),
        lambda index: index.search([1, 2]),
        lambda index: index.search(QUERIES, 0),
        lambda index: index.remove([index.ids[0], gone]),
        lambda index: index.remove([10**6]),
    ):
        with pytest.raises(gpucore.Error) as wanted:
            call(pair[1])
        with pytest.raises(wanted.type, match=re.escape(str(wanted.value))):
            call(pair[0])
    assert_same(*pair, QUERIES)


def test_a_killed_actor_comes_back_with_every_change(pair):
    for index in pair:
        index.add(QUERIES)
        index.remove(index.ids[:9])
    kill(pair[0], 1)
    assert_same(*pair, QUERIES, k=9999)


def test_shards_that_lose_their_devices_together_all_restart(pair):
    def lose_it(shard):
        def search(*_, **__):
            raise gpucore.DeviceLost("gone")

        shard._held[1].search = search

    processes = [process_of(pair[0], shard) for shard in range(3)]
    ray.get([actor.__ray_call__.remote(lose_it) for actor in pair[0]._group.actors])
    with pytest.raises(gpucore.DeviceLost, match="gone"):
        pair[0].search(QUERIES)
    assert not psutil.wait_procs(processes, 60)[1]
    assert_same(*pair, QUERIES)


def test_a_shard_that_cannot_reload_fails_every_call_until_it_can(pair):
    sharded, single = pair
    for index in pair:
        index.add(tied_vectors(30, seed=3))
    path = sharded.folder / f"change-2-{sharded._manifest.changes[-1]}.npz"
    whole, files = path.read_bytes(), sorted(sharded.folder.iterdir())
    path.write_bytes(whole[:300] + bytes([whole[300] ^ 1]) + whole[301:])
    kill(sharded, 2)
    for call in (sharded.search, sharded.add):  # the other shards take these rows, and must give them up
        with pytest.raises(gpucore.FileFormat, match=f"{path.name} is missing or damaged"):
            call(QUERIES)
    assert sorted(sharded.folder.iterdir()) == files
    path.write_bytes(whole)
    assert_same(sharded, single, QUERIES, k=9999)


def test_a_shard_that_hangs_times_out(pair, monkeypatch):
    process = process_of(pair[0], 0)
    with monkeypatch.context() as patch:
        patch.setattr(pair[0]._group, "_timeout", 0.2)
        process.suspend()
        try:
            with pytest.raises(gpucore.Timeout, match="shard 0"):
                pair[0].search(QUERIES)
        finally:
            process.resume()
    assert_same(*pair, QUERIES)


def test_a_folder_outlives_its_index_and_has_one_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "_MAX_CHANGES", 3)
    vectors = tied_vectors(99)
    first, single = ShardedIndex(vectors, "dot", "cpu", shards=1, folder=tmp_path), Index(vectors, "dot", "cpu")
    for row in QUERIES:
        assert first.add(row) == single.add(row)
    assert len(list(tmp_path.iterdir())) == 3  # the manifest, the shard as of the fourth row, and the fifth
    with pytest.raises(gpucore.FileFormat, match="not empty"):
        ShardedIndex(vectors, folder=tmp_path)

    with ShardedIndex.load(tmp_path, "cpu", ray_options={"max_restarts": 0}) as second:
        for index in (second, single):
            index.remove([5])
        with pytest.raises(gpucore.FileFormat, match="another index has changed"):
            first.add(QUERIES)
        assert_same(second, single, QUERIES)
        kill(second, 0)
        with pytest.raises(gpucore.DeviceLost, match="no whole answer"):
            second.search(QUERIES)
    process = process_of(first, 0)
    del first
    gc.collect()
    assert not psutil.wait_procs([process], 60)[1] and (tmp_path / "index.json").exists()


@pytest.mark.parametrize("change", [{"format": 2}, {"shards": 0}, {"base": "../x"}, {"changes": 3}, {"other": 1}])
def test_a_damaged_manifest_is_refused(pair, tmp_path, change):
    manifest = json.loads((pair[0].folder / "index.json").read_text())
    (tmp_path / "index.json").write_text(json.dumps(manifest | change))
    with pytest.raises(gpucore.FileFormat, match=r"index\.json"):
        ShardedIndex.load(tmp_path)


def test_a_failed_start_leaves_its_folder_empty(tmp_path):
    with pytest.raises(gpucore.DeviceNotFound):
        ShardedIndex(QUERIES, device="cpu:7", folder=tmp_path)
    with pytest.raises(gpucore.InvalidArgument, match="give a name"):
        ShardedIndex(QUERIES, device=gpucore.pick("cpu"), folder=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("gpus", "asked", "count", "share"), [(0, None, 1, 0), (1, 3, 3, 0.01), (4, None, 4, 1), (2, 5, 5, 0.33)]
)
def test_workers_share_out_the_gpus(monkeypatch, gpus, asked, count, share):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"GPU": float(gpus)})
    workers, options = placement("workers", asked, None)
    assert (workers, options["num_gpus"]) == (count, share)


def test_stages_give_the_librarys_results(tmp_path, monkeypatch):
    encoder, decoder = write_model(tmp_path / "bert"), write_decoder_folder(tmp_path / "tiny", "llama")
    texts = [f"text number {number}" for number in range(9)] + ["word " * 60]
    rows = [{"id": n, "text": text, "chat": [{"role": "user", "content": text}]} for n, text in enumerate(texts)]
    monkeypatch.chdir(tmp_path)
    data = cluster.embed(ray.data.from_items(rows, override_num_blocks=2), "bert", device="cpu", batch_size=4)
    scorer = make_reranker(write_model(tmp_path / "scorer"))
    data = cluster.rerank(data, scorer, query_column="text", device="cpu")
    data = cluster.generate(data, decoder, column="chat", device="cpu", max_tokens=5)
    found = sorted(data.take_all(), key=lambda row: row["id"])

    wanted, llm = Embedder.load(encoder, "cpu").embed(texts), LLM.load(decoder, "cpu")
    assert np.allclose([row["embedding"] for row in found], wanted.vectors, atol=1e-5)
    assert [row["embedding_truncated"] for row in found] == [False] * 9 + [True]
    scores = Reranker.load(scorer, "cpu").score_pairs(texts, texts).scores
    assert np.allclose([row["score"] for row in found], scores, atol=1e-5)
    replies = [llm.chat(row["chat"], max_tokens=5).wait() for row in rows]
    assert [(r["reply"], r["reply_finish_reason"]) for r in found] == [(r.text, r.finish_reason) for r in replies]

    with pytest.raises(gpucore.InvalidArgument, match="did you mean 'max_tokens'"):
        cluster.generate(data, decoder, max_token=1)
    with pytest.raises(gpucore.InvalidArgument, match="did you mean 'dtype'"):
        cluster.embed(data, encoder, load={"dtyp": "float32"})
    with pytest.raises(Exception, match=r"GPU-E101.*absent\.gguf"):
        cluster.generate(ray.data.from_items(rows), tmp_path / "absent.gguf", column="text").take_all()


@pytest.mark.parametrize(("share", "in_turn"), [(1, True), (0.5, False), (0, False)])
def test_stages_that_do_not_fit_the_gpus_together_take_turns(monkeypatch, share, in_turn):
    finished = []
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"GPU": 2.0})
    monkeypatch.setattr(ray.data.Dataset, "materialize", lambda self: finished.append(self) or self)
    first = cluster.embed(ray.data.range(1), "model", ray_options={"num_gpus": share}).limit(1)
    assert not finished
    cluster.generate(first, "model", ray_options={"num_gpus": share})
    assert bool(finished) == in_turn
