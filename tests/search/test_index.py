import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpucore
import gpucore_mock
from gpucore.search import Index, segments
from support.neighbours import assert_exact, make


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps=st.lists(st.tuples(st.sampled_from([1, 40, 700, 3000]), st.sampled_from([0, 0.1, 0.7, 1])), max_size=6))
def test_adding_and_removing_keep_ids_stable(device, steps):
    vectors, queries = make("gaussian", 18_000, 64, 3)
    index, live, rng = Index(vectors[:0], "l2", device), np.empty(0, int), np.random.default_rng(0)
    for rows, share in steps:
        first = index.next_id
        added = index.add(vectors[first : first + rows])
        assert added.tolist() == list(range(first, first + rows))
        live = np.concatenate([live, added])
        gone = live[(rng.random(len(live)) < share) & (live >= first // 2)]
        index.remove(gone)
        live = np.setdiff1d(live, gone)
        assert (index.ids.tolist(), len(index)) == (live.tolist(), len(live))
        assert_exact(index.search(queries, 20), vectors[live], queries, "l2", 20, live)


def test_removing_a_removed_row_removes_nothing(device):
    index = Index(np.eye(9), device=device)
    for gone in ([1], [2, 3, 4, 5, 7]):  # masked, then dropped from memory
        index.remove(gone)
        with pytest.raises(gpucore.InvalidArgument, match="id 1 was already removed"):
            index.remove([0, 1, 8])
    assert index.ids.tolist() == [0, 6, 8]


@pytest.mark.parametrize("share", [0, 0.001, 0.02, 0.5, 1])
def test_a_filter_is_a_mask_or_a_list_of_ids(device, share):
    vectors, queries = make("narrow band", 6000, 64, 3)
    index, mask = Index(vectors, device=device), np.random.default_rng(0).random(6000) < share
    index.remove(range(5990, 5999))
    ids = np.intersect1d(np.flatnonzero(mask), index.ids)
    for where in (mask, np.flatnonzero(mask), set(ids.tolist()), dict.fromkeys(ids).keys(), iter(ids)):
        assert_exact(index.search(queries, where=where), vectors[ids], queries, "cosine", 10, ids)


@pytest.mark.parametrize(("metric", "width"), [("cosine", 64), ("l2", 77)])
def test_a_narrow_filter_reads_only_its_own_rows(device, metric, width, monkeypatch):
    monkeypatch.setattr(segments, "_QUICK_SCAN", 0)
    vectors, queries = make("gaussian", 9000, width, 3)
    index = Index(vectors[:8000], metric, device)
    index.remove(np.flatnonzero(np.arange(8000) % 3))  # most of it, so that it is rewritten with a table of ids
    index.remove([3, 7998])
    index.add(vectors[8000:])
    index.remove([8001])
    monkeypatch.delattr(segments.Segment, "filtered")
    for where in (range(0, 9000, 100), [8999], [0, 1, 3, 6, 7998, 8000, 8001, 8002, 6]):
        ids = np.intersect1d(where, index.ids)
        assert_exact(index.search(queries, where=where), vectors[ids], queries, metric, 10, ids)
    assert index.search(queries, where=[1, 3, 8001])[1].shape == (3, 0)


def test_repeated_searches_see_new_queries_and_new_rows(device):
    vectors, queries = make("gaussian", 5000, 64, 8)
    index = Index(vectors[:4000], device=device)
    for rows in (4000, 5000):
        index.add(vectors[len(index) : rows])
        results = [index.search(query) for query in queries]
        assert_exact([np.stack(each) for each in zip(*results, strict=True)], vectors[:rows], queries, "cosine", 10)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_repeated_searches_each_follow_their_own_filter(device, metric):
    rng = np.random.default_rng(0)
    vectors, query = rng.standard_normal((9003, 40), np.float32), rng.standard_normal((2, 40), np.float32)
    index = Index(vectors[:8000], metric, device)
    index.add(vectors[8000:])
    index.remove(range(0, 8000, 7))
    # Shares of the first and the second segment, some of which leave one with fewer than k rows, or none.
    for shares in 2 * [(0.5, 0.5), (0.1, 0.9), (1, 1), (0.3, 0.3), (0.5, 0.004), (0, 0.5), (0.004, 0.03), (0.2, 1)]:
        mask = rng.random(9003) < np.repeat(shares, [8000, 1003])
        ids = np.intersect1d(np.flatnonzero(mask), index.ids)
        assert_exact(index.search(query, where=mask), vectors[ids], query, metric, 10, ids)
        assert_exact(index.search(query), vectors[index.ids], query, metric, 10, index.ids)
    assert (2, 10, True) in index._snapshot._replays


def test_a_search_cannot_be_recorded(device):
    index = Index(np.eye(3), "l2", device)
    for _ in range(3):
        assert str(index.search([1, 0, 0])[0]) == "[0. 2. 2.]"
    with pytest.raises(gpucore.CopyFailed, match="search an index"), device.record():
        index.search([0, 1, 0])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_input_and_output_stay_on_the_device(device, dtype):
    vectors, queries = (each.astype(dtype) for each in make("gaussian", 3000, 64, 3))
    tensor = device.asarray(vectors)
    index = Index(tensor, device=device)
    np.testing.assert_array_equal(tensor.numpy(), vectors)
    tensor.free()
    for some in (queries, queries[0]):
        found = index.search(device.asarray(some), on_device=True)
        assert all(each.device is device and each.shape == (*some.shape[:-1], 10) for each in found)
        assert_exact([each.numpy() for each in found], vectors, some, "cosine", 10)


def test_searches_on_several_threads_see_each_add_whole(device):
    vectors, _ = make("gaussian", 6000, 64, 0)
    index = Index(vectors[:2000], device=device)

    def search(seed):
        query = np.random.default_rng(seed).standard_normal(64)
        before, found, after = len(index), index.search(query), len(index)
        seen = max(before, -(-(found[1].max() + 1) // 200) * 200)
        assert seen <= after
        assert_exact(found, vectors[:seen], query, "cosine", 10)

    with ThreadPoolExecutor(4) as threads:
        adding = threads.submit(lambda: [index.add(rows) for rows in np.split(vectors[2000:], 20)])
        list(threads.map(search, range(80)))
        adding.result()


@pytest.mark.parametrize("width", [8, 50, 100, 384])
def test_memory_stays_within_130_percent_and_is_given_back(device, used, width):
    vectors, _ = make("gaussian", 4000, width, 0)
    index = Index(vectors[:2000], device=device)
    for rows in np.split(vectors[2000:], 8):
        index.add(rows)
    assert used() <= 1.3 * vectors.nbytes + 16_000
    index.remove(range(3000))
    assert used() <= 2 * 1.3 * vectors[3000:].nbytes + 16_000
    del index
    assert used() == 0


def test_single_rows_are_copied_a_bounded_number_of_times(monkeypatch):
    monkeypatch.setattr(segments, "_ALWAYS_MERGED", 0)
    sizes, of = [], segments.Segment.of
    monkeypatch.setattr(segments.Segment, "of", lambda vectors, *rest: sizes.append(len(vectors)) or of(vectors, *rest))
    index = Index(np.empty((0, 4)), device="cpu")
    for row in np.ones((1000, 4)):
        index.add(row)
    assert sum(sizes) < 12 * 1000
    assert len(index._snapshot.segments) < 10


def test_an_index_over_the_budget_is_refused_up_front_and_one_within_it_works(device, used):
    vectors, queries = make("gaussian", 8192, 128, 300)
    device.set_budget(device.memory().used + (5 << 20))
    with pytest.raises(gpucore.BudgetExceeded, match=r"8,192 × 128 vectors needs 5\.2\d* MiB .* budget of"):
        Index(vectors, device=device)
    assert used() == 0
    device.set_budget(device.memory().used + (6 << 20))
    index = Index(vectors, device=device)
    with pytest.raises(gpucore.BudgetExceeded):
        index.add(vectors)
    assert_exact(index.search(queries), vectors, queries, "cosine", 10)


def test_rows_beyond_the_largest_buffer_go_into_several(device, monkeypatch):
    monkeypatch.setattr(segments, "MAX_ROWS", 1000)
    vectors, queries = make("gaussian", 3005, 64, 3)
    assert_exact(Index(vectors, device=device).search(queries), vectors, queries, "cosine", 10)


def test_a_backend_with_only_a_host_view_searches_by_the_definitions():
    vectors, queries = make("gaussian", 3000, 64, 3)
    with gpucore_mock.simulate({}):
        index = Index(vectors[:2900], "l2", "mock")
        index.add(vectors[2900:])
        for _ in range(3):
            assert_exact(index.search(queries), vectors, queries, "l2", 10)


def test_a_mask_of_ones_and_zeros_is_not_taken_for_ids():
    index = Index(np.eye(4), device="cpu")
    for call in (lambda mask: index.search(np.ones(4), where=mask), index.remove):
        with pytest.raises(gpucore.DtypeMismatch, match="like a mask"):
            call([0, 0, 1, 1])
    assert len(index) == 4


def test_a_list_of_ids_for_each_query_is_refused():
    index = Index(vectors := np.eye(5), device="cpu")
    with pytest.raises(gpucore.ShapeMismatch, match="all the queries"):
        index.search(vectors[:2], 1, where=[[1, 2], [0, 4]])
    assert index.search(vectors[4], 1, where=np.argwhere([0, 0, 1, 0, 1]))[1] == [4]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_forked_during_another_threads_add_can_add():
    def hold():
        with index._writing:
            holding.set()
            forked.wait()

    index, holding, forked = Index(np.eye(3), device="cpu"), threading.Event(), threading.Event()
    threading.Thread(target=hold).start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=index.add, args=[np.ones(3)], daemon=True)
    child.start()
    forked.set()
    child.join(60)
    assert child.exitcode == 0
