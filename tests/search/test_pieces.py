"""Rows of several vectors."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpucore
from gpucore.search import Index, pieces, searching

RNG = np.random.default_rng(0)
COUNTS = np.array([1, 300, 2, 1, 5, *RNG.integers(1, 4, 35)])
VECTORS = RNG.integers(-2, 3, (COUNTS.sum(), 8)).astype(np.float32)  # whole numbers, so that scores are exact and tie
QUERIES = RNG.integers(-2, 3, (5, 8)).astype(np.float32)


def assert_nearest(found, metric, k, among):
    costs = ((QUERIES[:, None] - VECTORS) ** 2).sum(-1) if metric == "l2" else -QUERIES @ VECTORS.T
    best = np.minimum.reduceat(costs, np.cumsum(COUNTS) - COUNTS, axis=1)[:, among]
    order = np.argsort(best, stable=True)[:, :k]
    np.testing.assert_array_equal(found[1], np.array(among)[order])
    np.testing.assert_array_equal(found[0], np.take_along_axis(best, order, 1) * (1 if metric == "l2" else -1))


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_each_row_comes_once_with_its_best_score(device, tmp_path, metric):
    index, rows = Index.from_pieces(VECTORS, COUNTS, metric, device), list(range(40))
    for k in (1, 7, 50):
        assert_nearest(index.search(QUERIES, k), metric, k, rows)
    assert_nearest([part.numpy() for part in index.search(device.asarray(QUERIES), 7, on_device=True)], metric, 7, rows)
    for where in ([0, 3], [1, 2, 9]):
        assert_nearest(index.search(QUERIES, where=where), metric, 10, where)
    index.remove([1, 3])
    index.save(tmp_path / "saved")
    for each in (index, Index.load(tmp_path / "saved", device)):
        assert_nearest(each.search(QUERIES, 7), metric, 7, [0, 2, *rows[4:]])
        assert (len(each), each.add(VECTORS[0]).tolist()) == (38, [40])


def test_one_long_text_is_not_searched_to_its_end(monkeypatch):
    def search(segments, metric, queries, scores, ids):
        depths.append(scores.shape[1])
        searching.search(segments, metric, queries, scores, ids)

    depths = []
    monkeypatch.setattr(pieces, "search", search)
    vectors = np.concatenate([np.arange(3000.0, 0, -1), [-4, -2, -3, -5]])[:, None]
    scores, ids = Index.from_pieces(vectors, [3000, 2, 1, 1], "dot", "cpu").search([1.0], 3)
    assert (scores.tolist(), ids.tolist()) == ([3000, -2, -3], [0, 1, 2])
    assert sum(depths) < 100


def test_a_reader_that_knows_no_pieces_finds_each_rows_first(tmp_path):
    Index.from_pieces(np.eye(3), [2, 1], "dot", "cpu").save(tmp_path / "saved")
    assert load_file(tmp_path / "saved")["vectors"].tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("counts", [[1, 1], [3, 0], [1.5, 1.5], {0: 3}, 3])
def test_counts_must_cover_the_vectors(counts):
    with pytest.raises(gpucore.ShapeMismatch):
        Index.from_pieces(np.eye(3), counts, device="cpu")
