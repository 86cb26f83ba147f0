"""Input as it comes in practice."""

import numpy as np
import pytest

import gpucore
from gpucore.search import Index
from support.neighbours import assert_exact, make


def test_k_above_the_row_count_gives_every_row(device):
    vectors, queries = make("gaussian", 7, 64, 2)
    assert_exact(Index(vectors, device=device).search(queries, 50), vectors, queries, "cosine", 7)


def test_an_empty_index_and_no_queries_give_empty_results(device):
    index = Index(np.empty((0, 4)), device=device)
    assert [each.shape for each in index.search(np.ones((3, 4)))] == [(3, 0)] * 2
    assert [each.shape for each in index.search(np.ones(4))] == [(0,)] * 2
    index.add(np.eye(4))
    assert [each.shape for each in index.search([], 2)] == [(0, 2)] * 2


def test_a_zero_vector_has_cosine_zero(device):
    index = Index([[0, 0], [-1, 0], [3, 0]], device=device)
    assert [each.tolist() for each in index.search([2, 0])] == [[1, 0, -1], [2, 0, 1]]
    assert [each.tolist() for each in index.search([0, 0])] == [[0, 0, 0], [0, 1, 2]]


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
def test_nan_and_infinity_are_refused_by_row(device, metric, value):
    vectors = make("gaussian", 3000, 64, 0)[0].astype(np.float64)
    index = Index(vectors, metric, device)
    vectors[2, 63] = value
    for call in (lambda: Index(vectors, metric, device), lambda: index.add(vectors)):
        with pytest.raises(gpucore.InvalidArgument, match="row 2 of the vectors holds NaN or infinity"):
            call()
    for _ in range(3):
        with pytest.raises(gpucore.InvalidArgument, match="row 2 of the queries holds NaN or infinity"):
            index.search(vectors[:4])
    assert len(index) == index.next_id == 3000


def test_cosine_takes_any_length_but_dot_refuses_what_would_overflow(device):
    vectors = np.float32([[3e37, 4e37], [4e-35, 3e-35]])
    np.testing.assert_allclose(Index(vectors, device=device).search([1e-30, 0])[0], [0.8, 0.6], 1e-6)
    with pytest.raises(gpucore.InvalidArgument, match=r"row 0 .* beyond 1e15"):
        Index(vectors, "dot", device)


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_duplicates_come_lowest_id_first(device, metric):
    vectors, queries = make("gaussian", 9000, 100, 9)
    copies = [5, 6, 1030, 5999, 6000, 8123, 8999]
    vectors[copies] = vectors[-1]
    index = Index(vectors[:6000], metric, device)
    index.add(vectors[6000:8500])
    index.add(vectors[8500:])
    assert index.search(queries[0], 6)[1].tolist() == index.search(queries, 6)[1][0].tolist() == copies[:6]
    assert Index(np.ones((9000, 100)), metric, device).search(queries, 4)[1].tolist() == [[0, 1, 2, 3]] * 9


def test_70000_queries(device):
    vectors, queries = make("gaussian", 70, 48, 70_000)
    assert_exact(Index(vectors, device=device).search(queries, 2), vectors, queries, "cosine", 2)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(cuda):
    block, queries = make("gaussian", 1 << 13, 1024, 3)
    vectors = cuda.zeros(((1 << 21) + 2 * len(block), 1024))
    vectors[-len(block) :].write(block)
    index, ids = Index(vectors, device=cuda), np.arange(len(vectors))[-len(block) :]
    for some in (queries[0], queries):
        assert_exact(index.search(some), block, some, "cosine", 10, ids)
        scores = gpucore.ops.cosine_similarity(cuda.asarray(some), vectors)
        assert_exact([each.numpy() for each in gpucore.ops.topk(scores, 10)], block, some, "cosine", 10, ids)


def mapped(array, folder):
    np.save(path := folder / f"{len(array)}.npy", array)
    return np.load(path, mmap_mode="r")


FORMS = {
    "float64": lambda array, folder: array.astype(np.float64),
    "float16": lambda array, folder: array.astype(np.float16),
    "big-endian": lambda array, folder: array.astype(">f4"),
    "lists": lambda array, folder: array.tolist(),
    "fortran": lambda array, folder: np.asfortranarray(array),
    "slice": lambda array, folder: np.repeat(np.repeat(array[::-1], 2, 0), 3, 1)[::-2, ::3],
    "memory map": mapped,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_clean_array_s_result(device, tmp_path, form):
    vectors, queries = (each.astype(np.float16).astype(np.float32) for each in make("gaussian", 500, 48, 3))
    index = Index(FORMS[form](vectors, tmp_path), device=device)
    for _ in range(3):
        found = index.search(FORMS[form](queries, tmp_path))
        np.testing.assert_array_equal(found, Index(vectors, device=device).search(queries))


def test_a_query_of_the_wrong_width_names_both(device):
    index = Index(np.eye(8), device=device)
    for call in (index.search, index.add):
        with pytest.raises(gpucore.ShapeMismatch, match="width 5, but the index has width 8"):
            call(np.ones(5))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda index: Index([[1]], "cosin"), gpucore.InvalidArgument, "did you mean 'cosine'"),
        (lambda index: Index([]), gpucore.ShapeMismatch, r"\[rows, width\]"),
        (lambda index: index.add([[1, 2], [3]]), gpucore.InvalidArgument, "equal length"),
        (lambda index: index.add([["a", "b"]]), gpucore.DtypeMismatch, "real numbers"),
        (lambda index: index.add([[1j, 0]]), gpucore.DtypeMismatch, "complex"),
        (lambda index: index.search(np.ones((2, 2, 2))), gpucore.ShapeMismatch, r"\[rows, 2\]"),
        (lambda index: index.search([1, 0], 0), gpucore.InvalidArgument, "k must be"),
        (lambda index: index.search([1, 0], 2.5), gpucore.InvalidArgument, "k must be"),
        (lambda index: index.search([1, 0], where=[True]), gpucore.ShapeMismatch, "each of 2 ids"),
        (lambda index: index.search([1, 0], where=[2]), gpucore.InvalidArgument, "no id 2"),
        (lambda index: index.remove([0, -1]), gpucore.InvalidArgument, "no id -1"),
        (lambda index: index.remove([True, False]), gpucore.DtypeMismatch, "whole numbers"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, error, text):
    with gpucore.pick("cpu"):
        index = Index(np.eye(2))
        with pytest.raises(error, match=text):
            call(index)
    assert index.ids.tolist() == [0, 1]
