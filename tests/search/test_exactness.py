import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpucore import ops
from gpucore.search import Index, passes, searching
from support.neighbours import KINDS, assert_exact, make, true_scores

METRICS = ["cosine", "dot", "l2"]
with_device = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_results_are_those_of_float64(device, kind, metric):
    vectors, queries = make(kind, 4001, 100, 11)
    index = Index(vectors, metric, device)
    for some, k in [(queries[0], 1), (queries[1], 10), (queries, 60)]:
        assert_exact(index.search(some, k), vectors, some, metric, k)


@pytest.mark.parametrize("width", [1, 3, 50, 64, 384, 1539])
def test_any_width(device, width):
    vectors, queries = make("gaussian", 4000, width, 9)
    index = Index(vectors, "l2", device)
    for some in (queries[0], queries):
        assert_exact(index.search(some, 7), vectors, some, "l2", 7)


@pytest.mark.parametrize("count", [2, 4, 17, 40, 131])
def test_any_number_of_queries(device, count):
    vectors, queries = make("gaussian", 2500, 100, count)
    index = Index(vectors, "dot", device)
    for k in (5, 200):  # screened, and not
        assert_exact(index.search(queries, k), vectors, queries, "dot", k)


@pytest.mark.parametrize("k", [300, 2048, 2100, 20_000, 70_000])
def test_any_k(device, k):
    vectors, queries = make("gaussian", 110_000 if 2000 < k < 3000 else 70_000, 48, 2)
    assert_exact(Index(vectors, "dot", device).search(queries, k), vectors, queries, "dot", k)


@with_device
@given(
    kind=st.sampled_from(list(KINDS)),
    metric=st.sampled_from(["dot", "l2"]),
    width=st.sampled_from([48, 100, 131, 800]),
    powers=st.tuples(st.integers(-40, 14), st.integers(-40, 14)),
    seed=st.integers(0, 999),
)
def test_no_row_scores_above_its_bound(device, kind, metric, width, powers, seed):
    both = make(kind, 64, width, 3, seed)
    vectors, queries = (
        each / abs(each).max() * np.float32(10.0**power) for each, power in zip(both, powers, strict=True)
    )
    on_device = device.asarray(queries), device.asarray(vectors)
    best, rest, _ = ops.scan_sketch(on_device[0], ops.sketch_rows(on_device[1], metric), buckets=64)
    assert np.isfinite(best.numpy()).all()
    assert (rest.numpy() == -np.inf).all()
    assert (best.numpy() >= ops.similarity(*on_device, metric).numpy()).all()


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_the_bound_holds_when_the_query_lies_along_the_rounding_error(driver_device, metric):
    vectors, _ = make("narrow band", 64, 128, 0)
    sketch = ops.sketch_rows(driver_device.asarray(vectors), metric)
    centre, codes, terms = (part.numpy() for part in sketch.parts)
    errors = vectors - centre[0] - (terms[:, 1:] << 16).view(np.float32) * codes
    queries = 100 * errors + (centre[0] if metric == "l2" else 0)
    best = ops.scan_sketch(driver_device.asarray(queries), sketch, buckets=64)[0].numpy()
    margins = best - true_scores(vectors, queries, metric)[0]
    assert (margins >= 0).all()
    assert (margins.diagonal() < 0.7 * np.median(margins)).all()  # the row's half of the allowance is used up


@pytest.mark.parametrize(
    ("kind", "pruned"), [("gaussian", True), ("narrow band", True), ("sorted", True), ("all alike", False)]
)
def test_every_row_is_scored_only_if_the_bound_prunes_nothing(device, monkeypatch, kind, pruned):
    vectors, queries = make(kind, 30_000, 64, 3)
    plans = []
    monkeypatch.setattr(searching, "Pass", lambda plan: plans.append(plan) or passes.Pass(plan))
    assert_exact(Index(vectors, device=device).search(queries), vectors, queries, "cosine", 10)
    assert [plan.screened for plan in plans] == ([True] if pruned else [True, False])


@pytest.mark.parametrize("on_device", [False, True])
def test_a_batch_in_which_some_queries_are_unsettled(device, on_device):
    vectors, queries = make("gaussian", 30_000, 64, 6)
    queries[[1, 4]] = 0
    index = Index(vectors, device=device)
    for _ in range(3):
        found = index.search(queries, on_device=on_device)
        assert_exact([np.asarray(each) for each in found], vectors, queries, "cosine", 10)


def test_rows_are_scored_in_pieces_when_scratch_is_short(device, monkeypatch):
    monkeypatch.setattr(passes, "_SCRATCH", 1 << 16)
    vectors, queries = make("few values", 3000, 20, 40)
    index = Index(vectors, "dot", device)
    index.remove(np.arange(3000)[np.arange(3000) % 3 > 0])
    assert_exact(
        index.search(queries, 30, where=np.arange(3000) > 100), vectors[102::3], queries, "dot", 30, range(102, 3000, 3)
    )
